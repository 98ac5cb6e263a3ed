"""Gives each query of an index the effort that it needs, up to an exact search.

A first attempt answers nearly all of them, within a margin that suits each. Those that it doubts
are tried again with more room, and those that would take longer than an exact search get one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backends.protocol import (
    DECLINED,
    DOUBTFUL,
    Array,
    Attempt,
    Backend,
    Beam,
    Found,
    Graph,
    Lists,
    Margin,
    Metric,
    Subset,
)
from .batches import batch_size, query_bytes
from .filtering import Effort, Search
from .pacing import max_exact_queries

BLUR = 0.4
"""The ``blur`` of `Lists.attempt`, below which candidates are little better than a random draw."""

_GROWTH = 4
_MORE_CANDIDATE_ROUNDS = 2
_SPARED_SHARE = 1 / 8
"""Of the recall that a target gives up, the share of a GPU's batch that may stay doubtful."""

_LISTS_PER_EXACT_SEARCH = 3
_MIN_DECLINED_LISTS = 48
_SCORES_PER_EDGE = 80
"""The rows that an exact search scores in the time that a walk takes to follow an edge."""
_MIN_FIRST_ROOM = 128
_BEYOND_CALIBRATION = 1.25
"""Calibration counts a walk that outgrows `max_beam_width` as exact, so a longer one errs wide."""


class Tier(NamedTuple):
    """A way to search, and what comes after it."""

    attempt: Callable[[Array], Attempt]
    harder: Callable[[int], Tier | None]
    """Gives the tier for so many doubtful queries, or None for an exact search."""


class Exact(NamedTuple):
    """The exact search of an index's allowed rows."""

    backend: Backend
    vectors: Array
    metric: Metric
    k: int
    allowed: Subset | None

    def search(self, queries: Array) -> Found:
        """Answer finite queries."""
        return self.backend.knn_among(self.vectors, self.metric, queries, self.k, self.allowed)


def escalating(tier: Tier, exact: Exact, target: float) -> Search:
    """Return the search that begins with this tier."""
    # One more pass costs a GPU as much as thousands of queries do, however few it is for.
    share = 0 if exact.backend.name == "cpu" else (1 - target) * _SPARED_SHARE
    return lambda queries: _settle(tier, exact, int(share * len(queries)), queries)


def _settle(tier: Tier, exact: Exact, n_spared: int, queries: Array) -> Found:
    distances, indices, verdicts, _ = tier.attempt(queries)
    if verdicts is None:
        return distances, indices
    found = distances, indices
    declined, doubtful = np.flatnonzero(verdicts == DECLINED), np.flatnonzero(verdicts == DOUBTFUL)
    if len(doubtful) > (0 if len(declined) else n_spared):
        if (harder := tier.harder(len(doubtful))) is None:
            declined = np.concatenate([declined, doubtful])
        else:
            _again(
                lambda rest: _settle(harder, exact, n_spared, rest), exact, queries, doubtful, found
            )
    if len(declined):
        _again(exact.search, exact, queries, declined, found)
    return found


def _again(search: Search, exact: Exact, queries: Array, places: np.ndarray, found: Found) -> None:
    """Replace the answers to some of the queries."""
    backend, width = exact.backend, queries.shape[1]
    size = batch_size(len(places), query_bytes(width, queries.dtype, 3 * exact.k))
    size = min(size, max_exact_queries(backend, exact.vectors.shape, exact.metric))
    for first in range(0, len(places), size):
        batch = places[first : first + size]
        for array, values in zip(found, search(backend.take(queries, batch)), strict=True):
            backend.put(array, batch, values)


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
    rounds: int = _MORE_CANDIDATE_ROUNDS,
) -> Tier:
    """A query that the codes leave in doubt gets more candidates, of ``n_rows`` allowed ones."""
    if n_candidates is not None and n_candidates >= n_rows:
        n_candidates, blur = n_rows, 0.0

    def attempt(queries: Array) -> Attempt:
        return lists.attempt(queries, k, n_probes, n_candidates, margin, blur, allowed)

    def harder(_: int) -> Tier | None:
        if not rounds or n_candidates is None:
            return None
        more = _GROWTH * n_candidates
        return list_tier(lists, k, n_probes, more, margin, blur, allowed, n_rows, rounds - 1)

    return Tier(attempt, harder)


def max_beam_width(shape: tuple[int, int], k: int, itopk_size: int) -> int:
    """Return the rows in hand with which a walk of these edges takes as long as an exact search."""
    n_rows, degree = shape
    even = n_rows // (_SCORES_PER_EDGE * max(degree, 1))
    return min(max(even, 4 * k + 96, 2 * itopk_size), n_rows)


def first_room(longest: int, usual: int) -> int:
    """Return the rows that a first walk has room for. More would slow the usual query on a GPU."""
    return min(max(_GROWTH * usual, _MIN_FIRST_ROOM), longest)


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
        maximum, share = min(_GROWTH * margin.maximum, n_rows), margin.share
        if 2 * margin.maximum <= longest:
            maximum = min(maximum, longest)
        else:
            share *= _BEYOND_CALIBRATION
        usual = min(2 * margin.maximum, maximum)
        if exact_is_cheaper(Effort("graph", usual * degree, usual), n_queries):
            return None
        wider = Margin(share, maximum, usual)
        return graph_tier(graph, shape, k, beam, wider, allowed, exact_is_cheaper)

    return Tier(lambda queries: graph.attempt(queries, k, beam, margin, None, allowed), harder)
