"""A query that a first attempt leaves in doubt is taken further, and no other is touched."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.index import escalation
from gpuknn._engines.index.margins import DECLINED, DOUBTFUL, SURE, Attempt
from gpuknn._engines.ivf import tiers
from gpuknn.neighbors import _cagra
from tests.helpers.approximate import dataset, degrees, effort, make
from tests.helpers.oracle import assert_same_bits

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.small]


def with_margin(name, X, margin, **params):
    """An index that has been given its setting, since calibration is slow on the emulator."""
    index = make(name, 3, **effort(name, 1, 3), **params).fit(X)
    index.set_params(**effort(name, "auto", "auto"))
    setting = {"margin": margin, "usual": 3, "n_candidates": 6} | effort(name, 1, 3)
    index._adopt({1: setting, 3: setting}, None, index._fitted.history)
    return index


def exact(X, Q, mask=None):
    return gpuknn.NearestNeighbors(3).fit(X).kneighbors(Q, filter=mask)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_declined_queries_are_searched_exactly(rng, monkeypatch, dtype):
    monkeypatch.setattr(tiers, "_MIN_DECLINED_LISTS", 1)
    X, Q = dataset(rng, 300, 8, 10, rank=3, dtype=dtype)
    Q[::2] += 50 * np.linalg.svd(X - X.mean(axis=0))[2][3:]
    index = with_margin("IVFFlatIndex", X, 10, n_lists=9)
    found = index.kneighbors(Q)
    assert_same_bits([array[::2] for array in found], exact(X, Q[::2]))
    assert_same_bits([array[1::2] for array in found], index.kneighbors(Q[1::2]))


@pytest.mark.parametrize("store", ["device", "host"])
@pytest.mark.parametrize("size", [20, 200], ids=["more candidates", "exact search"])
def test_rows_with_the_same_codes_are_told_apart(rng, store, size):
    X, _ = dataset(rng, 300, 8)
    tight = X[-1] + 1e-4 * rng.normal(size=(size + 4, 8)).astype(np.float32)
    X[:size], Q = np.split(tight, [size])
    index = with_margin("IVFPQIndex", X, 500, n_lists=2, pq_bits=4, store_vectors=store)
    assert_same_bits(index.kneighbors(Q), exact(X, Q))


@pytest.mark.parametrize("is_cheaper", [False, True], ids=["longer traversals", "exact search"])
def test_a_traversal_that_outgrows_its_room_goes_on(rng, monkeypatch, is_cheaper):
    monkeypatch.setattr(_cagra, "exact_is_cheaper", lambda *_, **__: is_cheaper)
    X, Q = dataset(rng, 300, 8, 3, rank=3)
    Q += 50 * np.linalg.svd(X - X.mean(axis=0))[2][-3:]
    index = with_margin("CAGRAIndex", X, 300, compression=None, **degrees(6))
    assert_same_bits(index.kneighbors(Q), exact(X, Q))


@pytest.mark.parametrize("n_doubtful, n_declined", [(2, 0), (3, 0), (1, 1)])
def test_a_gpu_spares_a_batch_its_few_doubts(device, rng, n_doubtful, n_declined):
    backend, (X, Q) = select_backend(device), dataset(rng, 20, 4, 32)
    verdicts = np.repeat([DOUBTFUL, DECLINED, SURE], [n_doubtful, n_declined, len(Q)])[: len(Q)]

    def attempt(queries):
        found = (backend.asarray(np.full((32, 3), -1), dtype) for dtype in (Q.dtype, np.int64))
        return Attempt(*found, verdicts, None)

    with backend.scope(None):
        last = escalation.Exact(backend, backend.asarray(X, X.dtype), Metric("euclidean"), 3, None)
        search = escalation.escalating(escalation.Tier(attempt, lambda _: None), last, 0.5)
        found = backend.to_numpy(search(backend.asarray(Q, Q.dtype))[1])
    is_spared = device != "cpu" and (n_doubtful, n_declined) == (2, 0)
    is_redone = (verdicts != SURE) & (not is_spared)
    assert_array_equal(found, np.where(is_redone[:, None], exact(X, Q)[1], -1))


@pytest.mark.parametrize("n_far", [2, 3])
def test_a_gpu_scans_the_lists_for_a_few_declined_queries(device, rng, monkeypatch, n_far):
    monkeypatch.setattr(tiers, "_MIN_DECLINED_LISTS", 1)
    searched, search = [], escalation.Exact.search
    monkeypatch.setattr(
        escalation.Exact, "search", lambda self, Q: searched.append(len(Q)) or search(self, Q)
    )
    monkeypatch.setattr(escalation, "_SPARED_SHARE", 2.5 / 10 / 0.05)  # two of these queries
    X, Q = dataset(rng, 300, 8, 10, rank=3)
    index = with_margin("IVFFlatIndex", X, 10, n_lists=9)
    Q[:n_far] += 50 * np.linalg.svd(X - X.mean(axis=0))[2][3 : 3 + n_far]
    found = index.kneighbors(Q)
    assert searched == ([] if device != "cpu" and n_far == 2 else [n_far])
    assert (found[1][:n_far] == exact(X, Q[:n_far])[1]).mean() > 0.8
