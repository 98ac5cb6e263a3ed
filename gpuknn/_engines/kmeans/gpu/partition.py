"""`Partition` on the GPU.

A step waits only for its means. The labelling that follows is still running while the host decides
whether to go on and queues the next step, so the card is never idle.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import NORMALISING
from ..ops import Step
from ..plan import NearestPlan, ZonePlan, plan_sums
from ..zoning import are_unrelated
from .nearest import find_nearest_in_groups, search_centres, settle_nearest
from .points import Points, total_cost
from .pruning import Pruner
from .regions import Regions
from .seeding import GpuSeeding
from .zones import Zones

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Clusters, Nearest

_MIN_CROWDED = 1 / 8
"""The share of the points that must need regions, for those to be kept."""
_MAX_REGIONS = 256


class _Centres:
    """Centres, with what their plan needs, and their clusters' sums once a step has asked."""

    def __init__(self, points: Points, count: int, plan: NearestPlan) -> None:
        runtime, (n_points, width) = points.call.runtime, points.rows.shape
        self.count, self.plan = count, plan
        # Asked for first, so that the card packs the points while the host sets up the rest.
        self.screen = points.screen_for(plan)
        self.current: Array = None
        self.spare = runtime.empty((count, width), points.real)
        self.normalisers = runtime.empty(16 * count) if points.matrix.normalisers else None
        size = runtime.native.nearest_tensor_bytes(points=n_points, centres=count, width=width)
        self.workspace = runtime.empty(size) if self.screen else None
        self.clusters: Clusters | None = None
        self.held: list[Array] = []
        self.pruning = points.pruning_plan(count) if self.screen else None
        self.pruner: Pruner | None = None
        self.start: np.ndarray | None = None
        """Those that this run began with, if it may have zones."""
        self.zone_plan: ZonePlan | None = None
        self.zones: Zones | None = None
        self.changed = math.inf
        """The share of the points that changed cluster in the last step."""
        self.counted = 0
        """The changes of cluster that readings of the sums have seen since that step."""
        self.is_placed = False
        """Whether the centres were placed, and nothing has yet counted what that changed."""


class GpuPartition:
    """See `Partition`."""

    _centres: _Centres

    def __init__(self, points: Points) -> None:
        self.variance = points.variance
        self._points, self._call = points, points.call
        self._runtime, self._native = points.call.runtime, points.call.native
        self._nearest = points.call.allocate(points.matrix.count, np.int64)
        self._settled = False  # whether every point is known to have a centre in _nearest
        self._trusted = False  # whether _nearest comes from one product, with no proof
        self._needs_checks = False  # whether a fused kernel has ever left a point without one
        self._regions: Regions | None = None

    def seeding(self, first: int) -> GpuSeeding:
        return GpuSeeding(self._points, first, lambda: GpuPartition(self._points))

    def place(self, centres: np.ndarray) -> None:
        if not hasattr(self, "_centres") or self._centres.count != len(centres):
            self._centres = _Centres(self._points, len(centres), self._plan(len(centres)))
        held, plan = self._centres, self._points.zone_plan(len(centres))
        held.current, held.is_placed = self._runtime.upload(centres, self._points.real), True
        if plan is None or (held.start is not None and not are_unrelated(held.start, centres)):
            return self._label()
        held.zone_plan = held.zones = None  # A new run's first labelling has nothing to skip.
        self._label()
        held.start, held.zone_plan = centres, plan

    def step(self) -> Step:
        call, centres = self._call, self._centres
        is_zoned = self._zones() is not None  # drawn while the first labelling runs
        if self._needs_checks:
            self._settle(exactly=False)
        unit = centres.normalisers is not None
        move_centres(call, self._updated_clusters(), unit, centres.current, centres.spare)
        is_slow = is_zoned or (centres.pruning and centres.pruning.is_slow)
        is_early = centres.plan.fused and not is_slow
        with call.before():
            if is_early:
                self._swap_centres()
        changed, shift, n_empty, left_out = call.report()
        centres.changed = changed / self._points.matrix.count
        centres.counted, centres.is_placed = 0, False

        stands = not (n_empty or left_out)
        if stands != is_early:  # label by the new centres only now, or take them back
            self._swap_centres()
        if left_out:
            self._needs_checks = True
            return self.step()
        return Step(int(changed), shift if stands else 0.0, int(n_empty))

    def centres(self) -> np.ndarray:
        return self._runtime.download(self._centres.current)

    def weights(self) -> np.ndarray:
        return self._read_sums(self._points.matrix.width)[:, 0]

    def sums(self) -> np.ndarray:
        return self._read_sums(0)[:, :-1]

    def labels(self) -> Array:
        self._settle()
        labels = self._runtime.empty(self._points.matrix.count, np.int32)
        to, stream = self._runtime.pointer(labels), self._call.stream
        self._native.narrow(from_=self._nearest, to=to, count=len(labels), stream=stream)
        return labels

    def distances(self) -> Array:
        self._settle()
        distances = self._points.new_distances()
        self._native.nearest_distances(
            self._job(), distances=self._runtime.pointer(distances), stream=self._call.stream
        )
        return distances

    def inertia(self) -> float:
        distances = self.distances()
        return total_cost(self._call, self._points.costs(distances))

    def _plan(self, n_centres: int) -> NearestPlan:
        return self._points.plan(n_centres)

    def _swap_centres(self) -> None:
        centres = self._centres
        centres.current, centres.spare = centres.spare, centres.current
        self._label(self._points.trusting)

    def _job(self) -> Nearest:
        """With no status, since the kernels may outlive the call that queued them."""
        points, centres, pointer = self._points, self._centres, self._runtime.pointer
        normalisers = 0 if centres.normalisers is None else pointer(centres.normalisers)
        matrix = points.matrix._replace(
            data=pointer(centres.current),
            type=KEPT[points.real].name,
            count=centres.count,
            normalisers=normalisers,
        )
        return self._native.Nearest(
            points=points.matrix, centres=matrix, metric=points.metric.name, out=self._nearest
        )

    def _label(self, trusting: bool = False) -> None:
        """Queue the search for each point's nearest centre."""
        points, plan, job, stream = self._points, self._centres.plan, self._job(), self._call.stream
        if out := job.centres.normalisers:
            raw, kind = job.centres._replace(normalisers=0), NORMALISING[points.metric.name]
            self._native.find_normalisers(raw, kind=kind, out=out, status=0, stream=stream)
        if zones := self._zones():
            if zones.label(job):
                self._settled = True
                return
            self._centres.zone_plan = self._centres.zones = zones = None
        self._settled, self._trusted = not plan.fused, trusting and plan.kernel == "tensor"
        if plan.kernel == "direct":
            self._native.nearest_direct(job, distances=0, stream=stream)
        elif screen := self._centres.screen:
            assert plan.tiles is not None
            workspace = self._runtime.pointer(self._centres.workspace)
            if self._regions and not trusting:
                return self._regions.label(job, workspace)
            if (pruner := self._pruner()) and pruner.label(job, workspace):
                return
            self._native.nearest_tensor(
                job,
                screen.frame,
                packed_points=screen.packed,
                plan=plan.tiles,
                trusting=trusting,
                workspace=workspace,
                stream=stream,
            )
        else:
            distances = points.new_distances()
            address = self._runtime.pointer(distances)
            answers = self._native.Answers(distances=address, indices=self._nearest, k=1)
            search_centres(
                self._call, plan, job.points, job.centres, points.metric, "exact", answers
            )

    def _zones(self) -> Zones | None:
        """Return the bounds for many centres, while they pay and if there is room."""
        centres = self._centres
        if self._regions:
            centres.zone_plan = centres.zones = None
        if centres.zone_plan and centres.zones is None and centres.start is not None:
            centres.pruner = None
            try:
                centres.zones = Zones(self._points, centres.start, centres.zone_plan)
            except MemoryError:
                centres.zone_plan = None
        return centres.zones

    def _pruner(self) -> Pruner | None:
        """Return the bounds, if the centres have slowed down enough and there is room."""
        centres = self._centres
        if centres.pruning is None or centres.changed > centres.pruning.max_changed:
            if centres.pruner:
                centres.pruner.forget()
            return None
        if centres.pruner is None:
            try:
                centres.pruner = Pruner(self._points, centres.count, centres.pruning)
            except MemoryError:
                centres.pruning = None
        return centres.pruner

    def _settle(self, exactly: bool = True) -> None:
        """Find the centres that a fused kernel left open. Only steps may use unproven ones."""
        if exactly and self._trusted:
            self._label()
        if not self._settled:
            points, scratch = self._points, self._points.new_distances()
            frame = screen.frame if (screen := self._centres.screen) else None
            address = self._runtime.pointer(scratch)
            crowds: list[Array] = []
            is_new = self._needs_checks and self._regions is None and not points.trusting
            settle_nearest(
                self._call, self._job(), frame, points.metric, address, crowds if is_new else None
            )
            is_most = sum(map(len, crowds)) > _MIN_CROWDED * points.matrix.count
            if is_most and len(crowds) <= _MAX_REGIONS:
                self._centres.pruner = None
                with suppress(MemoryError):
                    self._regions = Regions(points, crowds)
            self._settled = True

    def _updated_clusters(self) -> Clusters:
        """Queue the moves of points between the sums."""
        points, centres, stream = self._points, self._centres, self._call.stream
        if centres.clusters is None:
            table_bytes = self._native.cluster_table_bytes(points.matrix, clusters=centres.count)
            centres.held = [
                self._runtime.empty(size) for size in (4 * points.matrix.count, table_bytes)
            ]
            labels, table = map(self._runtime.pointer, centres.held)
            centres.clusters = self._native.Clusters(
                points=points.matrix,
                count=centres.count,
                weights=points.weights,
                weight_shrink=points.weight_shrink,
                shrinks=points.shrinks,
                nearest=self._nearest,
                labels=labels,
                table=table,
                block_points=plan_sums(self._runtime.card, points.matrix.count, centres.count),
            )
            self._native.clear_sums(centres.clusters, stream=stream)
        self._native.update_sums(centres.clusters, stream=stream)
        return centres.clusters

    def _read_sums(self, first_feature: int) -> np.ndarray:
        """The sums show whether any point lacks a centre, which saves a wait of its own."""
        if self._needs_checks or self._trusted:
            self._settle()
        sums, changes = read_sums(self._call, self._updated_clusters(), first_feature)
        if self._call.finish(wait=False):
            self._needs_checks = True
            return self._read_sums(first_feature)
        self._settled, centres = True, self._centres
        if centres.is_placed:  # The caller takes the steps, as Dask's client does.
            centres.changed = (changes - centres.counted) / self._points.matrix.count
        centres.counted, centres.is_placed = changes, False
        return sums


def move_centres(call: Call, clusters: Clusters, unit: bool, old: Array, new: Array) -> None:
    """Queue the clusters' means, and a report of how far they are from the old centres."""
    source, to = call.runtime.pointer(old), call.runtime.pointer(new)
    call.native.move_centres(
        clusters, unit=unit, from_=source, to=to, status=call.status, stream=call.stream
    )


def read_sums(call: Call, clusters: Clusters, first_feature: int) -> tuple[np.ndarray, int]:
    """Return a row for each cluster: its sums from ``first_feature`` on, and then its weight.

    Also return how many times a point has changed cluster since the last `move_centres`.
    """
    shape = clusters.count, clusters.points.width + 1 - first_feature
    sums = call.runtime.empty(math.prod(shape) + 1, np.float64)
    out = call.runtime.pointer(sums)
    call.native.read_sums(
        clusters, first_feature=first_feature, out=out, status=call.status, stream=call.stream
    )
    found = call.runtime.download(sums)
    return found[:-1].reshape(shape), int(found[-1])


class GroupedPartition(GpuPartition):
    """A `Partition` of several groups. Their sums share one table."""

    def __init__(self, points: Points, groups: int) -> None:
        super().__init__(points)
        self._groups = groups

    def step(self) -> Step:
        call, centres = self._call, self._centres
        move_centres(call, self._updated_clusters(), False, centres.current, centres.spare)
        self._native.wait_for(call.stream)
        changed, shift, n_empty, _ = call.report()
        self._swap_centres()
        return Step(int(changed), shift, int(n_empty))

    def _plan(self, n_centres: int) -> NearestPlan:
        """One that keeps nothing between steps: each labelling makes its own plan."""
        return NearestPlan("unfused", self._points.matrix.count)

    def _label(self, trusting: bool = False) -> None:
        job = self._job()
        find_nearest_in_groups(self._call, job.points, job.centres, self._groups, self._nearest)
        self._settled = True
