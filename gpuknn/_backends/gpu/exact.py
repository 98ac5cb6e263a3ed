"""Exact search on the GPU: builds what the planner asks for, and carries out its plans."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..plan import (
    DirectPlan,
    ScreenPlan,
    Search,
    SearchPlan,
    current_overrides,
    plan_search,
    plan_structure,
)
from ..plan.search import Structure
from ..protocol import Array, Metric
from .call import Call
from .views import METRIC_CODES, Answers, Frame, Matrix, Screen


@dataclass(frozen=True, eq=False)
class GpuIndex:
    """The rows, and a 16-bit copy or a tree of them."""

    rows: Array
    metric: Metric
    matrix: Matrix
    structure: Structure
    screen: Screen | None
    tree: int | None
    held: list[Array]
    """The memory behind the addresses above."""


def prepare(call: Call, rows: Array, metric: Metric) -> GpuIndex:
    matrix = call.view(rows, metric)
    call.finish()  # the building kernels sort, and must not meet NaN
    structure = plan_structure(matrix.width, metric.name, current_overrides())
    screen = _build_screen(call, matrix, metric) if structure == "screen" else None
    tree = _build_tree(call, matrix) if structure == "tree" else None
    call.finish()  # any stream may use the index from here on
    return GpuIndex(rows, metric, matrix, structure, screen, tree, call.held)


def _build_screen(call: Call, rows: Matrix, metric: Metric) -> Screen:
    # Steps of the golden ratio make every prefix an even sample, however the rows are sorted.
    stride = max(1, round(rows.size * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, rows.size) != 1:
        stride += 1
    order = call.allocate(rows.size, np.int32)
    call.native.scatter_order(order, rows.size, stride, call.stream)
    frame = Frame(call.allocate(rows.width, np.float64), call.allocate(1, np.float64))
    packed = call.allocate(call.native.packed_rows_bytes(rows.size, rows.width))
    screen = Screen(rows._replace(ids=order), METRIC_CODES[metric.name], frame, packed)
    call.native.build_screen(screen, call.stream)
    return screen


def _build_tree(call: Call, rows: Matrix) -> int:
    tree = call.allocate(call.native.tree_bytes(rows))
    workspace = call.runtime.empty(call.native.build_tree_bytes(rows))
    call.native.build_tree(rows, tree, call.runtime.pointer(workspace), call.stream)
    return tree


def search(call: Call, index: GpuIndex, queries: Array, answers: Answers) -> None:
    """Fill in ``answers``. Each attempt takes the queries that the one before it left over."""
    pending = call.view(queries, index.metric)
    attempt = 0
    while pending.size:
        unanswered = _attempt(call, index, pending, answers, attempt)
        pending = pending._replace(size=call.finish(), ids=unanswered)
        attempt += 1


def _attempt(call: Call, index: GpuIndex, queries: Matrix, answers: Answers, attempt: int) -> int:
    """Queue one plan's kernels. Returns the address of the list of unanswered queries."""
    native, rows = call.native, index.matrix
    itemsize = 8 if queries.is_double else 4
    shape = Search(queries.size, rows.size, rows.width, answers.k, itemsize, index.structure)

    def plan_for(budget: int) -> tuple[SearchPlan, int]:
        plan = plan_search(shape, call.runtime.card, current_overrides(), budget, attempt)
        batch = next(_batches(queries, plan.batch))
        if isinstance(plan, ScreenPlan):
            return plan, native.screened_search_bytes(batch, plan)
        return plan, native.direct_search_bytes(batch, plan) if isinstance(plan, DirectPlan) else 0

    unanswered = call.allocate(queries.size, np.int32) if index.screen else 0
    plan, memory = call.workspace(plan_for)
    workspace, metric = call.runtime.pointer(memory), METRIC_CODES[index.metric.name]
    for batch in _batches(queries, plan.batch):
        if isinstance(plan, ScreenPlan):
            native.screened_search(
                index.screen, batch, answers, plan, workspace, unanswered, call.status, call.stream
            )
        elif isinstance(plan, DirectPlan):
            native.direct_search(rows, metric, batch, answers, plan, workspace, call.stream)
        else:
            native.tree_search(rows, index.tree, metric, batch, answers, plan, call.stream)
    return unanswered


def _batches(queries: Matrix, size: int) -> Iterator[Matrix]:
    if queries.size <= size:
        yield queries
        return
    for first in range(0, queries.size, size):
        yield queries._replace(first=first, size=min(size, queries.size - first))
