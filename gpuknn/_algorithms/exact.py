"""Exact k-nearest-neighbour search for any number of queries."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.protocol import Array, Backend, ExactIndex, Precision

_BATCH_BYTES = 96 << 20
"""The most that a batch's converted queries and its answers take in the backend's memory."""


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
    source = index.rows if queries is None else queries
    count, width = source.shape
    itemsize = dtype.itemsize
    size = max(1, _BATCH_BYTES // (width * itemsize + (k + 1) * (itemsize + 8) + 16))
    if size > 256:
        size -= size % 256  # whole tiles

    def answer(part: Any, first: int) -> tuple[Array, Array]:
        part = backend.asarray(part, dtype)
        if queries is None:
            found = backend.drop_self(*backend.knn(index, part, k + 1, precision), first)
        else:
            found = backend.knn(index, part, k, precision)
        return (backend.to_numpy(found[0]), backend.to_numpy(found[1])) if to_host else found

    if count <= size:
        return answer(source, 0)
    empty = np.empty if to_host else backend.empty
    distances, indices = empty((count, k), dtype), empty((count, k), np.int64)
    for first in range(0, count, size):
        batch = slice(first, first + size)
        distances[batch], indices[batch] = answer(source[batch], first)
    return distances, indices
