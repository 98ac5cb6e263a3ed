"""Exact search of some of the rows: through a mask on their index, or in a copy of them."""

from __future__ import annotations

import numpy as np

from ..plan import Filtered, current_overrides, plan_masks, plan_parts
from ..plan.tiles import ROW_TILE, ceil_div
from ..protocol import Metric
from .call import Call, workspace_budget
from .index import GpuIndex, build
from .search import find_neighbors
from .subset import GpuSubset
from .views import Answers, Matrix, TiledRows

_MOST_WORKSPACE = 800 << 20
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
    call.budget = workspace_budget(_MOST_WORKSPACE)
    shape = _shape(rows, queries, answers)
    structure, size = plan_parts(shape, metric, current_overrides(), call.budget // 2)

    def search(part: Matrix, out: Answers) -> None:
        with call.temporaries():
            call.budget -= call.native.packed_rows_bytes(part.size, part.width) if structure else 0
            find_neighbors(call, build(call, part, metric, structure), queries, out, "exact")
            call.drop_workspace()

    if size >= rows.size:
        return search(rows, answers)

    def new_answers(k: int) -> tuple[object, Answers]:
        dtype = np.float64 if queries.is_double else np.float32
        *arrays, view = call.new_answers(n_lines, min(k, answers.k), dtype)
        return arrays, view

    so_far: tuple[object, Answers] = None, Answers(0, 0, 0)
    for first in range(0, rows.size, size):
        part = rows.part(first, size)
        found = new_answers(part.size)
        search(part, found[1])
        merged = (None, answers) if first + size >= rows.size else new_answers(first + size)
        call.native.merge_answers(so_far[1], found[1], 0, merged[1], queries, call.stream)
        so_far = merged
    call.finish()
    return None


def _shape(rows: Matrix, queries: Matrix, answers: Answers) -> Filtered:
    return Filtered(queries.size, rows.size, rows.width, answers.k)
