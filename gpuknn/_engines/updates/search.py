"""Searches the live rows of a structure and its tail, or those of them that a filter allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..exact import Search, check_values, knn, merge_found
from ..filters import Subset, name_rows
from ..groups import GroupedSearch
from .changes import Changes
from .exclusions import Answer, Which
from .labels import Tags
from .slots import Slots

Searcher: TypeAlias = Callable[[int, Subset | None, int | None], Search]
"""Gives the search for k of some slots, which has as many, and for so many queries or a batch."""


class Part(NamedTuple):
    """A structure or its tail, as a search sees it."""

    slots: Slots
    rows: Any | None
    is_resident: bool
    searcher: Searcher


class LiveSearch:
    """Gives the search, for any k, of the live rows that a call allows. It pads if they are fewer.

    The answers have ids, or else row numbers. Until then a row goes by its place: its slot in the
    structure or, after all those, in the tail. Places are in the order of the numbers.
    """

    def __init__(
        self,
        backend: Backend,
        changes: Changes,
        metric: Metric,
        structure: Part,
        mask: Any | None,
        included: np.ndarray | None,
        tags: Tags | None,
        by_number: bool,
    ) -> None:
        """``mask`` is over row numbers, ``included`` are ids, and each query has a tag."""
        self._backend, self._metric, self._tags = backend, metric, tags
        main, recent, tail = changes
        if included is not None:  # In order, they are also found much sooner.
            included = np.sort(included[included >= 0])
            included = included[np.diff(included, prepend=-1) != 0]
        parts = [structure]
        if tail is not None:

            def search_tail(k: int, allowed: Subset | None, _: int | None) -> Search:
                index = tail.index(backend, metric)
                return lambda queries: knn(backend, index, queries, k, "exact", allowed)

            parts.append(Part(recent, tail.rows, True, search_tail))
        self._parts = [(part, *part.slots.allowed(backend, mask, included)) for part in parts]
        self.n_allowed = sum(count for _, count, _ in self._parts)
        self._namings = main.naming(backend, by_number), recent.naming(backend, by_number)
        self._answers: dict[int, Answer] = {}

    @property
    def max_k(self) -> int:
        """The most rows that a search has been planned for."""
        return max(self._answers)

    def __call__(self, k: int) -> Answer:
        """Return the search for ``k`` rows."""
        if k not in self._answers:
            self._answers[k] = self._answer_for(k)
        return self._answers[k]

    def _answer_for(self, k: int) -> Answer:
        backend, metric, (main, recent) = self._backend, self._metric, self._namings
        first, second = [*(self._of_part(*part, k) for part in self._parts), None][:2]
        is_named = main.table is not None or recent.table is not None
        is_named |= self._tags is not None or (second is not None and recent.first != main.count)

        def nothing(queries: Array, _: Which) -> Found:
            shape, dtype = (len(queries), 0), metric.distance_dtype(queries.dtype)
            return backend.empty(shape, dtype), backend.empty(shape, np.int64)

        def answer(queries: Array, which: Which) -> Found:
            if first is None:
                check_values(backend, queries, metric)
            found = (first or nothing)(queries, which)
            if second is not None or found[1].shape[1] < k:
                newest = (second or nothing)(queries, which)
                found = merge_found(backend, found, newest, main.count, k)
            return (found[0], name_rows(backend, found[1], main, recent)) if is_named else found

        return answer

    def _of_part(self, part: Part, count: int, allowed: Subset | None, k: int) -> Answer | None:
        if not count:
            return None
        if self._tags is None:
            search = part.searcher(min(k, count), allowed, None)
            return lambda queries, _: search(queries)
        slots, rows, is_resident, searcher = part
        grouping, groups = slots.grouping, slots.groups_of(self._tags)
        grouped = GroupedSearch(
            self._backend,
            grouping,
            slots.count,
            rows,
            is_resident,
            self._metric,
            max(1, min(k, count, grouping.max_size)),
            allowed,
            searcher,
        )
        return lambda queries, which: grouped.search(queries, groups[which])


class Effort(NamedTuple):
    """What a structure does for one query."""

    kind: Literal["rows", "lists", "graph"]
    n_scored: int
    """The rows that it scores."""
    n_steps: int = 0
    """The lists that it probes, or the steps of its beam search."""


class _Rates(NamedTuple):
    """Microseconds for each value of a row, unless they say otherwise."""

    gather: float
    """To fetch and prepare it, for a search of the allowed rows alone."""
    prepare: float
    """The same, if all the rows are allowed."""
    gather_from_host: float
    read: dict[str, float]
    """To read or decode it, once for all the queries that score it."""
    score: dict[str, float]
    """To score it for a query."""
    step: dict[str, float]
    """For each of `Effort.n_steps`, however few the queries are."""
    setup: float
    """For a whole search of the allowed rows alone, beyond what any search takes."""


_GPU = _Rates(
    gather=1e-5,
    prepare=2.2e-6,
    gather_from_host=9e-5,
    read={"rows": 1.2e-6, "lists": 1e-6, "graph": 0.0},
    score={"rows": 3.5e-9, "lists": 2.5e-8, "graph": 3e-7},
    step={"rows": 0.0, "lists": 0.0, "graph": 1.5},
    setup=50.0,
)
_CPU = _Rates(
    gather=2e-3,
    prepare=2e-3,
    gather_from_host=2e-3,
    read={"rows": 5e-4, "lists": 4e-3, "graph": 0.0},
    score={"rows": 5e-5, "lists": 3e-4, "graph": 1.5e-3},
    step={"rows": 0.0, "lists": 200.0, "graph": 0.0},
    setup=0.0,
)
_MIN_WIDTH = 32
"""Narrower rows take about as long."""


def exact_is_cheaper(
    effort: Effort,
    shape: tuple[int, int],
    n_allowed: int,
    n_queries: int,
    *,
    on_gpu: bool,
    from_host: bool,
) -> bool:
    """Whether `knn_among` beats a search of the structure over rows of this shape."""
    rates, (n_rows, width) = _GPU if on_gpu else _CPU, shape
    width, scored = max(width, _MIN_WIDTH), n_queries * effort.n_scored
    gather = rates.gather if n_allowed < n_rows else rates.prepare
    gather = rates.gather_from_host if from_host else gather
    exact = rates.setup + width * n_allowed * (gather + n_queries * rates.score["rows"])
    values = min(scored, n_rows) * rates.read[effort.kind] + scored * rates.score[effort.kind]
    return exact <= effort.n_steps * rates.step[effort.kind] + width * values
