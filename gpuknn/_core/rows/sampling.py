"""Samples of the rows that an index is built from, wherever those rows are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..base.elements import KEPT
from ..base.types import Array
from ..device.backend import Backend
from .batches import needs_no_copy, row_batches

_BLOCK = 16384
MAX_HELD_OUT = 2000
_HOLD_OUT_FROM = 1024
"""Fewer rows have none to spare."""


class RowSampler:
    """Rows to train on, and others to measure recall with, which training would flatter.

    They are the two ends of a sequence of all the rows in steps of the golden ratio. Any stretch of
    that is an even sample even of sorted rows, and needs no permutation of them all.
    """

    def __init__(self, n_rows: int, random_state: np.random.RandomState) -> None:
        self._n_rows = n_rows
        self._start = int(random_state.randint(n_rows))
        self._stride = round(n_rows * (math.sqrt(5) - 1) / 2)
        while math.gcd(self._stride, n_rows) != 1:
            self._stride += 1
        self._n_held_out = min(n_rows // 4, MAX_HELD_OUT) if n_rows >= _HOLD_OUT_FROM else 0

    def training(self, maximum: int, minimum: int = 1) -> np.ndarray:
        """Return distinct row numbers. They include held-out ones only to make up ``minimum``."""
        return self.draw(max(minimum, min(maximum, self._n_rows - self._n_held_out)))

    def held_out(self) -> np.ndarray:
        """Return the numbers of the rows kept from training, or of all if there are few."""
        count = self._n_held_out or self._n_rows
        return self.draw(count, -count)

    def draw(self, count: int, first: int = 0) -> np.ndarray:
        """Return the row numbers at ``count`` steps of the sequence, from step ``first``."""
        n_rows, start = self._n_rows, self._start + first * self._stride
        # Remainders and temporaries are what cost time, so only one block's steps take them.
        kind: Any = np.int32 if n_rows < 2**31 else np.int64
        within = (np.arange(min(count, _BLOCK)) * self._stride % n_rows).astype(kind)
        steps = np.empty(count, kind)
        for at in range(0, count, _BLOCK):
            block = steps[at : at + _BLOCK]
            np.subtract(within[: len(block)], -(start + at * self._stride) % n_rows, out=block)
            block += (block < 0) * kind(n_rows)
        return steps


def gather(backend: Backend, X: Any, numbers: np.ndarray, dtype: np.dtype) -> Array:
    """Bring some rows of a source, or of an array of any type and layout, into the backend."""
    if isinstance(X, np.ndarray):
        return backend.asarray(X[numbers], dtype)
    if hasattr(X, "gather"):  # a `Source`, or `JoinedRows`
        return X.gather(backend, numbers, dtype)
    if (X.dtype == dtype or X.dtype in KEPT) and needs_no_copy(X, X.dtype):
        taken = backend.take(backend.asarray(X, X.dtype), numbers)
        return taken if X.dtype == dtype else backend.asarray(taken, dtype)

    # Only an `Array` can be gathered from, and a converted copy of all the rows might not fit.
    ascending, places = np.unique(numbers, return_inverse=True)
    rows = backend.empty((len(ascending), X.shape[1]), dtype)
    for batch in row_batches(X.shape, dtype):
        first, last = ascending.searchsorted([batch.start, batch.stop]).tolist()
        if first < last:
            converted = backend.asarray(X[batch], dtype)
            backend.write(rows, first, backend.take(converted, ascending[first:last] - batch.start))
    return backend.take(rows, places)
