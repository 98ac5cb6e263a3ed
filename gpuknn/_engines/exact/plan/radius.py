"""Plans for radius search: see cuda/exact/radius.cu."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...._core.device.card import Card, Overrides
from ...._core.tile import ROW_TILE, ceil_div
from .search import (
    ScreenPlan,
    Search,
    SelectPlan,
    even_batch,
    list_capacity,
    plan_batch,
    plan_pass,
    worth_screening,
)

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 32
_SHORT_RUN = 1024
_NO_SELECTION = SelectPlan(0, 0, True)


class RadiusPlan(NamedTuple):
    """How a batch of queries finds the rows within a radius."""

    route: Literal["tree", "screen", "direct"]
    batch: int
    splits: int = 1
    """The blocks that share a query's rows."""
    screen: ScreenPlan | None = None


def plan_radius(search: Search, card: Card, overrides: Overrides, workspace: int) -> RadiusPlan:
    """Plan within ``workspace`` bytes, or for one query at a time. ``search.k`` plays no part.

    A screen leaves the queries whose lists overflow to the next ``attempt``, as in `plan_search`.
    """
    card = overrides.restrict(card)
    structure = None if overrides.search == "direct" else search.structure
    if structure == "tree":
        return RadiusPlan("tree", search.n_queries)

    def splits(batch: int, longest: int) -> int:
        blocks = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors, batch)
        return max(1, min(blocks, longest // _THREADS))

    if structure is None or search.attempt > 1 or not (overrides.search or worth_screening(search)):
        batch = even_batch(search.n_queries, workspace // (search.n_rows * search.itemsize), 64)
        return RadiusPlan("direct", batch, splits(batch, search.n_rows // 4))

    capacity = min(list_capacity(search, workspace), search.n_rows)
    batch, part_tiles = plan_batch(search, 8 * capacity, workspace)
    scan = plan_pass(search, card, batch, ceil_div(search.n_rows, ROW_TILE), part_tiles)
    screen = ScreenPlan(
        batch=batch,
        sample_tiles=0,
        sample_group=ROW_TILE,
        rank=0,
        folds=0,
        list_capacity=capacity,
        part_tiles=part_tiles,
        caution=1.0,
        trusting=False,
        sample=scan,
        scan=scan,
        threshold=_NO_SELECTION,
        finish=_NO_SELECTION,
    )
    return RadiusPlan("screen", batch, splits(batch, capacity), screen)


def plan_sorts(itemsize: int, card: Card, overrides: Overrides) -> tuple[SelectPlan, SelectPlan]:
    """Return how the runs that fit the first's capacity are sorted, and how the longer ones are."""
    maximum = overrides.restrict(card).shared_memory // (2 * itemsize)
    return SelectPlan(128, _SHORT_RUN, True), SelectPlan(1024, maximum, True)
