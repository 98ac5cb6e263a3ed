"""`KMeans(balanced=True)` evens out the clusters, and still labels rows by the nearest centre."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpuknn import KMeans, NearestNeighbors
from tests.helpers.clusters import assert_same_fit


def uneven(rng, n_rows, width=8):
    """Twelve groups. The more rows one has, the tighter it is, so k-means gives it few centres."""
    shares = 0.6 ** np.arange(12)
    groups = rng.choice(12, n_rows, p=shares / shares.sum())
    noise = rng.normal(size=(n_rows, width)) * np.geomspace(0.2, 3, 12)[groups, None]
    return (10 * rng.normal(size=(12, width))[groups] + noise).astype(np.float32)


def loads(model, weights=None):
    totals = np.bincount(model.labels_, weights, model.n_clusters)
    return totals / totals.mean()


@pytest.mark.parametrize(
    "n_clusters, init, metric",
    [
        (30, "k-means++", "euclidean"),
        (30, "random", "cosine"),
        (260, "random", "euclidean"),
        (300, "k-means++", "cosine"),
    ],
)
def test_sizes_are_far_more_even(device, rng, n_clusters, init, metric):
    X = uneven(rng, 6000)
    plain = KMeans(n_clusters, metric=metric, max_iter=10, random_state=0).fit(X)
    model = KMeans(n_clusters, init=init, n_init=1, metric=metric, balanced=True, random_state=0)
    sizes = loads(model.fit(X))
    assert sizes.std() < min(0.5, loads(plain).std() / 3)
    assert 0 < sizes.min() <= sizes.max() < loads(plain).max() / 2
    search = NearestNeighbors(metric=metric).fit(model.cluster_centers_)
    assert_array_equal(model.labels_, search.predict(X))
    assert model.score(X) == pytest.approx(-model.inertia_)
    if metric == "cosine":
        assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)


@pytest.mark.small
def test_centre_of_a_stray_row_moves_into_the_crowd(device, rng):
    X = np.vstack([rng.normal(size=(300, 2)), [[9, 9]]])
    plain, model = (KMeans(2, init=X[-2:], max_iter=6, balanced=b).fit(X) for b in (False, True))
    assert loads(plain).min() < 0.01
    assert loads(model).min() > 0.5


@pytest.mark.parametrize("n_clusters", [20, 256])
def test_weights_are_evened_out_and_not_row_counts(device, rng, n_clusters):
    X = rng.random((6000, 3))
    weights = np.select([X[:, 0] < 0.3, X[:, 0] < 0.9], [12, 1], 0)
    model = KMeans(n_clusters, balanced=True, random_state=0).fit(X, sample_weight=weights)
    assert loads(model, weights).std() < min(0.35, loads(model).std() / 2)


def test_even_data_loses_almost_no_inertia(device, rng):
    X = rng.random((3000, 4))
    plain, model = (KMeans(20, balanced=b, random_state=0).fit(X) for b in (False, True))
    assert model.inertia_ < 1.05 * plain.inertia_


def test_same_seed_gives_the_same_bits(device, rng):
    X = uneven(rng, 2000)
    assert_same_fit(*(KMeans(256, balanced=True, random_state=0).fit(X) for _ in range(2)))


@pytest.mark.parametrize("n_clusters", [1, 9, 260])
def test_one_row_for_each_cluster(device, rng, n_clusters):
    model = KMeans(n_clusters, balanced=True, random_state=0).fit(uneven(rng, n_clusters))
    assert_array_equal(loads(model), 1)


@pytest.mark.parametrize("n_clusters", [12, 256])
def test_copies_cannot_be_split(device, rng, n_clusters):
    X = rng.normal(size=(7, 3))[np.minimum(rng.integers(20, size=600), 6)]
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(7\)"):
        model = KMeans(n_clusters, balanced=True, random_state=0).fit(X)
    assert_allclose(model.cluster_centers_[model.labels_], X)
    assert model.n_iter_ < 20


def test_verbose_prints_each_step(device, rng, capsys):
    model = KMeans(5, balanced=True, verbose=1, random_state=0).fit(uneven(rng, 300))
    assert capsys.readouterr().out.count("Iteration") == model.n_iter_
