"""The approximate indexes make the graphs that scikit-learn's estimators take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neighbors
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.helpers.approximate import dataset, effort, every_index, make

pytestmark = [pytest.mark.usefixtures("device", "calibrates_briefly"), every_index]


def exhaustive(name, k, **params):
    """An index that misses no neighbour of small data, so that scikit-learn is its reference."""
    return make(name, k, **effort(name, 1000, 1000), **params)


def assert_same_graph(graph, expected):
    assert sparse.issparse(graph) and (graph.format, graph.shape) == ("csr", expected.shape)
    assert_array_equal(graph.indptr, expected.indptr)
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data, atol=1e-6)


@pytest.fixture
def data(rng):
    return dataset(rng, 200, 6, 30, dtype="float64")


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_transform_is_scikit_learns(data, name, mode, metric):
    X, Q = data
    index = exhaustive(name, 4, mode=mode, metric=metric)
    reference = neighbors.KNeighborsTransformer(n_neighbors=4, mode=mode, metric=metric)
    assert_same_graph(index.fit_transform(X), reference.fit_transform(X))
    assert_same_graph(index.transform(Q), reference.transform(Q))
    assert len(index.get_feature_names_out()) == len(X)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_kneighbors_graph_is_scikit_learns(data, name, mode):
    X, Q = data
    index, reference = exhaustive(name, 4).fit(X), neighbors.NearestNeighbors(n_neighbors=4).fit(X)
    for arguments in [(None, None, mode), (Q, 7, mode)]:
        graph = index.kneighbors_graph(*arguments)
        assert_same_graph(graph, reference.kneighbors_graph(*arguments))


def test_self_is_an_explicit_zero_even_among_copies(rng, name):
    X = dataset(rng, 100, 6)[0].repeat(rng.integers(1, 12, 100), axis=0)
    graph = make(name, 4, **effort(name, 1, 1)).fit_transform(X)
    assert_array_equal(np.diff(graph.indptr), 5)
    rows, distances = graph.indices.reshape(-1, 5), graph.data.reshape(-1, 5)
    assert_array_equal(distances[rows == np.arange(len(X))[:, None]], np.zeros(len(X)))
    assert (np.diff(distances, axis=1) >= 0).all()
    assert (np.diff(np.sort(rows, axis=1), axis=1) > 0).all()


def test_transform_refuses_inner_product(data, name):
    X, Q = data
    index = exhaustive(name, 4, metric="inner_product")
    with pytest.raises(ValueError, match="inner_product"):
        index.fit_transform(X)
    with pytest.raises(ValueError, match="inner_product"):
        index.fit(X).transform(Q)


@pytest.mark.filterwarnings("error")
def test_feeds_local_outlier_factor(data, name):
    X, Q = data
    outliers = neighbors.LocalOutlierFactor(8, metric="precomputed", novelty=True)
    pipeline = make_pipeline(exhaustive(name, 8), outliers).fit(X)
    expected = neighbors.LocalOutlierFactor(8, novelty=True).fit(X)
    assert_allclose(outliers.negative_outlier_factor_, expected.negative_outlier_factor_)
    assert_allclose(pipeline.score_samples(Q), expected.score_samples(Q))


def test_feeds_isomap(data, name):
    X, _ = data
    isomap = Isomap(n_neighbors=8, metric="precomputed")
    make_pipeline(exhaustive(name, 8), isomap).fit(X)
    assert_allclose(isomap.dist_matrix_, Isomap(n_neighbors=8).fit(X).dist_matrix_)


def test_ends_a_pipeline(data, name):
    X, _ = data
    pipeline = make_pipeline(StandardScaler(), make(name)).fit(X)
    assert_array_equal(pipeline.predict(X[::7]), np.arange(0, len(X), 7))
