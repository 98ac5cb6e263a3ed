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
_FRINGE = 1.25
"""A crowd takes in the other points within this many of its radii."""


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
            if len(crowd := crowd[is_left[crowd]]):
                groups.append(crowd)
                is_left[crowd] = False
        left, self._regions = np.flatnonzero(is_left), []
        for group in groups:
            frame = self._frame(members := self._view(group))
            radius = float(self._norms(members, frame).max())
            if len(left):
                norms = self._norms(self._view(left), frame)
                self._held.pop()
                joins = norms <= _FRINGE * radius
                members, left = self._view(np.concatenate([group, left[joins]])), left[~joins]
                radius = float(norms.max(where=joins, initial=radius))
            self._regions.append(self._pack(members, frame, radius))
        if len(left):
            others = self._view(left)
            self._regions.append(self._pack(others, self._frame(others), np.inf))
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

    def _allocate(self, size: int) -> int:
        self._held.append(self._call.runtime.empty(size))
        return self._call.runtime.pointer(self._held[-1])

    def _view(self, numbers: np.ndarray) -> Matrix:
        runtime = self._call.runtime
        self._held.append(runtime.upload(numbers[:, None], np.int32))
        return subset_of(self._points.matrix, runtime.pointer(self._held[-1]), len(numbers))

    def _frame(self, points: Matrix) -> Frame:
        native = self._call.native
        frame = native.Frame(centre=self._allocate(8 * points.width), scale=self._allocate(16))
        native.choose_frame(points, frame, stream=self._call.stream)
        return frame

    def _norms(self, points: Matrix, frame: Frame) -> np.ndarray:
        call, norms = self._call, self._call.runtime.empty(points.count, np.float32)
        call.native.find_norms(points, frame, norms=call.runtime.pointer(norms), stream=call.stream)
        return call.runtime.download(norms)

    def _pack(self, points: Matrix, frame: Frame, radius: float) -> _Region:
        native, metric = self._call.native, self._points.metric.name
        packed = self._allocate(native.packed_rows_bytes(count=points.count, width=points.width))
        native.pack_points(
            points, metric=metric, frame=frame, packed=packed, stream=self._call.stream
        )
        return _Region(points, frame, packed, radius)
