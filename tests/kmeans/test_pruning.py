"""Lloyd's iteration gives the same bits with bounds as without."""

import pytest
from numpy.testing import assert_array_equal

from gpuknn import KMeans, config_context, planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Card, Overrides
from gpuknn._core.device.select import select_backend
from gpuknn._engines.kmeans import Dataset
from gpuknn._engines.kmeans.gpu.pruning import Pruner
from gpuknn._engines.kmeans.plan import NearestCentre, plan_pruning

H100 = Card("H100", (9, 0), 132, 232_448, True)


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


def rows(rng, kind, count, width):
    X = rng.normal(size=(count, 3)) @ rng.normal(size=(3, width))
    if kind == "ties":  # and copies, which leave clusters empty
        return rng.integers(0, 4, (count, 4)).repeat(width // 4, axis=1).astype("u1")
    if kind == "outliers":
        X[::97] *= 1e7
        X[5::89] = 0
    if kind == "tight":
        X += 300 * rng.choice([-1, 1], (count, 1))
    if kind == "doubles":
        return X * 1e100 + 1e103
    return (X * {"subnormal": 1e-42, "huge": 1e37}.get(kind, 1)).astype("f4")


def assert_same_fits(X, n_clusters, weights=None, **params):
    models = []
    for prunes in (False, True):
        with planning.override(nearest="tensor", prunes=prunes):
            model = KMeans(n_clusters, init=X[:n_clusters], tol=0, random_state=0, **params)
            models.append(model.fit(X, sample_weight=weights))
    for name in ("n_iter_", "labels_", "cluster_centers_", "inertia_"):
        assert_array_equal(*(getattr(model, name) for model in models))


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
    """Centres creep, jump, land on each other and on rows, and vanish."""
    X, backend = rows(rng, kind, 200, 8), select_backend("cuda")
    with backend.scope(None):
        sets = [Dataset(backend, backend.asarray(X, X.dtype), None, Metric(metric), "exact")]
        sets.append(Dataset(backend, sets[0].rows, None, Metric(metric), "exact"))
        centres = X[1:76].astype(sets[0].dtype)
        for turn in range(6):
            for data, forced in zip(sets, ("tensor", "unfused"), strict=True):
                with planning.override(nearest=forced, prunes=True):
                    data.partition.place(centres)
                    if turn == 0:
                        data.partition.step()
            assert_array_equal(*(data.host_labels() for data in sets))
            shares = rng.choice([0, 0.01, 0.05], (75, 1)).astype(centres.dtype)
            centres = centres + shares * (rng.permutation(centres) - centres)
            centres[rng.choice(75, 3)] = centres[turn], X[rng.integers(200)], 0 * X[0]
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
