"""`Backend` on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.elements import as_bits
from ...base.types import Sliced
from .checks import check_finite
from .parallel import Workers, map_row_ranges, pass_work, slices

# Values that are gathered in one step, since Ctrl-C cannot stop one NumPy call.
_TAKEN_VALUES = 2**22


class CpuBackend:
    """Runs on up to ``n_threads`` threads, or on every usable core for None."""

    def __init__(self, n_threads: int | None = None) -> None:
        self.n_threads = n_threads

    @property
    def name(self) -> str:
        return "cpu"

    def scope(self, X: object) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.empty(shape, dtype)

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> np.ndarray:
        if not isinstance(X, np.ndarray):
            if isinstance(X, Sliced):
                return X.copy(self, np.dtype(dtype))
            X, copy = on_host(X), False
        if not copy and X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned:
            return np.asarray(X)
        result = np.empty(X.shape, dtype)

        def copy_range(rows: slice) -> None:
            result[rows] = X[rows]

        map_row_ranges(copy_range, X.shape, self.n_threads)
        return result

    def to_numpy(self, array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            return array
        out[...] = array
        return out

    def free_bytes(self, enough: float = np.inf) -> None:
        return None

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[np.ndarray]:
        if isinstance(X, Sliced):
            return (self.asarray(part, dtype) for part in X.parts(size))
        return (self.asarray(X[first : first + size], dtype) for first in range(0, len(X), size))

    def check_finite(self, rows: np.ndarray) -> None:
        check_finite(rows, self.n_threads)

    def pack_bits(self, X: Any) -> np.ndarray:
        return np.packbits(on_host(X), axis=1)

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        shape = len(rows), *array.shape[1:]
        if math.prod(shape) <= _TAKEN_VALUES:
            return array.take(rows, axis=0)
        result = np.empty(shape, array.dtype)

        def take_range(part: slice) -> None:
            result[part] = array.take(rows[part], axis=0)

        parts = slices(len(rows), max(1, _TAKEN_VALUES // result[0].size))
        Workers(self.n_threads).map(take_range, parts, pass_work(len(rows), result[0].size))
        return result

    def write(self, array: np.ndarray, first: int, rows: np.ndarray) -> None:
        array[first : first + len(rows)] = rows

    def put(self, array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        array[rows] = values


def on_host(array: Any) -> np.ndarray:
    """Take a NumPy or a CuPy array of any shape."""
    if isinstance(array, np.ndarray):
        return array
    return np.asarray(as_bits(array).get()).view(array.dtype)
