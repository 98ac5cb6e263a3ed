"""Distances between rows of packed bits, counted a 64-bit word at a time."""

from __future__ import annotations

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.cpu.parallel import checkpoint, slices

# Pairs in one step, so that a word of each stays in the cache.
_CHUNK_PAIRS = 2**15
_CHUNK_ROWS = 2**12


def fill_by_counting(out: np.ndarray, X: np.ndarray, Y: np.ndarray, metric: Metric) -> None:
    """Write the distance from each row of ``X`` to each row of ``Y`` to ``out``."""
    A = _words(X)
    for columns in slices(len(Y), _CHUNK_ROWS):
        checkpoint()
        B = _words(Y[columns])
        is_jaccard = metric.name.endswith("jaccard")
        in_b = _bits_set(B) if is_jaccard else 0
        for rows in slices(len(X), _CHUNK_PAIRS // B.shape[1]):
            apart, whole = _bits_apart(A[:, rows], B), metric.n_booleans or 1
            if is_jaccard:  # A bit that is set in either row is counted twice by these.
                whole = np.maximum((_bits_set(A[:, rows])[:, None] + in_b + apart) >> 1, 1)
            np.divide(apart, whole, out=out[rows, columns], dtype=out.dtype)


def _words(rows: np.ndarray) -> np.ndarray:
    """Return the rows as columns of words, filled up with zeros."""
    if rows.shape[1] % 8:
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 8)])
    return np.ascontiguousarray(np.ascontiguousarray(rows).view(np.uint64).T)


def _bits_set(words: np.ndarray) -> np.ndarray:
    return np.bitwise_count(words).sum(axis=0, dtype=np.uint32)


def _bits_apart(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    shape = A.shape[1], B.shape[1]
    total = np.zeros(shape, np.uint16 if 64 * len(A) < 2**16 else np.uint32)
    gaps, counts = np.empty(shape, np.uint64), np.empty(shape, np.uint8)
    for a, b in zip(A, B, strict=True):
        total += np.bitwise_count(np.bitwise_xor(a[:, None], b, out=gaps), out=counts)
    return total
