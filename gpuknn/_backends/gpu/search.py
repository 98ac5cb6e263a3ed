"""Exact search on the GPU: carries out plans until every query is answered.

Nearly all queries are settled by the first. The rest are tried again within their own region of the
data, then with longer lists, and last against every row directly. See doc/exactness.md.
"""

from __future__ import annotations

import functools
from contextlib import suppress

import numpy as np

from ..plan import DirectPlan, Overrides, ScreenPlan, Search, SearchPlan, plan_search
from ..protocol import Metric, Precision
from .call import Call
from .index import GpuIndex, build, build_screen
from .runtime import Runtime
from .views import METRIC_CODES, Answers, Matrix

_REGION = 1 / 5
"""A region's radius, as a share of its distance from the centre. Wider clusters screen well."""
_FEWEST_IN_REGION = 32
"""Queries that repay the two passes over the rows that a region costs."""
_MOST_MISSES = 3
_MOST_NESTING = 3


def find_neighbors(
    call: Call, index: GpuIndex, queries: Matrix, answers: Answers, precision: Precision
) -> None:
    """Fill in ``answers``, and wait for them."""
    trusting = precision == "tf32" and not queries.is_double
    if not isinstance(_run_plan(call, index, queries, answers, 0, trusting), ScreenPlan):
        call.check_finite(queries)
    if call.finish():
        call.check_finite(
            queries
        )  # a screen leaves such queries unanswered, so it checks no sooner
        call.finish()
        _settle(call, index, queries, answers, _MOST_NESTING)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[SearchPlan, int]:
    plan = plan_search(shape, runtime.card, overrides, budget)
    batch = Matrix(0, shape.width, shape.itemsize == 8, 0, plan.batch)
    if isinstance(plan, ScreenPlan):
        return plan, runtime.native.screened_search_bytes(batch, plan)
    if isinstance(plan, DirectPlan):
        return plan, runtime.native.direct_search_bytes(batch, plan)
    return plan, 0


def _run_plan(
    call: Call,
    index: GpuIndex,
    queries: Matrix,
    answers: Answers,
    attempt: int,
    trusting: bool = False,
) -> SearchPlan:
    native, rows, total = call.native, index.matrix, queries.size
    itemsize, metric = 8 if queries.is_double else 4, METRIC_CODES[index.metric.name]
    shape = Search(
        total, rows.size, rows.width, answers.k, itemsize, index.structure, attempt, trusting
    )
    plan, workspace = call.workspace(_sized_plan, shape)
    for first in range(0, total, plan.batch):
        batch = queries.part(first, plan.batch)
        if isinstance(plan, ScreenPlan):
            native.screened_search(
                index.screen, batch, answers, plan, workspace, call.status, call.stream
            )
        elif isinstance(plan, DirectPlan):
            native.direct_search(
                rows, metric, index.metric.p, batch, answers, plan, workspace, call.stream
            )
        else:
            native.tree_search(rows, index.tree, metric, batch, answers, plan, call.stream)
    return plan


def search_unanswered(
    call: Call, queries: Matrix, rows: Matrix, metric: Metric, answers: Answers
) -> None:
    """Answer by direct search the queries that another kernel has marked as unanswered."""
    with call.temporaries():
        ids = call.allocate(queries.size + 1, np.int32)
        if count := call.native.list_unanswered(queries, answers, ids, call.stream):
            _run_plan(call, build(call, rows, metric, None), queries.subset(ids, count), answers, 0)


def _settle(call: Call, index: GpuIndex, queries: Matrix, answers: Answers, nesting: int) -> None:
    """Answer those of the queries that a first plan has left unanswered."""
    ids = call.allocate(queries.size + 1, np.int32)

    def unanswered() -> Matrix:
        return queries.subset(ids, call.native.list_unanswered(queries, answers, ids, call.stream))

    pending, misses = unanswered(), 0
    has_regions = nesting > 0 and index.metric.name != "inner_product"
    while has_regions and pending.size >= _FEWEST_IN_REGION and misses < _MOST_MISSES:
        leader = pending.part(pending.size * misses // _MOST_MISSES, 1)
        with call.temporaries(), suppress(MemoryError):
            _search_region(call, index, leader, pending, answers, nesting - 1)
        before, pending = pending.size, unanswered()
        misses += pending.size == before

    attempt = 1
    while pending.size:
        _run_plan(call, index, pending, answers, attempt)
        if not call.finish():
            return
        pending, attempt = unanswered(), attempt + 1


def _search_region(
    call: Call, index: GpuIndex, leader: Matrix, pending: Matrix, answers: Answers, nesting: int
) -> None:
    """Answer the queries near ``leader`` from the rows near it, if there are enough of both.

    In a tight cluster far from the centre, fp16 cannot tell the rows apart. Rounded again about
    the cluster's own centre, it can. If the queries and k rows lie within r of the leader, then
    every neighbour lies within 3r.
    """
    assert index.screen is not None
    screen = index.screen
    centre = Matrix(screen.frame.centre, leader.width, screen.rows.is_double, 0, 1)
    power = 1 if index.metric.name == "euclidean" else 2

    def within(points: Matrix, radii: float) -> Matrix:
        ids = call.allocate(points.size + 1, np.int32)
        call.budget -= 4 * points.size
        ball = leader, centre, screen.metric, (radii * _REGION) ** power
        return points.subset(ids, call.native.list_within(points, *ball, ids, call.stream))

    call.drop_workspace()
    most = call.budget * 3 // 4
    queries = within(pending, 1)
    if queries.size < _FEWEST_IN_REGION or 8 * screen.rows.size > most:
        return
    rows = within(screen.rows, 3.03)  # the margin is for rounding
    size = call.native.packed_rows_bytes(rows.size, rows.width)
    if within(rows, 1).size < answers.k or size + 8 * screen.rows.size > most:
        return
    call.budget -= size
    region = index._replace(matrix=rows, screen=build_screen(call, rows, index.metric))
    _run_plan(call, region, queries, answers, 0)
    if call.finish():
        _settle(call, region, queries, answers, nesting)
