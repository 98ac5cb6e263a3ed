"""The rows of a k-means problem on the GPU, and what is worked out from them once."""

from __future__ import annotations

import functools
import math
import sys

import numpy as np

from ..plan import NearestCentre, NearestPlan, current_overrides
from ..protocol import Array, Metric, Precision
from .call import Call
from .index import choose_frame
from .nearest import sized_plan
from .views import METRIC_CODES, Costs, Screen


class Points:
    """Weighted rows. They belong to one thread and one stream, those of ``call``."""

    def __init__(
        self,
        call: Call,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
    ) -> None:
        native, runtime = call.native, call.runtime
        self.call, self.rows, self.metric = call, rows, metric
        self.trusting = precision == "tf32" and rows.itemsize == 4
        self.code = METRIC_CODES[metric.name]
        self.matrix = matrix = call.view(rows, metric)

        self.shrinks = call.allocate(matrix.width, np.float64)
        variances = runtime.empty(matrix.width, np.float64)
        moments = runtime.empty(native.describe_columns_bytes(matrix))
        arrays = runtime.pointer(variances), self.shrinks, runtime.pointer(moments)
        native.describe_columns(matrix, *arrays, call.stream)

        self.weights, self.weight_shrink = 0, 1.0
        if weights is not None:
            self.weights = call.upload(weights, np.float64)
            largest = max(weights.max(), -weights.min(), sys.float_info.min)
            self.weight_shrink = math.ldexp(1, -math.frexp(largest)[1])

        with np.errstate(over="ignore"):
            self.variance = float(runtime.download(variances).mean())
        if not math.isfinite(self.variance):  # either the rows are not finite, or merely huge
            call.check_finite(matrix)
            call.finish()
            self.variance = math.inf

    def plan(self, n_centres: int) -> NearestPlan:
        """The plan for all the points at once, since their 16-bit copy is kept."""
        count, width = self.rows.shape
        shape = NearestCentre(count, n_centres, width, self.rows.itemsize, self.metric)
        return sized_plan(self.call.runtime, shape, current_overrides(), sys.maxsize)[0]

    @functools.cached_property
    def screen(self) -> Screen:
        """The 16-bit copy, made when a plan first needs it."""
        call, matrix = self.call, self.matrix
        frame = choose_frame(call, matrix)
        packed = call.allocate(call.native.packed_rows_bytes(matrix.size, matrix.width))
        screen = Screen(matrix, self.code, frame, packed)
        call.native.pack_points(screen, call.stream)
        return screen

    def new_distances(self) -> Array:
        return self.call.runtime.empty(self.matrix.size, self.rows.dtype)

    def costs(self, distances: Array) -> Costs:
        """Describe a distance for each point."""
        squared, address = self.metric.name == "euclidean", self.call.runtime.pointer(distances)
        return Costs(address, self.matrix.is_double, squared, self.matrix.size, self.weights)

    def new_cost_sums(self) -> Array:
        count = self.call.native.cost_sums_count(self.matrix.size)
        return self.call.runtime.empty(count, np.float64)
