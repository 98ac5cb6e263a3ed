"""Reads what the kernels of a search with a margin note of each query: see cuda/api_lists.h."""

from __future__ import annotations

import threading

import numpy as np

from ..._core.base.types import Array
from ..._core.device.gpu.call import Call
from ..._core.device.gpu.views import Matrix
from .margins import Attempt, Margin

NO_MARGIN = 0.0, False, 0

_DEFERRED = 3
_KEPT_NOTES = 16384
"""Each thread keeps this many, since borrowing pinned memory would show in a single query."""
_of_thread = threading.local()


class Notes:
    """A note for each query, in pinned host memory. They may be read once the call has finished."""

    def __init__(self, call: Call, margin: Margin, count: int) -> None:
        buffer = getattr(_of_thread, "buffer", None)
        if buffer is None or count > _KEPT_NOTES:
            notes = call.runtime.pinned_buffer(4 * max(count, _KEPT_NOTES)).view(np.int32)
            buffer = notes, notes.ctypes.data
            if count <= _KEPT_NOTES:
                _of_thread.buffer = buffer
        self._notes, self._counts = buffer[0][:count], margin.counts
        self._notes.fill(0)
        self.view = margin.share, margin.counts, buffer[1]

    def take_deferred(self, call: Call, queries: Matrix) -> tuple[Matrix, int] | None:
        """Return those of all the queries that were deferred, and their mean effort, if any."""
        if not np.count_nonzero(self._notes):
            return None
        if not len(places := np.flatnonzero(self._notes & 3 == _DEFERRED)):
            return None
        effort = int((self._notes[places] >> 2).mean()) + 1
        self._notes[places] = 0
        return queries.subset(call.upload(places, np.int32), len(places)), effort

    def attempt(self, distances: Array, indices: Array) -> Attempt:
        """Return the answers with these notes."""
        if not self._counts and not np.count_nonzero(self._notes):
            return Attempt(distances, indices, None, None)
        efforts = self._notes >> 2 if self._counts else None
        return Attempt(distances, indices, self._notes & 3, efforts)
