"""An inverted file with no vectors sizes its codes for the target, and keeps it as rows come."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from tests.helpers.approximate import dataset, make
from tests.helpers.changing import Model, codes_only
from tests.helpers.oracle import assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("device", "calibrates_small_k"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


@pytest.fixture
def data(rng):
    return dataset(rng, 2000, 16, 400, rank=8)


def default(**params):
    return make("IVFPQIndex", store_vectors=None, **params)


def recall(model, Q):
    return model.recall(Q, estimates=True)


def tail_of(index):
    return index._fitted.all_changes().recent.count


@pytest.mark.parametrize("target, pq_dim", [(0.7, 8), (0.95, 16)])
def test_the_codes_are_as_large_as_the_target_needs(data, target, pq_dim):
    X, Q = data
    model = Model(default(target_recall=target), X)
    assert model.index.pq_dim_ == pq_dim
    assert recall(model, Q) >= target - 0.01
    assert recall(model, (Q + Q[::-1]) / 2) >= target - 0.02
    assert default(target_recall=target, n_probes=3).fit(X).pq_dim_ == pq_dim


def test_a_size_that_is_given_stays(data):
    with pytest.warns(UserWarning, match="cannot reach target_recall=0.95"):
        assert default(pq_dim=4).fit(data[0]).pq_dim_ == 4


def test_a_new_target_needs_no_vectors(data):
    X, Q = data
    model = Model(default(pq_dim=16, target_recall=0.6), X)
    assert recall(model, Q) < 0.9
    assert model.index.set_params(target_recall=0.95).recall_ is None
    assert (found := recall(model, Q)) >= 0.94
    assert model.index.recall_ == pytest.approx(found, abs=0.03)
    with pytest.warns(UserWarning, match="its codes allow"):
        model.index.set_params(target_recall=1)
        assert recall(model, Q) > found


def test_rows_like_the_others_are_encoded(data):
    X, Q = data
    model = Model(default(), X[:1200])
    for part in np.split(X[1200:], 4):
        assert tail_of(model.add(part).index) == 0
    assert recall(model, Q) >= 0.93


@pytest.mark.parametrize("scale, offset", [(5, 8), (1, 1e3), (0.01, 0.5), (2, 0)])
def test_drifted_rows_keep_their_recall(rng, data, scale, offset):
    X, Q = data
    new, near = (scale * part + np.float32(offset) for part in dataset(rng, 1200, 16, 200, rank=8))
    model = Model(default(), X)
    for count, part in enumerate(np.split(new, 12), 1):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*uncompressed")
            model.add(part)
        assert count % 4 or recall(model, near) >= 0.93
    assert recall(model, Q) >= 0.93


def test_a_slow_drift_keeps_the_recall_and_the_small_size(rng):
    X, Q = dataset(rng, 5000, 16, 300, rank=8)
    X[1500:] += np.linspace(0, 12, 3500, dtype=np.float32)[:, None]
    model = Model(default(), X[:1500])
    for part in np.split(X[1500:], 35):
        model.add(part)
    assert min(recall(model, Q + offset) for offset in (0, 6, 11)) >= 0.93
    assert tail_of(model.index) < 1500


def test_rows_that_no_codes_suit_stay_whole(rng, data, tmp_path):
    X, Q = data
    new, near = (1e-3 * part + np.float32(0.5) for part in dataset(rng, 600, 16, 100))
    model = Model(default(), X).add(new[:200])
    with pytest.warns(UserWarning, match="keeps 600 added rows uncompressed"):
        model.add(new[200:])
    with pytest.warns(UserWarning, match="uncompressed"):
        model.remove(np.arange(0, 2000, 2))
    assert (model.index._fitted.n_slots, tail_of(model.index)) == (1000, 600)
    assert recall(model, near) >= 0.99 and recall(model, Q) >= 0.93
    model.index.save(tmp_path / "index")
    assert_same_bits(gpuknn.load(tmp_path / "index").kneighbors(near), model.index.kneighbors(near))


def test_a_bad_row_among_drifted_ones_changes_nothing(data):
    X, Q = data
    index, new = default().fit(X), 5 * X[:300] + 8
    expected, new[-1, 0] = index.kneighbors(Q), np.nan
    with pytest.raises(ValueError, match="NaN"):
        index.add(new)
    assert_array_equal(index.kneighbors(Q), expected)


def test_a_tiny_index_is_trained_again(data):
    X, Q = data
    model = Model(default(), X[:20]).add(X[20:])
    assert tail_of(model.index) == 0 and model.index.n_lists_ == 45
    assert recall(model, Q) >= 0.93


def test_outgrown_lists_warn_once(rng):
    X = dataset(rng, 5000, 16, rank=16)[0]
    index = codes_only(pq_bits=4, target_recall=0.4).fit(X[:1100])
    with pytest.warns(UserWarning, match="grown to 4600 rows from the 1100"):
        index.add(X[1100:4600])
    index.add(X[4600:])
