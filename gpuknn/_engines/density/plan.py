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
MAX_MARKED = 0.6
"""Once a screen for silhouettes leaves more of the tiles than this, it is given up."""

_SMALL_PROBLEM = 1 << 24
"""Pairs that take less time than the launches of a pass on the tensor cores."""
_BESIDE_A_QUERY = 100
_MIN_SCREENED = 64
"""Clusters, rows in each, and features: with fewer of any, a screen saves less than it costs."""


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


class SumPlan(NamedTuple):
    """Likewise for silhouettes: on the split product, and on the single one of a screen."""

    batch: int
    tiles: TilePlan
    screen: TilePlan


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


def screens_clusters(n_rows: int, width: int, n_clusters: int, overrides: Overrides) -> bool:
    """Whether a single product first marks the clusters that a silhouette may depend on."""
    if overrides.prunes is not None:
        return bool(overrides.prunes)
    return min(n_clusters, n_rows // n_clusters, width) >= _MIN_SCREENED


def plan_sums(shape: Pass, card: Card, overrides: Overrides, workspace: int) -> SumPlan:
    """Plan the sums for silhouettes: see cuda/density/silhouette.cu.

    A block takes its queries through all the rows, so a batch gives every block as many.
    """
    steps, wave = product_steps(shape.width, split=True), QUERY_TILE * card.multiprocessors
    maximum = _max_batch(shape, steps, workspace)
    batch = min(shape.n_queries, maximum - maximum % (wave if maximum >= wave else QUERY_TILE))
    sizes = overrides.restrict(card), batch, ceil_div(shape.n_rows, ROW_TILE)
    tiles, screen = (
        plan_tiles(*sizes, count, whole_rows=True, is_long=True)
        for count in (steps, product_steps(shape.width, split=False))
    )
    return SumPlan(batch, tiles, screen)


def _max_batch(shape: Pass, steps: int, workspace: int) -> int:
    fitting = workspace // (STEP_BYTES * steps + _BESIDE_A_QUERY) - 2 * QUERY_TILE
    return max(QUERY_TILE, min(shape.max_batch, fitting))
