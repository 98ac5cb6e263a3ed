"""What the searches of every index share on the GPU: see cuda/index/api.h."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import numpy as np

from ..._core.base.types import Array
from ..._core.device.gpu.call import Call
from ..._core.device.gpu.recording import this_thread
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import subset_of
from ..distances.plan import ProductPlan
from .margins import DECLINED, Attempt, Margin

if TYPE_CHECKING:
    from ..._core.device.gpu import _native
    from ..._core.device.gpu._native import Matrix

_KEPT_NOTES = 16384
"""Each thread keeps this many, since borrowing pinned memory would show in a single query."""
_of_thread = threading.local()


def coarse_plan(runtime: Runtime, product: ProductPlan | None) -> _native.CoarsePlan:
    """How distances to centres or entries are measured: by a product, or else by subtraction."""
    if product is None:
        return runtime.native.CoarsePlan()
    return runtime.native.CoarsePlan(by_product=True, product=product)


class Notes:
    """A note for each query, in pinned host memory. They may be read once the call has finished."""

    def __init__(self, call: Call, margin: Margin, count: int) -> None:
        buffer = getattr(_of_thread, "buffer", None)
        if (recording := this_thread.recording) is not None:
            notes = recording.take_flags(4 * count).view(np.int32)
            buffer = notes, notes.ctypes.data
        elif buffer is None or count > _KEPT_NOTES:
            notes = call.runtime.pinned_buffer(4 * max(count, _KEPT_NOTES)).view(np.int32)
            buffer = notes, notes.ctypes.data
            if count <= _KEPT_NOTES:
                _of_thread.buffer = buffer
        self._notes, self._address, self._counts = buffer[0][:count], buffer[1], margin.counts
        self._notes.fill(0)
        self._places: np.ndarray | None = None  # of the notes, if those are known to be final

    def view(self, call: Call, share: float) -> _native.Margin:
        """Describe a margin that is noted here."""
        return call.native.Margin(share=share, notes_all=self._counts, notes=self._address)

    def take_deferred(
        self, call: Call, queries: Matrix, maximum: int
    ) -> tuple[Matrix, int, int] | None:
        """Return those of all the queries that were deferred, or declined though their effort is
        within ``maximum``, if there are any. With them come their mean and largest efforts."""
        places = self._places = self._noted()
        if not len(places) or ((notes := self._notes[places]) & 3).max() < DECLINED:
            return None
        verdicts, efforts = notes & 3, notes >> 2
        is_left = (verdicts == call.native.Verdict["deferred"]) | (
            (verdicts == DECLINED) & (efforts <= maximum)
        )
        if not is_left.any():
            return None
        places, efforts = places[is_left], efforts[is_left]
        self._notes[places], self._places = 0, None
        left = subset_of(queries, call.upload(places, np.int32), len(places))
        return left, int(efforts.mean()) + 1, int(efforts.max())

    def attempt(self, distances: Array, indices: Array) -> Attempt:
        """Return the answers with these notes."""
        if self._counts:
            return Attempt(distances, indices, self._notes & 3, self._notes >> 2)
        if not len(places := self._noted() if self._places is None else self._places):
            return Attempt(distances, indices, None, None)
        verdicts = np.zeros(len(self._notes), np.int8)
        verdicts[places] = self._notes[places] & 3
        return Attempt(distances, indices, verdicts, None)

    def _noted(self) -> np.ndarray:
        """A large batch has a few notes as a rule, and each pass over all shows in its time."""
        return self._notes.astype(bool).nonzero()[0]
