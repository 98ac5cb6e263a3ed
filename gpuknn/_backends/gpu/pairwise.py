"""Distance matrices on the GPU."""

from __future__ import annotations

from ..plan import Pairwise, ProductPlan, current_overrides, plan_pairwise
from ..protocol import Array, Metric, Precision
from .call import Call
from .views import METRIC_CODES, Output, Part


def workspace_budget(X: Array, Y: Array) -> int:
    """Twice the inputs, or what a few tiles take."""
    size: int = Y.nbytes + (0 if X is Y else X.nbytes)
    return max(2 * size, 8 << 20)


def fill_distances(
    call: Call,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None,
    out: Array,
) -> None:
    """Fill in ``out``, as `Backend.pairwise` describes."""
    native, code = call.native, METRIC_CODES[metric.name]
    rows = call.view(Y, metric)
    queries = rows if X is Y else call.view(X, metric)
    address = call.runtime.pointer(out)
    shape = Pairwise(queries.size, rows.size, rows.width, out.itemsize, metric, precision)

    def part(plan: ProductPlan, i: int, j: int) -> Part:
        corner = Output(address + (i * rows.size + j) * 4, rows.size)
        own = None if first is None else first + i - j
        return Part(queries.part(i, plan.batch), rows.part(j, plan.chunk), rows, code, corner, own)

    def plan_for(budget: int) -> tuple[ProductPlan | None, int]:
        plan = plan_pairwise(shape, call.runtime.card, current_overrides(), budget)
        return plan, native.product_distances_bytes(part(plan, 0, 0), plan) if plan else 0

    plan, memory = call.workspace(plan_for)
    if plan is None:
        native.direct_distances(
            queries, rows, code, metric.p, Output(address, rows.size), call.stream
        )
        call.check_finite(queries, rows)
        call.finish()
        return

    workspace, checked = call.runtime.pointer(memory), False
    for i in range(0, queries.size, plan.batch):
        for j in range(0, rows.size, plan.chunk):
            job = part(plan, i, j)
            native.product_distances(job, plan, workspace, call.status, call.stream)
            if not call.finish():
                continue
            if not checked:  # NaN and infinity leave marks too, so only now can there be any
                call.check_finite(queries, rows)
                call.finish()
                checked = True
            native.repair_distances(job, plan, workspace, call.stream)
