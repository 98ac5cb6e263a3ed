"""Searches among the rows that a mask allows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._engines.updates.search import Effort, exact_is_cheaper
from tests.helpers.approximate import dataset, degrees
from tests.helpers.changing import Model, all_four, codes_only, every_kind, force_route, index_of
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("device", "calibrates_small_k")
both_routes = pytest.mark.parametrize("exact", [False, True], ids=["structure", "exact"])


def masks(rng, X, shares):
    """Each share of the rows: at random, on one side of a plane, and outside and inside a ball."""
    gaps = np.linalg.norm(X - X[0], axis=1)
    for order in (rng.random(len(X)), X @ rng.normal(size=X.shape[1]), -gaps, gaps):
        ranks = order.argsort().argsort()
        yield from (ranks < share * len(X) for share in shares)


@pytest.mark.parametrize("kind, rank", [("flat", 3), ("flat", 10), ("pq", 10), ("graph", 10)])
def test_recall_holds_at_every_selectivity(rng, kind, rank, monkeypatch):
    force_route(monkeypatch, exact=False)
    X, Q = dataset(rng, 5000, 12, 150, rank)
    model = Model(index_of(kind), X)
    unfiltered = model.recall(Q)
    assert 0.93 <= unfiltered < 1
    for mask in masks(rng, X, [0.9, 0.5, 0.1, 0.01, 0.0001]):
        assert model.recall(Q, mask=mask) >= unfiltered - 0.02


@pytest.mark.parametrize("kind", ["flat", "pq", "graph"])
def test_recall_holds_for_queries_in_the_middle_of_the_excluded_rows(rng, kind, monkeypatch):
    force_route(monkeypatch, exact=False)
    X, Q = dataset(rng, 4000, 12, 2000)
    model, around = Model(index_of(kind), X), Q[np.linalg.norm(Q - Q[0], axis=1).argsort()[:100]]
    ranks = np.linalg.norm(X - Q[0], axis=1).argsort().argsort()
    unfiltered = model.recall(Q[:500])
    for count in (200, 900, 2000, 3600):
        assert model.recall(around, mask=ranks >= count) >= unfiltered - 0.02


def test_codes_alone_widen_up_to_all_their_lists(rng):
    X, Q = dataset(rng, 3000, 8, 100)
    model = Model(codes_only(), X)
    unfiltered = model.recall(Q, estimates=True)
    for mask in masks(rng, X, [0.5, 0.05, 0.001]):
        assert model.recall(Q, mask=mask, estimates=True) >= unfiltered - 0.1


@every_kind
@both_routes
def test_too_few_allowed_rows_are_padded(rng, kind, exact, monkeypatch):
    force_route(monkeypatch, exact=exact)
    X, Q = dataset(rng, 320, 6, 20)
    model = Model(index_of(kind), X[:300])
    for is_changed in (False, True):
        if is_changed:
            model.remove(np.arange(1, 200, 2)).add(X[300:]).remove([250, 310])
        count = len(model.rows)
        for rows in ([], [1], [-1], [0, 1, 2, 250, -10, -1], range(0, count, 7)):
            mask = np.zeros(count, bool)
            mask[list(rows)] = True
            model.check(Q, 5, mask)
            model.check(None, 5, mask)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        model.index.kneighbors(Q * np.nan, filter=np.zeros(count, bool))


@pytest.mark.small
@both_routes
@pytest.mark.parametrize("kind", ["exact", "flat", "graph"])
def test_a_small_filter(rng, kind, exact, monkeypatch):
    force_route(monkeypatch, exact=exact)
    X, Q = dataset(rng, 150, 4, 4, rank=3)
    params = {"flat": {"n_probes": 6}, "graph": {"itopk_size": 16} | degrees(6)}.get(kind, {})
    model = Model(index_of(kind, **params), X)
    for step in (2, 70):
        model.check(Q, 4, np.arange(150) % step == 1)


@all_four
def test_a_mask_that_allows_everything_changes_nothing(rng, kind):
    X, Q = dataset(rng, 500, 8, 30)
    index = index_of(kind).fit(X)
    assert_same_bits(index.kneighbors(Q, filter=np.ones(500, bool)), index.kneighbors(Q))


@both_routes
def test_ties_go_to_the_lowest_allowed_rows(exact, monkeypatch):
    force_route(monkeypatch, exact=exact)
    X = np.ones((12, 3), np.float32)
    index, mask = index_of("exact", 2).fit(X[:8]).add(X[8:]), np.arange(12) % 3 == 0
    assert_array_equal(index.kneighbors(X[:1], 4, filter=mask)[1], [[0, 3, 6, 9]])
    assert_array_equal(
        index.kneighbors(filter=mask)[1][:5], [[3, 6], [0, 3], [0, 3], [0, 6], [0, 3]]
    )


def test_the_graph_has_no_padding(rng):
    X, Q = dataset(rng, 40, 4, 6)
    index, mask = index_of("exact", 3).fit(X), np.isin(np.arange(40), [4, 9])
    graph = index.kneighbors_graph(Q, mode="distance", filter=mask)
    assert_array_equal(graph.data.reshape(6, 2), index.kneighbors(Q, 2, filter=mask)[0])
    assert_array_equal(graph.toarray() > 0, np.tile(mask, (6, 1)))
    expected = np.tile(mask, (40, 1)) & ~np.eye(40, dtype=bool)
    assert_array_equal(index.kneighbors_graph(filter=mask).toarray(), expected)
    assert index.kneighbors_graph(Q, filter=mask & False).nnz == 0


def test_lists_views_series_and_tensors(rng):
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    X, Q = dataset(rng, 200, 4, 10)
    index, mask = index_of("exact").fit(X), rng.random(200) < 0.3
    expected = index.kneighbors(Q, filter=mask)
    for form in (mask.tolist(), mask.repeat(2)[::2], pandas.Series(mask), torch.from_numpy(mask)):
        assert_same_bits(index.kneighbors(Q, filter=form), expected)
    for rows in (0, np.int8(1), [2], range(3, 5), pandas.Series([5]), torch.tensor([[6], [7]])):
        index.remove(rows)
    assert index.n_samples_live_ == 192


@all_four
def test_a_mask_of_the_wrong_length_or_type_is_refused(rng, kind):
    X, Q = dataset(rng, 60, 4, 3)
    index = index_of(kind).fit(X[:50]).add(X[50:]).remove([0])
    for mask in (np.ones(50, bool), np.ones(59, bool), np.ones((1, 60), bool), True):
        with pytest.raises(ValueError, match=r"filter must have shape \(60,\)"):
            index.kneighbors(Q, filter=mask)
    for mask in (np.ones(60, np.uint8), np.arange(60), [1.0] * 60, "all", len):
        with pytest.raises(ValueError, match="filter must be a boolean mask"):
            index.kneighbors_graph(Q, filter=mask)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("n_queries", [1, 10_000])
def test_exact_search_is_chosen_for_strict_filters_only(on_gpu, n_queries):
    shape, where = (10**6, 128), {"on_gpu": on_gpu, "from_host": False}
    for usual, strict in [
        (Effort("rows", 10**6), Effort("rows", 10**6)),
        (Effort("lists", 20_000), Effort("lists", 10**6)),
        (Effort("graph", 32 * 64, 32), Effort("graph", 32_000 * 64, 32_000)),
    ]:
        assert not exact_is_cheaper(usual, shape, 999_999, n_queries, **where)
        assert exact_is_cheaper(strict, shape, 1000, n_queries, **where)
