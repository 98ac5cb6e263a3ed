"""`IVFRaBitQIndex`, as a user sees it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._engines.ivf import filling
from tests.helpers.approximate import (
    check_answer,
    check_estimates,
    dataset,
    every_type_offset_and_scale,
    make,
    recall,
)
from tests.helpers.changing import Model
from tests.helpers.oracle import METRICS, assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("calibrates_on_a_sample"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def rabitq(**params):
    return make("IVFRaBitQIndex", **params)


@pytest.fixture
def data(rng):
    return dataset(rng, 1500, 24, 300, rank=10)


@pytest.mark.parametrize("metric", METRICS)
def test_the_defaults_reach_the_target_with_true_distances(device, data, metric):
    X, Q = data
    index = rabitq(metric=metric).fit(X)
    assert index.bits_ == 4 and index.store_vectors_ == "device"
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.93)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_codes_alone_reach_the_target_for_any_queries(device, data, metric):
    X, Q = data
    index = rabitq(metric=metric, store_vectors=None).fit(X)
    check_estimates(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.94)
    means = Q[np.random.default_rng(1).integers(len(Q), size=(300, 20))].mean(axis=1)
    assert recall(index.kneighbors(means)[1], means, X, metric) >= 0.92


@pytest.mark.parametrize("target", [0.6, 0.97])
def test_the_bits_are_the_fewest_that_allow_the_target(device, data, target):
    X, Q = data
    index = rabitq(store_vectors=None, target_recall=target, n_probes=99).fit(X)
    assert recall(index.kneighbors(Q)[1], Q, X) >= target
    assert index.memory_usage() < len(X) * (4 * index.bits_ + 24)
    fewer = rabitq(store_vectors=None, bits=index.bits_ - 1, n_probes=99).fit(X)
    assert 1 - recall(fewer.kneighbors(Q)[1], Q, X) > 0.55 * (1 - target)


def test_bits_that_are_given_stay_and_get_nearly_their_best(device, data):
    X, Q = data
    with pytest.warns(UserWarning, match="cannot reach target_recall=0.95.*Raise bits"):
        index = rabitq(store_vectors=None, bits=2).fit(X)
    assert index.bits_ == 2 and index.n_probes_ < index.n_lists_ / 2
    found = recall(index.kneighbors(Q)[1], Q, X)
    assert found > recall(index.set_params(n_probes=99).kneighbors(Q)[1], Q, X) - 0.015


def test_one_bit_and_a_high_target_take_more_candidates(device, data):
    X, Q = data
    index = rabitq(bits=1, target_recall=0.99).fit(X)
    assert index.refine_ratio_ > 5
    check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.98)


@pytest.mark.parametrize("width, bits", [(1, 4), (2, 4), (33, 4), (257, 2)])
def test_any_width(device, rng, width, bits):
    X, Q = dataset(rng, 400, width, 40)
    index = rabitq(n_lists=4, n_probes=4).fit(X)
    assert index.bits_ == bits
    check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.95)


@every_type_offset_and_scale
def test_any_type_offset_and_scale(device, rng, dtype, factor, offset):
    X, Q = (
        (each * factor + offset).astype(dtype) for each in dataset(rng, 300, 12, 30, dtype="f8")
    )
    index = rabitq(n_lists=3, n_probes=3, bits=7, store_vectors=None).fit(X)
    check_estimates(index.kneighbors(Q), Q, X, 10, min_recall=0.9)


@pytest.mark.parametrize("store", ["device", "host", None])
def test_updates_filters_and_files(device, rng, data, tmp_path, store):
    X, Q = data
    model = Model(rabitq(store_vectors=store).fit(X[:1000]), X[:1000])
    model.add(X[1000:1010]).add(X[1010:]).remove(np.arange(0, 1500, 3))
    mask, options = rng.random(len(X)) < 0.3, {"estimates": store is None}
    assert min(model.recall(Q, **options), model.recall(Q, mask=mask, **options)) >= 0.93
    model.index.save(tmp_path / "index")
    for copy in (gpuknn.load(tmp_path / "index"), pickle.loads(pickle.dumps(model.index))):
        assert_same_bits(copy.kneighbors(Q), model.index.kneighbors(Q))


def test_codes_alone_keep_their_recall_as_rows_drift(device, rng, data):
    X, Q = data
    new, near = (5 * part + np.float32(8) for part in dataset(rng, 900, 24, 150, rank=10))
    model = Model(rabitq(store_vectors=None), X)
    for part in np.split(new, 3):
        model.add(part)
    assert min(model.recall(each, estimates=True) for each in (Q, near)) >= 0.93


def test_zero_rows_stay_zero_under_cosine(device, data):
    X = data[0]
    X[::50] = 0
    index = rabitq(metric="cosine", store_vectors=None, bits=1, n_probes=99).fit(X)
    assert_array_equal(index._fitted.source()[:].any(axis=1), X.any(axis=1))


@pytest.mark.small
@pytest.mark.parametrize("name", ["IVFFlatIndex", "IVFPQIndex", "IVFRaBitQIndex"])
def test_rows_that_are_read_twice_give_the_same_index(device, rng, monkeypatch, name):
    X, Q = dataset(rng, 400, 8, 10)
    params = {"n_lists": 4, "n_probes": 2} | ({"pq_bits": 4} if name == "IVFPQIndex" else {})
    expected = make(name, **params).fit(X).kneighbors(Q)
    monkeypatch.setattr(filling, "fits", lambda *_: False)
    assert_same_bits(make(name, **params).fit(X).kneighbors(Q), expected)


def test_a_source_is_read_a_few_times_however_many_samples_are_taken(device, data):
    class Counted:
        shape, dtype, n_read = data[0].shape, data[0].dtype, 0

        def __getitem__(self, rows):
            self.n_read += len(part := data[0][rows])
            return part

    rabitq(store_vectors=None, bits=7).fit(source := Counted())
    assert source.n_read <= 3 * len(data[0]) + 1  # samples, codes and true neighbours


@pytest.mark.gpu
def test_offsets_past_32_bits():
    """The lists have over 2**32 words, and the source as many values four times over."""
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.memGetInfo()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    random = cupy.random.default_rng(0)
    few, many = (random.standard_normal((n, 1024), dtype="f4") for n in (1_100, 16_384))

    def rows(numbers):
        return few[numbers // len(many)] + many[numbers % len(many)]

    class Sums:
        shape, dtype = (len(few) * len(many), 1024), np.float32

        def __getitem__(self, part):
            return rows(cupy.arange(*part.indices(self.shape[0])))

    index = rabitq(n_lists=300, n_probes=3, bits=8, store_vectors=None).fit(Sums())
    assert index.memory_usage() > 4 * 2**32
    numbers = cupy.linspace(0, Sums.shape[0] - 1, 2000).astype(np.int64)
    for route in ("tables", "tiles"):
        with gpuknn.planning.override(lists=route):
            assert_array_equal(index.kneighbors(rows(numbers))[1][:, 0].get(), numbers.get())
    del index
    cupy.get_default_memory_pool().free_all_blocks()
