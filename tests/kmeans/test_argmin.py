"""The nearest row is the one that a search finds, bit for bit, on every route."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import metrics

import gpuknn
from gpuknn import (
    KMeans,
    NearestNeighbors,
    pairwise_distances_argmin,
    pairwise_distances_argmin_min,
)
from gpuknn._core.device.card import override
from tests.helpers import hostile
from tests.helpers.oracle import ALL_METRICS, assert_same_bits, check_neighbors
from tests.helpers.routes import nearest_routes

COUNTS = [1, 2, 31, 33, 255, 257, 1000]
WIDTHS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 31, 32, 33, 64, 65, 128, 130]


def hostile_data(case, n_rows, n_centres, width, dtype):
    """Rows that begin with the case's queries, and centres from all over the rest."""
    queries, others = hostile.make_data(case, n_rows + n_centres, width, dtype)
    is_centre = np.zeros(len(others), bool)
    is_centre[np.random.default_rng(1).choice(len(others), n_centres, replace=False)] = True
    return np.vstack([queries, others[~is_centre]]), others[is_centre]


def check_every_route(device, X, centres, metric="euclidean"):
    """Both the function and `KMeans.predict` agree with a search."""
    expected = [a.ravel() for a in NearestNeighbors(1, metric=metric).fit(centres).kneighbors(X)]
    model = KMeans(len(centres), metric=metric)
    model.cluster_centers_ = centres
    for name, forced in nearest_routes(device).items():
        with override(**forced):
            numbers, distances = pairwise_distances_argmin_min(X, centres, metric=metric)
            assert_same_bits((distances, numbers), expected, name)
            if metric in ("euclidean", "cosine"):
                assert_array_equal(model.predict(X), expected[1], f"predict on {name}")


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.small), "float64"])
@pytest.mark.parametrize("case", hostile.CASES)
def test_hostile_data(device, case, dtype):
    check_every_route(device, *hostile_data(case, 130, 70, 12, dtype))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("case", hostile.CASES)
@pytest.mark.spread
def test_hostile_data_of_random_shape(device, case, metric):
    rng = np.random.default_rng([hostile.CASES.index(case), len(metric)])
    shape = rng.integers(300, 2000), rng.choice(COUNTS[2:]), rng.choice(WIDTHS)
    dtype = "float64" if rng.random() < 0.25 else "float32"
    check_every_route(device, *hostile_data(case, *shape, dtype), metric)


@pytest.mark.small
@pytest.mark.parametrize("metric", ["cosine", "inner_product", "sqeuclidean"])
@pytest.mark.parametrize("case", [hostile.ordinary, hostile.mostly_zero, hostile.near_copies])
def test_other_product_metrics(device, case, metric):
    check_every_route(device, *hostile_data(case, 100, 40, 9, "float32"), metric)


@pytest.mark.small
@pytest.mark.parametrize("n_centres", COUNTS)
def test_any_number_of_centres(device, n_centres):
    check_every_route(device, *hostile_data(hostile.ordinary, 100, n_centres, 6, "float32"))


@pytest.mark.parametrize(
    "width", [pytest.param(w, marks=[pytest.mark.small] * (w in (1, 3, 17, 130))) for w in WIDTHS]
)
def test_any_width(device, width):
    check_every_route(device, *hostile_data(hostile.ordinary, 221, 33, width, "float32"))


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 40])
def test_first_copy_of_a_centre_wins(nearest_route, rng, width):
    X = rng.normal(size=(150, width)).astype(np.float32)
    centres = X[rng.integers(20, size=270)]
    assert_array_equal(pairwise_distances_argmin(X, centres), cdist(X, centres).argmin(axis=1))


@pytest.mark.parametrize("size", [1e4, pytest.param(1e20, marks=pytest.mark.small), 1e37])
@pytest.mark.parametrize("width", [3, 40])
def test_outlying_centre(device, width, size):
    X, centres = hostile_data(hostile.ordinary, 150, 65, width, "float32")
    centres[7] *= size
    X[5] = centres[7] * 0.9
    check_every_route(device, X, centres)


@pytest.mark.small
def test_exact_ties_go_to_the_lower_row(nearest_route):
    X, centres = hostile_data(hostile.lattice, 150, 260, 6, "float32")
    assert_array_equal(pairwise_distances_argmin(X, centres), cdist(X, centres).argmin(axis=1))


@pytest.mark.gpu
@pytest.mark.parametrize("n_centres, width", [(256, 2), (1000, 16), (257, 130)])
@pytest.mark.parametrize("case", [hostile.ordinary, hostile.tight_distant_clusters])
def test_many_tiles_of_rows(gpu_device, case, n_centres, width):
    check_every_route(gpu_device, *hostile_data(case, 60_000, n_centres, width, "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("n_centres", [40, 300])
@pytest.mark.parametrize("width", [96, 123, 130])
def test_more_rows_than_the_cache_holds(gpu_device, n_centres, width):
    check_every_route(
        gpu_device, *hostile_data(hostile.ordinary, 200_000, n_centres, width, "float32")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_call_may_be_close(gpu_device, rng, dtype):
    X = rng.normal(size=(300_000, 20)).astype(dtype)
    check_every_route(gpu_device, X, np.tile(X[:50], (3, 1)))


@pytest.mark.parametrize(
    "metric", [pytest.param(m, marks=[pytest.mark.small] * (m == "manhattan")) for m in ALL_METRICS]
)
def test_every_metric(device, rng, metric):
    width = 2 if metric == "haversine" else 7
    X, Y = (rng.integers(0, 4, (n, width)).astype(np.float32) / 3 for n in (90, 40))
    p = 3 if metric == "minkowski" else None
    numbers, distances = pairwise_distances_argmin_min(
        X, Y, metric=metric, metric_kwargs=p and {"p": p}
    )
    check_neighbors((distances[:, None], numbers[:, None]), X, Y, 1, metric, p)


@pytest.mark.parametrize(
    "options", [{}, {"axis": 0}, {"metric_kwargs": {"squared": True}}, {"metric": "l1"}], ids=str
)
def test_matches_scikit_learn(device, rng, options):
    X, Y = rng.normal(size=(60, 5)), rng.normal(size=(25, 5))
    expected = metrics.pairwise_distances_argmin_min(X, Y, **options)
    numbers, distances = pairwise_distances_argmin_min(X, Y, **options)
    assert_array_equal(numbers, expected[0], strict=True)
    assert_allclose(distances, expected[1], rtol=1e-10)
    assert_array_equal(pairwise_distances_argmin(X, Y, **options), numbers, strict=True)


@pytest.mark.parametrize("precision", ["3xtf32", "tf32"])
def test_lower_precision_finds_a_row_that_is_nearly_nearest(nearest_route, rng, precision):
    X, Y = (rng.normal(size=(n, 40)).astype(np.float32) for n in (500, 300))
    full = cdist(X, Y)
    numbers, distances = pairwise_distances_argmin_min(X, Y, precision=precision)
    assert_allclose(full[np.arange(len(X)), numbers], full.min(axis=1), rtol=3e-3)
    assert_allclose(distances, full.min(axis=1), rtol=3e-3)


def test_batches_change_no_bit(device, rng):
    X, Y = (rng.normal(size=(n, 30)).astype(np.float32) for n in (9000, 20))
    expected = pairwise_distances_argmin_min(X, Y)
    with gpuknn.config_context(memory_limit=1 << 20):
        assert_same_bits(pairwise_distances_argmin_min(X, Y)[::-1], expected[::-1])


def test_float64_is_not_rounded_to_match_float32(device):
    X, Y = np.float32([[1]]), np.array([[1 + 2e-12], [1 - 1e-12]])
    numbers, distances = pairwise_distances_argmin_min(X, Y)
    assert (numbers[0], distances.dtype) == (1, np.float64)


@pytest.mark.small
@pytest.mark.parametrize("value, message", [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_bad_values_are_refused(nearest_route, rng, value, message):
    good = rng.normal(size=(70, 5)).astype(np.float32)
    bad = good.copy()
    bad[-1, -1] = value
    for X, Y in ((good, bad), (bad, good)):
        with pytest.raises(ValueError, match=message):
            pairwise_distances_argmin(X, Y)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"axis": 2}, "'axis' parameter"),
        ({"metric": "nearness"}, "'metric' parameter"),
        ({"metric_kwargs": 3}, "'metric_kwargs' parameter"),
        ({"metric_kwargs": {"p": 3}}, "unexpected keyword"),
        ({"Y": np.eye(2)}, "Incompatible dimension"),
        ({"Y": np.empty((0, 3))}, "0 sample"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances_argmin(**{"X": np.eye(3), "Y": np.eye(3)} | options)
