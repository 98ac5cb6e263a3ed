"""From one hierarchy, the flat clusters are those of scikit-learn's own code."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import is_valid_linkage
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.cluster._hdbscan._tree import tree_to_labels
from sklearn.metrics import adjusted_rand_score

from gpuknn import HDBSCAN
from gpuknn._engines.density import Selection, flat_clusters, single_linkage, with_outliers
from tests.density.shapes import blobs, clumps, copies, grid

# From NumPy 2.4 on, scikit-learn 1.9 raises TypeError where epsilon joins two clusters.
EPSILONS = [0, 0.13, 0.9, 99] if np.lib.NumpyVersion(np.__version__) < "2.4.0" else [0]


def hierarchy_of(X, min_samples):
    return cluster.HDBSCAN(min_samples=min_samples, copy=True).fit(X)._single_linkage_tree_


@pytest.mark.parametrize("method", ["eom", "leaf"])
@pytest.mark.parametrize("shape", [blobs, clumps, copies, grid, lambda rng, *s: rng.random(s)])
def test_flat_clusters(rng, shape, method):
    linkage = hierarchy_of(shape(rng, 200, 2), 3)
    for size, maximum, epsilon, root in itertools.product(
        [2, 9, 60, 500], [None, 30], EPSILONS, [False, True]
    ):
        if maximum and epsilon:  # scikit-learn may then choose a root that it has ruled out.
            continue
        labels, strengths = flat_clusters(linkage, Selection(size, maximum, method, epsilon, root))
        expected = tree_to_labels(linkage, size, method, root, epsilon, maximum)
        assert_array_equal(labels, expected[0])
        assert_allclose(strengths, expected[1])


@pytest.mark.parametrize(
    "epsilon, root, expected",
    [
        (1.5, False, [0, 1, 2, 3]),
        (3.5, False, [0, 1, 1, 2]),
        (7, False, [0, 0, 0, 1]),
        (99, False, [0, 0, 0, 1]),
        (99, True, [0, 0, 0, 0]),
    ],
)
def test_clusters_nearer_than_epsilon_stay_together(epsilon, root, expected):
    X = np.add.outer([0, 7, 11, 40], [0, 0.4, 1]).reshape(-1, 1)  # with gaps of 6, 3 and 28
    labels = HDBSCAN(3, 1, epsilon, allow_single_cluster=root, device="cpu").fit_predict(X)
    assert adjusted_rand_score(labels, np.repeat(expected, 3)) == 1
    assert labels.min() == 0


def test_edges_in_any_order_give_scikit_learns_merges(rng):
    X = blobs(rng, 200, 3)
    tree, order = minimum_spanning_tree(cdist(X, X)).tocoo(), rng.permutation(199)
    ends = rng.permuted([tree.row[order], tree.col[order]], axis=0)
    ours, theirs = single_linkage(*ends, tree.data[order]), hierarchy_of(X, 1)
    assert ours.dtype == theirs.dtype
    assert_allclose(ours.tolist(), theirs.tolist())


def test_edges_of_one_weight_split_nothing(rng):
    path = rng.permutation(100)
    path[path == 0], path[0] = path[0], 0
    linkage = single_linkage(path[:-1], path[1:], np.ones(99))
    assert_array_equal(linkage["cluster_size"], np.arange(2, 101))


def test_outliers_join_last(rng):
    is_finite = ~np.isin(np.arange(40), [0, 17, 39])
    inner = hierarchy_of(rng.normal(size=(37, 2)), 2)
    merges = with_outliers(inner, is_finite)
    assert is_valid_linkage(np.array(merges.tolist()))
    assert_array_equal(merges["value"], [*inner["value"], np.inf, np.inf, np.inf])
    assert merges[-3:][["left_node", "cluster_size"]].tolist() == [(0, 38), (17, 39), (39, 40)]
