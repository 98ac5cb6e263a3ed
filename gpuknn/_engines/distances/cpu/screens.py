"""Estimates of distances from one matrix product, each with a bound on its error.

A screen scores a block of queries against a tile of rows. Let ``v`` be the distance that
``distances`` returns for a pair, in the units of the score (scaled, and squared for euclidean).
Unless the score or its margin is NaN, or that distance has overflowed::

    |score - v| <= margin + relative * v

NaN means "unknown": vectors too large for the screen's type get it, and are never discarded.

The bounds rest on one fact, which holds for any order of summation, fused or not: a dot product
of ``n`` terms is off by at most ``gamma(n) * sum(|a_i * b_i|)``, plus ``n`` underflows, where
``gamma(n) = n u / (1 - n u)`` and ``u`` is the unit roundoff. `gamma` counts 16 terms more than
the width, which pays for rounding the operands, for the extra columns, and for the arithmetic on
the bounds themselves.

Tiles are converted as they are scored, while they are in the cache. That costs little beside the
product, and a fitted model needs no second copy of its rows.
"""

from __future__ import annotations

import math
import sys
from typing import NamedTuple, Protocol

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Metric
from .extension import native
from .paired import centred, split_exponents, unit_vectors

_FRAME_SAMPLE = 64

# Data within this many powers of two of 1 is left unscaled, which saves a pass over each tile.
_HARMLESS_EXPONENT = 20

# Rows may stay uncentred while that adds at most this much of their squared spread to the error.
_HARMLESS_ERROR = 2.0**-14

# Centring rows whose centre is within this many spreads of the origin gains next to nothing.
_NEGLIGIBLE_OFFSET = 0.25

# Beyond this width the error bound of a float32 product is too wide to discard much.
FLOAT32_MAX_WIDTH = 2**15

NORMED_METRICS = ("euclidean", "sqeuclidean", "cosine", "inner_product")
"""Those whose screens save a pass over rows whose `squared_norms` are known."""


class Frame(NamedTuple):
    """``(x - centre) * 2**exponent`` is of moderate size for a typical row.

    Any frame gives the same neighbours. A good one lets the screen discard more rows.
    """

    centre: np.ndarray
    exponent: int
    offset: float = 0.0
    """How far the centre is from the origin, over how far a typical row is from the centre."""


class Screen(Protocol):
    """A block of queries, ready to be scored."""

    dtype: np.dtype
    """The type of the product and of the scores."""

    relative: float
    """The part of the error bound that is proportional to the distance."""

    ceiling: np.ndarray | float
    """From this size on, in the units of the score, a distance may be returned as infinite."""

    def score(self, rows: np.ndarray, norms: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        """Write the scores to ``out``, one row per query, and return each query's margin.

        The rows are `widened`. ``norms`` are their `squared_norms`, if those are known.
        """

    def in_units(self, distance: float) -> np.ndarray | float:
        """Return a distance in the units of the score, in float64, for all or for each query."""


def choose_frame(rows: np.ndarray, metric: Metric) -> Frame:
    """Take the frame from the medians of a sample, so that outliers do not move it."""
    sample = widened(sample_rows(rows))
    if metric.name in ("euclidean", "sqeuclidean"):
        centre = median_row(sample)
    else:
        centre = np.zeros_like(sample[0])
    with np.errstate(all="ignore"):
        sizes = np.abs(sample - centre).max(axis=1)
    sizes = np.sort(sizes[sizes > 0])
    spread = min(float(sizes[len(sizes) // 2]), sys.float_info.max) if sizes.size else 1.0
    exponent = -math.frexp(spread)[1]
    if abs(exponent) <= _HARMLESS_EXPONENT:
        exponent = 0
    largest = -np.finfo(sample.dtype).minexp  # The scale itself must be a normal number.
    return Frame(centre, max(-largest, min(exponent, largest)), float(abs(centre).max()) / spread)


def sample_rows(rows: np.ndarray) -> np.ndarray:
    """Return a few dozen rows, evenly spaced."""
    return rows[:: -(-len(rows) // _FRAME_SAMPLE)]


def median_row(rows: np.ndarray) -> np.ndarray:
    """Return a median of each feature. It is one of the values, so it cannot overflow."""
    return np.sort(rows, axis=0)[len(rows) // 2].copy()


def fastest_screen(queries: np.ndarray, rows: np.ndarray, metric: Metric, frame: Frame) -> Screen:
    """Return a screen that is precise enough for ordinary data."""
    n_queries, width = queries.shape
    if width > FLOAT32_MAX_WIDTH:
        return tightest_screen(queries, metric, frame)
    dtype = widened(rows[:0]).dtype
    as_given = Frame(np.zeros_like(frame.centre), 0)
    if _needs_no_frame(n_queries, width, dtype, frame):
        return _make_screen(queries, metric, as_given, dtype)
    if frame.exponent == 0 and frame.offset <= _NEGLIGIBLE_OFFSET:
        frame = as_given
    return _make_screen(queries, metric, frame, np.dtype(np.float32))


def scores_in_place(n_queries: int, rows: np.ndarray, metric: Metric, frame: Frame) -> bool:
    """Whether the `fastest_screen` multiplies by the rows as they are, given their norms."""
    return (
        metric.name in NORMED_METRICS
        and rows.itemsize >= 4
        and rows.shape[1] <= FLOAT32_MAX_WIDTH
        and _needs_no_frame(n_queries, rows.shape[1], rows.dtype, frame)
    )


def _are_few(n_queries: int, width: int) -> bool:
    """Whether converting a tile would take longer than it saves so many queries."""
    return n_queries <= max(16, width // 8)


def _needs_no_frame(n_queries: int, width: int, dtype: np.dtype, frame: Frame) -> bool:
    harmless_offset = math.sqrt(_HARMLESS_ERROR / gamma(width, dtype))
    return _are_few(n_queries, width) and frame.exponent == 0 and frame.offset <= harmless_offset


def tightest_screen(queries: np.ndarray, metric: Metric, frame: Frame) -> Screen:
    """Return the screen with the smallest error."""
    return _make_screen(queries, metric, frame, np.dtype(np.float64))


def _make_screen(queries: np.ndarray, metric: Metric, frame: Frame, dtype: np.dtype) -> Screen:
    if metric.name == "cosine":
        return _CosineScreen(queries, dtype)
    if metric.name == "correlation":
        return _CorrelationScreen(queries, dtype)
    if metric.name == "inner_product":
        return _InnerProductScreen(queries, frame.exponent, dtype)
    return _EuclideanScreen(queries, frame, dtype, squared=metric.name == "sqeuclidean")


class _EuclideanScreen:
    """Scores ``|a|^2 + |b|^2 - 2 a.b`` for a query ``a`` and a row ``b`` in the frame.

    The two norms are off by ``gamma (|a|^2 + |b|^2)`` and the product by ``gamma (|a| + |b|)^2``,
    together at most ``3 gamma (|a|^2 + |b|^2)``. A row at distance ``D`` has ``|b| <= |a| + D``,
    so that is at most ``gamma (9 |a|^2 + 6 D^2)``: no row's norm widens the bound for another.
    """

    def __init__(self, queries: np.ndarray, frame: Frame, dtype: np.dtype, squared: bool) -> None:
        width = queries.shape[1]
        self.dtype = dtype
        self._frame, self._squared = frame, squared
        self._as_given = not (frame.exponent or frame.centre.any())
        self._queries = self._embed(queries, dtype)
        norms = self._queries[:, width].copy()
        self._queries[:, :width] *= -2
        self._queries[:, width] = 1
        self._queries[:, width + 1] = norms

        self.ceiling: np.ndarray | float
        floor, self.ceiling = returned_range(queries.dtype, frame.exponent, squared)
        error = gamma(width, dtype)
        self.relative = 7 * error + 4 * final_error(width, queries.dtype)
        self._margin = (10 * error * norms + 2 * floor + underflow(width, dtype)).astype(dtype)

    def score(self, rows: np.ndarray, norms: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        if self._as_given and _are_few(len(out), rows.shape[1]) and rows.dtype == out.dtype:
            np.matmul(self._queries[:, :-2], rows.T, out=out)
            out += squared_norms(rows) if norms is None else norms
            out += self._queries[:, -1:]
        else:
            np.matmul(self._queries, self._embed(rows, out.dtype).T, out=out)
        return self._margin

    def in_units(self, distance: float) -> np.ndarray | float:
        scaled: float = np.ldexp(distance, self._frame.exponent * (2 if self._squared else 1))
        return scaled if self._squared else scaled * abs(scaled)

    def _embed(self, X: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return ``[b, |b|^2, 1]`` for each row ``b`` in the frame."""
        centre, exponent, _ = self._frame
        result, wide = np.empty((len(X), X.shape[1] + 2), dtype), np.promote_types(X.dtype, dtype)
        X, centre = np.ascontiguousarray(X, wide), np.ascontiguousarray(centre, wide)
        native.embed_rows(X, centre, 2.0**exponent, _largest_norm(dtype), result)
        return result


class _CosineScreen:
    """Scores ``1 - a.b`` for unit or zero vectors.

    Normalising a row costs ``gamma / 2`` and the product ``2 gamma``. The returned distance
    carries the errors of normalising both vectors in float64, each at most doubled.
    """

    ceiling: np.ndarray | float = np.inf

    def __init__(self, queries: np.ndarray, dtype: np.dtype) -> None:
        n_queries, width = queries.shape
        self.dtype = dtype
        self._queries = np.ones((n_queries, width + 1), dtype)
        self._queries[:, :width] = -unit_vectors(queries)
        self.relative = 2 * final_error(width, queries.dtype)
        margin = 3 * gamma(width, dtype) + 3 * gamma(width, np.float64)
        self._margin = np.full(n_queries, margin, dtype)

    def score(self, rows: np.ndarray, norms: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        vectors = rows.astype(out.dtype, copy=False)
        if norms is None or norms.dtype != out.dtype:
            norms = squared_norms(vectors)
        unsafe = np.flatnonzero(~(norms > np.sqrt(np.finfo(out.dtype).tiny)))
        if _are_few(len(out), rows.shape[1]):  # Then the scores are the cheaper to scale.
            np.matmul(self._queries[:, :-1], vectors.T, out=out)
            out /= np.sqrt(norms)
            if unsafe.size:
                out[:, unsafe] = self._queries[:, :-1] @ unit_vectors(rows[unsafe]).T
            out += 1
            return self._margin
        tile = np.empty((len(rows), rows.shape[1] + 1), out.dtype)
        np.multiply(vectors, 1 / np.sqrt(norms)[:, None], out=tile[:, :-1])
        tile[:, -1] = 1
        if unsafe.size:
            tile[unsafe, :-1] = unit_vectors(rows[unsafe])
        np.matmul(self._queries, tile.T, out=out)
        return self._margin

    def in_units(self, distance: float) -> np.ndarray | float:
        return distance


class _CorrelationScreen(_CosineScreen):
    """Scores the cosine distance of the same centred vectors that ``distances`` measures."""

    def __init__(self, queries: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(centred(queries), dtype)
        self.relative = 2 * final_error(queries.shape[1], queries.dtype)

    def score(self, rows: np.ndarray, norms: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        return super().score(centred(rows), None, out)


class _InnerProductScreen:
    """Scores ``-a.b``, with each query scaled on its own.

    Both the score and the returned distance are off by a multiple of ``|a| |b|``. The longest row
    of a tile stands in for ``|b|``, so an outlier widens the bound for its own tile only.
    """

    relative = 0.0

    def __init__(self, queries: np.ndarray, exponent: int, dtype: np.dtype) -> None:
        width = queries.shape[1]
        mantissas, exponents = split_exponents(queries.astype(np.float64, copy=False))
        self.dtype = dtype
        self._queries = (-mantissas).astype(dtype)
        self._exponent = exponent
        error = 2 * (gamma(width, dtype) + final_error(width, queries.dtype))
        self._slope = error * np.sqrt(squared_norms(self._queries))

        returned = np.finfo(queries.dtype)
        self._units = units = exponent - exponents
        floor = np.ldexp(width * np.float64(returned.smallest_subnormal), units)
        self._floor = (2 * floor + underflow(width, dtype)).astype(dtype)
        self.ceiling: np.ndarray | float = np.ldexp(np.float64(returned.max) / 2, units)

    def score(self, rows: np.ndarray, norms: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        if self._exponent:
            rows = np.multiply(rows, 2.0**self._exponent, dtype=np.result_type(rows, out))
        vectors = rows.astype(out.dtype, copy=False)
        if norms is None or norms.dtype != out.dtype or self._exponent:
            norms = squared_norms(vectors)
        np.matmul(self._queries, vectors.T, out=out)
        out[:, np.isnan(norms)] = np.nan
        longest = np.sqrt(np.fmax.reduce(norms) + underflow(rows.shape[1], out.dtype))
        return self._slope * longest + self._floor

    def in_units(self, distance: float) -> np.ndarray | float:
        return np.ldexp(distance, self._units)


def returned_range(dtype: np.dtype, exponent: int, squared: bool) -> tuple[float, float]:
    """What underflow can do to a returned euclidean distance, and from where it may overflow.

    Both are squared distances in a frame with this ``exponent``.
    """
    returned = np.finfo(dtype)
    step, top = np.float64(returned.smallest_subnormal), np.float64(returned.max) / 2
    if squared:
        return np.ldexp(step, 2 * exponent), np.ldexp(top, 2 * exponent)
    # Rounding D by a subnormal step s moves D^2 by 2 D s + s^2 <= eps D^2 + 2 s^2 / eps.
    step, top = np.ldexp([step, top], exponent)
    return 2 * (step / np.sqrt(returned.eps)) ** 2, top**2


def squared_norms(X: np.ndarray) -> np.ndarray:
    """Return each row's squared norm, or NaN where a product with that row might overflow."""
    norms = np.einsum("ij,ij->i", X, X)
    norms[norms > _largest_norm(X.dtype)] = np.nan
    return norms


def _largest_norm(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).max) / 16


def gamma(width: int, dtype: np.dtype | type[np.float64]) -> float:
    """The error of a dot product, relative to the sum of its terms' sizes."""
    roundoff = (width + 16) * float(np.finfo(dtype).eps) / 2
    return roundoff / (1 - roundoff)


def final_error(width: int, dtype: np.dtype) -> float:
    """The relative error of a sum taken in float64 and returned as ``dtype``."""
    return gamma(width, np.float64) + float(np.finfo(dtype).eps)


def underflow(width: int, dtype: np.dtype) -> float:
    """What underflow can add to a score, even if BLAS flushes subnormal numbers to zero."""
    return 8 * (width + 2) * float(np.finfo(dtype).tiny)
