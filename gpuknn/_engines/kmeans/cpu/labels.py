"""The nearest of a few centres, for each of many rows.

One product scores a tile of rows against every centre. It settles the rows whose runner-up is
beyond the bound on its error, and ``search`` settles the rest, so the labels are those of a search
with ``k=1``. Where ``screens`` converts every row for each use, this multiplies by the rows as they
are if it can, since k-means meets the same rows again and again, each time with few centres.
"""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Metric
from ...._core.device.cpu.checks import check_finite
from ...._core.device.cpu.parallel import Workers, pair_work, pass_work, slices
from ...distances.cpu import (
    FLOAT32_MAX_WIDTH,
    choose_frame,
    distances_to_centres,
    final_error,
    gamma,
    median_row,
    paired_distances,
    returned_range,
    sample_rows,
    squared_norms,
    underflow,
    unit_vectors,
)
from ...exact.cpu import Scan, search
from .extension import native

LABELLED_METRICS = frozenset({"euclidean", "sqeuclidean", "cosine"})

MAX_CENTRES = 2**13
"""With more, a tile has too few rows for a fast product, and ``search`` is the better tool."""

# A tile's NumPy calls are long enough to leave the GIL free most of the time.
_TILE_SCORES = 2**19
_TILE_VALUES = 2**20
_TILE_ROWS = 2**15

# On rows this short and few centres, BLAS waits for memory, and a loop of our own fetches ahead.
_SHORT_WIDTH = 64

# For few centres, BLAS may skip repacking the rows if a product has at most this many scores.
_PANEL_SCORES = 2**10
_PANEL_MAX_CENTRES = 16
_PANEL_MIN_WIDTH = 32

# For dozens in float32 it is faster with the rows on the left, and may skip it in a small product.
_ROW_FIRST_CENTRES = range(_PANEL_MAX_CENTRES, 129)
_SMALL_PRODUCT = 10**6
_MIN_PANEL_ROWS = 64

# Rows stay uncentred while their centre is within this many spreads of the origin.
_HARMLESS_OFFSET = 8

_HARMLESS_NORM_RATIO = 16

_LABELLING_COST = 32
"""Choosing a row's label takes about as long as scoring it against this many more centres."""

_SEARCH_BLOCK = 256

# Measuring pairs with this many values in all takes about as long as starting a search.
_FEW_VALUES = 2**15


class FramedRows:
    """Rows with a frame to multiply them in, and their squared norms there."""

    def __init__(self, rows: np.ndarray, metric: Metric, n_threads: int | None) -> None:
        self.rows, self.metric, self.workers = rows, metric, Workers(n_threads)
        self.width = rows.shape[1]
        self.real = KEPT[rows.dtype].real
        """The type of the centres and the distances. The rows may be narrower."""
        self.dtype = self.real if self.width <= FLOAT32_MAX_WIDTH else np.dtype(np.float64)
        self.frame = choose_frame(rows, metric)
        self._centred = self.frame.offset > _HARMLESS_OFFSET

        self.norms = np.empty(len(rows), self.dtype)
        """NaN for a row that is too large to multiply, or is not finite."""
        self._norm_bounds: dict[tuple[int, int], np.ndarray] = {}

        def measure(tile: slice) -> None:
            self.norms[tile] = squared_norms(self.embed(rows[tile]))

        self.workers.map(measure, self.tiles(1), pass_work(*rows.shape))

    def read(self, some: slice | np.ndarray) -> np.ndarray:
        """Return some of the rows as `real`."""
        return self.rows[some].astype(self.real, copy=False)

    def embed(self, X: np.ndarray) -> np.ndarray:
        """Return vectors in the frame, without a copy if that changes nothing."""
        if self._centred:
            X = np.subtract(X, self.frame.centre, dtype=self.dtype)
        return self.scale(X)

    def scale(self, X: np.ndarray) -> np.ndarray:
        """Return differences between vectors in the units of the frame."""
        X = X.astype(self.dtype, copy=False)
        return X * 2.0**self.frame.exponent if self.frame.exponent else X

    def products(self, factors: np.ndarray, tile: slice) -> np.ndarray:
        """Return ``factors @ rows.T`` for a tile's rows in the frame."""
        vectors, count = self.embed(self.rows[tile]), len(factors)
        out, done = np.empty((count, len(vectors)), self.dtype), 0
        is_short = self.width <= _SHORT_WIDTH and self.dtype == np.float32
        if is_short and count <= native.FEW_CENTRES and len(vectors) >= native.MIN_ROWS:
            columns = np.zeros((self.width, native.FEW_CENTRES), np.float32)
            columns[:, :count] = factors.T
            native.multiply_few(np.ascontiguousarray(vectors), columns, out)
            return out
        if count <= _PANEL_MAX_CENTRES and self.width >= _PANEL_MIN_WIDTH:
            step = _PANEL_SCORES // max(count, 8) // 16 * 16
            done = len(vectors) // step * step
            panels = vectors[:done].reshape(-1, step, self.width).transpose(0, 2, 1)
            np.matmul(factors, panels, out=out[:, :done].reshape(count, -1, step).swapaxes(0, 1))
        np.matmul(factors, vectors[done:].T, out=out[:, done:])
        return out

    def products_by_row(self, factors: np.ndarray, tile: slice) -> np.ndarray:
        """Return ``rows @ factors`` likewise."""
        vectors, count = self.embed(self.rows[tile]), factors.shape[1]
        out, done = np.empty((len(vectors), count), self.dtype), 0
        if (step := _SMALL_PRODUCT // factors.size // 16 * 16) >= _MIN_PANEL_ROWS:
            done = len(vectors) // step * step
            panels = vectors[:done].reshape(-1, step, self.width)
            np.matmul(panels, factors, out=out[:done].reshape(-1, step, count))
        np.matmul(vectors[done:], factors, out=out[done:])
        return out

    def norm_bounds(self, tile: slice) -> np.ndarray:
        """At least each row's squared norm: a single value, if that is not too loose for most."""
        key = tile.start, tile.stop
        if key not in self._norm_bounds:
            norms = self.norms[tile]
            largest = norms.max(keepdims=True)
            is_close = 2 * np.count_nonzero(norms >= largest / _HARMLESS_NORM_RATIO) > len(norms)
            self._norm_bounds[key] = largest if is_close else norms
        return self._norm_bounds[key]

    def tiles(self, n_centres: int, work: int | None = None) -> list[slice]:
        """Cut up the rows, by default for the `work` of scoring them. No result depends on how."""
        step = min(_TILE_ROWS, _TILE_SCORES // n_centres, _TILE_VALUES // self.width)
        return self.workers.split(len(self.rows), max(1, step), work or self.work(n_centres))

    def work(self, n_centres: int) -> int:
        """The work of scoring every row against this many centres."""
        n_pairs = len(self.rows) * (n_centres + 16)
        return n_pairs * pair_work(self.width, self.metric) * self.dtype.itemsize // 2


def label_rows(framed: FramedRows, centres: np.ndarray) -> np.ndarray:
    """Return the int32 number of each row's nearest centre. Those are of its ``real`` type."""
    labels = np.empty(len(framed.rows), np.int32)
    if framed.width == 1 and framed.metric.name != "cosine":
        unsettled = _label_on_a_line(framed, centres, labels)
    elif len(centres) > MAX_CENTRES:
        unsettled = np.arange(len(labels))
    else:
        with np.errstate(all="ignore"):
            screen = (_Cosine if framed.metric.name == "cosine" else _Euclidean)(framed, centres)
        factors, multiply, label = screen.factors, framed.products, native.label_rows
        is_wide = framed.width >= _PANEL_MIN_WIDTH
        if is_wide and len(centres) in _ROW_FIRST_CENTRES and framed.dtype == np.float32:
            factors = np.ascontiguousarray(factors.T)
            multiply, label = framed.products_by_row, native.label_each_row

        def label_tile(tile: slice) -> np.ndarray:
            gaps = screen.gaps(framed.norm_bounds(tile))
            label(multiply(factors, tile), screen.biases, gaps, labels[tile])
            return tile.start + (labels[tile] < 0).nonzero()[0]

        work = framed.work(len(centres) + _LABELLING_COST)
        tiles = framed.tiles(len(centres), work)
        unsettled = np.concatenate(framed.workers.map(label_tile, tiles, work, uses_blas=True))
    if unsettled.size:
        _settle_close_calls(framed, centres, unsettled, labels)
    return labels


def frame_runs(runs: np.ndarray) -> list[FramedRows]:
    """Frame each ``runs[i]`` as a euclidean problem of its own, for one thread."""
    return [FramedRows(rows, Metric("sqeuclidean"), n_threads=1) for rows in runs]


def label_runs(runs: list[FramedRows], centres: np.ndarray, workers: Workers) -> np.ndarray:
    """Return, as row ``i``, the labels of ``runs[i]`` among ``centres[i]``."""
    work = len(runs) * runs[0].work(centres.shape[1])
    return np.stack(workers.map(lambda i: label_rows(runs[i], centres[i]), range(len(runs)), work))


def labelled_distances(
    framed: FramedRows, centres: np.ndarray, labels: np.ndarray, metric: Metric, dtype: np.dtype
) -> np.ndarray:
    """Return the distance from each row to its centre."""
    distances, centres = np.empty(len(labels), dtype), centres.astype(np.float64, copy=False)

    def measure(tile: slice) -> None:
        distances[tile] = distances_to_centres(framed.rows[tile], centres, labels[tile], metric)

    work = 4 * pass_work(*framed.rows.shape)
    framed.workers.map(measure, framed.tiles(1), work)
    return distances


class _Euclidean:
    """Scores ``|c|^2 + 2 m.c - 2 x.c``: the squared distance, less a constant for each row ``x``.

    ``m`` lies amid the centres, and ``c`` is a centre less ``m``, so that centres which are close
    together are told apart even where the rows are far from them or from the origin. With
    ``L = |x| + |m|``, a score is off by at most ``gamma |c| (|c| + 2 L)``.

    A centre with ``|c| > 3 (L + shortest |c|)`` is twice as far from the row as the shortest one,
    which no rounding hides. An outlying centre therefore does not widen the bound beyond that.
    """

    def __init__(self, framed: FramedRows, centres: np.ndarray) -> None:
        width, dtype = framed.width, framed.dtype
        middle = median_row(sample_rows(centres))[None]
        vectors = framed.scale(np.subtract(centres, middle, dtype=dtype))
        middle, norms = framed.embed(middle), squared_norms(vectors)
        self.factors = -2 * vectors
        self.biases = norms - np.einsum("ij,j->i", self.factors, middle[0])

        self._underflow = underflow(width, dtype)
        self._middle, self._shortest, self._longest = np.sqrt(
            np.array([squared_norms(middle)[0], norms.min(), norms.max()]) + self._underflow
        )
        squared = framed.metric.name == "sqeuclidean"
        floor, ceiling = returned_range(centres.dtype, framed.frame.exponent, squared)
        self._floor, self._ceiling = np.array([4 * floor + 2 * self._underflow, ceiling], dtype)
        self._error = 3 * gamma(width, dtype)  # For two scores, and for the lengths' own error.
        self._relative = 4 * final_error(width, centres.dtype)

    def gaps(self, norms: np.ndarray) -> np.ndarray:
        """How far each row's runner-up must trail its best score to be returned as farther."""
        lengths = np.sqrt(norms + self._underflow) + self._middle
        reach = np.minimum(3 * (lengths + self._shortest), self._longest)
        span = lengths + reach
        farthest = np.square(span)
        gaps = self._error * reach * (span + lengths) + self._relative * farthest + self._floor
        gaps[farthest >= self._ceiling] = np.nan  # Distances that overflow all tie.
        return gaps


class _Cosine:
    """Scores ``-x.c``, where ``c`` is a unit or zero centre less the mean of them all.

    That is ``|x|`` times the distance, less a constant for each row, and is off by at most
    ``gamma |x| |c|``. The returned distances, of up to 2, carry the errors of normalising.
    """

    def __init__(self, framed: FramedRows, centres: np.ndarray) -> None:
        width, dtype = framed.width, framed.dtype
        units = unit_vectors(centres)
        self.factors = (units.mean(axis=0) - units).astype(dtype)
        self.biases = np.zeros(len(centres), dtype)

        self._underflow = underflow(width, dtype)
        longest = float(np.sqrt(squared_norms(self.factors).max() + self._underflow))
        returned = 4 * final_error(width, centres.dtype) + 8 * gamma(width, np.float64)
        self._slope = 3 * gamma(width, dtype) * longest + returned

    def gaps(self, norms: np.ndarray) -> np.ndarray:
        """How far each row's runner-up must trail its best score to be returned as farther."""
        return self._slope * np.sqrt(norms + self._underflow)


def _label_on_a_line(framed: FramedRows, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Label rows of one column by bisection, and return those that rounding leaves tied.

    Centres on a line are too crowded for a product to tell apart. Distances only grow away from a
    row, so the two centres on each side of it show whether its nearest is the only one.
    """
    values, firsts = np.unique(centres, return_index=True)

    def label_tile(tile: slice) -> np.ndarray:
        rows = framed.read(tile)
        around = values.searchsorted(rows[:, 0]) + np.arange(-2, 2)[:, None]
        numbers = firsts.take(around, mode="clip")
        distances = np.array(
            [distances_to_centres(rows, centres, each, framed.metric) for each in numbers],
            centres.dtype,
        )
        nearest = distances == distances.min(axis=0)
        labels[tile] = np.where(nearest, numbers, 0).max(axis=0)
        return tile.start + (nearest & (numbers != labels[tile])).any(axis=0).nonzero()[0]

    return np.concatenate(framed.workers.map(label_tile, framed.tiles(1), framed.work(64)))


def _settle_close_calls(
    framed: FramedRows, centres: np.ndarray, unsettled: np.ndarray, labels: np.ndarray
) -> None:
    """Replace the labels of the ``unsettled`` rows."""
    metric = framed.metric
    if len(unsettled) * len(centres) * (framed.width + 16) <= _FEW_VALUES:
        i, j = np.divmod(np.arange(len(unsettled) * len(centres)), len(centres))
        with np.errstate(all="ignore"):
            distances = paired_distances(framed.read(unsettled), centres, i, j, metric)
        labels[unsettled] = distances.reshape(-1, len(centres)).argmin(axis=1)
        return
    scan, frame = Scan(centres, None, range(len(centres))), choose_frame(centres, metric)

    def search_block(block: slice) -> None:
        ids = unsettled[block]
        labels[ids] = search(framed.read(ids), scan, 1, metric, frame)[1][:, 0]

    work = framed.work(len(centres)) * len(unsettled) // len(framed.rows)
    work += 16 * pass_work(len(unsettled), framed.width)
    framed.workers.map(search_block, slices(len(unsettled), _SEARCH_BLOCK), work, uses_blas=True)


def frame_rows(rows: np.ndarray, metric: Metric, n_threads: int | None) -> FramedRows:
    """Raise `BadValueError` unless the rows are finite."""
    framed = FramedRows(rows, metric, n_threads)
    if np.isnan(framed.norms).any():  # Finite norms save a pass over the rows.
        check_finite(rows, n_threads)
    return framed
