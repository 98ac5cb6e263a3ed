"""Prepares rows for exact search on the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import METRIC_CODES, Frame, Matrix, Screen, Tree
from ..plan.search import Structure, plan_structure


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
    call.check_finite(matrix.part(n_finite, matrix.size))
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
    stride = max(1, round(rows.size * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, rows.size) != 1:
        stride += 1
    order = call.allocate(rows.size, np.int32)
    call.native.scatter_order(rows, stride, order, call.stream)
    return rows.subset(order, rows.size)


def choose_frame(call: Call, rows: Matrix) -> Frame:
    """Find a centre and a scale in which these rows round well to fp16."""
    scale = call.allocate(2 + rows.width, np.float64)
    frame = Frame(scale + 16, scale)
    call.native.choose_frame(rows, frame, call.stream)
    return frame


def build_screen(call: Call, rows: Matrix, metric: Metric) -> Screen:
    """Round rows to fp16, in a frame of their own."""
    frame = choose_frame(call, rows)
    packed = call.allocate(call.native.packed_rows_bytes(rows.size, rows.width))
    screen = Screen(rows, METRIC_CODES[metric.name], frame, packed)
    call.native.pack_rows(screen, call.stream)
    return screen


def _build_tree(call: Call, rows: Matrix) -> Tree:
    tree = call.allocate(call.native.tree_bytes(rows))
    workspace = call.runtime.empty(call.native.build_tree_bytes(rows))
    call.native.build_tree(rows, tree, call.runtime.pointer(workspace), call.stream)
    return Tree(rows, tree)
