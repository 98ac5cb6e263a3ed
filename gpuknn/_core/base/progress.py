"""One progress bar for each thread, once a call has run for long enough to need it.

Work is described as nested stages. Until the outermost has lasted `_DELAY`, a step only reads the
clock. The bar then names all the stages, and measures the innermost.
"""

from __future__ import annotations

import multiprocessing
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from math import inf
from time import monotonic as _clock
from typing import Any, Self, TypeVar

from .config import get_setting
from .pulse import listen

Item = TypeVar("Item")

_DELAY = 2.0
_INTERVAL = 0.1


class Stage:
    """A ``with`` block of work, of ``total`` steps if that is known.

    If it ``may_end_early``, no time is forecast. A ``quiet`` one prints lines of its own, so the
    call that it is part of shows no bar.
    """

    __slots__ = ("_call", "_quiet", "done", "may_end_early", "name", "share", "started", "total")

    def __init__(
        self, name: str, total: int = 0, *, may_end_early: bool = False, quiet: bool = False
    ) -> None:
        self.name, self.total, self.done = name, total, 0
        self.may_end_early, self._quiet = may_end_early, quiet
        self.share = 0.0
        """What a backend has reported, which counts if there is no total."""

    def __enter__(self) -> Self:
        self.started = _clock()
        self._call = call = _thread.call
        if call.stages:
            call.stages.append(self)
        else:
            call.begin(self)
        if self._quiet:
            call.due = inf
        elif self.started >= call.due:
            call.draw(self.started)
        return self

    def __exit__(self, *exception: object) -> None:
        # A loop that an error has abandoned may end after the stage that it was in.
        if self in (stages := self._call.stages):
            del stages[stages.index(self) :]
            if not stages:
                self._call.end()

    def advance(self, steps: int = 1) -> None:
        """Count some steps as done."""
        self.done += steps
        self._call.refresh()


def track(
    items: Sequence[Item], name: str, *, may_end_early: bool = False, quiet: bool = False
) -> Iterator[Item]:
    """Make a `Stage` of a ``for`` statement. It must be the only holder of the result."""
    total = len(items[: sys.maxsize])  # A longer range has no len.
    with Stage(name, total, may_end_early=may_end_early, quiet=quiet) as stage:
        for item in items:
            yield item
            stage.advance()


def track_rows(count: int, size: int, name: str) -> Iterator[slice]:
    """As `track`, for the batches of ``size`` among ``count`` rows."""
    with Stage(name, count) as stage:
        for first in range(0, count, size):
            yield slice(first, first + size)
            stage.advance(min(size, count - first))


class _Call:
    """The stages that a thread is in, outermost first, and their bar."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.due = inf
        self._bar: Any = None

    def begin(self, stage: Stage) -> None:
        self.due = stage.started + _DELAY
        listen(self.refresh)
        self.stages.append(stage)

    def end(self) -> None:
        self.due = inf
        listen(None)
        if (bar := self._bar) is not None:
            self._bar, bar.n = None, 1  # A notebook would keep an unfinished one.
            bar.close()

    def refresh(self, share: float | None = None) -> None:
        if share is not None:
            self.stages[-1].share = share
        if (now := _clock()) >= self.due:
            self.draw(now)

    def draw(self, now: float) -> None:
        if self._bar is None and not _is_watched():
            self.due = inf
            return
        self.due = now + _INTERVAL
        layout, share = _describe(self.stages, now)
        if self._bar is None:
            self._bar = _open_bar(layout, share)
        else:
            self._bar.bar_format, self._bar.n = layout, share
            self._bar.refresh()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call = _Call()


_thread = _Thread()


def _is_watched() -> bool:
    """Whether a bar is wanted, and would be seen. Worker processes would draw over each other."""
    if not get_setting("progress") or multiprocessing.parent_process() is not None:
        return False
    try:
        return type(sys.stderr).__module__.startswith("ipykernel.") or sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, closed, or not quite a file.
        return False


def _open_bar(layout: str, share: float) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # It then draws in text.
        from tqdm.auto import tqdm
    return tqdm(total=1, initial=share, bar_format=layout, leave=False, dynamic_ncols=True)


def _describe(stages: list[Stage], now: float) -> tuple[str, float]:
    """Return tqdm's ``bar_format``, and the share of the innermost stage that is done."""
    *outer, last = stages
    names = [f"{s.name} {s.done + 1:,}/{s.total:,}" if s.total > 1 else s.name for s in outer]
    label, times = ": ".join([*names, last.name]), _minutes(now - stages[0].started)
    share = min(last.done / last.total, 1.0) if last.total else last.share
    if not last.total and not share:
        return f"{label} {{bar}} [{times}]", 0.0
    done = f"{last.done:,}/{last.total:,}" if last.total else f"{share:.0%}"
    if share and not last.may_end_early:
        times += f"<{_minutes((now - last.started) * (1 - share) / share)}"
    return f"{label} |{{bar}}| {done} [{times}]", share


def _minutes(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(round(seconds), 60))
