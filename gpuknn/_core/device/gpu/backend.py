"""The backend that runs gpuknn's CUDA kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.elements import ELEMENTS, KEPT, REAL_OF_SIZE
from ...base.types import Array, HostRows
from . import runtime
from .call import Call, check_numbers
from .views import matrix_at, strided_at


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
        X = X.array if isinstance(X, HostRows) else X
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

    def free_bytes(self) -> int:
        return self.runtime.free_bytes()

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[Array]:
        if size < len(X) and isinstance(X, np.ndarray) and not self.runtime.is_resident(X):
            return self.runtime.feed(X, dtype, size)
        return (self.asarray(X[first : first + size], dtype) for first in range(0, len(X), size))

    def check_finite(self, rows: Array) -> None:
        with Call(self.runtime) as call:
            call.check_finite(call.view(rows))
            call.finish()

    def take(self, array: Array, rows: np.ndarray) -> Array:
        card, (count, width) = self.runtime, array.shape
        check_numbers(rows, count)
        if isinstance(array, HostRows):
            return card.upload(array.array[rows], array.dtype)
        ids = card.upload(rows[:, None], np.int32)
        taken = card.empty((len(rows), width), array.dtype)
        # Row numbers are moved as floats of their size.
        dtype = array.dtype if array.dtype in KEPT else REAL_OF_SIZE[array.itemsize]
        source = matrix_at(card, card.pointer(array), len(rows), width, dtype)
        source = source._replace(ids=card.pointer(ids))
        card.native.gather(source, out=card.pointer(taken), stream=card.stream())
        return taken

    def put(self, array: Array, rows: np.ndarray, values: Any) -> None:
        check_numbers(rows, len(array))
        if not self.runtime.is_resident(values):
            values = self.runtime.upload(values, array.dtype)
        call, pointer = Call(self.runtime), self.runtime.pointer
        words = array.shape[1] * array.itemsize // 4  # Items of 8 bytes are copied as two of 4.
        target, source = (
            call.native.Edges(data=pointer(each), count=len(each), degree=words)
            for each in (array, values)
        )
        ids = call.upload(rows, np.int32)
        call.native.put_rows(to=target, rows=ids, values=source, stream=call.stream)
