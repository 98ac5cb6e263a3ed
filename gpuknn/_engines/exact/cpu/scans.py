"""Going through some of an index's rows, tile by tile, for a block of queries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Metric
from ...._core.device.cpu.parallel import checkpoint
from ...distances.cpu import Frame, Screen, fill_directly, scores_in_place
from .extension import native

# A tile is large enough that its few dozen NumPy calls leave the GIL free most of the time.
_TILE_SCORES = 2**21
TILE_VALUES = 2**19
_TILE_DISTANCES = 2**18

_PASSING_PAIRS = 2**17

IN_PLACE_VALUES = 2**23
"""The most in a tile that is not converted, and so need not fit the cache."""

RANKING_COST = 64
"""Measuring one pair takes about as long as screening this many in float64."""


class Pairs(NamedTuple):
    """(query, row) pairs with one value each. Until they are sorted, a query's are by row."""

    queries: np.ndarray
    """uint16, since such keys sort by radix."""
    rows: np.ndarray
    values: np.ndarray

    @classmethod
    def at(cls, positions: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> Pairs:
        """Pick flat positions in a table with a column for each of the rows ``numbers``."""
        queries = positions // len(numbers)
        rows = numbers.take(positions - queries * len(numbers))
        return cls(queries.astype(np.uint16), rows, values.take(positions))

    def take(self, positions: np.ndarray) -> Pairs:
        return Pairs(*(column.take(positions) for column in self))

    def within(self, limit: float) -> Pairs:
        is_inside = self.values <= limit
        return self if is_inside.all() else Pairs(*(column[is_inside] for column in self))


def concatenate(batches: list[Pairs]) -> Pairs:
    return Pairs(*(np.concatenate(columns) for columns in zip(*batches, strict=True)))


def smallest(batches: list[Pairs], k: int) -> Pairs:
    """Keep each query's ``k`` smallest values, sorted by (query, value, row)."""
    pairs = concatenate(batches)
    count = native.sort_pairs(*pairs, k)
    return Pairs(*(column[:count] for column in pairs))


def passing(scores: np.ndarray, limits: np.ndarray, numbers: np.ndarray) -> Iterator[Pairs]:
    """Yield, in bounded batches, the scores that are NaN or within their query's limit."""
    room, query = min(scores.size, len(numbers) + _PASSING_PAIRS), 0
    found = Pairs(np.empty(room, np.uint16), np.empty(room, np.int64), np.empty(room, scores.dtype))
    while query < len(scores):
        query, count = native.find_passing(scores, limits, query, *found)
        queries, columns, values = (column[:count] for column in found)
        yield Pairs(queries.copy(), numbers.take(columns), values.copy())


class Scan(NamedTuple):
    """The rows of an index that a search reads. Only a tile's are ever gathered, or widened."""

    rows: np.ndarray
    """All of the index's."""
    norms: np.ndarray | None
    """Their `squared_norms`, which save a search a pass over them."""
    numbers: range | np.ndarray
    """Those to read, ascending."""

    def part(self, places: slice) -> Scan:
        return Scan(self.rows, self.norms, self.numbers[places])

    def tiles(self, step: int) -> Iterator[Scan]:
        for at in range(0, len(self.numbers), step):
            checkpoint()
            yield self.part(slice(at, at + step))

    def is_scored_in_place(self, n_queries: int, metric: Metric, frame: Frame) -> bool:
        """Whether there is one query, whose fastest screen neither gathers nor converts rows."""
        is_ready = n_queries == 1 and self.norms is not None and isinstance(self.numbers, range)
        return is_ready and scores_in_place(n_queries, self.rows, metric, frame)

    def screening_step(self, n_queries: int, in_place: bool = False) -> int:
        """The rows in a tile that is to be scored."""
        values = IN_PLACE_VALUES if in_place else TILE_VALUES
        maximum = min(_TILE_SCORES // n_queries, values // self.rows.shape[1])
        return max(1, min(len(self.numbers), maximum))

    def row_numbers(self) -> np.ndarray:
        numbers = self.numbers
        return np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers

    def read(self, array: np.ndarray) -> np.ndarray:
        """Return these rows' part of an array, in place if they are consecutive."""
        span = self._span()
        if span.stop - span.start == len(self.numbers):
            return array[span]
        return array.take(self.numbers, axis=0)

    def score(
        self, screen: Screen, n_queries: int, workspace: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores, a row for each query, in ``workspace``, and each query's margin."""
        span, count = self._span(), len(self.numbers)
        scores = workspace[: n_queries * count].reshape(n_queries, count)
        if count < span.stop - span.start <= 2 * count and n_queries < self.rows.shape[1] // 2:
            # Gathering the scores of so few queries is cheaper than gathering the rows.
            spanned = np.empty((n_queries, span.stop - span.start), screen.dtype)
            norms = None if self.norms is None else self.norms[span]
            margin = screen.score(widened(self.rows[span]), norms, spanned)
            return spanned.take(self.row_numbers() - span.start, 1, scores, "clip"), margin
        norms = None if self.norms is None else self.read(self.norms)
        return scores, screen.score(widened(self.read(self.rows)), norms, scores)

    def _span(self) -> slice:
        return slice(self.numbers[0], self.numbers[-1] + 1)


def measured_tiles(
    queries: np.ndarray, scan: Scan, metric: Metric, min_rows: int = 1
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each tile's row numbers and distances, under a metric that has no screen."""
    step = min(_TILE_DISTANCES // len(queries), 4 * TILE_VALUES // queries.shape[1])
    dtype = metric.distance_dtype(queries.dtype)
    for tile in scan.tiles(max(min_rows, step)):
        distances = np.empty((len(queries), len(tile.numbers)), dtype)
        fill_directly(distances, queries, tile.read(scan.rows), metric)
        yield tile.row_numbers(), distances
