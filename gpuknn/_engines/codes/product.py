"""Product codes: each part of a residual is the number of its nearest codeword."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..._core.base.memory_limit import share_of_limit
from ..._core.base.progress import track
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.device.cpu.parallel import Workers
from ..kmeans import make_partition
from ..kmeans.cpu import frame_runs, label_runs
from .ops import split_residuals
from .types import Quantiser, Space

TRAINING_ROWS = 32768
_POOL_PER_CODEWORD = 4
_TRAINING_SHARE = 7 / 8
"""Of what is left of a memory limit. Training needs next to no workspace."""
_TRAINING_STEPS = 10


class ProductCodec:
    """See `Codec`. Part j's code is at bit ``j * bits`` of a row's, lowest bits first."""

    def __init__(self, codebooks: np.ndarray) -> None:
        self.codebooks = codebooks
        self.bits = int(codebooks.shape[1]).bit_length() - 1

    def code_bytes(self, space: Space) -> int:
        return -(-space.parts * self.bits // 8)

    def encode(
        self, space: Space, residuals: np.ndarray, centres: np.ndarray, workers: Workers
    ) -> np.ndarray:
        runs = frame_runs(np.ascontiguousarray(space.split(residuals)))
        labels = label_runs(runs, self.codebooks.astype(np.float32), workers)
        numbers = labels.T.astype(np.uint8, order="C")
        if self.bits == 8:
            return numbers
        stream = np.unpackbits(numbers[..., None], axis=2, count=self.bits, bitorder="little")
        return np.packbits(stream.reshape(len(numbers), -1), axis=1, bitorder="little")

    def decode(self, space: Space, codes: np.ndarray) -> np.ndarray:
        table, firsts, places, shifts = self._lookup
        if self.bits < 8:  # A number lies within two neighbouring bytes.
            pairs = codes.astype(np.uint16)
            pairs[:, :-1] |= pairs[:, 1:] << 8
            codes = (pairs.take(places, axis=1) >> shifts) & (2**self.bits - 1)
        used = space.parts * space.part_width
        residuals = table.take(codes + firsts, axis=0).reshape(len(codes), used)
        if used < space.columns:
            return np.hstack([residuals, np.zeros((len(codes), space.columns - used))])
        return residuals

    def norms(self, space: Space, residuals: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return np.square(self.decode(space, codes)).sum(axis=1)

    def kernel_tables(self, space: Space) -> np.ndarray:
        parts, size, part_width = self.codebooks.shape
        columns = min(part_width, 8)
        slices = np.swapaxes(self.codebooks.reshape(parts, size, -1, columns), 1, 2)
        padded = np.zeros((space.columns // columns, size, columns), np.float16)
        padded[: parts * part_width // columns] = slices.reshape(-1, size, columns)
        return padded

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, ...]:
        """All the codewords, for NumPy's fastest gather; each part's first; its byte and bit."""
        parts, size, _ = self.codebooks.shape
        places, shifts = np.divmod(self.bits * np.arange(parts), 8)
        table = self.codebooks.reshape(parts * size, -1).astype(np.float64)
        return table, size * np.arange(parts), places, shifts.astype(np.uint16)


def train_product_codec(
    backend: Backend, quantiser: Quantiser, points: Array, labels: Array, bits: int
) -> ProductCodec:
    """Run k-means on every part of the first points' residuals at once."""
    size, parts, width = 2**bits, quantiser.space.parts, quantiser.space.part_width
    # Each part of a row takes its residual, and a label, a distance and a nearest codeword.
    row_bytes, n_pooled = 4 * quantiser.space.columns + 16 * parts, _POOL_PER_CODEWORD * size
    count = max(share_of_limit(_TRAINING_SHARE, TRAINING_ROWS * row_bytes) // row_bytes, n_pooled)
    residuals = split_residuals(backend, quantiser, points[:n_pooled], labels[:n_pooled])
    candidates = backend.to_numpy(residuals).reshape(parts, -1, width)
    if len(points) <= size:  # Each row can have a codeword of its own.
        codebooks = candidates[:, np.arange(size) % len(points)]
        return ProductCodec(codebooks.astype(np.float16, order="C"))

    residuals = split_residuals(backend, quantiser, points[:count], labels[:count])
    partition = make_partition(backend, residuals, None, Metric("euclidean"), "exact", groups=parts)
    partition.place(seed_codewords(candidates, size))
    for _ in track(range(_TRAINING_STEPS), "training codebooks"):
        if partition.step().changed == 0:
            break
    return ProductCodec(partition.centres().reshape(parts, size, width).astype(np.float16))


def seed_codewords(candidates: np.ndarray, size: int) -> np.ndarray:
    """Return ``size`` seeds for each part, from float32 ones of shape (parts, count, width).

    The best codewords lie farther out than the rows do, the more so the narrower the part, and
    k-means is slow to move them there. So this takes all the longest candidates, and ever fewer of
    the shorter ones. It does nearly as well as k-means++, with no work for the backend.
    """
    parts, count, width = candidates.shape
    lengths = np.square(candidates).reshape(-1, width) @ np.ones(width, np.float32)
    # Positive floats sort as their bits do, whose lowest can carry a place faster than argsort.
    mask = (1 << count.bit_length()) - 1
    keys = lengths.view(np.int32).reshape(parts, count) & ~mask | np.arange(count, dtype=np.int32)
    keys.sort(axis=1)
    steps = np.arange(size)
    ranks = steps + ((count - size) * (steps / size) ** (1 + 3 / width)).astype(np.int64)
    chosen = (keys[:, count - 1 - ranks] & mask) + count * np.arange(parts)[:, None]
    return candidates.reshape(-1, width).take(chosen.ravel(), axis=0) * (1 + 0.2 / width)
