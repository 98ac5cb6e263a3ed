"""Prepares rows for exact search on the GPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import Tree, part_of, subset_of
from ..plan.search import Structure, plan_structure

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Frame, Matrix, Screen


class GpuIndex(NamedTuple):
    """The rows, and a 16-bit copy or a tree of them."""

    rows: Array
    metric: Metric
    matrix: Matrix
    """The rows that may be found: all of them, except in one region or under a filter."""
    structure: Structure
    screen: Screen | None
    tree: Tree | None
    held: list[Array]
    """The memory behind the addresses above."""

    @property
    def nbytes(self) -> int:
        """That memory, which leaves out the rows."""
        return sum(array.nbytes for array in self.held)


def prepare(call: Call, rows: Array, metric: Metric, n_finite: int) -> GpuIndex:
    matrix = call.view(rows, metric)
    call.check_finite(part_of(matrix, n_finite, matrix.count))
    structure = plan_structure(matrix.width, metric, current_overrides())
    if structure == "tree":
        call.finish()  # its building kernels sort, and must not meet NaN
    index = build(call, matrix, metric, structure)
    call.finish()  # any stream may use the index from here on
    return index._replace(rows=rows)


def build(call: Call, matrix: Matrix, metric: Metric, structure: Structure) -> GpuIndex:
    """Index finite rows, which the caller keeps alive."""
    screen = build_screen(call, scattered(call, matrix), metric) if structure == "screen" else None
    tree = _build_tree(call, matrix) if structure == "tree" else None
    return GpuIndex(None, metric, matrix, structure, screen, tree, call.held)


def scattered(call: Call, rows: Matrix) -> Matrix:
    """Reorder rows in steps of the golden ratio, so that every prefix is an even sample."""
    stride = max(1, round(rows.count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, rows.count) != 1:
        stride += 1
    order = call.allocate(rows.count, np.int32)
    call.native.scatter_order(rows, stride=stride, order=order, stream=call.stream)
    return subset_of(rows, order, rows.count)


def choose_frame(call: Call, rows: Matrix) -> Frame:
    """Find a centre and a scale in which these rows round well to fp16."""
    scale = call.allocate(2 + rows.width, np.float64)
    frame = call.native.Frame(centre=scale + 16, scale=scale)
    call.native.choose_frame(rows, frame, stream=call.stream)
    return frame


def build_screen(call: Call, rows: Matrix, metric: Metric) -> Screen:
    """Round rows to fp16, in a frame of their own."""
    frame = choose_frame(call, rows)
    packed = call.allocate(call.native.packed_rows_bytes(count=rows.count, width=rows.width))
    call.native.pack_rows(rows, metric=metric.name, frame=frame, packed=packed, stream=call.stream)
    return call.native.Screen(rows=rows, metric=metric.name, frame=frame, packed=packed)


def _build_tree(call: Call, rows: Matrix) -> Tree:
    tree = call.allocate(call.native.tree_bytes(rows))
    workspace = call.runtime.empty(call.native.build_tree_bytes(rows))
    call.native.build_tree(
        rows, tree=tree, workspace=call.runtime.pointer(workspace), stream=call.stream
    )
    return Tree(rows, tree)
