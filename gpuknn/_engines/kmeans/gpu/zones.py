"""Labelling that skips the zones of centres that are too far away: see cuda/kmeans/zones.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...._core.device.gpu.views import part_of, subset_of
from ...._core.tile import ROW_TILE
from ..plan import ZonePlan
from ..zoning import zone_order
from .moves import Moves
from .nearest import find_nearest
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Nearest


class Zones:
    """The bounds of some points, in zones drawn by these centres. Raises MemoryError if need be."""

    def __init__(self, points: Points, centres: np.ndarray, plan: ZonePlan) -> None:
        self._points, self._call, self._plan = points, points.call, plan
        native, (count, width) = points.call.native, points.rows.shape
        self._moves = moves = Moves(points, len(centres), n_movers=0)
        bounds = native.zone_bounds_bytes(points=count, zones=plan.n_zones)
        self._zones = native.Zones(
            count=plan.n_zones,
            tiles=plan.tiles.span,
            travels=moves.zeros(4 * plan.n_zones),
            bounds=moves.zeros(bounds),
            norms=moves.norms,
            n_points=count,
            n_visits=moves.allocate(4),
            has_bounds=False,
            are_kept=plan.are_kept,
            order=0,
            places=0,
        )
        self._workspace = moves.allocate(
            native.visit_zones_bytes(
                batch=plan.batch, centres=len(centres), width=width, zones=plan.n_zones
            )
        )
        points.check_room()
        order, runtime = zone_order(centres, plan.tiles.span * ROW_TILE), points.call.runtime
        self._held = [runtime.upload(each[:, None], np.int32) for each in (order, order.argsort())]
        order_at, places_at = map(runtime.pointer, self._held)
        self._zones = self._zones._replace(order=order_at, places=places_at)

    def label(self, job: Nearest) -> bool:
        """Relabel every point, or return False if the first batch shows that bounds do not pay."""
        native, stream, plan = self._call.native, self._call.stream, self._plan
        screen, drifts = self._points.screen, self._moves.drifts
        if not self._zones.has_bounds:
            self._moves.remember(job)
        self._moves.measure(job)
        self._moves.remember(job)
        native.move_zones(
            job, screen.frame, self._zones, drifts, workspace=self._workspace, stream=stream
        )
        for first in range(0, job.points.count, plan.batch):
            batch = part_of(job.points, first, plan.batch)
            native.visit_zones(
                job._replace(points=batch),
                screen.frame,
                packed_points=screen.packed,
                plan=plan.tiles,
                zones=self._zones,
                drifts=drifts,
                workspace=self._workspace,
                stream=stream,
            )
            if first == 0 and self._share_of_plain(batch.count) > plan.max_share:
                return False
        self._zones = self._zones._replace(has_bounds=True)
        if count := native.read_count(count=drifts.n_listed, stream=stream):
            self._label_listed(job, count)
        return True

    def _share_of_plain(self, count: int) -> float:
        """The products that so many points took, as a share of all. The first pass is forgiven."""
        native, stream = self._call.native, self._call.stream
        visits = self._zones.has_bounds and native.read_count(
            count=self._zones.n_visits, stream=stream
        )
        listed = native.read_count(count=self._moves.drifts.n_listed, stream=stream)
        return (visits / self._plan.n_zones + listed) / count

    def _label_listed(self, job: Nearest, count: int) -> None:
        call, points = self._call, self._points
        listed, scratch = (
            subset_of(job.points, self._moves.drifts.listed, count),
            points.new_distances(),
        )
        answers = call.native.Answers(distances=call.runtime.pointer(scratch), indices=job.out, k=1)
        with call.temporaries():
            find_nearest(call, listed, job.centres, points.metric, "exact", answers)
        call.drop_workspace()
