"""What both kinds of bounds keep: the centres as they last were, and how far they have moved."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._core.base.types import Array
from .points import Points

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Nearest


class Moves:
    """It also holds the memory of its owner's bounds. Raises MemoryError if need be."""

    def __init__(self, points: Points, n_centres: int, n_movers: int) -> None:
        self._call, self._frame = points.call, points.screen.frame
        native, (count, width) = points.call.native, points.rows.shape
        self._held: list[Array] = []
        self.drifts = native.Drifts(
            of_centres=self.allocate(4 * n_centres),
            longest=self.allocate(8),
            movers=self.allocate(4 * n_movers + 4),
            n_movers=n_movers,
            notes=self.allocate(native.notes_bytes(count)) if n_movers else 0,
            listed=self.allocate(4 * count),
            n_listed=self.allocate(4),
        )
        self._centre_bytes = n_centres * width * points.real.itemsize
        self._before = self.allocate(self._centre_bytes), self.allocate(16 * n_centres)
        self.norms = self.allocate(4 * count)
        native.find_norms(points.matrix, self._frame, norms=self.norms, stream=self._call.stream)

    def allocate(self, size: int) -> int:
        self._held.append(self._call.runtime.empty(size))
        return self._call.runtime.pointer(self._held[-1])

    def zeros(self, size: int) -> int:
        address = self.allocate(size)
        self._call.native.fill_bytes(memory=address, value=0, bytes=size, stream=self._call.stream)
        return address

    def measure(self, job: Nearest) -> None:
        """Queue the drifts since `remember`, and empty the list of points."""
        data, normalisers = self._before
        before = job.centres._replace(
            data=data, normalisers=job.centres.normalisers and normalisers
        )
        self._call.native.measure_drifts(
            job, before, self._frame, self.drifts, stream=self._call.stream
        )

    def remember(self, job: Nearest) -> None:
        copy, stream, centres = self._call.native.copy_bytes, self._call.stream, job.centres
        copy(from_=centres.data, to=self._before[0], bytes=self._centre_bytes, stream=stream)
        if centres.normalisers:
            copy(
                from_=centres.normalisers,
                to=self._before[1],
                bytes=16 * centres.count,
                stream=stream,
            )
