"""The backend that runs gpuknn's CUDA kernels."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..protocol import Array, Metric, Precision
from . import runtime
from .call import Call
from .index import GpuIndex, prepare
from .pairwise import fill_distances, workspace_budget
from .search import find_neighbors
from .views import Answers


class GpuBackend:
    """`Backend` on one card. Raises `UnusableGpuError` if that card cannot be used."""

    def __init__(self, ordinal: int | None = None) -> None:
        self._runtime = runtime.open_runtime(ordinal)
        self.name = f"cuda:{self._runtime.ordinal}"

    def scope(self, X: object) -> AbstractContextManager[object]:
        return self._runtime.scope(X)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._runtime.empty(shape, dtype)

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        card = self._runtime
        if not card.is_resident(X):
            X, copy = card.upload(X, dtype), False
        usable = X.dtype == dtype and X.flags.c_contiguous and card.pointer(X) % X.itemsize == 0
        if usable and not copy:
            return X
        array = card.empty(X.shape, dtype)
        source = card.pointer(X), X.shape, X.strides, X.dtype
        card.native.convert(*source, card.pointer(array), array.itemsize == 8, card.stream())
        return array

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        return self._runtime.download(array, out)

    def prepare(self, rows: Array, metric: Metric) -> GpuIndex:
        with Call(self._runtime) as call:
            return prepare(call, rows, metric)

    def knn(
        self, index: GpuIndex, queries: Array, k: int, precision: Precision
    ) -> tuple[Array, Array]:
        result = self._new_answers(len(queries), k, queries.dtype)
        with Call(self._runtime) as call:
            find_neighbors(call, index, queries, self._view(*result), precision)
        return result

    def drop_self(self, distances: Array, indices: Array, first: int) -> tuple[Array, Array]:
        count, k = indices.shape
        result = self._new_answers(count, k - 1, distances.dtype)
        views = self._view(distances, indices), self._view(*result)
        is_double = distances.itemsize == 8
        self._runtime.native.drop_self(*views, is_double, first, count, self._runtime.stream())
        return result

    def pairwise(
        self, X: Array, Y: Array, metric: Metric, precision: Precision, first: int | None = None
    ) -> Array:
        distances = self._runtime.empty((len(X), len(Y)), X.dtype)
        with Call(self._runtime, workspace_budget(X, Y)) as call:
            fill_distances(call, X, Y, metric, precision, first, distances)
        return distances

    def _new_answers(self, count: int, k: int, dtype: DTypeLike) -> tuple[Array, Array]:
        return self._runtime.empty((count, k), dtype), self._runtime.empty((count, k), np.int64)

    def _view(self, distances: Array, indices: Array) -> Answers:
        pointer = self._runtime.pointer
        return Answers(pointer(distances), pointer(indices), indices.shape[1])
