"""The CPU backend's distance matrices: tiles, threads and workspace."""

import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

from gpuknn import pairwise_distances
from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from tests.helpers.data import options, sample
from tests.helpers.oracle import ALL_METRICS, PRODUCT_METRICS, check_matrix


@pytest.mark.parametrize("metric", ALL_METRICS)
def test_threads_change_no_bit_and_leave_the_input_alone(monkeypatch, rng, metric):
    Q, X = (sample(rng, n, 7, metric, "float64") for n in (250, 1100))
    Q.flags.writeable = X.flags.writeable = False
    expected = pairwise_distances(Q, X, metric, device="cpu", n_jobs=1, **options(metric))
    check_matrix(expected[::83], Q[::83], X, metric, **options(metric))
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    result = pairwise_distances(Q, X, metric, device="cpu", n_jobs=5, **options(metric))
    assert_array_equal(result, expected)


@pytest.mark.parametrize("n_columns, width", [(1, 40), (3, 5), (131, 33), (1027, 517)])
@pytest.mark.parametrize("metric", PRODUCT_METRICS)
def test_blas_gives_a_row_the_same_bits_in_any_position(rng, metric, n_columns, width):
    Q, X = np.tile(rng.normal(size=width), (200, 1)), rng.normal(size=(n_columns, width))
    alone = pairwise_distances(Q[:1], X, metric, device="cpu")
    assert_array_equal(pairwise_distances(Q, X, metric, device="cpu"), alone.repeat(200, axis=0))


@pytest.mark.parametrize("metric", ["euclidean", "correlation", "minkowski", "hellinger"])
def test_workspace_does_not_grow_with_the_rows(rng, metric):
    X = rng.random((100_000, 64), np.float32)
    for pair in ((X[:3], X), (X, X[:3])):
        tracemalloc.start()
        try:
            distances = pairwise_distances(*pair, metric, device="cpu", n_jobs=1, **options(metric))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak - distances.nbytes < X.nbytes / 4


def test_to_numpy_fills_the_array_that_it_is_given():
    out = np.zeros((3, 3))
    assert CpuBackend().to_numpy(np.eye(3), out=out) is out
    assert_array_equal(out, np.eye(3))


def test_blas_gets_its_threads_back_when_the_first_worker_is_not_the_last():
    def blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    both_inside, first_left = threading.Barrier(2, timeout=60), threading.Event()

    def task(waits):
        both_inside.wait()
        return first_left.wait(60) if waits else True

    before = blas_threads()
    with parallel.map_tasks(task, [False, True], 2) as results:
        assert next(results)
        first_left.set()
        assert next(results)
    assert blas_threads() == before
