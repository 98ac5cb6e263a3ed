"""On the CPU, flat lists keep their recall although they calibrate on few queries."""

import numpy as np
import pytest

from gpuknn import IVFFlatIndex
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.index import Exam, Questions, calibration, tunable_margin
from gpuknn._engines.index.recall import SAMPLED_NEIGHBORS, find_truths, sample_truth
from tests.helpers.approximate import recall
from tests.index.test_recall_promise import frames, topics, unlike_queries

SEARCHED = np.dtype(np.float32), Metric("euclidean")


@pytest.mark.parametrize("rows", [lambda rng: topics(12_000, 1), frames], ids=["topics", "frames"])
def test_the_target_holds_for_any_query_and_any_k(monkeypatch, rng, rows):
    X = rows(rng).astype(np.float32)
    monkeypatch.setattr(calibration, "_QUICK_PAIRS", 1500 * len(X))
    index, Q = IVFFlatIndex(random_state=0, device="cpu").fit(X), topics(1000, 2)
    for kind, queries in unlike_queries(rng, X).items():
        assert recall(index.kneighbors(queries)[1], queries, X) >= 0.93, kind
    for k, count in ((1, 1000), (5, 1000), (50, 300), (500, 100)):
        assert recall(index.kneighbors(Q[:count], k)[1], Q[:count], X) >= 0.94, k

    monkeypatch.setattr(calibration, "_QUICK_PAIRS", 10**12)
    assert index.n_probes_ <= 1.5 * IVFFlatIndex(random_state=0, device="cpu").fit(X).n_probes_


def test_spare_queries_go_to_the_kind_that_decides(rng):
    X, sizes = topics(200, 1), (2000, 700, 700)
    questions = [Questions(topics(size, seed)) for seed, size in enumerate(sizes)]
    exam = Exam(CpuBackend(1), X, (X.dtype, X.dtype), SEARCHED[1], questions, {5: 2000}, 1000)
    before, needs = np.bincount(exam.kinds[5]), rng.uniform(0, 1000, 1000)

    def measure(k, setting, places):
        return 1.0 * ((exam.kinds[k][places] != 2) | (needs[places] <= setting["margin"]))

    found = exam.calibrate(lambda k: {"margin": tunable_margin(1)}, measure, 0.8)
    after = np.bincount(exam.kinds[5])
    assert after.sum() == 1000 and after[2] > 600 and (after[:2] == before[:2]).all()
    assert 780 <= found.schedule[5]["margin"] <= 870


def test_sampled_neighbours_spread_over_the_nearest_and_omit_the_own_row():
    X, own, k = topics(3000, 1), np.arange(200), 320
    arguments = CpuBackend(1), X, *SEARCHED, X[own], own
    sampled = sample_truth(*arguments, k).indices[:, :SAMPLED_NEIGHBORS]
    nearest = find_truths(*arguments, {2 * k: len(own)})[2 * k].indices
    is_same = sampled[:, :, None] == nearest[:, None]
    assert is_same.any(axis=2).all() and (sampled != own[:, None]).all()
    assert is_same.argmax(axis=2).mean() == pytest.approx(k / 2, rel=0.15)
