"""Screening each pair of rows once gives the bits of screening it both ways."""

import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Overrides, override
from gpuknn._engines.exact.gpu import Leftovers, self_join
from gpuknn._engines.exact.plan import self_join as plans
from gpuknn._engines.exact.plan.search import Screening, Search
from tests.density.shapes import SHAPES, blobs
from tests.helpers.cards import H100
from tests.helpers.routes import EMULATED

N = 900 if EMULATED else 20_000


@pytest.fixture(params=[None] if EMULATED else [None, "mma"])
def left(request, gpu_device, monkeypatch):
    """For each join, how many rows it left unanswered."""
    counts, settle = [], self_join.settle

    def joining(*arguments, join=self_join._join):
        counts.append(0)
        return join(*arguments)

    def settling(call, index, queries, answers):
        counts[-1] = Leftovers(call, queries, answers).queries.count
        settle(call, index, queries, answers)

    monkeypatch.setattr(self_join, "_join", joining)
    monkeypatch.setattr(self_join, "settle", settling)
    self_join._sized_plan.cache_clear()
    with override(search="screen", operand="float16", tile_loop=request.param):
        yield counts
    self_join._sized_plan.cache_clear()


def check(X, k=7, metric="euclidean"):
    model = gpuknn.NearestNeighbors(k, metric=metric).fit(X)
    with override(symmetry=True):
        found = model.kneighbors()
    with override(symmetry=False):
        for ours, expected in zip(found, model.kneighbors(), strict=True):
            assert_array_equal(ours, expected, strict=True)


@pytest.mark.small
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "correlation"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_one_pass_settles_ordinary_rows(left, rng, metric, dtype):
    check((rng.normal(size=(N, 20)) * rng.lognormal(0, 0.3, (N, 1))).astype(dtype), 7, metric)
    assert len(left) == 1
    assert left[0] < N / 100


@pytest.mark.small
@pytest.mark.parametrize("shape", SHAPES)
def test_hard_rows(left, rng, shape):
    check(shape(rng, N, 6).astype("f4"))
    assert len(left) == 1


@pytest.mark.small
@pytest.mark.parametrize("what", ["lists", "inboxes"])
def test_overflows_lose_nothing(left, rng, monkeypatch, what):
    def cramped(*arguments):
        plan = plans.plan_join(*arguments)
        usual = round(plan.capacity / plans._INBOX_ROOM)
        if what == "inboxes":
            return plan._replace(capacity=usual // 2)
        return plan._replace(screen=plan.screen._replace(list_capacity=usual))

    monkeypatch.setattr(self_join, "plan_join", cramped)
    X = blobs(rng, N, 10).astype("f4")
    X[::50] = 0  # These have no direction, and cannot be screened.
    check(X, metric="cosine")
    assert N / 20 < left[0] < N * 0.9


def test_the_planner_takes_it_for_many_rows_in_fp16():
    search = Search(10**6, 10**6, 128, 16, 4, "screen")

    def takes(metric="euclidean", **changes):
        return plans.takes_half(search._replace(**changes), Metric(metric), Overrides())

    assert takes()
    assert not takes("inner_product")
    assert not takes(n_rows=10**5)
    assert not takes(screening=Screening("rounded"))
    plan = plans.plan_join(search, H100, Overrides(), 400 << 20)
    assert plan.screen.batch % 256 == 0
    assert 3e9 < plan.nbytes < 4e9


@pytest.mark.small
def test_graphs_with_the_rows_themselves_and_outliers(left, rng):
    def answers():
        yield gpuknn.KNeighborsTransformer().fit_transform(X).data
        yield gpuknn.kneighbors_graph(X, 4, include_self=True).indices
        yield gpuknn.LocalOutlierFactor(5).fit(X).negative_outlier_factor_

    X = rng.normal(size=(N, 20)).astype("float32")
    with override(symmetry=True):
        found = list(answers())
    assert len(left) == 3
    for ours, expected in zip(found, answers(), strict=True):
        assert_array_equal(ours, expected, strict=True)
