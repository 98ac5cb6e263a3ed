"""Which streams keep their caches, in a model of the pool."""

from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gpuknn._core.device.gpu.caches import StreamCaches
from tests.helpers.memory import MIB
from tests.helpers.processes import in_new_thread


class Pool:
    """Has a cache for each stream, and counts the allocations that miss it."""

    def __init__(self):
        self.cached, self.misses = Counter(), Counter()
        self.caches = StreamCaches(lambda: self, lambda handle: handle)

    def call(self, stream, size=6 * MIB):
        self.caches.use(stream)
        if self.cached[stream] < size:
            self.cached[stream] += size
            self.misses[stream] += 1

    def free_bytes(self):
        return self.cached.total()

    def free_all_blocks(self, stream=None):
        if stream is None:
            self.cached.clear()
        else:
            assert isinstance(stream, int)
            del self.cached[stream]


@pytest.fixture
def pool():
    return Pool()


@pytest.mark.parametrize("size", [512, 6 * MIB, 400 * MIB])
@pytest.mark.parametrize("n_handles", [32, 1000], ids=["in a cycle, as torch's", "always new"])
def test_new_streams(pool, size, n_handles):
    for number in range(500):
        for _ in range(3):
            pool.call(100 + number % n_handles, size)
        assert pool.free_bytes() <= min(16 * MIB + 3 * size, 70 * size)


@pytest.mark.parametrize("name", [int, lambda _: object()], ids=["stream", "per-thread stream"])
def test_new_threads(pool, name):
    for number in range(100, 200):
        in_new_thread(pool.call, name(number))
        assert pool.free_bytes() <= 24 * MIB


def test_a_steady_call_clears_up_after_threads_that_have_ended(pool):
    pool.call(0)
    with ExitStack() as stack:
        for stream in range(100, 120):
            stack.enter_context(ThreadPoolExecutor(1)).submit(pool.call, stream).result()
    pool.call(0)
    assert pool.cached == {0: 6 * MIB}


@pytest.mark.parametrize("delay", [5, 200])
def test_results_that_are_freed_long_after_their_call(pool, delay):
    results = deque()
    for stream in range(100, 1100):
        pool.call(stream)
        results.append(stream)
        if len(results) > delay:
            pool.cached[results.popleft()] += MIB
        assert pool.free_bytes() <= (40 if delay == 5 else 110) * MIB


def test_steady_streams_keep_their_caches_among_new_ones(pool):
    steady = range(10, 26)
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in steady]
        for new in range(100, 140):
            for thread, stream in zip(threads, steady, strict=True):
                thread.submit(pool.call, stream, 400 * MIB).result()
            for stream in (0, 8, 9):
                pool.call(stream, 400 * MIB)
            in_new_thread(pool.call, new)
    assert {pool.misses[stream] for stream in (0, 8, 9, *steady)} == {1}


def test_many_streams_with_small_caches_keep_them(pool):
    for number in range(500):
        pool.call(100 + number % 32, MIB // 4)
    assert set(pool.misses.values()) == {1}
