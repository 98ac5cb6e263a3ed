"""Rows that are prepared for exact search on the GPU, and their screens."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import Tree, real_of, subset_of
from ...._core.tile import Operand, ceil_div
from ..plan.search import Screening, Search, Structure

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Frame, Matrix, Screen

Fits: TypeAlias = Callable[[int], bool]
"""Whether so many more bytes may be taken."""


class GpuIndex(NamedTuple):
    """The rows, and a screen or a tree of them."""

    rows: Array
    metric: Metric
    matrix: Matrix
    """The rows that may be found: all of them, except in one region or under a filter."""
    structure: Structure
    screen: Screen | None
    tree: Tree | None
    held: list[Array]
    """The memory behind the addresses above."""
    screening: Screening = Screening()

    @property
    def nbytes(self) -> int:
        """That memory, which leaves out the rows."""
        return sum(array.nbytes for array in self.held)

    def search_of(self, queries: Matrix, k: int) -> Search:
        """Describe a first attempt for these queries."""
        n_rows = (self.matrix if self.screen is None else self.screen.rows).count
        itemsize = real_of(queries).itemsize
        return Search(
            queries.count,
            n_rows,
            queries.width,
            k,
            itemsize,
            self.structure,
            0,
            False,
            self.screening,
        )


def scattered(call: Call, rows: Matrix) -> Matrix:
    """Reorder rows in steps of the golden ratio, so that every prefix is an even sample."""
    stride = max(1, round(rows.count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, rows.count) != 1:
        stride += 1
    order = call.allocate(rows.count, np.int32)
    call.native.scatter_order(rows, stride=stride, order=order, stream=call.stream)
    return subset_of(rows, order, rows.count)


def choose_frame(call: Call, rows: Matrix) -> Frame:
    """Find a centre and a scale in which these rows round well."""
    scale = call.allocate(2 + rows.width, np.float64)
    frame = call.native.Frame(centre=scale + 16, scale=scale)
    call.native.choose_frame(rows, frame, stream=call.stream)
    return frame


def packed(
    call: Call, index: GpuIndex, operand: Operand, fits: Fits | None = None, in_place: bool = False
) -> GpuIndex:
    """Give an index's screen this operand type, and pack it now unless there is no room.

    With ``in_place``, rows that are such operands already are not copied, if they are aligned.
    """
    assert index.screen is not None
    rows = index.screen.rows
    row_bytes = ceil_div(rows.width, 8) if operand == "bits" else rows.width
    in_place &= operand not in ("float16", "rounded") and (rows.data | row_bytes) % 16 == 0
    screen = index.screen._replace(operand=operand, packed=0, is_in_place=in_place, is_sorted=False)
    size = call.native.screen_bytes(screen)
    if fits is None or fits(size):
        with suppress(MemoryError):
            screen = screen._replace(packed=call.allocate(size))
            call.native.pack_screen(screen, stream=call.stream)
            screening = Screening(operand, "in place" if in_place else "packed")
            return index._replace(screen=screen, screening=screening)
    screen = screen._replace(packed=0, is_in_place=False)
    return index._replace(screen=screen, screening=Screening(operand, "none"))


def with_sorted_tiles(call: Call, index: GpuIndex) -> GpuIndex:
    """Pack a screen again, in an order that lets a scan score only a few sums, if its scores allow.

    That takes a score to be a bias less a multiple of the sum: see cuda/core/tile_integers.cuh.
    """
    screen, (operand, storage, *_) = index.screen, index.screening
    assert screen is not None
    if (
        operand in ("float16", "rounded")
        or storage == "none"
        or screen.metric in ("cosine", "jaccard")
    ):
        return index
    call.native.sort_tiles(screen, stream=call.stream)
    call.native.pack_screen(screen, stream=call.stream)
    return index._replace(screen=screen._replace(is_sorted=True))


def with_rows(call: Call, index: GpuIndex, rows: Matrix) -> GpuIndex:
    """Give an index a screen of these rows, in their own frame, that has yet to be `packed`."""
    native, metric = call.native, index.metric
    frame = native.Frame._zeros() if metric.takes_bits else choose_frame(call, rows)
    return index._replace(
        screen=native.Screen(rows=rows, metric=metric.name, frame=frame, packed=0)
    )
