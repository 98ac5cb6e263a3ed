"""The queries that an index's recall is measured with, and their true neighbours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.sampling import gather
from .calibration import Setting
from .recall import find_truths, without_own

_OTHERS_PER_FIRST = 0.35
"""Queries of each other kind for every one of kind 0, which must be measured more closely."""
_NEIGHBORS_FOR_EFFORT = 20_000


class Questions(NamedTuple):
    """Queries of one kind, on the host."""

    queries: np.ndarray
    own: np.ndarray | None = None
    """If they are rows of the index, their slots. Such a row is not its own neighbour."""
    hides_own: bool = False
    """Whether the search must not meet that row, rather than find it and have it struck out."""


class Answered(NamedTuple):
    """What a trial of some setting gives, on the host."""

    distances: np.ndarray | None
    """None if they are only estimates."""
    indices: np.ndarray
    passed_on: np.ndarray | None = None
    """Whether each query would go on to a search that finds all its neighbours."""
    efforts: np.ndarray | None = None


Trial: TypeAlias = Callable[[Array, int, int, Setting, np.ndarray | None], Answered]
"""Searches for k rows and some spare ones, with a slot or -1 to hide from each query, if given."""

Reach: TypeAlias = Callable[[Array, np.ndarray, int, Setting], np.ndarray]
"""Says which of each query's rows a search for k would meet, for an index that ranks exactly."""


class Exam:
    """Queries of several kinds, mixed so that any beginning of them has its share of each."""

    def __init__(
        self,
        backend: Backend,
        X: Any,
        dtypes: tuple[np.dtype, np.dtype],
        metric: Metric,
        questions: Sequence[Questions],
        counts: Mapping[int, int],
    ) -> None:
        """``dtypes`` are those of the rows ``X`` and of the queries. For each k, ``counts`` has the
        most queries of kind 0 to ask. Raises `BadValueError` if a query is not finite.
        """
        sizes = [len(each.queries) for each in questions]
        kinds = np.arange(len(sizes)).repeat(sizes)
        turns = np.concatenate([np.arange(size) for size in sizes])
        turns = np.where(kinds, turns / _OTHERS_PER_FIRST, turns)
        order = np.argsort(turns, kind="stable")
        ends = {k: int(turns[order].searchsorted(count)) for k, count in counts.items()}
        order = order[: max(ends.values())]

        own = [
            np.full(size, -1) if each.own is None else each.own
            for size, each in zip(sizes, questions, strict=True)
        ]
        self._backend, self._own = backend, np.concatenate(own)[order]
        is_hidden = np.array([each.hides_own for each in questions])[kinds[order]]
        has_own = self._own >= 0
        # Where no row is hidden, one search with a spare place serves every kind.
        self._has_spare = has_own & ~is_hidden | (has_own.any() and not is_hidden.any())
        queries = np.concatenate([each.queries for each in questions])
        self._queries = queries[order].astype(dtypes[1], copy=False)
        if (size := self._queries.nbytes) == share_of_limit(BATCH_SHARE, size):
            self._queries = backend.asarray(self._queries, dtypes[1])  # Else they stay on the host.
        own_slots = self._own if has_own.any() else None
        self._truths = find_truths(backend, X, dtypes[0], metric, self._queries, own_slots, ends)
        self.kinds = {k: kinds[order[:end]] for k, end in ends.items()}
        """For each k, the kind of each of its queries."""

    def recalls(self, trial: Trial, k: int, setting: Setting, places: np.ndarray) -> np.ndarray:
        """Return the recalls of the queries at these places."""
        recalls = np.empty(len(places))
        has_spare = self._has_spare[places]
        for part in (has_spare, ~has_spare):
            if part.any():
                distances, indices, passed_on, _ = self._ask(trial, k, setting, places[part])
                found = self._truths[k].recalls(distances, indices, places[part])
                recalls[part] = found if passed_on is None else np.where(passed_on, 1, found)
        return recalls

    def reached(self, reach: Reach, k: int, setting: Setting, places: np.ndarray) -> np.ndarray:
        """As `recalls`, with no search."""
        queries = gather(self._backend, self._queries, places, self._queries.dtype)
        truth, spare = self._truths[k], int(self._has_spare.any())
        return truth.share_among(reach(queries, truth.indices[places], k + spare, setting), places)

    def efforts(self, trial: Trial, k: int, setting: Setting) -> np.ndarray:
        """Return what the queries of kind 0 take at a setting that has a margin."""
        places = np.flatnonzero(self.kinds[k] == 0)[: max(_NEIGHBORS_FOR_EFFORT // k, 32)]
        efforts = self._ask(trial, k, setting, places).efforts
        assert efforts is not None
        return efforts

    def _ask(self, trial: Trial, k: int, setting: Setting, places: np.ndarray) -> Answered:
        """Either all these queries have a spare place for their own rows, or none has."""
        hides_own = not self._has_spare[places[0]]
        width, dtype, parts = self._queries.shape[1], self._queries.dtype, []
        size = batch_size(len(places), query_bytes(width, dtype, k))
        for some in np.split(places, range(size, len(places), size)):
            queries = gather(self._backend, self._queries, some, dtype)
            parts.append(ask(trial, queries, k, setting, self._own[some], hides_own))
        fields = zip(*parts, strict=True)
        return Answered._make(None if each[0] is None else np.concatenate(each) for each in fields)


def ask(
    trial: Trial, queries: Array, k: int, setting: Setting, own: np.ndarray, hides_own: bool
) -> Answered:
    """Try a setting on queries that must not get their ``own`` slots: see `Questions`."""
    if hides_own:
        return trial(queries, k, 0, setting, own if (own >= 0).any() else None)
    distances, indices, *rest = trial(queries, k, 1, setting, None)
    kept, indices = without_own(indices if distances is None else distances, indices, own)
    return Answered(None if distances is None else kept, indices, *rest)


def others_for(count: int) -> int:
    """Return how many queries of each other kind go with so many of kind 0."""
    return max(1, round(count * _OTHERS_PER_FIRST))
