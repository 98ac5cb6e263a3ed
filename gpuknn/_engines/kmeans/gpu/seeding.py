"""`Seeding` on the GPU: see cuda/kmeans/seeding.cu and seeding_rounds.cu."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.call import Call, workspace_budget
from ...._core.device.gpu.views import part_of, real_of, subset_of
from ...._core.tile import ROW_TILE, screen_row_bytes
from ..ops import Candidates, Partition
from ..plan import plan_whole_rows, seeds_in_rounds
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Costs, Matrix

Gathered = Callable[[int, int], "Matrix"]
"""Gives a run of the drawn rows, from its start and its length."""


class SeedingInRounds(ABC):
    """`Rounds`, for rows on the card or on the host."""

    def __init__(self, call: Call, matrix: Matrix, metric: Metric, costs: Costs) -> None:
        self._call, self._matrix, self._metric, self._costs = call, matrix, metric, costs

    @abstractmethod
    def add(self, points: np.ndarray) -> None: ...

    @abstractmethod
    def _gather(self, numbers: Array) -> Gathered: ...

    def rounds(self, n_centres: int) -> SeedingInRounds | None:
        shape = self._matrix.count, n_centres, self._matrix.width
        return self if seeds_in_rounds(*shape, current_overrides()) else None

    def draw(self, fractions: np.ndarray, n_sample: int) -> Candidates:
        call, count, real = self._call, len(fractions) - 1, real_of(self._matrix)
        runtime, native, pointer = call.runtime, call.native, call.runtime.pointer
        numbers, gains = runtime.empty(count + n_sample, np.int32), runtime.empty(count, np.int64)
        distances = runtime.empty(count + n_sample, real)
        with call.temporaries():
            drawn = native.Round(
                n_candidates=count,
                n_sample=n_sample,
                fractions=call.upload(fractions, np.float64),
                rows=pointer(numbers),
                distances=pointer(distances),
            )
            sums = call.allocate(native.cost_sums_count(self._costs.count), np.float64)
            native.draw_round(self._costs, drawn, sums=sums, stream=call.stream)
        native.fill_bytes(memory=pointer(gains), value=0, bytes=gains.nbytes, stream=call.stream)

        width, gathered = self._matrix.width, self._gather(numbers)
        row_bytes = width * real.itemsize + screen_row_bytes(width) + 48
        batch = max(1, workspace_budget() // (2 * row_bytes * ROW_TILE)) * ROW_TILE
        for first in range(count, len(numbers), batch):
            with call.temporaries():
                sample = gathered(first, min(batch, len(numbers) - first))
                at = pointer(distances) + first * real.itemsize
                costs = self._costs._replace(distances=at, count=sample.count, weights=0)
                for start in range(0, count, batch):
                    with call.temporaries():
                        candidates = gathered(start, min(batch, count - start))
                        self._add_gains(sample, costs, candidates, pointer(gains) + 8 * start)
        found = (runtime.download(array[:count]) for array in (numbers, distances, gains))
        return Candidates(next(found).astype(np.int64), *found)

    def _add_gains(self, sample: Matrix, costs: Costs, candidates: Matrix, gains: int) -> None:
        call, native = self._call, self._call.native
        job = native.Trial(
            sample=sample, candidates=candidates, metric=self._metric.name, costs=costs, gains=gains
        )
        card = current_overrides().restrict(call.runtime.card)
        plan = plan_whole_rows(card, sample.count, ROW_TILE, sample.width)
        size = native.add_gains_bytes(
            n_sample=sample.count, n_candidates=candidates.count, width=sample.width
        )
        native.add_gains(job, plan, workspace=call.allocate(size), stream=call.stream)


class GpuSeeding(SeedingInRounds):
    """See `Seeding`. ``partition`` makes one of the same points."""

    def __init__(self, points: Points, first: int, partition: Callable[[], Partition]) -> None:
        runtime, native, matrix = points.call.runtime, points.call.native, points.matrix
        self._closest, self._partition = points.new_distances(), partition
        super().__init__(points.call, matrix, points.metric, points.costs(self._closest))

        # The chosen row is the only centre, and every point's label is 0.
        zeros = runtime.empty(matrix.count, np.int64)
        labels, stream = runtime.pointer(zeros), points.call.stream
        native.fill_bytes(memory=labels, value=0, bytes=zeros.nbytes, stream=stream)
        normalisers = matrix.normalisers and matrix.normalisers + 16 * first
        centre = matrix._replace(
            data=matrix.data + first * matrix.width * points.rows.itemsize, normalisers=normalisers
        )
        job = native.Nearest(points=matrix, centres=centre, metric=points.metric.name, out=labels)
        native.nearest_distances(job, distances=self._costs.distances, stream=stream)

    def choose_each(self, fractions: np.ndarray) -> np.ndarray:
        call, native, (count, trials) = self._call, self._call.native, fractions.shape
        job = native.Seeding(points=self._matrix, metric=self._metric.name, costs=self._costs)
        chosen = call.runtime.empty(count, np.int32)
        with call.temporaries():
            native.choose_in_turn(
                job,
                fractions=call.upload(fractions, np.float64),
                count=count,
                trials=trials,
                chosen=call.runtime.pointer(chosen),
                workspace=call.allocate(native.choose_in_turn_bytes(job, trials=trials)),
                stream=call.stream,
            )
        return call.runtime.download(chosen).astype(np.int64)

    def add(self, points: np.ndarray) -> None:
        partition = self._partition()
        partition.place(points)
        distances = partition.distances()
        lower_costs(self._call, self._costs, self._call.runtime.pointer(distances))

    def _gather(self, numbers: Array) -> Gathered:
        drawn = subset_of(self._matrix, self._call.runtime.pointer(numbers), len(numbers))
        return lambda start, count: part_of(drawn, start, count)


def lower_costs(call: Call, costs: Costs, distances: int) -> None:
    """Queue the replacing of each distance in ``costs`` by the lower of it and another."""
    sums = call.runtime.empty(call.native.cost_sums_count(costs.count), np.float64)
    call.native.try_costs(
        costs,
        trials=distances,
        count=1,
        out=call.native.Output(data=costs.distances, stride=0),
        sums=call.runtime.pointer(sums),
        stream=call.stream,
    )
