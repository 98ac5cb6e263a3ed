"""Turns neighbours into predictions a batch at a time, without their leaving the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import Stage
from ..._core.base.types import Array, Precision
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import FEW_QUERIES
from ..exact import ExactIndex, drop_own_rows, knn, max_queries_of, rows_within
from .ops import Voters

Decide: TypeAlias = Callable[[Voters], list[Array]]
"""Returns some 2-D arrays, with a row for each query."""

_VOTER_BYTES = 256 << 20
"""The most that a batch's voters within a radius take."""
_GROWTH = 16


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


def voters_within(
    backend: Backend,
    index: ExactIndex,
    queries: Any | None,
    dtype: np.dtype,
    radius: float,
    weighting: Literal["uniform", "distance"],
    result_bytes: int,
) -> Iterator[Voters]:
    """As `search_voters`, for the rows within a radius.

    The first batch has room for every row to vote, and each batch's voters size the next.
    """
    source = index.rows if queries is None else queries
    count, width = source.shape
    room = share_of_limit(BATCH_SHARE, _VOTER_BYTES) // 16
    largest = batch_size(count, query_bytes(width, dtype, 0) + result_bytes)
    if largest > FEW_QUERIES:  # A GPU counts the rows, and then lists them.
        largest = min(largest, max_queries_of(backend, index) // 2)
    first, size = 0, room // len(index.rows)
    while first < count:
        size = max(1, min(size, largest, count - first))
        batch = backend.asarray(source if size == count else source[first : first + size], dtype)
        own, maximum = first if queries is None else None, room if size > 1 else None
        try:
            found = rows_within(backend, index, batch, radius, own, weighting == "uniform", maximum)
        except MemoryError:
            if size == 1:
                raise
            size //= 4
            continue
        first += size
        size = min(_GROWTH * size, size * room // (2 * len(found.indices) + 1))
        values = None if weighting == "uniform" else found.distances
        yield Voters(found.indices, weighting, values, found.starts)
        del found, values  # The next batch needs their room.


def place_voters(
    backend: Backend, voters: Voters, dtype: np.dtype, result_bytes: int
) -> Iterator[Voters]:
    """Bring voters that are already found to the backend in batches, with values of this type."""
    (indices, weighting, values, starts), count = voters, voters.n_queries
    size = batch_size(count, query_bytes(0, dtype, indices.size // count) + result_bytes)

    def place(array: Any, dtype: DTypeLike) -> Array:
        if starts is None:
            return backend.asarray(array, dtype)
        if not len(array):
            return backend.empty((0,), dtype)
        return backend.asarray(array[:, None], dtype).reshape(-1)

    for first in range(0, count, size):
        own = None if starts is None else starts[first : first + size + 1]
        batch = slice(first, first + size) if own is None else slice(int(own[0]), int(own[-1]))
        yield Voters(
            place(indices[batch], np.int64),
            weighting,
            None if values is None else place(values[batch], dtype),
            None if own is None else own - own[0],
        )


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
        stage.advance(voters.n_queries)


def _collect(
    backend: Backend, batches: Iterable[Voters], count: int, decide: Decide, to_host: bool
) -> list[Array]:
    results: list[Array] = []
    first = 0
    for voters in batches:
        parts, size = decide(voters), voters.n_queries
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
