"""Holds the GPU's allocations to the ``memory_limit`` setting, and shares out what is left.

Whatever is allocated under a limit is charged, until it is freed or handed to the caller, to the
account of the estimator whose method is running, or else to the thread's. Plans take shares of what
that leaves, and an allocation that would pass the limit is refused.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .config import get_setting

WORKSPACE_SHARE = 1 / 2
"""For the workspace of a backend's operation."""
BATCH_SHARE = 1 / 4
"""For the rows or queries that it is given, and its answers."""
RESIDENT_SHARE = 3 / 4
"""The most that a model takes, so that its calls have room."""

_BLOCK = 512
"""CuPy's pool rounds each allocation up to this."""
_MIN_PLANNED = 64 << 10
_UNCHANGED = nullcontext()


class _Account:
    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        """Of each array, by its ``id``. A collection may take one out between any two steps."""
        self.lock = threading.RLock()

    @property
    def total(self) -> int:
        return sum(self.sizes.copy().values())


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.account = self.own_account = _Account()
        self.uncharged = 0
        """The bytes that the running estimator took when no limit was set."""


_thread = _OfThread()
_accounts: dict[int, _Account] = {}
"""Of each estimator, by its ``id``."""


def readable(size: int) -> str:
    """Return a number of bytes as a message gives it."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


@contextmanager
def charging(estimator: object) -> Iterator[None]:
    """Charge what a block allocates to an estimator, unless another's call is running."""
    before = _thread.account
    if before is _thread.own_account:
        _thread.account = _accounts.setdefault(id(estimator), new := _Account())
        if _thread.account is new:
            weakref.finalize(estimator, _accounts.pop, id(estimator))
    try:
        yield
    finally:
        _thread.account = before


def holding(count_bytes: Callable[[], int]) -> AbstractContextManager[None]:
    """Have a block plan around all of a model's bytes, even those from before the limit was set."""
    if (limit := get_setting("memory_limit")) is None:
        return _UNCHANGED
    return _setting_aside(min(count_bytes(), int(limit * RESIDENT_SHARE)) - _thread.account.total)


@contextmanager
def _setting_aside(size: int) -> Iterator[None]:
    before = _thread.uncharged
    _thread.uncharged = max(size, before)
    try:
        yield
    finally:
        _thread.uncharged = before


def spent_bytes() -> int:
    """Return how much of the limit is taken."""
    return _thread.account.total + _thread.uncharged


def share_of_limit(share: float, maximum: int) -> int:
    """Return ``maximum`` bytes, or a share of what is left of the limit if that is fewer."""
    if (limit := get_setting("memory_limit")) is None:
        return maximum
    return min(maximum, int(max(limit - spent_bytes(), _MIN_PLANNED) * share))


def room_for(free_bytes: int) -> int:
    """Return the bytes that a call may plan on. Free memory comes in pieces, so not all of it."""
    return share_of_limit(1, free_bytes * 7 // 8)


def within_limit(
    allocate: Callable[[Any, DTypeLike], Any], shape: int | tuple[int, ...], dtype: DTypeLike
) -> Any:
    """Return ``allocate(shape, dtype)``, or raise MemoryError if that would pass the limit."""
    if (limit := get_setting("memory_limit")) is None:
        return allocate(shape, dtype)
    account, size = _thread.account, int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
    size += -size % _BLOCK
    with account.lock:
        if size <= limit < account.total + size:
            gc.collect()  # An exception that was caught may still hold the arrays of its call.
        if account.total + size > limit:
            raise MemoryError(
                f"gpuknn needs {readable(size)} more on the GPU, and has taken "
                f"{readable(account.total)} of memory_limit={limit:,} ({readable(limit)}). Raise "
                "the limit, or pass fewer rows at a time. With NumPy input, results go to the "
                "host, and exact search and k-means leave the rows there too."
            )
        array = allocate(shape, dtype)
        account.sizes[id(array)] = size
        weakref.finalize(array, account.sizes.pop, id(array), None)
    return array


def hand_over(array: Any) -> None:
    """Stop charging for a result, which is the caller's from here on."""
    if sizes := _thread.account.sizes:
        sizes.pop(id(array if array.base is None else array.base), None)
