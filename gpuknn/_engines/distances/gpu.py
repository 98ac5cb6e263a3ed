"""Distance matrices on the GPU."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..._core.base.elements import FLOAT32
from ..._core.base.types import Array, Metric, Precision
from ..._core.device.card import Overrides
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import NORMALISING, part_of, real_of
from . import ops
from .plan import Pairwise, plan_pairwise

if TYPE_CHECKING:
    from ..._core.device.gpu import _native
    from ..._core.device.gpu._native import Formula, Matrix


def max_workspace(X: Array, Y: Array) -> int:
    """Twice the inputs, or what a few tiles take."""
    size: int = Y.nbytes + (0 if X is Y else X.nbytes)
    return max(2 * size, 8 << 20)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: Pairwise, overrides: Overrides, budget: int
) -> tuple[_native.ProductPlan | None, int]:
    if (planned := plan_pairwise(shape, runtime.card, overrides, budget)) is None:
        return None, 0
    native = runtime.native
    plan = native.ProductPlan(**planned._asdict())
    size_of = (
        native.bit_distances_bytes if shape.metric.takes_bits else native.product_distances_bytes
    )
    return plan, size_of(width=shape.width, plan=plan)


@functools.lru_cache(maxsize=256)
def _sized_whole(
    runtime: Runtime,
    problem: tuple[tuple[int, int], tuple[int, int], Metric, Precision],
    overrides: Overrides,
    budget: int,
) -> tuple[tuple[_native.ProductPlan, Matrix, Matrix] | None, int]:
    """For float32 rows that are one part as they are: the plan, and views that lack their data."""
    (n_queries, width), (n_rows, _), metric, precision = problem
    shape = Pairwise(n_queries, n_rows, width, FLOAT32, metric, precision)
    plan, size = _sized_plan(runtime, shape, overrides, budget)
    if plan is None or plan.batch < n_queries or plan.chunk < n_rows or metric.name in NORMALISING:
        return None, 0
    rows = runtime.native.Matrix(data=0, width=width, type="float32", first=0, count=n_rows)
    return (plan, rows._replace(count=n_queries), rows), size


def queue_direct(call: Call, queries: Matrix, rows: Matrix, metric: Metric, out: int) -> None:
    """Queue every distance by subtraction, into a C-contiguous array."""
    call.native.direct_distances(
        queries=queries,
        rows=rows,
        formula=formula_of(call, metric),
        out=call.native.Output(data=out, stride=rows.count),
        stream=call.stream,
    )


def formula_of(call: Call, metric: Metric) -> Formula:
    return call.native.Formula(metric=metric.name, p=metric.p)


def fill_distances(
    call: Call,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None,
    out: int,
) -> None:
    """Queue the work that fills the array at ``out``, as `ops.pairwise` describes."""
    native, whole = call.native, None
    if X.dtype == Y.dtype == FLOAT32:  # Describing a small product takes as long as its kernels.
        whole, workspace = call.workspace(_sized_whole, (X.shape, Y.shape, metric, precision))
    plan: _native.ProductPlan | None
    if whole:
        (plan, queries, rows), pointer, real = whole, call.runtime.readable_pointer, FLOAT32
        queries, rows = queries._replace(data=pointer(X)), rows._replace(data=pointer(Y))
    else:
        rows = call.view(Y, metric)
        queries = rows if X is Y else call.view(X, metric)
        real = real_of(queries)
        shape = Pairwise(queries.count, rows.count, rows.width, real, metric, precision)
        plan, workspace = call.workspace(_sized_plan, shape)
    if plan is None:
        call.check_finite(queries, rows)
        with call.before():
            queue_direct(call, queries, rows, metric, out)
        call.finish(wait=False)
        return

    checked = False
    for i in range(0, queries.count, plan.batch):
        for j in range(0, rows.count, plan.chunk):
            part = native.Pairwise(
                queries=part_of(queries, i, plan.batch),
                rows=part_of(rows, j, plan.chunk),
                all_rows=rows,
                metric=metric.name,
                out=native.Output(
                    data=out + real.itemsize * (i * rows.count + j), stride=rows.count
                ),
                self=native.kNoSelf if first is None else first + i - j,
            )
            if metric.takes_bits:
                native.bit_distances(part, plan, workspace=workspace, stream=call.stream)
                continue
            native.product_distances(
                part, plan, workspace=workspace, status=call.status, stream=call.stream
            )
            marked = call.finish(wait=plan.reports)
            if marked and not checked:  # NaN and infinity leave marks, so only now can there be any
                call.check_finite(queries, rows)
                call.finish()
                checked = True
            if marked or first is not None or (plan.repair and not plan.reports):
                native.repair_distances(part, plan, workspace=workspace, stream=call.stream)


@ops.pairwise.on_gpu
def pairwise(
    backend: GpuBackend,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None = None,
) -> Array:
    distances = backend.runtime.empty((len(X), len(Y)), metric.distance_dtype(X.dtype))
    with Call(backend.runtime, max_workspace(X, Y)) as call:
        fill_distances(call, X, Y, metric, precision, first, backend.runtime.pointer(distances))
    return distances
