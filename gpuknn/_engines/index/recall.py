"""Measures the recall of an approximate search against the exact one."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, needs_no_copy, query_bytes, stream_batches
from ..._core.rows.pacing import max_exact_queries
from ..exact import knn_among, search_in_batches

_TIE = 4
"""Distances this many rounding errors apart are equal."""


class Truth(NamedTuple):
    """Some queries' nearest rows, on the host: ``k``, and more that may tie with the last."""

    k: int
    distances: np.ndarray
    indices: np.ndarray

    def recalls(
        self, distances: np.ndarray | None, indices: np.ndarray, places: Any = slice(None)
    ) -> np.ndarray:
        """Return the share of each answer that is no farther than the query's k-th neighbour.

        The answers are to the queries at ``places``. Without true ``distances``, the rows are
        looked up among the nearest.
        """
        last = self.distances[places, self.k - 1 : self.k]
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            limits = np.fmax(last, last + _TIE * np.finfo(last.dtype).eps * np.abs(last))
        if distances is not None:
            return (distances <= limits).mean(axis=1)
        wanted = np.where(self.distances[places] <= limits, self.indices[places], -1)
        both = np.sort(np.hstack([wanted, indices]), axis=1)
        return ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum(axis=1) / self.k

    def misses(self, distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Count the nearest rows that each answer lacks, though they beat its last entry.

        The answers may be from more rows than these were found among.
        """
        is_nearer = self.distances[:, : self.k] < distances[:, -1:]
        is_found = (self.indices[:, : self.k, None] == indices[:, None, :]).any(axis=2)
        return (is_nearer & ~is_found).sum(axis=1)


def find_truths(
    backend: Backend,
    X: Any,
    dtype: np.dtype,
    metric: Metric,
    queries: Array,
    own: np.ndarray | None,
    counts: Mapping[int, int],
) -> dict[int, Truth]:
    """Search a finite ``X`` as ``dtype``: for each k, with the first ``counts[k]`` queries.

    ``own`` has the number of each query that is a row of ``X``, and -1 for any other. Such a query
    does not find itself.
    """
    nearest: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    # Merging on the host takes longer than searching does, so resident rows are not cut.
    is_resident = backend.name != "cpu" and needs_no_copy(X, dtype)
    whole = [(slice(0, None), backend.asarray(X, dtype))] if is_resident else None
    for batch, rows in whole or stream_batches(backend, X, dtype, "finding true neighbours"):
        for k, count in counts.items():
            kept = k + k // 4 + 8
            distances, indices = _search(backend, rows, metric, queries[:count], kept)
            answer = distances, indices + batch.start
            nearest[k] = _merge(nearest[k], answer, kept) if k in nearest else answer
    if own is not None:
        nearest = {k: without_own(*nearest[k], own[:count]) for k, count in counts.items()}
    return {k: Truth(k, *answer) for k, answer in nearest.items()}


def _search(backend: Backend, rows: Array, metric: Metric, queries: Any, k: int) -> Found:
    """Return, on the host, the ``k`` nearest of some finite rows, or all."""
    (count, width), dtype, k = queries.shape, queries.dtype, min(k, len(rows))
    size = batch_size(count, query_bytes(width, dtype, 3 * k))
    size = min(size, max_exact_queries(backend, rows.shape, metric))
    search = partial(knn_among, backend, rows, metric, k=k, allowed=None)
    return search_in_batches(
        backend, search, queries, dtype, k, size, drop_self=False, to_host=True
    )


def without_own(
    distances: np.ndarray, indices: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take each query's own number out of its answer or, if that is absent, the last entry."""
    is_own = indices == own[:, None]
    is_own[:, -1] = True
    is_after = np.arange(indices.shape[1] - 1) >= is_own.argmax(axis=1)[:, None]
    distances, indices = (np.where(is_after, a[:, 1:], a[:, :-1]) for a in (distances, indices))
    return distances, indices


def _merge(
    earlier: tuple[np.ndarray, np.ndarray], later: tuple[np.ndarray, np.ndarray], k: int
) -> tuple[np.ndarray, np.ndarray]:
    distances, indices = (np.hstack(pair) for pair in zip(earlier, later, strict=True))
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)
