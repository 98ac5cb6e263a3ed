"""Plans for what a screen multiplies: int8 is twice as fast as fp16, but lets more rows through."""

from __future__ import annotations

import functools

from ...._core.base.types import Metric
from ...._core.device.card import Overrides
from ...._core.tile import Operand, screen_row_bytes
from .search import Screening, Search, query_cycles

_MAX_INTEGER_WIDTH = 1 << 16
"""Beyond it, a sum could overflow 32 bits."""
_MIN_TRIAL_VALUES = 1 << 25
"""Fewer rows are scanned in less time than a trial takes."""
_MIN_TRIAL_ROWS = 1 << 14
_MIN_TRIAL_QUERIES = 2048
_LEAST_EXCESS = 1.2
_PACKED_BYTES_PER_CYCLE = 8

TRIAL_QUERIES, TRIAL_K = 256, 10
USUAL_QUERIES = 10_000
"""What a screen is chosen for, if it is kept for later."""


def plan_operand(search: Search, element: str, metric: Metric, overrides: Overrides) -> Operand:
    """Choose the operand type to try first, for rows of this `Element`."""
    if metric.takes_bits:
        return "bits"
    if overrides.operand == "float16" or search.width > _MAX_INTEGER_WIDTH:
        return "float16"
    if element in ("int8", "uint8") and metric.name != "correlation":
        return "int8" if element == "int8" else "uint8"
    hopeful = search._replace(screening=Screening("rounded", excess=_LEAST_EXCESS))
    may_pay = is_worth_a_trial(search) and beats_float16(hopeful, "packed")
    return "rounded" if overrides.operand or may_pay else "float16"


def is_worth_a_trial(search: Search) -> bool:
    """Whether to count what an integer screen lists for some of its own rows."""
    is_large = (
        search.n_rows * search.width >= _MIN_TRIAL_VALUES and search.n_rows >= _MIN_TRIAL_ROWS
    )
    return is_large and search.n_queries >= _MIN_TRIAL_QUERIES


@functools.lru_cache(maxsize=256)
def beats_float16(search: Search, storage: str) -> bool:
    """Whether a search's integer screen is the faster, if fp16 would have this storage."""
    halves = query_cycles(search._replace(screening=Screening()))
    integers = query_cycles(search) + search.screening.overflows * halves
    packing = search.n_rows * 3 * screen_row_bytes(search.width) / _PACKED_BYTES_PER_CYCLE
    return integers <= halves + (packing / search.n_queries if storage == "none" else 0)
