"""`Seeding` on the GPU: see cuda/kmeans/seeding.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call
from ...._core.tile import ROW_TILE
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu import _native
    from ...._core.device.gpu._native import Matrix

_POOLED_VALUES = 1 << 24
"""Below this many values, a draw is cheap enough to make for each choice, as scikit-learn does."""


def max_candidates(points: Matrix) -> int:
    return ROW_TILE if points.count * points.width >= _POOLED_VALUES else 0


def draw_candidates(
    call: Call, job: _native.Seeding, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """See `Seeding.draw`."""
    runtime, fractions = call.runtime, np.ascontiguousarray(fractions, np.float64)
    sums = runtime.empty(call.native.cost_sums_count(job.points.count), np.float64)
    drawn = runtime.empty((len(fractions), 2), np.float64)
    call.native.draw_candidates(
        job,
        fractions=fractions.ctypes.data,
        count=len(fractions),
        sums=runtime.pointer(sums),
        drawn=runtime.pointer(drawn),
        stream=call.stream,
    )
    rows, costs = runtime.download(drawn).T
    return rows.astype(np.int64), costs


class GpuSeeding:
    """See `Seeding`."""

    def __init__(self, points: Points, first: int) -> None:
        self._points, self._call = points, points.call
        runtime, native, matrix = points.call.runtime, points.call.native, points.matrix
        self._closest = points.new_distances()
        self._costs = points.costs(self._closest)
        self._candidates: Array = runtime.empty(ROW_TILE, np.int32)
        self._slots = np.empty(0, np.int32)

        # The chosen row is the only centre, and every point's label is 0.
        zeros = runtime.empty(matrix.count, np.int64)
        labels, stream = runtime.pointer(zeros), points.call.stream
        native.fill_bytes(memory=labels, value=0, bytes=zeros.nbytes, stream=stream)
        normalisers = matrix.normalisers and matrix.normalisers + 16 * first
        centre = matrix._replace(
            data=matrix.data + first * matrix.width * points.rows.itemsize, normalisers=normalisers
        )
        job = native.Nearest(points=matrix, centres=centre, metric=points.metric.name, out=labels)
        native.nearest_distances(job, distances=self._costs.distances, stream=stream)
        del zeros

        self._plan = points.plan(ROW_TILE)
        self.max_candidates = max_candidates(matrix)
        self._marks: Array | None = None
        self._job = native.Seeding(
            points=matrix,
            metric=points.metric.name,
            costs=self._costs,
            candidates=runtime.pointer(self._candidates),
        )
        self._marked = 0  # the address of the marks, if the last draw made them
        if self._plan.kernel == "tensor" and (self.max_candidates or current_overrides().nearest):
            self._marks = runtime.empty(native.mark_candidates_bytes(matrix))

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runtime, native, stream = self._call.runtime, self._call.native, self._call.stream
        count = len(fractions)
        if count > len(self._candidates):
            self._candidates = runtime.empty(count, np.int32)
            self._job = self._job._replace(candidates=runtime.pointer(self._candidates))
        job = self._job
        drawn = draw_candidates(self._call, job, fractions)
        is_marked = self._marks is not None and count <= ROW_TILE
        self._marked = runtime.pointer(self._marks) if is_marked else 0
        if self._marked:
            assert self._plan.tiles is not None
            native.mark_candidates(
                job,
                count=count,
                frame=self._points.screen.frame,
                packed_points=self._points.screen.packed,
                plan=self._plan.tiles,
                marks=self._marked,
                stream=stream,
            )
        return drawn

    def choose(self, slots: np.ndarray) -> int:
        call, pointer = self._call, self._call.runtime.pointer
        if len(slots) != len(self._slots):  # The card waits for the host between two choices.
            size = call.native.choose_candidate_bytes(points=self._costs.count, trials=len(slots))
            self._workspace, self._slots = call.runtime.empty(size), np.empty(len(slots), np.int32)
            self._slots_at: int = self._slots.ctypes.data
        self._slots[:] = slots
        call.native.choose_candidate(
            self._job,
            slots=self._slots_at,
            count=len(slots),
            marks=self._marked,
            workspace=pointer(self._workspace),
            status=call.status,
            stream=call.stream,
        )
        return int(call.report()[0])
