"""Plans for an exact search of some of the rows."""

from __future__ import annotations

from typing import NamedTuple

from ...._core.base.types import Metric
from ...._core.device.card import Overrides
from ...._core.tile import ROW_TILE, screen_row_bytes
from .search import Search, even_batch, worth_screening

# In the time that one query takes to scan one row, which memory sets.
_QUERIES_PER_SCAN = 220
"""The queries whose products take as long."""
_PACKING_COST = 4
_PACKING_LAUNCHES = 2e7
"""For rows one wide."""


class Filtered(NamedTuple):
    """The shape of such a search."""

    n_queries: int
    n_allowed: int
    width: int
    k: int


def plan_masks(search: Filtered, n_rows: int, overrides: Overrides) -> bool:
    """Whether to scan all the rows under a mask, rather than pack the allowed ones afresh."""
    if overrides.search is not None:
        return overrides.search == "screen"
    if not _is_screened(search):
        return False
    scan = max(1.0, search.n_queries / _QUERIES_PER_SCAN)
    packed = search.n_allowed * (scan + _PACKING_COST) + _PACKING_LAUNCHES / (search.width + 16)
    return n_rows * scan <= packed


def plan_packs(search: Filtered, metric: Metric, overrides: Overrides) -> bool:
    """Whether rows that have no index are worth a screen, for one search."""
    screened = overrides.search == "screen" if overrides.search else _is_screened(search)
    return screened and (metric.has_product_form or metric.takes_bits)


def plan_part(search: Filtered, metric: Metric, overrides: Overrides, room: int) -> int:
    """Return how many such rows to search at a time, with ``room`` bytes for that copy."""
    if not plan_packs(search, metric, overrides):
        return search.n_allowed
    maximum = room // (
        screen_row_bytes(search.width, "bits" if metric.takes_bits else "float16") + 16
    )
    return even_batch(search.n_allowed, max(maximum, ROW_TILE), ROW_TILE)


def _is_screened(search: Filtered) -> bool:
    return worth_screening(Search(*search, itemsize=4, structure="screen"))
