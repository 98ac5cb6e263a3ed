"""Passes rows and queries to a backend a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.memory_limit import BATCH_SHARE, share_of_limit
from ..base.progress import track_rows
from ..base.types import Array, Sliced
from ..device.backend import Backend
from .pacing import paced

_BATCH_BYTES = 256 << 20
"""The most that a batch of rows, with its answers, takes in the backend's memory."""


def batch_size(count: int, row_bytes: int, max_bytes: int = _BATCH_BYTES) -> int:
    """Return the size that cuts ``count`` rows into the fewest batches that fit, about equal."""
    room = share_of_limit(BATCH_SHARE, max_bytes)
    n_batches = -(-count // max(1, room // row_bytes))
    return -(-count // n_batches)


def row_batches(
    shape: tuple[int, int], dtype: np.dtype, stage: str | None = None
) -> Iterator[slice]:
    """Cut rows that will have this type, and a few numbers each besides, into batches.

    With the name of a ``stage``, a progress bar counts them.
    """
    count, width = shape
    size = batch_size(count, width * dtype.itemsize + 32)
    if stage is not None:
        return track_rows(count, size, stage)
    return (slice(first, first + size) for first in range(0, count, size))


def stream_batches(
    backend: Backend, X: Any, dtype: np.dtype, stage: str, maximum: int | None = None
) -> Iterator[tuple[slice, Array]]:
    """Yield such batches with their rows, which are the backend's until the next is asked for."""
    count, width = X.shape
    at_once = 2 if is_on_host(X) else 1  # One is copied while the other is used.
    size = batch_size(count, at_once * width * dtype.itemsize + 32)
    size = min(size, maximum or size)
    parts = backend.stream(X, dtype, size)
    for batch in paced(backend, count, size, stage):
        yield batch, next(parts)
    next(parts, None)  # which lets the stream end as it would in a loop


def is_on_host(X: Any) -> bool:
    """Whether checked rows are a NumPy array, or a source of such arrays."""
    return isinstance(X, np.ndarray) or (isinstance(X, Sliced) and X.is_on_host)


def query_bytes(width: int, dtype: np.dtype, k: int) -> int:
    """Return what a converted query and its answers take in the backend's memory."""
    distance = 4 if dtype.itemsize == 4 else 8  # The distances of bits may have either size.
    return width * dtype.itemsize + (k + 1) * (distance + 8) + 16


def needs_no_copy(X: Any, dtype: np.dtype) -> bool:
    """Whether ``X`` is on a GPU, with this type and the layout of an `Array`."""
    return hasattr(X, "__cuda_array_interface__") and X.dtype == dtype and X.flags.c_contiguous
