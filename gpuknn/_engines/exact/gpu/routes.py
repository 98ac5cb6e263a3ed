"""Carries out one plan of an exact search: by a screen, a tree, or directly."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import REAL_OF_SIZE
from ...._core.device.card import Overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of
from ...distances.gpu import formula_of
from ..plan.search import DirectPlan, ScreenPlan, Search, TreePlan, plan_search
from .index import GpuIndex

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Answers, Matrix


def screen_workspace(runtime: Runtime, shape: Search, plan: _native.ScreenPlan) -> int:
    """Return the bytes that a batch needs."""
    native, real = runtime.native, REAL_OF_SIZE[shape.itemsize]
    rows = matrix_at(runtime, 0, shape.n_rows, shape.width)
    screen = native.Screen._zeros()._replace(rows=rows, operand=shape.screening.operand)
    return native.screened_search_bytes(
        screen, matrix_at(runtime, 0, plan.batch, shape.width, real), plan
    )


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[_native.ScreenPlan | DirectPlan | TreePlan, int]:
    plan = plan_search(shape, runtime.card, overrides, budget)
    batch = matrix_at(runtime, 0, plan.batch, shape.width, REAL_OF_SIZE[shape.itemsize])
    if isinstance(plan, ScreenPlan):
        converted = runtime.native.ScreenPlan(**plan._asdict())
        return converted, screen_workspace(runtime, shape, converted)
    if isinstance(plan, DirectPlan):
        return plan, runtime.native.direct_search_bytes(batch, chunk=plan.chunk, plan=plan.select)
    return plan, 0


def run_plan(call: Call, index: GpuIndex, queries: Matrix, answers: Answers, shape: Search) -> bool:
    """Queue a search, and return whether it leaves queries that are not finite unanswered."""
    native, rows, total = call.native, index.matrix, queries.count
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
                status=call.status,
                stream=call.stream,
            )
    return not isinstance(plan, DirectPlan)


def count_listed(
    call: Call, index: GpuIndex, queries: Matrix, shape: Search
) -> tuple[np.ndarray, int]:
    """Return how many rows pass each query's threshold, and how many its list holds."""
    assert index.screen is not None
    native, counts = call.native, call.runtime.empty(queries.count, np.int32)
    plan, workspace = call.workspace(_sized_plan, shape)
    assert isinstance(plan, native.ScreenPlan)
    for first in range(0, queries.count, plan.batch):
        native.screened_search(
            index.screen,
            part_of(queries, first, plan.batch),
            native.Answers._zeros(),
            plan,
            workspace=workspace,
            status=call.status,
            stream=call.stream,
            listed=call.runtime.pointer(counts) + 4 * first,
        )
    call.drop_workspace()
    return call.runtime.download(counts), plan.list_capacity
