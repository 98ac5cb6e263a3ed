"""The backend that runs gpuknn's CUDA kernels."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..protocol import (
    Array,
    Compression,
    Found,
    HostRows,
    Metric,
    Precision,
    Quantiser,
    Space,
    Voters,
    Within,
)
from . import graph_build, runtime, votes
from .call import Call, check_numbers
from .coder import GpuCoder, place_quantiser, place_space, project, residual_parts
from .filtered import find_allowed, find_among
from .graph import GpuGraph, compress
from .index import GpuIndex, prepare
from .nearest import find_nearest
from .pairwise import fill_distances, max_workspace
from .partition import GpuPartition, GroupedPartition
from .points import Points
from .radius import count_within, find_within
from .search import find_neighbors
from .streamed_partition import StreamedPartition, StreamedPoints
from .streaming import StreamedIndex, find_streamed, prepare_streamed
from .subset import GpuSubset
from .views import Answers, Dropped, Matrix

_INT64 = np.dtype(np.int64)


def _lines_of(distances: Array) -> Matrix:
    """Stand in for the queries that some answers belong to."""
    return Matrix(0, 0, distances.itemsize == 8, 0, len(distances))


class GpuBackend:
    """`Backend` on one card. Raises `UnusableGpuError` if that card cannot be used."""

    def __init__(self, ordinal: int | None = None) -> None:
        self._runtime = runtime.open_runtime(ordinal)
        self.name = f"cuda:{self._runtime.ordinal}"
        self._streams: set[Hashable] = set()  # Each model has a backend of its own.

    def scope(self, X: object) -> AbstractContextManager[object]:
        return self._runtime.scope(X, self._streams)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._runtime.empty(shape, dtype)

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._runtime.host_empty(shape, dtype)

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        card = self._runtime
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
        source = card.pointer(X), X.shape, X.strides, X.dtype
        card.native.convert(*source, card.pointer(array), array.itemsize == 8, card.stream())
        return array

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        if out is None and isinstance(array, np.ndarray) and not self._runtime.is_resident(array):
            return array
        return self._runtime.download(array, out)

    def free_bytes(self) -> int:
        return self._runtime.free_bytes()

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[Array]:
        if size < len(X) and isinstance(X, np.ndarray) and not self._runtime.is_resident(X):
            return self._runtime.feed(X, dtype, size)
        return (self.asarray(X[first : first + size], dtype) for first in range(0, len(X), size))

    def prepare(self, rows: Array, metric: Metric, n_finite: int = 0) -> GpuIndex | StreamedIndex:
        with Call(self._runtime) as call:
            if isinstance(rows, HostRows):
                return prepare_streamed(call, rows, metric)
            return prepare(call, rows, metric, n_finite)

    def check_finite(self, rows: Array) -> None:
        with Call(self._runtime) as call:
            call.check_finite(call.view(rows))
            call.finish()

    def subset(self, mask: Any, numbers: Array | None = None, among: Any = None) -> GpuSubset:
        return GpuSubset(Call(self._runtime), mask, numbers, among)

    def knn(
        self, index: Any, queries: Array, k: int, precision: Precision, allowed: Any = None
    ) -> Found:
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            matrix = call.view(queries, index.metric)
            if isinstance(index, StreamedIndex):
                find_streamed(call, index, allowed, matrix, answers)
            elif allowed is None:
                find_neighbors(call, index, matrix, answers, precision)
            else:
                find_allowed(call, index, allowed, matrix, answers)
        return distances, indices

    def knn_among(self, rows: Array, metric: Metric, queries: Array, k: int, allowed: Any) -> Found:
        with Call(self._runtime) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            some = call.view(rows, metric, None if allowed is None else allowed.of)
            matrix = call.view(queries, metric)
            find_among(call, some, metric, matrix, len(queries), answers)
        return distances, indices

    def within(
        self,
        index: Any,
        queries: Array,
        radius: float,
        first: int | None = None,
        by_row: bool = False,
        maximum: int | None = None,
    ) -> Within:
        with Call(self._runtime) as call:
            return find_within(call, index, queries, radius, first, by_row, maximum)

    def count_within(self, index: Any, queries: Array, radius: float) -> np.ndarray:
        with Call(self._runtime) as call:
            return count_within(call, index, queries, radius)

    def drop_self(self, distances: Array, indices: Array, own: int | np.ndarray) -> Found:
        call, (count, k) = Call(self._runtime), indices.shape
        *result, target = call.new_answers(count, k - 1, distances.dtype)
        if isinstance(own, np.ndarray):
            dropped = Dropped(own=call.upload(own, _INT64))
        else:
            dropped = Dropped(first=own)
        source = self._answers((distances, indices))
        call.native.drop_self(source, target, _lines_of(distances), dropped, call.stream)
        return result[0], result[1]

    def merge(self, first: Found, second: Found, offset: int, k: int) -> Found:
        call, lines = Call(self._runtime), _lines_of(first[0])
        distances, indices, target = call.new_answers(lines.size, k, first[0].dtype)
        sources = self._answers(first), self._answers(second)
        call.native.merge_answers(*sources, offset, target, lines, call.stream)
        return distances, indices

    def _answers(self, found: Found) -> Answers:
        pointer = self._runtime.pointer
        return Answers(pointer(found[0]), pointer(found[1]), found[1].shape[1])

    def look_up(self, table: Array, places: Array) -> Array:
        call, pointer = Call(self._runtime), self._runtime.pointer
        found = self._runtime.empty(places.shape, table.dtype)
        call.native.look_up(
            call.items(table), pointer(places), places.size, pointer(found), call.stream
        )
        return found

    def distinct(self, column: Any) -> tuple[np.ndarray, Array]:
        return votes.distinct(Call(self._runtime), column)

    def vote(self, voters: Voters, labels: Sequence[Array], classes: Sequence[Array]) -> Array:
        return votes.vote(Call(self._runtime), voters, labels, classes)

    def shares(self, voters: Voters, labels: Array, n_classes: int) -> Array:
        return votes.shares(Call(self._runtime), voters, labels, n_classes)

    def any_weightless(self, weights: Array) -> bool:
        with Call(self._runtime) as call:
            return votes.any_weightless(call, weights)

    def average(self, voters: Voters, targets: Array) -> Array:
        return votes.average(Call(self._runtime), voters, targets)

    def pairwise(
        self, X: Array, Y: Array, metric: Metric, precision: Precision, first: int | None = None
    ) -> Array:
        distances = self._runtime.empty((len(X), len(Y)), X.dtype)
        with Call(self._runtime, max_workspace(X, Y)) as call:
            fill_distances(call, X, Y, metric, precision, first, self._runtime.pointer(distances))
        return distances

    def nearest(
        self, X: Array, Y: Array, metric: Metric, precision: Precision
    ) -> tuple[Array, Array]:
        card = self._runtime
        distances, indices = card.empty(len(X), X.dtype), card.empty(len(X), _INT64)
        answers = Answers(card.pointer(distances), card.pointer(indices), 1)
        with Call(card) as call:
            find_nearest(
                call, call.view(X, metric), call.view(Y, metric), metric, precision, answers
            )
        return distances, indices

    def take(self, array: Array, rows: np.ndarray) -> Array:
        card, (count, width) = self._runtime, array.shape
        check_numbers(rows, count)
        if isinstance(array, HostRows):
            return card.upload(array.array[rows], array.dtype)
        ids, taken = (
            card.upload(rows[:, None], np.int32),
            card.empty((len(rows), width), array.dtype),
        )
        source = Matrix(
            card.pointer(array), width, array.itemsize == 8, 0, len(rows), card.pointer(ids)
        )
        card.native.gather(source, card.pointer(taken), card.stream())
        return taken

    def partition(
        self,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        groups: int = 1,
        n_centres: int | None = None,
    ) -> GpuPartition | StreamedPartition:
        with Call(self._runtime) as call:
            if isinstance(rows, HostRows):
                return StreamedPartition(StreamedPoints(call, rows, weights, metric))
            points = Points(call, rows, weights, metric, precision, n_centres)
            return GpuPartition(points) if groups == 1 else GroupedPartition(points, groups)

    def project(self, space: Space, rows: Array) -> Array:
        with Call(self._runtime) as call:
            points = project(call, place_space(call, space), call.view(rows, space.metric))
            call.finish()
        return points

    def residual_parts(self, quantiser: Quantiser, points: Array, labels: Array) -> Array:
        with Call(self._runtime) as call:
            placed = place_quantiser(call, quantiser._replace(codebooks=None))
            return residual_parts(call, placed, points, self._runtime.pointer(labels))

    def coder(self, quantiser: Quantiser) -> GpuCoder:
        return GpuCoder(self._runtime, quantiser)

    def put(self, array: Array, rows: np.ndarray, values: Any) -> None:
        check_numbers(rows, len(array))
        if not self._runtime.is_resident(values):
            values = self._runtime.upload(values, array.dtype)
        graph_build.put(Call(self._runtime), array, rows, values)

    def keep_neighbors(self, neighbors: Array, rows: np.ndarray, found: Array) -> None:
        check_numbers(rows, len(neighbors))
        graph_build.keep_neighbors(Call(self._runtime), neighbors, rows, found)

    def splice(self, neighbors: Array, members: np.ndarray, lines: Array, n_kept: int) -> None:
        check_numbers(members, len(neighbors))
        graph_build.splice(Call(self._runtime), neighbors, members, lines, n_kept)

    def descend(self, vectors: Array, metric: Metric, neighbors: Array) -> Array:
        return graph_build.descend(Call(self._runtime), vectors, metric, neighbors)

    def prune_graph(self, neighbors: Array, degree: int) -> Array:
        return graph_build.prune(Call(self._runtime), neighbors, degree)

    def extend_graph(self, vectors: Array, metric: Metric, edges: Array, neighbors: Array) -> Array:
        return graph_build.extend(Call(self._runtime), vectors, metric, edges, neighbors)

    def unreachable(self, edges: Array, entries: np.ndarray) -> np.ndarray:
        check_numbers(entries, len(edges))
        return graph_build.unreachable(Call(self._runtime), edges, entries)

    def graph(
        self, vectors: Array, edges: Array, entries: np.ndarray, compression: Compression
    ) -> GpuGraph:
        with Call(self._runtime) as call:
            return GpuGraph(call, compress(call, vectors, edges, compression), entries)
