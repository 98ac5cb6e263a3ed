"""Each row's nearest centre, for any number of rows.

With ``to_host``, the rows go to the backend in batches, so they need not fit in its memory, and
results are NumPy arrays. Otherwise they are the backend's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backends.protocol import Array, Backend, Metric, Partition, Precision
from .._config import get_setting

_BATCH_BYTES = 256 << 20
"""The most that a batch of host rows, with its answers, takes in the backend's memory."""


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
    for batch in _batches(X, dtype):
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
    for batch in _batches(X, centres.dtype):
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
    for batch in _batches(X, centres.dtype) if isinstance(X, np.ndarray) else [slice(None)]:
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


def _batches(X: Any, dtype: np.dtype) -> Iterator[slice]:
    room = min(_BATCH_BYTES, (get_setting("memory_limit") or 2 * _BATCH_BYTES) // 2)
    size = max(1, room // (X.shape[1] * dtype.itemsize + 32))
    return (slice(first, first + size) for first in range(0, len(X), size))
