"""The second tier, for queries that fp16 left unanswered.

In a tight cluster far from the centre, fp16 cannot tell the rows apart. Rounded again about the
cluster's own centre, it can. If some queries and k rows lie within r of one leading query, then all
their neighbours lie within 3r of it: those rows are a region.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import matrix_at, part_of, real_of, subset_of

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Frame, Matrix

_MAX_MISSES = 3


class Leftovers:
    """Those of some queries that are still marked as unanswered."""

    def __init__(
        self, call: Call, queries: Matrix, answers: Answers, mark: int | None = None
    ) -> None:
        self._call, self._all, self._answers = call, queries, answers
        self._mark = call.native.kUnanswered if mark is None else mark
        self._ids = call.allocate(queries.count + 1, np.int32)
        self.queries = self.update()

    def update(self) -> Matrix:
        """Wait for the stream, and list them again."""
        call = self._call
        count = call.native.list_marked(
            self._all, self._answers, mark=self._mark, list=self._ids, stream=call.stream
        )
        self.queries = subset_of(self._all, self._ids, count)
        return self.queries

    def try_regions(
        self,
        rows: Matrix,
        frame: Frame,
        metric: Metric,
        radius: float,
        minimum: int,
        answer: Callable[[Matrix, Matrix], None],
    ) -> None:
        """Call ``answer(queries, rows)`` for regions of at least ``minimum`` queries.

        ``radius`` is r as a share of the leader's distance from the centre of ``frame``.
        """
        call = self._call
        centre = matrix_at(call.runtime, frame.centre, 1, rows.width, real_of(rows))
        power = 1 if metric.name == "euclidean" else 2

        def within(leader: Matrix, radii: float, points: Matrix) -> Matrix:
            ids = call.allocate(points.count + 1, np.int32)
            call.budget -= 4 * points.count
            ratio = (radii * radius) ** power
            ball = call.native.Ball(
                middle=leader, reference=centre, metric=metric.name, ratio=ratio
            )
            count = call.native.list_within(points, ball, list=ids, stream=call.stream)
            return subset_of(points, ids, count)

        misses = 0 if metric.name != "inner_product" else _MAX_MISSES
        while (before := self.queries.count) >= minimum and misses < _MAX_MISSES:
            leader = part_of(self.queries, before * misses // _MAX_MISSES, 1)
            call.drop_workspace()
            with call.temporaries(), suppress(MemoryError):
                near = within(leader, 1, self.queries)
                if near.count >= minimum and 16 * rows.count <= call.budget:
                    region = within(leader, 3.03, rows)  # the margin is for rounding
                    if within(leader, 1, region).count >= self._answers.k:
                        answer(near, region)
            misses += before - self.update().count < minimum
