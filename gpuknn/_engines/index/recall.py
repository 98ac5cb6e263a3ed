"""Measures the recall of an approximate search against the exact one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, needs_no_copy, query_bytes, stream_batches
from ..._core.rows.pacing import max_exact_queries
from ..._core.rows.sampling import RowSampler, gather
from ..exact import knn_among, search_in_batches

SAMPLED_NEIGHBORS = 32
_TIE = 4
"""Distances this many rounding errors apart are equal."""


class Truth(NamedTuple):
    """Some queries' nearest rows, on the host: ``k``, and more that may tie with the last."""

    k: int
    distances: np.ndarray
    indices: np.ndarray

    def recalls(
        self, distances: np.ndarray | None, indices: np.ndarray, places: Any = slice(None)
    ) -> np.ndarray:
        """Return the share of each answer that is no farther than the query's k-th neighbour.

        The answers are to the queries at ``places``. Without true ``distances``, the rows are
        looked up among the nearest.
        """
        limits = self._limits(places)
        if distances is not None:
            return (distances <= limits).mean(axis=1)
        wanted = np.where(self.distances[places] <= limits, self.indices[places], -1)
        both = np.sort(np.hstack([wanted, indices]), axis=1)
        return ((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0)).sum(axis=1) / self.k

    def followed_by(self, other: Truth) -> Truth:
        """Return these queries' rows, and then those of some more."""
        return Truth(self.k, *map(np.vstack, zip(self[1:], other[1:], strict=True)))

    def are_near(self, places: Any) -> np.ndarray:
        """Mark those of these queries' rows that are no farther than the k-th."""
        return self.distances[places] <= self._limits(places)

    def _limits(self, places: Any) -> np.ndarray:
        last = self.distances[places, self.k - 1 : self.k]
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            return np.fmax(last, last + _TIE * np.finfo(last.dtype).eps * np.abs(last))

    def misses(self, distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Count the nearest rows that each answer lacks, though they beat its last entry.

        The answers may be from more rows than these were found among.
        """
        is_nearer = self.distances[:, : self.k] < distances[:, -1:]
        is_found = (self.indices[:, : self.k, None] == indices[:, None, :]).any(axis=2)
        return (is_nearer & ~is_found).sum(axis=1)


def find_truths(
    backend: Backend,
    X: Any,
    dtype: np.dtype,
    metric: Metric,
    queries: Array,
    own: np.ndarray | None,
    counts: Mapping[int, int],
) -> dict[int, Truth]:
    """Search a finite ``X`` as ``dtype``: for each k, with the first ``counts[k]`` queries.

    ``own`` has the number of each query that is a row of ``X``, and -1 for any other. Such a query
    does not find itself.
    """
    # A query is searched once, for the most neighbours that any level wants of it.
    groups, first = [], 0
    for k in sorted(counts, reverse=True):
        if counts[k] > first:
            groups.append(_Nearest(queries[first : counts[k]], _kept(k)))
            first = counts[k]
    # Merging on the host takes longer than searching does, so resident rows are not cut.
    is_resident = backend.name != "cpu" and needs_no_copy(X, dtype)
    whole = [(slice(0, None), backend.asarray(X, dtype))] if is_resident else None
    for batch, rows in whole or stream_batches(backend, X, dtype, "finding true neighbours"):
        for group in groups:
            group.add(*_search(backend, rows, metric, group.queries, group.k), batch.start)
    truths = {}
    for k, count in counts.items():
        parts = [group.merged() for group in groups if group.k >= _kept(k)]
        distances, indices = (
            np.vstack([each[:, : _kept(k)] for each in arrays])[:count]
            for arrays in zip(*parts, strict=True)
        )
        if own is not None:
            distances, indices = without_own(distances, indices, own[:count])
        truths[k] = Truth(k, distances, indices)
    return truths


def sample_truth(
    backend: Backend,
    X: Any,
    dtype: np.dtype,
    metric: Metric,
    queries: Array,
    own: np.ndarray | None,
    k: int,
) -> Truth:
    """As `find_truths`, but for about `SAMPLED_NEIGHBORS` of each query's ``k`` nearest rows.

    They are its nearest in an even sample of the rows, which takes far less time to search.
    """
    n_rows = X.shape[0]
    count = math.ceil(n_rows * SAMPLED_NEIGHBORS / k)
    numbers = np.sort(RowSampler(n_rows, np.random.RandomState(0)).draw(count))
    if own is not None:
        places = numbers.searchsorted(own)
        own = np.where(numbers.take(places, mode="clip") == own, places, -1)
    rows, counts = gather(backend, X, numbers, dtype), {SAMPLED_NEIGHBORS: len(queries)}
    (truth,) = find_truths(backend, rows, dtype, metric, queries, own, counts).values()
    return truth._replace(indices=numbers[truth.indices])


def _kept(k: int) -> int:
    return k + k // 4 + 8


class _Nearest:
    """Some queries' ``k`` nearest rows, of the batches so far. Of a late batch, few are."""

    def __init__(self, queries: Any, k: int) -> None:
        self.queries, self.k = queries, k
        self._parts: list[Found] = []
        self._limits: np.ndarray | None = None

    def add(self, distances: np.ndarray, indices: np.ndarray, first_row: int) -> None:
        if self._limits is not None:
            width = np.count_nonzero((distances < self._limits).any(axis=0))
            distances, indices = distances[:, :width].copy(), indices[:, :width]
        self._parts.append((distances, indices + first_row))
        if sum(part[0].shape[1] for part in self._parts) >= 2 * self.k:
            self._limits = self.merged()[0][:, -1:]

    def merged(self) -> Found:
        if len(self._parts) > 1:
            distances, indices = map(np.hstack, zip(*self._parts, strict=True))
            order = np.argsort(distances, axis=1, kind="stable")[:, : self.k]
            self._parts = [tuple(np.take_along_axis(a, order, 1) for a in (distances, indices))]
        return self._parts[0]


def _search(backend: Backend, rows: Array, metric: Metric, queries: Any, k: int) -> Found:
    """Return, on the host, the ``k`` nearest of some finite rows, or all."""
    (count, width), dtype, k = queries.shape, queries.dtype, min(k, len(rows))
    size = batch_size(count, query_bytes(width, dtype, 3 * k))
    size = min(size, max_exact_queries(backend, rows.shape, metric))
    search = partial(knn_among, backend, rows, metric, k=k, allowed=None)
    return search_in_batches(
        backend, search, queries, dtype, k, size, drop_self=False, to_host=True
    )


def without_own(
    distances: np.ndarray, indices: np.ndarray, own: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take each query's own number out of its answer or, if that is absent, the last entry."""
    is_own = indices == own[:, None]
    is_own[:, -1] = True
    is_after = np.arange(indices.shape[1] - 1) >= is_own.argmax(axis=1)[:, None]
    distances, indices = (np.where(is_after, a[:, 1:], a[:, :-1]) for a in (distances, indices))
    return distances, indices
