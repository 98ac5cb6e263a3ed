"""How the search of a graph widens, for a filter or for a query in doubt."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..filters import Subset
from ..index import GROWTH, Margin, Tier
from ..updates import Effort
from .ops import Beam, Graph

_SCORES_PER_EDGE = 80
"""The rows that an exact search scores in the time that a beam search takes to follow an edge."""
_MAX_CALIBRATED_WIDTH = 2048
"""A beam that fits the shared memory of any GPU, however many the rows are."""
_MIN_FIRST_ROOM = 128
_BEYOND_CALIBRATION = 1.25
"""Calibration counts a beam that outgrows `max_beam_width` as exact, so a wider one errs wide."""
_RISK = 1.5
"""What another attempt costs on average, since some queries outgrow it too."""


def max_beam_width(shape: tuple[int, int], k: int, itopk_size: int) -> int:
    """Return the width at which a beam search of these edges takes as long as an exact search."""
    n_rows, degree = shape
    even = min(n_rows // (_SCORES_PER_EDGE * max(degree, 1)), _MAX_CALIBRATED_WIDTH)
    return min(max(even, 4 * k + 96, 2 * itopk_size), n_rows)


def min_beam_width(shape: tuple[int, int], k: int, group_size: int) -> int:
    """Return a width with room for k groups of relatives, or a search would stick in the first."""
    return max(k, min(k * group_size, max_beam_width(shape, k, k) // 4))


def first_room(longest: int, usual: int) -> int:
    """Return the rows that a first beam has room for. More would slow the usual query on a GPU."""
    return min(max(GROWTH * usual, _MIN_FIRST_ROOM), longest)


def graph_tier(
    graph: Graph,
    shape: tuple[int, int],
    k: int,
    beam: Beam,
    margin: Margin,
    allowed: Subset | None,
    exact_is_cheaper: Callable[[Effort, int], bool],
) -> Tier:
    """A query whose margin outgrows its room gets more, for as long as that beats exact search."""

    def harder(n_queries: int) -> Tier | None:
        (n_rows, degree), longest = shape, max_beam_width(shape, k, beam.itopk_size)
        maximum, share = min(GROWTH * margin.maximum, n_rows), margin.share
        if 2 * margin.maximum <= longest:
            maximum = min(maximum, longest)
        else:
            share *= _BEYOND_CALIBRATION
        usual = min(2 * margin.maximum, maximum)
        n_steps = int(_RISK * usual)
        if exact_is_cheaper(Effort("graph", n_steps * degree, n_steps), n_queries):
            return None
        wider = Margin(share, maximum, usual)
        return graph_tier(graph, shape, k, beam, wider, allowed, exact_is_cheaper)

    return Tier(lambda queries: graph.attempt(queries, k, beam, margin, None, allowed), harder)


def widened_beam(itopk_size: int, n_rows: int, n_allowed: int) -> tuple[int, int]:
    """Return the beam width for as many allowed ones as usual, and the fewest to accept.

    The margin is for chance, since a query that falls short is searched exactly.
    """
    share = n_allowed / n_rows
    wider = round((itopk_size + 2 * math.sqrt(itopk_size * (1 - share))) / share)
    return min(wider, n_rows), min(3 * itopk_size // 4, n_allowed)
