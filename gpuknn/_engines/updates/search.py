"""Searches the live rows of a structure and its tail, or those of them that a filter allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..exact import knn, merge_found, prepare_index
from ..filters import Subset
from .changes import Changes

Search: TypeAlias = Callable[[Array], Found]


def check_values(backend: Backend, rows: Array, metric: Metric) -> None:
    """Raise `BadValueError` if the metric cannot take a value. This waits for the rows."""
    if metric.takes_distributions:
        prepare_index(backend, rows, metric)
    backend.check_finite(rows)


def search_allowed(
    backend: Backend,
    changes: Changes,
    metric: Metric,
    mask: Any | None,
    k: int,
    searcher: Callable[[int, Subset | None], Search],
) -> Search:
    """Return the search for the numbers of ``k`` rows, which pads if fewer are allowed.

    ``searcher`` gives the structure's own search, for as many of some slots as there are at most.
    """
    main, recent, tail = changes
    n_main, in_main = main.allowed(backend, mask)
    n_recent, in_tail = recent.allowed(backend, mask)
    search_main = searcher(min(k, n_main), in_main) if n_main else None

    def nothing(queries: Array) -> Found:
        shape, dtype = (len(queries), 0), metric.distance_dtype(queries.dtype)
        return backend.empty(shape, dtype), backend.empty(shape, np.int64)

    def search(queries: Array) -> Found:
        if search_main is None:
            check_values(backend, queries, metric)
            found = nothing(queries)
        else:
            distances, slots = search_main(queries)
            found = distances, main.renumbered(backend, slots)
        if tail is None or not n_recent:
            return found if n_main >= k else merge_found(backend, found, nothing(queries), 0, k)
        index = tail.index(backend, metric)
        newest = knn(backend, index, queries, min(k, n_recent), "exact", in_tail)
        return merge_found(backend, found, newest, recent.first, k)

    return search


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
