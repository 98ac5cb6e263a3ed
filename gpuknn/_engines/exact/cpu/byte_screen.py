"""Exact search for very few queries, which is bound by reading the rows, through an int8 copy.

Rows and queries become points in which a row's distance grows with ``bias - q.x``. A point ``x`` is
``scale * codes`` and an error ``e``, whose length is kept. A query is rounded to int16, which moves
it by at most a known share ``f`` of its length. The product of the integers is exact, so it is off
by at most ``|q| (|e| + f (|x| + |e|))``. The rows that this cannot rule out are measured as a scan
measures them, so the answer has the same bits. Callers silence NumPy's warnings.
"""

from __future__ import annotations

import math
import threading

import numpy as np

from ...._core.base.types import Found, Metric
from ...._core.device.cpu.parallel import Workers, map_row_ranges, pass_work, slices
from ...._core.rows.ownership import fits_on_host
from ...distances.cpu import NORMED_METRICS, Frame, paired_distances, unit_vectors
from .extension import native
from .scans import Pairs, smallest

_MAX_QUERIES = 4
_WIDTHS = range(64, 4097)

# Fewer values are read from the cache, and a copy of more would be a burden.
_VALUES = range(2**21, 2**30 + 1)

_SEARCHES_PER_BUILD = 16
"""Making the copy takes about as long as it saves this many searches."""

_CHUNK_VALUES = 2**16
_ROWS_PER_SURVIVOR = 16

# Far more than float64's rounding adds up to here, and than rounding a distance to float32.
_RELATIVE_ERROR = 2.0**-20

# Points no longer than this overflow nowhere, and what underflows is far below the floor.
_LONGEST = 2.0**40
_FLOOR = 2.0**-100


class ByteScreen:
    """Makes its copy once the scans that it would have saved cost as much. Threads can share it."""

    def __init__(self, rows: np.ndarray, metric: Metric, frame: Frame) -> None:
        self._rows, self._metric, self._centre = rows, metric, frame.centre
        self._largest_code = min(2**15 - 1, (2**31 - 1) // (127 * rows.shape[1]))
        self._lock = threading.Lock()
        self._unpaid: float = _SEARCHES_PER_BUILD
        self._copy: tuple[np.ndarray, np.ndarray] | None = None
        """The codes; and the scales, biases and error bounds, as the rows of a table."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._copy or ())

    def search(
        self, queries: np.ndarray, k: int, numbers: range | np.ndarray, n_threads: int | None
    ) -> Found | None:
        """Search the rows with these ``numbers``, unless a scan is the better way."""
        if len(queries) > _MAX_QUERIES or 2 * len(numbers) < len(self._rows):
            return None
        most = len(numbers) // _ROWS_PER_SURVIVOR
        if 2 * k > most or (copy := self._paid_copy(n_threads)) is None:
            return None
        batches = []
        for place, point in enumerate(self._points(queries)):
            rows = self._survivors(*copy, point, k, numbers, n_threads)
            if rows is None or len(rows) > most:
                return None
            owners = np.full(len(rows), place, np.uint16)
            distances = paired_distances(queries, self._rows, owners, rows, self._metric)
            batches.append(Pairs(owners, rows, distances))
        best = smallest(batches, k)
        return best.values.reshape(-1, k).copy(), best.rows.reshape(-1, k).copy()

    def _paid_copy(self, n_threads: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        with self._lock:
            self._unpaid -= 1
            if self._copy is None and self._unpaid <= 0:
                if fits_on_host(self._rows.nbytes):  # It takes only a small part of what is free.
                    self._copy = self._encode(n_threads)
                self._unpaid = math.inf
            return self._copy

    def _points(self, X: np.ndarray) -> np.ndarray:
        if self._metric.name == "cosine":
            return unit_vectors(X)
        return np.subtract(X, self._centre, dtype=np.float64)  # That of inner product is 0.

    def _encode(self, n_threads: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the copy, unless a row is too long."""
        n_rows, width = self._rows.shape
        codes, table = np.empty((n_rows, width), np.int8), np.empty((3, n_rows))

        def encode(chunk: slice) -> None:
            points = self._points(self._rows[chunk])
            table[0, chunk] = scales = np.maximum(np.abs(points).max(axis=1) / 127, _FLOOR)
            table[1, chunk] = np.vecdot(points, points)
            points /= scales[:, None]
            codes[chunk] = rounded = np.rint(points)
            points -= rounded
            table[2, chunk] = scales * np.sqrt(np.vecdot(points, points))

        chunks = slices(n_rows, _CHUNK_VALUES // width)
        Workers(n_threads).map(encode, chunks, 4 * pass_work(n_rows, width))
        _, squares, errors = table
        if not squares.max() <= _LONGEST**2:
            return None
        share = math.sqrt(width) / (2 * self._largest_code) + _RELATIVE_ERROR
        errors += share * (np.sqrt(squares) + errors)
        squares *= 0.5 if self._metric.name in ("euclidean", "sqeuclidean") else 0
        return codes, table

    def _survivors(
        self,
        codes: np.ndarray,
        table: np.ndarray,
        point: np.ndarray,
        k: int,
        numbers: range | np.ndarray,
        n_threads: int | None,
    ) -> np.ndarray | None:
        """Return the rows that may be among a query's nearest, or None if it is out of range."""
        length = math.sqrt(point @ point)
        if not 1 / _LONGEST <= length <= _LONGEST:
            return None
        step = np.abs(point).max() / self._largest_code
        factors, scores = np.rint(point / step).astype(np.int16), np.empty(len(codes))

        def multiply(part: slice) -> None:
            native.multiply_bytes(codes[part], factors, scores[part])

        # A pass over bytes takes a small part of the time of one over floats.
        map_row_ranges(multiply, (len(codes), codes.shape[1] // 32), n_threads)
        scales, biases, errors = table
        scores, errors = biases - step * scales * scores, length * errors
        if not isinstance(numbers, range):
            scores, errors = scores.take(numbers), errors.take(numbers)
        limit = np.partition(scores + errors, k - 1)[k - 1]
        # A distance, whose rounding can make ties, also has a term in the query alone.
        own_term = 0 if self._metric.name == "inner_product" else length**2
        limit += _RELATIVE_ERROR * (abs(limit) + own_term) + _FLOOR
        places = np.flatnonzero(scores - errors <= limit)
        return places if isinstance(numbers, range) else numbers.take(places)


def suits_bytes(rows: np.ndarray, metric: Metric) -> bool:
    """Whether a `ByteScreen` can search under this metric, and would beat a scan."""
    is_large = rows.shape[1] in _WIDTHS and rows.size in _VALUES
    return metric.name in NORMED_METRICS and rows.itemsize >= 4 and is_large
