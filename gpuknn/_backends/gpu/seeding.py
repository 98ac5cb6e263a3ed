"""`Seeding` on the GPU: see cuda/kernels/seeding.cu."""

from __future__ import annotations

import numpy as np

from ..plan import current_overrides
from ..plan.tiles import ROW_TILE
from ..protocol import Array
from .points import Points
from .views import Nearest

_POOLED_VALUES = 1 << 24
"""Below this many values, a draw is cheap enough to make for each choice, as scikit-learn does."""


class GpuSeeding:
    """See `Seeding`."""

    def __init__(self, points: Points, first: int) -> None:
        self._points, self._call = points, points.call
        runtime, native, matrix = points.call.runtime, points.call.native, points.matrix
        self._closest, self._sums = points.new_distances(), points.new_cost_sums()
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
        large = points.rows.size >= _POOLED_VALUES
        self.most_candidates = ROW_TILE if large else 0
        self._marks: Array | None = None
        self._marked = False
        if self._plan.kernel == "tensor" and (large or current_overrides().nearest):
            self._marks = runtime.empty(native.mark_candidates_bytes(matrix))

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        runtime, native, stream = self._call.runtime, self._call.native, self._call.stream
        count = len(fractions)
        if count > len(self._candidates):
            self._candidates = runtime.empty(count, np.int32)
        drawn, job = runtime.empty((count, 2), np.float64), self._job()
        sums = runtime.pointer(self._sums)
        native.draw_candidates(job, fractions.tolist(), sums, runtime.pointer(drawn), stream)
        rows, costs = runtime.download(drawn).T
        self._marked = self._marks is not None and count <= ROW_TILE
        if self._marked:
            _, _, frame, packed = self._points.screen[:4]
            marks = runtime.pointer(self._marks)
            native.mark_candidates(job, count, frame, packed, self._plan.tiles, marks, stream)
        return rows.astype(np.int64), costs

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

    def _job(self) -> tuple[object, ...]:
        """The struct ``Seeding``."""
        candidates = self._call.runtime.pointer(self._candidates)
        return self._points.matrix, self._points.code, self._costs, candidates
