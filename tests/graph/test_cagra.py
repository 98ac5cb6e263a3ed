"""The graph index finds the neighbours by beam search alone, with no exact search behind it."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn import CAGRAIndex
from tests.helpers.approximate import (
    check_answer,
    dataset,
    degrees,
    every_type_offset_and_scale,
    make,
)
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors

pytestmark = pytest.mark.usefixtures("calibrates_small_k")

small = pytest.mark.small

COMPRESSIONS = [None, "fp16", "int8", "pq"]
SEARCH_ALGOS = ["single_cta", "multi_cta"]


@pytest.fixture(autouse=True)
def no_fallback(device, monkeypatch):
    monkeypatch.setattr(CAGRAIndex, "_falls_back", False)


@pytest.fixture(params=SEARCH_ALGOS)
def search_algo(request, device):
    if device == "cpu" and request.param != SEARCH_ALGOS[0]:
        pytest.skip("the CPU has one kind of search")
    return request.param


@pytest.fixture(params=COMPRESSIONS)
def compression(request, device):
    if device == "cpu" and request.param is not None:
        pytest.skip("the CPU searches the rows themselves")
    return request.param


def fit(X, n_neighbors=10, degree=16, **params):
    return make("CAGRAIndex", n_neighbors, **degrees(degree) | {"itopk_size": 64} | params).fit(X)


@pytest.mark.parametrize("metric", METRICS)
def test_defaults(rng, metric):
    X, Q = dataset(rng, 2000, 16, 200)
    index = make("CAGRAIndex", metric=metric).fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.94)
    assert 10 <= index.itopk_size_ <= 32


@pytest.mark.parametrize("metric", METRICS)
def test_every_traversal(rng, metric, compression, search_algo):
    X, Q = dataset(rng, 2000, 24)
    index = fit(X, metric=metric, compression=compression, search_algo=search_algo)
    assert index.compression_ == compression
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.97)
    check_answer(index.kneighbors(Q[:1]), Q[:1], X, 10, metric)
    check_answer(index.set_params(itopk_size=150).kneighbors(Q, 100), Q, X, 100, metric)


@small
def test_a_small_traversal(rng, compression, search_algo):
    X, Q = dataset(rng, 150, 8, 6)
    index = fit(X, 5, 8, itopk_size=24, compression=compression, search_algo=search_algo)
    check_answer(index.kneighbors(Q), Q, X, 5)


def test_itopk_size_changes_without_a_refit(rng):
    """An exact search in place of the traversal would lose nothing at the smallest size."""
    X, Q = dataset(rng, 2000, 48, rank=48)
    index, found = fit(X, degree=8, search_algo="single_cta"), []
    for size in (10, 23, 77, 800):
        result = index.set_params(itopk_size=size).kneighbors(Q)
        found.append(check_answer(result, Q, X, 10, min_recall=0.3))
        assert index.itopk_size_ == size
    assert (np.diff(found) > 0).all() and found[0] < 0.8 and found[-1] >= 0.99
    assert index.recall_ is None


def test_itopk_size_is_kept_between_k_and_the_row_count(rng):
    X, Q = dataset(rng, 300, 8, 20)
    index = fit(X, itopk_size=10)
    expected = index.kneighbors(Q)
    assert_same_bits(index.set_params(itopk_size=1).kneighbors(Q), expected)
    assert index.itopk_size_ == 10
    assert index.set_params(itopk_size=10**12).itopk_size_ == len(X)
    check_neighbors(index.kneighbors(Q, len(X)), Q, X, len(X))


def test_search_width_changes_without_a_refit(rng, search_algo):
    X, Q = dataset(rng, 1500, 12)
    index = fit(X, itopk_size=32, search_algo=search_algo)
    for width in (1, 3, 8, 10**12):
        check_answer(index.set_params(search_width=width).kneighbors(Q), Q, X, 10)


@pytest.mark.parametrize("width", [1, 3, 33, 97, 300])
def test_odd_widths(rng, width, compression):
    X, Q = dataset(rng, 600, width, 30, rank=4)
    check_answer(fit(X, compression=compression).kneighbors(Q), Q, X, 10)


def test_inner_product_on_rows_of_very_unequal_length(rng, search_algo):
    X, Q = dataset(rng, 3000, 16, 200)
    X *= rng.lognormal(0, 1, (len(X), 1)).astype(np.float32)
    index = fit(X, metric="inner_product", itopk_size="auto", search_algo=search_algo)
    check_answer(index.kneighbors(Q), Q, X, 10, "inner_product", min_recall=0.93)


@pytest.mark.parametrize("build_algo", ["brute_force", "ivf_pq", "nn_descent"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("n, width", [pytest.param(1, 1, marks=small), (1, 9), (2, 1), (17, 3)])
def test_tiny_data(rng, build_algo, metric, n, width):
    X, Q = dataset(rng, n, width, 5)
    index = make("CAGRAIndex", 1, metric=metric, build_algo=build_algo).fit(X)
    assert index.graph_degree_ == index.intermediate_graph_degree_ == n - 1
    assert index.graph_.shape == (n, n - 1)
    for twin in (index, copy.deepcopy(index)):
        check_neighbors(twin.kneighbors(Q, n), Q, X, n, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("value", [0, 3.5])
def test_all_rows_alike(rng, metric, value, compression):
    X, Q = np.full((300, 5), value, np.float32), rng.normal(size=(4, 5)).astype(np.float32)
    index = fit(X, metric=metric, compression=compression, itopk_size="auto")
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=1)
    check_answer(index.kneighbors(), None, X, 10, metric, min_recall=0)


@every_type_offset_and_scale
def test_types_offsets_and_scales(rng, dtype, factor, offset, compression):
    X, Q = ((A * factor + offset).astype(dtype) for A in dataset(rng, 600, 8, 40, dtype="float64"))
    check_answer(fit(X, compression=compression).kneighbors(Q), Q, X, 10)


def test_float64_queries_on_float32_rows(rng, compression):
    X, Q = dataset(rng, 600, 8, 40, dtype="float64")
    X = X.astype(np.float32)
    check_answer(fit(X, compression=compression).kneighbors(Q), Q, X, 10)


def test_outlying_rows_cost_the_others_no_recall(rng):
    X, Q = dataset(rng, 2000, 8)
    X[:3] *= np.float32([[1e3], [1e8], [1e20]])
    check_answer(fit(X).kneighbors(Q), Q, X, 10, min_recall=0.95)


def test_rows_as_their_own_queries(rng, search_algo):
    X, _ = dataset(rng, 700, 8)
    index = fit(X, 6, search_algo=search_algo)
    check_answer(index.kneighbors(), None, X, 6)
    assert_array_equal(index.predict(X), np.arange(len(X)), strict=True)


def test_answers_of_one_algorithm_do_not_depend_on_the_batch(rng):
    X, Q = dataset(rng, 1000, 8, 300)
    index = fit(X, itopk_size=12, search_width=1, search_algo="single_cta")
    distances, indices = index.kneighbors(Q)
    for some in (slice(0, 1), slice(5, 22), slice(None, None, -2)):
        assert_same_bits(index.kneighbors(Q[some]), (distances[some], indices[some]))


def test_changing_the_input_or_the_attributes_changes_nothing(rng):
    X, Q = dataset(rng, 400, 12, 20)
    index = fit(X)
    expected = index.kneighbors(Q)
    X[...] = index.graph_[...] = index.entry_points_[...] = 0
    assert_same_bits(index.kneighbors(Q), expected)


@pytest.mark.parametrize("kind", COMPRESSIONS)
def test_pickles_keep_the_graph_and_the_answers(rng, kind):
    X, Q = dataset(rng, 500, 8, 40)
    index = fit(X, metric="cosine", compression=kind, itopk_size="auto")
    unused = pickle.loads(pickle.dumps(index))
    for twin in (pickle.loads(pickle.dumps(unused)), unused, copy.deepcopy(index)):
        assert (twin.compression_, twin.itopk_size_) == (kind, index.itopk_size_)
        assert_array_equal(twin.graph_, index.graph_)
        assert_array_equal(twin.entry_points_, index.entry_points_)
        assert_same_bits(twin.kneighbors(Q), index.kneighbors(Q))
        assert_same_bits(twin.kneighbors(), index.kneighbors())
