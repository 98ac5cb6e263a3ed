"""The approximate indexes behave as scikit-learn estimators: parameters, errors and copies."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuknn import CAGRAIndex, IVFFlatIndex, IVFPQIndex, IVFRaBitQIndex
from tests.helpers.approximate import (
    both_indexes,
    check_answer,
    check_estimates,
    dataset,
    degrees,
    effort,
    every_index,
    make,
)
from tests.helpers.oracle import assert_same_bits
from tests.helpers.processes import in_new_process

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

every_storage = pytest.mark.parametrize(
    "name, params",
    [
        ("IVFFlatIndex", {}),
        ("IVFFlatIndex", {"metric": "cosine"}),
        ("IVFPQIndex", {"pq_bits": 5}),
        ("IVFPQIndex", {"store_vectors": "host", "metric": "inner_product"}),
        ("IVFPQIndex", {"store_vectors": None, "n_probes": 12}),
        ("IVFRaBitQIndex", {"store_vectors": "host", "metric": "cosine"}),
        ("IVFRaBitQIndex", {"store_vectors": None, "n_probes": 12}),
    ],
    ids=str,
)


def few_parts(name):
    """Build parameters that are not the defaults, and are quick."""
    return degrees(4) if name == "CAGRAIndex" else {"n_lists": 5}


@pytest.fixture
def data(rng):
    return dataset(rng, 500, 8, 40)


@parametrize_with_checks([IVFFlatIndex(), IVFPQIndex(), IVFRaBitQIndex(), CAGRAIndex()])
def test_scikit_learn_checks(device, estimator, check):
    check(estimator)


def test_defaults():
    shared = {"n_neighbors": 5, "metric": "euclidean", "target_recall": 0.95, "mode": "distance"}
    shared |= {"random_state": None, "n_jobs": None, "device": "auto"}
    lists = shared | {"n_lists": "auto", "n_probes": "auto"}
    codes = {"pq_dim": "auto", "pq_bits": 8, "refine_ratio": "auto", "store_vectors": "device"}
    assert IVFFlatIndex().get_params().items() >= lists.items()
    assert IVFPQIndex().get_params().items() >= (lists | codes).items()
    codes = {"bits": "auto", "refine_ratio": "auto", "store_vectors": "device"}
    assert IVFRaBitQIndex().get_params() == lists | codes
    graph = shared | {"graph_degree": 64, "intermediate_graph_degree": 128, "build_algo": "auto"}
    graph |= dict.fromkeys(["itopk_size", "search_width", "search_algo", "compression"], "auto")
    assert CAGRAIndex().get_params().items() >= graph.items()


@both_indexes
def test_fitted_attributes(device, data, name):
    X, _ = data
    index = make(name, n_lists=7).fit(X)
    assert (index.n_samples_fit_, index.n_features_in_, index.n_lists_) == (*X.shape, 7)
    assert index.device_.partition(":")[0] == device
    assert not hasattr(clone(index), "n_lists_")


@both_indexes
def test_lists_are_balanced_on_uneven_data(device, rng, name):
    X, _ = dataset(rng, 3000, 8)
    X[:2400] *= 0.01
    sizes = make(name, n_lists=30, n_probes=1).fit(X).list_sizes_
    assert sizes.sum() == len(X) and sizes.min() > 0 and sizes.max() < 3 * sizes.mean()


BAD_PARAMETERS = [
    ("n_neighbors", 0, r"\[1, inf\)"),
    ("metric", "manhattan", "'cosine'"),
    ("target_recall", 0, r"\(0.0, 1.0\]"),
    ("target_recall", 95, r"\(0.0, 1.0\]"),
    ("mode", "weights", "'connectivity'"),
    ("random_state", "seed", "RandomState"),
    ("device", "gpu", "'cuda'"),
]
BAD_LIST_PARAMETERS = [
    ("n_lists", 0, r"\[1, inf\)"),
    ("n_lists", "many", "'auto'"),
    ("n_probes", 0, r"\[1, inf\)"),
    ("n_probes", 1.5, "an int"),
]
BAD_GRAPH_PARAMETERS = [
    ("graph_degree", 0, r"\[1, 1024\]"),
    ("intermediate_graph_degree", 1025, r"\[1, 1024\]"),
    ("build_algo", "hnsw", "'nn_descent'"),
    ("itopk_size", 0, r"\[1, inf\)"),
    ("search_width", 1.5, "an int"),
    ("search_algo", "multi_kernel", "'multi_cta'"),
    ("compression", "int4", "'int8'"),
]
BAD_CODE_PARAMETERS = [
    ("pq_dim", 0, r"\[1, inf\)"),
    ("pq_bits", 3, r"\[4, 8\]"),
    ("pq_bits", 9, r"\[4, 8\]"),
    ("refine_ratio", 0.5, r"\[1(.0)?, inf\)"),
    ("refine_ratio", np.nan, r"\[1(.0)?, inf\)"),
    ("store_vectors", "disk", "'host'"),
]


@pytest.mark.parametrize(
    "name, parameter, value, valid",
    [("IVFFlatIndex", *case) for case in BAD_PARAMETERS + BAD_LIST_PARAMETERS]
    + [("IVFPQIndex", *case) for case in BAD_PARAMETERS + BAD_LIST_PARAMETERS + BAD_CODE_PARAMETERS]
    + [("IVFRaBitQIndex", "bits", value, r"\[1, 8\]") for value in (0, 9, 2.0)]
    + [("CAGRAIndex", *case) for case in BAD_PARAMETERS + BAD_GRAPH_PARAMETERS],
)
def test_bad_parameters_name_themselves_and_their_range(data, name, parameter, value, valid):
    index = make(name).set_params(**{parameter: value})
    with pytest.raises(ValueError, match=f"'{parameter}' parameter of {name} must be .*{valid}"):
        index.fit(data[0])


@pytest.mark.parametrize(
    "name, parameter",
    [("IVFFlatIndex", "n_probes"), ("IVFPQIndex", "n_probes"), ("IVFPQIndex", "refine_ratio")]
    + [("CAGRAIndex", name) for name in ("itopk_size", "search_width", "search_algo")],
)
def test_search_parameters_are_checked_when_they_are_used(device, data, name, parameter):
    X, Q = data
    index = make(name, **effort(name, 2, 16)).fit(X).set_params(**{parameter: 0})
    with pytest.raises(ValueError, match=f"'{parameter}' parameter of {name}"):
        index.kneighbors(Q)


@every_index
def test_bad_calls(device, data, name):
    X, Q = data
    for method in ("kneighbors", "predict", "transform", "tune"):
        with pytest.raises(NotFittedError):
            getattr(make(name), method)(Q)
    index = make(name).fit(X)
    expected = index.kneighbors(Q)
    for call in (index.kneighbors, index.predict, index.transform, index.tune):
        for bad, message in [
            (Q[:, :7], f"X has 7 features, but {name} is expecting 8"),
            (Q[:0], r"0 sample\(s\)"),
            (Q * np.nan, "contains NaN"),
            (Q * np.inf, "contains infinity"),
        ]:
            with pytest.raises(ValueError, match=message):
                call(bad)
    for arguments in [(Q, 0), (Q, len(X) + 1), (None, len(X))]:
        with pytest.raises(ValueError, match="n_neighbors"):
            index.kneighbors(*arguments)
    with pytest.raises(ValueError, match="target_recall"):
        index.tune(Q, target_recall=1.5)
    assert_same_bits(index.kneighbors(Q), expected)


@every_index
def test_failed_fit_leaves_the_index_as_it_was(device, rng, data, name):
    X, Q = data
    bad, _ = dataset(rng, 20_000, 3)
    bad[-1, -1] = np.nan  # Among so many, a training sample may well miss it.
    index = make(name, **few_parts(name))
    with pytest.raises(ValueError, match="Input X contains NaN"):
        index.fit(bad)
    with pytest.raises(NotFittedError):
        index.kneighbors(Q)
    expected = index.fit(X).kneighbors(Q)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        index.fit(bad)
    assert (index.n_samples_fit_, index.n_features_in_) == X.shape
    assert_same_bits(index.kneighbors(Q), expected)


@every_index
def test_refit_replaces_everything(device, data, name):
    X, Q = data
    index = make(name).fit(X).tune(Q, 0.5)
    X, Q = X[:200, :3].astype(np.float64), Q[:, :3]
    index.set_params(metric="cosine").fit(X)
    assert_same_bits(index.kneighbors(Q), make(name, metric="cosine").fit(X).kneighbors(Q))


@every_index
def test_build_parameters_wait_for_a_refit(device, data, name):
    X, Q = data
    index = make(name).fit(X)
    expected = index.kneighbors(Q)
    assert_same_bits(index.set_params(metric="cosine", **few_parts(name)).kneighbors(Q), expected)


@every_index
def test_random_state_decides_the_bits(device, rng, name):
    X, Q = dataset(rng, 2000, 8)
    rough = effort(name, 1, 10)
    if name == "CAGRAIndex":
        rough |= degrees(8) | {"build_algo": "nn_descent"}
    first, again, other = (
        make(name, random_state=seed, n_jobs=n_jobs, **rough).fit(X).kneighbors(Q)
        for seed, n_jobs in [(1, 1), (np.random.RandomState(1), 3), (2, 1)]
    )
    assert_same_bits(again, first)
    assert (other[1] != first[1]).any()


@every_storage
def test_pickle_and_deepcopy_give_the_same_bits(list_route, data, name, params):
    X, Q = data
    index = make(name, **params).fit(X)
    unused = pickle.loads(pickle.dumps(index))
    for twin in (pickle.loads(pickle.dumps(unused)), unused, copy.deepcopy(index)):
        assert (twin.recall_, twin.n_probes_) == (index.recall_, index.n_probes_)
        assert_same_bits(twin.kneighbors(), index.kneighbors())
        assert_same_bits(twin.kneighbors(Q), index.kneighbors(Q))


def test_pickles_open_in_a_process_with_no_gpu(device, data):
    X, Q = data
    indexes = [
        make("IVFFlatIndex"),
        make("IVFPQIndex", pq_bits=5, store_vectors="host"),
        make("IVFPQIndex", n_probes=12, store_vectors=None),
        make("CAGRAIndex", itopk_size=32),
    ]
    indexes = [index.fit(X) for index in indexes]
    found = in_new_process(
        "[i.kneighbors(Q) for i in indexes]", hides_gpu=True, indexes=indexes, Q=Q
    )
    checks = [check_answer, check_answer, check_estimates, check_answer]
    for index, result, check in zip(indexes, found, checks, strict=True):
        check(result, Q, X, 10)
        assert (result[1] == index.kneighbors(Q)[1]).mean() > 0.95


@every_index
@pytest.mark.parametrize("unpickled", [False, True])
def test_concurrent_queries(device, rng, name, unpickled):
    X, Q = dataset(rng, 1000, 8, 400)
    jobs = [(Q[:n_queries], k) for n_queries in (1, 7, 400) for k in (1, 10, 70)]
    index = make(name, device=device).fit(X)
    expected = [index.kneighbors(*job) for job in jobs]
    index = pickle.loads(pickle.dumps(index)) if unpickled else clone(index).fit(X)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: index.kneighbors(*job), jobs[::-1] + jobs))
    for result, answer in zip(results, expected[::-1] + expected, strict=True):
        assert_same_bits(result, answer)
