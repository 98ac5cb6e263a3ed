"""Each row's nearest centre, for any number of rows.

With ``to_host``, the rows go to the backend in batches, so they need not fit in its memory, and
results are NumPy arrays. Otherwise they are the backend's.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.base.elements import ELEMENTS
from ..._core.base.types import Array, Metric, Precision, Sliced
from ..._core.device.backend import Backend
from ..._core.rows.batches import stream_batches
from ..._core.rows.pacing import max_exact_queries
from .ops import Partition, make_partition, nearest_centres


def kept_dtype(X: Any, dtype: np.dtype) -> np.dtype:
    """Return the type in which a backend takes these rows, to compute with them in ``dtype``."""
    element = ELEMENTS[X.dtype]
    return element.stored if element.stored.itemsize <= 2 and element.real == dtype else dtype


def _is_one_batch(X: Any, kept: np.dtype, maximum: int) -> bool:
    """Narrow rows are never widened all at once, and a source is never read so."""
    if isinstance(X, Sliced):
        return False
    return len(X) <= maximum and not ELEMENTS[X.dtype].stored.itemsize <= 2 < kept.itemsize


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
    y, kept = backend.asarray(Y, dtype), kept_dtype(X, dtype)
    maximum = max_exact_queries(backend, y.shape, metric)
    if not to_host and _is_one_batch(X, kept, maximum):
        return nearest_centres(backend, backend.asarray(X, kept), y, metric, precision)
    empty = np.empty if to_host else backend.empty
    distances, numbers = empty((len(X),), dtype), empty((len(X),), np.int64)
    for batch, rows in stream_batches(backend, X, kept, "searching", maximum):
        found = nearest_centres(backend, rows, y, metric, precision)
        _store(backend, found[0], distances, batch, to_host)
        _store(backend, found[1], numbers, batch, to_host)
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
    kept, maximum = kept_dtype(X, centres.dtype), max_exact_queries(backend, centres.shape, metric)
    if not to_host and _is_one_batch(X, kept, maximum):
        return _placed(backend, X, None, centres, metric, precision).labels()
    labels = (np.empty if to_host else backend.empty)((len(X),), np.int32)
    for batch, rows in stream_batches(backend, X, kept, "labelling", maximum):
        found = _placed(backend, rows, None, centres, metric, precision).labels()
        _store(backend, found, labels, batch, to_host)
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
    kept, maximum = kept_dtype(X, centres.dtype), max_exact_queries(backend, centres.shape, metric)
    if not isinstance(X, np.ndarray) and _is_one_batch(X, kept, maximum):
        return _placed(backend, X, weights, centres, metric, precision).inertia()
    total = 0.0
    for batch, rows in stream_batches(backend, X, kept, "scoring", maximum):
        part = None if weights is None else weights[batch]
        total += _placed(backend, rows, part, centres, metric, precision).inertia()
    return total


def _store(backend: Backend, part: Array, whole: Array, batch: slice, to_host: bool) -> None:
    if to_host:
        backend.to_numpy(part, out=whole[batch])
    else:
        whole[batch] = part


def _placed(
    backend: Backend,
    X: Any,
    weights: np.ndarray | None,
    centres: np.ndarray,
    metric: Metric,
    precision: Precision,
) -> Partition:
    rows = backend.asarray(X, kept_dtype(X, centres.dtype))
    partition = make_partition(backend, rows, weights, metric, precision)
    partition.place(centres)
    return partition
