"""The operations of the backend protocol, on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..protocol import (
    BadValueError,
    Compression,
    Found,
    Metric,
    Precision,
    Quantiser,
    Space,
    Subset,
    Voters,
    Within,
    check_max_entries,
)
from . import answers, exact, votes
from .answers import CpuSubset, as_subset
from .checks import check_finite
from .coder import CpuCoder
from .edges import as_row_numbers, descend, extend_graph, prune, unreachable, without_own
from .exact import CpuIndex
from .graph import CpuGraph
from .labels import LABELLED_METRICS, MAX_CENTRES, FramedRows, label_rows, labelled_distances
from .matrix import distance_matrix
from .parallel import Workers, map_row_ranges, pass_work, slices
from .partition import CpuPartition
from .points import project, residuals, split_parts
from .screens import choose_frame, sample_rows, squared_norms

# Values that are projected in one step: the float64 temporaries stay in the cache.
_PROJECTED_VALUES = 2**17
# Likewise gathered, since Ctrl-C cannot stop one NumPy call.
_TAKEN_VALUES = 2**22


class CpuBackend:
    """Exact distances on up to ``n_threads`` threads, or on every usable core for None."""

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
            X, copy = X.get(), False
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

    def free_bytes(self) -> None:
        return None

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[np.ndarray]:
        return (self.asarray(X[first : first + size], dtype) for first in range(0, len(X), size))

    def prepare(self, rows: np.ndarray, metric: Metric, n_finite: int = 0) -> CpuIndex:
        norms = None
        if metric.name in ("euclidean", "sqeuclidean"):
            norms = np.concatenate(
                map_row_ranges(lambda part: squared_norms(rows[part]), rows.shape, self.n_threads)
            )
        if norms is None or np.isnan(norms).any():  # Finite norms save a pass over the rows.
            self._check_values(rows, metric)
        return CpuIndex(rows, metric, choose_frame(rows, metric), norms)

    def check_finite(self, rows: np.ndarray) -> None:
        check_finite(rows, self.n_threads)

    def subset(
        self, mask: Any, numbers: np.ndarray | None = None, among: Subset | None = None
    ) -> CpuSubset:
        mask = _on_host(mask)
        mask = mask.copy() if numbers is None else mask[numbers]
        if among is not None:
            mask &= as_subset(among).mask
        return CpuSubset(mask)

    def knn(
        self,
        index: CpuIndex,
        queries: np.ndarray,
        k: int,
        precision: Precision,
        allowed: Subset | None = None,
    ) -> Found:
        """Search exactly, whatever the ``precision``."""
        self._check_values(queries, index.metric)
        numbers = None if allowed is None else as_subset(allowed).numbers
        return exact.knn(index, queries, k, numbers, self.n_threads)

    def knn_among(
        self, rows: np.ndarray, metric: Metric, queries: np.ndarray, k: int, allowed: Subset | None
    ) -> Found:
        sample = rows if allowed is None else rows[sample_rows(as_subset(allowed).numbers)]
        frame = choose_frame(sample, metric)
        return self.knn(CpuIndex(rows, metric, frame, None), queries, k, "exact", allowed)

    def within(
        self,
        index: CpuIndex,
        queries: np.ndarray,
        radius: float,
        first: int | None = None,
        by_row: bool = False,
        maximum: int | None = None,
    ) -> Within:
        self._check_values(queries, index.metric)
        starts, distances, rows = found = exact.within(
            index, queries, radius, first, self.n_threads
        )
        check_max_entries(len(rows), maximum)
        if not by_row:
            return found
        order = np.argsort(
            np.repeat(np.arange(len(queries)) * len(index.rows), np.diff(starts)) + rows
        )
        return Within(starts, distances[order], rows[order])

    def count_within(self, index: CpuIndex, queries: np.ndarray, radius: float) -> np.ndarray:
        self._check_values(queries, index.metric)
        return exact.count_within(index, queries, radius, self.n_threads)

    def drop_self(self, distances: np.ndarray, indices: np.ndarray, own: int | np.ndarray) -> Found:
        return answers.drop_self(distances, indices, own)

    def merge(self, first: Found, second: Found, offset: int, k: int) -> Found:
        return answers.merge(first, second, offset, k)

    def look_up(self, table: np.ndarray, places: np.ndarray) -> np.ndarray:
        return table.take(places)

    def distinct(self, column: Any) -> tuple[np.ndarray, np.ndarray]:
        values, places = np.unique(_on_host(column), return_inverse=True)
        return values, places.astype(np.int32)

    def vote(
        self, voters: Voters, labels: Sequence[np.ndarray], classes: Sequence[np.ndarray]
    ) -> np.ndarray:
        return votes.vote(voters, labels, classes, self.n_threads)

    def shares(self, voters: Voters, labels: np.ndarray, n_classes: int) -> np.ndarray:
        return votes.shares(voters, labels, n_classes, self.n_threads)

    def any_weightless(self, weights: np.ndarray) -> bool:
        return not weights.any(axis=1).all()

    def average(self, voters: Voters, targets: np.ndarray) -> np.ndarray:
        return votes.average(voters, targets, self.n_threads)

    def pairwise(
        self,
        X: np.ndarray,
        Y: np.ndarray,
        metric: Metric,
        precision: Precision,
        first: int | None = None,
    ) -> np.ndarray:
        """Measure exactly, whatever the ``precision``."""
        self._check_values(Y, metric)
        if first is None:
            self._check_values(X, metric)
        return distance_matrix(X, Y, metric, self.n_threads)

    def nearest(
        self, X: np.ndarray, Y: np.ndarray, metric: Metric, precision: Precision
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search exactly, whatever the ``precision``."""
        if metric.name not in LABELLED_METRICS or len(Y) > MAX_CENTRES:
            distances, indices = self.knn(self.prepare(Y, metric), X, 1, precision)
            return distances[:, 0], indices[:, 0]
        check_finite(Y, self.n_threads)
        framed, Y = self._frame_rows(X, metric), Y.astype(X.dtype, copy=False)
        labels = label_rows(framed, Y)
        return labelled_distances(framed, Y, labels, metric, X.dtype), labels.astype(np.int64)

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

    def partition(
        self,
        rows: np.ndarray,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        groups: int = 1,
        n_centres: int | None = None,
    ) -> CpuPartition:
        """Label exactly, whatever the ``precision``."""
        return CpuPartition(self._frame_rows(rows, metric), weights, groups)

    def project(self, space: Space, rows: np.ndarray) -> np.ndarray:
        check_finite(rows, self.n_threads)
        points = np.empty((len(rows), space.columns), np.float32)

        def project_tile(tile: slice) -> None:
            points[tile] = project(space, rows[tile])

        rotates = space.rotation is not None
        work = 2 * pass_work(*points.shape) + rotates * 2 * rows.size * rows.shape[1]
        tiles = slices(len(rows), max(1, _PROJECTED_VALUES // space.columns))
        Workers(self.n_threads).map(project_tile, tiles, work, uses_blas=rotates)
        return points

    @np.errstate(all="ignore")
    def residual_parts(
        self, quantiser: Quantiser, points: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        parts = split_parts(quantiser.space, residuals(quantiser, points, labels))
        return np.ascontiguousarray(parts).reshape(-1, quantiser.space.part_width)

    def coder(self, quantiser: Quantiser) -> CpuCoder:
        return CpuCoder(self, quantiser, self.n_threads)

    def put(self, array: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        array[rows] = values

    def keep_neighbors(self, neighbors: np.ndarray, rows: np.ndarray, found: np.ndarray) -> None:
        neighbors[rows] = found[without_own(found, rows)].reshape(len(rows), neighbors.shape[1])

    def splice(
        self, neighbors: np.ndarray, members: np.ndarray, lines: np.ndarray, n_kept: int
    ) -> None:
        width = neighbors.shape[1]
        for tile in slices(len(members), max(1, _TAKEN_VALUES // (width * n_kept))):
            rows, offered = members[tile], members[lines[tile]]
            is_kept = (offered[:, None] == neighbors[rows, :n_kept, None]).any(axis=1)
            order = is_kept.argsort(axis=1, kind="stable")[:, : width - n_kept]
            neighbors[rows, n_kept:] = np.take_along_axis(offered, order, axis=1)

    def descend(self, vectors: np.ndarray, metric: Metric, neighbors: np.ndarray) -> np.ndarray:
        return descend(vectors, metric, neighbors, Workers(self.n_threads))

    def prune_graph(self, neighbors: np.ndarray, degree: int) -> np.ndarray:
        return prune(neighbors, degree, Workers(self.n_threads))

    def extend_graph(
        self, vectors: np.ndarray, metric: Metric, edges: np.ndarray, neighbors: np.ndarray
    ) -> np.ndarray:
        return extend_graph(vectors, metric, edges, neighbors, Workers(self.n_threads))

    def unreachable(self, edges: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return unreachable(edges, entries)

    def graph(
        self, vectors: np.ndarray, edges: np.ndarray, entries: np.ndarray, compression: Compression
    ) -> CpuGraph:
        """Walk the vectors themselves, whatever the ``compression``."""
        entries = as_row_numbers(entries, len(vectors))
        return CpuGraph(self, vectors, compression.space, edges, entries, self.n_threads)

    def _frame_rows(self, rows: np.ndarray, metric: Metric) -> FramedRows:
        framed = FramedRows(rows, metric, self.n_threads)
        if np.isnan(framed.norms).any():  # Finite norms save a pass over the rows.
            check_finite(rows, self.n_threads)
        return framed

    def _check_values(self, X: np.ndarray, metric: Metric) -> None:
        check_finite(X, self.n_threads)
        if metric.takes_distributions and X.min() < 0:
            raise BadValueError("negative")


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(array.get())
