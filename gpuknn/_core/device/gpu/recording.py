"""What a thread notes while it records a search, to replay it later: see lanes.py.

The extension notes the launches. The rest of the backend reports here the memory that they use, and
anything that a replay would leave out.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from ...base.types import Array, Found

Memory = TypeVar("Memory")


class Lane(Protocol):
    """A prepared search with memory of its own, for one call at a time."""

    nbytes: int
    """On the card."""
    is_resident: bool
    """Whether it is one of the fixed number that share a resident kernel."""

    def answer(self, X: Any) -> Found | None:
        """Answer queries like the recorded ones, or return None if they need the ordinary way."""


class Recording:
    """``flags`` is pinned, for all that the kernels tell the host."""

    def __init__(self, flags: np.ndarray, status_bytes: int) -> None:
        self.flags, self.n_flags = flags, 0
        flags.fill(0)
        self.held: list[Any] = []
        self.nbytes = 0
        self.is_spoiled = False
        self.resident_lanes: Callable[[Array | None], Sequence[Lane]] | None = None
        """A graph may offer to do its search with a resident kernel, given any table of ids."""
        status = self.take_flags(status_bytes)
        self.status = status.ctypes.data, status.data, bytes(status_bytes)

    def take_flags(self, size: int) -> np.ndarray:
        """Return pinned zeros. If a replay leaves any of them raised, its answers do not stand."""
        first = self.n_flags
        self.n_flags += size + -size % 8
        if self.n_flags > len(self.flags):
            raise MemoryError("A search with so many passes is not recorded.")
        return self.flags[first : first + size]


class _OfThread(threading.local):
    recording: Recording | None = None


this_thread = _OfThread()


def keep(memory: Memory, nbytes: int | None = None) -> Memory:
    """Have new memory of the card last as long as any recording that this thread is making."""
    if (recording := this_thread.recording) is not None:
        recording.held.append(memory)
        recording.nbytes += cast(Any, memory).nbytes if nbytes is None else nbytes
    return memory


def spoil() -> None:
    """Note a step that depends on the queries' values, or that is not one of our kernels."""
    if (recording := this_thread.recording) is not None:
        recording.is_spoiled = True
