"""The classifier and the regressor predict what scikit-learn's do."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.exceptions import DataConversionWarning

import gpuknn
from gpuknn import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer


def relative_to_all(distances):
    """Weights that would change if the function saw only a batch of the queries."""
    return np.exp(-3 * distances / distances.mean())


every_weighting = pytest.mark.parametrize("weights", ["uniform", "distance", relative_to_all])
both_kinds = pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor])


@pytest.fixture
def X(rng):
    return rng.normal(size=(150, 5))


@pytest.fixture
def Q(rng, X):
    return np.concatenate([rng.normal(size=(20, 5)), X[:5]])  # Some distances are zero.


@pytest.fixture
def y(rng):
    return rng.integers(4, size=150) * 3 - 2


def fit_both(kind, X, y, **params):
    # scikit-learn's trees subtract directly, so their zero distances are exact too.
    theirs = getattr(neighbors, kind.__name__)(algorithm="kd_tree", **params)
    return kind(**params).fit(X, y), theirs.fit(X, y)


def assert_same_predictions(ours, theirs, Q):
    if isinstance(ours, KNeighborsRegressor):
        assert_allclose(ours.predict(Q), theirs.predict(Q), atol=1e-12, strict=True)
        return
    assert_array_equal(ours.predict(Q), theirs.predict(Q), strict=True)
    shares = [m.predict_proba(Q) if m.outputs_2d_ else [m.predict_proba(Q)] for m in (ours, theirs)]
    for output, expected in zip(*shares, strict=True):
        assert_allclose(output, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer])
def test_parameters_are_scikit_learns_and_two_more(kind):
    expected = getattr(neighbors, kind.__name__)().get_params()
    assert kind().get_params() == expected | {"precision": None, "device": "auto"}


@pytest.mark.small
@both_kinds
@every_weighting
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_predictions_are_scikit_learns(device, rng, X, Q, y, kind, weights, n_outputs):
    y = y if n_outputs == 1 else np.stack([y, y > 0, rng.permutation(len(y)) % 9], axis=1)
    assert_same_predictions(*fit_both(kind, X, y, n_neighbors=4, weights=weights), Q)


@both_kinds
@every_weighting
def test_leave_one_out_in_batches(device, rng, kind, weights):
    X, y = rng.normal(size=(1500, 3)), rng.integers(5, size=(1500, 2))
    ours, theirs = fit_both(kind, X, y, n_neighbors=40, weights=weights)
    with gpuknn.config_context(memory_limit=1 << 20):
        assert_same_predictions(ours, theirs, None)


LABELS = {
    "bool": lambda y: y > 0,
    "int8": lambda y: y.astype(np.int8),
    "large": lambda y: (y + 2).astype(np.uint64) + np.uint64(2**63),
    "float": lambda y: y.astype(np.float32),
    "one class": np.zeros_like,
    "strided": lambda y: y.repeat(2)[::-2],
    "text": lambda y: y.astype(str),
    "text in two columns": lambda y: np.stack([y, -y], axis=1).astype(str),
    "objects": lambda y: y.astype(str).astype(object),
    "list": lambda y: y.tolist(),
    "categories": lambda y: pd.Series(y.astype(str), dtype="category"),
}


@pytest.mark.parametrize("convert", LABELS.values(), ids=LABELS)
def test_labels_keep_their_type(device, X, Q, y, convert):
    ours, theirs = fit_both(KNeighborsClassifier, X, convert(y))
    assert_array_equal(ours.classes_, theirs.classes_, strict=True)
    assert_same_predictions(ours, theirs, Q)


def test_a_column_of_targets(device, X, Q, y):
    with pytest.warns(DataConversionWarning, match="column-vector"):
        assert KNeighborsClassifier().fit(X, y[:, None]).predict(Q).shape == (len(Q),)
    assert KNeighborsRegressor().fit(X, y[:, None]).predict(Q).shape == (len(Q), 1)


def test_float32_targets_give_float32_means(device, X, Q, y):
    ours, theirs = fit_both(KNeighborsRegressor, X, y.astype(np.float32))
    assert_allclose(ours.predict(Q), theirs.predict(Q), rtol=1e-6, strict=True)


@both_kinds
def test_weighted_score(device, rng, X, y, kind):
    ours, theirs = fit_both(kind, X, y)
    for queries, weights in ((X, rng.random(len(X))), (None, None)):
        assert ours.score(queries, y, weights) == pytest.approx(theirs.score(queries, y, weights))


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_predict_takes_no_memory_for_each_class(device, rng):
    X = rng.random((5000, 2), np.float32)
    model = KNeighborsClassifier(3, weights="distance").fit(X, np.arange(len(X)))
    tracemalloc.start()
    try:
        predicted = model.predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(predicted, np.arange(len(X)))
    assert peak < 8 * len(X) ** 2 / 4


@both_kinds
def test_model_keeps_its_own_targets_and_pickles(device, X, Q, y, kind):
    y = y.astype(np.float64)
    model = kind(weights="distance").fit(X, y)
    expected = model.predict(Q)
    y[:] = 0
    twin = pickle.loads(pickle.dumps(model))
    assert all(type(part) is np.ndarray for part in twin._targets)
    for same in (model, twin, pickle.loads(pickle.dumps(twin))):
        assert_array_equal(same.predict(Q), expected, strict=True)


@both_kinds
@pytest.mark.parametrize(
    "targets, message",
    [
        (None, "requires y to be passed"),
        (np.ones(3), r"inconsistent numbers of samples: \[10, 3\]"),
        (np.full(10, np.nan), "Input y contains NaN"),
        (np.ones((10, 2, 2)), "Found array with dim 3"),
    ],
)
def test_bad_targets_are_refused_and_change_nothing(device, X, Q, y, kind, targets, message):
    model = kind().fit(X, y)
    before = model.predict(Q)
    with pytest.raises(ValueError, match=message):
        model.fit(X[:10, :2], targets)
    assert_array_equal(model.predict(Q), before)


def test_fractions_are_not_classes(device, X, y):
    with pytest.raises(ValueError, match="Unknown label type: continuous"):
        KNeighborsClassifier().fit(X, y / 2)


@both_kinds
def test_bad_queries_and_weights(device, X, Q, y, kind):
    model = kind().fit(X, y)
    with pytest.raises(ValueError, match="Input X contains infinity"):
        model.predict(Q + np.inf)
    with pytest.raises(ValueError, match="The 'weights' parameter"):
        model.set_params(weights="near").predict(Q)
    with pytest.raises(ValueError, match=r"distances' shape, \(25, 5\)\. Got \(25,\)"):
        model.set_params(weights=lambda d: d[:, 0]).predict(Q)


@pytest.mark.small
def test_a_query_with_no_weight_is_refused(device, X, Q, y):
    model = KNeighborsClassifier(weights=lambda d: d == 0).fit(X, y)
    assert_array_equal(model.predict(X[:9]), y[:9])
    for method in (model.predict, model.predict_proba):
        with pytest.raises(ValueError, match="getting zero weights"):
            method(Q)


@both_kinds
def test_cpu_tensors_give_cpu_tensors(device, X, Q, y, kind):
    torch = pytest.importorskip("torch")
    model = kind(weights=lambda d: torch.exp(-d)).fit(torch.from_numpy(X), torch.from_numpy(y))
    expected = kind(weights=lambda d: np.exp(-d)).fit(X, y)
    assert_allclose(model.predict(torch.from_numpy(Q)).numpy(), expected.predict(Q), atol=1e-12)
    assert model.score(None, torch.from_numpy(y)) == pytest.approx(expected.score(None, y))


@pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor])
def test_negative_distances_are_never_inverted(device, rng, tmp_path, kind):
    X, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    refusal = "weights='distance' does not take metric='inner_product'"
    with pytest.raises(ValueError, match=refusal):
        kind(metric="inner_product", weights="distance").fit(X, y)
    model = kind(metric="inner_product").fit(X, y).set_params(weights="distance", metric="l2")
    model.save(tmp_path / "model")
    for other in (model, gpuknn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for method in {"predict", "predict_proba"}.intersection(dir(other)):
            with pytest.raises(ValueError, match=refusal):
                getattr(other, method)(X)
        assert other.set_params(weights=lambda d: np.exp(-d)).predict(X).shape == (40,)
    model = kind(metric=lambda a, b: -a @ b, algorithm="brute", weights="distance", device="cpu")
    with pytest.raises(ValueError, match="gives negative distances"):
        model.fit(X, y).predict(X)
