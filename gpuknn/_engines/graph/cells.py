"""A first k-NN graph of packed bits, which have no means to make lists from.

A sample of the rows are pivots. A row is a member of the cells of its nearest few, and finds its
neighbours by an exact search of the first of those.
"""

from __future__ import annotations

import math

import numpy as np

from ..._core.base.progress import track
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import max_exact_queries
from ..._core.rows.sampling import RowSampler
from ..exact import kneighbors, knn, look_up, prepare_index
from .ops import keep_neighbors

_CELLS_OF_A_ROW = 16


def search_cells(
    backend: Backend, vectors: Array, metric: Metric, degree: int, sampler: RowSampler
) -> Array:
    """Return the int32 numbers of ``degree`` other rows for each row, nearest first."""
    (n_rows, width), dtype = vectors.shape, vectors.dtype
    n_cells = math.isqrt(n_rows)
    pivots = prepare_index(backend, backend.take(vectors, sampler.draw(n_cells)), metric)
    k = min(_CELLS_OF_A_ROW, n_cells)
    cells = kneighbors(backend, pivots, vectors, dtype, k, "exact", to_host=True)[1].ravel()
    order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
    spare, neighbors = sampler.draw(degree + 1), backend.empty((n_rows, degree), np.int32)
    for places in track(np.split(order, np.bincount(cells).cumsum()[:-1]), "finding neighbours"):
        members, own = places // k, places[places % k == 0] // k
        if not len(own):
            continue
        if len(members) <= degree:
            members = np.union1d(members, spare)
        index = prepare_index(backend, backend.take(vectors, members), metric)
        numbers = backend.asarray(members[:, None], np.int64).reshape(-1)
        size = batch_size(len(own), 2 * query_bytes(width, dtype, degree + 1))
        size = min(size, max_exact_queries(backend, index.rows.shape, metric))
        for rows in np.split(own, range(size, len(own), size)):
            found = knn(backend, index, backend.take(vectors, rows), degree + 1, "exact")[1]
            keep_neighbors(backend, neighbors, rows, look_up(backend, numbers, found))
    return neighbors
