"""What has no kernel gives scikit-learn's results, on the CPU, unless a GPU is insisted on."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import cluster, metrics, neighbors

import gpuknn
from gpuknn import KMeans, KNeighborsClassifier, MiniBatchKMeans, NearestNeighbors

WIDTH = 6
WEIGHTS = np.arange(1.0, WIDTH + 1)


def largest_difference(a, b):
    return np.abs(a - b).max()


# The parameters, what becomes of the rows, and the reason.
CASES = {
    "sparse": ({}, sparse.csr_array, "sparse input"),
    "sparse cosine": ({"metric": "cosine"}, sparse.csc_matrix, "sparse input"),
    "callable": ({"metric": largest_difference}, np.asarray, "a callable metric"),
    "precomputed": ({"metric": "precomputed"}, metrics.pairwise_distances, "the precomputed"),
    "rare": ({"metric": "seuclidean", "metric_params": {"V": WEIGHTS}}, np.asarray, "the seucl"),
    "weighted": ({"metric_params": {"w": WEIGHTS}}, np.asarray, r"the metric parameters \['w'\]"),
}
every_case = pytest.mark.parametrize("params, convert, reason", CASES.values(), ids=CASES)
both_kmeans = pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])


@pytest.fixture
def X(rng):
    return rng.random((80, WIDTH)) * (rng.random((80, WIDTH)) < 0.9)


@pytest.fixture
def y(rng):
    return rng.integers(3, size=80)


@every_case
def test_search_is_scikit_learns(X, params, convert, reason):
    rows = convert(X)
    ours = pickle.loads(pickle.dumps(NearestNeighbors(**params).fit(rows)))
    theirs = neighbors.NearestNeighbors(**params).fit(rows)
    assert ours.device_ == "cpu"
    for name in ("effective_metric_", "n_features_in_", "n_samples_fit_"):
        assert getattr(ours, name) == getattr(theirs, name)
    for queries in (None, rows[:9]):
        assert_array_equal(ours.kneighbors(queries), theirs.kneighbors(queries))
        graphs = [m.radius_neighbors_graph(queries, 0.6, "distance") for m in (ours, theirs)]
        assert_array_equal(graphs[0].toarray(), graphs[1].toarray())
    assert NearestNeighbors(**params).fit(ours).n_samples_fit_ == len(X)
    with pytest.raises(ValueError, match=f"filter is not available with {reason}"):
        ours.kneighbors(filter=np.ones(len(X), bool))


@every_case
@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_predictions_are_scikit_learns(X, y, params, convert, reason, name):
    ours, theirs = (getattr(m, name)(weights="distance", **params) for m in (gpuknn, neighbors))
    assert_allclose(ours.fit(convert(X), y).predict(None), theirs.fit(convert(X), y).predict(None))


@every_case
def test_cuda_raises_with_the_reason(X, y, params, convert, reason):
    message = f"device='cuda' cannot be used: there is no GPU kernel for {reason}"
    model = KNeighborsClassifier(device="cuda", **params)
    with pytest.raises(RuntimeError, match=message):
        model.fit(convert(X), y)
    with gpuknn.config_context(device="cuda"):
        with pytest.raises(RuntimeError, match=message):
            model.set_params(device="auto").fit(convert(X), y)
        assert not hasattr(model, "n_features_in_")
        assert model.set_params(device="cpu").fit(convert(X), y).device_ == "cpu"


@pytest.mark.parametrize(
    "call",
    [
        lambda X: KMeans(3, device="cuda").fit(X),
        lambda X: MiniBatchKMeans(3, device="cuda").partial_fit(X),
        lambda X: gpuknn.kmeans_plusplus(X, 3, device="cuda"),
        lambda X: gpuknn.pairwise_distances(X.toarray(), X, device="cuda"),
        lambda X: gpuknn.pairwise_distances_argmin(X, X, device="cuda"),
    ],
)
def test_cuda_refuses_sparse_input_everywhere(X, call):
    with pytest.raises(RuntimeError, match="no GPU kernel for sparse input"):
        call(sparse.csr_array(X))


def test_what_neither_library_can_do_is_refused(X):
    rows = sparse.csr_array(X)
    with pytest.raises(ValueError, match="The hellinger metric does not take sparse input"):
        NearestNeighbors(metric="hellinger").fit(rows)
    with pytest.raises(ValueError, match="The hellinger metric does not take the metric param"):
        gpuknn.pairwise_distances(X, metric="hellinger", w=WEIGHTS)
    for model in (KMeans(balanced=True), gpuknn.IVFFlatIndex()):
        with pytest.raises(TypeError, match="dense data is required"):
            model.fit(rows)


def test_refits_switch_between_the_backend_and_scikit_learn(X, y):
    model = KNeighborsClassifier()
    for first, convert in enumerate([np.asarray, sparse.csr_array] * 2):
        expected = neighbors.KNeighborsClassifier().fit(X[first:], y[first:]).predict(X)
        assert_array_equal(model.fit(convert(X[first:]), y[first:]).predict(X), expected)


def test_delegated_models_check_feature_names(X):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = NearestNeighbors(metric=largest_difference).fit(frame)
    with pytest.raises(ValueError, match="feature names should match"):
        model.kneighbors(frame[frame.columns[::-1]])


def test_dense_models_answer_sparse_queries_themselves(device, rng, X, y):
    Q = rng.random((9000, WIDTH))
    queries, weights = sparse.coo_array(Q), np.arange(len(Q)) > 6000
    search, vote = NearestNeighbors(radius=0.3).fit(X), KNeighborsClassifier().fit(X, y)
    kmeans = KMeans(4, random_state=0).fit(X)
    with gpuknn.config_context(memory_limit=1 << 20):
        assert_array_equal(search.kneighbors(queries), search.kneighbors(Q))
        assert (search.radius_neighbors_graph(queries) != search.radius_neighbors_graph(Q)).nnz == 0
        for method in (vote.predict, kmeans.predict, kmeans.transform):
            assert_array_equal(method(queries), method(Q), strict=True)
        assert kmeans.score(queries, None, weights) == pytest.approx(kmeans.score(Q, None, weights))


@both_kmeans
def test_sparse_kmeans_is_scikit_learns(rng, X, kind):
    rows, weights = sparse.csr_array(X), rng.random(len(X))
    ours = pickle.loads(pickle.dumps(kind(4, random_state=0).fit(rows, sample_weight=weights)))
    theirs = getattr(cluster, kind.__name__)(4, random_state=0).fit(rows, sample_weight=weights)
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    for queries in (rows, X):
        assert_array_equal(ours.predict(queries), ours.labels_, strict=True)
        assert_allclose(ours.transform(queries), theirs.transform(queries))
        assert ours.score(queries, sample_weight=weights) == pytest.approx(-ours.inertia_)
    assert ours.device_ == "cpu"
    with pytest.raises(ValueError, match=f"X has 2 features, but {kind.__name__} is expecting 6"):
        ours.predict(rows[:, :2])
    assert_array_equal(
        ours.fit(X).cluster_centers_, kind(4, random_state=0).fit(X).cluster_centers_
    )


@pytest.mark.parametrize("first", [0, 1], ids=["sparse first", "dense first"])
def test_partial_fit_takes_sparse_and_dense_batches(X, first):
    params = {"init": X[:3], "reassignment_ratio": 0}
    ours, theirs = MiniBatchKMeans(3, **params), cluster.MiniBatchKMeans(3, **params)
    for step, batch in enumerate(np.split(X, 4), first):
        for model in (ours, theirs):
            model.partial_fit(batch if step % 2 else sparse.csr_array(batch))
        with pytest.raises(ValueError, match="NaN"):
            ours.partial_fit(sparse.csr_array(batch * np.nan))
    assert ours.n_steps_ == 4
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    assert ours.partial_fit(X.astype(np.float32)).cluster_centers_.dtype == np.float64


def test_sparse_kmeans_can_be_saved(X, tmp_path):
    rows = sparse.csr_array(X)
    model = KMeans(4, random_state=0).fit(rows)
    model.save(tmp_path / "model")
    assert_array_equal(gpuknn.load(tmp_path / "model").predict(rows), model.labels_)


def test_sparse_seeding_is_scikit_learns(X):
    ours, theirs = (
        m.kmeans_plusplus(sparse.csr_array(X), 5, random_state=0) for m in (gpuknn, cluster)
    )
    assert_array_equal(ours[0], theirs[0])
    assert_array_equal(ours[1], theirs[1])


@pytest.mark.parametrize(
    "convert, metric, options",
    [
        (sparse.csr_array, "euclidean", {}),
        (sparse.csr_matrix, "manhattan", {}),
        (np.asarray, largest_difference, {}),
        (np.asarray, "minkowski", {"p": 3, "w": WEIGHTS}),
        (np.asarray, "seuclidean", {"V": WEIGHTS}),
        (lambda X: np.where(X == 0, np.nan, X), "nan_euclidean", {}),
    ],
)
def test_distances_are_scikit_learns(X, convert, metric, options):
    A, B = convert(X[:30]), convert(X[30:])
    for pair in ((A, B), (A, None)):
        ours, theirs = (m.pairwise_distances(*pair, metric, **options) for m in (gpuknn, metrics))
        assert_array_equal(ours, theirs)
    arguments = {"axis": 0, "metric": metric, "metric_kwargs": options}
    ours, theirs = (m.pairwise_distances_argmin_min(A, B, **arguments) for m in (gpuknn, metrics))
    assert_array_equal(ours, theirs)


def test_a_remembered_call_still_heeds_the_input_and_the_device(X):
    for rows in (X, sparse.csr_array(X), X):
        assert_allclose(gpuknn.pairwise_distances(rows), metrics.pairwise_distances(X), atol=1e-4)
    with gpuknn.config_context(device="cuda"), pytest.raises(RuntimeError, match="sparse input"):
        gpuknn.pairwise_distances(sparse.csr_array(X))


def test_a_callable_metric_is_not_kept_alive(X):
    def metric(a, b):
        return largest_difference(a, b)

    gpuknn.pairwise_distances(X[:3], metric=metric)
    reference = weakref.ref(metric)
    del metric
    gc.collect()
    assert reference() is None


def test_options_that_change_nothing_stay_on_the_device(device, X):
    options = {"ensure_all_finite": True, "w": None, "X_norm_squared": (X**2).sum(axis=1)}
    assert_array_equal(gpuknn.pairwise_distances(X, **options), gpuknn.pairwise_distances(X))
    model = NearestNeighbors(p=3, metric_params={"w": None}).fit(X)
    assert model.device_.startswith(device)
