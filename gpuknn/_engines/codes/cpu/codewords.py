"""Product codes: choosing each part's codeword, packing the choices, and looking them up."""

from __future__ import annotations

import numpy as np

from ...._core.device.cpu.parallel import Workers
from ...kmeans.cpu import frame_runs, label_runs


class Codewords:
    """The codebooks of a `Quantiser`, laid out for NumPy's fastest gather."""

    def __init__(self, codebooks: np.ndarray, columns: int) -> None:
        parts, size, _ = codebooks.shape
        self._codebooks, self._columns = codebooks.astype(np.float32), columns
        self._bits = size.bit_length() - 1
        self._table = codebooks.reshape(parts * size, -1).astype(np.float64)
        self._firsts = size * np.arange(parts)
        self._bytes, shifts = np.divmod(self._bits * np.arange(parts), 8)
        self._shifts = shifts.astype(np.uint16)

    def encode(self, parts: np.ndarray, workers: Workers) -> np.ndarray:
        """Return the packed codes of residuals with the shape (parts, n, part_width)."""
        labels = label_runs(frame_runs(np.ascontiguousarray(parts)), self._codebooks, workers)
        numbers = labels.T.astype(np.uint8, order="C")
        if self._bits == 8:
            return numbers
        stream = np.unpackbits(numbers[..., None], axis=2, count=self._bits, bitorder="little")
        return np.packbits(stream.reshape(len(numbers), -1), axis=1, bitorder="little")

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Return what `Quantiser.decode` defines, in float64."""
        if self._bits < 8:  # A number lies within two neighbouring bytes.
            pairs = codes.astype(np.uint16)
            pairs[:, :-1] |= pairs[:, 1:] << 8
            codes = (pairs.take(self._bytes, axis=1) >> self._shifts) & (2**self._bits - 1)
        residuals = self._table.take(codes + self._firsts, axis=0).reshape(len(codes), -1)
        if padding := self._columns - residuals.shape[1]:
            return np.hstack([residuals, np.zeros((len(codes), padding))])
        return residuals
