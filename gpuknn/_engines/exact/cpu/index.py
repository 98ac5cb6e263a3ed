"""Exact searches of a prepared index, in blocks of queries and shards of rows on threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Found, Metric, Precision
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_values
from ...._core.device.cpu.parallel import map_row_ranges, map_tasks, slices, split_search
from ...distances.cpu import Frame, choose_frame, sample_rows, squared_norms
from ...filters import Subset
from ...filters.cpu import as_subset
from .. import ops
from ..ops import Within, check_max_entries
from .block import merge_answers, search
from .radius import in_order, pairs_within
from .scans import TILE_VALUES, Pairs, Scan

Result = TypeVar("Result")


class CpuIndex(NamedTuple):
    """Rows and the frame that they are screened in. It holds no second copy of them."""

    rows: np.ndarray
    metric: Metric
    frame: Frame
    norms: np.ndarray | None
    """The rows' `squared_norms`, under the euclidean metrics."""

    @property
    def nbytes(self) -> int:
        return 0 if self.norms is None else self.norms.nbytes

    def scan(self, numbers: np.ndarray | None = None) -> Scan:
        return Scan(self.rows, self.norms, range(len(self.rows)) if numbers is None else numbers)


@ops.knn.on_cpu
def knn(
    backend: CpuBackend,
    index: Any,
    queries: np.ndarray,
    k: int,
    precision: Precision,
    allowed: Subset | None = None,
) -> Found:
    """Search exactly, whatever the ``precision``."""
    check_values(queries, index.metric, backend.n_threads)

    def search_shard(block: slice, shard: Scan) -> Found:
        return search(queries[block], shard, k, index.metric, index.frame)

    distances = np.empty((len(queries), k), index.metric.distance_dtype(queries.dtype))
    indices = np.empty((len(queries), k), np.int64)
    scan = index.scan(None if allowed is None else as_subset(allowed).numbers)
    if k > len(scan.numbers):
        raise ValueError(f"Cannot find k={k} rows among {len(scan.numbers)}.")
    with _map_blocks(backend, search_shard, len(queries), scan, k, index.metric) as blocks:
        for block, answers in blocks:
            distances[block], indices[block] = merge_answers(answers)
    return distances, indices


@ops.rows_within.on_cpu
def rows_within(
    backend: CpuBackend,
    index: Any,
    queries: np.ndarray,
    radius: float,
    first: int | None = None,
    by_row: bool = False,
    maximum: int | None = None,
) -> Within:
    check_values(queries, index.metric, backend.n_threads)

    def search_shard(block: slice, shard: Scan) -> Pairs:
        batches = list(pairs_within(queries[block], shard, radius, index.metric, index.frame))
        if first is not None:
            batches = [_without_own(pairs, first + block.start) for pairs in batches]
        return in_order(batches)

    starts = np.zeros(len(queries) + 1, np.int64)
    distances = [np.empty(0, index.metric.distance_dtype(queries.dtype))]
    indices = [np.empty(0, np.int64)]
    scan = index.scan()
    with _map_blocks(backend, search_shard, len(queries), scan, 1, index.metric) as blocks:
        for block, answers in blocks:
            pairs = answers[0] if len(answers) == 1 else in_order(answers)
            starts[1:][block] = _counts(pairs, block)
            distances.append(pairs.values)
            indices.append(pairs.rows)
    found = Within(starts.cumsum(), np.concatenate(distances), np.concatenate(indices))
    check_max_entries(len(found.indices), maximum)
    if not by_row:
        return found
    owners = np.arange(len(queries)).repeat(starts[1:])
    order = np.argsort(owners * len(index.rows) + found.indices)
    return Within(found.starts, found.distances[order], found.indices[order])


@ops.count_within.on_cpu
def count_within(backend: CpuBackend, index: Any, queries: np.ndarray, radius: float) -> np.ndarray:
    check_values(queries, index.metric, backend.n_threads)

    def count_in_shard(block: slice, shard: Scan) -> np.ndarray | int:
        batches = pairs_within(queries[block], shard, radius, index.metric, index.frame)
        return sum(_counts(pairs, block) for pairs in batches)

    counts, scan = np.empty(len(queries), np.int64), index.scan()
    with _map_blocks(backend, count_in_shard, len(queries), scan, 1, index.metric) as blocks:
        for block, parts in blocks:
            counts[block] = sum(parts)
    return counts


@contextmanager
def _map_blocks(
    backend: CpuBackend,
    function: Callable[[slice, Scan], Result],
    n_queries: int,
    scan: Scan,
    k: int,
    metric: Metric,
) -> Iterator[Iterator[tuple[slice, list[Result]]]]:
    """Give each block of queries in turn, with its results from shards of at least ``k`` rows."""
    blocks, shards, n_workers = split_search(
        n_queries, len(scan.numbers), scan.rows.shape[1], k, metric, backend.n_threads
    )

    def run(task: tuple[slice, Scan]) -> Result:
        with np.errstate(all="ignore"):
            return function(*task)

    tasks = [(block, scan.part(shard)) for block in blocks for shard in shards]
    with map_tasks(run, tasks, n_workers) as results:
        yield ((block, [next(results) for _ in shards]) for block in blocks)


def _without_own(pairs: Pairs, first: int) -> Pairs:
    return pairs.take(np.flatnonzero(pairs.rows - first != pairs.queries))


def _counts(pairs: Pairs, block: slice) -> np.ndarray:
    return np.bincount(pairs.queries, minlength=block.stop - block.start)


def _norms(rows: np.ndarray) -> np.ndarray:
    tiles = slices(len(rows), max(1, TILE_VALUES // rows.shape[1]))
    return np.concatenate([squared_norms(widened(rows[tile])) for tile in tiles])


@ops.prepare_index.on_cpu
def prepare_index(
    backend: CpuBackend, rows: np.ndarray, metric: Metric, n_finite: int = 0
) -> CpuIndex:
    norms = None
    if metric.name in ("euclidean", "sqeuclidean"):
        norms = np.concatenate(
            map_row_ranges(lambda part: _norms(rows[part]), rows.shape, backend.n_threads)
        )
    if norms is None or np.isnan(norms).any():  # Finite norms save a pass over the rows.
        check_values(rows, metric, backend.n_threads)
    return CpuIndex(rows, metric, choose_frame(rows, metric), norms)


@ops.knn_among.on_cpu
def knn_among(
    backend: CpuBackend,
    rows: np.ndarray,
    metric: Metric,
    queries: np.ndarray,
    k: int,
    allowed: Subset | None,
) -> Found:
    sample = rows if allowed is None else rows[sample_rows(as_subset(allowed).numbers)]
    frame = choose_frame(sample, metric)
    return knn(backend, CpuIndex(rows, metric, frame, None), queries, k, "exact", allowed)
