"""Exact searches of a prepared index, in blocks of queries and shards of rows on threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from ..protocol import Found, Metric, Within
from .parallel import map_tasks, split_search
from .radius import in_order, pairs_within
from .scans import Pairs, Scan
from .screens import Frame
from .search import merge_answers, search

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


def knn(
    index: CpuIndex, queries: np.ndarray, k: int, numbers: np.ndarray | None, n_threads: int | None
) -> Found:
    """Search the rows with these ascending ``numbers``, or all."""

    def search_shard(block: slice, shard: Scan) -> Found:
        return search(queries[block], shard, k, index.metric, index.frame)

    distances = np.empty((len(queries), k), queries.dtype)
    indices = np.empty((len(queries), k), np.int64)
    scan = index.scan(numbers)
    if k > len(scan.numbers):
        raise ValueError(f"Cannot find k={k} rows among {len(scan.numbers)}.")
    with _map_blocks(search_shard, len(queries), scan, k, index.metric, n_threads) as blocks:
        for block, answers in blocks:
            distances[block], indices[block] = merge_answers(answers)
    return distances, indices


def within(
    index: CpuIndex, queries: np.ndarray, radius: float, first: int | None, n_threads: int | None
) -> Within:
    def search_shard(block: slice, shard: Scan) -> Pairs:
        batches = list(pairs_within(queries[block], shard, radius, index.metric, index.frame))
        if first is not None:
            batches = [_without_own(pairs, first + block.start) for pairs in batches]
        return in_order(batches)

    starts = np.zeros(len(queries) + 1, np.int64)
    distances, indices = [np.empty(0, queries.dtype)], [np.empty(0, np.int64)]
    scan = index.scan()
    with _map_blocks(search_shard, len(queries), scan, 1, index.metric, n_threads) as blocks:
        for block, answers in blocks:
            pairs = answers[0] if len(answers) == 1 else in_order(answers)
            starts[1:][block] = _counts(pairs, block)
            distances.append(pairs.values)
            indices.append(pairs.rows)
    return Within(starts.cumsum(), np.concatenate(distances), np.concatenate(indices))


def count_within(
    index: CpuIndex, queries: np.ndarray, radius: float, n_threads: int | None
) -> np.ndarray:
    def count_in_shard(block: slice, shard: Scan) -> np.ndarray | int:
        batches = pairs_within(queries[block], shard, radius, index.metric, index.frame)
        return sum(_counts(pairs, block) for pairs in batches)

    counts, scan = np.empty(len(queries), np.int64), index.scan()
    with _map_blocks(count_in_shard, len(queries), scan, 1, index.metric, n_threads) as blocks:
        for block, parts in blocks:
            counts[block] = sum(parts)
    return counts


@contextmanager
def _map_blocks(
    function: Callable[[slice, Scan], Result],
    n_queries: int,
    scan: Scan,
    k: int,
    metric: Metric,
    n_threads: int | None,
) -> Iterator[Iterator[tuple[slice, list[Result]]]]:
    """Give each block of queries in turn, with its results from shards of at least ``k`` rows."""
    blocks, shards, n_workers = split_search(
        n_queries, len(scan.numbers), scan.rows.shape[1], k, metric, n_threads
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
