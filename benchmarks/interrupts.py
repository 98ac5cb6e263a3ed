"""Stops each kind of long call with Ctrl-C, in each of its long stages.

A timer signals the process every 10 ms, and Python handles that just when it would handle Ctrl-C.
So the longest gap between two handlings covers every moment of a call. A call gets a real
KeyboardInterrupt in the first long stage that has not had one, and is made again, until it ends or
is stopped after --seconds. Each time, the estimator must answer as before. Exits 1 if it does not,
or if the longest gap and the time until the call is out, and the GPU idle, together pass a second.
"""

from __future__ import annotations

import argparse
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import checks
import gpuknn
from gpuknn._core.base import progress
from long_calls import LongCalls, Trial
from subjects import require_same

TICK = 0.01
LONG = 0.02
"""A stage is long once it has lasted so many seconds."""
LIMIT = 1.0
TIME_UP = "time up"


class Keyboard:
    """Interrupts the runs of one call, and keeps the worst delays."""

    def __init__(self, seconds: float, finish: Callable[[], object]) -> None:
        self._seconds, self._finish = seconds, finish
        self._start = self._last = 0.0
        self._pressed: float | None = None
        self.stages: list[str] = []
        self.deaf, self.place, self.stop = 0.0, "", 0.0

    def _on_tick(self, number: int, frame: FrameType | None) -> None:
        now = time.perf_counter()
        gap, self._last = now - self._last, now
        if self._pressed is not None:
            return
        place = own_line(frame)
        if gap > self.deaf:
            self.deaf, self.place = gap, place
        stage = TIME_UP if now - self._start > self._seconds else long_stage()
        if place and stage and stage not in self.stages:
            self._pressed = now
            self.stages.append(stage)
            raise KeyboardInterrupt

    def _on_unraisable(self, event: Any) -> None:
        """Python drops what a finaliser raises, and a user would then press again."""
        if event.exc_type is not KeyboardInterrupt:
            return sys.__unraisablehook__(event)
        self.stages.pop()
        self._pressed = None

    def interrupts(self, call: Callable[[], object]) -> bool:
        """Make the call, and return whether it was stopped."""
        self._finish()
        self._start = self._last = time.perf_counter()
        self._pressed, is_stopped = None, False
        sys.unraisablehook = self._on_unraisable
        signal.signal(signal.SIGALRM, self._on_tick)
        signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
        try:
            call()
        except KeyboardInterrupt:
            if self._pressed is None:
                raise
            is_stopped = True
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.unraisablehook = sys.__unraisablehook__
        self._finish()
        if self._pressed is None:
            self.deaf = max(self.deaf, time.perf_counter() - self._last)
        else:
            checks.require(is_stopped, f"Ctrl-C was swallowed after {self.stages}")
            self.stop = max(self.stop, time.perf_counter() - self._pressed)
        return is_stopped


def long_stage() -> str:
    """The name of the innermost stage that is long, if any is."""
    since = time.monotonic() - LONG
    return next((s.name for s in progress._thread.call.stages[::-1] if s.started < since), "")


def own_line(frame: FrameType | None) -> str:
    """The innermost line of gpuknn's on the stack, if any is."""
    for each, line in traceback.walk_stack(frame) if frame else ():
        if each.f_globals.get("__name__", "").startswith("gpuknn"):
            return f"{Path(each.f_code.co_filename).name}:{line}"
    return ""


def interrupt(prepare: Callable[[], Trial], seconds: float, finish: Callable[[], object]) -> str:
    trial = prepare()
    before, keyboard = trial.state(), Keyboard(seconds * trial.patience, finish)
    while TIME_UP not in keyboard.stages and keyboard.interrupts(trial.call):
        when = f"on Ctrl-C in {keyboard.stages[-1]!r}"
        checks.require(not progress._thread.call.stages, f"a stage stayed open {when}")
        require_same(trial.state(), before, when)
    line = f"deaf {keyboard.deaf:.2f} until {keyboard.place or 'the end'}, stop {keyboard.stop:.2f}"
    line += f": {', '.join(keyboard.stages) or 'too short to stop'}"
    checks.require(keyboard.deaf + keyboard.stop <= LIMIT, line)
    return line


def cases(options: argparse.Namespace, folder: Path) -> checks.Cases:
    if options.device == "cuda":
        import cupy as xp

        n_rows, seconds, finish = 4_000_000, 0.4, xp.cuda.runtime.deviceSynchronize
    else:
        xp, n_rows, seconds, finish = np, 1_000_000, 5.0, lambda: None
    gpuknn.set_config(device=options.device, progress=False)
    warnings.simplefilter("ignore")
    for name, prepare in LongCalls(xp, options.rows or n_rows, folder):
        if re.search(options.only, name):
            yield name, partial(interrupt, prepare, options.seconds or seconds, finish)
            finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, help="by default 4 million on a GPU, or else 1 million")
    parser.add_argument("--seconds", type=float, help="for each call; by default 0.4, or else 5")
    parser.add_argument("--only", default="", help="a regular expression for the calls' names")
    parser.add_argument("--hang", type=float, help="seconds for a case; by default 30, or else 600")
    options = parser.parse_args()
    hang = options.hang or (30 if options.device == "cuda" else 600)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(checks.run(partial(cases, options, Path(folder)), hang))


if __name__ == "__main__":
    main()
