"""Exact searches of a prepared index, in blocks of queries and shards of rows on threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Found, Metric, Precision
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_values
from ...._core.device.cpu.parallel import (
    Tasks,
    map_row_ranges,
    map_tasks,
    slices,
    split_queries,
    split_search,
)
from ...distances.cpu import NORMED_METRICS, Frame, choose_frame, sample_rows, squared_norms
from ...filters import Subset
from ...filters.cpu import as_subset
from .. import ops
from ..ops import Within, check_max_entries
from .block import merge_answers, search
from .byte_screen import ByteScreen, suits_bytes
from .radius import in_order, pairs_within
from .scans import IN_PLACE_VALUES, TILE_VALUES, Pairs, Scan
from .tree import LazyTree, Tree, suits_tree

Result = TypeVar("Result")

_MIN_REPEATED_QUERIES = 256


class CpuIndex(NamedTuple):
    """Rows and the frame that they are screened in. Only the last two parts ever copy them."""

    rows: np.ndarray
    metric: Metric
    frame: Frame
    norms: np.ndarray | None
    """The rows' `squared_norms`, under the metrics that use them."""
    lazy_tree: LazyTree | None = None
    byte_screen: ByteScreen | None = None

    @property
    def nbytes(self) -> int:
        tree = None if self.lazy_tree is None else self.lazy_tree.built
        return sum(part.nbytes for part in (self.norms, tree, self.byte_screen) if part is not None)

    def tree_for(self, n_queries: int, k: int) -> Tree | None:
        return None if self.lazy_tree is None else self.lazy_tree.for_search(n_queries, k)

    def pairs_within(
        self, queries: np.ndarray, shard: Scan, tree: Tree | None, radius: float
    ) -> Iterator[Pairs]:
        if tree is not None:
            return tree.pairs_within(queries, radius)
        return pairs_within(queries, shard, radius, self.metric, self.frame)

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
        if tree is not None:
            return tree.search(queries[block], k)
        return search(queries[block], shard, k, index.metric, index.frame)

    scan = index.scan(None if allowed is None else as_subset(allowed).numbers)
    if k > len(scan.numbers):
        raise ValueError(f"Cannot find k={k} rows among {len(scan.numbers)}.")
    if index.byte_screen is not None:
        with np.errstate(all="ignore"):
            found = index.byte_screen.search(queries, k, scan.numbers, backend.n_threads)
        if found is not None:
            return found
    tree = index.tree_for(len(queries), k) if allowed is None else None
    places = None
    if tree is not None and _may_repeat(queries):
        queries, places = _distinct(queries)
    distances = np.empty((len(queries), k), index.metric.distance_dtype(queries.dtype))
    indices = np.empty((len(queries), k), np.int64)
    split = _split(backend, index, len(queries), scan, k, tree)
    with _map_blocks(search_shard, scan, split) as blocks:
        for block, answers in blocks:
            distances[block], indices[block] = merge_answers(answers)
    if places is None:
        return distances, indices
    return distances.take(places, axis=0), indices.take(places, axis=0)


def _may_repeat(queries: np.ndarray) -> bool:
    """Whether enough queries may be copies, as on a grid, that finding those saves time."""
    if len(queries) < _MIN_REPEATED_QUERIES:
        return False
    firsts = np.sort(queries[:, 0])
    return 4 * int(np.count_nonzero(firsts[1:] == firsts[:-1])) > len(queries)


def _distinct(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the queries without their copies, and each one's place among those."""
    order = np.lexsort(queries.T)
    ordered = queries.take(order, axis=0)
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    places = np.empty(len(order), np.intp)
    places[order] = is_new.cumsum() - 1
    return ordered[is_new], places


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

    def search_shard(block: slice, shard: Scan) -> list[Pairs]:
        batches = list(index.pairs_within(queries[block], shard, tree, radius))
        if first is not None:
            batches = [_without_own(pairs, first + block.start) for pairs in batches]
        return in_order(batches, by_row)

    starts = np.zeros(len(queries) + 1, np.int64)
    distances = [np.empty(0, index.metric.distance_dtype(queries.dtype))]
    indices = [np.empty(0, np.int64)]
    scan, tree, n_found = index.scan(), index.tree_for(len(queries), 1), 0
    split = _split(backend, index, len(queries), scan, 1, tree)
    with _map_blocks(search_shard, scan, split) as blocks:
        for block, answers in blocks:
            batches = answers[0] if len(answers) == 1 else in_order([*chain(*answers)], by_row)
            for pairs in batches:
                starts[1:][block] += _counts(pairs, block)
                distances.append(pairs.values)
                indices.append(pairs.rows)
                check_max_entries(n_found := n_found + len(pairs.rows), maximum)
    return Within(starts.cumsum(), np.concatenate(distances), np.concatenate(indices))


@ops.count_within.on_cpu
def count_within(backend: CpuBackend, index: Any, queries: np.ndarray, radius: float) -> np.ndarray:
    check_values(queries, index.metric, backend.n_threads)

    def count_in_shard(block: slice, shard: Scan) -> np.ndarray | int:
        batches = index.pairs_within(queries[block], shard, tree, radius)
        return sum(_counts(pairs, block) for pairs in batches)

    counts, scan = np.empty(len(queries), np.int64), index.scan()
    tree = index.tree_for(len(queries), 1)
    split = _split(backend, index, len(queries), scan, 1, tree)
    with _map_blocks(count_in_shard, scan, split) as blocks:
        for block, parts in blocks:
            counts[block] = sum(parts)
    return counts


def _split(
    backend: CpuBackend, index: CpuIndex, n_queries: int, scan: Scan, k: int, tree: Tree | None
) -> Tasks:
    """Cut a search into blocks of queries, and shards of at least ``k`` rows."""
    n_rows, width = len(scan.numbers), scan.rows.shape[1]
    if tree is not None:
        return split_queries(n_queries, n_rows, k, backend.n_threads)
    in_place = scan.is_scored_in_place(n_queries, index.metric, index.frame)
    # One product of this size takes less time than starting threads.
    n_threads = 1 if in_place and n_rows * width <= IN_PLACE_VALUES else backend.n_threads
    return split_search(n_queries, n_rows, width, k, index.metric, n_threads)


@contextmanager
def _map_blocks(
    function: Callable[[slice, Scan], Result], scan: Scan, split: Tasks
) -> Iterator[Iterator[tuple[slice, list[Result]]]]:
    """Give each block of queries in turn, with its results from each shard."""
    blocks, shards, n_workers = split

    def run(task: tuple[slice, Scan]) -> Result:
        with np.errstate(all="ignore"):
            return function(*task)

    tasks = [(block, scan.part(shard)) for block in blocks for shard in shards]
    with map_tasks(run, tasks, n_workers) as results:
        yield ((block, [next(results) for _ in shards]) for block in blocks)


def _without_own(pairs: Pairs, first: int) -> Pairs:
    return pairs.take(np.flatnonzero(pairs.rows - first != pairs.queries))


def _counts(pairs: Pairs, block: slice) -> np.ndarray:
    """Count each query's pairs, in a batch that is sorted by query."""
    ends = pairs.queries.searchsorted(np.arange(block.stop - block.start, dtype=np.uint16), "right")
    return np.diff(ends, prepend=0)


def _norms(rows: np.ndarray) -> np.ndarray:
    tiles = slices(len(rows), max(1, TILE_VALUES // rows.shape[1]))
    return np.concatenate([squared_norms(widened(rows[tile])) for tile in tiles])


@ops.prepare_index.on_cpu
def prepare_index(
    backend: CpuBackend, rows: np.ndarray, metric: Metric, n_finite: int = 0
) -> CpuIndex:
    norms = None
    if metric.name in NORMED_METRICS:
        norms = np.concatenate(
            map_row_ranges(lambda part: _norms(rows[part]), rows.shape, backend.n_threads)
        )
    if norms is None or np.isnan(norms).any():  # Finite norms save a pass over the rows.
        check_values(rows, metric, backend.n_threads)
    frame = choose_frame(rows, metric)
    lazy_tree = LazyTree(rows, metric, frame) if suits_tree(rows, metric) else None
    byte_screen = ByteScreen(rows, metric, frame) if suits_bytes(rows, metric) else None
    return CpuIndex(rows, metric, frame, norms, lazy_tree, byte_screen)


@ops.knn_of_rows.on_cpu
def knn_of_rows(backend: CpuBackend, index: Any, k: int, dtype: np.dtype) -> None:
    return None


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
