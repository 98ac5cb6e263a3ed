"""Votes, means and radius searches take arrays on a GPU, and answer there."""

import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuknn
from gpuknn import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RaggedArray,
)
from gpuknn._core.device.gpu.runtime import Runtime
from tests.helpers.libraries import CuPy, Torch
from tests.helpers.oracle import check_within

pytestmark = pytest.mark.gpu
both_kinds = pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor])


@pytest.fixture(params=[CuPy, Torch])
def library(request):
    return request.param()


@pytest.fixture
def X(rng):
    return rng.random((1500, 13), np.float32)


@pytest.fixture
def Q(rng):
    return rng.random((400, 13), np.float32)


@pytest.fixture
def y(rng):
    return rng.integers(5, size=(1500, 2)) * 2


@contextmanager
def nothing_large_downloaded():
    """Allow only a few values to reach the host, such as the classes."""
    download = Runtime.download

    def guarded(runtime, array, out=None):
        assert array.size <= 16
        return download(runtime, array, out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "download", guarded)
        yield


def ragged_on_host(library, result):
    assert all(isinstance(part, RaggedArray) for part in result)
    return [np.split(library.get(part.values), part.starts[1:-1]) for part in result]


@both_kinds
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda d: 1 / (1 + d)])
@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one", "two"])
def test_strided_arrays_stay_on_the_device(library, X, Q, y, kind, weights, outputs):
    host = kind(weights=weights, device="cuda").fit(X[::2, 1:], y[::2, outputs])
    rows, queries, targets = map(library.put, (X, Q, y))
    with nothing_large_downloaded():
        model = kind(weights=weights, device="cuda").fit(rows[::2, 1:], targets[::2, outputs])
        predicted, left_out = model.predict(queries[:, 1:]), model.predict(None)
    assert_allclose(library.get(predicted), host.predict(Q[:, 1:]), rtol=1e-5, strict=True)
    assert_allclose(library.get(left_out), host.predict(None), rtol=1e-5, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float64"])
def test_classes_follow_y_and_predictions_follow_the_query(library, X, Q, y, dtype, backend):
    y = y[:, 0].astype(dtype)
    host = KNeighborsClassifier(device=backend).fit(X, y)
    model = KNeighborsClassifier(device=backend).fit(X, library.put(y))
    assert_array_equal(library.get(model.classes_), host.classes_, strict=True)
    twin = pickle.loads(pickle.dumps(model))
    assert type(twin.classes_) is np.ndarray
    for same in (model, twin):
        assert_array_equal(same.predict(Q), host.predict(Q), strict=True)
        assert_array_equal(library.get(same.predict(library.put(Q))), host.predict(Q), strict=True)
        assert_array_equal(library.get(same.predict_proba(library.put(Q))), host.predict_proba(Q))


def test_votes_within_a_radius_stay_on_the_device(library, X, Q, y):
    voter = gpuknn.RadiusNeighborsClassifier(0.8, outlier_label="most_frequent", device="cuda")
    expected = voter.fit(X, y[:, 0]).predict(Q), voter.predict_proba(Q)
    voter.fit(library.put(X), library.put(y)[:, 0])
    for method, true in zip((voter.predict, voter.predict_proba), expected, strict=True):
        assert_array_equal(library.get(method(library.put(Q))), true, strict=True)


def test_outliers_are_answered_where_the_rows_live(library, X, Q):
    host = gpuknn.LocalOutlierFactor(novelty=True, contamination=0.1, device="cuda").fit(X)
    model = clone(host).fit(library.put(X))
    assert_array_equal(library.get(model.negative_outlier_factor_), host.negative_outlier_factor_)
    assert_array_equal(library.get(model.predict()), host.predict())
    for name in "predict", "score_samples", "decision_function":
        found = getattr(model, name)(library.put(Q))
        assert_array_equal(library.get(found), getattr(host, name)(Q), strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(Q), host.predict(Q))


@pytest.mark.parametrize("include_self", [False, True])
def test_the_graph_functions_take_rows_on_the_device(library, X, include_self):
    for function, reach in (gpuknn.kneighbors_graph, 5), (gpuknn.radius_neighbors_graph, 0.8):
        options = {"mode": "distance", "include_self": include_self, "device": "cuda"}
        ours, host = (function(rows, reach, **options) for rows in (library.put(X), X))
        assert ours.nnz == host.nnz and not (ours != host).nnz


def test_text_labels_come_back_on_the_host(library, X, Q, y):
    model = KNeighborsClassifier(device="cuda").fit(library.put(X), y[:, 0].astype(str))
    assert_array_equal(model.predict(library.put(Q)), model.predict(Q), strict=True)


@both_kinds
def test_score(library, rng, X, y, kind):
    arguments = X, y[:, 0].copy(), rng.random(len(X))
    model = kind(device="cuda").fit(*arguments[:2])
    assert model.score(*map(library.put, arguments)) == model.score(*arguments)


@both_kinds
@pytest.mark.parametrize("value, message", [(np.nan, "NaN"), (np.inf, "infinity")])
def test_targets_are_checked_on_the_device(library, X, y, kind, value, message):
    y = y.astype(np.float32)
    y[-1, -1] = value
    with pytest.raises(ValueError, match=f"Input y contains {message}"):
        kind(device="cuda").fit(X, library.put(y))


def test_batches_are_joined_on_the_device(library, rng, X, y):
    Q = rng.random((20_000, 13), np.float32)
    vote = KNeighborsClassifier(device="cuda").fit(X, y)
    search = NearestNeighbors(radius=0.7, device="cuda").fit(X)
    with gpuknn.config_context(memory_limit=2 << 20):  # Joining holds the results twice.
        predicted, found = vote.predict(library.put(Q)), search.radius_neighbors(library.put(Q))
    assert_array_equal(library.get(predicted), vote.predict(Q))
    graph = search.radius_neighbors_graph(Q, mode="distance")
    assert_array_equal(found[0].starts, graph.indptr)
    assert_array_equal(library.get(found[0].values), graph.data)
    assert_array_equal(library.get(found[1].values), graph.indices)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("radius", [0, 0.9, np.linspace(0.5, 1, 200)], ids=["0", "0.9", "each"])
def test_radius_neighbors(library, X, Q, backend, radius):
    model = NearestNeighbors(device=backend).fit(library.put(X)[:, 1:])
    result = model.radius_neighbors(library.put(Q)[::2, 1:], radius)
    assert isinstance(result[1][-1], library.kind)
    check_within(ragged_on_host(library, result), model, Q[::2, 1:], radius)


def test_radius_result_that_fits_no_gpu(library, rng):
    rows = library.put(rng.random((2_000_000, 2), np.float32))
    model = NearestNeighbors(radius=2, device="cuda").fit(rows)
    with pytest.raises(MemoryError, match=r"[\d,.]+ GiB, and cuda:\d+ has [\d.]+ GiB available"):
        model.radius_neighbors()


def test_side_stream(library, X, Q, y):
    rows, queries, targets = map(library.put, (X, Q, y))
    kinds = KNeighborsClassifier, KNeighborsRegressor
    late = library.late_copy
    with library.side_stream():
        models = [kind(device="cuda").fit(late(rows), late(targets)) for kind in kinds]
        predictions = [library.get(model.predict(late(queries))) for model in models]
        search = NearestNeighbors(radius=0.9, device="cuda").fit(late(rows))
        found = ragged_on_host(library, search.radius_neighbors(late(queries)))
    for kind, predicted in zip(kinds, predictions, strict=True):
        assert_array_equal(predicted, kind(device="cuda").fit(X, y).predict(Q))
    check_within(found, search, Q, 0.9)


def test_transformer_gives_a_graph_on_the_host(library, X):
    graph = KNeighborsTransformer(device="cuda").fit_transform(library.put(X))
    assert (graph != KNeighborsTransformer(device="cuda").fit_transform(X)).nnz == 0


def test_delegated_search_answers_where_the_query_lives(library, X, Q):
    model = NearestNeighbors(metric_params={"w": np.arange(1.0, 14)}).fit(library.put(X))
    assert model.device_ == "cpu"
    for part, expected in zip(model.kneighbors(library.put(Q)), model.kneighbors(Q), strict=True):
        assert_array_equal(library.get(part), expected)
