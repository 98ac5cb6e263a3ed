"""Exact k-nearest-neighbour search for any number of queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import track_rows
from ..._core.base.types import Array, Found, HostRows, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.rows.batches import query_bytes
from ..._core.rows.pacing import FEW_QUERIES, is_one_step, max_exact_queries
from .ops import ExactIndex, drop_own_rows, knn, knn_of_rows, prepare_index

Search: TypeAlias = Callable[[Array], Found]

_BATCH_BYTES = 96 << 20
"""The most that a batch's converted queries and its answers take in the backend's memory."""


def check_values(backend: Backend, rows: Array, metric: Metric) -> None:
    """Raise `BadValueError` if the metric cannot take a value. This waits for the rows."""
    if metric.takes_distributions:
        prepare_index(backend, rows, metric)
    backend.check_finite(rows)


def kneighbors(
    backend: Backend,
    index: ExactIndex,
    queries: Any | None,
    dtype: np.dtype,
    k: int,
    precision: Precision,
    *,
    to_host: bool,
) -> tuple[Array, Array]:
    """Return the distances and numbers of each query's ``k`` nearest rows.

    Without ``queries``, each row is one, and is not its own neighbour. The result is in NumPy
    arrays if ``to_host``, and otherwise in the backend's.
    """
    if queries is not None and queries.shape[0] == 1 and not to_host:  # It needs no batching.
        return knn(backend, index, backend.asarray(queries, dtype), k, precision)
    if (
        queries is None
        and precision != "tf32"
        and (found := knn_of_rows(backend, index, k + 1, dtype))
    ):
        found = drop_own_rows(backend, *found, 0)
        return (backend.to_numpy(found[0]), backend.to_numpy(found[1])) if to_host else found
    source = index.rows if queries is None else queries
    size, drop_self = max_knn_batch(backend, index, source.shape, dtype, k), queries is None

    def search(part: Array) -> tuple[Array, Array]:
        return knn(backend, index, part, k + drop_self, precision)

    return search_in_batches(
        backend, search, source, dtype, k, size, drop_self=drop_self, to_host=to_host
    )


def is_one_batch(backend: Backend, index: ExactIndex, queries: Array, k: int) -> bool:
    """Whether `kneighbors` would give all these queries to `knn` at once."""
    count = len(queries)
    return count == 1 or count <= max_knn_batch(backend, index, queries.shape, queries.dtype, k)


def max_knn_batch(
    backend: Backend, index: ExactIndex, shape: tuple[int, int], dtype: np.dtype, k: int
) -> int:
    """Return how many of the queries of this shape `knn` may take at once."""
    answers = 3 if isinstance(index.rows, HostRows) else 1  # so far, in one part, and in both
    room = share_of_limit(BATCH_SHARE, _BATCH_BYTES)
    size = max(1, room // query_bytes(shape[1], dtype, answers * k))
    if shape[0] > FEW_QUERIES:
        size = min(size, max_queries_of(backend, index))
    return size - size % 256 if size > 256 else size  # whole tiles


def search_in_batches(
    backend: Backend,
    search: Callable[[Array], tuple[Array, Array]],
    queries: Any,
    dtype: np.dtype,
    k: int,
    size: int,
    *,
    drop_self: bool,
    to_host: bool,
    own: np.ndarray | None = None,
) -> tuple[Array, Array]:
    """Return the distances and numbers of the ``k`` rows that ``search`` finds for each query.

    With ``drop_self``, the queries are the rows themselves, which need only be sliceable, and
    ``search`` finds one row more. Their numbers are ``own``, as for `drop_own_rows`, or else
    their places. The result is in NumPy arrays if ``to_host``, and otherwise in the backend's.
    """

    def answer(part: Any, first: int) -> tuple[Array, Array]:
        found = search(backend.asarray(part, dtype))
        if drop_self:
            found = drop_own_rows(
                backend, *found, first if own is None else own[first : first + size]
            )
        return (backend.to_numpy(found[0]), backend.to_numpy(found[1])) if to_host else found

    count = queries.shape[0]
    if is_one_step(backend, count, size):
        return answer(queries[:] if drop_self else queries, 0)
    empty = np.empty if to_host else backend.empty
    for batch in track_rows(count, size, "searching"):
        found = answer(queries[batch], batch.start)
        if batch.start == 0:
            distances, indices = (empty((count, k), each.dtype) for each in found)
        distances[batch], indices[batch] = found
        del found  # The next batch needs its room.
    return distances, indices


def answer_again(
    backend: Backend, search: Search, queries: Array, places: np.ndarray, found: Found
) -> None:
    """Replace the answers to some of the queries."""
    for array, values in zip(found, search(backend.take(queries, places)), strict=True):
        backend.put(array, places, values)


def max_queries_of(backend: Backend, index: ExactIndex) -> int:
    """As `max_exact_queries`. A pass over `HostRows` can be stopped after any part."""
    n_rows, width = index.rows.shape
    if isinstance(index.rows, HostRows):
        n_rows = min(n_rows, HostRows.MAX_PART_BYTES // (width * index.rows.dtype.itemsize) + 1)
    return max_exact_queries(backend, (n_rows, width), index.metric)
