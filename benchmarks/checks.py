"""Runs cases so that none can stop the others, whether it raises, hangs or ends its process."""

from __future__ import annotations

import faulthandler
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from multiprocessing.queues import SimpleQueue
from typing import TypeAlias

Cases: TypeAlias = Iterator[tuple[str, Callable[[], str]]]
"""Each name, with what checks it and returns a line to print."""

START_SECONDS = 120
MAX_PROCESSES = 4


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _work(cases: Callable[[], Cases], first: int, seconds: float, failed: SimpleQueue) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(START_SECONDS, exit=True)
    for name, check in islice(cases(), first, None):
        faulthandler.dump_traceback_later(seconds, exit=True)
        failed.put((name, True))
        print(f"{name:<40}", end="", flush=True)
        start = time.perf_counter()
        try:
            print(f"{check()} [{time.perf_counter() - start:.1f} s]", flush=True)
            failed.put((name, False))
        except Exception:
            print(f"FAILED\n{traceback.format_exc()}", flush=True)


def run(cases: Callable[[], Cases], seconds: float) -> bool:
    """Run the cases in another process, and return whether any failed.

    One that takes over ``seconds`` has hung: every thread's stack is printed, and a new process
    takes the rest. So it does if ``cases`` raises, as it should once the GPU is beyond use.
    """
    context, start = multiprocessing.get_context("spawn"), time.perf_counter()
    news, failed = context.SimpleQueue(), dict[str, bool]()
    for _ in range(MAX_PROCESSES):
        first = len(failed)
        worker = context.Process(target=_work, args=(cases, first, seconds, news))
        worker.start()
        while worker.is_alive() or not news.empty():
            if news.empty():
                worker.join(0.1)
            else:
                failed.update([news.get()])
        if not worker.exitcode or len(failed) == first:
            break
        failed[last := next(reversed(failed))] = True
        print(f"\nFAILED: the process ended with {worker.exitcode} in {last}", flush=True)
    names = [name for name in failed if failed[name]] + ["any that follow"] * bool(worker.exitcode)
    verdict = f"failed: {'; '.join(names)}" if names else "all passed"
    print(f"{len(failed)} cases in {time.perf_counter() - start:.0f} s, {verdict}")
    return bool(names) or not failed
