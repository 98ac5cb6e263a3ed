"""Each point's nearest centre on the GPU."""

from __future__ import annotations

import functools

from ..plan import (
    NearestCentre,
    NearestPlan,
    Overrides,
    current_overrides,
    plan_nearest,
    plan_structure,
)
from ..protocol import Metric, Precision
from .call import Call
from .index import build, choose_frame
from .runtime import Runtime
from .search import find_neighbors, search_unanswered
from .views import METRIC_CODES, Answers, Matrix, Nearest, Screen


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
    plan, packed = call.workspace(sized_plan, shape)
    if not plan.fused:
        call.check_finite(centres)
        call.finish()
        search_centres(call, plan, points, centres, metric, precision, answers)
        return

    job = Nearest(points, centres, code, answers.indices, call.status)
    if plan.kernel == "direct":
        native.nearest_direct(job, answers.distances, stream)
    else:
        frame = choose_frame(call, centres)
        workspace = packed + native.packed_rows_bytes(plan.batch, points.width)
        for first in range(0, points.size, plan.batch):
            batch = points.part(first, plan.batch)
            native.pack_points(Screen(batch, code, frame, packed), stream)
            part = batch, *job[1:]
            native.nearest_tensor(part, frame, packed, plan.tiles, trusting, workspace, stream)
        native.nearest_distances(job, answers.distances, stream)
    call.check_finite(centres)
    if call.finish():  # points that are not finite show up here, so they need no pass of their own
        call.check_finite(points)
        call.finish()
        search_unanswered(call, points, centres, metric, answers)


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
