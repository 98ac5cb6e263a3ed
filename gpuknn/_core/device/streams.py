"""Keeps a call's stream in step with the owners of the memory that its kernels read.

An owner hands freed memory out again in the order of its own stream, and knows of no other. So a
call that reads such memory holds on to it, and waits for its kernels before it returns. Any other
call returns with its work still queued.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable
from typing import Any


class _OfThread(threading.local):
    turn: Turn | None = None


_thread = _OfThread()


class Turn:
    """One call's use of a CuPy stream.

    Parameters
    ----------
    stream
        The stream, which is current.
    displaced
        CuPy's current stream outside the call, if that is another.
    model_streams
        The streams that have used the call's model. With several, its memory may be another's.
    """

    __slots__ = ("_borrowed", "_displaced", "_model_streams", "_outer", "_stream")

    def __init__(self, stream: Any, displaced: Any | None, model_streams: set[Hashable]) -> None:
        self._stream = stream
        self._displaced = displaced
        self._model_streams = model_streams
        self._borrowed: list[Any] = []

    def __enter__(self) -> None:
        self._outer: Turn | None = _thread.turn
        if self._outer is not None and self._displaced is None:
            self._displaced = self._outer._displaced
        _thread.turn = self

    def __exit__(self, *_: object) -> None:
        _thread.turn = self._outer
        if self._borrowed or len(self._model_streams) > 1:
            self._stream.synchronize()
            self._borrowed.clear()


def torch_stream(ordinal: int) -> int:
    """Return the handle of torch's current stream, as Triton does: a ``Stream`` is slow to make."""
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal)
    return handle


def borrow(array: Any) -> None:
    """Keep another stream's array until this thread's call has finished reading it.

    Outside a `Turn` there are no kernels to wait for: the array is only copied to the host.
    """
    if (turn := _thread.turn) is not None:
        turn._borrowed.append(array)


def receive(array: Any) -> None:
    """Make a CuPy array safe to read in a call that runs on torch's stream instead of CuPy's."""
    if (turn := _thread.turn) is not None and turn._displaced is not None:
        turn._displaced.synchronize()
        borrow(array)
