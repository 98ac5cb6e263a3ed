"""Passes over `HostRows`, and exact search of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ...._core.base.memory_limit import room_for
from ...._core.base.pulse import pulse
from ...._core.base.types import HostRows, Metric, Sliced
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_count, workspace_budget
from ...filters.gpu import GpuSubset
from ..plan.stream import plan_stream
from .filtered import find_in_parts

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Matrix


class StreamedIndex(NamedTuple):
    """An `ExactIndex` that keeps nothing on the card."""

    rows: HostRows
    metric: Metric
    nbytes: int = 0


def parts_of(call: Call, rows: HostRows, metric: Metric) -> Iterator[tuple[int, Matrix]]:
    """Yield each part's first row, and the part. What ``call`` takes meanwhile goes with it.

    The pass takes three quarters of the room, and leaves the rest to the caller's own arrays.
    """
    plan = plan_stream(
        *rows.shape, rows.dtype.itemsize, room_for(call.runtime.free_bytes()) * 3 // 4
    )
    array = rows.array
    feed = (
        GpuBackend(call.runtime.ordinal).stream if isinstance(array, Sliced) else call.runtime.feed
    )
    for number, part in enumerate(feed(array, rows.dtype, plan.part_rows)):
        with call.temporaries():
            call.budget = min(plan.workspace, workspace_budget())
            yield number * plan.part_rows, call.view(part, metric)
            call.drop_workspace()
        pulse()
    rows.check()  # They may have changed during the pass.


def prepare_streamed(call: Call, rows: HostRows, metric: Metric) -> StreamedIndex:
    check_count(len(rows))
    for _, part in parts_of(call, rows, metric):
        call.check_finite(part)
        call.finish()
    return StreamedIndex(rows, metric)


def find_streamed(
    call: Call, index: StreamedIndex, allowed: GpuSubset | None, queries: Matrix, answers: Answers
) -> None:
    """Fill in ``answers`` in one pass, and wait for them."""

    def allowed_parts() -> Iterator[tuple[int, Matrix]]:
        for first, part in parts_of(call, index.rows, index.metric):
            some = None if allowed is None else allowed.part(call, first, part.count)
            if some is None or some.count:
                yield first, part if some is None else some.of(part)

    find_in_parts(call, allowed_parts(), index.metric, queries, queries.count, answers)
