"""Exact search of rows with few features, among the candidates that SciPy's k-d tree proposes.

The tree's own distances only rule out rows that are certain to be returned as strictly farther.
The others are measured as a scan measures them, so the answer has the same bits. A query with too
many candidates, or too large a value, is scanned. Callers silence NumPy's warnings.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from itertools import chain
from typing import TypeAlias

import numpy as np
from scipy.spatial import cKDTree

from ...._core.base.elements import widened
from ...._core.base.types import Found, Metric
from ...._core.device.cpu.parallel import checkpoint
from ...distances.cpu import Frame, paired_directly, paired_distances
from .block import search
from .radius import pairs_within
from .scans import Pairs, Scan, smallest
from .sweep import SWEPT_POWERS, Sweep

# The power of the norm that the tree searches by. Under haversine it holds unit vectors.
_POWERS = {"euclidean": 2, "sqeuclidean": 2, "haversine": 2, "manhattan": 1, "chebyshev": math.inf}
_MAX_WIDTH = 16

# Rough costs in nanoseconds. They choose the route, and cannot change an answer.
_SCAN_COSTS = {"haversine": 50, "minkowski": 50, "manhattan": 6, "chebyshev": 6}
_SCREEN_COST = 2
_BUILD_COST = 300
_CANDIDATE_COST = 25
_SWEPT_VALUE_COST = 0.04
_COPIED_VALUE_COST = 8
_ROWS_PER_LISTED = 2
_QUERIES_PER_PASS = 4
"""Going through the rows at all costs as much as scanning them for this many queries."""

# Far more than float64's rounding adds up to, on the way down a tree and in a measured distance.
_RELATIVE_ERROR = 2.0**-32

# Powers of distances between this and its inverse neither overflow nor underflow.
_LARGEST_POWER = 2.0**1000

# Angles up to this size are rounded by far less than this error, as unit vectors and as distances.
_LARGEST_ANGLE = 2.0**10
_CHORD_ERROR = 2.0**-36

_MAX_PAIRS = 2**19
_SAMPLE_STEP = 64
_COUNTED_QUERIES = 128
_QUERIES_PER_LEAF = 4

_Reached: TypeAlias = tuple[np.ndarray, np.ndarray]
"""How many rows are in each point's reach, and those rows, point after point."""


class LazyTree:
    """Builds a `Tree` once the scans that it would have saved cost as much as that."""

    def __init__(self, rows: np.ndarray, metric: Metric, frame: Frame) -> None:
        self._rows, self._metric, self._frame = rows, metric, frame
        self._lock = threading.Lock()
        self._unpaid: float = _BUILD_COST
        self.built: Tree | None = None

    def for_search(self, n_queries: int, k: int) -> Tree | None:
        """Return the tree, if it is the faster way to find ``k`` rows for so many queries."""
        if not _beats_scan(self._rows.shape, self._metric, k):
            return None
        with self._lock:
            self._unpaid -= (n_queries + _QUERIES_PER_PASS) * _scan_cost(self._metric)
            if self.built is None and self._unpaid <= 0:
                rows = widened(self._rows)
                if max(rows.max(), -rows.min()) <= _largest_value(rows, self._metric):
                    self.built = Tree(self._rows, self._metric, self._frame)
                else:
                    self._unpaid = math.inf
            return self.built


class Tree:
    """Rows that are within `_largest_value`, and their tree. Threads can share it."""

    def __init__(self, rows: np.ndarray, metric: Metric, frame: Frame) -> None:
        self._scan, self._metric, self._frame = Scan(rows, None, range(len(rows))), metric, frame
        self._power = _power(metric)
        self._tree = cKDTree(self._points(rows))
        self._max_candidates = min(_MAX_PAIRS, len(rows) * _scan_cost(metric) // _CANDIDATE_COST)

    @property
    def nbytes(self) -> int:
        points, node_bytes = self._tree.data, 72
        copied = 0 if np.may_share_memory(points, self._scan.rows) else points.nbytes
        return int(copied + self._tree.indices.nbytes + node_bytes * self._tree.size)

    def search(self, queries: np.ndarray, k: int) -> Found:
        """As the scan's `search`."""
        checkpoint()
        distances = np.empty((len(queries), k), queries.dtype)
        indices = np.empty((len(queries), k), np.int64)
        left = np.ones(len(queries), bool)

        def rank(ids: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> None:
            best = smallest([self._pairs(queries, ids, counts, rows)], k)
            distances[ids], indices[ids] = best.values.reshape(-1, k), best.rows.reshape(-1, k)
            left[ids] = False

        ids, points = self._in_range(queries)
        room = self._room_for_ties(points, k, queries.dtype)
        lengths, nearest = self._tree.query(points, room + 1, p=self._power)
        reach = self._widen(lengths[:, k - 1], queries.dtype)
        clear = lengths[:, room] > reach
        wanted = lengths[clear] <= reach[clear, None]
        rank(ids[clear], wanted.sum(axis=1), nearest[clear][wanted])
        ids, points, reach = ids[~clear], points[~clear], reach[~clear]
        counts = self._count(points, reach)
        for batch in _batches(np.flatnonzero(counts <= self._max_candidates), counts):
            rank(ids[batch], *self._listed(points[batch], reach[batch]))
        if (ids := np.flatnonzero(left)).size:
            found = search(queries[ids], self._scan, k, self._metric, self._frame)
            distances[ids], indices[ids] = found
        return distances, indices

    def pairs_within(self, queries: np.ndarray, radius: float) -> Iterator[Pairs]:
        """As the scan's `pairs_within`."""
        radius = float(queries.dtype.type(radius))
        length = max(radius, 0)
        if self._metric.name == "sqeuclidean":
            length = math.sqrt(length)
        elif self._metric.name == "haversine":
            length = 2 * math.sin(min(length, math.pi) / 2)
        ids, points = self._in_range(queries)
        reach = float(self._widen(np.array(length, np.float64), queries.dtype))
        left = np.ones(len(queries), bool)
        # Counting takes half as long as finding, so each of a few queries stands for the next.
        step = 1 + len(ids) // _COUNTED_QUERIES
        counts = self._count(points[::step], reach).repeat(step)[: len(ids)]
        if sweep := self._sweep_for(counts, reach):
            for some, *reached in sweep.reached(self._tree.data, points):
                yield self._pairs(queries, ids[some], *reached).within(radius)
            left[ids], counts = False, counts[:0]
        for batch in _batches(np.flatnonzero(counts <= self._max_candidates), counts):
            left[ids[batch]] = False
            is_sparse = counts[batch].sum() * _ROWS_PER_LISTED < self._tree.n
            found = (self._listed if is_sparse else self._joined)(points[batch], reach)
            yield self._pairs(queries, ids[batch], *found).within(radius)
        if (ids := np.flatnonzero(left).astype(np.uint16)).size:
            for pairs in pairs_within(queries[ids], self._scan, radius, self._metric, self._frame):
                yield pairs._replace(queries=ids.take(pairs.queries))

    def _sweep_for(self, counts: np.ndarray, reach: float) -> Sweep | None:
        """Return a sweep, if that is the faster way for queries that reach so many rows."""
        per_value = _COPIED_VALUE_COST + len(counts) * _SWEPT_VALUE_COST
        is_faster = per_value * self._tree.data.size < counts.sum() * _CANDIDATE_COST
        if not is_faster or self._power not in SWEPT_POWERS:
            return None
        sweep = Sweep(self._tree.mins, self._tree.maxes, reach, self._power)
        return sweep if sweep.is_sharp else None

    def _points(self, X: np.ndarray) -> np.ndarray:
        X = X.astype(np.float64, copy=False)
        if self._metric.name != "haversine":
            return X
        (north, east), across = X.T, np.cos(X[:, 0])
        return np.column_stack([across * np.cos(east), across * np.sin(east), np.sin(north)])

    def _in_range(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers and the points of the queries that the tree can take."""
        ids = np.flatnonzero((np.abs(queries) <= _largest_value(queries, self._metric)).all(axis=1))
        return ids, self._points(queries[ids])

    def _widen(self, lengths: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the lengths in the tree beyond which a row is returned as strictly farther.

        A chord grows no faster than its arc, so the arc's relative error bounds the chord's.
        """
        returned = np.finfo(dtype)
        floor = float(returned.tiny) ** (0.5 if self._metric.name == "sqeuclidean" else 1)
        floor += 1 / _root(_LARGEST_POWER, self._power)
        if self._metric.name == "haversine":
            floor += _CHORD_ERROR
        return lengths * (1 + _RELATIVE_ERROR + 4 * float(returned.eps)) + floor

    def _room_for_ties(self, points: np.ndarray, k: int, dtype: np.dtype) -> int:
        """Return how many rows hold most queries' ``k`` nearest and all that tie with those."""
        if len(points) < 4 * _SAMPLE_STEP:
            return k
        most = min(3 * k + 16, self._tree.n + 1)
        lengths, _ = self._tree.query(points[::_SAMPLE_STEP], most, p=self._power)
        needed = (lengths <= self._widen(lengths[:, k - 1 : k], dtype)).sum(axis=1)
        needed = np.sort(needed[needed < most])
        return int(needed[len(needed) * 7 // 8]) if needed.size else k

    def _count(self, points: np.ndarray, reach: np.ndarray | float) -> np.ndarray:
        counts = self._tree.query_ball_point(points, reach, self._power, return_length=True)
        return np.asarray(counts)

    def _listed(self, points: np.ndarray, reach: np.ndarray | float) -> _Reached:
        lists = self._tree.query_ball_point(points, reach, self._power, return_sorted=True)
        counts = np.fromiter(map(len, lists), np.intp, len(lists))
        return counts, np.fromiter(chain.from_iterable(lists), np.int64, counts.sum())

    def _joined(self, points: np.ndarray, reach: float) -> _Reached:
        """This makes no Python integers, but may go through all of the tree."""
        near = cKDTree(points, _QUERIES_PER_LEAF).sparse_distance_matrix(
            self._tree, reach, self._power, output_type="ndarray"
        )
        bits = int(self._tree.n).bit_length()
        dtype = np.uint32 if len(points) << bits < 2**32 else np.uint64  # Short keys sort faster.
        keys = near["i"].astype(dtype)
        keys <<= bits
        keys |= near["j"].astype(dtype)
        keys.sort()
        counts = np.diff(keys.searchsorted((np.arange(len(points) + 1) << bits).astype(dtype)))
        keys &= (1 << bits) - 1
        return counts, keys.astype(np.int64)

    def _pairs(
        self, queries: np.ndarray, ids: np.ndarray, counts: np.ndarray, rows: np.ndarray
    ) -> Pairs:
        measure = paired_distances if self._metric.has_product_form else paired_directly
        distances = measure(queries, self._scan.rows, ids.repeat(counts), rows, self._metric)
        owners = ids.astype(np.uint16).repeat(counts)
        return Pairs(owners, rows.astype(np.int64, copy=False), distances)


def _batches(places: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
    """Cut up the queries at some places, by how many rows each reaches."""
    cuts = np.flatnonzero(np.diff(counts[places].cumsum() // _MAX_PAIRS)) + 1
    for batch in np.split(places, cuts):
        checkpoint()
        if batch.size:
            yield batch


def suits_tree(rows: np.ndarray, metric: Metric) -> bool:
    """Whether a tree can search under this metric, and might ever beat a scan."""
    return _power(metric) >= 1 and rows.shape[1] <= _MAX_WIDTH


def _power(metric: Metric) -> float:
    return metric.p if metric.name == "minkowski" else _POWERS.get(metric.name, 0)


def _root(value: float, power: float) -> float:
    return value if power == math.inf else math.pow(value, 1 / power)


def _largest_value(X: np.ndarray, metric: Metric) -> float:
    """The size of values up to which no distance overflows, in the tree or in their type."""
    if metric.name == "haversine":
        return _LARGEST_ANGLE
    returned = float(np.finfo(X.dtype).max) ** (0.5 if metric.name == "sqeuclidean" else 1)
    return min(returned, _root(_LARGEST_POWER, _power(metric))) / (4 * int(X.shape[1]))


def _scan_cost(metric: Metric) -> int:
    return _SCAN_COSTS.get(metric.name, _SCREEN_COST)


def _beats_scan(shape: tuple[int, ...], metric: Metric, k: int) -> bool:
    """Compare one query's costs on rows that fill all their dimensions, which suit a tree least."""
    n_rows, width = shape
    growth = {"manhattan": 2.4, "chebyshev": 1.8}.get(metric.name, 2)
    visiting = math.pow(growth, width) * k**0.4 * (400 if metric.name == "minkowski" else 100)
    return 4 * k < n_rows and 500 + visiting < n_rows * _scan_cost(metric)
