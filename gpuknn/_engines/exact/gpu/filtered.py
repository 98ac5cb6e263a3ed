"""Exact search of some of the rows: through a mask on their index, or in a copy of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...._core.base.types import Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call, workspace_budget
from ...._core.device.gpu.views import part_of, real_of
from ...._core.tile import ROW_TILE, ceil_div
from ...filters.gpu import GpuSubset
from ..plan.filtered import Filtered, plan_masks, plan_part
from .building import build_for_once
from .index import GpuIndex
from .search import MAX_WORKSPACE, find_neighbors

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Matrix


def find_allowed(
    call: Call, index: GpuIndex, allowed: GpuSubset, queries: Matrix, answers: Answers
) -> None:
    """Fill in ``answers`` from the allowed rows of an index, and wait for them."""
    rows = allowed.of(index.matrix)
    if index.tree is not None:
        index = index._replace(matrix=rows, tree=allowed.masked_tree(call, index.held, index.tree))
    elif index.screen is not None and plan_masks(
        _shape(rows, queries, answers), index.matrix.count, current_overrides()
    ):
        count = index.matrix.count
        ids, n_tiles = index.screen.rows.ids, ceil_div(count, ROW_TILE)
        tiled = call.native.TiledRows(ids=ids, n_positions=count, tile_starts=0, n_tiles=n_tiles)
        screen = index.screen._replace(mask=allowed.tile_mask(call, index.held, tiled))
        index = index._replace(matrix=rows, screen=screen)
    else:
        return find_among(call, rows, index.metric, queries, queries.count, answers)
    return find_neighbors(call, index, queries, answers, "exact")


def find_among(
    call: Call, rows: Matrix, metric: Metric, queries: Matrix, n_answers: int, answers: Answers
) -> None:
    """The same for finite rows with no index. ``answers`` has ``n_answers`` rows."""
    call.drop_workspace()
    call.budget = workspace_budget(MAX_WORKSPACE)
    size = plan_part(_shape(rows, queries, answers), metric, current_overrides(), call.budget // 2)
    if size >= rows.count:
        _search_once(call, rows, metric, queries, answers)
    else:
        parts = ((0, part_of(rows, first, size)) for first in range(0, rows.count, size))
        find_in_parts(call, parts, metric, queries, n_answers, answers)


def find_in_parts(
    call: Call,
    parts: Iterable[tuple[int, Matrix]],
    metric: Metric,
    queries: Matrix,
    n_answers: int,
    answers: Answers,
) -> None:
    """The same for rows that come in parts, each with what to add to its row numbers."""
    dtype = real_of(queries)
    merge = functools.partial(call.native.merge_answers, queries=queries, stream=call.stream)
    buffers = [call.new_answers(n_answers, answers.k, dtype) for _ in range(2)]
    so_far, spare = buffers[0][2]._replace(k=0), buffers[1][2]
    for offset, part in parts:
        found = answers._replace(k=min(answers.k, part.count))
        if found.k < answers.k:  # Other queries' rows of `answers` must stay as they are.
            *kept, found = call.new_answers(n_answers, found.k, dtype)
            call.held += kept
        _search_once(call, part, metric, queries, found)
        spare = spare._replace(k=min(answers.k, so_far.k + found.k))
        merge(first=so_far, second=found, offset=offset, to=spare)
        so_far, spare = spare, so_far
    merge(first=so_far, second=call.native.Answers._zeros(), offset=0, to=answers)
    call.finish()


def _search_once(
    call: Call, rows: Matrix, metric: Metric, queries: Matrix, answers: Answers
) -> None:
    with call.temporaries():
        index = build_for_once(call, rows, metric, queries.count, answers.k)
        find_neighbors(call, index, queries, answers, "exact")
        call.drop_workspace()


def _shape(rows: Matrix, queries: Matrix, answers: Answers) -> Filtered:
    return Filtered(queries.count, rows.count, rows.width, answers.k)
