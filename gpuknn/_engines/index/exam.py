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
from .calibration import MARGIN, MARGIN_UNIT, Calibration, Measure, Setting, Tunable, calibrate
from .recall import SAMPLED_NEIGHBORS, Truth, find_truths, sample_truth, without_own

_OTHERS_PER_FIRST = 0.35
"""Queries of each other kind for every one of kind 0, which must be measured more closely."""
_NEIGHBORS_FOR_EFFORT = 20_000

_FIRST_SHARE, _LATER_ROUNDS = 0.4, 2
"""An exam with a limit spreads this share of it over all the kinds, and the rest in rounds."""
_CLOSE = 0.015
"""Those go to the kind with the least recall to spare and, for the first k, any this near it."""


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

Reach: TypeAlias = Callable[[Array, np.ndarray, int], np.ndarray]
"""Gives the least share of a margin at which a search for k meets each of a query's rows."""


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
        limit: int | None = None,
    ) -> None:
        """``dtypes`` are those of the rows ``X`` and of the queries. For each k, ``counts`` has the
        most queries of kind 0 to ask. With a ``limit`` on those of all kinds, `calibrate` chooses
        which are asked, and only `reached` can measure them. Raises `BadValueError` if a query is
        not finite.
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
        self._queries = np.empty((len(order), questions[0].queries.shape[1]), dtypes[1])
        for kind, each in enumerate(questions):
            places = np.flatnonzero(kinds[order] == kind)  # They go to a kind's first queries.
            self._queries[places] = each.queries[: len(places)]
        if (size := self._queries.nbytes) == share_of_limit(BATCH_SHARE, size):
            self._queries = backend.asarray(self._queries, dtypes[1])  # Else they stay on the host.
        self._searched = backend, X, dtypes[0], metric
        self._all_kinds, self._ends = kinds[order], ends

        self._limit = limit if limit is not None and limit < len(order) else None
        count = len(order)
        if self._limit is not None:
            count = max(round(_FIRST_SHARE * self._limit), len(sizes))
        self._asked = {k: np.arange(min(end, count)) for k, end in ends.items()}
        """For each k, the numbers of the queries at its places."""
        self.kinds = {k: self._all_kinds[asked] for k, asked in self._asked.items()}
        """For each k, the kind of each of its queries."""
        self._truths = self._truths_of(slice(count), {k: min(n, count) for k, n in ends.items()})
        self._reaches: dict[int, np.ndarray] = {}

    def calibrate(
        self, tunables_for: Callable[[int], Mapping[str, Tunable]], measure: Measure, target: float
    ) -> Calibration:
        """See `calibrate`. What is left of a limit goes to the kinds that decide the settings."""
        if self._limit is None:
            return calibrate(self.kinds, tunables_for, measure, target)
        # Nearer rows are as a rule easier to find. A few queries can show an exception, but cannot
        # prove the rule, so a smaller k than the first gets no more, and no allowance for chance.
        first = next(iter(self._ends))
        ends = {k: end for k, end in self._ends.items() if k >= first}
        for n_rounds in range(_LATER_ROUNDS, -1, -1):
            unasked = {
                k: 1 - np.bincount(self.kinds[k]) / np.bincount(self._all_kinds[:end])
                for k, end in ends.items()
            }
            found = calibrate(self.kinds, tunables_for, measure, target, unasked)
            is_wanted, asked = np.zeros(len(self._own), bool), self._asked[first]
            for k, end in ends.items():
                is_close = found.room[k] <= found.room[k].min() + _CLOSE * (k == first)
                is_wanted[:end] |= is_close[self._all_kinds[:end]]
            is_wanted[asked] = False
            count = n_rounds and (self._limit - len(asked)) // n_rounds
            if not len(more := np.flatnonzero(is_wanted)[:count]):
                break
            self._extend(more, ends)
        return found

    def _extend(self, more: np.ndarray, ends: dict[int, int]) -> None:
        """Also ask the queries with these numbers, which ascend, for each k up to its end."""
        counts = {k: int(more.searchsorted(end)) for k, end in ends.items() if more[0] < end}
        for k, truth in self._truths_of(more, counts).items():
            self._asked[k] = np.append(self._asked[k], more[: counts[k]])
            self.kinds[k] = self._all_kinds[self._asked[k]]
            self._truths[k] = self._truths[k].followed_by(truth)

    def _truths_of(self, numbers: slice | np.ndarray, counts: dict[int, int]) -> dict[int, Truth]:
        queries = self._queries[numbers] if isinstance(numbers, slice) else self._take(numbers)
        own = self._own[numbers] if (self._own >= 0).any() else None
        truths = {
            k: sample_truth(*self._searched, queries[:n], None if own is None else own[:n], k)
            for k, n in counts.items()
            if self._limit is not None and k > 3 * SAMPLED_NEIGHBORS
        }
        if rest := {k: n for k, n in counts.items() if k not in truths}:
            truths |= find_truths(*self._searched, queries, own, rest)
        return truths

    def _take(self, numbers: np.ndarray) -> Array:
        return gather(self._backend, self._queries, numbers, self._queries.dtype)

    def recalls(self, trial: Trial, k: int, setting: Setting, places: np.ndarray) -> np.ndarray:
        """Return the recalls of the queries at these places."""
        recalls = np.empty(len(places))
        has_spare = self._has_spare[self._asked[k][places]]
        for part in (has_spare, ~has_spare):
            if part.any():
                distances, indices, passed_on, _ = self._ask(trial, k, setting, places[part])
                found = self._truths[k].recalls(distances, indices, places[part])
                recalls[part] = found if passed_on is None else np.where(passed_on, 1, found)
        return recalls

    def reached(self, reach: Reach, k: int, setting: Setting, places: np.ndarray) -> np.ndarray:
        """As `recalls`, with no search, for an index that ranks exactly the rows that it meets."""
        truth, known = self._truths[k], self._reaches.get(k)
        if (done := 0 if known is None else len(known)) < len(truth.indices):
            queries, spare = self._take(self._asked[k][done:]), int(self._has_spare.any())
            more = reach(queries, truth.indices[done:], k + spare)
            more[~truth.are_near(slice(done, None))] = np.inf
            self._reaches[k] = more if known is None else np.vstack([known, more])
        is_met = self._reaches[k][places] <= setting[MARGIN] * MARGIN_UNIT
        return np.count_nonzero(is_met, axis=1).clip(max=truth.k) / truth.k

    def efforts(self, trial: Trial, k: int, setting: Setting) -> np.ndarray:
        """Return what the queries of kind 0 take at a setting that has a margin."""
        efforts = self._ask(trial, k, setting, self._usual_places(k)).efforts
        assert efforts is not None
        return efforts

    def usual_queries(self, k: int) -> Array:
        """Return the queries that `efforts` asks."""
        return self._take(self._asked[k][self._usual_places(k)])

    def _usual_places(self, k: int) -> np.ndarray:
        return np.flatnonzero(self.kinds[k] == 0)[: max(_NEIGHBORS_FOR_EFFORT // k, 32)]

    def _ask(self, trial: Trial, k: int, setting: Setting, places: np.ndarray) -> Answered:
        """Either all these queries have a spare place for their own rows, or none has."""
        numbers = self._asked[k][places]
        hides_own = not self._has_spare[numbers[0]]
        width, dtype, parts = self._queries.shape[1], self._queries.dtype, []
        size = batch_size(len(places), query_bytes(width, dtype, k))
        for some in np.split(numbers, range(size, len(places), size)):
            parts.append(ask(trial, self._take(some), k, setting, self._own[some], hides_own))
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
