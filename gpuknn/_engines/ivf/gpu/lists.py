"""`Lists` on the GPU. cuda/codes/layout.cuh describes their layout."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core.base.elements import REAL_OF_SIZE
from ...._core.base.types import Array, Found, Metric
from ...._core.device.card import Overrides, current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_numbers, workspace_budget
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, part_of, real_of
from ...._core.tile import ROW_TILE
from ...codes import Codes
from ...codes.gpu import GpuCoder, blank_space, empty_codes, view_codes
from ...exact.gpu import Leftovers
from ...filters.gpu import GpuSubset
from ...index import Attempt, Margin
from ...index.gpu import Notes, coarse_plan
from .. import ops
from ..ops import FAIR_SHARE, min_anchor_size
from ..plan import ListPlan, ListScan, ListShape, TileScan, plan_lists
from .arranging import arrange

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Matrix

# Each batch of queries decodes every list that it probes, so batches must be large to cost the same
# for each query.
_MAX_WORKSPACE = 1000 << 20
_LISTS_PER_WORKSPACE = 16
"""Larger lists may take this part of their own bytes."""
_MAX_RESERVED_TILES = 1 << 16
"""By tables, a query has room for all the costs that it may need. Few need more than this."""
_RESERVED_PER_USUAL = 8
_ROOMY_CAPACITY = 1 << 20


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, scan: ListScan, overrides: Overrides, budget: int
) -> tuple[_native.ListPlan, int]:
    """The plan as the kernels take it, with its route's fields among its own, and its bytes."""
    fields, shape = plan_lists(scan, runtime.card, overrides, budget)._asdict(), scan.lists
    route = fields.pop("scan")
    fields |= route._asdict()
    if by_tiles := isinstance(route, TileScan):
        fields["sample_tiles"], fields["keeps_sample"] = fields.pop("sample")
        fields["coarse"] = coarse_plan(runtime, route.coarse)
    plan = runtime.native.ListPlan(by_tiles=by_tiles, **fields)
    quantiser = runtime.native.Quantiser._zeros(
        space=blank_space(runtime, shape.width, shape.columns, shape.rotated),
        n_lists=shape.n_lists,
        parts=shape.parts,
        part_width=shape.part_width,
        bits=shape.bits,
        scalar=shape.scalar,
    )
    batch = matrix_at(runtime, 0, plan.batch, shape.width, REAL_OF_SIZE[scan.itemsize])
    return plan, runtime.native.search_lists_bytes(quantiser, batch, plan)


class GpuLists:
    """See `Lists`. It takes over the memory that ``call`` holds."""

    def __init__(
        self,
        call: Call,
        quantiser: _native.Quantiser,
        metric: Metric,
        batches: Iterable[Codes],
        vectors: Array | None,
        labels: np.ndarray | None,
    ) -> None:
        self._runtime, self._quantiser, self._metric = call.runtime, quantiser, metric
        borrowed = len(call.held)
        self.sizes, self._ids, self._view = arrange(call, quantiser, batches, labels)
        self._spreads = call.allocate(quantiser.n_lists, np.float32)
        call.native.measure_spreads(
            quantiser,
            self._view,
            min_rows=min_anchor_size(self.sizes),
            spreads=self._spreads,
            stream=call.stream,
        )
        self.nbytes = sum(array.nbytes for array in (self._ids, *call.held[borrowed:]))
        self._budget = max(_MAX_WORKSPACE, self.nbytes // _LISTS_PER_WORKSPACE)
        # The parts of a search that stay the same.
        lists = (
            self._view._replace(vectors=call.view(vectors)) if quantiser.in_place else self._view
        )
        self._estimating = job = call.native.ListSearch(quantiser=quantiser, lists=lists)
        self._measuring = (
            job if vectors is None else job._replace(vectors=call.view(vectors, metric))
        )
        self._held = *call.held, vectors
        call.finish()  # any stream may use the lists from here on

        sizes, space = np.sort(self.sizes)[::-1], quantiser.space
        self._max_tiles = (-(-sizes // ROW_TILE)).cumsum().tolist()
        self._reserved_probes = max(1, bisect.bisect(self._max_tiles, _MAX_RESERVED_TILES))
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
            in_place=bool(quantiser.in_place),
            scalar=bool(quantiser.scalar),
        )

    def order(self) -> np.ndarray:
        ids = self._runtime.download(self._ids)
        return ids[ids >= 0]

    def codes(self) -> Codes:
        runtime, count = self._runtime, self._shape.n_rows
        code_bytes = runtime.native.code_bytes(self._quantiser) if self._shape.bits else 0
        codes = np.empty((count, code_bytes), np.uint8)
        result = Codes(np.empty(count, np.int32), codes, np.empty(count, np.float32))
        with Call(runtime) as call:
            size = max(1, call.budget // (code_bytes + 8))
            for first in range(0, count, size):
                part = empty_codes(runtime, min(size, count - first), code_bytes)
                out = view_codes(runtime, part)
                out = out if code_bytes else out._replace(codes=0)
                call.native.read_lists(
                    self._quantiser, self._view, places=0, first=first, out=out, stream=call.stream
                )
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
            codes = empty_codes(runtime, count, call.native.code_bytes(self._quantiser))
            out = view_codes(runtime, codes)
            call.native.read_lists(
                self._quantiser, self._view, places=places, first=0, out=out, stream=call.stream
            )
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
        with Call(self._runtime, max(self._budget, spare_bytes)) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            mask = 0 if allowed is None else self._mask(call, allowed)
            job = self._estimating if n_candidates is None else self._measuring
            job = job._replace(answers=answers, mask=mask, min_allowed=min_allowed)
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
        deviations: float = 0.0,
    ) -> Attempt:
        with Call(self._runtime, self._budget) as call:
            distances, indices, answers = call.new_answers(len(queries), k, queries.dtype)
            notes, mask, spreads = Notes(call, margin, len(queries)), 0, self._spreads
            if allowed is not None:
                mask, n_lists = self._mask(call, allowed), self._shape.n_lists
                share = FAIR_SHARE * allowed.count / self._shape.n_rows
                spreads = call.allocate(n_lists, np.float32)
                call.native.mask_spreads(
                    self._view,
                    n_lists=n_lists,
                    mask=mask,
                    share=share,
                    spreads=self._spreads,
                    out=spreads,
                    stream=call.stream,
                )
            job = self._estimating if n_candidates is None else self._measuring
            noted = notes.view(call, margin.share)
            job = job._replace(
                answers=answers,
                mask=mask,
                margin=noted,
                spreads=spreads,
                blur=blur,
                deviations=deviations,
            )
            matrix, first = call.view(queries, self._metric), margin
            if margin.maximum > self._reserved_probes:
                reserved = max(self._reserved_probes, _RESERVED_PER_USUAL * margin.usual)
                first = margin._replace(maximum=min(reserved, margin.maximum))
            by_tiles = self._answer(call, matrix, job, n_probes, n_candidates, first)
            while deferred := notes.take_deferred(call, matrix, max(margin.maximum, n_probes)):
                left, usual, largest = deferred
                wider = margin._replace(usual=usual, maximum=max(largest, first.maximum))
                self._answer(call, left, job, n_probes, n_candidates, wider, by_tiles)
        return notes.attempt(distances, indices)

    def _answer(
        self,
        call: Call,
        left: Matrix,
        job: _native.ListSearch,
        n_probes: int,
        n_candidates: int | None,
        margin: Margin | None = None,
        by_tiles: bool | None = None,
    ) -> bool:
        """Search until no query is marked as unanswered, and return whether that was by tiles."""
        n_lists, answers, itemsize = self._shape.n_lists, job.answers, real_of(left).itemsize
        n_probes, n_candidates = min(n_probes, n_lists), n_candidates or answers.k
        while True:
            scan = self._scan(left.count, n_probes, n_candidates, itemsize, by_tiles, margin)
            by_tiles = _run_plan(call, left, job, scan)
            if not call.finish():
                return by_tiles
            for room in (_ROOMY_CAPACITY, self._shape.n_rows):
                if not (crowded := Leftovers(call, left, answers).queries).count:
                    break
                scan = scan._replace(n_queries=crowded.count, by_tiles=by_tiles, room=room)
                _run_plan(call, crowded, job, scan)
                call.finish()
            if not (left := Leftovers(call, left, answers, call.native.kTooFewRows).queries).count:
                return by_tiles
            if n_probes == n_lists:
                raise ValueError(f"The lists hold fewer than {answers.k} rows.")
            n_probes = min(2 * n_probes, n_lists)

    def plan(self, n_queries: int, n_probes: int, n_candidates: int) -> ListPlan:
        """Return the plan that a search for float32 queries would follow."""
        scan, budget = (
            self._scan(n_queries, n_probes, n_candidates),
            workspace_budget(self._budget),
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
        return ListScan(self._shape, *sizes, itemsize, by_tiles, 0, probe_range)

    def _mask(self, call: Call, allowed: GpuSubset) -> int:
        view = self._view
        rows = call.native.TiledRows(
            ids=view.ids,
            n_positions=len(self._ids),
            tile_starts=view.tile_starts,
            n_tiles=view.n_tiles,
        )
        return allowed.tile_mask(call, self._ids, rows)


def _run_plan(call: Call, queries: Matrix, job: _native.ListSearch, scan: ListScan) -> bool:
    """Queue a search, and return whether it is by tiles."""
    plan, workspace = call.workspace(_sized_plan, scan)
    for first in range(0, queries.count, plan.batch):
        batch = job._replace(queries=part_of(queries, first, plan.batch))
        call.native.search_lists(
            batch, plan, workspace=workspace, status=call.status, stream=call.stream
        )
    return plan.by_tiles


@ops.arrange_lists.on_gpu
def arrange_lists(
    backend: GpuBackend,
    coder: GpuCoder,
    batches: Iterable[Codes],
    vectors: Array | None,
    labels: np.ndarray | None = None,
) -> GpuLists:
    with Call(backend.runtime) as call:
        return GpuLists(
            call, coder.view_for_lists(call, vectors), coder.metric, batches, vectors, labels
        )
