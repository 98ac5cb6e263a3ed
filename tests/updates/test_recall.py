"""The recall of the approximate indexes as they grow and shrink."""

import numpy as np
import pytest

from tests.helpers.approximate import dataset, degrees, effort
from tests.helpers.changing import KINDS, Model, approximate_kinds, force_route, index_of

pytestmark = pytest.mark.usefixtures("device", "calibrates_small_k")


@pytest.fixture(autouse=True)
def _never_exact(monkeypatch):
    force_route(monkeypatch, exact=False)


def cluster(rng, count, width, offset, spread=1.0):
    """Rows and queries near a subspace of their own."""
    return [spread * part + np.float32(offset) for part in dataset(rng, count, width, 200)]


@approximate_kinds
@pytest.mark.parametrize("tunable, n_parts", [("auto", 1), ("explicit", 1), ("explicit", 10)])
@pytest.mark.spread
def test_doubling_keeps_the_recall_of_a_fresh_build(rng, kind, tunable, n_parts):
    X, Q = dataset(rng, 4000, 16, 1000, rank=10)
    params = {} if tunable == "auto" else effort(KINDS[kind][0], 10, 20)
    grown = Model(index_of(kind, **params), X[:2000])
    for part in np.array_split(X[2000:], n_parts):
        grown.add(part)
    assert grown.recall(Q) >= Model(index_of(kind, **params), X).recall(Q) - 0.01


@approximate_kinds
@pytest.mark.parametrize("offset, spread", [(1e4, 1.0), (0.5, 0.02)])
@pytest.mark.spread
def test_a_new_cluster_is_found(rng, kind, offset, spread):
    X, Q = dataset(rng, 2000, 16, 200)
    new, near = cluster(rng, 450, 16, offset, spread)
    model = Model(index_of(kind), X)
    for part in np.split(new, 3):
        model.add(part)
    model.check(near, minimum=0.91)
    model.check(Q, minimum=0.93)


@approximate_kinds
def test_harder_rows_raise_an_automatic_parameter_and_warn_of_an_explicit_one(rng, kind):
    X = dataset(rng, 2000, 16, rank=2)[0]
    new, near = np.split(rng.normal(20, 1, (1000, 16)).astype(np.float32), [800])
    params = {"n_lists": 16} if kind != "graph" else {}
    Model(index_of(kind, **params), X).add(new).check(near, minimum=0.91)
    params = degrees(8) if kind == "graph" else {"n_lists": 400}
    index = index_of(kind, **params | effort(KINDS[kind][0], 8, 10)).fit(X)
    with pytest.warns(UserWarning, match="of the rows that were added") as caught:
        index.add(new - 20)
    assert caught[0].filename == __file__


@approximate_kinds
def test_a_tiny_index_grows_to_its_full_sizes(rng, kind):
    X, Q = dataset(rng, 1500, 12, 300)
    model = Model(index_of(kind), X[:2])
    for part in np.array_split(X[2:], 8):
        model.add(part)
    model.check(Q, minimum=0.93)
    assert (
        model.index.graph_degree_ == 12 if kind == "graph" else model.index.n_lists_ > 1500**0.5 / 2
    )


@approximate_kinds
def test_removing_whole_neighbourhoods_leaves_good_rows(rng, kind):
    X, Q = dataset(rng, 4000, 12, 1000)
    model = Model(index_of(kind), X)
    nearest = np.argsort(model.distances(Q[:1])[0])
    around = Q[np.argsort(np.linalg.norm(Q - Q[0], axis=1))[:60]]
    for start, stop in [(0, 200), (200, 900)]:
        model.remove(nearest[start:stop]).check(around, minimum=0.94)
    model.remove(nearest[900:1500])  # Once they are dropped, these queries lie outside the rows.
    model.check(around, minimum=Model(index_of(kind), X[model.alive]).recall(around) - 0.02)


@approximate_kinds
def test_steady_turnover_keeps_the_target(rng, kind):
    X, Q = dataset(rng, 3000, 12, 300, rank=8)
    model = Model(index_of(kind), X[:1500])
    for part in np.split(X[1500:], 5):
        model.remove(rng.choice(model.live(), len(part), replace=False)).add(part)
        model.check(Q, minimum=0.93)


@approximate_kinds
def test_what_tune_found_outlasts_growth(rng, kind):
    X, Q = dataset(rng, 4000, 16, 600)
    Q = Q + rng.normal(size=Q.shape).astype(np.float32)  # unlike the rows, and harder
    model = Model(index_of(kind), X[:900]).add(X[900:910]).remove([3, 905])
    model.index.tune(Q[:300], target_recall=0.99)
    model.check(Q[300:], minimum=0.98)
    model.add(X[910:1800]).check(Q[300:], minimum=0.98)
    model.add(X[1800:]).check(Q[300:], minimum=0.98)


@approximate_kinds
def test_a_parameter_set_to_auto_after_updates_calibrates(rng, kind):
    X, Q = dataset(rng, 2500, 12, 300)
    model = Model(index_of(kind, **effort(KINDS[kind][0], 1, 10)), X[:2000])
    model.remove(np.arange(0, 2000, 3)).add(X[2000:2490]).add(X[2490:]).remove([1, 2495])
    assert model.index.recall_ is None
    model.index.set_params(**effort(KINDS[kind][0], "auto", "auto"))
    model.check(Q, minimum=0.93)
    assert model.index.recall_ >= 0.95
