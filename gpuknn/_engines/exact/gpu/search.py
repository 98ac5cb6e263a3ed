"""Exact search on the GPU: carries out plans until every query is answered.

Nearly all queries are settled by the first. The rest are tried again within their own region of the
data, then with longer lists, and last against every row directly. See doc/exactness.md.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ...._core.base.elements import FLOAT32, REAL_OF_SIZE
from ...._core.base.types import Metric, Precision
from ...._core.device.card import Overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of, real_of
from ...distances.gpu import formula_of
from ..plan.search import DirectPlan, ScreenPlan, Search, TreePlan, plan_search
from .index import GpuIndex, build, build_screen, scattered
from .regions import Leftovers

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Answers, Matrix

_REGION = 1 / 5
"""A region's radius, as a share of its distance from the centre. Wider clusters screen well."""
_MIN_IN_REGION = 32
"""Queries that repay the two passes over the rows that a region costs."""

_MAX_NESTING = 3


def find_neighbors(
    call: Call, index: GpuIndex, queries: Matrix, answers: Answers, precision: Precision
) -> None:
    """Fill in ``answers``, and wait for them."""
    trusting = precision == "tf32" and real_of(queries) == FLOAT32
    if not _run_plan(call, index, queries, answers, 0, trusting):
        call.check_finite(queries)
    if call.finish():
        # A screen leaves such queries unanswered, so it checks no sooner.
        call.check_finite(queries)
        call.finish()
        _settle(call, index, queries, answers, _MAX_NESTING)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[_native.ScreenPlan | DirectPlan | TreePlan, int]:
    plan = plan_search(shape, runtime.card, overrides, budget)
    batch = matrix_at(runtime, 0, plan.batch, shape.width, REAL_OF_SIZE[shape.itemsize])
    if isinstance(plan, ScreenPlan):
        converted = runtime.native.ScreenPlan(**plan._asdict())
        return converted, runtime.native.screened_search_bytes(batch, converted)
    if isinstance(plan, DirectPlan):
        return plan, runtime.native.direct_search_bytes(batch, chunk=plan.chunk, plan=plan.select)
    return plan, 0


def _run_plan(
    call: Call,
    index: GpuIndex,
    queries: Matrix,
    answers: Answers,
    attempt: int,
    trusting: bool = False,
) -> bool:
    """Queue a search, and return whether it is by a screen."""
    native, rows, total = call.native, index.matrix, queries.count
    itemsize = real_of(queries).itemsize
    n_rows = rows.count if index.screen is None else index.screen.rows.count
    shape = Search(
        total, n_rows, rows.width, answers.k, itemsize, index.structure, attempt, trusting
    )
    plan, workspace = call.workspace(_sized_plan, shape)
    for first in range(0, total, plan.batch):
        batch = part_of(queries, first, plan.batch)
        if isinstance(plan, native.ScreenPlan):
            assert index.screen is not None
            native.screened_search(
                index.screen,
                batch,
                answers,
                plan,
                workspace=workspace,
                status=call.status,
                stream=call.stream,
            )
        elif isinstance(plan, DirectPlan):
            native.direct_search(
                rows=rows,
                formula=formula_of(call, index.metric),
                queries=batch,
                answers=answers,
                chunk=plan.chunk,
                plan=plan.select,
                workspace=workspace,
                stream=call.stream,
            )
        else:
            assert index.tree is not None
            native.tree_search(
                rows=index.tree.rows,
                tree=index.tree.nodes,
                metric=index.metric.name,
                queries=batch,
                answers=answers,
                plan=plan.select,
                stream=call.stream,
            )
    return isinstance(plan, native.ScreenPlan)


def search_directly(
    call: Call, queries: Matrix, rows: Matrix, metric: Metric, answers: Answers
) -> None:
    """Queue a search of every row, which answers every query."""
    _run_plan(call, build(call, rows, metric, None), queries, answers, 0)


def _settle(call: Call, index: GpuIndex, queries: Matrix, answers: Answers, nesting: int) -> None:
    """Answer those of the queries that a first plan has left unanswered."""

    def search_region(near: Matrix, rows: Matrix) -> None:
        size = call.native.packed_rows_bytes(count=rows.count, width=rows.width)
        if 4 * size > 3 * call.budget:
            return
        call.budget -= size
        region = index._replace(matrix=rows, screen=build_screen(call, rows, index.metric))
        _run_plan(call, region, near, answers, 0)
        if call.finish():
            _settle(call, region, near, answers, nesting - 1)

    left = Leftovers(call, queries, answers)
    if nesting > 0 and index.screen is not None:
        screen = index.screen
        rows = scattered(call, index.matrix) if screen.mask else screen.rows
        left.try_regions(rows, screen.frame, index.metric, _REGION, _MIN_IN_REGION, search_region)
    attempt = 1
    while left.queries.count:
        _run_plan(call, index, left.queries, answers, attempt)
        if not call.finish():
            return
        left.update()
        attempt += 1
