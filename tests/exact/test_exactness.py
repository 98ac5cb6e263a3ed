"""Seeded property tests: the answer is exact on data built to defeat a low-precision screen."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from gpuknn import NearestNeighbors
from gpuknn._core.device.card import override
from tests.helpers.hostile import (
    CASES,
    DTYPES,
    N_QUERIES,
    all_rows_equal,
    duplicates,
    ever_nearer,
    large_offset,
    lattice,
    make_data,
    near_copies,
    one_dominant_feature,
    ordinary,
    outlying_queries,
    outlying_row,
    periodic,
    sorted_rows,
    thin_shell,
    tight_distant_clusters,
    tiny_scale,
    uneven_rows,
)
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors
from tests.helpers.routes import EMULATED, EMULATOR_ROUTES, GPU_ROUTES


def search(device, Q, X, metric, *counts):
    """Return the answer for each k in ``counts``, once every route has given the same bits.

    That leaves the oracle, which takes far longer than the searches, one answer to check.
    """
    routes = {"cpu": {}} if device == "cpu" else EMULATOR_ROUTES if EMULATED else GPU_ROUTES
    first = None
    for name, forced in routes.items():
        with override(**forced):
            model = NearestNeighbors(metric=metric).fit(X)
            answers = [model.kneighbors(Q, k) for k in counts]
        first = first or answers
        for k, answer, expected in zip(counts, answers, first, strict=True):
            assert_same_bits(answer, expected, f"k={k} on {name}, against the first route")
    return first


def every_combination():
    """Each case is `small` under euclidean in both types, and under one other metric in turn."""
    others = [(metric, dtype) for metric in METRICS[1:] for dtype in DTYPES]
    for number, case in enumerate(CASES):
        for metric in METRICS:
            for dtype in DTYPES:
                small = metric == "euclidean" or (metric, dtype) == others[number % len(others)]
                yield pytest.param(case, metric, dtype, marks=[pytest.mark.small] * small)


@pytest.mark.parametrize("case, metric, dtype", list(every_combination()))
def test_hostile_data(device, case, metric, dtype):
    Q, X = make_data(case, 1100, 20, dtype)
    check_neighbors(*search(device, Q, X, metric, 10), Q, X, 10, metric)


@pytest.mark.parametrize("case", CASES)
def test_hostile_data_under_correlation(device, case):
    Q, X = make_data(case, 1100, 20, "float32")
    check_neighbors(*search(device, Q, X, "correlation", 10), Q, X, 10, "correlation")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("case", CASES)
@pytest.mark.spread
def test_hostile_data_of_random_shape(device, case, seed):
    rng = np.random.default_rng([CASES.index(case), seed])
    n_rows, width = rng.integers(300, 5000), rng.choice([1, 2, 3, 7, 33, 64, 130])
    metric, dtype = METRICS[seed], str(rng.choice(DTYPES))
    Q, X = make_data(case, n_rows, width, dtype, seed)
    counts = (1, int(rng.integers(2, 300)))
    for k, result in zip(counts, search(device, Q, X, metric, *counts), strict=True):
        check_neighbors(result, Q, X, k, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.spread
def test_screening_changes_no_bit(device, case, metric):
    """With k = n nothing is discarded, so a smaller k must give the start of that answer."""
    Q, X = make_data(case, 700, 9, "float32")
    (distances, indices), *results = search(device, Q, X, metric, len(X), 1, 7)
    check_neighbors((distances, indices), Q, X, len(X), metric)
    for k, result in zip((1, 7), results, strict=True):
        assert_same_bits(result, (distances[:, :k], indices[:, :k]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", [ordinary, outlying_queries, tight_distant_clusters, near_copies])
@pytest.mark.spread
def test_answer_does_not_depend_on_the_batch(route, case, metric, dtype):
    Q, X = make_data(case, 3000, 37, dtype)
    model = NearestNeighbors(n_neighbors=8, metric=metric).fit(X)
    distances, indices = model.kneighbors(Q)
    rng = np.random.default_rng(1)
    for batch in ([0], [4], [35], [9, 3], range(7, 24), rng.integers(N_QUERIES, size=700)):
        assert_same_bits(model.kneighbors(Q[batch]), (distances[batch], indices[batch]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", [ordinary, large_offset, tight_distant_clusters, near_copies])
def test_float64_queries_are_not_rounded_to_float32_rows(device, case, metric):
    Q, X = make_data(case, 1100, 20, "float32")
    Q = Q * (1 + 1e-8 * np.random.default_rng(1).normal(size=Q.shape))
    check_neighbors(*search(device, Q, X, metric, 10), Q, X, 10, metric)


@pytest.mark.parametrize("scale", [1e-120, 1e120])
@pytest.mark.parametrize("metric", METRICS)
def test_float64_queries_beyond_the_range_of_float32_rows(device, metric, scale):
    Q, X = make_data(ordinary, 1100, 20, "float32")
    Q = Q.astype(np.float64) * scale
    check_neighbors(*search(device, Q, X, metric, 10), Q, X, 10, metric)


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "inner_product"])
def test_exact_ties_go_to_the_lower_row(route, metric, dtype):
    """Small integers leave no rounding, so there is only one right answer."""
    Q, X = make_data(lattice, 1500, 6, dtype)
    full = -Q @ X.T if metric == "inner_product" else cdist(Q, X, "sqeuclidean")
    indices = NearestNeighbors(n_neighbors=40, metric=metric).fit(X).kneighbors(Q)[1]
    assert_array_equal(indices, np.argsort(full, axis=1, kind="stable")[:, :40])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_first_copies_are_returned_at_distance_zero(route, metric, dtype):
    Q, X = make_data(duplicates, 9000, 13, dtype)
    distances, indices = NearestNeighbors(n_neighbors=9, metric=metric).fit(X).kneighbors(Q)
    assert_array_equal(distances, 0)
    assert_array_equal(indices, [np.flatnonzero((query == X).all(axis=1))[:9] for query in Q])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("case", [ordinary, all_rows_equal, tight_distant_clusters, ever_nearer])
def test_more_survivors_than_a_workspace_holds(device, case, metric):
    Q, X = make_data(case, 30_000, 8, "float32")
    check_neighbors(*search(device, Q, X, metric, 20), Q, X, 20, metric)


LARGE = [
    (ordinary, 100_000, 128, "float32", "euclidean", 10),
    (ordinary, 100_000, 128, "float32", "cosine", 100),
    (ordinary, 100_000, 200, "float32", "inner_product", 1),
    (ordinary, 300_000, 3, "float32", "euclidean", 10),
    (ordinary, 150_000, 24, "float32", "sqeuclidean", 3000),
    (large_offset, 200_000, 24, "float32", "euclidean", 10),
    (large_offset, 100_000, 24, "float64", "euclidean", 100),
    (tiny_scale, 100_000, 24, "float32", "euclidean", 10),
    (one_dominant_feature, 100_000, 24, "float32", "euclidean", 10),
    (uneven_rows, 100_000, 24, "float32", "inner_product", 10),
    (outlying_row, 200_000, 24, "float32", "euclidean", 10),
    (outlying_queries, 100_000, 24, "float32", "euclidean", 10),
    (duplicates, 100_000, 24, "float32", "cosine", 10),
    (all_rows_equal, 100_000, 24, "float32", "euclidean", 10),
    (tight_distant_clusters, 200_000, 24, "float32", "euclidean", 10),
    (tight_distant_clusters, 100_000, 24, "float64", "sqeuclidean", 100),
    (ever_nearer, 200_000, 24, "float32", "euclidean", 100),
    (sorted_rows, 200_000, 24, "float32", "euclidean", 100),
    (periodic, 262_144, 24, "float32", "euclidean", 10),
    (lattice, 200_000, 12, "float32", "sqeuclidean", 100),
    (thin_shell, 100_000, 24, "float32", "euclidean", 10),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case, n_rows, width, dtype, metric, k", LARGE)
def test_hostile_data_at_scale(gpu_device, case, n_rows, width, dtype, metric, k):
    """Several tiles of queries are searched, and a sample from each of them is checked."""
    Q, X = make_data(case, n_rows, width, dtype)
    rng = np.random.default_rng(1)
    pairs = X[rng.integers(n_rows, size=(2, 700))]
    Q = np.vstack([Q, 0.9 * pairs[0] + 0.1 * pairs[1]])
    [(distances, indices)] = search(gpu_device, Q, X, metric, k)
    sample = np.r_[:N_QUERIES, N_QUERIES : len(Q) : 7, len(Q) - 1]
    check_neighbors((distances[sample], indices[sample]), Q[sample], X, k, metric)
