"""The neighbours of a graph's own rows. Their edges lead most of the way, so each search starts at
its row, and follows only as many rows as a sample of the same queries shows to be enough."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..._core.base.types import Array, Found
from ..._core.device.backend import Backend
from ..._core.rows.sampling import RowSampler, gather
from ..._core.rows.validation import storage_dtype
from ..index import find_truths, without_own
from .compression import candidates_for
from .entries import GraphParts
from .ops import Beam, Graph

SAMPLE_SIZE = 1000
_MIN_SAMPLES = 8
"""Fewer rows than so many samples are answered sooner than a sample is."""


def own_rows_search(
    backend: Backend,
    graph: Graph,
    parts: GraphParts,
    dtype: np.dtype,
    k: int,
    target: float,
    usual: int,
) -> Callable[[Array], Found] | None:
    """Return a search for ``k`` + 1 rows that takes all the rows, a batch at a time and in order.

    Returns None unless it reaches the ``target`` by following at most ``usual`` rows.
    """
    vectors, compression = parts.vectors, parts.compression
    if (n_rows := len(vectors)) < _MIN_SAMPLES * SAMPLE_SIZE:
        return None
    own = RowSampler(n_rows, np.random.RandomState(0)).draw(SAMPLE_SIZE)
    sample, metric = gather(backend, vectors, own, dtype), compression.space.metric
    counts = {k: SAMPLE_SIZE}
    truth = find_truths(backend, vectors, storage_dtype(vectors), metric, sample, own, counts)[k]

    def search(queries: Array, rows: np.ndarray, n_followed: int) -> Found:
        size = min(max(n_followed, candidates_for(compression.kind, k + 1, 2 * k + 10)), n_rows)
        # With these two settings, an answer is the same in a batch of any size.
        beam = Beam(size, candidates_for(compression.kind, k + 1, size), 1, "single_cta")
        starts = backend.asarray(rows[:, None], np.int32).reshape(-1)
        return graph.search(queries, k + 1, beam._replace(n_followed=n_followed), starts=starts)

    n_followed = 2
    while n_followed <= usual:
        distances, indices = map(backend.to_numpy, search(sample, own, n_followed))
        if _lower_bound(truth.recalls(*without_own(distances, indices, own))) >= target:
            break
        n_followed += max(1, n_followed // 3)
    else:
        return None

    end = 0

    def next_batch(queries: Array) -> Found:
        nonlocal end
        end += len(queries)
        return search(queries, np.arange(end - len(queries), end), n_followed)

    return next_batch


def _lower_bound(recalls: np.ndarray) -> float:
    """Allow for the sample's spread, and for a few hard rows that it has missed altogether."""
    return float(recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) - 3 / len(recalls))
