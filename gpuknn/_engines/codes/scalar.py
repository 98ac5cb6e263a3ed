"""Scalar codes (RaBitQ): each column of a mixed residual is rounded to a few bits.

A row also has a factor, which makes its decoded residual the true one plus an error at right angles
to it. So an estimate has no bias, and its error shrinks as the query nears the row.
cuda/codes/scalar.cuh gives the layout of the bits.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._core.device.cpu.parallel import Workers, pass_work, slices
from .mixing import GROUP
from .types import Space

_TRIES, _BISECTIONS = 8, 5
_TILE_VALUES = 2**16
_EACH_BYTE = 0x01010101


class ScalarCodec:
    """See `Codec`. It has learnt nothing, and so suits any rows."""

    codebooks = None

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._spacing, self._offset = 256 >> bits, 0x80 >> bits

    def code_bytes(self, space: Space) -> int:
        return space.columns * self.bits // 8 + 4

    def encode(
        self, space: Space, residuals: np.ndarray, centres: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """The grid reaches as far as is best for normal values, or to the largest if that is less.
        Of a few sizes around that, a row takes the one that leaves the least error.

        Then its rounding leans, so that the error is also at right angles to its centre. That flips
        a few codes, and is worth two bits to a query near the mean of the rows, such as a blend of
        many: from every list, it lies in that direction.
        """
        words = np.empty((len(residuals), self.code_bytes(space) // 4), np.uint32)

        def encode_tile(tile: slice) -> None:
            integers, factors = self._round(residuals[tile], centres[tile])
            words[tile, :-1], words[tile, -1] = self._pack(integers), factors.view(np.uint32)

        tiles = slices(len(residuals), max(1, _TILE_VALUES // space.columns))
        workers.map(encode_tile, tiles, 4 * (_TRIES + _BISECTIONS) * pass_work(*residuals.shape))
        return words.view(np.uint8)

    def decode(self, space: Space, codes: np.ndarray) -> np.ndarray:
        words = np.ascontiguousarray(codes).view(np.uint32)
        stored = words[:, :-1].reshape(-1, self.bits)
        integers = np.full((len(stored), 8), _EACH_BYTE * self._offset, np.uint32)
        for sources, shifts, place, mask in self._fields():
            integers |= (stored.take(sources, axis=1) >> shifts & mask) << place
        factors = words[:, -1:].view(np.float32).astype(np.float64)
        return integers.view(np.int8).reshape(len(codes), space.columns) * factors

    def norms(self, space: Space, residuals: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return np.square(residuals, dtype=np.float64).sum(axis=1)

    def kernel_tables(self, space: Space) -> None:
        return None

    def factors(self, codes: np.ndarray) -> np.ndarray:
        """Return what each row's integers are multiplied by."""
        return np.ascontiguousarray(codes[:, -4:]).view(np.float32)[:, 0]

    def error_bounds(
        self, space: Space, factors: np.ndarray, reaches: np.ndarray, deviations: float
    ) -> np.ndarray:
        """Return so many standard deviations of the errors in rows' products with queries, which
        seem to be within ``reaches`` of the rows' lines: see cuda/codes/scalar.cuh."""
        errors = deviations * factors * (self._spacing / 3)
        return errors * (reaches + 2 * errors + factors * space.columns**0.5)

    @np.errstate(all="ignore")
    def _round(self, residuals: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return int8 values on the grid, and float32 factors."""
        squares = _dots(residuals, residuals)
        scales = self._scales(residuals, squares)
        scaled = residuals * scales
        directions = centres - _dots(centres, residuals) / squares * residuals
        across = _dots(directions, directions)
        is_apart = across > 2.0**-12 * _dots(centres, centres) + 2.0**-80
        directions = np.where(is_apart, directions / np.sqrt(across), np.float32(0))
        integers = self._nearest(scaled + self._leans(scaled, directions) * directions)
        inverses = (scales + _dots(integers - scaled, residuals) / squares)[:, 0]
        return integers.astype(np.int8), np.where(inverses > 2.0**-20, 1 / inverses, np.float32(0))

    def _scales(self, residuals: np.ndarray, squares: np.ndarray) -> np.ndarray:
        usual = (1.3 + self.bits / 3) * np.sqrt(squares / residuals.shape[1])
        reaches = np.minimum(usual, np.abs(residuals).max(axis=1, keepdims=True)).clip(2.0**-40)
        best, lowest = 128 / reaches, np.full_like(squares, np.inf)
        for i in range(_TRIES):
            scales = 128 / (reaches * (1 + (i - 3.5) * 0.16 * 2 ** (-self.bits / 2)))
            errors = self._nearest(scaled := residuals * scales) - scaled
            shifts = _dots(errors, residuals) / squares
            across = (_dots(errors, errors) - shifts**2 * squares) / (scales + shifts) ** 2
            best, lowest = np.where(across < lowest, scales, best), np.fmin(across, lowest)
        return best

    def _leans(self, scaled: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Bisect for how far to move values along unit vectors, so that they err least that way."""
        best = leans = np.zeros((len(scaled), 1), np.float32)
        errors = _dots(self._nearest(scaled) - scaled, directions)
        lowest = np.abs(errors)
        steps = 2.5 * lowest + 4 * self._spacing / scaled.shape[1] ** 0.5
        for _ in range(_BISECTIONS):
            leans = leans - np.copysign(steps := steps / 2, errors)
            errors = _dots(self._nearest(scaled + leans * directions) - scaled, directions)
            best, lowest = np.where(abs(errors) < lowest, leans, best), np.fmin(abs(errors), lowest)
        return best

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        steps = (values - self._offset) * (1 / self._spacing)
        count = 2 ** (self.bits - 1)
        np.rint(steps.clip(-count, count - 1, out=steps), out=steps)
        return steps * self._spacing + self._offset

    def _pack(self, integers: np.ndarray) -> np.ndarray:
        words = np.ascontiguousarray(integers).reshape(-1, GROUP).view(np.uint32)
        stored = np.zeros((len(words), self.bits), np.uint32)
        for sources, shifts, place, mask in self._fields():
            for word, source, shift in zip(words.T, sources, shifts, strict=True):
                stored[:, source] |= (word >> place & mask) << shift
        return stored.reshape(len(integers), -1)

    def _fields(self) -> Iterator[tuple[np.ndarray, np.ndarray, int, int]]:
        """Yield, for each field: the stored word and the shift that have it for each word of
        integers, its shift among those, and its mask."""
        done = 0
        while done < self.bits:
            width = next(width for width in (4, 2, 1) if width <= self.bits - done)
            words, places = np.divmod(np.arange(8, dtype=np.uint32), 8 // width)
            yield done + words, places * width, 8 - done - width, _EACH_BYTE * (2**width - 1)
            done += width


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, as a column."""
    return np.einsum("ij,ij->i", first, second)[:, None]
