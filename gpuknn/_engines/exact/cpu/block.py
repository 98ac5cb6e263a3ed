"""Exact search for one block of queries: screen the rows tile by tile, then rank the survivors.

A row is discarded only when ``k`` others are certain to be returned as strictly nearer. The answer
is therefore the one that ranking every row would give, however the work is cut up and whatever
BLAS does with the last bits of a score. Metrics that have no screen measure every row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Metric
from ...distances.cpu import Frame, Screen, fastest_screen, paired_distances, tightest_screen
from .extension import native
from .scans import RANKING_COST, Pairs, Scan, concatenate, measured_tiles, passing, smallest

# Survivors wait to be ranked, since later tiles rule most of them out, but only this many.
_WAITING_PAIRS = 2**18


class _TooManySurvivorsError(Exception):
    """Ranking them all would take longer than a more precise screen."""


def search(
    queries: np.ndarray, scan: Scan, k: int, metric: Metric, frame: Frame
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and numbers of each query's ``k`` nearest rows.

    Callers silence NumPy's warnings.
    """
    ties = _ties_with_every_row(queries, metric)
    distances = np.empty((len(queries), k), metric.distance_dtype(queries.dtype))
    indices = np.empty((len(queries), k), np.int64)
    for group, candidates in ((ties, scan.part(slice(k))), (~ties, scan)):
        if group.any():
            if metric.has_product_form:
                best = _screen_and_rank(queries[group], candidates, k, metric, frame)
            else:
                best = _measure_and_rank(queries[group], candidates, k, metric)
            distances[group], indices[group] = best.values.reshape(-1, k), best.rows.reshape(-1, k)
    return distances, indices


def merge_answers(answers: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Combine the answers to the same queries from consecutive ranges of rows."""
    if len(answers) == 1:
        return answers[0]
    k = answers[0][0].shape[1]
    distances, indices = (np.hstack(parts) for parts in zip(*answers, strict=True))
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), np.take_along_axis(indices, order, axis=1)


def _ties_with_every_row(queries: np.ndarray, metric: Metric) -> np.ndarray:
    """Mark the queries that have no direction, for which no screen could discard any row."""
    if metric.name == "correlation":
        return np.equal(queries.min(axis=1), queries.max(axis=1))
    return np.logical_and(~queries.any(axis=1), metric.name in ("cosine", "inner_product"))


def _measure_and_rank(queries: np.ndarray, scan: Scan, k: int, metric: Metric) -> Pairs:
    """Measure every pair, and keep only each query's ``k`` nearest from one tile to the next."""
    best: list[Pairs] = []
    for numbers, distances in measured_tiles(queries, scan, metric, min_rows=k):
        if best:  # An earlier row wins a tie.
            wanted = distances < best[0].values.reshape(-1, k)[:, -1:]
        else:
            wanted = distances <= np.partition(distances, k - 1, axis=1)[:, k - 1, None]
        pairs = Pairs.at(np.flatnonzero(wanted), numbers, distances)
        best = [smallest([*best, pairs], k)]
    return best[0]


def _screen_and_rank(
    queries: np.ndarray, scan: Scan, k: int, metric: Metric, frame: Frame
) -> Pairs:
    """Try the fastest screen, which settles ordinary data.

    If that lets too many rows through, as tight clusters and duplicates make it do, start again
    with the tightest one, without the surplus copies, and rank whatever survives.
    """
    rows, n_rows = scan.rows, len(scan.numbers)
    budget = n_rows + len(queries) * (4 * k + n_rows // RANKING_COST)
    screen = fastest_screen(queries, rows, metric, frame)
    in_place = scan.is_scored_in_place(len(queries), metric, frame)
    survivors = _survivors(screen, len(queries), scan, k, skip_copies=False, in_place=in_place)
    with suppress(_TooManySurvivorsError):
        return _rank(survivors, queries, rows, k, metric, budget)
    screen = tightest_screen(queries, metric, frame)
    survivors = _survivors(screen, len(queries), scan, k, skip_copies=True)
    return _rank(survivors, queries, rows, k, metric, budget=np.inf)


def _rank(
    survivors: Iterator[Pairs],
    queries: np.ndarray,
    rows: np.ndarray,
    k: int,
    metric: Metric,
    budget: float,
) -> Pairs:
    """Return each query's ``k`` nearest survivors, unless there are more than ``budget``."""
    best: list[Pairs] = []
    for pairs in survivors:
        budget -= len(pairs.rows)
        if budget < 0:
            raise _TooManySurvivorsError
        distances = paired_distances(queries, rows, pairs.queries, pairs.rows, metric)
        best = [smallest([*best, pairs._replace(values=distances)], k)]
    return best[0]


def _survivors(
    screen: Screen, n_queries: int, scan: Scan, k: int, skip_copies: bool, in_place: bool = False
) -> Iterator[Pairs]:
    """Yield, in bounded batches, the pairs that the screen cannot rule out."""
    step = scan.screening_step(n_queries, in_place)
    workspace = np.empty(n_queries * step, screen.dtype)
    cutoff = _Cutoff(screen, n_queries, k, math.ceil(len(scan.numbers) / step))
    waiting = _WaitingList(cutoff, capacity=max(_WAITING_PAIRS, 4 * n_queries * k))
    for tile in scan.tiles(step):
        numbers = tile.row_numbers()
        if skip_copies:
            numbers = numbers[_among_first_copies(widened(tile.read(scan.rows)), k)]
            tile = tile._replace(numbers=numbers)
        scores, margin = tile.score(screen, n_queries, workspace)
        cutoff.tighten(scores, margin)
        for pairs in cutoff.passing(scores, margin, numbers):
            yield from waiting.add(pairs)
    yield from waiting.drain()


class _Cutoff:
    """For each query, the largest ``score - margin`` that one of its ``k`` nearest can have."""

    def __init__(self, screen: Screen, n_queries: int, k: int, n_tiles: int) -> None:
        self._screen, self._k = screen, k
        # Few of the k nearest share a group. Odd, so that data in a short cycle still spreads.
        n_groups = (max(3 * k // 2, 4 * k // n_tiles) + 127) | 1
        self._smallest = np.full((n_queries, k + n_groups), np.inf, screen.dtype)
        self.limit = np.full(n_queries, np.inf, screen.dtype)

    def tighten(self, scores: np.ndarray, margin: np.ndarray) -> None:
        """Lower the limit to what the ``k`` best rows seen so far allow.

        Any ``k`` distinct rows give a valid limit, so only the best row of each of several
        interleaved groups is considered: a minimum is far cheaper than a selection.
        """
        k = self._k
        merged = self._smallest[:, : k + native.list_minima(scores, margin, k, self._smallest)]
        merged.partition(k - 1, axis=1)

        relative, ceiling = self._screen.relative, self._screen.ceiling
        limit = merged[:, k - 1] * ((1 + relative) / (1 - relative))
        # Distances that overflow all tie, however far apart their scores are.
        self.limit[:] = np.where(limit < ceiling, np.maximum(limit, -ceiling), np.inf)

    def passing(
        self, scores: np.ndarray, margin: np.ndarray, numbers: np.ndarray
    ) -> Iterator[Pairs]:
        """Yield the pairs of a tile that are within the limit, with ``score - margin``."""
        limits = (self.limit + margin).astype(scores.dtype, copy=False)
        for pairs in passing(scores, limits, numbers):
            yield pairs._replace(values=pairs.values - margin.take(pairs.queries))


class _WaitingList:
    """Pairs that passed an earlier limit, and may yet fail a tighter one."""

    def __init__(self, cutoff: _Cutoff, capacity: int) -> None:
        self._cutoff = cutoff
        self._capacity = capacity
        self._batches: list[Pairs] = []
        self._size = 0

    def add(self, pairs: Pairs) -> Iterator[Pairs]:
        """Take ``pairs`` in, and yield the list if pruning does not free enough of it."""
        self._batches.append(pairs)
        self._size += len(pairs.rows)
        if self._size > self._capacity:
            self._prune()
            if self._size > self._capacity // 2:
                yield from self.drain()

    def drain(self) -> Iterator[Pairs]:
        """Yield the pairs that are still within the limit, if any, and forget them."""
        if self._batches:
            self._prune()
            self._size = 0
            yield self._batches.pop()

    def _prune(self) -> None:
        pairs = concatenate(self._batches)
        beyond = pairs.values > self._cutoff.limit.take(pairs.queries)
        self._batches = [pairs.take(np.flatnonzero(~beyond))]
        self._size = len(self._batches[0].rows)


def _among_first_copies(rows: np.ndarray, k: int) -> np.ndarray:
    """Mark the rows that have fewer than ``k`` earlier copies. No other can be returned."""
    bits = (rows + 0).view(f"u{rows.itemsize}")  # Adding zero turns -0 into 0.
    order = np.argsort(bits.view((np.void, bits[0].nbytes)).ravel(), kind="stable")
    ordered = bits.take(order, axis=0)
    needed = np.ones(len(rows), bool)
    needed[order[k:]] = (ordered[k:] != ordered[:-k]).any(axis=1)
    return needed
