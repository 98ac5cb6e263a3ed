"""Radius search on the GPU. Queries with too many rows for one plan are left to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ..plan import Overrides, RadiusPlan, Search, current_overrides, plan_radius, plan_sorts
from ..protocol import Array, Within
from .call import Call
from .filtered import build_for_once
from .index import GpuIndex
from .runtime import Runtime
from .streaming import StreamedIndex, parts_of
from .views import METRIC_CODES, Answers, Matrix, RadiusSearch

Write: TypeAlias = Callable[[int, int], None]
"""Takes the address of each query's start, and that of the entries."""


def count_within(
    call: Call,
    index: GpuIndex | StreamedIndex,
    queries: Array,
    radius: float,
    first: int | None = None,
) -> np.ndarray:
    counts = np.zeros(len(queries), np.int64)
    for numbers, found, _ in _all_batches(call, index, queries, radius, first):
        counts[numbers] += found
    return counts


def find_within(
    call: Call,
    index: GpuIndex | StreamedIndex,
    queries: Array,
    radius: float,
    first: int | None,
    by_row: bool,
) -> Within:
    runtime, entry_bytes = call.runtime, 2 * queries.itemsize
    runs = np.zeros((len(queries), 3), np.int64)  # Run in cuda/api_answers.h

    def make_room(numbers: np.ndarray | slice, counts: np.ndarray) -> None:
        entries = call.allocate(max(int(counts.sum()), 1) * entry_bytes)
        runs[numbers, 0] = entries + (counts.cumsum() - counts) * entry_bytes

    # A query's rows must lie together, so all parts are counted before any is written.
    if in_parts := isinstance(index, StreamedIndex):
        make_room(slice(None), count_within(call, index, queries, radius, first))
    for numbers, counts, write in _all_batches(call, index, queries, radius, first):
        if counts.any():
            if not in_parts:
                make_room(numbers, counts)
            places = runs[numbers, 0] + runs[numbers, 2] * entry_bytes
            write(call.upload((places - places[0]) // entry_bytes, np.int64), int(places[0]))
            runs[numbers, 2] += counts
    call.drop_workspace()

    counts = runs[:, 2]
    starts = np.concatenate([[0], counts.cumsum()])
    runs[:, 1], total = starts[:-1], int(starts[-1])
    distances, indices = runtime.empty(total, queries.dtype), runtime.empty(total, np.int64)
    result = Answers(runtime.pointer(distances), runtime.pointer(indices), 0)
    short, long = plan_sorts(queries.itemsize, runtime.card, current_overrides())
    is_long = counts > short.capacity
    for plan, some in (long, runs[is_long]), (short, runs[~is_long & (counts > 0)]):
        if len(some):
            table = call.upload(some, np.int64), len(some)
            fitting = plan._replace(capacity=min(plan.capacity, int(some[:, 2].max())))
            call.native.sort_runs(
                *table, queries.itemsize == 8, by_row, result, fitting, call.stream
            )
    call.finish()
    return Within(starts, distances, indices)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[RadiusPlan, int]:
    plan = plan_radius(shape, runtime.card, overrides, budget)
    if plan.screen is not None:
        batch = Matrix(0, shape.width, shape.itemsize == 8, 0, plan.batch)
        return plan, runtime.native.screened_search_bytes(batch, plan.screen)
    return plan, plan.batch * shape.n_rows * shape.itemsize if plan.route == "direct" else 0


def _all_batches(
    call: Call, index: GpuIndex | StreamedIndex, queries: Array, radius: float, first: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, Write]]:
    """Yield some queries' numbers, their counts, and what writes their rows until the next turn.

    A query may come several times, and its counts add up.
    """
    matrix, counts = call.view(queries, index.metric), call.runtime.empty(len(queries), np.int32)
    call.check_finite(matrix)
    job = RadiusSearch(matrix, radius, first, 0, call.runtime.pointer(counts))
    if isinstance(index, GpuIndex):
        yield from _batches(call, index, job, counts)
        return
    for offset, part in parts_of(call, index.rows, index.metric):
        built = build_for_once(call, part, index.metric, matrix.size, 1)
        yield from _batches(call, built, job._replace(offset=offset), counts)


def _batches(
    call: Call, index: GpuIndex, job: RadiusSearch, counts: Array
) -> Iterator[tuple[np.ndarray, np.ndarray, Write]]:
    matrix, numbers, rows = job.queries, np.arange(job.queries.size), index.matrix
    itemsize = 8 if matrix.is_double else 4
    shape = Search(matrix.size, rows.size, rows.width, 1, itemsize, index.structure)
    while True:
        plan, workspace = call.workspace(_sized_plan, shape)
        left = []
        for start in range(0, matrix.size, plan.batch):
            batch, own = matrix.part(start, plan.batch), numbers[start : start + plan.batch]
            run = functools.partial(
                _run_pass, call, index, plan, workspace, job._replace(queries=batch)
            )
            run(0, 0)
            found = call.runtime.download(counts[: batch.size])
            call.finish(wait=False)
            left.append(own[found < 0])
            yield own, found.clip(0), run
        if not len(numbers := np.concatenate(left)):
            return
        matrix = matrix.subset(call.upload(numbers, np.int32), len(numbers))
        shape = shape._replace(n_queries=len(numbers), attempt=shape.attempt + 1)


def _run_pass(
    call: Call,
    index: GpuIndex,
    plan: RadiusPlan,
    workspace: int,
    job: RadiusSearch,
    starts: int,
    entries: int,
) -> None:
    native, metric = call.native, METRIC_CODES[index.metric.name]
    job = job._replace(starts=starts, entries=entries)
    if plan.route == "tree":
        assert index.tree is not None
        native.tree_within(job, *index.tree, metric, call.stream)
    elif plan.route == "screen":
        native.screened_within(job, index.screen, plan.screen, plan.splits, workspace, call.stream)
    else:
        formula = metric, index.metric.p
        native.direct_within(job, index.matrix, *formula, plan.splits, workspace, call.stream)
