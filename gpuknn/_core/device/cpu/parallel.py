"""Cutting work into tasks, and running them on threads that each call BLAS alone."""

from __future__ import annotations

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from ...base.pulse import pulse
from ...base.types import Metric

Task = TypeVar("Task")
Result = TypeVar("Result")

# Each block converts every row once, so blocks are not made smaller merely to occupy threads.
_MIN_BLOCK = 128
_MAX_BLOCK = 512

# A block's workspace grows with the number of neighbours that it returns.
_MAX_BLOCK_NEIGHBORS = 2**17

# Each shard of the rows ranks k of its own, which must stay cheap beside screening it.
_MIN_SHARD_ROWS_PER_NEIGHBOR = 64

# Work is counted in multiply-adds of the matrix product. A thread gets at least two milliseconds
# or so, and a pass over an array costs as much per value as dozens of them.
_MIN_WORK_PER_THREAD = 10**8
_WORK_PER_VALUE = 64
_WORK_PER_DIRECT_TERM = 16
_WORK_TO_WAKE_A_THREAD = 4 * 10**7
_TRIVIAL_WORK = 10**6

# Ctrl-C cannot stop a NumPy call, so a pass gives one no more values than this.
_MAX_RANGE_VALUES = 2**24
_SECONDS_BETWEEN_PULSES = 0.1


class Tasks(NamedTuple):
    """Each block of queries meets each shard of rows in one task."""

    blocks: list[slice]
    shards: list[slice]
    n_workers: int
    """Zero for a search so small that it runs on the calling thread."""


def split_search(
    n_queries: int, n_rows: int, width: int, k: int, metric: Metric, n_threads: int | None
) -> Tasks:
    """Split by queries where there are enough of them, and by rows too where there are not."""
    converting = pass_work(n_rows, width)
    screening = n_queries * n_rows * pair_work(width, metric)
    ranking = _WORK_PER_VALUE * n_queries * k * (width + 128)
    n_workers = count_workers(converting + screening + ranking, n_threads)
    lanes = max(1, n_workers)

    max_shards = max(1, n_rows // (_MIN_SHARD_ROWS_PER_NEIGHBOR * k))
    n_shards = min(max_shards, max(1, lanes // math.ceil(n_queries / _MIN_BLOCK)))
    lanes //= n_shards
    largest_block = max(1, min(_MAX_BLOCK, _MAX_BLOCK_NEIGHBORS // k))
    n_blocks = min(n_queries, lanes * math.ceil(n_queries / (lanes * largest_block)))
    return Tasks(_even_slices(n_queries, n_blocks), _even_slices(n_rows, n_shards), n_workers)


def split_queries(n_queries: int, n_rows: int, k: int, n_threads: int | None) -> Tasks:
    """Split a search that reads few of the rows for each query, and so gains nothing by shards."""
    n_lanes = max(1, min(n_queries // _MIN_BLOCK, n_threads or _usable_cores()))
    largest_block = max(1, min(4 * _MAX_BLOCK, _MAX_BLOCK_NEIGHBORS // k))
    n_blocks = min(n_queries, n_lanes * math.ceil(n_queries / (n_lanes * largest_block)))
    return Tasks(_even_slices(n_queries, n_blocks), [slice(n_rows)], n_lanes if n_lanes > 1 else 0)


def map_row_ranges(
    function: Callable[[slice], Result], shape: tuple[int, ...], n_threads: int | None
) -> list[Result]:
    """Make one pass, without BLAS, over an array of this ``shape``, in ranges of rows."""
    n_rows, width = shape
    work = _WORK_PER_VALUE * n_rows * width
    n_workers = min(n_rows, count_workers(work, n_threads))
    if n_workers <= 1 and n_rows * width <= _MAX_RANGE_VALUES:
        return [function(slice(None))]
    n_ranges = min(n_rows, n_workers * math.ceil(n_rows * width / (n_workers * _MAX_RANGE_VALUES)))
    return Workers(n_workers).map(function, _even_slices(n_rows, n_ranges), work)


class _Thread(threading.local):
    abandoned: threading.Event | None = None
    """In a worker of `map_tasks`, set once nobody waits for its results."""


_thread = _Thread()


def checkpoint() -> None:
    """Let a long task end here if it has been abandoned, or let its caller show progress."""
    if (abandoned := _thread.abandoned) is None:
        pulse()
    elif abandoned.is_set():
        raise CancelledError


class Workers:
    """Threads for a series of short passes. They start on demand, and end with this object."""

    def __init__(self, n_threads: int | None) -> None:
        self._n_threads = n_threads or _usable_cores()
        self._pool = ThreadPoolExecutor(max(1, self._n_threads - 1), thread_name_prefix="gpuknn")

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        work: int,
        *,
        uses_blas: bool = False,
    ) -> list[Result]:
        """Run tasks that together take this much ``work``, with NumPy's warnings off.

        The calling thread takes its turn at them, so it never waits for a thread to wake up.
        """
        waiting, results = deque(enumerate(tasks)), {}
        # BLAS's own threads would spin on after a product, and slow the next pass.
        blas = single_threaded_blas if uses_blas and work > _TRIVIAL_WORK else nullcontext()

        def drain() -> None:
            try:
                with blas, np.errstate(all="ignore"):
                    for number, task in _pop_all(waiting):
                        results[number] = function(task)
                        pulse()
            finally:
                waiting.clear()  # After an error or Ctrl-C, the others stop too.

        n_lanes = min(len(tasks), self._count_lanes(work))
        helpers = [self._pool.submit(drain) for _ in range(n_lanes - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                _result(helper)
        return [results[number] for number in range(len(tasks))]

    def split(self, length: int, longest: int, work: int) -> list[slice]:
        """As `balanced_slices`, but with as many for each thread that this ``work`` will get."""
        n_lanes = self._count_lanes(work)
        count = min(length, n_lanes * math.ceil(length / (n_lanes * longest)))
        return _even_slices(length, count) if length else []

    def _count_lanes(self, work: int) -> int:
        """Threads wake one after another, so the best number grows as the root of the work."""
        return max(1, min(self._n_threads, math.isqrt(work // _WORK_TO_WAKE_A_THREAD)))


def _pop_all(queue: deque[Task]) -> Iterator[Task]:
    """Yield items until the queue, which other threads also take from, is empty."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()


@contextmanager
def map_tasks(
    function: Callable[[Task], Result], tasks: Sequence[Task], n_workers: int
) -> Iterator[Iterator[Result]]:
    """Give the results in order. Leaving early, as on Ctrl-C, ends all tasks at a `checkpoint`."""
    if n_workers == 0:
        yield map(function, tasks)
        return
    if len(tasks) == 1:  # BLAS's own threads would wait for a core whenever the machine is busy.
        with single_threaded_blas:
            result = function(tasks[0])
        yield iter([result])
        return

    abandoned, submitted = threading.Event(), threading.Event()

    def run(task: Task) -> Result:
        _thread.abandoned = abandoned
        submitted.wait()  # A busy worker may take the core of the thread that starts the others.
        with single_threaded_blas:
            return function(task)

    pool = ThreadPoolExecutor(n_workers, thread_name_prefix="gpuknn")
    try:
        futures = deque(pool.submit(run, task) for task in tasks)
        submitted.set()
        yield map(_result, _pop_all(futures))
    finally:
        abandoned.set()
        submitted.set()
        pool.shutdown(cancel_futures=True)


def _result(future: Future[Result]) -> Result:
    """Wait in short spells, which also lets Ctrl-C in where a wait does not."""
    while not future.done():
        wait([future], _SECONDS_BETWEEN_PULSES)
        pulse()
    return future.result()


class _SingleThreadedBlas:
    """Holds BLAS to one thread while any worker, of any caller, is inside.

    With most libraries the limit is process-wide, so plain nested limits would restore each
    other's values. With some it is per thread, so every worker sets it, once in each spell. That
    takes long beside a small product, so a series of those is best made inside as a whole.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_inside = 0
        self._first_limit: Any = None
        self._limited = threading.local()

    def __enter__(self) -> None:
        with self._lock:
            if self._n_inside == 0:
                self._limited = threading.local()
            if not vars(self._limited):
                limit = self._limited.limit = _blas().limit(limits=1)
                if self._n_inside == 0:
                    self._first_limit = limit
                _give_up_control()
            self._n_inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if self._n_inside == 0:
                self._first_limit.restore_original_limits()
                _give_up_control()


single_threaded_blas = _SingleThreadedBlas()


def _give_up_control() -> None:
    """Let any thread set the limit, since the last worker to leave need not be the first to enter.

    threadpoolctl 3.8 heeds only the thread that last set it, until that leaves a ``with`` block.
    """
    with _blas().limit():
        pass


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def pair_work(width: int, metric: Metric) -> int:
    """The work of scoring one pair among many."""
    return (width + 32) * (1 if metric.has_product_form else _WORK_PER_DIRECT_TERM)


def pass_work(n_rows: int, width: int) -> int:
    """The work of one pass over each of these rows."""
    return _WORK_PER_VALUE * n_rows * (width + 16)


def gather_work(n_rows: int, width: int) -> int:
    """The work of scoring this many rows from anywhere in memory, in compiled code."""
    return _WORK_PER_DIRECT_TERM * n_rows * (width + 64)


def count_workers(work: int, n_threads: int | None) -> int:
    """The threads that this much work is worth: none if it is best left on the calling one."""
    worthwhile = work // _MIN_WORK_PER_THREAD
    return min(worthwhile, n_threads or _usable_cores()) if worthwhile else 0


@functools.cache
def _usable_cores() -> int:
    """The cores left by the affinity mask and by a container's quota."""
    return int(cpu_count())


def balanced_slices(length: int, longest: int) -> list[slice]:
    """The fewest slices that are no longer than ``longest``, all of about one length."""
    return _even_slices(length, math.ceil(length / longest)) if length else []


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def _even_slices(length: int, count: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]
