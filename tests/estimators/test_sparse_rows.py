"""Sparse rows get true distances, however they are stored, and are left as they were given."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer

import gpuknn

METRICS = ["cityblock", "euclidean", "cosine"]


def tf_idf(rng):
    """Its columns are not stored in order."""
    texts = [" ".join(f"w{i}" for i in rng.integers(0, 60, 12)) for _ in range(60)]
    return TfidfVectorizer().fit_transform(texts)


def tokens(rng, dtype=float):
    """One stored 1 for each token, so a repeated token is stored several times."""
    columns, starts = rng.integers(0, 12, 600), np.arange(0, 601, 10)
    return sp.csr_matrix((np.ones(600, dtype), columns, starts), shape=(60, 12))


def stale(rng):
    """It has noted that it is in order, and been changed since."""
    S = sp.csr_matrix(rng.random((60, 12)))
    assert S.has_canonical_format
    S.indices[:] = rng.integers(0, 12, S.nnz)
    return S


FORMS = {
    "tf-idf": tf_idf,
    "tokens": tokens,
    "integer tokens": lambda rng: tokens(rng, int),
    "csc": lambda rng: tokens(rng).tocsc(),
    "coo": lambda rng: tokens(rng, int).tocoo(),
    "stale": stale,
}


@pytest.fixture(params=FORMS)
def S(request, rng):
    matrix = FORMS[request.param](rng)
    before = pickle.dumps(matrix.data), pickle.dumps(getattr(matrix, "indices", None))
    yield matrix
    assert (pickle.dumps(matrix.data), pickle.dumps(getattr(matrix, "indices", None))) == before


@pytest.mark.parametrize("metric", METRICS)
def test_neighbours_and_distances(S, metric, tmp_path):
    A = S.toarray()
    true = cdist(A, A, metric)
    assert_allclose(gpuknn.pairwise_distances(S, metric=metric), true, atol=1e-6)
    assert_allclose(gpuknn.pairwise_distances(A, S, metric), true, atol=1e-6)
    minimum = gpuknn.pairwise_distances_argmin_min(S, A[:9], metric=metric)[1]
    assert_allclose(minimum, true[:, :9].min(axis=1), atol=1e-6)
    model = gpuknn.NearestNeighbors(metric=metric).fit(S)
    model.save(tmp_path / "model")
    on_dense = gpuknn.NearestNeighbors(metric=metric).fit(A)
    radius = np.median(true) + 1e-4
    for fitted in (model, gpuknn.load(tmp_path / "model"), on_dense):
        assert_allclose(fitted.kneighbors(S)[0], np.sort(true)[:, :5], atol=1e-6)
        assert_array_equal(fitted.radius_neighbors_graph(S, radius).toarray(), true <= radius)


def test_a_model_that_holds_disordered_rows_is_right_once_opened(rng):
    S = tokens(rng)
    model = gpuknn.NearestNeighbors(metric="manhattan").fit(S)
    model._delegate.model._fit_X = S
    true = cdist(S.toarray(), S.toarray(), "cityblock")
    assert_allclose(pickle.loads(pickle.dumps(model)).kneighbors(S)[0], np.sort(true)[:, :5])


@pytest.mark.parametrize(
    "method", ["KMeans.fit", "MiniBatchKMeans.fit", "MiniBatchKMeans.partial_fit"]
)
def test_k_means(S, method):
    kind, name = method.split(".")
    A = S.toarray()
    ours, ordered = (
        getattr(getattr(gpuknn, kind)(3, random_state=0), name)(X) for X in (S, sp.csr_array(A))
    )
    assert_allclose(ours.cluster_centers_, ordered.cluster_centers_)
    true = cdist(A, ours.cluster_centers_)
    assert_allclose(ours.transform(S), true, atol=1e-6)
    assert_allclose([ours.inertia_, -ours.score(S)], np.square(true.min(axis=1)).sum())
    seeds = (gpuknn.kmeans_plusplus(X, 6, random_state=0)[1] for X in (S, sp.csr_array(A)))
    assert_array_equal(*seeds)


@pytest.mark.filterwarnings("error")
def test_a_precomputed_graph_keeps_its_order(rng):
    X = rng.random((30, 3))
    graph = gpuknn.KNeighborsTransformer(n_neighbors=6).fit_transform(X)
    found = gpuknn.NearestNeighbors(metric="precomputed").fit(graph).kneighbors(graph)
    assert_array_equal(found[1], np.argsort(cdist(X, X))[:, :5])


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_a_delegated_model_owns_its_arrays(rng, form):
    A, weights = rng.random((30, 20)), rng.random(20)
    X, options = form(A), {"metric_params": {"w": weights}} if form is np.array else {}
    model = gpuknn.NearestNeighbors(**options).fit(X)
    before = model.kneighbors(A)
    (X if form is np.array else X.data)[:] = weights[:] = 1
    assert_array_equal(model.kneighbors(A), before)


def with_times(rng, dtype, offset):
    """One-hot columns beside one that is far from 0."""
    A = np.c_[np.eye(4)[rng.integers(4, size=80)], offset + 30 * rng.random(80)].astype(dtype)
    return A, sp.csr_array(A)


far_away = pytest.mark.parametrize("dtype, offset", [(np.float64, 1.7e9), (np.float32, 1e5)])


@far_away
def test_distances_do_not_cancel_at_an_offset(rng, dtype, offset):
    A, S = with_times(rng, dtype, offset)
    true = cdist(A, A)
    others = true + np.diag(np.full(80, np.inf))
    assert_allclose(gpuknn.pairwise_distances(S), true, rtol=1e-6)
    assert_allclose(gpuknn.pairwise_distances(A, S, squared=True), true**2, rtol=1e-6)
    nearest = gpuknn.pairwise_distances_argmin(S[:9], A, axis=0)
    assert_array_equal(nearest, true[:9].argmin(axis=0))
    model = gpuknn.NearestNeighbors().fit(S)
    for queries, expected in [(S.tocoo(), true), (A, true), (None, others)]:
        distances, rows = model.kneighbors(queries)
        assert_allclose(distances, np.sort(expected)[:, :5], rtol=1e-6)
        assert_allclose(distances, np.take_along_axis(expected, rows, 1), rtol=1e-6)
        assert_array_equal(model.radius_neighbors_graph(queries, 2.1).toarray(), expected <= 2.1)


@far_away
@pytest.mark.parametrize("init", ["k-means++", "array", "function"])
def test_k_means_does_not_depend_on_an_offset(rng, dtype, offset, init):
    A, _ = with_times(rng, dtype, offset)
    shift, results = np.array([0, 0, 0, 0, offset], dtype), []
    for rows in (A, A - shift):
        starts = {
            "array": rows[:3],
            "function": lambda X, k, random_state, rows=rows: rows[:k].copy(),
        }
        options = {"init": starts.get(init, init), "n_init": 1, "random_state": 0}
        S = sp.csr_array(rows)
        whole = gpuknn.KMeans(3, **options).fit(S)
        batched = gpuknn.MiniBatchKMeans(3, **options).partial_fit(S[:40]).partial_fit(S[40:])
        seeds = gpuknn.kmeans_plusplus(S, 5, random_state=0)[0]
        results.append(np.vstack([whole.cluster_centers_, batched.cluster_centers_, seeds]))
    assert_allclose(results[0] - shift, results[1], atol=0.01)
