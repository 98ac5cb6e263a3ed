"""Searching a graph: a compiled walk finds candidates, and the metric's definition ranks them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..protocol import Backend, Metric, Walk
from .checks import check_finite
from .distances import paired_distances
from .edges import as_row_numbers, without_own
from .extension import native
from .parallel import Workers, gather_work, slices

# A task takes some milliseconds, so threads end together and Ctrl-C is heard.
_TASK_WORK = 2 * 10**8


@dataclass(frozen=True, eq=False)
class CpuGraph:
    """See `Graph`. A walk starts from all the entries that it has room for."""

    backend: Backend
    vectors: np.ndarray
    metric: Metric
    edges: np.ndarray
    entries: np.ndarray
    n_threads: int | None

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def with_entries(self, entries: np.ndarray) -> CpuGraph:
        return replace(self, entries=as_row_numbers(entries, len(self.vectors)))

    def search(
        self, queries: np.ndarray, k: int, walk: Walk, hidden: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if not 1 <= k <= walk.n_candidates <= walk.itopk_size:
            raise ValueError(f"{walk} does not suit k={k}.")
        if k > (n_visible := len(self.vectors) - (hidden is not None)):
            raise ValueError(f"Cannot find k={k} rows among {n_visible}.")
        check_finite(queries, self.n_threads)
        distances = np.empty((len(queries), k), queries.dtype)
        indices = np.empty((len(queries), k), np.int64)

        def answer(tile: slice) -> None:
            rows = self._walk(queries[tile], walk, None if hidden is None else hidden[tile])
            distances[tile], indices[tile] = self._rank(queries[tile], rows, k)

        n_scored = len(self.entries) + walk.itopk_size * (1 + self.edges.shape[1] // 2)
        work = gather_work(n_scored, queries.shape[1])
        tiles = slices(len(queries), max(1, _TASK_WORK // work))
        Workers(self.n_threads).map(answer, tiles, len(queries) * work)

        if (short := np.flatnonzero(indices[:, -1] < 0)).size:
            if not walk.falls_back:
                raise RuntimeError(f"The walks of {len(short)} queries reach fewer than {k} rows.")
            distances[short], indices[short] = self._search_exactly(
                queries[short], k, None if hidden is None else hidden[short]
            )
        return distances, indices

    def _walk(self, queries: np.ndarray, walk: Walk, hidden: np.ndarray | None) -> np.ndarray:
        """Return each query's candidates, and -1 for any that it lacks."""
        rows = np.empty((len(queries), walk.n_candidates), np.int32)
        native.walk(
            self.vectors,
            self.metric.name,
            self.edges,
            self.entries,
            queries.astype(np.float64, copy=False),
            hidden,
            walk.itopk_size,
            walk.search_width or 1,
            rows,
        )
        return rows

    def _rank(self, queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        distances = np.full(rows.shape, np.nan, queries.dtype)  # It sorts after even infinity.
        pairs = (rows >= 0).nonzero()
        distances[pairs] = paired_distances(
            queries, self.vectors, pairs[0], rows[pairs], self.metric
        )
        first = np.arange(len(rows))[:, None], np.lexsort((rows, distances))[:, :k]
        return distances[first], rows[first]

    def _search_exactly(
        self, queries: np.ndarray, k: int, hidden: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        index = self.backend.prepare(self.vectors, self.metric)
        if hidden is None:
            return self.backend.knn(index, queries, k, "exact")
        distances, indices = self.backend.knn(index, queries, k + 1, "exact")
        keep = without_own(indices, hidden)
        return distances[keep].reshape(-1, k), indices[keep].reshape(-1, k)
