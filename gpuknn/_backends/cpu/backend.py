"""The operations of the backend protocol, on NumPy arrays."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..protocol import BadValueError, Compression, Metric, Precision, Quantiser, Space
from .checks import check_finite
from .coder import CpuCoder
from .edges import as_row_numbers, descend, prune, unreachable, without_own
from .graph import CpuGraph
from .labels import LABELLED_METRICS, MOST_CENTRES, FramedRows, label_rows, labelled_distances
from .matrix import distance_matrix
from .parallel import Workers, map_row_ranges, map_tasks, pass_work, slices, split_search
from .partition import CpuPartition
from .points import project, residuals, split_parts
from .screens import Frame, choose_frame, squared_norms
from .search import merge_answers, search

# Values that are projected in one step: the float64 temporaries stay in the cache.
_PROJECTED_VALUES = 2**17


class CpuIndex(NamedTuple):
    """Rows and the frame that they are screened in. It holds no second copy of them."""

    rows: np.ndarray
    metric: Metric
    frame: Frame
    norms: np.ndarray | None
    """The rows' `squared_norms`, under the euclidean metrics."""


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

    def prepare(self, rows: np.ndarray, metric: Metric) -> CpuIndex:
        norms = None
        if metric.name in ("euclidean", "sqeuclidean"):
            norms = np.concatenate(
                map_row_ranges(lambda part: squared_norms(rows[part]), rows.shape, self.n_threads)
            )
        if norms is None or np.isnan(norms).any():  # Finite norms save a pass over the rows.
            self._check_values(rows, metric)
        return CpuIndex(rows, metric, choose_frame(rows, metric), norms)

    def knn(
        self, index: CpuIndex, queries: np.ndarray, k: int, precision: Precision
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search exactly, whatever the ``precision``."""
        rows, metric, frame, norms = index
        self._check_values(queries, metric)
        n_rows, width = rows.shape
        blocks, shards, n_workers = split_search(
            len(queries), n_rows, width, k, metric, self.n_threads
        )

        def search_shard(task: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
            block, shard = task
            known = None if norms is None else norms[shard]
            distances, indices = search(queries[block], rows[shard], k, metric, frame, known)
            return distances, indices + shard.start

        distances = np.empty((len(queries), k), queries.dtype)
        indices = np.empty((len(queries), k), np.int64)
        tasks = [(block, shard) for block in blocks for shard in shards]
        with map_tasks(search_shard, tasks, n_workers) as answers:
            for block in blocks:
                distances[block], indices[block] = merge_answers([next(answers) for _ in shards])
        return distances, indices

    def drop_self(
        self, distances: np.ndarray, indices: np.ndarray, first: int
    ) -> tuple[np.ndarray, np.ndarray]:
        n_queries, k = indices.shape
        keep = indices != np.arange(first, first + n_queries)[:, None]
        absent = np.flatnonzero(keep.all(axis=1))
        # Copies all tie. Otherwise, as under inner product, the row is just not that near itself.
        crowded_out = distances[absent, 0] == distances[absent, -1]
        keep[absent, np.where(crowded_out, 0, -1)] = False
        shape = (n_queries, k - 1)
        return distances[keep].reshape(shape), indices[keep].reshape(shape)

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
        if metric.name not in LABELLED_METRICS or len(Y) > MOST_CENTRES:
            distances, indices = self.knn(self.prepare(Y, metric), X, 1, precision)
            return distances[:, 0], indices[:, 0]
        check_finite(Y, self.n_threads)
        framed, Y = self._frame_rows(X, metric), Y.astype(X.dtype, copy=False)
        labels = label_rows(framed, Y)
        return labelled_distances(framed, Y, labels, metric, X.dtype), labels.astype(np.int64)

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return array.take(rows, axis=0)

    def partition(
        self,
        rows: np.ndarray,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        groups: int = 1,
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

    def descend(self, vectors: np.ndarray, metric: Metric, neighbors: np.ndarray) -> np.ndarray:
        return descend(vectors, metric, neighbors, Workers(self.n_threads))

    def prune_graph(self, neighbors: np.ndarray, degree: int) -> np.ndarray:
        return prune(neighbors, degree, Workers(self.n_threads))

    def unreachable(self, edges: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return unreachable(edges, entries)

    def graph(
        self, vectors: np.ndarray, edges: np.ndarray, entries: np.ndarray, compression: Compression
    ) -> CpuGraph:
        """Walk the vectors themselves, whatever the ``compression``."""
        entries = as_row_numbers(entries, len(vectors))
        return CpuGraph(self, vectors, compression.space.metric, edges, entries, self.n_threads)

    def _frame_rows(self, rows: np.ndarray, metric: Metric) -> FramedRows:
        framed = FramedRows(rows, metric, self.n_threads)
        if np.isnan(framed.norms).any():  # Finite norms save a pass over the rows.
            check_finite(rows, self.n_threads)
        return framed

    def _check_values(self, X: np.ndarray, metric: Metric) -> None:
        check_finite(X, self.n_threads)
        if metric.takes_distributions and X.min() < 0:
            raise BadValueError("negative")
