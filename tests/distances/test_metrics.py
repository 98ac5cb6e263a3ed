"""Each metric follows its definition in doc/metrics.md, in matrices and in searches."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuknn import NearestNeighbors, config_context, pairwise_distances
from gpuknn._core.base.metrics import METRIC_NAMES
from tests.helpers import hostile
from tests.helpers.data import options, sample, sample_with_special_rows
from tests.helpers.hostile import DTYPES, make_data
from tests.helpers.oracle import (
    ALL_METRICS,
    DIRECT_METRICS,
    DISTRIBUTION_METRICS,
    METRICS,
    PROMISED_TOLERANCE,
    assert_same_bits,
    check_matrix,
    check_neighbors,
)

pytestmark = pytest.mark.usefixtures("device")

ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
ANY_WIDTH = [metric for metric in DIRECT_METRICS if metric != "haversine"]
OTHER_SEARCHES = [metric for metric in ALL_METRICS if metric not in METRICS]


def check(Q, X, metric, **params):
    params = params or options(metric)
    check_matrix(pairwise_distances(Q, X, metric, **params), Q, X, metric, **params)


def test_every_name_is_covered():
    assert sorted([*ALL_METRICS, *ALIASES]) == list(METRIC_NAMES)


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_matrix(rng, metric, dtype):
    Q, X = (sample_with_special_rows(rng, n, 23, metric, dtype) for n in (19, 70))
    check(Q, X, metric)
    check_matrix(pairwise_distances(Q, None, metric, **options(metric)), Q, Q, metric, p=3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_odd_shapes(rng, metric, dtype):
    shapes = [(1, 1, 1), (3, 257, 1), (97, 3, 2), (63, 129, 3), (128, 64, 17), (65, 255, 33)]
    for m, n, width in [*shapes, (257, 1, 97), (1, 130, 256), (5, 7, 2100)]:
        check(sample(rng, m, width, metric, dtype), sample(rng, n, width, metric, dtype), metric)


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_near_pairs(rng, metric, dtype):
    X = sample(rng, 35, 24, metric, dtype)
    gaps = np.resize([1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 0], (len(X), 1))
    check((X * (1 + gaps * rng.normal(size=X.shape))).astype(dtype), X, metric)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ANY_WIDTH)
def test_extreme_scales_and_offsets(metric, dtype):
    for case in (
        hostile.large_offset,
        hostile.huge_scale,
        hostile.tiny_scale,
        hostile.near_overflow,
        hostile.uneven_features,
        hostile.wildly_uneven_rows,
        hostile.duplicates,
    ):
        Q, X = make_data(case, 41, 11, dtype)
        check(*((np.abs(Q), np.abs(X)) if metric in DISTRIBUTION_METRICS else (Q, X)), metric)


@pytest.mark.parametrize("metric", ANY_WIDTH)
def test_long_sums_do_not_drift(rng, metric):
    X = rng.random((9, 8192)).astype(np.float32)
    X[:3], X[3:5] = [[0.1], [0.7], [1.3]], X[3:5] < 0.5
    check(X[:7], X, metric)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", [0.3, 1.5, 7, 50, 1000])
def test_minkowski_powers_stay_in_range(p, dtype):
    for case in (hostile.ordinary, hostile.wildly_uneven_rows, hostile.uneven_features):
        check(*make_data(case, 41, 11, dtype), "minkowski", p=p)


@pytest.mark.parametrize(
    "name, params, same_as",
    [
        *((alias, {}, metric) for alias, metric in ALIASES.items()),
        ("minkowski", {}, "euclidean"),
        ("minkowski", {"p": 1}, "manhattan"),
        ("minkowski", {"p": np.inf}, "chebyshev"),
        ("euclidean", {"squared": True}, "sqeuclidean"),
        ("l2", {"squared": False}, "euclidean"),
    ],
    ids=str,
)
def test_other_names_for_a_metric(rng, name, params, same_as):
    X = sample(rng, 20, 6, name)
    expected = pairwise_distances(X, metric=same_as)
    assert_array_equal(pairwise_distances(X, metric=name, **params), expected, strict=True)


@pytest.mark.small
@pytest.mark.parametrize(
    "metric, a, b, expected",
    [
        ("cosine", [0, 0], [0, 0], 1),
        ("cosine", [0, 0], [1, 2], 1),
        ("correlation", [0.1] * 3, [0.1] * 3, 1),
        ("correlation", [0.1] * 3, [1, 2, 4], 1),
        ("correlation", [1, 2, 3], [9, 7, 5], 2),
        ("inner_product", [1, 2], [3, 4], -11),
        ("canberra", [0, 1, -2], [0, 3, 2], 1.5),
        ("braycurtis", [0, 0], [0, 0], 0),
        ("braycurtis", [1, -2], [-1, 2], np.inf),
        ("braycurtis", [1, -2], [3, 1], 1),
        ("hamming", [0.0, 1, 2, 3], [-0.0, 1, 2, 4], 0.25),
        ("jaccard", [0, 0], [0, -0.0], 0),
        ("jaccard", [1, 2, 0, 0], [-5, 0, 1e-30, 0], 2 / 3),
        ("hellinger", [0, 0], [-0.0, 0], 0),
        ("hellinger", [0, 0], [1, 2], 1),
        ("hellinger", [9, 16], [32, 18], 0.2),
        ("jensenshannon", [0, 0], [-0.0, 0], 0),
        ("jensenshannon", [0, 0], [1, 2], np.sqrt(np.log(2))),
        ("jensenshannon", [3, 0], [0, 1], np.sqrt(np.log(2))),
        ("haversine", [0, 3], [0, -3], 2 * np.pi - 6),
        ("haversine", [0.5, 0], [-0.5, np.pi], np.pi),
        ("haversine", [0, 0], [0, np.pi - 2e-8], np.pi - 2e-8),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_known_values(metric, a, b, expected):
    for dtype, tolerance in PROMISED_TOLERANCE.items():
        X = np.array([a, b], dtype)
        distances = pairwise_distances(X, metric=metric)
        assert_allclose([distances[0, 1], distances[1, 0]], expected, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_largest_and_smallest_values_give_no_nan(metric, dtype):
    limits = np.finfo(dtype)
    values = np.array([0, limits.smallest_subnormal, limits.tiny, 1, limits.max], dtype)
    if metric not in DISTRIBUTION_METRICS:
        values = np.r_[values, -values]
    X = np.dstack(np.meshgrid(values, values)).reshape(-1, 2)
    assert not np.isnan(pairwise_distances(X, X.copy(), metric, **options(metric))).any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_row_does_not_depend_on_the_batch(rng, metric, dtype):
    Q, X = (sample_with_special_rows(rng, n, 37, metric, dtype) for n in (140, 67))
    Q[5] *= 1e30
    whole = pairwise_distances(Q, X, metric, **options(metric))
    for batch in ([0], [139], [9, 3], range(7, 110)):
        part = pairwise_distances(Q[batch], X, metric, **options(metric))
        assert_array_equal(part, whole[batch], strict=True)


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", OTHER_SEARCHES)
def test_search(rng, metric, dtype):
    Q, X = (sample_with_special_rows(rng, n, 9, metric, dtype) for n in (11, 140))
    model = NearestNeighbors(metric=metric, **options(metric)).fit(X)
    result = model.kneighbors(Q)
    check_neighbors(result, Q, X, 5, metric, **options(metric))
    check_neighbors(model.kneighbors(), None, X, 5, metric, **options(metric))
    assert_same_bits(pickle.loads(pickle.dumps(model)).kneighbors(Q), result)


@pytest.mark.parametrize("metric", OTHER_SEARCHES)
def test_search_in_tiles_keeps_ties_in_row_order(rng, metric):
    Q, X = (np.round(sample(rng, n, 4, metric)) for n in (70, 5000))
    model = NearestNeighbors(metric=metric, **options(metric)).fit(X)
    distances, indices = model.kneighbors(Q, len(X))
    check_neighbors((distances[:5], indices[:5]), Q[:5], X, len(X), metric, **options(metric))
    with config_context(memory_limit=1 << 20):
        for k in (1, 300):
            assert_same_bits(model.kneighbors(Q, k), (distances[:, :k], indices[:, :k]))


@pytest.mark.parametrize("metric", OTHER_SEARCHES)
def test_float64_queries_among_float32_rows(rng, metric):
    X = sample(rng, 200, 9, metric)
    Q = X[:20] * (1 + 1e-9 * rng.normal(size=X[:20].shape))
    result = NearestNeighbors(metric=metric, **options(metric)).fit(X).kneighbors(Q)
    check_neighbors(result, Q, X, 5, metric, **options(metric))


@pytest.mark.small
@pytest.mark.parametrize("metric", DISTRIBUTION_METRICS)
def test_negative_values_are_refused(rng, metric):
    good = sample(rng, 70, 5, metric)
    bad = good.copy()
    bad[-1, -1] = -1e-30
    message = f"Negative values in data passed to the {metric} metric"
    for pair in ((good, bad), (bad, good), (bad, None)):
        with pytest.raises(ValueError, match=message):
            pairwise_distances(*pair, metric)
    model = NearestNeighbors(metric=metric).fit(good)
    for call in (model.fit, model.kneighbors):
        with pytest.raises(ValueError, match=message):
            call(bad)


@pytest.mark.parametrize("metric", OTHER_SEARCHES)
def test_non_finite_values_are_refused(rng, metric):
    """Some of these metrics would give a finite distance all the same."""
    good = sample(rng, 70, 5, metric)
    model = NearestNeighbors(metric=metric, **options(metric)).fit(good)
    for value, word in ((np.nan, "NaN"), (np.inf, "infinity")):
        bad = good.copy()
        bad[-1, -1] = value
        for pair in ((good, bad), (bad, good)):
            with pytest.raises(ValueError, match=f"Input contains {word}"):
                pairwise_distances(*pair, metric, **options(metric))
        for call in (model.fit, model.kneighbors):
            with pytest.raises(ValueError, match=f"Input X contains {word}"):
                call(bad)


@pytest.mark.parametrize("width", [1, 3])
def test_haversine_takes_two_columns(width):
    X, message = np.ones((6, width)), "Haversine distance only valid in 2 dimensions"
    with pytest.raises(ValueError, match=message):
        pairwise_distances(X, metric="haversine")
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(metric="haversine").fit(X)
