"""Tight, far-apart crowds of points, each packed once in a frame of its own.

In the frame of all the points, fp16 cannot tell the centres within a crowd apart. In its own it
can, and only the centres about the crowd are multiplied: if its points are within r of its middle,
and some centre is within d, then none beyond 2r + d is the nearest to any of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...._core.base.types import Array
from ...._core.device.card import current_overrides
from ...._core.device.gpu.views import subset_of
from ..plan import plan_whole_rows
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Frame, Matrix, Nearest

_ROUNDING = 1 + 2**-10
_UNDERFLOW = 2**-60


class _Region(NamedTuple):
    points: Matrix
    frame: Frame
    packed: int
    radius: float


class Regions:
    """The crowds with these row numbers, and the other points. Raises MemoryError if need be."""

    def __init__(self, points: Points, crowds: list[Array]) -> None:
        self._points, self._call = points, points.call
        self._held: list[Array] = []
        is_left, groups = np.ones(points.matrix.count, bool), []
        for crowd in map(points.call.runtime.download, crowds):
            groups.append(crowd[is_left[crowd]])
            is_left[crowd] = False
        groups.append(np.flatnonzero(is_left))
        self._regions = [self._pack(numbers) for numbers in groups if len(numbers)]
        points.check_room()

    def label(self, job: Nearest, workspace: int) -> None:
        """Queue what ``nearest_tensor`` would."""
        runtime, native, stream = self._call.runtime, self._call.native, self._call.stream
        norms = runtime.empty((len(self._regions), job.centres.count), np.float32)
        for i, region in enumerate(self._regions):
            at = runtime.pointer(norms) + 4 * i * job.centres.count
            native.find_norms(job.centres, region.frame, norms=at, stream=stream)
        reaches, radii = runtime.download(norms), np.array([each.radius for each in self._regions])
        limits = (2 * radii + np.fmin.reduce(reaches, axis=1)) * _ROUNDING + _UNDERFLOW
        is_near = ~(reaches > limits[:, None])
        numbers = runtime.upload(np.nonzero(is_near)[1][:, None], np.int32)
        at, card = runtime.pointer(numbers), current_overrides().restrict(runtime.card)
        for region, count in zip(self._regions, is_near.sum(axis=1).tolist(), strict=True):
            native.nearest_tensor(
                job._replace(points=region.points, centres=subset_of(job.centres, at, count)),
                region.frame,
                packed_points=region.packed,
                plan=plan_whole_rows(card, region.points.count, count, job.points.width),
                trusting=False,
                workspace=workspace,
                stream=stream,
            )
            at += 4 * count

    def _pack(self, numbers: np.ndarray) -> _Region:
        runtime, native, stream = self._call.runtime, self._call.native, self._call.stream
        count, width = len(numbers), self._points.matrix.width
        sizes = 8 * width, 16, native.packed_rows_bytes(count=count, width=width)
        self._held += [runtime.upload(numbers[:, None], np.int32), *map(runtime.empty, sizes)]
        ids, centre, scale, packed = map(runtime.pointer, self._held[-4:])
        points = subset_of(self._points.matrix, ids, count)
        frame, norms = native.Frame(centre=centre, scale=scale), runtime.empty(count, np.float32)
        native.choose_frame(points, frame, stream=stream)
        metric = self._points.metric.name
        native.pack_points(points, metric=metric, frame=frame, packed=packed, stream=stream)
        native.find_norms(points, frame, norms=runtime.pointer(norms), stream=stream)
        return _Region(points, frame, packed, float(runtime.download(norms).max()))
