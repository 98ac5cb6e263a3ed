"""Lloyd's iteration gives the same bits with bounds as without."""

import pytest

from gpuknn import config_context
from gpuknn._core.device.card import Overrides
from gpuknn._engines.kmeans.gpu.pruning import Pruner
from gpuknn._engines.kmeans.plan import NearestCentre, plan_pruning
from tests.helpers.bounds import H100, assert_any_moves_are_followed, assert_same_fits, rows


@pytest.fixture
def listed(gpu_device, monkeypatch):
    """The share of the rows that each pruned labelling has left to the tile loop."""
    shares, prune = [], Pruner._prune

    def spy(self, job, workspace):
        count = prune(self, job, workspace)
        shares.append(count / job.points.count)
        return count

    monkeypatch.setattr(Pruner, "_prune", spy)
    return shares


@pytest.mark.small
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "kind, metric, n_clusters", [("ties", "euclidean", 70), ("plain", "cosine", 30)]
)
def test_pruned_fit_is_the_plain_one(listed, rng, kind, metric, n_clusters):
    X, weights = rows(rng, kind, 300, 8), rng.uniform(0.5, 2, 300)
    assert_same_fits(X, n_clusters, weights, metric=metric, max_iter=6)
    assert min(listed) < 0.5


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["plain", "ties", "outliers", "tight", "doubles", "huge"])
@pytest.mark.parametrize("n_clusters, width", [(3, 12), (200, 100), (2500, 36)])
def test_pruned_fits_of_many_rows_are_the_plain_ones(listed, rng, n_clusters, width, kind, metric):
    X = rows(rng, kind, 40_001, width)
    assert_same_fits(X, n_clusters, metric=metric, max_iter=25, balanced=width == 100)
    assert kind != "plain" or min(listed) < 0.5


@pytest.mark.small
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["plain", "ties", "outliers", "tight", "doubles", "subnormal"])
def test_bounds_hold_under_any_moves(listed, rng, kind, metric):
    assert_any_moves_are_followed(rng, kind, metric, True, 200, 75)
    assert listed


@pytest.mark.small
def test_a_fit_goes_on_without_bounds_that_do_not_fit(listed, rng, monkeypatch):
    monkeypatch.setattr("gpuknn._engines.kmeans.gpu.points._SPARE_BYTES", 1 << 20)
    with config_context(memory_limit=1 << 26):
        assert_same_fits(rows(rng, "plain", 100, 8), 4, max_iter=4)
    assert not listed


def test_the_planner_prunes_only_where_the_product_is_most_of_a_step():
    def plan(*sizes, trusting=False):
        return plan_pruning(NearestCentre(*sizes, trusting=trusting), H100, Overrides(), 1 << 28)

    assert plan(10**6, 64, 128) is plan(10**4, 1024, 128) is None
    assert plan(10**6, 16384, 128, trusting=True) is None
    assert plan(10**6, 1024, 128).max_changed < plan(10**6, 16384, 128).max_changed
