"""k-means++ picks scikit-learn's rows, or in rounds others that are as good."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.preprocessing import normalize

from gpuknn import config_context, kmeans_plusplus, planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.kmeans.dataset import Dataset


def cost(X, centres):
    return cdist(X, centres, "sqeuclidean").min(axis=1).sum()


def far_groups(rng, n_groups, size, width):
    """Rows in consecutive groups, each far tighter than the gaps between them."""
    means = 1000 * rng.normal(size=(n_groups, width))
    return (means.repeat(size, axis=0) + 0.01 * rng.normal(size=(n_groups * size, width))).astype(
        np.float32
    )


@pytest.mark.small
@pytest.mark.parametrize("trials", [None, 1, 9])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_picks_the_rows_that_scikit_learn_picks(device, rng, dtype, weighted, trials):
    X = rng.normal(size=(300, 6)).astype(dtype)
    weights = rng.choice([0, 0.5, 4], len(X)) if weighted else None
    ours, theirs = np.random.RandomState(5), np.random.RandomState(5)
    options = {"sample_weight": weights, "n_local_trials": trials}
    centres, numbers = kmeans_plusplus(X, 8, random_state=ours, **options)
    expected = cluster.kmeans_plusplus(X, 8, random_state=theirs, **options)
    assert_array_equal(numbers, expected[1], strict=True)
    assert_array_equal(centres, expected[0], strict=True)
    assert ours.random_sample() == theirs.random_sample()


@pytest.mark.small
def test_cosine_seeding_is_that_of_the_unit_vectors(device, rng):
    X = rng.normal(size=(300, 6)) * 10 ** rng.uniform(-5, 5, (300, 1))
    centres, numbers = kmeans_plusplus(X, 8, metric="cosine", random_state=0)
    assert_array_equal(numbers, cluster.kmeans_plusplus(normalize(X), 8, random_state=0)[1])
    assert_array_equal(centres, X[numbers])


@pytest.mark.parametrize("offset, scale", [(2.0**20, 1), (0, 2.0**100), (0, 2.0**-100)])
def test_offset_and_scale_change_no_choice(device, rng, offset, scale):
    X = rng.integers(-500, 500, (400, 5)).astype(np.float32)
    moved = (X + np.float32(offset)) * np.float32(scale)
    assert_array_equal(*(kmeans_plusplus(A, 10, random_state=0)[1] for A in (moved, X)))


def test_more_trials_than_one_pass_covers(device, rng):
    X = rng.normal(size=(500, 4))
    options = {"n_local_trials": 300, "random_state": 0}
    expected = cluster.kmeans_plusplus(X, 4, **options)[1]
    assert_array_equal(kmeans_plusplus(X, 4, **options)[1], expected)


@pytest.mark.small
def test_fewer_distinct_rows_are_all_chosen(device, rng):
    X = rng.normal(size=(4, 3))[rng.integers(4, size=100)]
    centres, numbers = kmeans_plusplus(X, 7, random_state=0)
    assert cost(X, centres[:4]) == 0
    assert_array_equal(centres, X[numbers])


@pytest.mark.gpu
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [4, 64])
def test_large_problem_finds_every_weighted_group_repeatably(gpu_device, rng, width, metric):
    X = far_groups(rng, 400, 500, width)
    weights = np.arange(len(X)) // 500 % 2
    options = {"sample_weight": weights, "metric": metric, "random_state": 0}
    numbers = kmeans_plusplus(X, 200, **options)[1]
    assert_array_equal(np.sort(numbers // 500), np.arange(1, 400, 2))
    assert_array_equal(kmeans_plusplus(X, 200, **options)[1], numbers)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_clusters": 0}, "'n_clusters' parameter"),
        ({"n_clusters": 4}, "n_samples=3 should be >= n_clusters=4"),
        ({"n_local_trials": 0}, "'n_local_trials' parameter"),
        ({"random_state": -1}, "'random_state' parameter"),
        ({"metric": "manhattan"}, "'metric' parameter"),
        ({"x_squared_norms": [1, 1]}, "length of x_squared_norms 2"),
        ({"X": np.full((3, 3), np.nan)}, "NaN"),
    ],
)
def test_bad_arguments_are_refused(device, options, message):
    with pytest.raises(ValueError, match=message):
        kmeans_plusplus(**{"X": np.eye(3), "n_clusters": 2} | options)


@pytest.fixture
def in_rounds(gpu_device):
    with planning.override(seeding="rounds"):
        yield


@pytest.mark.small
@pytest.mark.parametrize("metric, dtype", [("euclidean", "f4"), ("cosine", "f8")])
def test_a_round_draws_by_cost_and_estimates_the_gains(in_rounds, rng, metric, dtype):
    X, weights = normalize(rng.normal(size=(1300, 5))).astype(dtype), rng.choice([0, 1, 3.0], 1300)
    squares, backend = cdist(X, X, "sqeuclidean"), select_backend("cuda")
    with backend.scope(None):
        data = Dataset(backend, backend.asarray(X, X.dtype), weights, Metric(metric), "exact")
        rounds = data.partition.seeding(0).rounds(9)
        rounds.add(X[1:8])
        numbers, distances, gains = rounds.draw(rng.random(301), 1200)
    costs = squares[:8].min(axis=0)
    drawn = 2 * distances if metric == "cosine" else distances**2
    np.testing.assert_allclose(drawn, costs[numbers], rtol=1e-4)
    chances = weights * costs / (weights @ costs)
    assert chances[numbers].all()
    assert chances[numbers].mean() == pytest.approx(chances @ chances, rel=0.1)
    saved = np.maximum(costs - squares[numbers], 0) @ weights
    np.testing.assert_allclose(gains / gains.sum(), saved / saved.sum(), atol=0.25 / 300)


@pytest.mark.small
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rounds_never_return_to_a_group(in_rounds, rng, metric):
    numbers = kmeans_plusplus(far_groups(rng, 20, 5, 8), 20, metric=metric, random_state=0)[1]
    assert_array_equal(np.sort(numbers // 5), np.arange(20))


@pytest.mark.small
def test_rounds_outlast_the_distinct_rows(in_rounds, rng):
    X = rng.normal(size=(5, 3))[rng.integers(5, size=60)]
    numbers = kmeans_plusplus(X, 12, random_state=0)[1]
    assert len(numbers) == 12
    assert cost(X, X[numbers[:5]]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("metric, dtype", [("euclidean", "u1"), ("cosine", "f4")])
def test_rounds_pick_the_same_rows_when_streamed(in_rounds, rng, metric, dtype):
    X, weights = rng.integers(0, 200, (120_000, 40)).astype(dtype), rng.random(120_000)
    options = {"sample_weight": weights, "metric": metric, "random_state": 0}
    expected = kmeans_plusplus(X, 300, **options)[1]
    with config_context(memory_limit=4 << 20):
        assert_array_equal(kmeans_plusplus(X, 300, **options)[1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("width, spread", [(2, 0), (2, 300), (32, 0), (32, 3)])
def test_rounds_cost_what_choices_in_turn_do(gpu_device, rng, width, spread):
    means = spread * rng.normal(size=(300, width))
    X = (means[rng.integers(300, size=30_000)] + rng.normal(size=(30_000, width))).astype("f4")
    costs = []
    for seeding in ("rounds", "turns"):
        with planning.override(seeding=seeding):
            costs.append(sum(cost(X, kmeans_plusplus(X, 300, random_state=i)[0]) for i in range(6)))
    assert costs[0] < 1.05 * costs[1]
