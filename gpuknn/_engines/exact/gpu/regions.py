"""The second tier, for queries that fp16 left unanswered.

In a tight cluster far from the centre, fp16 cannot tell the rows apart. Rounded again about the
cluster's own centre, it can. If some queries and k rows lie within r of one leading query, then all
their neighbours lie within 3r of it: those rows are a region.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import METRIC_CODES, UNANSWERED, Answers, Frame, Matrix

_MAX_MISSES = 3


class Leftovers:
    """Those of some queries that are still marked as unanswered."""

    def __init__(
        self, call: Call, queries: Matrix, answers: Answers, mark: int = UNANSWERED
    ) -> None:
        self._call, self._all, self._answers, self._mark = call, queries, answers, mark
        self._ids = call.allocate(queries.size + 1, np.int32)
        self.queries = self.update()

    def update(self) -> Matrix:
        """Wait for the stream, and list them again."""
        call = self._call
        count = call.native.list_marked(
            self._all, self._answers, self._mark, self._ids, call.stream
        )
        self.queries = self._all.subset(self._ids, count)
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
        call, code = self._call, METRIC_CODES[metric.name]
        centre = Matrix(frame.centre, rows.width, rows.is_double, 0, 1)
        power = 1 if metric.name == "euclidean" else 2

        def within(leader: Matrix, radii: float, points: Matrix) -> Matrix:
            ids = call.allocate(points.size + 1, np.int32)
            call.budget -= 4 * points.size
            ball = leader, centre, code, (radii * radius) ** power
            return points.subset(ids, call.native.list_within(points, *ball, ids, call.stream))

        misses = 0 if metric.name != "inner_product" else _MAX_MISSES
        while (before := self.queries.size) >= minimum and misses < _MAX_MISSES:
            leader = self.queries.part(before * misses // _MAX_MISSES, 1)
            call.drop_workspace()
            with call.temporaries(), suppress(MemoryError):
                near = within(leader, 1, self.queries)
                if near.size >= minimum and 16 * rows.size <= call.budget:
                    region = within(leader, 3.03, rows)  # the margin is for rounding
                    if within(leader, 1, region).size >= self._answers.k:
                        answer(near, region)
            misses += before - self.update().size < minimum
