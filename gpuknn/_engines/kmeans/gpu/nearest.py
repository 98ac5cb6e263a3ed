"""Each point's nearest centre on the GPU."""

from __future__ import annotations

import functools

import numpy as np

from ...._core.base.types import Array, Metric, Precision
from ...._core.device.card import Overrides, current_overrides, override
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import METRIC_CODES, Answers, Frame, Matrix, Nearest, Screen
from ...exact.gpu import Leftovers, build, choose_frame, find_neighbors, search_directly
from ...exact.plan import plan_structure
from .. import ops
from ..plan import NearestCentre, NearestPlan, plan_nearest

_REGION = 1 / 3
"""A region's radius, as a share of its distance from the centre. Centres crowd more than rows."""
_MIN_IN_REGION = 256


@functools.lru_cache(maxsize=256)
def sized_plan(
    runtime: Runtime, shape: NearestCentre, overrides: Overrides, budget: int
) -> tuple[NearestPlan, int]:
    """The plan, and the bytes of a batch's packed points and its workspace."""
    plan = plan_nearest(shape, runtime.card, overrides, budget)
    if plan.kernel != "tensor":
        return plan, 0
    packed = runtime.native.packed_rows_bytes(plan.batch, shape.width)
    return plan, packed + runtime.native.nearest_tensor_bytes(plan.batch, *shape[1:3])


def find_nearest(
    call: Call,
    points: Matrix,
    centres: Matrix,
    metric: Metric,
    precision: Precision,
    answers: Answers,
) -> None:
    """Fill in ``answers`` for points that are used only once, and wait for them."""
    native, code, stream = call.native, METRIC_CODES[metric.name], call.stream
    itemsize = 8 if points.is_double else 4
    trusting = precision == "tf32" and itemsize == 4
    shape = NearestCentre(points.size, centres.size, points.width, itemsize, metric, trusting)
    plan, memory = call.workspace(sized_plan, shape)
    if not plan.fused:
        call.check_finite(centres)
        call.finish()
        search_centres(call, plan, points, centres, metric, precision, answers)
        return

    job = Nearest(points, centres, code, answers.indices, call.status)
    frame = None
    if plan.kernel == "direct":
        native.nearest_direct(job, answers.distances, stream)
    else:
        frame = _run_tensor_plan(call, job, plan, memory, trusting)
        native.nearest_distances(job, answers.distances, stream)
    call.check_finite(centres)
    if call.finish():  # points that are not finite show up here, so they need no pass of their own
        call.check_finite(points)
        call.finish()
        if settle_nearest(call, job, frame, metric, answers.distances):
            native.nearest_distances(job._replace(status=0), answers.distances, stream)


def find_nearest_in_groups(
    call: Call, points: Matrix, centres: Matrix, groups: int, out: int
) -> None:
    """Queue the labelling of finite points, each run of them by its own run of centres."""
    n_points, n_centres = points.size // groups, centres.size // groups
    itemsize = 8 if points.is_double else 4
    shape = NearestCentre(n_points, n_centres, points.width, itemsize, groups=groups)
    job = Nearest(points, centres, METRIC_CODES[shape.metric.name], out, 0)
    if sized_plan(call.runtime, shape, current_overrides(), call.budget)[0].kernel == "grouped":
        call.native.nearest_grouped(job, groups, call.stream)
        return

    def run_of(rows: Matrix, size: int, group: int) -> Matrix:
        return rows._replace(data=rows.data + group * size * rows.width * itemsize, size=size)

    for group in range(groups):
        with call.temporaries():
            answers = Answers(call.allocate(n_points * itemsize), out + 8 * group * n_points, 1)
            runs = run_of(points, n_points, group), run_of(centres, n_centres, group)
            find_nearest(call, *runs, shape.metric, "exact", answers)
    call.native.number_through_groups(job, groups, call.stream)


def _run_tensor_plan(
    call: Call, job: Nearest, plan: NearestPlan, memory: int, trusting: bool = False
) -> Frame:
    """Pack and label the points a batch at a time, in the frame of the centres."""
    native, points, frame = call.native, job.points, choose_frame(call, job.centres)
    workspace = memory + native.packed_rows_bytes(plan.batch, points.width)
    for first in range(0, points.size, plan.batch):
        batch = points.part(first, plan.batch)
        native.pack_points(Screen(batch, job.metric, frame, memory), call.stream)
        part = batch, *job[1:]
        native.nearest_tensor(part, frame, memory, plan.tiles, trusting, workspace, call.stream)
    return frame


def settle_nearest(
    call: Call, job: Nearest, frame: Frame | None, metric: Metric, distances: int
) -> bool:
    """Label the points that a fused kernel, in ``frame`` if it has one, left unanswered.

    Returns whether any of them still lack their entry in ``distances``.
    """
    points, centres, answers = job.points, job.centres, Answers(distances, job.out, 1)

    def label_region(near: Matrix, rows: Matrix) -> None:
        shape = NearestCentre(near.size, rows.size, near.width, 8 if near.is_double else 4, metric)
        with override(nearest="tensor"):
            plan, memory = call.workspace(sized_plan, shape)
        _run_tensor_plan(call, Nearest(near, rows, job.metric, job.out, 0), plan, memory)

    with call.temporaries():
        left = Leftovers(call, points, answers)
        before = left.queries.size
        if frame is not None:
            # A region costs a pass over the points, as do twenty direct distances for each.
            minimum = max(_MIN_IN_REGION, 20 * before // centres.size)
            left.try_regions(centres, frame, metric, _REGION, minimum, label_region)
        if left.queries.size:
            search_directly(call, left.queries, centres, metric, answers)
        call.drop_workspace()
    return left.queries.size < before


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
        find_neighbors(call, build(call, centres, metric, structure), points, answers, precision)


@ops.nearest_centres.on_gpu
def nearest_centres(
    backend: GpuBackend, X: Array, Y: Array, metric: Metric, precision: Precision
) -> tuple[Array, Array]:
    card = backend.runtime
    distances, indices = card.empty(len(X), X.dtype), card.empty(len(X), np.int64)
    answers = Answers(card.pointer(distances), card.pointer(indices), 1)
    with Call(card) as call:
        find_nearest(call, call.view(X, metric), call.view(Y, metric), metric, precision, answers)
    return distances, indices
