"""Exact k-nearest-neighbour search for any number of queries."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.protocol import Array, Backend, ExactIndex, HostRows, Precision
from .._memory_limit import BATCH_SHARE, share_of_limit
from .batches import query_bytes, search_in_batches
from .pacing import FEW_QUERIES, max_queries_of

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
    answers = 3 if isinstance(index.rows, HostRows) else 1  # so far, in one part, and in both
    room = share_of_limit(BATCH_SHARE, _BATCH_BYTES)
    size = max(1, room // query_bytes(source.shape[1], dtype, answers * k))
    if source.shape[0] > FEW_QUERIES:
        size = min(size, max_queries_of(backend, index))
    if size > 256:
        size -= size % 256  # whole tiles
    drop_self = queries is None

    def search(part: Array) -> tuple[Array, Array]:
        return backend.knn(index, part, k + drop_self, precision)

    return search_in_batches(
        backend, search, source, dtype, k, size, drop_self=drop_self, to_host=to_host
    )
