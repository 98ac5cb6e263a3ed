"""The rows of a k-means problem on the GPU, and what is worked out from them once."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import FLOAT32, KEPT
from ...._core.base.types import Array, Metric, Precision
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call, workspace_budget
from ...exact.gpu import choose_frame
from ..plan import NearestCentre, NearestPlan, PruningPlan, ZonePlan, plan_pruning, plan_zones
from .nearest import sized_plan

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Costs, Matrix, Screen

_SPARE_BYTES = 32
"""For each point, what a fit may still need for its sums, labels and distances."""


class Points:
    """Weighted rows. They belong to one thread and one stream, those of ``call``."""

    def __init__(
        self,
        call: Call,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        n_centres: int | None = None,
    ) -> None:
        self.call, self.rows, self.metric = call, rows, metric
        self.real = KEPT[rows.dtype].real
        self.trusting = precision == "tf32" and self.real == FLOAT32
        self.matrix = matrix = call.view(rows, metric)

        self.shrinks = call.allocate(matrix.width, np.float64)
        with describing(call, matrix, self.shrinks) as moments:
            if n_centres is not None:  # The card packs the points while the host goes on.
                self.screen_for(self.plan(n_centres))
        self.variance = variance_of(call, matrix, moments[0])
        self.weights, self.weight_shrink = 0, 1.0
        if weights is not None:
            self.weights, self.weight_shrink = call.upload(weights, np.float64), shrink_of(weights)

    def plan(self, n_centres: int) -> NearestPlan:
        """The plan for all the points at once, since their 16-bit copy is kept."""
        shape = self._shape(n_centres)
        return sized_plan(self.call.runtime, shape, current_overrides(), sys.maxsize)[0]

    def pruning_plan(self, n_centres: int) -> PruningPlan | None:
        shape = self._shape(n_centres)._replace(trusting=self.trusting)
        return plan_pruning(shape, self.call.runtime.card, current_overrides(), workspace_budget())

    def zone_plan(self, n_centres: int) -> ZonePlan | None:
        shape = self._shape(n_centres)._replace(trusting=self.trusting)
        return plan_zones(shape, self.call.runtime.card, current_overrides(), workspace_budget())

    def _shape(self, n_centres: int) -> NearestCentre:
        count, width = self.rows.shape
        return NearestCentre(count, n_centres, width, self.real, self.metric)

    def screen_for(self, plan: NearestPlan) -> Screen | None:
        return self.screen if plan.kernel == "tensor" else None

    @functools.cached_property
    def screen(self) -> Screen:
        """The 16-bit copy, made when a plan first needs it."""
        call, matrix, metric = self.call, self.matrix, self.metric.name
        frame = choose_frame(call, matrix)
        packed = call.allocate(
            call.native.packed_rows_bytes(count=matrix.count, width=matrix.width)
        )
        call.native.pack_points(
            matrix, metric=metric, frame=frame, packed=packed, stream=call.stream
        )
        return call.native.Screen(rows=matrix, metric=metric, frame=frame, packed=packed)

    def check_room(self) -> None:
        """Raise MemoryError if what was taken only for speed leaves too little to end a fit."""
        self.call.runtime.empty(_SPARE_BYTES * self.matrix.count)

    def new_distances(self) -> Array:
        return self.call.runtime.empty(self.matrix.count, self.real)

    def costs(self, distances: Array) -> Costs:
        """Describe a distance for each point."""
        return self.call.native.Costs(
            distances=self.call.runtime.pointer(distances),
            type=KEPT[self.real].name,
            squared=self.metric.name == "euclidean",
            count=self.matrix.count,
            weights=self.weights,
        )


@contextmanager
def describing(call: Call, rows: Matrix, shrinks: int) -> Iterator[np.ndarray]:
    """Write each feature's shrink, and give a row of their variances and one of their means.

    Those are filled in once the block ends, which does not wait for what the block has queued.
    """
    runtime = call.runtime
    moments = runtime.pinned_buffer(16 * rows.width).view(np.float64).reshape(2, -1)
    workspace = runtime.empty(call.native.describe_columns_bytes(rows))
    call.native.describe_columns(
        rows,
        moments=moments.ctypes.data,
        shrinks=shrinks,
        workspace=runtime.pointer(workspace),
        stream=call.stream,
    )
    del workspace
    with call.before():
        yield moments


def variance_of(call: Call, rows: Matrix, variances: np.ndarray) -> float:
    """Average the features' variances. Raises `BadValueError` if the rows are not finite."""
    with np.errstate(over="ignore"):
        variance = float(variances.sum()) / len(variances)
    if math.isfinite(variance):
        return variance
    call.check_finite(rows)  # They may be merely huge.
    call.finish()
    return math.inf


def shrink_of(weights: np.ndarray) -> float:
    """Return a power of two that brings the weights within 1."""
    largest = max(weights.max(), -weights.min(), sys.float_info.min)
    return math.ldexp(1, -math.frexp(largest)[1])


def total_cost(call: Call, costs: Costs) -> float:
    sums = call.runtime.empty(call.native.cost_sums_count(costs.count), np.float64)
    call.native.sum_costs(costs, sums=call.runtime.pointer(sums), stream=call.stream)
    with np.errstate(over="ignore"):
        return float(call.runtime.download(sums).sum())
