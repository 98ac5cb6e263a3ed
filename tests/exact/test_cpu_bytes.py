"""On the CPU, single queries that screen an int8 copy get the bits that a scan gives."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuknn import NearestNeighbors
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.exact.cpu import byte_screen
from gpuknn._engines.exact.ops import knn, prepare_index
from gpuknn._engines.filters import make_subset
from tests.helpers.hostile import CASES, DTYPES, make_data
from tests.helpers.oracle import assert_same_bits

BACKEND = CpuBackend(1)


@pytest.fixture
def answered(monkeypatch):
    """Whether the screen answered each search, which it now tries on any number of rows."""
    monkeypatch.setattr(byte_screen, "_VALUES", range(2**30))
    outcomes, search = [], byte_screen.ByteScreen.search

    def noted(*arguments):
        found = search(*arguments)
        outcomes.append(found is not None)
        return found

    monkeypatch.setattr(byte_screen.ByteScreen, "search", noted)
    return outcomes


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(byte_screen, "_SEARCHES_PER_BUILD", 1)
    monkeypatch.setattr(byte_screen, "_ROWS_PER_SURVIVOR", 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "inner_product"])
def test_the_screen_gives_the_bits_of_a_scan(rng, answered, eager, metric, dtype):
    for case in CASES:
        Q, X = make_data(case, 300, 67, dtype)
        index = prepare_index(BACKEND, X, Metric(metric))
        scan, most = index._replace(byte_screen=None), make_subset(BACKEND, rng.random(300) < 0.8)
        for queries, k, allowed in ((Q[:1], 1, None), (Q[1:5], 7, most), (X[-2:], 3, None)):
            found, expected = (knn(BACKEND, i, queries, k, "exact", allowed) for i in (index, scan))
            assert_same_bits(found, expected)
    assert np.mean(answered) > 0.5


def test_rounding_errors_that_all_point_one_way(answered, eager):
    """Row 5 has the largest sum, but is rounded down where the others are rounded up."""
    X = np.full((20, 200), 10.51)
    X[:, 1:7], X[5] = 9.51, 10.49
    X[:, 0] = 127
    index = prepare_index(BACKEND, X, Metric("inner_product"))
    assert knn(BACKEND, index, np.ones((1, 200)), 1, "exact")[1].item() == 5
    assert answered == [True]


def test_the_widest_rows_do_not_overflow_the_sums(answered, eager):
    X = np.ones((8, 4096), np.float32) * np.float32([[1], [-1]] * 4)
    index = prepare_index(BACKEND, X, Metric("cosine"))
    assert knn(BACKEND, index, X[1:2], 2, "exact")[1].tolist() == [[1, 3]]
    assert answered == [True]


def test_the_copy_is_made_when_it_pays_and_is_not_saved(rng, answered):
    X, Q = (rng.standard_normal((n, 64), np.float32) for n in (2000, 40))
    model = NearestNeighbors(device="cpu").fit(X)
    expected, size = model.kneighbors(Q), len(pickle.dumps(model))
    model.kneighbors(Q[:1])
    assert not any(answered)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(model.kneighbors, Q[:, None]))
    assert_same_bits(tuple(map(np.vstack, zip(*answers, strict=True))), expected)
    assert sum(answered) > 20 and len(pickle.dumps(model)) == size
    nearest, second = expected[1][0, :2]
    assert model.remove([nearest]).kneighbors(Q[:1])[1][0, 0] == second
    assert model.add(Q[:1]).kneighbors(Q[:1])[1][0, 0] == len(X)
