"""The inverted-file indexes find the neighbours, on every way of scanning their lists."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from tests.helpers.approximate import (
    both_indexes,
    check_answer,
    check_estimates,
    check_rows,
    dataset,
    every_type_offset_and_scale,
    make,
)
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors

small = pytest.mark.small

pytestmark = pytest.mark.usefixtures("list_route", "calibrates_small_k")


@both_indexes
@pytest.mark.parametrize("metric", METRICS)
def test_defaults(rng, name, metric):
    X, Q = dataset(rng, 3000, 16, 200)
    index = make(name, metric=metric).fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.93)
    assert index.n_probes_ < index.n_lists_ / 2


@small
@both_indexes
def test_few_probes_lose_some_neighbours_and_no_distances(rng, name):
    """An exact search in place of the scan would lose none."""
    X, Q = dataset(rng, 600, 8, 30)
    index = make(name, n_lists=12, n_probes=1).fit(X)
    assert check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.3) < 0.8


@pytest.mark.parametrize("metric", METRICS)
def test_probing_and_ranking_everything_is_exact(rng, metric):
    X, Q = dataset(rng, 500, 11, 30)
    expected = gpuknn.NearestNeighbors(10, metric=metric).fit(X).kneighbors(Q)
    index = make("IVFPQIndex", metric=metric, n_lists=9, n_probes=9, pq_bits=4, refine_ratio=50)
    assert_same_bits(index.fit(X).kneighbors(Q), expected)
    index = make("IVFFlatIndex", metric=metric, n_lists=9, n_probes=9)
    check_answer(index.fit(X).kneighbors(Q), Q, X, 10, metric, min_recall=0.995)


@both_indexes
def test_inner_product_on_rows_of_very_unequal_length(rng, name):
    X, Q = dataset(rng, 3000, 16, 200)
    X *= rng.lognormal(0, 1, (len(X), 1)).astype(np.float32)
    index = make(name, metric="inner_product").fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10, "inner_product", min_recall=0.92)


def test_each_bit_of_a_code_sharpens_the_estimates(rng):
    X, Q = dataset(rng, 2000, 14)
    errors = []
    for bits in range(4, 9):
        index = make("IVFPQIndex", n_lists=20, n_probes=10, pq_dim=7, pq_bits=bits, refine_ratio=4)
        check_answer(index.fit(X).kneighbors(Q), Q, X, 10, min_recall=0.97)
        errors.append(check_estimates(index.set_params(refine_ratio=None).kneighbors(Q), Q, X, 10))
    # A bit halves the area of a codeword's cell, so that it is about 0.71 as wide.
    assert (np.divide(errors[1:], errors[:-1]) < 0.8).all()


@pytest.mark.parametrize(
    "width, pq_dim",
    [(1, "auto"), (3, 2), (7, 50), (13, 5), (33, 11), (97, "auto"), (131, 7), (300, 30)],
)
def test_odd_widths(rng, width, pq_dim):
    X, Q = dataset(rng, 800, width, 50, rank=4)
    settings = {"n_lists": 12, "n_probes": 6}
    index = make("IVFPQIndex", pq_dim=pq_dim, pq_bits=5, **settings).fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10)
    assert 1 <= index.pq_dim_ <= width
    check_answer(make("IVFFlatIndex", **settings).fit(X).kneighbors(Q), Q, X, 10)


def test_features_on_very_different_scales(rng):
    X, Q = dataset(rng, 1200, 24, rank=24)
    X, Q = (A * np.geomspace(100, 1e-3, 24, dtype=np.float32) for A in (X, Q))
    check_answer(make("IVFPQIndex", pq_dim=6).fit(X).kneighbors(Q), Q, X, 10)


@both_indexes
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("n, width", [pytest.param(1, 1, marks=small), (1, 9), (2, 1), (17, 3)])
def test_tiny_data(rng, name, metric, n, width):
    X, Q = dataset(rng, n, width, 5)
    index = make(name, 1, metric=metric, n_lists=100).fit(X)
    assert 1 <= index.n_lists_ <= n
    check_neighbors(index.kneighbors(Q, n), Q, X, n, metric)


@both_indexes
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("value", [0, 3.5])
def test_all_rows_alike(rng, name, metric, value):
    X, Q = np.full((300, 5), value, np.float32), rng.normal(size=(4, 5)).astype(np.float32)
    index = make(name, metric=metric).fit(X)
    check_neighbors(index.kneighbors(Q), Q, X, 10, metric)
    check_neighbors(index.kneighbors(), None, X, 10, metric)


@both_indexes
@every_type_offset_and_scale
def test_types_offsets_and_scales(rng, name, dtype, factor, offset):
    X, Q = ((A * factor + offset).astype(dtype) for A in dataset(rng, 600, 8, 40, dtype="float64"))
    index = make(name, n_lists=10, n_probes=6).fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10)


@both_indexes
def test_float64_queries_on_float32_rows(rng, name):
    X, Q = dataset(rng, 600, 8, 40, dtype="float64")
    X = X.astype(np.float32)
    check_answer(make(name, n_lists=10, n_probes=6).fit(X).kneighbors(Q), Q, X, 10)


@both_indexes
def test_outlying_rows_cost_the_others_no_recall(rng, name):
    X, Q = dataset(rng, 2000, 8)
    X[:3] *= np.float32([[1e3], [1e8], [1e20]])
    index = make(name, n_lists=20, n_probes=10).fit(X)
    check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.95)
    assert_array_equal(index.predict(X[:3]), [0, 1, 2])


@both_indexes
def test_tight_clusters_far_apart(rng, name):
    X, Q = dataset(rng, 2000, 8)
    places = 1000 * rng.normal(size=(10, 8)).astype(np.float32)
    X, Q = (A + places[rng.integers(10, size=len(A))] for A in (X, Q))
    check_answer(make(name).fit(X).kneighbors(Q), Q, X, 10)


@both_indexes
def test_rows_are_full_when_the_probed_lists_hold_too_few(rng, name):
    X, Q = dataset(rng, 600, 8, 20)
    index = make(name, n_lists=60, n_probes=1).fit(X)
    for k in (11, 128, 129, 599):
        check_answer(index.kneighbors(Q, k), Q, X, k, min_recall=0.4)
    check_neighbors(index.kneighbors(Q, 600), Q, X, 600)


@both_indexes
def test_rows_as_their_own_queries(rng, name):
    X, _ = dataset(rng, 700, 8)
    index = make(name, 6).fit(X)
    check_answer(index.kneighbors(), None, X, 6)
    assert_array_equal(index.predict(X), np.arange(len(X)), strict=True)


@both_indexes
def test_answers_do_not_depend_on_the_batch(rng, name):
    X, Q = dataset(rng, 1000, 8, 300)
    index = make(name).fit(X)
    distances, indices = index.kneighbors(Q)
    for some in (slice(0, 1), slice(5, 22), slice(None, None, -2)):
        assert_same_bits(index.kneighbors(Q[some]), (distances[some], indices[some]))


class TestStoredVectors:
    @staticmethod
    def fit(X, store_vectors, **params):
        params = {"n_lists": 15, "n_probes": 8, "pq_dim": 12, "pq_bits": 6} | params
        return make("IVFPQIndex", store_vectors=store_vectors, **params).fit(X)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_host_answers_as_the_device_does(self, rng, dtype):
        X, Q = dataset(rng, 800, 12, dtype=dtype)
        on_host, on_device = self.fit(X, "host"), self.fit(X, "device")
        check_answer(on_host.kneighbors(Q), Q, X, 10)
        assert_same_bits(on_host.kneighbors(Q), on_device.kneighbors(Q))
        assert_same_bits(on_host.kneighbors(), on_device.kneighbors())

    @pytest.mark.parametrize("metric", METRICS)
    def test_codes_alone_give_the_estimates(self, rng, metric):
        X, Q = dataset(rng, 800, 12)
        index = self.fit(X, None, metric=metric)
        check_estimates(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.85)
        unrefined = self.fit(X, "device", metric=metric, refine_ratio=None)
        assert_same_bits(index.kneighbors(Q), unrefined.kneighbors(Q))
        check_estimates(index.kneighbors(), None, X, 10, metric, min_recall=0.85)
        check_rows(index.kneighbors(Q[:3], len(X)), Q[:3], X, len(X))

    def test_estimates_follow_the_units_of_the_data(self, rng):
        X, Q = dataset(rng, 800, 12, dtype="float64")
        distances, indices = self.fit(X, None).kneighbors(Q)
        scaled = self.fit(X * 2.0**70, None).kneighbors(Q * 2.0**70)
        assert_array_equal(scaled[1], indices)
        assert_allclose(scaled[0], distances * 2.0**70, rtol=1e-6)

    @pytest.mark.parametrize("store_vectors", ["device", "host", None])
    def test_changing_the_input_afterwards_changes_nothing(self, rng, store_vectors):
        X, Q = dataset(rng, 400, 12, 20)
        index = self.fit(X, store_vectors)
        expected = index.kneighbors(Q)
        X[...] = 0
        assert_same_bits(index.kneighbors(Q), expected)
