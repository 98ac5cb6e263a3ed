"""Labelling that skips what the centres' moves cannot have changed: see cuda/kmeans/pruning.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._core.device.card import current_overrides
from ...._core.device.gpu.views import part_of, subset_of
from ..plan import PruningPlan, plan_whole_rows
from .moves import Moves
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Nearest, Notes


class Pruner:
    """The bounds of some points, for one number of centres. Raises MemoryError if need be."""

    def __init__(self, points: Points, n_centres: int, plan: PruningPlan) -> None:
        self._points, self._call, self._plan = points, points.call, plan
        runtime, native, (count, width) = points.call.runtime, points.call.native, points.rows.shape
        self._moves = moves = Moves(points, n_centres, plan.n_movers)
        self._drifts = moves.drifts
        self._notes = native.Notes(
            lanes=moves.allocate(native.notes_bytes(count)),
            uppers=moves.allocate(4 * count),
            norms=moves.norms,
            count=count,
        )
        self._packed = moves.allocate(native.packed_rows_bytes(count=plan.batch, width=width))
        self._signal = runtime.pinned_buffer(8)
        points.check_room()
        self._has_notes = False
        self._rests = self._next_rests = 0

    def label(self, job: Nearest, workspace: int) -> bool:
        """Queue what ``nearest_tensor`` would, or return False if that is the quicker way."""
        if self._rests:
            self._rests -= 1
            return False
        count = self._prune(job, workspace) if self._has_notes else job.points.count
        if self._has_notes:
            # Each failure in a row waits twice as long for the moves to shorten.
            has_failed = count > self._plan.max_listed * job.points.count
            self._rests = self._next_rests if has_failed else 0
            self._next_rests = max(1, 2 * self._next_rests) if has_failed else 0
        if count <= self._plan.max_gathered * job.points.count:
            self._label_listed(job, count, workspace)
        elif self._rests:
            self._has_notes, self._rests = False, self._rests - 1
            return False
        else:
            self._note(job, self._points.screen.packed, self._notes, workspace)
        self._has_notes = not self._rests
        self._moves.remember(job)
        return True

    def forget(self) -> None:
        """Call this if anything else has labelled the points by other centres."""
        self._has_notes = False

    def _prune(self, job: Nearest, workspace: int) -> int:
        """Relabel the points that the bounds settle, and return how many others are listed."""
        native, stream, screen = self._call.native, self._call.stream, self._points.screen
        drifts = self._drifts
        self._moves.measure(job)
        if drifts.n_movers:
            movers = subset_of(job.centres, drifts.movers, drifts.n_movers)
            notes = self._notes._replace(lanes=drifts.notes, uppers=0)
            self._note(job._replace(centres=movers, out=0), screen.packed, notes, workspace)
        pinned = self._signal.ctypes.data
        return native.prune(job, screen.frame, self._notes, drifts, pinned=pinned, stream=stream)

    def _label_listed(self, job: Nearest, count: int, workspace: int) -> None:
        call, frame = self._call, self._points.screen.frame
        listed = subset_of(job.points, self._drifts.listed, count)
        for first in range(0, count, self._plan.batch):
            batch = part_of(listed, first, self._plan.batch)
            call.native.pack_points(
                batch, metric=job.metric, frame=frame, packed=self._packed, stream=call.stream
            )
            self._note(job._replace(points=batch), self._packed, self._notes, workspace)

    def _note(self, job: Nearest, packed: int, notes: Notes, workspace: int) -> None:
        call, points = self._call, job.points
        card = current_overrides().restrict(call.runtime.card)
        call.native.nearest_noting(
            job,
            self._points.screen.frame,
            packed_points=packed,
            plan=plan_whole_rows(card, points.count, job.centres.count, points.width),
            notes=notes,
            workspace=workspace,
            stream=call.stream,
        )
