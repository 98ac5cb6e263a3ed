"""`Lists` on the GPU. cuda/common/codes.cuh describes their layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.card import Overrides, current_overrides
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count, check_numbers, workspace_budget
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import (
    TOO_FEW_ROWS,
    Answers,
    ListsView,
    Matrix,
    QuantiserView,
    TiledRows,
)
from ..._core.tile import ROW_TILE, ceil_div
from ..codes import Codes
from ..codes.gpu import GpuCoder, bytes_of_code, empty_codes, view_codes
from ..exact.gpu import Leftovers
from ..filters.gpu import GpuSubset
from ..index import Attempt, Margin
from ..index.gpu import NO_MARGIN, Notes
from . import ops
from .ops import FAIR_SHARE, min_anchor_size
from .plan import ListPlan, ListScan, ListShape, plan_lists

# Each batch of queries decodes every list that it probes, so batches must be large to cost the same
# for each query.
_MAX_WORKSPACE = 1000 << 20


class _Job(NamedTuple):
    """What all the batches of a search share, as `ListSearcher.search` takes it."""

    answers: Answers
    mask: int
    min_allowed: int
    margin: tuple[float, bool, int] = NO_MARGIN
    spreads: int = 0
    blur: float = 0.0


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
        self._spreads = call.allocate(quantiser.n_lists, np.float32)
        minimum = min_anchor_size(self.sizes)
        call.native.measure_spreads(quantiser, self._view, minimum, self._spreads, call.stream)
        self.nbytes = sum(array.nbytes for array in (self._ids, *call.held[borrowed:]))
        searcher = functools.partial(call.native.ListSearcher, quantiser, self._view)
        self._estimating = searcher(None)
        self._measuring = searcher(None if vectors is None else call.view(vectors, metric))
        self._held = *call.held, vectors
        call.finish()  # any stream may use the lists from here on

        sizes, space = np.sort(self.sizes)[::-1], quantiser.space
        self._max_tiles = (-(-sizes // ROW_TILE)).cumsum().tolist()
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
                out = out if code_bytes else out._replace(codes=0)
                call.native.read_lists(self._quantiser, self._view, 0, first, out, call.stream)
                for array, whole in zip(part, result, strict=True):
                    if array.size:
                        runtime.download(array, whole[first : first + size])
        return result

    def encoded(self, rows: np.ndarray | None = None) -> Codes:
        runtime, count, places = self._runtime, self._shape.n_rows, 0
        with Call(runtime) as call:
            if rows is not None:
                check_numbers(rows, count)
                of_row, count = np.full(count, -1, np.int32), len(rows)
                of_row[rows] = np.arange(count)
                places = call.upload(of_row, np.int32)
            codes = empty_codes(runtime, count, bytes_of_code(self._quantiser))
            out = view_codes(runtime, codes)
            call.native.read_lists(self._quantiser, self._view, places, 0, out, call.stream)
        return codes

    def search(
        self,
        queries: Array,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        allowed: Any = None,
        min_allowed: int = 0,
        spare_bytes: int = 0,
    ) -> Found:
        with Call(self._runtime, max(_MAX_WORKSPACE, spare_bytes)) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            job = _Job(answers, 0 if allowed is None else self._mask(call, allowed), min_allowed)
            self._answer(call, call.view(queries, self._metric), job, n_probes, n_candidates)
        return distances, indices

    def attempt(
        self,
        queries: Array,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        margin: Margin,
        blur: float = 0.0,
        allowed: Any = None,
    ) -> Attempt:
        with Call(self._runtime, _MAX_WORKSPACE) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            notes, mask, spreads = Notes(call, margin, len(queries)), 0, self._spreads
            if allowed is not None:
                mask, n_lists = self._mask(call, allowed), self._shape.n_lists
                share = FAIR_SHARE * allowed.count / self._shape.n_rows
                spreads = call.allocate(n_lists, np.float32)
                call.native.mask_spreads(
                    self._view, n_lists, mask, share, self._spreads, spreads, call.stream
                )
            job = _Job(answers, mask, 0, notes.view, spreads, blur)
            matrix = call.view(queries, self._metric)
            by_tiles = self._answer(call, matrix, job, n_probes, n_candidates, margin)
            while deferred := notes.take_deferred(call, matrix):
                wider = margin._replace(usual=deferred[1])
                self._answer(call, deferred[0], job, n_probes, n_candidates, wider, by_tiles)
        return notes.attempt(distances, indices)

    def _answer(
        self,
        call: Call,
        left: Matrix,
        job: _Job,
        n_probes: int,
        n_candidates: int | None,
        margin: Margin | None = None,
        by_tiles: bool | None = None,
    ) -> bool:
        """Search until no query is marked as unanswered, and return whether that was by tiles."""
        searcher = self._estimating if n_candidates is None else self._measuring
        n_lists, answers, itemsize = self._shape.n_lists, job.answers, 8 if left.is_double else 4
        n_probes, n_candidates = min(n_probes, n_lists), n_candidates or answers.k
        while True:
            scan = self._scan(left.size, n_probes, n_candidates, itemsize, by_tiles, margin)
            by_tiles = _run_plan(call, searcher, left, job, scan).by_tiles
            if not call.finish():
                return by_tiles
            if (crowded := Leftovers(call, left, answers).queries).size:
                scan = scan._replace(n_queries=crowded.size, by_tiles=by_tiles, roomy=True)
                _run_plan(call, searcher, crowded, job, scan)
                call.finish()
            if not (left := Leftovers(call, left, answers, TOO_FEW_ROWS).queries).size:
                return by_tiles
            if n_probes == n_lists:
                raise ValueError(f"The lists hold fewer than {answers.k} rows.")
            n_probes = min(2 * n_probes, n_lists)

    def plan(self, n_queries: int, n_probes: int, n_candidates: int) -> ListPlan:
        """Return the plan that a search for float32 queries would follow."""
        scan, budget = (
            self._scan(n_queries, n_probes, n_candidates),
            workspace_budget(_MAX_WORKSPACE),
        )
        return plan_lists(scan, self._runtime.card, current_overrides(), budget)

    def _scan(
        self,
        n_queries: int,
        n_probes: int,
        n_candidates: int,
        itemsize: int = 4,
        by_tiles: bool | None = None,
        margin: Margin | None = None,
    ) -> ListScan:
        usual, maximum, probe_range = n_probes, n_probes, None
        if margin is not None:
            maximum = max(n_probes, min(margin.maximum, self._shape.n_lists))
            usual, probe_range = max(n_probes, min(margin.usual, maximum)), (n_probes, maximum)
        sizes = n_queries, usual, n_candidates, self._max_tiles[maximum - 1]
        return ListScan(self._shape, *sizes, itemsize, by_tiles, False, probe_range)

    def _mask(self, call: Call, allowed: GpuSubset) -> int:
        view = self._view
        rows = TiledRows(view.ids, len(self._ids), view.tile_starts, view.n_tiles)
        return allowed.tile_mask(call, self._ids, rows)


def _run_plan(call: Call, searcher: Any, queries: Matrix, job: _Job, scan: ListScan) -> ListPlan:
    (plan, compiled), workspace = call.workspace(_sized_plan, scan)
    for first in range(0, queries.size, plan.batch):
        batch = queries.part(first, plan.batch)
        searcher.search(batch, *job, compiled, workspace, call.status, call.stream)
    return plan


def _arrange(
    call: Call, quantiser: QuantiserView, batches: Sequence[Codes]
) -> tuple[np.ndarray, Array, ListsView]:
    """Return the lists' sizes, the row at each position, and a layout that ``call`` holds."""
    runtime, native, stream, n_lists = call.runtime, call.native, call.stream, quantiser.n_lists

    def placed(array: Array) -> Array:
        if runtime.is_resident(array):
            return array
        if not is_large:
            return runtime.upload(array.reshape(len(array), -1), array.dtype)
        pinned = runtime.host_empty(array.shape, array.dtype)  # The kernels read it only once.
        pinned[...] = array
        return pinned

    size = sum(array.nbytes for batch in batches for array in batch)
    is_large = 2 * size > call.budget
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
    if is_large:
        native.wait_for(stream)  # Pinned memory is freed at once.
    return sizes, ids, lists


@ops.arrange_lists.on_gpu
def arrange_lists(
    backend: GpuBackend, coder: GpuCoder, batches: Sequence[Codes], vectors: Array | None
) -> GpuLists:
    with Call(backend.runtime) as call:
        call.held += coder.held
        return GpuLists(call, coder.view, coder.metric, batches, vectors)
