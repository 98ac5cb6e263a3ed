"""Each point's nearest centre on the GPU."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import FLOAT32
from ...._core.base.types import Array, Metric, Precision
from ...._core.device.card import Overrides, current_overrides, override
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import part_of, real_of
from ...exact.gpu import Leftovers, build, choose_frame, find_neighbors, search_directly
from ...exact.plan import plan_structure
from .. import ops
from ..plan import NearestCentre, NearestPlan, plan_int8, plan_nearest, trial_points, tries_int8

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Frame, Matrix, Nearest

_REGION = 1 / 3
"""A region's radius, as a share of its distance from the centre. Centres crowd more than rows."""
_MIN_IN_REGION = 256
_MAX_LEFT_BY_INT8 = 1 / 16
"""If a trial leaves more of its points, the others have too many candidates as well."""


@functools.lru_cache(maxsize=256)
def sized_plan(
    runtime: Runtime, shape: NearestCentre, overrides: Overrides, budget: int
) -> tuple[NearestPlan, int]:
    """The plan, and the bytes of a batch's packed points and its workspace."""
    plan = plan_nearest(shape, runtime.card, overrides, budget)
    if plan.kernel != "tensor":
        return plan, 0
    packed = runtime.native.packed_rows_bytes(count=plan.batch, width=shape.width)
    return plan, packed + runtime.native.nearest_tensor_bytes(
        points=plan.batch, centres=shape.n_centres, width=shape.width
    )


@functools.lru_cache(maxsize=256)
def _sized_int8_plan(
    runtime: Runtime, shape: NearestCentre, overrides: Overrides, budget: int
) -> tuple[NearestPlan, int]:
    plan = plan_int8(shape, runtime.card, overrides, budget)
    assert plan.tiles is not None
    return plan, runtime.native.nearest_int8_bytes(
        points=plan.batch, centres=shape.n_centres, width=shape.width, plan=plan.tiles
    )


def find_nearest(
    call: Call,
    points: Matrix,
    centres: Matrix,
    metric: Metric,
    precision: Precision,
    answers: Answers,
    *,
    measures: bool = True,
) -> None:
    """Fill in ``answers`` for points that are used only once, and wait for them.

    Without ``measures`` the distances are only scratch, and the points must be finite.
    """
    native, distances, stream = call.native, answers.distances, call.stream
    real = real_of(points)
    trusting = precision == "tf32" and real == FLOAT32
    shape = NearestCentre(points.count, centres.count, points.width, real, metric, trusting)
    plan, memory = call.workspace(sized_plan, shape)
    if not plan.fused:
        call.check_finite(centres)
        call.finish()
        search_centres(call, plan, points, centres, metric, precision, answers)
        return

    job = native.Nearest(
        points=points, centres=centres, metric=metric.name, out=answers.indices, status=call.status
    )
    frame = None
    if plan.kernel == "direct":
        native.nearest_direct(job, distances=distances, stream=stream)
    else:
        frame = choose_frame(call, centres)
        if tries_int8(shape, call.runtime.card, current_overrides()):
            job = job._replace(points=_left_by_int8(call, job, frame, shape, answers))
            plan, memory = _tensor_plan(call, job, metric)
        _run_tensor_plan(call, job, plan, memory, frame, trusting)
        if measures:
            native.nearest_distances(job, distances=distances, stream=stream)
    call.check_finite(centres)
    if call.finish():  # points that are not finite show up here, so they need no pass of their own
        call.check_finite(points)
        call.finish()
        if settle_nearest(call, job, frame, metric, distances) and measures:
            native.nearest_distances(job._replace(status=0), distances=distances, stream=stream)


def find_nearest_in_groups(
    call: Call, points: Matrix, centres: Matrix, groups: int, out: int
) -> None:
    """Queue the labelling of finite points, each run of them by its own run of centres."""
    n_points, n_centres = points.count // groups, centres.count // groups
    real = real_of(points)
    shape = NearestCentre(n_points, n_centres, points.width, real, groups=groups)
    job = call.native.Nearest(points=points, centres=centres, metric=shape.metric.name, out=out)
    if sized_plan(call.runtime, shape, current_overrides(), call.budget)[0].kernel == "grouped":
        call.native.nearest_grouped(job, groups=groups, stream=call.stream)
        return

    def run_of(rows: Matrix, size: int, group: int) -> Matrix:
        return rows._replace(data=rows.data + group * size * rows.width * real.itemsize, count=size)

    for group in range(groups):
        with call.temporaries():
            distances, indices = call.allocate(n_points * real.itemsize), out + 8 * group * n_points
            answers = call.native.Answers(distances=distances, indices=indices, k=1)
            runs = run_of(points, n_points, group), run_of(centres, n_centres, group)
            find_nearest(call, *runs, shape.metric, "exact", answers, measures=False)
    call.native.number_through_groups(job, groups=groups, stream=call.stream)


def _left_by_int8(
    call: Call, job: Nearest, frame: Frame, shape: NearestCentre, answers: Answers
) -> Matrix:
    """Answer the points that int8 settles, if a trial shows that it pays, and return the others."""
    plan, workspace = call.workspace(_sized_int8_plan, shape)

    def left_of(start: int, stop: int) -> Matrix:
        assert plan.tiles is not None
        for first in range(start, stop, plan.batch):
            batch = job._replace(points=part_of(job.points, first, min(plan.batch, stop - first)))
            call.native.nearest_int8(
                batch,
                frame,
                plan.tiles,
                distances=answers.distances,
                workspace=workspace,
                stream=call.stream,
            )
        left = Leftovers(call, part_of(job.points, 0, stop), answers).queries
        call.finish(wait=False)
        return left

    n_tried = min(trial_points(call.runtime.card), job.points.count)
    if left_of(0, n_tried).count > _MAX_LEFT_BY_INT8 * n_tried and not current_overrides().operand:
        return job.points
    return left_of(n_tried, job.points.count)


def _tensor_plan(call: Call, job: Nearest, metric: Metric) -> tuple[NearestPlan, int]:
    """Return the plan and the memory for what is left of a problem, which may be nothing."""
    points = job.points
    shape = NearestCentre(
        max(points.count, 1), job.centres.count, points.width, real_of(points), metric
    )
    with override(nearest="tensor"):
        return call.workspace(sized_plan, shape)


def _run_tensor_plan(
    call: Call, job: Nearest, plan: NearestPlan, memory: int, frame: Frame, trusting: bool = False
) -> None:
    """Pack and label the points a batch at a time, in the frame of the centres."""
    assert plan.tiles is not None
    native, points = call.native, job.points
    workspace = memory + native.packed_rows_bytes(count=plan.batch, width=points.width)
    for first in range(0, points.count, plan.batch):
        batch = part_of(points, first, plan.batch)
        native.pack_points(batch, metric=job.metric, frame=frame, packed=memory, stream=call.stream)
        native.nearest_tensor(
            job._replace(points=batch),
            frame,
            packed_points=memory,
            plan=plan.tiles,
            trusting=trusting,
            workspace=workspace,
            stream=call.stream,
        )


def settle_nearest(
    call: Call,
    job: Nearest,
    frame: Frame | None,
    metric: Metric,
    distances: int,
    regions: list[Array] | None = None,
) -> bool:
    """Label the points that a fused kernel, in ``frame`` if it has one, left unanswered.

    Returns whether any of them still lack their entry in ``distances``. A list of ``regions`` gets
    the row numbers of each crowd of them that took a frame of its own.
    """
    points, centres = job.points, job.centres
    answers = call.native.Answers(distances=distances, indices=job.out, k=1)

    def label_region(near: Matrix, rows: Matrix) -> None:
        if regions is not None:
            regions.append(call.runtime.empty(near.count, np.int32))
            to, size = call.runtime.pointer(regions[-1]), 4 * near.count
            call.native.copy_bytes(from_=near.ids, to=to, bytes=size, stream=call.stream)
        region = job._replace(points=near, centres=rows, status=0)
        _run_tensor_plan(
            call, region, *_tensor_plan(call, region, metric), choose_frame(call, rows)
        )

    with call.temporaries():
        left = Leftovers(call, points, answers)
        before = left.queries.count
        if frame is not None:
            # A region costs a pass over the points, as do twenty direct distances for each.
            minimum = max(_MIN_IN_REGION, 20 * before // centres.count)
            left.try_regions(centres, frame, metric, _REGION, minimum, label_region)
        if left.queries.count:
            search_directly(call, left.queries, centres, metric, answers)
        call.drop_workspace()
    return left.queries.count < before


def search_centres(
    call: Call,
    plan: NearestPlan,
    points: Matrix,
    centres: Matrix,
    metric: Metric,
    precision: Precision,
    answers: Answers,
) -> None:
    """Carry out a plan that is not fused, for finite centres."""
    indexed = plan.kernel == "search"
    structure = plan_structure(centres.width, metric, current_overrides()) if indexed else None
    with call.temporaries():
        find_neighbors(
            call, build(call, centres, metric, structure, points.count), points, answers, precision
        )


@ops.nearest_centres.on_gpu
def nearest_centres(
    backend: GpuBackend, X: Array, Y: Array, metric: Metric, precision: Precision
) -> tuple[Array, Array]:
    card = backend.runtime
    distances, indices = card.empty(len(X), Y.dtype), card.empty(len(X), np.int64)
    answers = card.native.Answers(
        distances=card.pointer(distances), indices=card.pointer(indices), k=1
    )
    with Call(card) as call:
        find_nearest(call, call.view(X, metric), call.view(Y, metric), metric, precision, answers)
    return distances, indices
