"""k-means++ picks scikit-learn's rows, and pools of candidates leave its distribution alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import ttest_ind
from sklearn import cluster
from sklearn.preprocessing import normalize

from gpuknn import kmeans_plusplus
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.kmeans.dataset import Dataset
from gpuknn._engines.kmeans.seeding import plusplus_rows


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


class Pooling:
    """The CPU's seeding, asking for pools as a GPU's does on a large problem."""

    def __init__(self, X, max_candidates, weights=None, metric="euclidean"):
        self.max_candidates = max_candidates
        self.pool_sizes = []
        self.data = Dataset(CpuBackend(1), X, weights, Metric(metric), "exact")
        self._partition, self.data.partition = self.data.partition, self

    def seeding(self, first):
        self._seeding = self._partition.seeding(first)
        return self

    def draw(self, fractions):
        self.pool_sizes.append(len(fractions))
        return self._seeding.draw(fractions)

    def choose(self, slots):
        return self._seeding.choose(slots)

    def rows(self, count, seed, trials=None):
        return plusplus_rows(self.data, count, np.random.RandomState(seed), trials)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_pools_save_draws_and_never_return_to_a_group(rng, metric):
    pooling = Pooling(far_groups(rng, 200, 5, 8), 256, metric=metric)
    assert_array_equal(np.sort(pooling.rows(200, 0) // 5), np.arange(200))
    assert len(pooling.pool_sizes) < 50
    assert max(pooling.pool_sizes) == 256 // 7 * 7


def test_pool_too_small_for_two_choices_is_the_plain_draw(rng):
    X = rng.normal(size=(200, 3))
    for maximum in (3, 9):
        assert_array_equal(Pooling(X, maximum).rows(20, 0, 5), Pooling(X, 0).rows(20, 0, 5))


def test_pools_outlast_the_distinct_rows(rng):
    X = rng.normal(size=(12, 3))[rng.integers(12, size=300)]
    numbers = Pooling(X, 256).rows(60, 0)
    assert len(numbers) == 60
    assert cost(X, X[numbers[:12]]) == 0


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_pooled_choices_have_the_distribution_of_k_means_plus_plus(rng, metric):
    """A wrong rule for rejection takes too many, or too few, rows whose cost has just fallen."""
    X, weights = normalize(rng.normal(size=(300, 8))), rng.uniform(0.2, 2, 300)
    squares = cdist(X, X, "sqeuclidean")  # twice the cosine distances
    pooling, surplus, variance = Pooling(X, 256, weights, metric), 0, 0
    for seed in range(40):
        numbers = pooling.rows(100, seed, trials=1)
        costs = np.minimum.accumulate(squares[numbers])
        for choice in range(4, len(numbers)):
            now, earlier = costs[choice - 1], costs[choice * 2 // 3 - 1]
            fallen = now < earlier
            chance = np.average(fallen, weights=weights * now)
            surplus += fallen[numbers[choice]] - chance
            variance += chance * (1 - chance)
    assert abs(surplus) < 3.3 * np.sqrt(variance)


def test_pooled_greedy_seeding_costs_what_the_plain_kind_does(rng):
    X = rng.normal(size=(300, 2))
    plain, pooled = (
        [cost(X, X[pooling.rows(40, seed)]) for seed in range(30)]
        for pooling in (Pooling(X, 0), Pooling(X, 256))
    )
    assert ttest_ind(plain, pooled).pvalue > 1e-3
