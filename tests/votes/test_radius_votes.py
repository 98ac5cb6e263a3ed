"""The estimators that go by a radius, and the two graph functions, beside scikit-learn's."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

import gpuknn
from gpuknn import RadiusNeighborsClassifier, RadiusNeighborsRegressor
from gpuknn._engines.votes import predictions

small = pytest.mark.small
WEIGHTS = ["uniform", "distance", lambda distances: 1 / (1 + distances)]


@pytest.fixture
def X(rng):
    return rng.normal(size=(150, 3))


@pytest.fixture
def Q(rng, X):
    """Some are rows, and some have no neighbour within 1."""
    return np.vstack([X[:5], 1.5 * rng.normal(size=(35, 3)), [[9, 9, 9]]])


def both(name, X, y=None, **parameters):
    return [getattr(module, name)(**parameters).fit(X, y) for module in (gpuknn, neighbors)]


def with_warnings(method, Q):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return method(Q), [str(each.message) for each in caught]


def check_same(models, method, Q):
    (ours, warned), (theirs, expected) = (with_warnings(getattr(m, method), Q) for m in models)
    assert warned == expected
    for found, true in zip(
        *([a] if method == "predict" else a for a in (ours, theirs)), strict=True
    ):
        if true.dtype.kind == "f":
            assert_allclose(found, true, rtol=1e-10, strict=True)
        else:
            assert_array_equal(found, true, strict=True)


@small
@pytest.mark.spread
@pytest.mark.parametrize("weights", WEIGHTS, ids=["uniform", "distance", "function"])
@pytest.mark.parametrize(
    "classes, label",
    [([4, 7, 9], -1), ([4, 7, 9], 7), (["a", "b", "c"], "z"), (["a", "b", "c"], "most_frequent")],
)
@pytest.mark.parametrize("shape", [(150,), (150, 2)])
def test_classes_and_their_shares(device, rng, X, Q, weights, classes, label, shape):
    y = rng.choice(classes, shape)
    models = both("RadiusNeighborsClassifier", X, y, weights=weights, outlier_label=label)
    assert models[0].outlier_label_ == models[1].outlier_label_
    assert_array_equal(models[0]._y, models[1]._y, strict=True)
    for queries in Q, None:
        check_same(models, "predict", queries)
        check_same(models, "predict_proba", queries)


@small
@pytest.mark.parametrize("weights", WEIGHTS, ids=["uniform", "distance", "function"])
def test_means(device, rng, X, Q, weights):
    models = both("RadiusNeighborsRegressor", X, rng.normal(size=(150, 2)), weights=weights)
    assert_array_equal(models[0]._y, models[1]._y, strict=True)
    for queries in Q, Q[:5], Q[-1:], None:
        check_same(models, "predict", queries)


@small
def test_batches_follow_the_density(device, rng, monkeypatch):
    """The first queries find nothing, so their successors outgrow the room, and are cut again."""
    monkeypatch.setattr(predictions, "_VOTER_BYTES", 16 * 200)
    X = np.vstack([10 * np.arange(40.0)[:, None] + 50, rng.random((60, 1))])
    models = both("RadiusNeighborsClassifier", X, rng.integers(3, size=100), outlier_label=1)
    check_same(models, "predict", None)
    with pytest.raises(ValueError, match=r"test samples array\(\[ 0,  1,[^]]*, 39\]\)"):
        RadiusNeighborsClassifier().fit(X, X[:, 0] > 0.5).predict(None)


def test_a_large_radius_takes_little_memory(rng, monkeypatch):
    monkeypatch.setattr(predictions, "_VOTER_BYTES", 1 << 20)
    X, y = rng.random((1500, 2)), rng.random(1500)
    model = RadiusNeighborsRegressor(9, device="cpu").fit(X, y)
    tracemalloc.start()
    means, peak = model.predict(X), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(means, y.mean())
    assert peak < 16 * 1500**2 / 4


@pytest.mark.parametrize("case", ["rows", "queries", "metric"])
def test_sparse_input_and_metrics_with_no_kernel(rng, X, Q, case):
    options = (
        {"metric": "seuclidean", "metric_params": {"V": np.ones(3)}} if case == "metric" else {}
    )
    X = scipy.sparse.csr_array(X) if case == "rows" else X
    y, options = rng.integers(3, size=150), options | {"weights": "distance", "algorithm": "brute"}
    models = both("RadiusNeighborsClassifier", X, y, outlier_label=0, **options)
    check_same(
        models, "predict_proba", Q[5:] if case == "metric" else scipy.sparse.csr_array(Q[5:])
    )


def test_voters_with_no_weight_are_no_voters(device):
    X, y, nothing = [[0], [1]], [0, 1], {"weights": lambda distances: 0 * distances}
    with pytest.warns(UserWarning, match="Outlier label 5"):
        assert RadiusNeighborsClassifier(outlier_label=5, **nothing).fit(X, y).predict([[0]]) == 5
    with pytest.warns(UserWarning, match="predicting NaN"):
        assert np.isnan(RadiusNeighborsRegressor(**nothing).fit(X, y).predict([[0]]))


@pytest.mark.parametrize(
    "parameters, error, words",
    [
        ({"outlier_label": [1, 2]}, ValueError, "length of outlier_label"),
        ({"outlier_label": [[1]]}, TypeError, "supposed to be a scalar"),
        ({"outlier_label": "other"}, TypeError, "dtype of outlier_label"),
        ({"outlier_label": 0.5}, TypeError, "'outlier_label' parameter"),
        ({"radius": -1}, ValueError, "'radius' parameter"),
        ({"radius": None}, ValueError, "'radius' parameter"),
        ({"weights": lambda distances: distances[:1]}, ValueError, "a weight for each distance"),
    ],
)
def test_bad_parameters(parameters, error, words):
    with pytest.raises(error, match=words):
        RadiusNeighborsClassifier(**parameters).fit([[0], [1]], [0, 1]).predict([[0], [1]])


def test_only_a_fitted_classifier_has_an_outlier_label_after_a_pickle():
    model = RadiusNeighborsClassifier()
    assert not hasattr(pickle.loads(pickle.dumps(model)), "outlier_label_")
    assert pickle.loads(pickle.dumps(model.fit([[0]], [1]))).outlier_label_ is None


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_transformer(device, X, Q, mode):
    ours, theirs = (m.transform(Q) for m in both("RadiusNeighborsTransformer", X, mode=mode))
    assert_array_equal(ours.indptr, theirs.indptr)
    assert_allclose(ours.data, theirs.data)
    assert_allclose(ours.toarray(), theirs.toarray())


@pytest.mark.spread
@pytest.mark.parametrize("name, reach", [("kneighbors_graph", 4), ("radius_neighbors_graph", 0.9)])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize("holder", [None, gpuknn, neighbors], ids=["rows", "ours", "theirs"])
def test_the_graph_functions(device, X, name, reach, mode, include_self, holder):
    options = {"mode": mode, "include_self": include_self, "p": 1}
    rows = X if holder is None else holder.NearestNeighbors(p=1).fit(X)
    ours = getattr(gpuknn, name)(rows, reach, **options)
    theirs = getattr(neighbors, name)(X, reach, **options)
    assert ours.nnz == theirs.nnz
    assert_allclose(ours.toarray(), theirs.toarray())


def test_a_graph_function_refuses_an_estimator_with_another_metric(X):
    with pytest.raises(ValueError, match="Got 2 for p, while the estimator has 1"):
        gpuknn.kneighbors_graph(gpuknn.NearestNeighbors(p=1).fit(X), 3)
