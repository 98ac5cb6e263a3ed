"""Decides whether rows from the host stay in a GPU's memory, or pass through it for each use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.config import get_setting
from ..base.memory_limit import RESIDENT_SHARE, readable, spent_bytes
from ..base.types import Array, HostRows
from ..device.backend import Backend
from .ownership import fits_on_host, own
from .sources import Source

_MAX_WORKING_BYTES = 3 << 29
"""That a call takes for its workspace and its batches together."""
_SMALL_BYTES = 16 << 20
"""Without a limit, asking what is free would take longer than such rows do."""
_BESIDE_A_ROW = 96
"""The padding of its screening copy, and its order, normaliser, label and close calls."""


def _resident_part(room: int) -> int:
    return max(int(room * RESIDENT_SHARE), room - _MAX_WORKING_BYTES)


def _room_under(limit: int) -> int:
    return max(0, _resident_part(limit) - spent_bytes())


def resident_room(backend: Backend, enough: float = math.inf) -> int | None:
    """Return how many more bytes may stay in the backend's memory, or ``enough``; None on a CPU."""
    if (free := backend.free_bytes(2 * enough)) is None:  # More than half of it may stay.
        return None
    room, limit = _resident_part(free * 7 // 8), get_setting("memory_limit")
    return room if limit is None else min(room, _room_under(limit))


def fits(backend: Backend, size: int) -> bool:
    """Whether this many more bytes may stay in the backend's memory."""
    if size <= _SMALL_BYTES and get_setting("memory_limit") is None:
        return True
    room = resident_room(backend, size)
    return room is None or size <= room


def check_limit(backend: Backend, size: int, what: str, remedy: str) -> None:
    """Raise MemoryError, before any work, if the limit does not let so many more bytes stay."""
    limit = get_setting("memory_limit")
    if limit is None or backend.name == "cpu" or size <= (room := _room_under(limit)):
        return
    raise MemoryError(
        f"{what} would take {readable(size)} on {backend.name}, and memory_limit={limit:,} leaves "
        f"{readable(room)} beside the {readable(spent_bytes())} that the model holds and the room "
        f"for its queries. Raise the limit, or {remedy}."
    )


def _least_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return the bytes of rows, with what exact search cannot do without."""
    count, width = shape
    return count * (width * dtype.itemsize + _BESIDE_A_ROW)


def exact_bytes(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return the bytes of rows, with the most that exact search or k-means builds on them."""
    return _least_bytes(shape, dtype) + 2 * math.prod(shape)


def fits_exact(backend: Backend, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether those may stay in the backend's memory."""
    return fits(backend, exact_bytes(shape, dtype))


def fits_search(backend: Backend, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Likewise for exact search alone, which makes no copy of 8-bit rows."""
    return fits(backend, (_least_bytes if dtype.itemsize == 1 else exact_bytes)(shape, dtype))


def admit(
    backend: Backend,
    X: Any,
    dtype: np.dtype,
    *,
    copy: bool = False,
    fit: Callable[[Backend, tuple[int, ...], np.dtype], bool] = fits_exact,
) -> Array | HostRows:
    """As `Backend.asarray`, but rows on the host that do not ``fit`` stay there.

    With ``copy``, a later change to ``X`` does not reach them unnoticed: see `own`. Without it, a
    `Source` that does not fit is read for each use, if it is on a GPU or would crowd the host.
    """
    if isinstance(X, Source):
        if fit(backend, X.shape, dtype):
            return X.copy(backend, dtype)
        is_copied = copy or (X.is_on_host and fits_on_host(2 * math.prod(X.shape) * X.itemsize))
        return HostRows(X.to_numpy() if is_copied else X, dtype)
    if isinstance(X, np.ndarray) and not fit(backend, X.shape, dtype):
        rows, file = own(X) if copy else (np.asarray(X), None)
        return HostRows(rows, dtype, None if file is None else file.check)
    if copy:
        remedy = "fit on a NumPy array, whose rows can stay on the host"
        check_limit(backend, _least_bytes(X.shape, dtype), "A copy of the rows", remedy)
    return backend.asarray(X, dtype, copy=copy)
