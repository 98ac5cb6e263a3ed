"""`NearestNeighbors` behaves as a scikit-learn estimator: parameters, copies and threads."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import neighbors
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

from gpuknn import NearestNeighbors
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors
from tests.helpers.processes import in_new_process


@pytest.fixture
def X(rng):
    return rng.normal(size=(400, 14)).astype(np.float32)


@pytest.fixture
def Q(rng):
    return rng.normal(size=(25, 14)).astype(np.float32)


def test_parameters_are_scikit_learns_and_two_more():
    expected = neighbors.NearestNeighbors().get_params() | {"precision": None, "device": "auto"}
    assert NearestNeighbors().get_params() == expected


def test_clone_keeps_the_parameters_and_drops_the_fit(device, X):
    model = NearestNeighbors(n_neighbors=3, metric="cosine", n_jobs=2, precision="tf32").fit(X)
    fresh = clone(model)
    assert fresh.get_params() == model.get_params()
    assert not hasattr(fresh, "n_samples_fit_")


def test_fitted_attributes(device, X):
    model, reference = NearestNeighbors().fit(X), neighbors.NearestNeighbors().fit(X)
    for name in ("n_features_in_", "n_samples_fit_", "effective_metric_"):
        assert getattr(model, name) == getattr(reference, name)
    assert model.device_.partition(":")[0] == device


def test_own_device_wins_over_the_configured_one(device, X):
    assert NearestNeighbors(device="cpu").fit(X).device_ == "cpu"


@pytest.mark.parametrize(
    "params",
    [
        {"algorithm": "brute"},
        {"algorithm": "kd_tree", "leaf_size": 2},
        {"algorithm": "ball_tree"},
        {"metric": "euclidean"},
        {"metric": "l2"},
        {"n_jobs": -1},
    ],
    ids=str,
)
def test_parameters_that_change_no_result(device, X, Q, params):
    expected = NearestNeighbors().fit(X).kneighbors(Q)
    assert_same_bits(NearestNeighbors(**params).fit(X).kneighbors(Q), expected)


def test_n_neighbors_changes_without_a_refit(device, X, Q):
    model = NearestNeighbors().fit(X).set_params(n_neighbors=9)
    check_neighbors(model.kneighbors(Q), Q, X, 9)


def test_refit_replaces_everything(device, X, Q):
    model = NearestNeighbors().fit(X)
    model.kneighbors(Q)
    X, Q = X[:90, :3].astype(np.float64), Q[:, :3]
    check_neighbors(model.set_params(metric="cosine").fit(X).kneighbors(Q), Q, X, 5, "cosine")


def test_later_queries_leave_an_answer_alone(device, X, Q):
    model = NearestNeighbors().fit(X)
    first = model.kneighbors(Q)
    model.kneighbors(-Q)
    check_neighbors(first, Q, X, 5)


def test_ends_a_pipeline(device, X):
    pipeline = make_pipeline(StandardScaler(), NearestNeighbors()).fit(X)
    assert_array_equal(pipeline.predict(X[::7]), np.arange(0, len(X), 7))


@pytest.mark.small
@pytest.mark.parametrize("metric", METRICS)
def test_pickle_and_deepcopy_give_the_same_bits(device, X, Q, metric):
    model = NearestNeighbors(metric=metric).fit(X)
    expected = model.kneighbors(Q)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_bits(twin.kneighbors(Q), expected)
    assert_same_bits(model.kneighbors(Q), expected)


def test_pickle_opens_in_a_process_with_no_gpu(device, X, Q):
    model = NearestNeighbors().fit(X)
    found = in_new_process("model.kneighbors(Q)", hides_gpu=True, model=model, Q=Q)
    check_neighbors(found, Q, X, 5)


@pytest.mark.parametrize("unpickled", [False, True])
def test_concurrent_queries(device, rng, unpickled):
    X = rng.normal(size=(20_000, 32)).astype(np.float32)
    jobs = [
        (rng.normal(size=(n_queries, 32)).astype(np.float32), k)
        for n_queries in (1, 7, 150, 400)
        for k in (1, 10, 70)
    ]
    model = NearestNeighbors(device=device).fit(X)
    expected = [model.kneighbors(*job) for job in jobs]
    if unpickled:
        model = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: model.kneighbors(*job), jobs * 2))
    for result, answer in zip(results, expected * 2, strict=True):
        assert_same_bits(result, answer)


def test_concurrent_queries_restore_the_blas_thread_count(rng):
    X = rng.normal(size=(20_000, 32)).astype(np.float32)
    model = NearestNeighbors(device="cpu", n_jobs=2).fit(X)
    with threadpool_limits(2, user_api="blas"):
        before = threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(model.kneighbors, [X[:300]] * 8))
        assert threadpool_info() == before
