"""Voters for what changes by a step with the last of them, as a local outlier factor does.

float32 cannot tell which of two rows at nearly the same distance is the k-th. So the search is for
one more, and the few queries with such a pair are asked again in float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.base.elements import FLOAT32, FLOAT64
from ..._core.base.types import Precision
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.sampling import gather
from ..exact import ExactIndex, drop_own_rows, kneighbors
from .ops import Voters

_NEARLY = 1 - 2.0**-20
_COUNTING = ("hamming", "jaccard")
"""Their ties are exact."""


def certain_voters(
    backend: Backend,
    holder: Backend,
    index: ExactIndex,
    queries: Any | None,
    dtype: np.dtype,
    k: int,
    precision: Precision,
) -> Voters:
    """Return what `kneighbors` does, in the memory of ``holder``: the backend, or the CPU."""
    is_own = queries is None

    def search(some: Any | None, dtype: np.dtype, k: int) -> Any:
        return kneighbors(backend, index, some, dtype, k, precision, to_host=holder is not backend)

    may_err = dtype == FLOAT32 and precision == "exact" and index.metric.name not in _COUNTING
    if not may_err or k + is_own == len(index.rows):
        distances, indices = search(queries, dtype, k)
        return Voters(indices, "distance", distances)
    distances, indices = search(queries, dtype, k + 1)
    last, beyond = holder.to_numpy(holder.asarray(distances[:, k - 1 :], dtype)).T
    distances, indices = drop_own_rows(holder, distances, indices, np.full(len(last), -1))
    doubtful = np.flatnonzero(last > beyond * FLOAT32.type(_NEARLY))  # which copies, at 0, are not
    size = batch_size(len(last), query_bytes(index.rows.shape[1], FLOAT64, 2 * k))
    for first in range(0, len(doubtful), size):
        places = doubtful[first : first + size]
        again = gather(backend, index.rows if is_own else queries, places, FLOAT64)
        found = search(again, FLOAT64, k + is_own)
        found = drop_own_rows(holder, found[0], found[1], places) if is_own else found
        holder.put(distances, places, holder.asarray(found[0], dtype))
        holder.put(indices, places, found[1])
    return Voters(indices, "distance", distances)


def certain_batches(
    backend: Backend, index: ExactIndex, queries: Any, dtype: np.dtype, k: int, precision: Precision
) -> Iterator[Voters]:
    """Likewise for one batch of the queries at a time, in the backend."""
    count, width = queries.shape
    size = batch_size(count, query_bytes(width, dtype, 2 * k))
    for first in range(0, count, size):
        batch = backend.asarray(queries if size == count else queries[first : first + size], dtype)
        yield certain_voters(backend, backend, index, batch, dtype, k, precision)
