"""Radius search on the GPU. Queries with too many rows for one plan are left to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array
from ...._core.device.card import Overrides, current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import part_of, subset_of
from ...distances.gpu import formula_of
from .. import ops
from ..ops import Within, check_max_entries
from ..plan.radius import RadiusPlan, plan_radius, plan_sorts
from ..plan.search import Search
from .building import build_for_once
from .index import GpuIndex
from .routes import screen_workspace
from .search import in_float16, prefers_float16
from .streaming import StreamedIndex, parts_of

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, RadiusSearch, Runs

_USUAL_COUNT = 100
"""The rows that a radius is taken to hold, in choosing an operand type."""

Numbers: TypeAlias = np.ndarray | slice
Batch: TypeAlias = tuple[Numbers, np.ndarray, Callable[[int], None]]
"""Some queries, their counts, and what writes their rows, given a table of addresses for them."""


def _count_within(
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
    maximum: int | None,
) -> Within:
    # The host's work between the two passes takes as long as a small search, so it is kept to a
    # few operations on whole arrays.
    real = index.metric.distance_dtype(queries.dtype)
    count, entry_bytes = len(queries), 2 * real.itemsize
    table = np.zeros(2 * count + 1, np.int64)
    places, starts, totals = table[:count], table[count:], np.zeros(count, np.int64)
    n_entries = 0

    def make_room(numbers: Numbers, counts: np.ndarray) -> None:
        nonlocal n_entries
        ends = counts.cumsum()
        n_entries += (size := int(ends[-1]))
        check_max_entries(n_entries, maximum)
        entries = call.allocate(max(size, 1) * entry_bytes)
        places[numbers] = (ends - counts) * entry_bytes + entries

    # A query's rows must lie together, so all parts are counted before any is written.
    if in_parts := isinstance(index, StreamedIndex):
        make_room(slice(None), _count_within(call, index, queries, radius, first))
    for numbers, counts, write in _all_batches(call, index, queries, radius, first):
        if not counts.any():
            continue
        if not in_parts:
            make_room(numbers, counts)
        written = totals[numbers] * entry_bytes if in_parts else 0
        write(call.upload(places[numbers] + written, np.int64))
        totals[numbers] += counts
    call.drop_workspace()

    totals.cumsum(out=starts[1:])
    distances = call.runtime.empty(n_entries, real)
    indices = call.runtime.empty(n_entries, np.int64)
    if n_entries:
        address = call.upload(table, np.int64)
        pointer = call.runtime.pointer
        result = call.native.Answers(distances=pointer(distances), indices=pointer(indices), k=0)
        runs = call.native.Runs(entries=address, starts=address + places.nbytes, count=count)
        _sort(call, runs, totals, distances.dtype, by_row, result)
    call.finish()
    return Within(starts, distances, indices)


def _sort(
    call: Call, runs: Runs, counts: np.ndarray, real: np.dtype, by_row: bool, result: Answers
) -> None:
    short, long = plan_sorts(real.itemsize, call.runtime.card, current_overrides())
    longest, jobs = int(counts.max()), [(runs, short)]
    if longest > short.capacity:
        chosen = np.flatnonzero(counts > short.capacity)
        jobs.insert(
            0, (runs._replace(chosen=call.upload(chosen, np.int32), count=len(chosen)), long)
        )
    for some, plan in jobs:
        fitting = plan._replace(capacity=min(plan.capacity, longest))
        call.native.sort_runs(
            some,
            type=KEPT[real].name,
            by_row=by_row,
            result=result,
            plan=fitting,
            stream=call.stream,
        )


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[RadiusPlan, int]:
    plan = plan_radius(shape, runtime.card, overrides, budget)
    if plan.screen is not None:
        return plan, screen_workspace(
            runtime, shape, runtime.native.ScreenPlan(**plan.screen._asdict())
        )
    return plan, plan.batch * shape.n_rows * shape.itemsize if plan.route == "direct" else 0


def _all_batches(
    call: Call, index: GpuIndex | StreamedIndex, queries: Array, radius: float, first: int | None
) -> Iterator[Batch]:
    """A batch can be written until the next turn. A query may come again, and its counts add up."""
    matrix, counts = call.view(queries, index.metric), call.runtime.empty(len(queries), np.int32)
    call.check_finite(matrix)
    own, address = call.native.kNoSelf if first is None else first, call.runtime.pointer(counts)
    job = call.native.RadiusSearch(queries=matrix, radius=radius, self=own, counts=address)
    if isinstance(index, GpuIndex):
        yield from _batches(call, index, job, counts)
        return
    for offset, part in parts_of(call, index.rows, index.metric):
        built = build_for_once(call, part, index.metric, matrix.count, 1)
        yield from _batches(call, built, job._replace(offset=offset), counts)


def _batches(call: Call, index: GpuIndex, job: RadiusSearch, counts: Array) -> Iterator[Batch]:
    matrix, numbers = job.queries, None
    if index.screening.is_tried and prefers_float16(index.search_of(matrix, _USUAL_COUNT)):
        index = in_float16(call, index)
    shape = index.search_of(matrix, 1)
    while True:
        plan, workspace = call.workspace(_sized_plan, shape)
        left = []
        for start in range(0, matrix.count, plan.batch):
            batch, own = part_of(matrix, start, plan.batch), slice(start, start + plan.batch)
            run = functools.partial(
                _run_pass, call, index, plan, workspace, job._replace(queries=batch)
            )
            run(0)
            found = call.runtime.download(counts[: batch.count]).astype(np.int64)
            call.finish(wait=False)
            if found.min() < 0:
                left.append(start + np.flatnonzero(found < 0))
                found = found.clip(0)
            yield own if numbers is None else numbers[own], found, run
        if not left:
            return
        numbers = np.concatenate(left) if numbers is None else numbers[np.concatenate(left)]
        matrix = subset_of(matrix, call.upload(numbers, np.int32), len(numbers))
        shape = shape._replace(n_queries=len(numbers), attempt=shape.attempt + 1)


def _run_pass(
    call: Call,
    index: GpuIndex,
    plan: RadiusPlan,
    workspace: int,
    job: RadiusSearch,
    runs: int,
) -> None:
    native, stream, job = call.native, call.stream, job._replace(runs=runs)
    if plan.route == "tree":
        assert index.tree is not None
        rows, nodes = index.tree
        native.tree_within(job, rows, tree=nodes, metric=index.metric.name, stream=stream)
    elif plan.route == "screen":
        assert index.screen is not None and plan.screen is not None
        native.screened_within(
            job, index.screen, plan.screen, splits=plan.splits, workspace=workspace, stream=stream
        )
    else:
        formula = formula_of(call, index.metric)
        native.direct_within(
            job, index.matrix, formula, splits=plan.splits, workspace=workspace, stream=stream
        )


@ops.rows_within.on_gpu
def rows_within(
    backend: GpuBackend,
    index: Any,
    queries: Array,
    radius: float,
    first: int | None = None,
    by_row: bool = False,
    maximum: int | None = None,
) -> Within:
    with Call(backend.runtime) as call:
        return find_within(call, index, queries, radius, first, by_row, maximum)


@ops.count_within.on_gpu
def count_within(backend: GpuBackend, index: Any, queries: Array, radius: float) -> np.ndarray:
    with Call(backend.runtime) as call:
        return _count_within(call, index, queries, radius)
