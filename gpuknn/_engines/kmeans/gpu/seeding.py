"""`Seeding` on the GPU: see cuda/kernels/seeding.cu."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ...._core.base.types import Array
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import Costs, Matrix, Nearest
from ...._core.tile import ROW_TILE
from .points import Points

_POOLED_VALUES = 1 << 24
"""Below this many values, a draw is cheap enough to make for each choice, as scikit-learn does."""


Job: TypeAlias = tuple[Matrix, int, Costs, int]
"""The struct ``Seeding``."""


def max_candidates(points: Matrix) -> int:
    return ROW_TILE if points.size * points.width >= _POOLED_VALUES else 0


def draw_candidates(call: Call, job: Job, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """See `Seeding.draw`."""
    runtime = call.runtime
    sums = runtime.empty(call.native.cost_sums_count(job[0].size), np.float64)
    drawn = runtime.empty((len(fractions), 2), np.float64)
    arrays = runtime.pointer(sums), runtime.pointer(drawn)
    call.native.draw_candidates(job, fractions.tolist(), *arrays, call.stream)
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
        self._workspace: Array = runtime.empty(0)

        # The chosen row is the only centre, and every point's label is 0.
        zeros = runtime.empty(matrix.size, np.int64)
        native.fill_bytes(runtime.pointer(zeros), 0, zeros.nbytes, points.call.stream)
        normalisers = matrix.normalisers and matrix.normalisers + 16 * first
        centre = matrix._replace(
            data=matrix.data + first * matrix.width * points.rows.itemsize, normalisers=normalisers
        )
        job = Nearest(matrix, centre, points.code, runtime.pointer(zeros), 0)
        native.nearest_distances(job, self._costs.distances, points.call.stream)
        del zeros

        self._plan = points.plan(ROW_TILE)
        self.max_candidates = max_candidates(matrix)
        self._marks: Array | None = None
        self._marked = False
        if self._plan.kernel == "tensor" and (self.max_candidates or current_overrides().nearest):
            self._marks = runtime.empty(native.mark_candidates_bytes(matrix))

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runtime, native, stream = self._call.runtime, self._call.native, self._call.stream
        count = len(fractions)
        if count > len(self._candidates):
            self._candidates = runtime.empty(count, np.int32)
        job = self._job()
        drawn = draw_candidates(self._call, job, fractions)
        self._marked = self._marks is not None and count <= ROW_TILE
        if self._marked:
            _, _, frame, packed = self._points.screen[:4]
            marks = runtime.pointer(self._marks)
            native.mark_candidates(job, count, frame, packed, self._plan.tiles, marks, stream)
        return drawn

    def choose(self, slots: np.ndarray) -> int:
        call, pointer = self._call, self._call.runtime.pointer
        size = call.native.choose_candidate_bytes(self._costs.size, len(slots))
        if size > len(self._workspace):
            self._workspace = call.runtime.empty(size)
        marks, workspace = pointer(self._marks) if self._marked else 0, pointer(self._workspace)
        call.native.choose_candidate(
            self._job(), slots.tolist(), marks, workspace, call.status, call.stream
        )
        return int(call.report()[0])

    def _job(self) -> Job:

        candidates = self._call.runtime.pointer(self._candidates)
        return self._points.matrix, self._points.code, self._costs, candidates
