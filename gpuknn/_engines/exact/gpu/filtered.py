"""Exact search of some of the rows: through a mask on their index, or in a copy of them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call, workspace_budget
from ...._core.device.gpu.views import Answers, Matrix, TiledRows
from ...._core.tile import ROW_TILE, ceil_div
from ...filters.gpu import GpuSubset
from ..plan.filtered import Filtered, plan_masks, plan_packs, plan_part
from .index import GpuIndex, build
from .search import find_neighbors

_MAX_WORKSPACE = 800 << 20
"""Up to half of it holds the copy."""


def find_allowed(
    call: Call, index: GpuIndex, allowed: GpuSubset, queries: Matrix, answers: Answers
) -> None:
    """Fill in ``answers`` from the allowed rows of an index, and wait for them."""
    rows = allowed.of(index.matrix)
    if index.tree is not None:
        index = index._replace(matrix=rows, tree=allowed.masked_tree(call, index.held, index.tree))
    elif index.screen is not None and plan_masks(
        _shape(rows, queries, answers), index.matrix.size, current_overrides()
    ):
        count = index.matrix.size
        tiled = TiledRows(index.screen.rows.ids, count, 0, ceil_div(count, ROW_TILE))
        screen = index.screen._replace(mask=allowed.tile_mask(call, index.held, tiled))
        index = index._replace(matrix=rows, screen=screen)
    else:
        return find_among(call, rows, index.metric, queries, queries.size, answers)
    return find_neighbors(call, index, queries, answers, "exact")


def find_among(
    call: Call, rows: Matrix, metric: Metric, queries: Matrix, n_lines: int, answers: Answers
) -> None:
    """The same for finite rows with no index. ``answers`` has ``n_lines``."""
    call.drop_workspace()
    call.budget = workspace_budget(_MAX_WORKSPACE)
    size = plan_part(_shape(rows, queries, answers), metric, current_overrides(), call.budget // 2)
    if size >= rows.size:
        _search_once(call, rows, metric, queries, answers)
    else:
        parts = ((0, rows.part(first, size)) for first in range(0, rows.size, size))
        find_in_parts(call, parts, metric, queries, n_lines, answers)


def find_in_parts(
    call: Call,
    parts: Iterable[tuple[int, Matrix]],
    metric: Metric,
    queries: Matrix,
    n_lines: int,
    answers: Answers,
) -> None:
    """The same for rows that come in parts, each with what to add to its row numbers."""
    dtype, merge = np.float64 if queries.is_double else np.float32, call.native.merge_answers
    buffers = [call.new_answers(n_lines, answers.k, dtype) for _ in range(2)]
    so_far, spare = buffers[0][2]._replace(k=0), buffers[1][2]
    for offset, part in parts:
        found = answers._replace(k=min(answers.k, part.size))
        if found.k < answers.k:  # Other queries' lines of `answers` must stay as they are.
            *kept, found = call.new_answers(n_lines, found.k, dtype)
            call.held += kept
        _search_once(call, part, metric, queries, found)
        spare = spare._replace(k=min(answers.k, so_far.k + found.k))
        merge(so_far, found, offset, spare, queries, call.stream)
        so_far, spare = spare, so_far
    merge(so_far, Answers(0, 0, 0), 0, answers, queries, call.stream)
    call.finish()


def build_for_once(call: Call, rows: Matrix, metric: Metric, n_queries: int, k: int) -> GpuIndex:
    """Index finite rows as far as one search repays, at the cost of the call's budget."""
    screened = plan_packs(
        Filtered(n_queries, rows.size, rows.width, k), metric, current_overrides()
    )
    call.budget -= call.native.packed_rows_bytes(rows.size, rows.width) if screened else 0
    return build(call, rows, metric, "screen" if screened else None)


def _search_once(
    call: Call, rows: Matrix, metric: Metric, queries: Matrix, answers: Answers
) -> None:
    with call.temporaries():
        index = build_for_once(call, rows, metric, queries.size, answers.k)
        find_neighbors(call, index, queries, answers, "exact")
        call.drop_workspace()


def _shape(rows: Matrix, queries: Matrix, answers: Answers) -> Filtered:
    return Filtered(queries.size, rows.size, rows.width, answers.k)
