"""Gives each query of an index the effort that it needs, up to an exact search.

A first attempt answers nearly all of them, within a margin that suits each. Those that it doubts
are tried again with more room, and those that would take longer than an exact search get one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import max_exact_queries
from ..exact import answer_again, knn_among
from ..filters import Subset
from ..updates import Search
from .margins import DECLINED, DOUBTFUL, Attempt

GROWTH = 4
_SPARED_SHARE = 1 / 8
"""Of the recall that a target gives up, the share of a GPU's batch that may stay doubtful."""


class Tier(NamedTuple):
    """A way to search, and what comes after it."""

    attempt: Callable[[Array], Attempt]
    harder: Callable[[int], Tier | None]
    """Gives the tier for so many doubtful queries, or None for an exact search."""
    unbounded: Callable[[Array], Attempt] | None = None
    """An attempt that declines nothing. For a few queries it beats a pass over all the rows."""


class Exact(NamedTuple):
    """The exact search of an index's allowed rows."""

    backend: Backend
    vectors: Array
    metric: Metric
    k: int
    allowed: Subset | None

    def search(self, queries: Array) -> Found:
        """Answer finite queries."""
        return knn_among(self.backend, self.vectors, self.metric, queries, self.k, self.allowed)


def escalating(tier: Tier, exact: Exact, target: float) -> Search:
    """Return the search that begins with this tier."""
    # One more pass costs a GPU as much as thousands of queries do, however few it is for.
    share = 0 if exact.backend.name == "cpu" else (1 - target) * _SPARED_SHARE
    return lambda queries: _settle(tier, exact, int(share * len(queries)), queries)


def _settle(tier: Tier, exact: Exact, n_spared: int, queries: Array) -> Found:
    distances, indices, verdicts, _ = tier.attempt(queries)
    if verdicts is None or (np.count_nonzero(verdicts) <= n_spared and verdicts.max() < DECLINED):
        return distances, indices
    found = distances, indices
    declined, doubtful = np.flatnonzero(verdicts == DECLINED), np.flatnonzero(verdicts == DOUBTFUL)
    if tier.unbounded is not None and 0 < len(declined) <= n_spared - len(doubtful):
        unbounded = tier.unbounded
        _again(lambda rest: unbounded(rest)[:2], exact, queries, declined, found)
        return found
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
        answer_again(backend, search, queries, places[first : first + size], found)
