"""`Partition` and `Seeding` for `HostRows`.

What there is one of for each row stays in pinned host memory, which the kernels read and write in
place. All parts share one table of fixed-point sums, so the centres have the bits that they would
have if the rows were on the card.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array, HostRows, Metric, Precision
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_count
from ...._core.device.gpu.views import matrix_at, real_of
from ...distances.gpu import queue_direct
from ...exact.gpu import parts_of
from .. import ops
from ..ops import Step
from ..plan import plan_sums
from .nearest import find_nearest
from .partition import GpuPartition, GroupedPartition, move_centres, read_sums
from .points import Points, describing, shrink_of, total_cost, variance_of
from .seeding import Gathered, SeedingInRounds, lower_costs

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Clusters, Costs, Matrix


class StreamedPoints:
    """Weighted rows on the host. Describing them takes one pass."""

    def __init__(
        self, call: Call, rows: HostRows, weights: np.ndarray | None, metric: Metric
    ) -> None:
        self.call, self.rows, self.metric = call, rows, metric
        count, width = rows.shape
        check_count(count)
        self.matrix = matrix_at(call.runtime, 0, count, width, rows.dtype)
        self.real = real_of(self.matrix)
        self._weights, self.weight_shrink = None, 1.0
        if weights is not None:
            self._weights, self.weight_shrink = self.per_row(np.float64), shrink_of(weights)
            self._weights[:] = weights

        shrinks, on_card = np.full(width, np.inf), call.runtime.empty(width, np.float64)
        means, squares = np.zeros(width), np.zeros(width)
        for first, part in self.parts():
            with describing(call, part, call.runtime.pointer(on_card)) as moments:
                own_variances, own_means = moments
            variance_of(call, part, own_variances)
            is_zero = (own_variances == 0) & (own_means == 0)  # which suits any scale
            np.minimum(shrinks, call.runtime.download(on_card), out=shrinks, where=~is_zero)
            with np.errstate(over="ignore", invalid="ignore", under="ignore"):
                gaps, share = own_means - means, part.count / (first + part.count)
                squares += part.count * own_variances + first * share * gaps * gaps
                means += share * gaps
        self.shrinks = call.upload(np.where(np.isinf(shrinks), 1, shrinks), np.float64)
        with np.errstate(over="ignore"):
            self.variance = float(
                np.nan_to_num(squares.mean() / count, nan=math.inf, posinf=math.inf)
            )

    def parts(self) -> Iterator[tuple[int, Matrix]]:
        return parts_of(self.call, self.rows, self.metric)

    def nearest(self, part: Matrix, centres: Matrix) -> Answers:
        """Find a part's nearest centres, in memory that goes with the part."""
        call = self.call
        found = call.native.Answers(
            distances=call.allocate(part.count, self.real),
            indices=call.allocate(part.count, np.int64),
            k=1,
        )
        find_nearest(call, part, centres, self.metric, "exact", found)
        return found

    def per_row(self, dtype: np.dtype | type) -> np.ndarray:
        return self.call.runtime.host_empty((len(self.rows),), dtype)

    def weights_from(self, first: int) -> int:
        return 0 if self._weights is None else self._weights[first:].ctypes.data

    def costs(self, distances: np.ndarray, first: int = 0, size: int | None = None) -> Costs:
        """Describe some rows' distances."""
        return self.call.native.Costs(
            distances=distances[first:].ctypes.data,
            type=KEPT[self.real].name,
            squared=self.metric.name == "euclidean",
            count=size or len(distances),
            weights=self.weights_from(first),
        )


class StreamedPartition:
    """See `Partition`. The rows are labelled, exactly, by one pass when that is first needed."""

    _centres: Array
    _clusters: Clusters

    def __init__(self, points: StreamedPoints) -> None:
        self.variance = points.variance
        self._points, self._call, self._runtime = points, points.call, points.call.runtime
        self._labels, self._distances = points.per_row(np.int32), points.per_row(points.real)
        self._table: Array | None = None
        self._is_labelled = False

    def seeding(self, first: int) -> StreamedSeeding:
        return StreamedSeeding(self._points, first)

    def place(self, centres: np.ndarray) -> None:
        points, call, count = self._points, self._call, len(centres)
        if self._table is None or len(self._centres) != count:
            size = call.native.cluster_table_bytes(points.matrix, clusters=count)
            self._table = self._runtime.empty(size)
            table = self._runtime.pointer(self._table)
            self._clusters = call.native.Clusters._zeros(  # Each part fills in the rest.
                points=points.matrix,
                count=count,
                weight_shrink=points.weight_shrink,
                shrinks=points.shrinks,
                table=table,
                all_points=len(points.rows),
            )
            call.native.fill_bytes(memory=table, value=0, bytes=size, stream=call.stream)
            self._labels[:] = -1
        self._centres, self._is_labelled = self._runtime.upload(centres, points.real), False

    def step(self) -> Step:
        call, unit = self._call, self._points.metric.name == "cosine"
        self._label()
        moved = self._runtime.empty(self._centres.shape, self._centres.dtype)
        move_centres(call, self._clusters, unit, self._centres, moved)
        call.native.wait_for(call.stream)
        changed, shift, n_empty, _ = call.report()
        if not n_empty:
            self._centres, self._is_labelled = moved, False
        return Step(int(changed), 0.0 if n_empty else shift, int(n_empty))

    def centres(self) -> np.ndarray:
        return self._runtime.download(self._centres)

    def weights(self) -> np.ndarray:
        self._label()
        return read_sums(self._call, self._clusters, self._points.matrix.width)[0][:, 0]

    def sums(self) -> np.ndarray:
        self._label()
        return read_sums(self._call, self._clusters, 0)[0][:, :-1]

    def labels(self) -> np.ndarray:
        self._label()
        return self._labels.copy()

    def distances(self) -> np.ndarray:
        self._label()
        return self._distances.copy()

    def inertia(self) -> float:
        self._label()
        return total_cost(self._call, self._points.costs(self._distances))

    def _label(self) -> None:
        if self._is_labelled:
            return
        call, points = self._call, self._points
        with call.temporaries():
            centres = call.view(self._centres, points.metric)
            for first, part in points.parts():
                found = points.nearest(part, centres)
                own = self._clusters._replace(
                    points=part,
                    weights=points.weights_from(first),
                    nearest=found.indices,
                    labels=self._labels[first:].ctypes.data,
                    block_points=plan_sums(self._runtime.card, part.count, centres.count),
                )
                call.native.update_sums(own, stream=call.stream)
                kept = self._distances[first : first + part.count]
                call.native.copy_bytes(
                    from_=found.distances,
                    to=kept.ctypes.data,
                    bytes=kept.nbytes,
                    stream=call.stream,
                )
        call.native.wait_for(call.stream)  # The host reads the labels and distances in place.
        self._is_labelled = True


class StreamedSeeding(SeedingInRounds):
    """See `Seeding`. A round takes a pass, and so does a choice that is made alone."""

    def __init__(self, points: StreamedPoints, first: int) -> None:
        self._points, self._closest = points, points.per_row(points.real)
        super().__init__(points.call, points.matrix, points.metric, points.costs(self._closest))
        self._closest[:] = np.inf
        self._outcomes: np.ndarray = np.empty((0, 0))
        self._choose(np.array([first]))

    def choose_each(self, fractions: np.ndarray) -> np.ndarray:
        return np.array([self._choose(self._candidates(some)) for some in fractions])

    def add(self, points: np.ndarray) -> None:
        call, streamed = self._call, self._points
        with call.temporaries():
            centres = call.view(chosen := call.runtime.upload(points, streamed.real), self._metric)
            call.held.append(chosen)
            for first, part in streamed.parts():
                costs = streamed.costs(self._closest, first, part.count)
                lower_costs(call, costs, streamed.nearest(part, centres).distances)
        call.finish()

    def _gather(self, numbers: Array) -> Gathered:
        call, rows = self._call, self._points.rows
        drawn = rows.array[call.runtime.download(numbers)]

        def gathered(start: int, count: int) -> Matrix:
            call.held.append(call.runtime.upload(drawn[start : start + count], rows.dtype))
            return call.view(call.held[-1], self._metric)

        return gathered

    def _candidates(self, fractions: np.ndarray) -> np.ndarray:
        call = self._call
        numbers = call.runtime.empty(len(fractions), np.int32)
        with call.temporaries():
            call.native.draw_candidates(
                self._costs,
                fractions=call.upload(fractions, np.float64),
                count=len(fractions),
                sums=call.allocate(call.native.cost_sums_count(self._costs.count), np.float64),
                rows=call.runtime.pointer(numbers),
                stream=call.stream,
            )
        return call.runtime.download(numbers)

    def _choose(self, candidates: np.ndarray) -> int:
        """Keep every candidate's outcome on the host, and then the best one's."""
        call, points, native, count = self._call, self._points, self._call.native, len(candidates)
        rows, n_rows = points.rows, len(points.rows)
        if len(self._outcomes) < count:
            self._outcomes = call.runtime.host_empty((count, n_rows), points.real)
        totals = np.zeros(count)
        with call.temporaries():
            trials = call.runtime.upload(rows.array[candidates], points.real)
            queries = call.view(trials, points.metric)
            for first, part in points.parts():
                distances = call.allocate(count * part.count, points.real)
                queue_direct(call, queries, part, points.metric, distances)
                sums = call.runtime.empty((count, native.cost_sums_count(part.count)), np.float64)
                native.try_costs(
                    points.costs(self._closest, first, part.count),
                    trials=distances,
                    count=count,
                    out=native.Output(data=self._outcomes[0, first:].ctypes.data, stride=n_rows),
                    sums=call.runtime.pointer(sums),
                    stream=call.stream,
                )
                with np.errstate(over="ignore"):
                    totals += call.runtime.download(sums).sum(axis=1)
        best = int(totals.argmin())
        self._closest[:] = self._outcomes[best]
        return int(candidates[best])


@ops.make_partition.on_gpu
def make_partition(
    backend: GpuBackend,
    rows: Array,
    weights: np.ndarray | None,
    metric: Metric,
    precision: Precision,
    groups: int = 1,
    n_centres: int | None = None,
) -> GpuPartition | StreamedPartition:
    with Call(backend.runtime) as call:
        if isinstance(rows, HostRows):
            return StreamedPartition(StreamedPoints(call, rows, weights, metric))
        points = Points(call, rows, weights, metric, precision, n_centres)
        return GpuPartition(points) if groups == 1 else GroupedPartition(points, groups)
