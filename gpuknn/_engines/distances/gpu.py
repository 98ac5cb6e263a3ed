"""Distance matrices on the GPU."""

from __future__ import annotations

import functools

from ..._core.base.types import Array, Metric, Precision
from ..._core.device.card import Overrides
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import METRIC_CODES
from . import ops
from .plan import Pairwise, ProductPlan, plan_pairwise


def max_workspace(X: Array, Y: Array) -> int:
    """Twice the inputs, or what a few tiles take."""
    size: int = Y.nbytes + (0 if X is Y else X.nbytes)
    return max(2 * size, 8 << 20)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Pairwise, overrides: Overrides, budget: int
) -> tuple[ProductPlan | None, int]:
    plan = plan_pairwise(shape, runtime.card, overrides, budget)
    return plan, runtime.native.product_distances_bytes(shape.width, plan) if plan else 0


def fill_distances(
    call: Call,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None,
    out: int,
) -> None:
    """Queue the work that fills the array at ``out``, as `Backend.pairwise` describes."""
    native, code = call.native, METRIC_CODES[metric.name]
    rows = call.view(Y, metric)
    queries = rows if X is Y else call.view(X, metric)
    shape = Pairwise(queries.size, rows.size, rows.width, X.itemsize, metric, precision)
    plan, workspace = call.workspace(_sized_plan, shape)
    if plan is None:
        call.check_finite(queries, rows)
        with call.before():
            native.direct_distances(queries, rows, code, metric.p, out, rows.size, call.stream)
        call.finish(wait=False)
        return

    checked = False
    for i in range(0, queries.size, plan.batch):
        for j in range(0, rows.size, plan.chunk):
            corner, own = out + 4 * (i * rows.size + j), None if first is None else first + i - j
            part = queries.part(i, plan.batch), rows.part(j, plan.chunk), rows, code, corner, own
            native.product_distances(part, plan, workspace, call.status, call.stream)
            marked = call.finish(wait=plan.reports)
            if marked and not checked:  # NaN and infinity leave marks, so only now can there be any
                call.check_finite(queries, rows)
                call.finish()
                checked = True
            if marked or own is not None or (plan.repair and not plan.reports):
                native.repair_distances(part, plan, workspace, call.stream)


@ops.pairwise.on_gpu
def pairwise(
    backend: GpuBackend,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None = None,
) -> Array:
    distances = backend.runtime.empty((len(X), len(Y)), X.dtype)
    with Call(backend.runtime, max_workspace(X, Y)) as call:
        fill_distances(call, X, Y, metric, precision, first, backend.runtime.pointer(distances))
    return distances
