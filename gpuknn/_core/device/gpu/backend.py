"""The backend that runs gpuknn's CUDA kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from ...base.elements import ELEMENTS, UINT8
from ...base.types import Array, HostRows, Sliced
from . import runtime
from .call import Call, check_numbers
from .views import strided_at

_NOT_ARRAYS = HostRows, Sliced


class GpuBackend:
    """`Backend` on one card. Raises `UnusableGpuError` if that card cannot be used."""

    def __init__(self, ordinal: int | None = None) -> None:
        self.runtime = runtime.open_runtime(ordinal)
        self.name = f"cuda:{self.runtime.ordinal}"
        self._streams: set[Hashable] = set()  # Each model has a backend of its own.

    def scope(self, X: object) -> AbstractContextManager[object]:
        return self.runtime.scope(X, self._streams)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.runtime.empty(shape, dtype)

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self.runtime.host_empty(shape, dtype)

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        card = self.runtime
        if isinstance(X, _NOT_ARRAYS):
            X = X.array if isinstance(X, HostRows) else X
            if isinstance(X, Sliced):
                return X.copy(self, np.dtype(dtype))
        if not card.is_resident(X):
            X, copy = card.upload(X, dtype), False
        if (
            not copy
            and X.dtype == dtype
            and X.flags.c_contiguous
            and not card.pointer(X) % X.itemsize
        ):
            return X
        array = card.empty(X.shape, dtype)
        card.native.convert(
            strided_at(card, card.pointer(X), X),
            from_type=ELEMENTS[X.dtype].name,
            to=card.pointer(array),
            to_type=ELEMENTS[array.dtype].name,
            stream=card.stream(),
        )
        return array

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        if out is None and isinstance(array, np.ndarray) and not self.runtime.is_resident(array):
            return array
        return self.runtime.download(array, out)

    def free_bytes(self, enough: float = np.inf) -> int:
        return self.runtime.free_bytes(enough)

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[Array]:
        if isinstance(X, Sliced):
            if X.is_on_host and size < len(X):
                return self.runtime.feed(cast(Any, X), dtype, size)
            return (self.asarray(part, dtype) for part in X.parts(size))
        if size < len(X) and isinstance(X, np.ndarray) and not self.runtime.is_resident(X):
            return self.runtime.feed(X, dtype, size)
        return (self.asarray(X[first : first + size], dtype) for first in range(0, len(X), size))

    def check_finite(self, rows: Array) -> None:
        with Call(self.runtime) as call:
            call.check_finite(call.view(rows))
            call.finish()

    def pack_bits(self, X: Any) -> Any:
        card = self.runtime
        if not card.is_resident(X):
            if isinstance(X, np.ndarray):
                return np.packbits(X, axis=1)
            X = card.upload(X, X.dtype)
        bits = card.empty((len(X), -(-X.shape[1] // 8)), UINT8)
        booleans = strided_at(card, card.pointer(X), X)
        card.native.pack_bits(booleans, out=card.pointer(bits), stream=card.stream())
        return bits

    def take(self, array: Array, rows: np.ndarray) -> Array:
        check_numbers(rows, len(array))
        if isinstance(array, HostRows):
            return self.runtime.upload(array.array[rows], array.dtype)
        taken = self.runtime.empty((len(rows), array.shape[1]), array.dtype)
        self._move_rows(array, rows, taken, puts=False)
        return taken

    def write(self, array: Array, first: int, rows: Array) -> None:
        card, target = self.runtime, array[first : first + len(rows)]
        assert (target.shape, target.dtype) == (rows.shape, rows.dtype) and rows.flags.c_contiguous
        from_, to = card.pointer(rows), card.pointer(target)
        card.native.copy_bytes(from_=from_, to=to, bytes=rows.nbytes, stream=card.stream())

    def put(self, array: Array, rows: np.ndarray, values: Any) -> None:
        check_numbers(rows, len(array))
        if not self.runtime.is_resident(values):
            values = self.runtime.upload(values, array.dtype)
        self._move_rows(array, rows, values, puts=True)

    def _move_rows(self, array: Array, rows: np.ndarray, some: Array, *, puts: bool) -> None:
        card = self.runtime
        ids = card.upload(rows[:, None], np.int32)
        move = card.native.RowMove(
            array=card.readable_pointer(array),
            ids=card.pointer(ids),
            some=card.pointer(some),
            count=len(rows),
            row_bytes=array.shape[1] * array.itemsize,
            puts=puts,
        )
        card.native.move_rows(move, stream=card.stream())
