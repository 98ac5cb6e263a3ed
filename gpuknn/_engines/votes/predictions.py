"""Turns neighbours into predictions a batch at a time, without their leaving the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from ..._core.base.progress import Stage
from ..._core.base.types import Array, Precision
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import FEW_QUERIES
from ..exact import ExactIndex, drop_own_rows, knn, max_queries_of
from .ops import Voters

Decide: TypeAlias = Callable[[Voters], list[Array]]
"""Returns some 2-D arrays, with a row for each query."""


def search_voters(
    backend: Backend,
    index: ExactIndex,
    queries: Any | None,
    dtype: np.dtype,
    k: int,
    precision: Precision,
    weighting: Literal["uniform", "distance"],
    result_bytes: int,
) -> Iterator[Voters]:
    """Find each batch's voters. Without ``queries``, each row is one, and does not vote on itself.

    ``result_bytes`` is what one query's prediction takes.
    """
    source = index.rows if queries is None else queries
    count, width = source.shape
    size = batch_size(count, query_bytes(width, dtype, k) + result_bytes)
    if size > FEW_QUERIES:
        size = min(size, max_queries_of(backend, index))
    for first in range(0, count, size):
        batch = backend.asarray(source if size == count else source[first : first + size], dtype)
        found = knn(backend, index, batch, k + (queries is None), precision)
        distances, indices = drop_own_rows(backend, *found, first) if queries is None else found
        yield Voters(indices, weighting, None if weighting == "uniform" else distances)


def place_voters(
    backend: Backend, voters: Voters, dtype: np.dtype, result_bytes: int
) -> Iterator[Voters]:
    """Bring voters that are already found to the backend in batches, with values of this type."""
    count, k = voters.indices.shape
    size = batch_size(count, query_bytes(0, dtype, k) + result_bytes)
    for first in range(0, count, size):
        batch = slice(first, first + size)
        values = None if voters.values is None else backend.asarray(voters.values[batch], dtype)
        yield Voters(backend.asarray(voters.indices[batch], np.int64), voters.weighting, values)


def collect(
    backend: Backend, batches: Iterable[Voters], count: int, decide: Decide, *, to_host: bool
) -> list[Array]:
    """Return what ``decide`` makes of all ``count`` queries: on the host, or in the backend."""
    if count <= FEW_QUERIES:
        return _collect(backend, batches, count, decide, to_host)
    with Stage("predicting", count) as stage:
        return _collect(backend, _counted(batches, stage), count, decide, to_host)


def _counted(batches: Iterable[Voters], stage: Stage) -> Iterator[Voters]:
    for voters in batches:
        yield voters
        stage.advance(len(voters.indices))


def _collect(
    backend: Backend, batches: Iterable[Voters], count: int, decide: Decide, to_host: bool
) -> list[Array]:
    results: list[Array] = []
    first = 0
    for voters in batches:
        parts, size = decide(voters), len(voters.indices)
        if size == count:
            return [backend.to_numpy(part) for part in parts] if to_host else parts
        empty = np.empty if to_host else backend.empty
        results = results or [empty((count, part.shape[1]), part.dtype) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if to_host:
                backend.to_numpy(part, out=result[first : first + size])
            else:
                result[first : first + size] = part
        first += size
    return results
