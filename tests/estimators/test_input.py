"""`NearestNeighbors` takes host data in any form, and refuses bad data as scikit-learn does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import neighbors
from sklearn.exceptions import NotFittedError

from gpuknn import NearestNeighbors
from tests.helpers.data import LAYOUTS
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def X(rng):
    return rng.normal(size=(200, 6)).astype(np.float32)


@pytest.fixture
def Q(rng):
    return rng.normal(size=(11, 6)).astype(np.float32)


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64", "uint64"])
def test_integers_count_as_float64(rng, dtype):
    data = rng.integers(2 if dtype == "bool" else 128, size=(211, 9)).astype(dtype)
    X, Q = data[:200], data[200:]
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


def test_large_integers_keep_their_last_digits(rng):
    data = 2**45 + rng.integers(100, size=(211, 4))
    X, Q = data[:200], data[200:]
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("query_dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("fit_dtype", ["float16", "float32", "float64", "int32"])
def test_mixed_types(rng, fit_dtype, query_dtype, metric):
    X = rng.normal(scale=20, size=(200, 6)).astype(fit_dtype)
    Q = rng.normal(scale=20, size=(11, 6)).astype(query_dtype)
    check_neighbors(NearestNeighbors(metric=metric).fit(X).kneighbors(Q), Q, X, 5, metric)


def test_lists(X, Q):
    X, Q = X.tolist(), Q.tolist()
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


def test_other_byte_order(X, Q):
    swapped = np.dtype(np.float64).newbyteorder()
    X, Q = X.astype(swapped), Q.astype(swapped)
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


@pytest.mark.small
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_no_bit(X, Q, layout):
    expected = NearestNeighbors().fit(X).kneighbors(Q)
    assert_same_bits(NearestNeighbors().fit(layout(X)).kneighbors(layout(Q)), expected)


def test_broadcast_queries(X, Q):
    Q = np.broadcast_to(Q[0], (4, 6))
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


def test_read_only_memmap(X, tmp_path):
    np.save(tmp_path / "rows.npy", X)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    result = NearestNeighbors().fit(mapped).kneighbors(mapped[:9])
    assert [type(part) for part in result] == [np.ndarray, np.ndarray]
    check_neighbors(result, X[:9], X, 5)


@pytest.mark.parametrize("metric", METRICS)
def test_input_is_not_modified(X, Q, metric):
    before = X.copy(), Q.copy()
    NearestNeighbors(metric=metric).fit(X).kneighbors(Q)
    assert_array_equal(X, before[0])
    assert_array_equal(Q, before[1])


def test_data_frames_and_their_feature_names(X, Q):
    names = list("abcdef")
    model = NearestNeighbors().fit(pd.DataFrame(X, columns=names))
    assert_array_equal(model.feature_names_in_, names)
    check_neighbors(model.kneighbors(pd.DataFrame(Q, columns=names)), Q, X, 5)
    check_neighbors(model.kneighbors(), None, X, 5)
    with pytest.raises(ValueError, match="feature names should match"):
        model.kneighbors(pd.DataFrame(Q, columns=names[::-1]))
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        model.kneighbors(Q)
    assert not hasattr(model.fit(X), "feature_names_in_")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda X: NearestNeighbors().fit(X),
        lambda X: neighbors.NearestNeighbors().fit(X),
        neighbors.KDTree,
        neighbors.BallTree,
    ],
    ids=["gpuknn", "scikit-learn", "KDTree", "BallTree"],
)
def test_fit_takes_a_fitted_estimator_or_a_tree(X, Q, wrap):
    X = X.astype(np.float64)
    model = NearestNeighbors(n_neighbors=3).fit(wrap(X))
    assert (model.n_samples_fit_, model.n_features_in_) == X.shape
    check_neighbors(model.kneighbors(Q), Q, X, 3)


def with_value(value, dtype=np.float32):
    data = np.ones((300, 6), dtype)
    data[-1, -1] = value
    return data


BAD_DATA = {
    "nan": (with_value(np.nan), "Input X contains NaN"),
    "nan in float16": (with_value(np.nan, np.float16), "Input X contains NaN"),
    "nan in float64": (with_value(np.nan, np.float64), "Input X contains NaN"),
    "infinity": (with_value(np.inf), "Input X contains infinity or a value too large"),
    "minus infinity": (with_value(-np.inf, np.float64), "Input X contains infinity"),
    "no rows": (np.empty((0, 6)), r"Found array with 0 sample\(s\)"),
    "no columns": (np.empty((9, 0)), r"Found array with 0 feature\(s\)"),
    "one dimension": (np.ones(6), "Expected 2D array, got 1D array instead"),
    "three dimensions": (np.ones((9, 6, 2)), "Found array with dim 3"),
    "complex": (np.ones((9, 6), complex), "Complex data not supported"),
    "text": ([list("abcdef")] * 9, "could not convert string to float|bytes/strings"),
}


@pytest.mark.small
@pytest.mark.parametrize("bad, message", BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_is_refused_and_changes_nothing(X, Q, bad, message):
    model = NearestNeighbors().fit(X)
    before = model.kneighbors(Q)
    for call in (model.fit, model.kneighbors, model.kneighbors_graph, model.predict):
        with pytest.raises(ValueError, match=message):
            call(bad)
    assert (model.n_samples_fit_, model.n_features_in_) == X.shape
    assert_same_bits(model.kneighbors(Q), before)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("metric", METRICS)
def test_non_finite_values_are_found_under_every_metric(X, metric, value):
    model = NearestNeighbors(metric=metric).fit(X)
    for call in (model.fit, model.kneighbors):
        with pytest.raises(ValueError, match="Input X contains"):
            call(with_value(value))


def test_failed_fit_keeps_the_width_and_the_feature_names(X, Q):
    names = list("abcdef")
    model = NearestNeighbors().fit(pd.DataFrame(X, columns=names))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(pd.DataFrame({"x": [1, np.nan], "y": [3, 4]}))
    assert model.n_features_in_ == 6
    assert_array_equal(model.feature_names_in_, names)
    check_neighbors(model.kneighbors(pd.DataFrame(Q, columns=names)), Q, X, 5)


def test_failed_first_fit_leaves_the_estimator_unfitted(Q):
    model = NearestNeighbors()
    with pytest.raises(ValueError, match="NaN"):
        model.fit(with_value(np.nan))
    assert not hasattr(model, "n_features_in_")
    for call in (model.kneighbors, model.kneighbors_graph, model.predict):
        with pytest.raises(NotFittedError):
            call(Q)


def test_wrong_width(X, Q):
    message = "X has 5 features, but NearestNeighbors is expecting 6 features as input"
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(X).kneighbors(Q[:, :5])


def test_bad_n_neighbors_in_a_query(X, Q):
    model = NearestNeighbors().fit(X)
    with pytest.raises(ValueError, match=r"Expected n_neighbors > 0\. Got 0"):
        model.kneighbors(Q, 0)
    with pytest.raises(TypeError, match=r"n_neighbors does not take .* enter integer value"):
        model.kneighbors(Q, 2.5)
    with pytest.raises(ValueError, match="Expected n_neighbors <= n_samples_fit, but n_neigh"):
        model.kneighbors(Q, 201)
    with pytest.raises(ValueError, match="Expected n_neighbors < n_samples_fit, but n_neigh"):
        model.kneighbors(None, 200)
    check_neighbors(model.kneighbors(Q, np.int64(200)), Q, X, 200)


def test_bad_graph_mode(X):
    with pytest.raises(ValueError, match="Unsupported mode, must be one of"):
        NearestNeighbors().fit(X).kneighbors_graph(mode="weights")


@pytest.mark.parametrize(
    "name, value",
    [
        ("n_neighbors", 0),
        ("n_neighbors", 2.5),
        ("radius", -1),
        ("algorithm", "fastest"),
        ("leaf_size", 0),
        ("metric", "nearness"),
        ("p", -1),
        ("metric_params", 3),
        ("n_jobs", "all"),
        ("precision", "half"),
        ("device", "tpu"),
    ],
)
def test_bad_parameter(X, name, value):
    model = NearestNeighbors(**{name: value})
    with pytest.raises(ValueError, match=f"The '{name}' parameter of NearestNeighbors must be"):
        model.fit(X)


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_tree_algorithms_refuse_the_metrics_that_scikit_learns_do(X, algorithm):
    with pytest.raises(ValueError, match="Metric 'cosine' not valid"):
        NearestNeighbors(algorithm=algorithm, metric="cosine").fit(X)


@pytest.mark.parametrize("p, metric", [(1, "manhattan"), (3, "minkowski"), (np.inf, "chebyshev")])
def test_p_chooses_the_metric(X, Q, p, metric):
    model = NearestNeighbors(p=p).fit(X)
    assert model.effective_metric_ == metric
    check_neighbors(model.kneighbors(Q), Q, X, 5, metric, p)
    other = NearestNeighbors(p=None, metric_params={"p": p}).fit(X)
    assert_same_bits(other.kneighbors(Q), model.kneighbors(Q))
