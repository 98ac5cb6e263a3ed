"""A compiled beam search finds candidates, and the metric's definition ranks them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.backend import Backend
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_finite
from ...._core.device.cpu.parallel import Workers, gather_work, slices
from ...codes import Space
from ...distances.cpu import paired_distances
from ...exact import knn_among
from ...filters import Subset
from ...filters.cpu import as_subset
from ...index import DOUBTFUL, Attempt, Margin, without_own
from .. import ops
from ..ops import Beam, Compression
from .edges import as_row_numbers
from .extension import native

# A task takes some milliseconds, so threads end together and Ctrl-C is heard.
_TASK_WORK = 2 * 10**8


@dataclass(frozen=True, eq=False)
class CpuGraph:
    """See `Graph`. A search starts from all the entries that it has room for."""

    backend: Backend
    vectors: np.ndarray
    space: Space
    edges: np.ndarray
    entries: np.ndarray
    n_threads: int | None

    @property
    def metric(self) -> Metric:
        return self.space.metric

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def with_entries(self, entries: np.ndarray) -> CpuGraph:
        return replace(self, entries=as_row_numbers(entries, len(self.vectors)))

    def search(
        self,
        queries: np.ndarray,
        k: int,
        beam: Beam,
        hidden: np.ndarray | None = None,
        allowed: Subset | None = None,
        starts: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._answer(queries, k, beam, None, hidden, allowed, starts)[:2]

    def attempt(
        self,
        queries: np.ndarray,
        k: int,
        beam: Beam,
        margin: Margin,
        hidden: np.ndarray | None = None,
        allowed: Subset | None = None,
    ) -> Attempt:
        distances, indices, sizes = self._answer(queries, k, beam, margin, hidden, allowed)
        is_outgrown = (sizes == margin.maximum) & (sizes < len(self.vectors))
        return Attempt(distances, indices, DOUBTFUL * is_outgrown, sizes)

    def _answer(
        self,
        queries: np.ndarray,
        k: int,
        beam: Beam,
        margin: Margin | None,
        hidden: np.ndarray | None,
        allowed: Subset | None,
        starts: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also returns the rows that each beam ended with, or 0 if an exact search answered."""
        if not 1 <= k <= beam.n_candidates <= beam.itopk_size:
            raise ValueError(f"{beam} does not suit k={k}.")
        mask = None if allowed is None else as_subset(allowed).mask
        n_visible = len(self.vectors) if allowed is None else allowed.count
        if hidden is not None and (mask is None or mask[hidden].any()):
            n_visible -= 1
        if k > n_visible:
            raise ValueError(f"Cannot find k={k} rows among {n_visible}.")
        check_finite(queries, self.n_threads)
        distances = np.empty((len(queries), k), self.metric.distance_dtype(queries.dtype))
        indices = np.empty((len(queries), k), np.int64)

        sizes = np.empty(len(queries), np.int32)

        def answer(tile: slice) -> None:
            own, first = (None if rows is None else rows[tile] for rows in (hidden, starts))
            rows = self._beam(queries[tile], k, beam, margin, own, first, mask, sizes[tile])
            distances[tile], indices[tile] = self._rank(queries[tile], rows, k)

        usual = beam.itopk_size if margin is None else max(beam.itopk_size, margin.usual)
        n_scored = len(self.entries) + usual * (1 + self.edges.shape[1] // 2)
        work = gather_work(n_scored, queries.shape[1])
        tiles = slices(len(queries), max(1, _TASK_WORK // work))
        Workers(self.n_threads).map(answer, tiles, len(queries) * work)

        if (short := np.flatnonzero(indices[:, -1] < 0)).size:
            if not beam.falls_back:
                raise RuntimeError(
                    f"The searches of {len(short)} queries reach too few rows for k={k}."
                )
            distances[short], indices[short] = self._search_exactly(
                queries[short], k, None if hidden is None else hidden[short], allowed
            )
            sizes[short] = 0
        return distances, indices, sizes

    def _beam(
        self,
        queries: np.ndarray,
        k: int,
        beam: Beam,
        margin: Margin | None,
        hidden: np.ndarray | None,
        starts: np.ndarray | None,
        mask: np.ndarray | None,
        sizes: np.ndarray,
    ) -> np.ndarray:
        """Return each query's candidates, and -1 for any that it lacks."""
        maximum = beam.itopk_size if margin is None else margin.maximum
        has_units = margin is not None and self.metric.name == "inner_product"
        width = beam.n_candidates if mask is None else maximum
        rows = np.empty((len(queries), width), np.int32)
        native.beam_search(
            self.vectors,
            self.metric.name,
            self.edges,
            self.entries,
            queries.astype(np.float64, copy=False),
            hidden,
            beam.itopk_size,
            beam.search_width or 1,
            rows,
            None if margin is None else (margin.share, k, maximum, *ops.CONTRASTS),
            None if mask is None else mask.view(np.uint8),
            sizes,
            self.space.steps(queries) / self.space.scale if has_units else None,
            starts,
            beam.n_followed or 0,
        )
        return rows if mask is None else _allowed_candidates(rows, mask, beam)

    def _rank(self, queries: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        dtype = self.metric.distance_dtype(queries.dtype)
        distances = np.full(rows.shape, np.nan, dtype)  # It sorts after even infinity.
        pairs = (rows >= 0).nonzero()
        ours, theirs = pairs[0], rows[pairs]
        if self.metric.takes_bits:
            distances[pairs] = np.bitwise_count(queries[ours] ^ self.vectors[theirs]).sum(axis=1)
        else:
            distances[pairs] = paired_distances(queries, self.vectors, ours, theirs, self.metric)
        first = np.arange(len(rows))[:, None], np.lexsort((rows, distances))[:, :k]
        return distances[first], rows[first]

    def _search_exactly(
        self, queries: np.ndarray, k: int, hidden: np.ndarray | None, allowed: Subset | None
    ) -> tuple[np.ndarray, np.ndarray]:
        backend, count = self.backend, k + (hidden is not None)
        if allowed is not None:
            count = min(count, allowed.count)  # With only k allowed, none of them is hidden.
        distances, indices = knn_among(backend, self.vectors, self.metric, queries, count, allowed)
        if hidden is None or count == k:
            return distances, indices
        return without_own(distances, indices, hidden)


def _allowed_candidates(held: np.ndarray, mask: np.ndarray, beam: Beam) -> np.ndarray:
    """Return the first allowed rows that each beam holds, or none if it has too few."""
    wanted = mask[held] & (held >= 0)
    wanted[(held[:, -1] >= 0) & (wanted.sum(axis=1) < beam.min_allowed)] = False
    order = np.argsort(~wanted, axis=1, kind="stable")[:, : beam.n_candidates]
    return np.take_along_axis(np.where(wanted, held, -1), order, axis=1)


@ops.make_graph.on_cpu
def make_graph(
    backend: CpuBackend,
    vectors: np.ndarray,
    edges: np.ndarray,
    entries: np.ndarray,
    compression: Compression,
) -> CpuGraph:
    """Traverse the vectors themselves, whatever the ``compression``."""
    entries = as_row_numbers(entries, len(vectors))
    return CpuGraph(backend, vectors, compression.space, edges, entries, backend.n_threads)
