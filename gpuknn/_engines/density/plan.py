"""Plans for spanning forests and silhouettes."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.base.types import Metric
from ..._core.device.card import Card, Overrides
from ..._core.tile import (
    QUERY_TILE,
    ROW_TILE,
    STEP_BYTES,
    TilePlan,
    ceil_div,
    plan_tiles,
    screen_steps,
)
from ..distances.plan import product_steps
from ..exact.plan import even_batch

MIN_NEAREST = 10
"""Fewer neighbours would leave more rows to search outside their trees."""
MAX_DEGREE = 16
MORE_NEAREST = 256
"""For the rows that a screen does not settle."""
LARGE_CLUSTER = 4096

_SMALL_PROBLEM = 1 << 24
"""Pairs that take less time than the launches of a pass on the tensor cores."""
_BESIDE_A_QUERY = 100


class Pass(NamedTuple):
    """Some rows against all of them."""

    n_queries: int
    n_rows: int
    width: int
    max_batch: int


class PassPlan(NamedTuple):
    """How that runs on the tile loop."""

    batch: int
    tiles: TilePlan


def takes_products(n_pairs: int, metric: Metric, overrides: Overrides) -> bool:
    """Whether so many pairs are multiplied, or else subtracted."""
    if overrides.search is not None:
        return overrides.search == "screen" and metric.has_product_form
    return metric.has_product_form and n_pairs > _SMALL_PROBLEM


def plan_outside(shape: Pass, card: Card, overrides: Overrides, workspace: int) -> PassPlan:
    """Plan a search outside the queries' trees: see cuda/density/outside_screen.cu."""
    steps = screen_steps(shape.width)
    batch = even_batch(shape.n_queries, _max_batch(shape, steps, workspace), 2 * QUERY_TILE)
    row_tiles = ceil_div(shape.n_rows, ROW_TILE)
    return PassPlan(batch, plan_tiles(overrides.restrict(card), batch, row_tiles, steps))


def plan_sums(shape: Pass, card: Card, overrides: Overrides, workspace: int) -> PassPlan:
    """Plan the sums for silhouettes: see cuda/density/silhouette.cu.

    A block takes its queries through all the rows, so a batch gives every block as many.
    """
    steps, wave = product_steps(shape.width, split=True), QUERY_TILE * card.multiprocessors
    maximum = _max_batch(shape, steps, workspace)
    batch = min(shape.n_queries, maximum - maximum % (wave if maximum >= wave else QUERY_TILE))
    row_tiles = ceil_div(shape.n_rows, ROW_TILE)
    card = overrides.restrict(card)
    tiles = plan_tiles(card, batch, row_tiles, steps, whole_rows=True, is_long=True)
    return PassPlan(batch, tiles)


def _max_batch(shape: Pass, steps: int, workspace: int) -> int:
    fitting = workspace // (STEP_BYTES * steps + _BESIDE_A_QUERY) - 2 * QUERY_TILE
    return max(QUERY_TILE, min(shape.max_batch, fitting))
