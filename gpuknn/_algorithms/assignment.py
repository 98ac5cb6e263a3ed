"""Each row's nearest centre, for any number of rows.

With ``to_host``, the rows go to the backend in batches, so they need not fit in its memory, and
results are NumPy arrays. Otherwise they are the backend's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.protocol import Array, Backend, Metric, Partition, Precision
from .batches import row_batches


def nearest_rows(
    backend: Backend,
    X: Any,
    Y: Any,
    dtype: np.dtype,
    metric: Metric,
    precision: Precision,
    *,
    to_host: bool,
) -> tuple[Array, Array]:
    """Return the distance from each row of ``X`` to the nearest row of ``Y``, and its number."""
    y = backend.asarray(Y, dtype)
    if not to_host:
        return backend.nearest(backend.asarray(X, dtype), y, metric, precision)
    distances, numbers = np.empty(len(X), dtype), np.empty(len(X), np.int64)
    for batch in row_batches(X.shape, dtype):
        found = backend.nearest(backend.asarray(X[batch], dtype), y, metric, precision)
        backend.to_numpy(found[0], out=distances[batch])
        backend.to_numpy(found[1], out=numbers[batch])
    return distances, numbers


def labels_of(
    backend: Backend,
    X: Any,
    centres: np.ndarray,
    metric: Metric,
    precision: Precision,
    *,
    to_host: bool,
) -> Array:
    """Return the int32 number of each row's nearest centre, working in the centres' type."""
    if not to_host:
        return _placed(backend, X, None, centres, metric, precision).labels()
    labels = np.empty(len(X), np.int32)
    for batch in row_batches(X.shape, centres.dtype):
        found = _placed(backend, X[batch], None, centres, metric, precision).labels()
        backend.to_numpy(found, out=labels[batch])
    return labels


def inertia_of(
    backend: Backend,
    X: Any,
    weights: np.ndarray | None,
    centres: np.ndarray,
    metric: Metric,
    precision: Precision,
) -> float:
    """Return the sum of weight times cost to the nearest centre, working in the centres' type."""
    total = 0.0
    on_host = isinstance(X, np.ndarray)
    for batch in row_batches(X.shape, centres.dtype) if on_host else [slice(None)]:
        part = None if weights is None else weights[batch]
        total += _placed(backend, X[batch], part, centres, metric, precision).inertia()
    return total


def _placed(
    backend: Backend,
    X: Any,
    weights: np.ndarray | None,
    centres: np.ndarray,
    metric: Metric,
    precision: Precision,
) -> Partition:
    partition = backend.partition(backend.asarray(X, centres.dtype), weights, metric, precision)
    partition.place(centres)
    return partition
