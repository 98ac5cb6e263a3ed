"""HDBSCAN's results are scikit-learn's, but for rows that tie between two clusters."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.metrics import adjusted_rand_score

import gpuknn
from gpuknn import DBSCAN, HDBSCAN
from tests.density.shapes import blobs

pytestmark = pytest.mark.small


def both(X, **params):
    return HDBSCAN(**params).fit(X), cluster.HDBSCAN(copy=True, **params).fit(X)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"cluster_selection_method": "leaf"},
        {"metric": "cosine", "max_cluster_size": 40},
        {"metric": "minkowski", "metric_params": {"p": 3}},
    ],
)
def test_with_no_ties_everything_agrees(device, rng, params):
    ours, theirs = both(
        blobs(rng, 200, 3), min_cluster_size=8, min_samples=1, store_centers="both", **params
    )
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert ours.labels_.max() > 1
    for name in "probabilities_", "centroids_", "medoids_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-7)
    assert_array_equal(ours.dbscan_clustering(0.5, 3), theirs.dbscan_clustering(0.5, 3))


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"alpha": 0.6},
        {"alpha": 2, "algorithm": "brute"},
        {"metric": "haversine"},
        {"metric": "haversine", "alpha": 1.5},
    ],
)
def test_mutual_reachability(gpu_device, rng, params):
    ours, theirs = both(blobs(rng, 250, 2).astype("f4") / 10, min_cluster_size=10, **params)
    heights = ours._single_linkage_tree_["value"], theirs._single_linkage_tree_["value"]
    assert_allclose(*heights, rtol=1e-9)
    for cut in np.quantile(heights[0], [0.3, 0.7, 0.95]) * 1.0001:
        assert adjusted_rand_score(ours.dbscan_clustering(cut), theirs.dbscan_clustering(cut)) == 1
    assert ours.labels_.max() == theirs.labels_.max()
    assert (ours.labels_ != theirs.labels_).sum() <= ours.labels_.max()  # a row for each split


def test_rows_that_are_not_finite(device, rng):
    X = blobs(rng, 120, 2)
    X[[0, 50, 119], 1] = np.nan, np.inf, -np.inf
    ours, theirs = both(X, min_samples=1)
    assert_array_equal(ours.labels_, theirs.labels_)
    assert_allclose(ours.probabilities_, theirs.probabilities_)
    assert_array_equal(ours.dbscan_clustering(0.5), theirs.dbscan_clustering(0.5))


def test_too_few_rows(device):
    with pytest.raises(ValueError, match="n_samples=1"):
        HDBSCAN().fit([[0.0, 1]])
    with pytest.raises(ValueError, match=r"min_samples \(5\) must be at most"):
        HDBSCAN().fit(np.eye(4))


@pytest.mark.parametrize("model", [DBSCAN(1), HDBSCAN(store_centers="both")], ids=str)
def test_files_and_pickles(device, rng, model):
    model.fit(blobs(rng, 80, 2)).save(file := io.BytesIO())
    file.seek(0)
    for opened in gpuknn.load(file), pickle.loads(pickle.dumps(model)):
        np.testing.assert_equal(vars(opened), vars(model))
