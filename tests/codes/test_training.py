"""The host's share of building an index: samples, coordinates, seeds and calibration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuknn import IVFPQIndex, NearestNeighbors, config_context
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._core.rows.sampling import RowSampler
from gpuknn._engines.codes import training as quantiser
from gpuknn._engines.codes.product import seed_codewords
from gpuknn._engines.codes.space import choose_space, is_worth_rotating
from gpuknn._engines.index.calibration import Tunable, calibrate, setting_at
from gpuknn._engines.index.recall import Truth, find_truths

EUCLIDEAN = Metric("euclidean")


@pytest.mark.parametrize("n_rows", [1, 2, 6, 1023, 1024, 30_030])
def test_split_takes_each_row_once(n_rows):
    sampler = RowSampler(n_rows, np.random.RandomState(0))
    training, held_out = sampler.training(n_rows), sampler.held_out()
    if n_rows < 1024:
        assert_array_equal(np.sort(training), np.sort(held_out))
        held_out = held_out[:0]
    assert_array_equal(np.sort(np.concatenate([training, held_out])), np.arange(n_rows))
    assert len(sampler.training(1, minimum=n_rows)) == n_rows


@pytest.mark.parametrize("n_rows", [10**5, 2**31])
def test_a_short_sample_covers_sorted_rows_evenly(n_rows):
    numbers = RowSampler(n_rows, np.random.RandomState(0)).training(1000)
    assert_allclose(np.bincount(numbers * 10 // n_rows), 100, atol=5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size, offset", [(1e-250, 0), (1e250, 0), (1, 4e8)])
def test_space_brings_the_usual_row_near_length_one(rng, size, offset):
    usual = size * rng.normal(size=(500, 12)) + offset
    space, _ = choose_space(np.vstack([1e30 * usual[:3], usual]), EUCLIDEAN, 4)
    lengths = np.linalg.norm((usual - space.mean) * space.scale, axis=1)
    assert 0.6 < np.median(lengths) < 1.5
    assert np.frexp(space.scale)[0] == 0.5


def test_even_features_are_not_rotated(rng):
    rows = rng.normal(size=(512, 64)) * rng.uniform(0.5, 2, 64)
    assert not is_worth_rotating(*choose_space(rows, EUCLIDEAN, 16), 8)


def test_rotation_raises_the_recall_of_decaying_features(device, rng, monkeypatch):
    rows = (rng.normal(size=(3200, 32)) * 0.8 ** np.arange(32)).astype(np.float32)
    X, Q = rows[:3000], rows[3000:]
    truth = NearestNeighbors(10).fit(X).kneighbors(Q)[1]
    index = IVFPQIndex(
        10, n_lists=8, n_probes=8, pq_dim=8, pq_bits=6, refine_ratio=None, random_state=0
    )

    def recall():
        return (index.fit(X).kneighbors(Q)[1][:, :, None] == truth[:, None]).any(axis=2).mean()

    rotated = recall()
    rotation = index._fitted.quantiser.space.rotation
    assert_allclose(rotation @ rotation.T, np.eye(32), atol=1e-5)
    monkeypatch.setattr(quantiser, "is_worth_rotating", lambda *_: False)
    assert rotated > recall() + 0.2


@pytest.mark.parametrize("count", [65, 256])
def test_codeword_seeds_are_distinct_and_beat_random_ones(rng, count):
    rows = rng.laplace(size=(3, 4000, 2)).astype(np.float32)
    seeds = seed_codewords(rows[:, :count], 64).reshape(3, 64, 2)

    def error(codewords):
        return np.square(rows[:, :, None] - codewords[:, None]).sum(axis=3).min(axis=2).mean()

    assert all(len(np.unique(part, axis=0)) == 64 for part in seeds)
    assert error(seeds) < (0.7 if count == 256 else 1) * error(rows[:, :64])


def test_truth_is_merged_over_batches_and_leaves_out_the_query(rng):
    X, own = rng.normal(size=(9000, 16)), np.arange(0, 9000, 90)
    with config_context(memory_limit=1 << 20):
        truths = find_truths(CpuBackend(), X, X.dtype, EUCLIDEAN, X[own], own, {3: 100, 40: 10})
    expected = NearestNeighbors(device="cpu").fit(X).kneighbors(X[own], 41)[1][:, 1:]
    assert_array_equal(truths[3].indices[:, :3], expected[:, :3])
    assert_array_equal(truths[40].indices[:, :40], expected[:10])


def test_ties_count_as_found_by_distance_and_by_number():
    truth = Truth(2, np.array([[1.0, 2, 2, 3]] * 3), np.array([[7, 4, 5, 6]] * 3))
    distances, indices = np.array([[1.0, 2], [2, 3], [3, 9]]), np.array([[7, 5], [4, 6], [6, 0]])
    assert_array_equal(truth.recalls(distances, indices), [1, 0.5, 0])
    assert_array_equal(truth.recalls(None, indices), [1, 0.5, 0])


def calibrated(recall_of, target, levels=(10,), n_kinds=1, **tunables):
    """``recall_of`` gives one recall, or one for each kind of query."""
    kinds = np.arange(100) % n_kinds

    def measure(k, setting, places):
        return np.resize(recall_of(k, **setting), n_kinds)[kinds[places]]

    found = calibrate(dict.fromkeys(levels, kinds), lambda k: tunables, measure, target)
    return found.schedule, found.recalls[0]


def test_calibration_finds_the_lowest_value_for_each_k():
    def recall_of(k, probes):
        return 0.96 if probes**2 >= 9 * k else 0.5

    schedule, recall = calibrated(recall_of, 0.95, (4, 1, 36), probes=Tunable(1, 500, 1))
    assert schedule == {1: {"probes": 6}, 4: {"probes": 6}, 36: {"probes": 18}}
    assert recall == pytest.approx(0.96)
    for k in range(1, 200):
        assert recall_of(k, **setting_at(schedule, k)) == 0.96


def test_calibration_spends_on_the_cheaper_parameter():
    def recall_of(k, a, b):
        return 1 - 1 / (2 * a) - 1 / (2 * b)

    schedule, recall = calibrated(recall_of, 0.95, a=Tunable(1, 9999, 1), b=Tunable(1, 9999, 100))
    assert recall >= 0.95
    assert schedule[10]["a"] + 100 * schedule[10]["b"] < 1.2 * (110 + 100 * 11)  # the optimum


def test_calibration_stops_at_a_ceiling_below_the_target():
    schedule, recall = calibrated(lambda k, a: min(a, 12) / 15, 0.95, a=Tunable(1, 1000, 1))
    assert schedule == {10: {"a": 12}}
    assert recall == pytest.approx(0.8)


def test_calibration_brings_every_kind_of_query_near_the_target():
    def recall_of(k, a):
        return min(0.9 + a / 100, 1), min(0.5 + a / 40, 1), 1

    assert calibrated(recall_of, 0.95, n_kinds=3, a=Tunable(1, 99, 1))[0] == {10: {"a": 18}}


def test_calibration_keeps_a_parameter_for_its_own_kind_of_query():
    def recall_of(k, a, b):
        return 1 - 1 / (a + 3 * b), 1 - 1 / (4 * b)

    tunables = {"a": Tunable(1, 99, 1), "b": Tunable(1, 99, 1, for_kinds=(1,))}
    assert calibrated(recall_of, 0.949, n_kinds=2, **tunables)[0] == {10: {"a": 17, "b": 4}}
