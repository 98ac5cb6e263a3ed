"""Lets an operation that takes seconds show that it is alive, to whoever listens on its thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeAlias

Listener: TypeAlias = Callable[[float | None], None]


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


def listen(listener: Listener | None) -> None:
    """Replace what `pulse` calls on this thread."""
    _thread.listener = listener


def pulse(share: float | None = None) -> None:
    """Tell any listener that time has passed and, if it is known, the share that is done."""
    if (listener := _thread.listener) is not None:
        listener(share)
