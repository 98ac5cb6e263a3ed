"""stress.py's `threads`: many kinds of search at once give the answers that each gives alone."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import cupy
import numpy as np

import gpuknn
import workloads as w
from checks import Cases
from subjects import SEARCHERS, Answers, Searcher, host, keys, make_rows, require_same

T = TypeVar("T")

CALLS = w.scaled(25, 2)


def together(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Start the tasks at once, each on a thread and a stream of its own, and raise every error."""
    gate, interval = threading.Barrier(len(tasks)), sys.getswitchinterval()

    def on_stream(task: Callable[[], T]) -> T:
        gpuknn.set_config(device=w.DEVICE, progress=False)
        with cupy.cuda.Stream(non_blocking=True):
            gate.wait()
            return task()

    cupy.cuda.runtime.deviceSynchronize()
    sys.setswitchinterval(1e-4)  # for more interleavings
    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(on_stream, task) for task in tasks]
    sys.setswitchinterval(interval)
    if errors := [error for future in futures if (error := future.exception())]:
        raise BaseExceptionGroup("threads failed", errors)
    return [future.result() for future in futures]


def search_at_once(searcher: Searcher, rows: Callable[[], np.ndarray]) -> str:
    X, Q = rows(), make_rows(w.scaled(2048, 256), 64, seed=1)
    index, on_card = searcher.fitted(X, cupy), cupy.asarray(Q)
    index.remove(keys(np.arange(0, len(X), 100))["ids"])

    def answer(queries: Any, **chosen: Any) -> Answers:
        distances, ids = index.kneighbors(queries, **chosen)
        return {"distances": host(distances), "neighbours": host(ids)}

    allowed = cupy.asarray(np.arange(len(X)) % 6 > 0)
    calls = {
        "one NumPy query": partial(answer, Q[:1]),
        "another NumPy query": partial(answer, Q[1:2]),
        "8 NumPy queries": partial(answer, Q[:8]),
        "3 queries": partial(answer, on_card[:3]),
        "all queries": partial(answer, on_card),
        "a filter": partial(answer, on_card[:243], filter=allowed),
        "labels": partial(answer, on_card[:81], labels=np.arange(81) % 3),
        "exclusions": partial(answer, on_card[:27], exclude=answer(Q[:27])["neighbours"]),
    }
    alone = {name: call() for name, call in calls.items()}

    def repeat(name: str) -> None:
        for number in range(CALLS):
            require_same(calls[name](), alone[name], f"in call {number} with {name}")

    together([partial(repeat, name) for name in calls])
    return f"{CALLS * len(calls)} calls from {len(calls)} threads agree"


def threads() -> Cases:
    rows = cache(partial(make_rows, w.scaled(200_000, 1000), 64))
    for name, searcher in SEARCHERS.items():
        yield name, partial(search_at_once, searcher, rows)
