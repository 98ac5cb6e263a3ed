"""How the search of an inverted file widens, for a filter or for a query in doubt."""

from __future__ import annotations

import math

from ..._core.base.types import Array
from ..filters import Subset
from ..index import GROWTH, Attempt, Margin, Tier
from .ops import Lists

BLUR = 1.6
"""The ``blur`` of `Lists.attempt`, below which the candidates may well lack some neighbours."""
SCALAR_BLUR = 0.7
"""Likewise with ``deviations``, which are larger than the noise that is measured."""
_MORE_CANDIDATE_ROUNDS = 2
_LISTS_PER_EXACT_SEARCH = 3
_MIN_DECLINED_LISTS = 48


def max_probes(n_lists: int) -> int:
    """Return the lists that take about as long to scan as an exact search takes."""
    return min(max(n_lists // _LISTS_PER_EXACT_SEARCH, _MIN_DECLINED_LISTS), n_lists)


def list_tier(
    lists: Lists,
    k: int,
    n_probes: int,
    n_candidates: int | None,
    margin: Margin,
    blur: float,
    allowed: Subset | None,
    n_rows: int,
    deviations: float = 0.0,
    rounds: int = _MORE_CANDIDATE_ROUNDS,
) -> Tier:
    """A query that the codes leave in doubt gets more candidates, of ``n_rows`` allowed ones."""
    if n_candidates is not None and n_candidates >= n_rows:
        n_candidates, blur = n_rows, 0.0

    def attempt(queries: Array, margin: Margin = margin) -> Attempt:
        return lists.attempt(queries, k, n_probes, n_candidates, margin, blur, allowed, deviations)

    def unbounded(queries: Array) -> Attempt:
        return attempt(queries, margin._replace(maximum=len(lists.sizes), usual=margin.maximum))

    def harder(_: int) -> Tier | None:
        if not rounds or n_candidates is None:
            return None
        more = GROWTH * n_candidates
        return list_tier(
            lists, k, n_probes, more, margin, blur, allowed, n_rows, deviations, rounds - 1
        )

    return Tier(attempt, harder, unbounded)


def widened_scan(
    n_probes: int, n_candidates: int | None, n_lists: int, n_rows: int, n_allowed: int
) -> tuple[int, int | None, int]:
    """Return the lists to probe, the rows to measure, and the fewest allowed ones to accept.

    A query far from the allowed rows is harder, as their distances differ less. So there is a
    margin, which grows to a factor of 2 until as many rows are excluded as a query usually scans.
    """
    margin = 1 + min(1.0, (n_rows - n_allowed) * n_lists / (n_probes * n_rows))
    wider = math.ceil(n_probes * margin * n_rows / n_allowed - 0.1)
    wider = min(wider, n_lists)
    if n_candidates is not None:
        n_candidates = min(round(n_candidates * margin), n_allowed)
    return wider, n_candidates, 3 * wider * n_allowed // (4 * n_lists)
