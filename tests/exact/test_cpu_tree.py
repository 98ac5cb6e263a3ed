"""On the CPU, a search through the tree gives the bits that a scan gives."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuknn import NearestNeighbors
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.exact.cpu import sweep, tree
from gpuknn._engines.exact.ops import count_within, knn, prepare_index, rows_within
from tests.helpers.hostile import CASES, DTYPES, make_data
from tests.helpers.oracle import assert_same_bits

METRICS = [
    *map(Metric, ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "haversine")),
    *(Metric("minkowski", p) for p in (1.5, 3.0, 60.0)),
]


def grid(rng, n, width, dtype):
    return rng.integers(-4, 5, (n, width)) * rng.choice([1, 0.1, np.pi / 4])


def near_ties(rng, n, width, dtype):
    """Lengths that differ in float64, and that float32 may round to one distance."""
    return grid(rng, n, width, dtype) * (1 + np.finfo(dtype).eps * rng.integers(-2, 3, (n, width)))


def any_scale(rng, n, width, dtype):
    limits = np.finfo(dtype)
    exponent = rng.integers(limits.minexp - limits.nmant, limits.maxexp - 4)
    return np.ldexp(rng.uniform(-8, 8, (n, width)), exponent)


@pytest.fixture
def built(monkeypatch):
    """The trees that have been built."""
    trees, build = [], tree.Tree
    monkeypatch.setattr(tree, "Tree", lambda *args: trees.append(build(*args)) or trees[-1])
    return trees


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: f"{metric.name}-{metric.p}")
def test_the_tree_gives_the_bits_of_a_scan(monkeypatch, rng, built, metric, dtype):
    monkeypatch.setattr(tree, "_beats_scan", lambda shape, metric, k: True)
    monkeypatch.setattr(tree, "_BUILD_COST", 0)
    monkeypatch.setattr(tree, "_MAX_PAIRS", 100)
    monkeypatch.setattr(tree, "_CANDIDATE_COST", 4)
    monkeypatch.setattr(tree, "_SAMPLE_STEP", 4)
    monkeypatch.setattr(tree, "_COUNTED_QUERIES", 8)
    monkeypatch.setattr(tree, "SWEPT_POWERS", ())
    backend, cases = CpuBackend(1), [*CASES, *[grid, near_ties, any_scale] * 3]
    for case in cases:
        width = 2 if metric.name == "haversine" else rng.choice([1, 2, 3, 9])
        Q, X = make_data(case, 150, width, dtype, seed=rng.integers(2**32))
        Q = np.vstack([Q[:12], X[:4], np.full((1, width), np.finfo(dtype).max / 2, dtype)])
        index = prepare_index(backend, X, metric)
        scan = index._replace(lazy_tree=None)
        distances, indices = knn(backend, scan, Q, len(X), "exact")
        for k in (1, rng.integers(2, 30), rng.integers(len(X) - 1, len(X) + 1)):
            found = knn(backend, index, Q, k, "exact")
            assert_same_bits(found, (distances[:, :k], indices[:, :k]))
        for radius in (float(distances[0, rng.integers(30)]), rng.choice([-1, 0, 4, np.inf])):
            expected = rows_within(backend, scan, Q, radius, 3)
            for ours, theirs in zip(
                rows_within(backend, index, Q, radius, 3), expected, strict=True
            ):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        within = rows_within(backend, index, Q, float(distances[1, 5]))
        np.testing.assert_array_equal(within.indices, indices[distances <= distances[1, 5]])
        counts = count_within(backend, index, Q, float(distances[1, 5]))
        np.testing.assert_array_equal(counts, (distances <= distances[1, 5]).sum(axis=1))
    assert len(built) > len(cases) // 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS[:5], ids=lambda metric: metric.name)
def test_a_sweep_gives_the_bits_of_a_scan(monkeypatch, rng, metric, dtype):
    """Each radius is some row's very distance, and the rows end within a panel or with one."""
    monkeypatch.setattr(tree, "_beats_scan", lambda shape, metric, k: True)
    monkeypatch.setattr(tree, "_BUILD_COST", 0)
    monkeypatch.setattr(tree, "_COPIED_VALUE_COST", -np.inf)
    monkeypatch.setattr(sweep, "_BATCH_PAIRS", 200)
    swept, reached = [], sweep.Sweep.reached
    monkeypatch.setattr(sweep.Sweep, "reached", lambda *args: swept.append(1) or reached(*args))
    backend, cases = CpuBackend(1), [*CASES, *[grid, near_ties, any_scale] * 3]
    for case in cases:
        width = 2 if metric.name == "haversine" else rng.choice([1, 2, 3, 7, 16])
        Q, X = make_data(case, rng.choice([150, 1024, 1100]), width, dtype, rng.integers(2**32))
        Q = np.vstack([Q[:6], X[:2], np.full((1, width), np.finfo(dtype).max / 2, dtype)])
        Q[1] = np.clip(Q[1], -1e30, 1e30) * 1000
        index = prepare_index(backend, X, metric)
        scan = index._replace(lazy_tree=None)
        distances, _ = knn(backend, scan, Q, 100, "exact")
        for radius in (*distances[[0, 1, 7], rng.integers(100, size=3)].tolist(), np.inf):
            found = (rows_within(backend, each, Q, radius, by_row=True) for each in (index, scan))
            for ours, theirs in zip(*found, strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
    assert len(swept) > len(cases)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float32])
def test_one_tree_is_built_when_it_pays_and_is_not_kept_in_copies(rng, built, dtype):
    X, Q = (np.round(rng.normal(size=(n, 2)) * 20).astype(dtype) for n in (4000, 400))
    model = NearestNeighbors(device="cpu", n_jobs=2).fit(X)
    expected, size = model.kneighbors(Q[:5]), len(pickle.dumps(model))
    assert not built
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(model.kneighbors, [Q] * 3))
    assert len(pickle.dumps(model)) == size
    answers.append(copy.deepcopy(model).kneighbors(Q[:5]))
    assert len(built) == 1
    for distances, indices in answers:
        assert_same_bits((distances[:5], indices[:5]), expected)


@pytest.mark.parametrize("metric", ["euclidean", "haversine"])
def test_repeated_queries_get_the_answers_that_they_get_alone(rng, built, metric):
    X, Q = (np.round(rng.normal(size=(n, 2)) * 4) / 8 for n in (3000, 900))  # Some are -0.
    model = NearestNeighbors(metric=metric, device="cpu").fit(X)
    alone = zip(*map(model.kneighbors, np.split(Q, 9)), strict=True)
    assert_same_bits(model.kneighbors(Q), tuple(map(np.vstack, alone)))
    assert built


@pytest.mark.parametrize("n_rows", [3000, 2**21])
def test_many_rows_within_a_radius_come_in_row_order(monkeypatch, rng, built, n_rows):
    """With the most rows, a query's place and a row's number do not fit 32 bits."""
    monkeypatch.setattr(tree, "_ROWS_PER_LISTED", n_rows)
    monkeypatch.setattr(tree, "SWEPT_POWERS", ())
    X, Q = np.arange(n_rows, 0, -1.0)[:, None], rng.integers(9, 2000, (1500, 1))
    model = NearestNeighbors(device="cpu", n_jobs=1).fit(X)
    found = np.vstack(model.radius_neighbors(Q, 4)[1])
    np.testing.assert_array_equal(found, n_rows - Q + np.arange(-4, 5))
    assert built


def test_updates_are_seen_once_there_is_a_tree(rng, built):
    X = rng.normal(size=(3000, 2))
    model = NearestNeighbors(n_neighbors=2, metric="manhattan", device="cpu").fit(X)
    second = model.kneighbors(X[:300])[1][:, 1]
    assert built
    model.add(X[:300] + 100)
    np.testing.assert_array_equal(model.kneighbors(X[:300] + 100)[1][:, 0], 3000 + np.arange(300))
    model.remove([0])
    assert model.kneighbors(X[:300])[1][0, 0] == second[0]
