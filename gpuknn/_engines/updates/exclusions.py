"""Searches without some rows for each query: it finds more, and drops those."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core.base.types import Array, Found
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.interchange import on_host
from ..exact import answer_again
from ..filters import drop_excluded

Which: TypeAlias = slice | np.ndarray
"""The places of some queries among all those of a call."""
Answer: TypeAlias = Callable[[Array, Which], Found]

FIRST_DEPTH, _GROWTH = 128, 4
"""The excluded rows that a first search makes room for. Few queries have more near them."""
_AMPLE = 2
"""The rows that a search finds for each of the first k that it may drop. An index misses more of an
answer's last rows than of its first, so those that are left should not be the last."""


class Exclusions(NamedTuple):
    """The ids that each query may not return."""

    ids: Any
    """int64, as a column: NumPy's or CuPy's."""
    ranges: np.ndarray
    """For each query, where its ids begin and end."""

    @classmethod
    def of(cls, ids: Any, starts: np.ndarray) -> Exclusions:
        """Return those in which each query's ids end where the next one's start."""
        return cls(ids.reshape(-1, 1), np.stack([starts[:-1], starts[1:]], axis=1, dtype=np.int64))

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, on the host, all the queries' ids, and whose each is."""
        lengths = self.ranges[:, 1] - self.ranges[:, 0]
        queries = np.arange(len(lengths)).repeat(lengths)
        places = np.arange(len(queries)) + (self.ranges[:, 1] - lengths.cumsum())[queries]
        return on_host(self.ids)[places, 0], queries

    def longest(self, which: Which) -> int:
        """Return the most ids that one of some queries has."""
        ranges = self.ranges[which]
        return int((ranges[:, 1] - ranges[:, 0]).max())


class Excluding:
    """Gives the search for any k that leaves out the ``excluded``, from one that does not."""

    def __init__(
        self,
        backend: Backend,
        answer_for: Callable[[int], Answer],
        excluded: Exclusions,
        n_rows: int,
    ) -> None:
        """No query can find more than ``n_rows``."""
        self._backend, self._answer_for = backend, answer_for
        self._excluded = excluded._replace(ids=backend.asarray(excluded.ids, np.int64))
        self._n_rows = n_rows
        self.longest = excluded.longest(slice(None))

    def __call__(self, k: int) -> Answer:
        """Plan the first search now, so that its needs are known before the queries are cut up."""
        self._answer_for(self._wanted(k, depth := min(self.longest, FIRST_DEPTH)))
        return partial(self._answer, k, depth)

    def _wanted(self, k: int, depth: int) -> int:
        return max(k, min(k + max(depth, _AMPLE * min(depth, k)), self._n_rows))

    def _answer(self, k: int, depth: int, queries: Array, which: Which) -> Found:
        backend, (ids, ranges), wanted = self._backend, self._excluded, self._wanted(k, depth)
        found = self._answer_for(wanted)(queries, which)
        found, skipped = drop_excluded(backend, found, ids, ranges[which], k)
        if depth >= self.longest or wanted >= self._n_rows:
            return found
        again = np.flatnonzero(backend.to_numpy(skipped) > depth)
        if len(again):
            numbers = np.arange(*which.indices(len(ranges))) if isinstance(which, slice) else which
            depth = min(_GROWTH * depth, self._excluded.longest(numbers[again]))
            each = query_bytes(queries.shape[1], queries.dtype, 3 * self._wanted(k, depth))
            size = batch_size(len(again), each)
            for places in np.split(again, range(size, len(again), size)):
                deeper = partial(self._answer, k, depth, which=numbers[places])
                answer_again(backend, deeper, queries, places, found)
        return found
