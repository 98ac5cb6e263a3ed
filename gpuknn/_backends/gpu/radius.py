"""Radius search on the GPU. Queries with too many rows for one plan are left to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ..plan import Overrides, RadiusPlan, Search, current_overrides, plan_radius, plan_sorts
from ..protocol import Array, Within
from .call import Call
from .index import GpuIndex
from .runtime import Runtime
from .views import METRIC_CODES, Answers, Matrix, RadiusSearch

Write: TypeAlias = Callable[[int, int], None]
"""Takes the address of each query's start, and that of the entries."""


def count_within(call: Call, index: GpuIndex, queries: Array, radius: float) -> np.ndarray:
    counts = np.zeros(len(queries), np.int64)
    for numbers, found, _ in _batches(call, index, queries, radius, None):
        counts[numbers] = found
    return counts


def find_within(
    call: Call, index: GpuIndex, queries: Array, radius: float, first: int | None
) -> Within:
    runtime, entry_bytes = call.runtime, 2 * queries.itemsize
    runs = np.zeros((len(queries), 3), np.int64)  # Run in cuda/api_answers.h
    for numbers, counts, write in _batches(call, index, queries, radius, first):
        ends = counts.cumsum(dtype=np.int64)
        if ends[-1]:
            starts, entries = ends - counts, call.allocate(int(ends[-1]) * entry_bytes)
            write(call.upload(starts, np.int64), entries)
            runs[numbers, 0], runs[numbers, 2] = entries + starts * entry_bytes, counts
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
            call.native.sort_runs(*table, queries.itemsize == 8, result, fitting, call.stream)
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


def _batches(
    call: Call, index: GpuIndex, queries: Array, radius: float, first: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, Write]]:
    """Yield some queries' numbers, their counts, and what writes their rows until the next turn.

    A query may come with a count of 0, and again later with its true one.
    """
    matrix, numbers, rows = call.view(queries, index.metric), np.arange(len(queries)), index.matrix
    call.check_finite(matrix)
    counts = call.runtime.empty(len(queries), np.int32)
    shape = Search(len(queries), rows.size, rows.width, 1, queries.itemsize, index.structure)
    while True:
        plan, workspace = call.workspace(_sized_plan, shape)
        left = []
        for start in range(0, matrix.size, plan.batch):
            batch, own = matrix.part(start, plan.batch), numbers[start : start + plan.batch]
            job = RadiusSearch(batch, radius, first, call.runtime.pointer(counts))
            run = functools.partial(_run_pass, call, index, plan, workspace, job)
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
