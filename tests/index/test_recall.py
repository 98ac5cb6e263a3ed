"""The approximate indexes reach the recall that they are asked for, or say that they cannot."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import approximate
from tests.helpers.approximate import (
    both_indexes,
    check_answer,
    dataset,
    degrees,
    effort,
    every_index,
    recall,
)
from tests.helpers.oracle import assert_same_bits

# Reaching a target is silent.
pytestmark = [
    pytest.mark.usefixtures("device", "calibrates_small_k"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def make(name, *args, **params):
    """With its usual degree, a graph of so few rows would reach any target at once."""
    return approximate.make(name, *args, **(degrees(16) if name == "CAGRAIndex" else {}) | params)


@pytest.fixture
def data(rng):
    """Hard enough that recall rises over many probes, with enough queries to measure it."""
    return dataset(rng, 3000, 12, 1000, rank=12)


@both_indexes
@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
@pytest.mark.spread
def test_target_holds_on_held_out_queries(data, name, target):
    X, Q = data
    index = make(name, target_recall=target).fit(X)
    found = recall(index.kneighbors(Q)[1], Q, X)
    assert found >= target - 0.01
    assert index.recall_ >= target and index.recall_ == pytest.approx(found, abs=0.02)
    index.set_params(n_probes=index.n_probes_ // 2)
    assert recall(index.kneighbors(Q)[1], Q, X) < target, "half as many probes would have done"


@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
def test_a_graphs_target_holds_on_held_out_queries(rng, target):
    """A thin graph misses the row that calibration hides, so its estimate errs on the low side."""
    X, Q = dataset(rng, 3000, 48, 1000, rank=48)
    index = make("CAGRAIndex", target_recall=target, search_algo="single_cta").fit(X)
    found = recall(index.kneighbors(Q)[1], Q, X)
    assert target <= index.recall_ <= found + 0.01
    index.set_params(itopk_size=index.itopk_size_ // 3)
    assert recall(index.kneighbors(Q)[1], Q, X) < target, (
        "a third as long a traversal would have done"
    )


@pytest.mark.parametrize(
    "name, metric",
    [
        ("IVFFlatIndex", "cosine"),
        ("IVFPQIndex", "euclidean"),
        ("IVFPQIndex", "inner_product"),
        ("CAGRAIndex", "euclidean"),
        ("CAGRAIndex", "inner_product"),
    ],
)
def test_target_holds_for_a_larger_k(data, name, metric, monkeypatch):
    monkeypatch.undo()  # which has those k measured again
    X, Q = data
    index = make(name, 3, metric=metric).fit(X)
    for k, queries in [(3, Q), (20, Q[:400]), (150, Q[:200]), (1000, Q[:50])]:
        assert recall(index.kneighbors(queries, k)[1], queries, X, metric) >= 0.94, f"k={k}"


@every_index
def test_copies_do_not_flatter_the_estimate(data, name):
    """A row finds itself and its copies in its own list, as a new query finds nothing."""
    X, Q = data
    X = X[:1500].repeat(2, axis=0)
    index = make(name).fit(X)
    assert recall(index.kneighbors(Q)[1], Q, X) >= 0.93


@every_index
def test_tune_on_queries_unlike_the_rows(rng, data, name):
    X, _ = data
    sample, Q = X[rng.integers(len(X), size=(2, 800, 2))].mean(axis=2)
    index = make(name, target_recall=0.7).fit(X)
    before = recall(index.kneighbors(Q)[1], Q, X)
    assert index.tune(sample, target_recall=0.98) is index
    found = recall(index.kneighbors(Q)[1], Q, X)
    assert found >= 0.97 > before
    assert index.recall_ == pytest.approx(found, abs=0.015)
    assert index.get_params() == make(name, target_recall=0.7).get_params()
    assert_same_bits(pickle.loads(pickle.dumps(index)).kneighbors(Q), index.kneighbors(Q))

    assert 0.68 <= recall(index.tune(sample).kneighbors(Q)[1], Q, X) < found - 0.01


def test_coarse_codes_get_more_candidates(data):
    X, Q = data
    X = X[:1000]
    index = make("IVFPQIndex", n_lists=8, pq_dim=2, pq_bits=4).fit(X)
    assert recall(index.kneighbors(Q)[1], Q, X) >= 0.94


def test_target_out_of_reach_warns(data):
    X, Q = data
    index = make("IVFPQIndex", n_lists=10, pq_dim=3, pq_bits=4, refine_ratio=1)
    for calibrate in (lambda: index.fit(X), lambda: index.tune(Q)):
        with pytest.warns(UserWarning, match="target_recall=0.95"):
            calibrate()
        found = recall(index.kneighbors(Q)[1], Q, X)
        assert found < 0.9 and index.recall_ == pytest.approx(found, abs=0.04)


def test_codes_alone_are_calibrated_by_fit_but_not_by_tune(data):
    X, Q = data
    index = make("IVFPQIndex", pq_dim=12, store_vectors=None, target_recall=0.85).fit(X)
    expected = index.kneighbors(Q)
    assert recall(expected[1], Q, X) >= 0.84
    with pytest.raises(ValueError, match="store_vectors"):
        index.tune(Q)
    assert_same_bits(index.kneighbors(Q), expected)


@both_indexes
def test_explicit_probes_measure_nothing(rng, name):
    X, _ = dataset(rng, 1000, 8)
    index = make(name, n_probes=1, target_recall=1.0).fit(X)
    assert index.recall_ is None and index.n_probes_ == 1


@both_indexes
def test_probes_change_without_a_refit(rng, name):
    X, Q = dataset(rng, 1500, 8)
    index, found = make(name, n_lists=30, n_probes=1).fit(X), []
    for n_probes in (1, 2, 3, 1000):
        result = index.set_params(n_probes=n_probes).kneighbors(Q)
        found.append(check_answer(result, Q, X, 10, min_recall=0.3))
    assert (np.diff(found) > 0).all() and found[-1] >= 0.995
    fresh = make(name, n_lists=30, n_probes=3).fit(X)
    assert_same_bits(index.set_params(n_probes=3).kneighbors(Q), fresh.kneighbors(Q))


@every_index
def test_auto_comes_back_after_an_explicit_setting(rng, name):
    X, Q = dataset(rng, 1500, 8, 300)
    index = make(name).fit(X)
    expected = index.kneighbors(Q)
    minimum, auto = effort(name, 1, 1), effort(name, "auto", "auto")
    index.set_params(**minimum).kneighbors(Q)
    assert_same_bits(index.set_params(**auto).kneighbors(Q), expected)

    uncalibrated = make(name, **minimum).fit(X).set_params(**auto)
    check_answer(uncalibrated.kneighbors(Q), Q, X, 10, min_recall=0.93)


def test_refine_ratio_changes_without_a_refit(rng):
    X, Q = dataset(rng, 1500, 12)
    index = make("IVFPQIndex", n_lists=10, n_probes=10, pq_dim=3, pq_bits=4).fit(X)
    found = [
        check_answer(index.set_params(refine_ratio=ratio).kneighbors(Q), Q, X, 10, min_recall=0.3)
        for ratio in (1, 1.5, 4, 1e6)
    ]
    assert (np.diff(found) > 0).all() and found[-1] == 1
    assert recall(index.set_params(refine_ratio=None).kneighbors(Q)[1], Q, X) == found[0]


@pytest.mark.parametrize("metric, n_lists", [("euclidean", 30), ("inner_product", 300)])
def test_flat_lists_on_the_cpu_calibrate_as_searches_would(rng, metric, n_lists):
    X = dataset(rng, 600, 12)[0].repeat(rng.integers(1, 3, 600), axis=0)
    index = make("IVFFlatIndex", metric=metric, n_lists=n_lists, device="cpu").fit(X)
    exam, places = index._exam(X, index._held_out, {10: 100}), np.arange(300)
    for margin in (20, 150, 600):
        setting = {"margin": margin}
        searched = exam.recalls(index._trial, 10, setting, places)
        reached = index._measure(exam)(10, setting, places)
        # A search that lacks rows doubles its probes, and so may pass the lists that it needs.
        assert (reached <= searched).all()
        assert_allclose(reached.mean(), searched.mean(), atol=0 if n_lists == 30 else 0.03)
        assert_array_equal(
            index._efforts(exam, 10, setting), exam.efforts(index._trial, 10, setting)
        )
