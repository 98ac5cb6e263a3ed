"""Distance matrices of any size."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from ..._core.base.elements import FLOAT32
from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import Stage
from ..._core.base.types import Array, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.rows.pacing import max_exact_queries
from ..._core.rows.validation import storage_dtype
from .ops import pairwise

_TILE_BYTES = 256 << 20
"""The most that a tile of a host result, with its rows of X, takes in the backend's memory."""


def distance_matrix(
    backend: Backend,
    X: Any,
    Y: Any,
    dtype: np.dtype,
    metric: Metric,
    precision: Precision,
    *,
    to_host: bool,
) -> Array:
    """Return all the distances: in a NumPy array if ``to_host``, and otherwise in the backend's.

    A host result is made in tiles of rows, so it may be larger than the backend's memory.
    """
    if to_host:
        _check_host_room(len(X), len(Y), metric.distance_dtype(dtype))
    is_square, is_cpu, stored = X is Y, backend.name == "cpu", storage_dtype(Y)
    Y = backend.asarray(Y, stored if stored.itemsize < 4 else dtype)
    X = Y if is_square else X
    maximum = max_exact_queries(backend, Y.shape, metric, by_product=dtype == FLOAT32)
    is_much_to_convert = X.dtype != dtype and X.size * dtype.itemsize > _TILE_BYTES
    if is_much_to_convert or (not is_cpu and (to_host or len(X) > maximum)):
        return _in_tiles(backend, X, Y, dtype, metric, precision, maximum, to_host)
    X, first = backend.asarray(X, dtype), 0 if is_square else None
    if not is_cpu:
        return pairwise(backend, X, Y, metric, precision, first)
    with Stage("measuring"):
        return pairwise(backend, X, Y, metric, precision, first)


def _in_tiles(
    backend: Backend,
    X: Any,
    Y: Array,
    dtype: np.dtype,
    metric: Metric,
    precision: Precision,
    maximum: int,
    to_host: bool,
) -> Array:
    """Make the matrix in tiles of at most ``maximum`` rows."""
    (count, width), real = X.shape, metric.distance_dtype(dtype)

    def tile(first: int, size: int) -> Array:
        x = backend.asarray(X if size >= count else X[first : first + size], dtype)
        return pairwise(backend, x, Y, metric, precision, first if X is Y else None)

    distances = (np.empty if to_host else backend.empty)((count, len(Y)), real)
    room = share_of_limit(BATCH_SHARE, _TILE_BYTES)
    size = min(count, maximum, max(1, room // ((len(Y) + width) * real.itemsize)))
    with Stage("measuring", count) as stage:
        while (first := stage.done) < count:
            try:
                if to_host:
                    backend.to_numpy(tile(first, size), out=distances[first : first + size])
                else:
                    distances[first : first + size] = tile(first, size)
                    backend.to_numpy(distances[first : first + 1].reshape(-1)[:1])  # This waits.
                stage.advance(min(size, count - first))
            except MemoryError:
                if size == 1:
                    raise
                size //= 2
    return distances


def _check_host_room(count: int, columns: int, dtype: np.dtype) -> None:
    """The system may grant such an array, and kill the process only as it fills."""
    size = count * columns * dtype.itemsize
    if size < _TILE_BYTES or not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise MemoryError(
            f"A {count:,} x {columns:,} matrix of {dtype} takes {size / 2**30:,.1f} GiB, and this "
            f"machine has {memory / 2**30:,.1f} GiB. Pass fewer rows at a time, or use "
            "NearestNeighbors, which never stores the matrix."
        )
