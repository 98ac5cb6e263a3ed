"""Plans for a search within groups: see cuda/groups/group_search.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._core.base.types import Metric
from ..._core.device.card import Card, Overrides
from ..._core.tile import (
    QUERY_TILE,
    ROW_TILE,
    STEP_BYTES,
    ceil_div,
    plan_tiles,
    screen_row_bytes,
    screen_steps,
)
from ..exact.plan import ScreenPlan, even_batch, plan_select, select_threads

_MAX_UNPACKED = ROW_TILE // 2
"""The rows of a group that gets no tiles, so that padding at most doubles a screen."""
_MAX_MEASURED = 8192
"""A block takes about a millisecond for so many rows."""
_SPAN = 8
_MINIMA_OF_A_TILE = ROW_TILE // 8
_ITEM_BYTES, _SLOT_BYTES, _BESIDE_A_QUERY = 32, 12, 88


class GroupSearch(NamedTuple):
    """The shape of such a search."""

    n_queries: int
    width: int
    k: int
    itemsize: int
    n_groups: int
    n_tiles: int
    max_tiles: int
    """No query's group has more."""
    can_measure: bool
    """Whether the metric is one that a block can measure."""


class GroupPlan(NamedTuple):
    """Screen the groups that have tiles, and measure the others."""

    screen: ScreenPlan
    max_items: int
    max_segments: int
    max_measured: int


def tiles_of(sizes: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the tiles that groups of these sizes have in a screen."""
    is_packed = (sizes > _MAX_UNPACKED) & metric.has_product_form
    return np.where(is_packed, -(-sizes // ROW_TILE), 0)


def grouped_bytes(sizes: np.ndarray, width: int, metric: Metric) -> np.ndarray:
    """Return about what each of such groups takes on a GPU."""
    return 4 * sizes + tiles_of(sizes, metric) * ROW_TILE * (screen_row_bytes(width) + 4)


def plan_groups(search: GroupSearch, card: Card, overrides: Overrides, workspace: int) -> GroupPlan:
    """Plan a search within ``workspace`` bytes, or for one query at a time if that is too few."""
    card, k, steps = overrides.restrict(card), search.k, screen_steps(search.width)
    sample_tiles = min(search.max_tiles, math.isqrt(k * search.max_tiles) + 1)
    # A list has about a row for each tile of its sample. A group with under k minima lists all.
    capacity = min(max(4 * sample_tiles, 32 * k, 1024), ROW_TILE * search.max_tiles)
    minima = sample_tiles * _MINIMA_OF_A_TILE
    folds = max(64, min(minima, 1 << (5 * k).bit_length()))
    threshold = plan_select(k, 64 if folds <= 64 else 128, 4, card, room=folds)
    threads = select_threads(k, search.n_queries, card)
    finish = plan_select(k, 64 if threads == 128 and k <= 16 else threads, search.itemsize, card)
    spilled = max(threshold.spilled_bytes(4), finish.spilled_bytes(search.itemsize))
    each = max(8 * capacity, 4 * minima) + spilled + STEP_BYTES * steps + _BESIDE_A_QUERY
    longest = ceil_div(search.max_tiles, _SPAN)

    def room_for(batch: int) -> tuple[int, int]:
        """A group's queries begin one segment, and each further tile of queries another."""
        n_groups, n_more = min(batch, search.n_groups), ceil_div(batch, QUERY_TILE)
        spans = min(n_groups * longest, search.n_tiles // _SPAN + n_groups)
        return spans + n_more * longest, (n_groups + n_more) * bool(longest)

    batch = search.n_queries
    workspace -= 12 * search.n_groups + search.n_tiles * ROW_TILE // 8
    workspace -= QUERY_TILE * (STEP_BYTES * steps + 4) + 20 * 256
    while True:
        max_items, max_segments = room_for(batch)
        needed = batch * each + 2 * _ITEM_BYTES * max_items
        needed += _SLOT_BYTES * QUERY_TILE * max_segments
        if batch == 1 or needed <= workspace:
            break
        batch = even_batch(search.n_queries, min(batch * 7 // 8, workspace // each), 1)

    scan = plan_tiles(card, 1, _SPAN, steps)
    scan = scan._replace(blocks=min(card.multiprocessors, max_items), span=_SPAN)
    screen = ScreenPlan(
        batch=batch,
        sample_tiles=sample_tiles,
        sample_group=8,
        rank=k,
        folds=folds,
        list_capacity=capacity,
        part_tiles=0,
        caution=1.0,
        trusting=False,
        sample=scan,
        scan=scan,
        threshold=threshold,
        finish=finish,
    )
    return GroupPlan(screen, max_items, max_segments, _MAX_MEASURED * search.can_measure)
