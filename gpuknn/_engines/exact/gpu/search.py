"""Exact search on the GPU: carries out plans until every query is answered.

Nearly all queries are settled by the first. What an integer screen leaves goes to fp16. What that
leaves is tried again within its own region of the data, then with longer lists, and last against
every row directly. See doc/exactness.md.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._core.base.types import Metric, Precision
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call, workspace_budget
from ..plan.operand import beats_float16
from ..plan.search import Search
from .building import build
from .index import GpuIndex, packed, scattered, with_rows
from .regions import Leftovers
from .routes import run_plan

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Matrix

MAX_WORKSPACE = 800 << 20
"""Of a search that makes a copy of the rows, in up to half of it."""

_REGION = 1 / 5
"""A region's radius, as a share of its distance from the centre. Wider clusters screen well."""
_MIN_IN_REGION = 32
"""Queries that repay the two passes over the rows that a region costs."""
_MAX_NESTING = 3
_FEW_LEFT = 256
"""So many queries take less time for two more passes than an fp16 copy takes to make."""


def find_neighbors(
    call: Call, index: GpuIndex, queries: Matrix, answers: Answers, precision: Precision
) -> None:
    """Fill in ``answers``, and wait for them."""
    shape = index.search_of(queries, answers.k)
    if precision == "tf32" and shape.itemsize == 4 and index.screening.operand == "float16":
        shape = shape._replace(trusting=True)
    elif index.screening.is_tried and prefers_float16(shape):
        index = in_float16(call, index)
        shape = shape._replace(screening=index.screening)
    if not run_plan(call, index, queries, answers, shape):
        call.check_finite(queries)
    if call.finish():
        call.check_finite(queries)
        call.finish()
        settle(call, index, queries, answers)


def search_directly(
    call: Call, queries: Matrix, rows: Matrix, metric: Metric, answers: Answers
) -> None:
    """Queue a search of every row, which answers every query."""
    index = build(call, rows, metric, None)
    run_plan(call, index, queries, answers, index.search_of(queries, answers.k))


def prefers_float16(shape: Search) -> bool:
    """Whether a screen that has been tried would list more than an fp16 copy costs."""
    return not current_overrides().operand and not beats_float16(shape, "none")


def in_float16(call: Call, index: GpuIndex) -> GpuIndex:
    """Return an index with an fp16 screen for this call: whole if it is small, or else in parts."""
    call.drop_workspace()
    room = call.budget + workspace_budget(MAX_WORKSPACE) - workspace_budget()
    index = packed(call, index, "float16", lambda size: 2 * size <= room)
    if index.screening.storage == "packed":
        call.budget = min(call.budget, room - call.held[-1].nbytes)
    return index


def settle(
    call: Call, index: GpuIndex, queries: Matrix, answers: Answers, nesting: int = _MAX_NESTING
) -> None:
    """Answer those of the queries that a first plan has left unanswered."""
    left = Leftovers(call, queries, answers)

    def try_again(attempt: int) -> bool:
        """Return whether all are answered."""
        if left.queries.count:
            shape = index.search_of(left.queries, answers.k)._replace(attempt=attempt)
            run_plan(call, index, left.queries, answers, shape)
        return not (call.finish() and left.update().count)

    def search_region(near: Matrix, rows: Matrix) -> None:
        size = call.native.packed_rows_bytes(count=rows.count, width=rows.width)
        if 4 * size > 3 * call.budget:
            return
        call.budget -= size
        region = packed(call, with_rows(call, index._replace(matrix=rows), rows), "float16")
        run_plan(call, region, near, answers, region.search_of(near, answers.k))
        if call.finish():
            settle(call, region, near, answers, nesting - 1)

    if index.screening.operand not in ("float16", "bits"):
        if left.queries.count <= _FEW_LEFT and try_again(1):
            return
        index = in_float16(call, index)
        if try_again(0):
            return
    if nesting > 0 and index.screen is not None and index.screening.operand == "float16":
        screen = index.screen
        rows = scattered(call, index.matrix) if screen.mask else screen.rows
        left.try_regions(rows, screen.frame, index.metric, _REGION, _MIN_IN_REGION, search_region)
    attempt = 1
    while not try_again(attempt):
        attempt += 1
