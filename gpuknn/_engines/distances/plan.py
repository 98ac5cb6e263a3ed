"""Plans for distance matrices."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.base.elements import FLOAT32
from ..._core.base.types import Metric, Precision
from ..._core.device.card import Card, Overrides
from ..._core.tile import (
    QUERY_TILE,
    ROW_TILE,
    SHORT_TILE,
    STEP,
    STEP_BYTES,
    TilePlan,
    ceil_div,
    plan_tiles,
    screen_steps,
)

_NARROW = 20
"""Up to this width, subtracting takes no longer than storing the result."""
_FEW_ROWS = 64
_MAX_BITS = 1 << 22
"""A float holds such a count, and the fraction that the tile loop adds to it."""
_QUICK_REPAIR = 1 << 23
"""Up to this many entries, a repair that finds nothing takes less time than a wait."""


class Pairwise(NamedTuple):
    """The shape of a distance matrix."""

    n_queries: int
    n_rows: int
    width: int
    real: np.dtype
    """The type that the queries are computed in."""
    metric: Metric
    precision: Precision


class ProductPlan(NamedTuple):
    """The expanded form on the tile loop, a part at a time: see cuda/distances/pairwise.cu."""

    batch: int
    chunk: int
    """A part is ``batch`` queries by ``chunk`` rows."""
    split: bool
    repair: bool
    """Whether entries that cancel are marked, and computed again."""
    reports: bool
    """Whether the host waits to learn of marks. Otherwise it queues any repair unasked."""
    tiles: TilePlan


def product_steps(width: int, split: bool) -> int:
    """The steps of a packed row: see cuda/distances/split.cuh."""
    return ceil_div((3 if split else 1) * 8 * ceil_div(width, 8), STEP)


def plan_pairwise(
    shape: Pairwise, card: Card, overrides: Overrides, workspace: int
) -> ProductPlan | None:
    """Plan a matrix within ``workspace`` bytes, or return None for direct subtraction.

    That choice ignores the number of queries, so that a row's result does not depend on its batch.
    """
    takes_bits, is_forced = shape.metric.takes_bits, overrides.search == "screen"
    has_product = (
        shape.width < _MAX_BITS
        if takes_bits
        else shape.metric.has_product_form and shape.real == FLOAT32
    )
    if not has_product or overrides.search == "direct":
        return None
    exact, split = takes_bits or shape.precision == "exact", shape.precision != "tf32"
    if exact and not is_forced and (shape.width <= _NARROW or shape.n_rows <= _FEW_ROWS):
        return None

    steps = product_steps(shape.width, split)
    steps, beside = (screen_steps(shape.width, "bits"), 68) if takes_bits else (steps, 8)
    unit = max(ROW_TILE, 2 * QUERY_TILE)
    queries, rows = ceil_div(shape.n_queries, unit), ceil_div(shape.n_rows, unit)

    def size() -> int:
        operands = (queries + rows) * unit * (STEP_BYTES * steps + beside)
        return operands + queries * rows * unit * unit // 512 + 4 * shape.width + 2048

    while size() > workspace and max(queries, rows) > 1:
        if queries >= rows:
            queries = ceil_div(queries, 2)
        else:
            rows = ceil_div(rows, 2)
    batch, chunk = min(shape.n_queries, queries * unit), min(shape.n_rows, rows * unit)
    row_tiles = ceil_div(chunk, ROW_TILE)
    small = 3 * ceil_div(batch, QUERY_TILE) * row_tiles <= card.multiprocessors
    row_tile = SHORT_TILE if small and not takes_bits else ROW_TILE
    row_tiles *= ROW_TILE // row_tile
    tiles = plan_tiles(overrides.restrict(card), batch, row_tiles, steps, row_tile=row_tile)
    return ProductPlan(batch, chunk, split, exact, exact and batch * chunk > _QUICK_REPAIR, tiles)
