"""Seeded property tests: the answer is exact on data built to defeat a low-precision screen.

Each case takes ``(rng, n, width, dtype)`` and returns ``n`` vectors. The first `N_QUERIES` of them
are the queries, and the rest are the rows.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from conftest import EMULATED, EMULATOR_ROUTES, GPU_ROUTES
from gpuknn import NearestNeighbors
from gpuknn._core.device.card import override
from oracle import METRICS, assert_same_bits, check_neighbors

N_QUERIES = 36
DTYPES = ["float32", "float64"]

# Squares of these overflow, and squares of their inverses underflow.
HUGE = {"float32": 1e30, "float64": 1e200}

# Relative differences this small are still far above the type's own rounding.
FINE = {"float32": 1e-4, "float64": 1e-11}


def ordinary(rng, n, width, dtype):
    return rng.normal(size=(n, width))


def large_offset(rng, n, width, dtype):
    return rng.normal(size=(n, width)) + rng.normal(size=width) / FINE[dtype]


def huge_scale(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype]


def tiny_scale(rng, n, width, dtype):
    return rng.normal(size=(n, width)) / HUGE[dtype]


def large_but_squarable(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype] ** 0.5


def small_but_squarable(rng, n, width, dtype):
    return rng.normal(size=(n, width)) / HUGE[dtype] ** 0.5


def near_overflow(rng, n, width, dtype):
    """The distances fit the type, but the sum of a column does not."""
    return (1 + 0.01 * rng.normal(size=(n, width))) * (float(np.finfo(dtype).max) / 4)


def uneven_features(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * 10 ** rng.uniform(-6, 6, width)


def one_dominant_feature(rng, n, width, dtype):
    """One feature sets the scale, and the others decide the order."""
    data = rng.normal(size=(n, width))
    data[:, 0] = rng.integers(3, size=n) * 1e9
    return data


def uneven_rows(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * 10 ** rng.uniform(-4, 4, (n, 1))


def wildly_uneven_rows(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * HUGE[dtype] ** rng.uniform(-1, 1, (n, 1))


def outlying_row(rng, n, width, dtype):
    data = rng.normal(size=(n, width))
    data[n // 2] *= HUGE[dtype]
    return data


def outlying_queries(rng, n, width, dtype):
    data = rng.normal(size=(n, width))
    data[:6] *= np.array([[1e2], [1e5], [1e9], [1e-9], [HUGE[dtype]], [1 / HUGE[dtype]]])
    return data


def outliers_near_each_other(rng, n, width, dtype):
    """The rows that a screen cannot represent are the right answer to some queries."""
    data = rng.normal(size=(n, width))
    data[:: n // 7] *= HUGE[dtype]
    data[1] = data[n // 7] * 1.01
    return data


def heavy_tails(rng, n, width, dtype):
    return rng.standard_cauchy(size=(n, width))


def duplicates(rng, n, width, dtype):
    return rng.normal(size=(12, width))[rng.integers(12, size=n)]


def all_rows_equal(rng, n, width, dtype):
    data = np.tile(rng.normal(size=width), (n, 1))
    data[: N_QUERIES // 2] += rng.normal(size=(N_QUERIES // 2, width))
    return data


def mostly_zero(rng, n, width, dtype):
    return rng.normal(size=(n, width)) * (rng.random((n, 1)) < 0.3)


def tight_distant_clusters(rng, n, width, dtype):
    centres = rng.normal(size=(4, width)) / FINE[dtype]
    return centres[rng.integers(4, size=n)] + rng.normal(size=(n, width))


def ever_nearer(rng, n, width, dtype):
    """Each row beats those before it, so a threshold taken from the first rows is useless."""
    data = rng.normal(size=(n, width))
    data[N_QUERIES:] += np.linspace(300, 0, n - N_QUERIES)[:, None]
    return data


def sorted_rows(rng, n, width, dtype):
    """The nearest rows are consecutive, so a sample of whole tiles has all of them or none."""
    data = rng.normal(size=(n, width))
    data[:, 0] *= 100
    data[N_QUERIES:, 0].sort()
    return data


def periodic(rng, n, width, dtype):
    """A sample taken at a stride of a power of two sees only one cluster."""
    return 30 * rng.normal(size=(16, width))[np.arange(n) % 16] + rng.normal(size=(n, width))


def lattice(rng, n, width, dtype):
    return rng.integers(-1, 2, (n, width))


def thin_shell(rng, n, width, dtype):
    """Every row is as far from the queries as any other, to within fp16's resolution."""
    data = rng.normal(size=(n, width))
    data *= (1 + FINE[dtype] * rng.normal(size=(n, 1))) / np.linalg.norm(data, axis=1)[:, None]
    data[:N_QUERIES] *= FINE[dtype]
    return data


def near_copies(rng, n, width, dtype):
    """Groups of rows that round to the same fp16 vector, seen from afar."""
    data = duplicates(rng, n, width, dtype) * (1 + FINE[dtype] * rng.normal(size=(n, width)))
    data[:N_QUERIES] = rng.normal(size=(N_QUERIES, width))
    return data


def rounding_midpoints(rng, n, width, dtype):
    """Values halfway between two fp16 numbers, so that a row's rounding errors add up."""
    data = 1 + 2.0**-11 * (rng.uniform(0.9, 1.1, (n, 1)) + rng.uniform(-0.1, 0.1, (n, width)))
    data[:N_QUERIES] *= rng.choice([0.5, 2], (N_QUERIES, 1))
    data[1::2] = -data[: n - 1 : 2]  # A mean of zero: centring leaves the values where they are.
    return data


CASES = [
    ordinary,
    large_offset,
    huge_scale,
    tiny_scale,
    large_but_squarable,
    small_but_squarable,
    near_overflow,
    uneven_features,
    one_dominant_feature,
    uneven_rows,
    wildly_uneven_rows,
    outlying_row,
    outlying_queries,
    outliers_near_each_other,
    heavy_tails,
    duplicates,
    all_rows_equal,
    mostly_zero,
    tight_distant_clusters,
    ever_nearer,
    sorted_rows,
    periodic,
    lattice,
    thin_shell,
    near_copies,
    rounding_midpoints,
]


def make_data(case, n_rows, width, dtype, seed=0):
    data = case(np.random.default_rng(seed), N_QUERIES + n_rows, width, dtype).astype(dtype)
    return data[:N_QUERIES], data[N_QUERIES:]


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
