"""Candidates for a wide radius on few features, from one pass over a float32 copy of the points.

Vector registers test a point in far less time than a tree takes to report one, and the candidates
come in order. Callers silence NumPy's warnings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ...._core.device.cpu.parallel import checkpoint
from .extension import native

SWEPT_POWERS = 1, 2, math.inf

_BATCH_PAIRS = 2**16

# The copy lies in [-1, 1], and a query within reach of it. Rounding them, and then a gap, moves
# that gap by less than this share of 1 + reach. So does each step of a sum to the length.
_GAP_ERROR = 2.0**-22

# Beside a shorter reach, that error would let many more points through.
_SHORTEST_REACH = 2.0**-12


class Sweep:
    """Finds all the points within ``reach`` of a query, and a few that are just beyond it."""

    def __init__(self, lows: np.ndarray, highs: np.ndarray, reach: float, power: float) -> None:
        """``lows`` and ``highs`` are the corners of a box around the points."""
        self._middle, self._power = (lows + highs) / 2, power
        self._exponent = -math.frexp(np.maximum(highs - self._middle, self._middle - lows).max())[1]
        scaled = np.ldexp(reach, self._exponent)
        self.is_sharp = bool(scaled >= _SHORTEST_REACH)
        scaled += 4 * len(lows) * _GAP_ERROR * (1 + scaled)
        self._limit = float(np.float32(scaled * scaled if power == 2 else scaled))

    def reached(
        self, points: np.ndarray, queries: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield a few queries at a time, how many points each reaches, and those, ascending."""
        n_points, width = points.shape
        padded = np.zeros((-(-n_points // native.PANEL_ROWS) * native.PANEL_ROWS, width), "f4")
        padded[:n_points] = self._placed(points)
        panels = padded.reshape(-1, native.LANES, native.WORD_BITS, width).transpose(0, 2, 3, 1)
        panels, queries = np.ascontiguousarray(panels), self._placed(queries)
        counts, start = np.empty(len(queries), np.int64), 0
        rows = np.empty(n_points + _BATCH_PAIRS, np.int64)
        while start < len(queries):
            checkpoint()
            n_queries, n_pairs = native.sweep(
                panels, n_points, queries[start:], self._power, self._limit, counts[start:], rows
            )
            done, start = slice(start, start + n_queries), start + n_queries
            yield done, counts[done], rows[:n_pairs].copy()

    def _placed(self, X: np.ndarray) -> np.ndarray:
        return np.ldexp(X - self._middle, self._exponent).astype(np.float32, order="C")
