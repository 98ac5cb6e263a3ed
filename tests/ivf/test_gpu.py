"""Choices that the GPU backend makes in a search of lists, and that must change no answer."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn import planning
from gpuknn._engines.filters import make_subset
from gpuknn._engines.graph import Footprint
from gpuknn._engines.index import Margin
from gpuknn._engines.ivf.gpu import lists
from tests.helpers.approximate import check_answer, dataset, degrees, make


@pytest.fixture
def fitted(gpu_device, rng):
    X, Q = dataset(rng, 1400, 16, 24)
    return make("IVFPQIndex", n_lists=2, n_probes=2, pq_bits=4, refine_ratio=6).fit(X), X, Q


def assert_same(ours, theirs):
    assert_array_equal(ours[0], theirs[0])
    assert_array_equal(ours[1], theirs[1])


@pytest.mark.small
def test_the_sample_changes_no_answer(fitted):
    index, X, Q = fitted
    answers = []
    for kept in (False, True):
        with planning.override(lists="tiles", keeps_sample=kept):
            answers.append(index.kneighbors(Q))
    assert_same(*answers)
    check_answer(answers[0], Q, X, 10)


@pytest.mark.small
@pytest.mark.parametrize("route", ["tables", "tiles"])
def test_a_query_whose_list_overflows_is_searched_again(fitted, route):
    index, _, Q = fitted
    plan_lists, again = lists.plan_lists, []

    def cramped(scan, *others):
        plan = plan_lists(scan, *others)
        if not scan.room:
            return plan._replace(capacity=scan.n_candidates + 1)
        again.append(scan.n_queries)
        return plan

    with planning.override(lists=route):
        expected = index.kneighbors(Q)
        uncached = lists._sized_plan.__wrapped__
        with mock.patch.multiple(lists, plan_lists=cramped, _sized_plan=uncached):
            assert_same(index.kneighbors(Q), expected)
    assert len(again) == 1 and again[0] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ["nn_descent", "ivf_pq"])
def test_a_graph_is_built_in_large_batches(rng, monkeypatch, algo):
    X, _ = dataset(rng, 30_000, 16)
    sized_plan = lists._sized_plan

    def build():
        """The edges, and the most queries and bytes of any batch."""
        seen = []

        def watched(*arguments):
            plan, size = result = sized_plan(*arguments)
            seen.append((plan.batch, size))
            return result

        index = make("CAGRAIndex", **degrees(32), build_algo=algo, itopk_size=32, device="cuda")
        with mock.patch.object(lists, "_sized_plan", watched), planning.override(lists="tiles"):
            return index.fit(X).graph_, *np.max(seen, axis=0)

    monkeypatch.setattr(lists, "_MAX_WORKSPACE", 2 << 20)
    edges, batch, size = build()
    monkeypatch.setattr(Footprint, "spare", lambda *_: 0)
    cramped_edges, cramped_batch, _ = build()
    assert_array_equal(edges, cramped_edges)
    assert batch > 2 * cramped_batch
    assert size <= len(X) * 12 * 32  # the edges and their reverse


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["tables", "tiles"])
@pytest.mark.parametrize(
    "name, width",
    [
        ("IVFFlatIndex", 100),
        ("IVFPQIndex", 100),
        ("IVFPQIndex", 900),
        ("IVFRaBitQIndex", 100),
        ("IVFRaBitQIndex", 900),
    ],
)
def test_an_answer_does_not_depend_on_its_batch(rng, name, width, route):
    cupy = pytest.importorskip("cupy")
    X, Q = dataset(rng, 40_000, width, 6000, rank=12)
    index = make(name, n_lists=30, n_probes=7, device="cuda").fit(X)

    def search(queries):
        return [part.get() for part in index.kneighbors(cupy.asarray(queries))]

    with planning.override(lists=route):
        whole = search(Q)
        with gpuknn.config_context(memory_limit=8 << 20):
            assert_same(search(Q), whole)
        for rows in (np.s_[:1], np.s_[77:300], np.s_[::-3]):
            assert_same(search(Q[rows]), [part[rows] for part in whole])
    check_answer([part[:100] for part in whole], Q[:100], X, 10, min_recall=0.8)


@pytest.mark.small
@pytest.mark.parametrize("route", ["tables", "tiles"])
def test_queries_that_want_more_lists_than_were_reserved_get_them(gpu_device, rng, route):
    X, Q = dataset(rng, 900, 16, 6)
    index = make("IVFRaBitQIndex", n_lists=30, n_probes=2, bits=5, store_vectors=None).fit(X)
    backend, structure = index._fitted.placed(None)

    def attempt():
        with backend.scope(None), planning.override(lists=route):
            queries, margin = backend.asarray(Q, Q.dtype), Margin(3.0, 30, 1, True)
            *found, verdicts, efforts = structure.attempt(queries, 5, 1, None, margin)
            assert not verdicts.any() and efforts.max() > 8
            return [backend.to_numpy(each) for each in found]

    expected, structure._reserved_probes = attempt(), 2
    assert_same(attempt(), expected)


@pytest.mark.small
@pytest.mark.parametrize("keeps_sample", [False, True])
@pytest.mark.parametrize(
    "name, dtype, params",
    [
        ("IVFFlatIndex", "f4", {}),
        ("IVFFlatIndex", "f2", {}),
        ("IVFFlatIndex", "u1", {}),
        ("IVFRaBitQIndex", "f4", {"bits": 6, "refine_ratio": 4}),
    ],
)
def test_every_decoder_of_tiles_applies_a_filter(
    gpu_device, rng, name, dtype, params, keeps_sample
):
    X, Q = np.split((100 * rng.random((604, 32))).astype(dtype), [600])
    allowed = rng.random(len(X)) < 0.7
    index = make(name, 3, n_lists=2, n_probes=2, **params).fit(X)
    backend, lists = index._fitted.placed(None)
    expected = gpuknn.NearestNeighbors(3, device="cpu").fit(X).kneighbors(Q, filter=allowed)[1]
    with backend.scope(None), planning.override(lists="tiles", keeps_sample=keeps_sample):
        queries = backend.asarray(Q, index._fitted.dtype)
        found = lists.search(queries, 3, 2, 12, make_subset(backend, allowed))[1]
        assert_array_equal(backend.to_numpy(found), expected)
