"""Decides whether rows from the host stay in a GPU's memory, or pass through it for each use."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.protocol import Array, Backend, HostRows
from .._config import get_setting
from .._memory_limit import RESIDENT_SHARE, room_for

_MOST_WORKING_BYTES = 3 << 29
"""That a call takes for its workspace and its batches together."""
_SMALL_BYTES = 16 << 20
"""Without a limit, asking what is free would take longer than such rows do."""
_BESIDE_A_ROW = 96
"""The padding of its 16-bit copy, and its order, normaliser, label and close calls."""


def resident_room(backend: Backend) -> int | None:
    """Return the bytes that may stay in the backend's memory; None on the CPU."""
    if (free := backend.free_bytes()) is None:
        return None
    room = room_for(free)
    return max(int(room * RESIDENT_SHARE), room - _MOST_WORKING_BYTES)


def fits(backend: Backend, size: int) -> bool:
    """Whether this many bytes may stay in the backend's memory."""
    if size <= _SMALL_BYTES and get_setting("memory_limit") is None:
        return True
    room = resident_room(backend)
    return room is None or size <= room


def fits_exact(backend: Backend, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """The same for rows, with what exact search or k-means builds on them."""
    count, width = shape
    return fits(backend, count * (width * (dtype.itemsize + 2) + _BESIDE_A_ROW))


def admit(backend: Backend, X: Any, dtype: np.dtype, *, copy: bool = False) -> Array | HostRows:
    """As `Backend.asarray`, but rows on the host that do not fit stay there, and are not copied."""
    if isinstance(X, np.ndarray) and not fits_exact(backend, X.shape, dtype):
        return HostRows(np.asarray(X), dtype)
    return backend.asarray(X, dtype, copy=copy)
