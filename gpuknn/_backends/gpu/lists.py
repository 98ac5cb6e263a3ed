"""`Lists` on the GPU. cuda/common/codes.cuh describes their layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..plan import ListPlan, ListScan, ListShape, Overrides, current_overrides, plan_lists
from ..plan.tiles import ROW_TILE, ceil_div
from ..protocol import Array, Codes, Metric
from .call import Call, check_count, workspace_budget
from .regions import Leftovers
from .runtime import Runtime
from .views import Answers, CodesView, ListsView, Matrix, QuantiserView

# Each batch of queries decodes every list that it probes, so batches must be large to cost the same
# for each query.
_MOST_WORKSPACE = 1000 << 20


def empty_codes(runtime: Runtime, count: int, code_bytes: int) -> Codes:
    codes = runtime.empty((count, code_bytes), np.uint8)
    return Codes(runtime.empty(count, np.int32), codes, runtime.empty(count, np.float32))


def view_codes(runtime: Runtime, codes: Codes) -> CodesView:
    labels, packed, norms = map(runtime.pointer, codes)
    return CodesView(labels, packed, norms, len(codes.labels))


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, scan: ListScan, overrides: Overrides, budget: int
) -> tuple[tuple[ListPlan, Any], int]:
    """The plan, also as the extension takes it, and the bytes of its workspace."""
    plan = plan_lists(scan, runtime.card, overrides, budget)
    shape = scan.lists
    space = 0, shape.width, shape.columns, 0, 1.0, 0, shape.rotated
    quantiser = space, 0, shape.n_lists, 1.0, shape.parts, shape.part_width, shape.bits, 0
    batch = Matrix(0, shape.width, scan.itemsize == 8, 0, plan.batch)
    compiled = runtime.native.CompiledListPlan(plan)
    return (plan, compiled), compiled.workspace_bytes(quantiser, batch)


class GpuLists:
    """See `Lists`. It takes over the memory that ``call`` holds."""

    def __init__(
        self,
        call: Call,
        quantiser: QuantiserView,
        metric: Metric,
        batches: Sequence[Codes],
        vectors: Array | None,
    ) -> None:
        self._runtime, self._quantiser, self._metric = call.runtime, quantiser, metric
        borrowed = len(call.held)
        self.sizes, self._ids, self._view = _arrange(call, quantiser, batches)
        self.nbytes = sum(array.nbytes for array in (self._ids, *call.held[borrowed:]))
        searcher = functools.partial(call.native.ListSearcher, quantiser, self._view)
        self._estimating = searcher(None)
        self._measuring = searcher(None if vectors is None else call.view(vectors, metric))
        self._held = *call.held, vectors
        call.finish()  # any stream may use the lists from here on

        sizes, space = np.sort(self.sizes)[::-1], quantiser.space
        self._most_tiles = (-(-sizes // ROW_TILE)).cumsum().tolist()
        self._shape = ListShape(
            n_lists=len(sizes),
            n_rows=int(sizes.sum()),
            n_tiles=self._view.n_tiles,
            usual=round(float(np.square(sizes, dtype=float).sum() / sizes.sum())),
            largest=int(sizes[0]),
            width=space.width,
            rotated=bool(space.rotation),
            columns=space.columns,
            parts=quantiser.parts,
            part_width=quantiser.part_width,
            bits=quantiser.bits,
        )

    def order(self) -> np.ndarray:
        ids = self._runtime.download(self._ids)
        return ids[ids >= 0]

    def codes(self) -> Codes:
        runtime, count = self._runtime, self._shape.n_rows
        code_bytes = ceil_div(self._shape.parts * self._shape.bits, 8)
        codes = np.empty((count, code_bytes), np.uint8)
        result = Codes(np.empty(count, np.int32), codes, np.empty(count, np.float32))
        with Call(runtime) as call:
            size = max(1, call.budget // (code_bytes + 8))
            for first in range(0, count, size):
                part = empty_codes(runtime, min(size, count - first), code_bytes)
                out = view_codes(runtime, part)
                call.native.read_lists(self._quantiser, self._view, first, out, call.stream)
                for array, whole in zip(part, result, strict=True):
                    if array.size:
                        runtime.download(array, whole[first : first + size])
        return result

    def search(
        self, queries: Array, k: int, n_probes: int, n_candidates: int | None
    ) -> tuple[Array, Array]:
        searcher = self._estimating if n_candidates is None else self._measuring
        with Call(self._runtime, _MOST_WORKSPACE) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            matrix, n_probes = call.view(queries, self._metric), min(n_probes, self._shape.n_lists)
            job = searcher, answers, n_candidates or k
            plan = self._run_plan(call, matrix, *job, n_probes, None)
            if call.finish():
                # With room for every row, only lists that hold too few leave a query unanswered.
                left, route = Leftovers(call, matrix, answers), plan.by_tiles
                self._run_plan(call, left.queries, *job, n_probes, route)
                while call.finish():
                    if n_probes == self._shape.n_lists:
                        raise ValueError(f"The lists hold fewer than {k} rows.")
                    n_probes = min(2 * n_probes, self._shape.n_lists)
                    self._run_plan(call, left.update(), *job, n_probes, route)
        return distances, indices

    def plan(self, n_queries: int, n_probes: int, n_candidates: int) -> ListPlan:
        """Return the plan that a search for float32 queries would follow."""
        scan = ListScan(
            self._shape, n_queries, n_probes, n_candidates, self._most_tiles[n_probes - 1]
        )
        budget = workspace_budget(_MOST_WORKSPACE)
        return plan_lists(scan, self._runtime.card, current_overrides(), budget)

    def _run_plan(
        self,
        call: Call,
        queries: Matrix,
        searcher: Any,
        answers: Answers,
        n_candidates: int,
        n_probes: int,
        again_by_tiles: bool | None,
    ) -> ListPlan:
        sizes = queries.size, n_probes, n_candidates, self._most_tiles[n_probes - 1]
        scan = ListScan(self._shape, *sizes, 8 if queries.is_double else 4, again_by_tiles)
        (plan, compiled), workspace = call.workspace(_sized_plan, scan)
        for first in range(0, queries.size, plan.batch):
            batch = queries.part(first, plan.batch)
            searcher.search(batch, answers, compiled, workspace, call.status, call.stream)
        return plan


def _arrange(
    call: Call, quantiser: QuantiserView, batches: Sequence[Codes]
) -> tuple[np.ndarray, Array, ListsView]:
    """Return the lists' sizes, the row at each position, and a layout that ``call`` holds."""
    runtime, native, stream, n_lists = call.runtime, call.native, call.stream, quantiser.n_lists

    def placed(array: Array) -> Array:
        if runtime.is_resident(array):
            return array
        return runtime.upload(array.reshape(len(array), -1), array.dtype)

    batches = [Codes(*map(placed, batch)) for batch in batches if len(batch.labels)]
    views = [view_codes(runtime, batch) for batch in batches]
    counters = runtime.empty((2, n_lists), np.int32)
    counts = runtime.pointer(counters)
    native.fill_bytes(counts, 0, counters.nbytes, stream)
    for view in views:
        native.count_labels(view, counts, stream)
    sizes = runtime.download(counters)[0].astype(np.int64)

    padded, tiles = -(-sizes // 4) * 4, -(-sizes // ROW_TILE)
    starts, first_tiles = (np.concatenate([[0], runs.cumsum()]) for runs in (padded, tiles))
    n_positions, n_tiles = int(starts[-1]), int(first_tiles[-1])
    check_count(n_tiles * ROW_TILE)
    tile_starts = np.repeat(starts[:-1] - ROW_TILE * first_tiles[:-1], tiles)
    tile_starts += ROW_TILE * np.arange(n_tiles)
    ids = runtime.empty(n_positions, np.int32)
    lists = ListsView(
        call.upload(first_tiles, np.int32),
        call.upload(np.append(tile_starts, n_positions), np.int32),
        n_tiles,
        runtime.pointer(ids),
        call.allocate(n_positions * native.words_per_row(quantiser), np.uint32),
    )
    native.fill_bytes(lists.ids, 0xFF, 4 * n_positions, stream)
    first, table = 0, []
    for view in views:
        native.place_rows(lists, view, first, counts, counts + 4 * n_lists, stream)
        table.append(view._replace(size=first))
        first += view.size
    with call.temporaries():
        address = call.upload(np.array(table, np.uint64), np.uint64)
        native.fill_lists(quantiser, lists, address, len(table), stream)
    return sizes, ids, lists
