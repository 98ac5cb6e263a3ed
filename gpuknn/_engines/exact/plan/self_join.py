"""Plans for the neighbours of all the rows at once: see cuda/exact/self_join.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._core.base.types import Metric
from ...._core.device.card import Card, Overrides
from ...._core.tile import ROW_TILE, ceil_div, screen_row_bytes
from .search import Screening, ScreenPlan, Search, plan_pass, plan_screen, sample_of

_MIN_WORK = 1e12
"""Pairs times steps, of which an H100 takes about 50 ms. Below it, the ordering may not pay."""
_MIN_STEPS = 9
"""Narrower rows take about as long."""
_MAX_K = 128
_MAX_ROWS = 1 << 30
_SAMPLED = 16
"""One row in so many. The inboxes grow with it."""
_SHORTFALL = 1e-3
_MIN_BATCHES = 16
"""A batch meets its own rows both ways."""
_INBOX_ROOM = 3.5


class JoinPlan(NamedTuple):
    """How each pair of rows is screened only once."""

    screen: ScreenPlan
    capacity: int
    """Of a row's inbox."""
    nbytes: int
    """Besides the workspace."""

    def for_batch(self, search: Search, card: Card, first: int) -> ScreenPlan:
        """The plan of the batch that begins at this position."""
        tiles = ceil_div(search.n_rows - first, ROW_TILE)
        return self.screen._replace(scan=plan_pass(search, card, self.screen.batch, tiles, 0))


def takes_half(search: Search, metric: Metric, overrides: Overrides) -> bool:
    """Whether a search of the rows for themselves should. An int8 screen is as fast already."""
    can = search.structure == "screen" and search.screening == Screening() and search.k <= _MAX_K
    if not can or metric.name == "inner_product" or search.n_rows > _MAX_ROWS:
        return False
    if overrides.symmetry is not None:
        return overrides.symmetry
    return search.n_rows**2 * max(search.steps, _MIN_STEPS) >= _MIN_WORK


def plan_join(search: Search, card: Card, overrides: Overrides, workspace: int) -> JoinPlan | None:
    """Plan within ``workspace`` bytes, or return None if those do not hold a tile of queries."""
    n_rows, batch = search.n_rows, ROW_TILE * ceil_div(search.n_rows, ROW_TILE * _MIN_BATCHES)
    sample = sample_of(search, ceil_div(n_rows, ROW_TILE * _SAMPLED), _SHORTFALL)
    screen = plan_screen(
        search._replace(n_queries=batch), overrides.restrict(card), workspace, sample
    )
    if screen.batch % ROW_TILE:
        return None
    capacity = min(n_rows, math.ceil(_INBOX_ROOM * sample.listed))
    answers = 2 * search.k * (search.itemsize + 8)
    return JoinPlan(
        screen, capacity, n_rows * (screen_row_bytes(search.width) + 8 * capacity + 32 + answers)
    )
