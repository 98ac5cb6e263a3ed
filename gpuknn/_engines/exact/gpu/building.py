"""Builds what exact search uses beside the rows: a tree, or the screen that suits them best."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import Tree, part_of
from ..plan.filtered import Filtered, plan_packs
from ..plan.operand import (
    TRIAL_K,
    TRIAL_QUERIES,
    USUAL_QUERIES,
    beats_float16,
    is_worth_a_trial,
    plan_operand,
)
from ..plan.search import Structure, expected_listed, plan_structure
from .index import Fits, GpuIndex, packed, scattered, with_rows, with_sorted_tiles
from .routes import count_listed

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Matrix


def prepare(call: Call, rows: Array, metric: Metric, n_finite: int, fits: Fits) -> GpuIndex:
    """Check rows, and index them to stay. A screen's copy is left out unless it ``fits``."""
    matrix = call.view(rows, metric)
    call.check_finite(part_of(matrix, n_finite, matrix.count))
    structure = plan_structure(matrix.width, metric, current_overrides())
    if structure == "tree":
        call.finish()  # its building kernels sort, and must not meet NaN
    index = build(call, matrix, metric, structure, USUAL_QUERIES, fits)
    call.finish()  # any stream may use the index from here on
    return index._replace(rows=rows)


def build_for_once(call: Call, rows: Matrix, metric: Metric, n_queries: int, k: int) -> GpuIndex:
    """Index finite rows as far as one search repays, at the cost of the call's budget."""
    shape = Filtered(n_queries, rows.count, rows.width, k)
    structure: Structure = "screen" if plan_packs(shape, metric, current_overrides()) else None
    n_held = len(call.held)
    index = build(call, rows, metric, structure, n_queries)
    call.budget -= sum(array.nbytes for array in call.held[n_held:])
    return index


def build(
    call: Call,
    matrix: Matrix,
    metric: Metric,
    structure: Structure,
    n_queries: int = 0,
    fits: Fits | None = None,
) -> GpuIndex:
    """Index finite rows, which the caller keeps alive. Only one that is to stay has ``fits``."""
    index = GpuIndex(None, metric, matrix, structure, None, None, call.held)
    if structure == "screen":
        index = with_rows(call, index, scattered(call, matrix))
        return _best_screen(call, index, n_queries, fits)
    return index._replace(tree=_build_tree(call, matrix)) if structure == "tree" else index


def _best_screen(call: Call, index: GpuIndex, n_queries: int, fits: Fits | None) -> GpuIndex:
    overrides, rows, n_held = current_overrides(), index.matrix, len(call.held)
    shape = index.search_of(rows, TRIAL_K)._replace(n_queries=max(n_queries, 1))
    operand = plan_operand(shape, rows.type, index.metric, overrides)
    # Rows that are searched once may be on the host, so they are read only once.
    first = packed(call, index, operand, fits, in_place=fits is not None)
    first = first if fits is None else with_sorted_tiles(call, first)
    if operand in ("float16", "bits") or overrides.operand or not is_worth_a_trial(shape):
        return first
    first = _tried(call, first)
    if operand != "rounded" or beats_float16(shape._replace(screening=first.screening), "packed"):
        return first
    del call.held[n_held:]
    return packed(call, index, "float16", fits)


def _tried(call: Call, index: GpuIndex) -> GpuIndex:
    """Record how many rows an integer screen lists, with an even sample of them as queries."""
    assert index.screen is not None
    queries = part_of(index.screen.rows, index.screen.rows.count - TRIAL_QUERIES, TRIAL_QUERIES)
    shape = index.search_of(queries, TRIAL_K)
    counts, capacity = count_listed(call, index, queries, shape)
    excess = max(1.0, float(counts.clip(0, capacity).mean()) / expected_listed(shape))
    overflows = float(((counts > capacity) | (counts < TRIAL_K)).mean())
    return index._replace(
        screening=index.screening._replace(
            excess=round(excess, 1), overflows=overflows, is_tried=True
        )
    )


def _build_tree(call: Call, rows: Matrix) -> Tree:
    tree = call.allocate(call.native.tree_bytes(rows))
    workspace = call.runtime.empty(call.native.build_tree_bytes(rows))
    call.native.build_tree(
        rows, tree=tree, workspace=call.runtime.pointer(workspace), stream=call.stream
    )
    return Tree(rows, tree)
