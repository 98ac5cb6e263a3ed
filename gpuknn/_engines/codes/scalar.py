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

_TRIES = 8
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

    def encode(self, space: Space, residuals: np.ndarray, workers: Workers) -> np.ndarray:
        """The grid reaches as far as is best for normal values, or to the largest if that is less.
        Of a few sizes around that, a row takes the one that leaves the least error."""
        words = np.empty((len(residuals), self.code_bytes(space) // 4), np.uint32)

        def encode_tile(tile: slice) -> None:
            integers, factors = self._round(residuals[tile])
            words[tile, :-1], words[tile, -1] = self._pack(integers), factors.view(np.uint32)

        tiles = slices(len(residuals), max(1, _TILE_VALUES // space.columns))
        workers.map(encode_tile, tiles, 4 * _TRIES * pass_work(*residuals.shape))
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

    def deviations(self, space: Space, factors: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        """Return the standard deviations of the errors in rows' products with queries that are
        within ``reaches`` of the rows' lines: see cuda/codes/scalar.cuh."""
        return factors * (self._spacing / 3) * (reaches + factors * space.columns**0.5)

    @np.errstate(all="ignore")
    def _round(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return int8 values on the grid, and float32 factors."""
        squares = np.einsum("ij,ij->i", residuals, residuals)
        usual = (1.3 + self.bits / 3) * np.sqrt(squares / residuals.shape[1])
        reaches = np.minimum(usual, np.abs(residuals).max(axis=1)).clip(min=2.0**-40)
        sizes = 1 + (np.arange(_TRIES) - 3.5) * 0.16 * 2 ** (-self.bits / 2)
        scales = (128 / (sizes[:, None] * reaches)).astype(np.float32)
        factors, across = np.empty_like(scales), np.empty_like(scales)
        for i, scale in enumerate(scales[: 1 if self.bits == 1 else _TRIES]):
            scaled = residuals * scale[:, None]
            errors = self._nearest(scaled) - scaled
            shifts = np.einsum("ij,ij->i", errors, residuals) / squares
            factors[i:] = unit = 1 / (scale + shifts)
            across[i:] = (np.einsum("ij,ij->i", errors, errors) - shifts**2 * squares) * unit**2
        is_valid = np.isfinite(across) & (factors > 0)
        best = np.where(is_valid, across, np.inf).argmin(axis=0), np.arange(len(residuals))
        integers = self._nearest(residuals * scales[best][:, None]).astype(np.int8)
        return integers, np.where(is_valid[best], factors[best], np.float32(0))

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
