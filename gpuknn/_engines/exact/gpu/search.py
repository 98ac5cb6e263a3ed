"""Exact search on the GPU: carries out plans until every query is answered.

Nearly all queries are settled by the first. The rest are tried again within their own region of the
data, then with longer lists, and last against every row directly. See doc/exactness.md.
"""

from __future__ import annotations

import functools

from ...._core.base.types import Metric, Precision
from ...._core.device.card import Overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import METRIC_CODES, Answers, Matrix
from ..plan.search import DirectPlan, ScreenPlan, Search, SearchPlan, plan_search
from .index import GpuIndex, build, build_screen, scattered
from .regions import Leftovers

_REGION = 1 / 5
"""A region's radius, as a share of its distance from the centre. Wider clusters screen well."""
_MIN_IN_REGION = 32
"""Queries that repay the two passes over the rows that a region costs."""

_MAX_NESTING = 3


def find_neighbors(
    call: Call, index: GpuIndex, queries: Matrix, answers: Answers, precision: Precision
) -> None:
    """Fill in ``answers``, and wait for them."""
    trusting = precision == "tf32" and not queries.is_double
    if not isinstance(_run_plan(call, index, queries, answers, 0, trusting), ScreenPlan):
        call.check_finite(queries)
    if call.finish():
        # A screen leaves such queries unanswered, so it checks no sooner.
        call.check_finite(queries)
        call.finish()
        _settle(call, index, queries, answers, _MAX_NESTING)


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
    n_rows = rows.size if index.screen is None else index.screen.rows.size
    shape = Search(
        total, n_rows, rows.width, answers.k, itemsize, index.structure, attempt, trusting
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
            assert index.tree is not None
            native.tree_search(*index.tree, metric, batch, answers, plan, call.stream)
    return plan


def search_directly(
    call: Call, queries: Matrix, rows: Matrix, metric: Metric, answers: Answers
) -> None:
    """Queue a search of every row, which answers every query."""
    _run_plan(call, build(call, rows, metric, None), queries, answers, 0)


def _settle(call: Call, index: GpuIndex, queries: Matrix, answers: Answers, nesting: int) -> None:
    """Answer those of the queries that a first plan has left unanswered."""

    def search_region(near: Matrix, rows: Matrix) -> None:
        size = call.native.packed_rows_bytes(rows.size, rows.width)
        if 4 * size > 3 * call.budget:
            return
        call.budget -= size
        region = index._replace(matrix=rows, screen=build_screen(call, rows, index.metric))
        _run_plan(call, region, near, answers, 0)
        if call.finish():
            _settle(call, region, near, answers, nesting - 1)

    left = Leftovers(call, queries, answers)
    if nesting > 0 and index.screen is not None:
        rows, _, frame, _, mask = index.screen
        rows = scattered(call, index.matrix) if mask else rows
        left.try_regions(rows, frame, index.metric, _REGION, _MIN_IN_REGION, search_region)
    attempt = 1
    while left.queries.size:
        _run_plan(call, index, left.queries, answers, attempt)
        if not call.finish():
            return
        left.update()
        attempt += 1
