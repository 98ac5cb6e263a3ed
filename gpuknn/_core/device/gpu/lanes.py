"""Records the launches of a small search, and replays them in one native call: see cuda/prepared.

A recording is of a real search, by the ordinary code, that took no turn on the values of its
queries. A replay answers any others for which no kernel raises a flag, and so for which that code
would have done the same.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ...base.types import Array, Found
from ..streams import receive, torch_stream
from .backend import GpuBackend
from .recording import Recording, this_thread
from .runtime import Runtime

if TYPE_CHECKING:
    from ._native import CallArrays

_FLAG_BYTES = 2048
_ALIGNMENT = 128


def pinned_arrays(runtime: Runtime, *kinds: tuple[tuple[int, ...], DTypeLike]) -> list[np.ndarray]:
    """Return zeros of these shapes and types, in one pinned buffer."""
    sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kinds]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)])
    buffer = runtime.pinned_buffer(int(starts[-1]))
    buffer.fill(0)
    return [
        buffer[start : start + size].view(dtype).reshape(shape)
        for (shape, dtype), start, size in zip(kinds, starts, sizes, strict=False)
    ]


class Handle:
    """An object of the extension, which is freed before the memory that it uses."""

    def __init__(self, address: int, free: Callable[[int], None], held: object) -> None:
        self.address = address
        # At exit, another thread may still be using it.
        weakref.finalize(self, _free, os.getpid(), free, address, held).atexit = False


def _free(process: int, free: Callable[[int], None], address: int, _: object) -> None:
    if process == os.getpid():  # A forked child has neither the card nor the pinned memory.
        free(address)


class HostLane:
    """For NumPy's queries. ``run`` answers the pinned ones in the pinned ``found``."""

    is_resident = False

    def __init__(
        self,
        queries: np.ndarray,
        found: tuple[np.ndarray, np.ndarray],
        run: Callable[[], bool],
        handle: Handle,
        nbytes: int,
    ) -> None:
        self._queries, (self._distances, self._indices) = queries, found
        self._run, self._handle, self.nbytes = run, handle, nbytes

    def answer(self, X: np.ndarray) -> Found | None:
        self._queries[...] = X
        return (self._distances.copy(), self._indices.copy()) if self._run() else None


class Recorded(NamedTuple):
    """A search that has run, on these arrays of the card."""

    runtime: Runtime
    recording: Recording
    queries: Array
    found: Found

    def finish(self, pinned: CallArrays | None = None, held: object = None) -> Handle | None:
        """Return the replay, unless the extension has seen something that it cannot repeat."""
        runtime, recording, native = self.runtime, self.recording, self.runtime.native
        queries, distances, indices = (
            native.Items(data=runtime.pointer(array), count=array.size, item_size=array.itemsize)
            for array in (self.queries, *self.found)
        )
        flags, n_flags = recording.flags.ctypes.data, recording.n_flags
        job = native.ReplayJob(
            queries=queries,
            distances=distances,
            indices=indices,
            flags=flags,
            flag_bytes=n_flags,
            control=recording.take_flags(native.kControlBytes).ctypes.data,
        )
        job = job if pinned is None else job._replace(pinned=pinned)
        address = native.finish_recording(job, stream=runtime.stream())
        held = held, recording.held, recording.flags, self.queries, self.found
        return Handle(address, native.free_replay, held) if address else None

    def host_lane(self) -> HostLane | None:
        native = self.runtime.native
        arrays = pinned_arrays(
            self.runtime, *((a.shape, a.dtype) for a in (self.queries, *self.found))
        )
        queries, distances, indices = (array.ctypes.data for array in arrays)
        pinned = native.CallArrays(queries=queries, distances=distances, indices=indices)
        if (handle := self.finish(pinned, arrays)) is None:
            return None
        run = partial(native.replay_pinned, handle.address)
        return HostLane(arrays[0], (arrays[1], arrays[2]), run, handle, self.recording.nbytes)


class CardLane:
    """For queries that are `Runtime.is_plain`. It runs on the current stream."""

    is_resident = False

    def __init__(self, backend: GpuBackend, recorded: Recorded, handle: Handle) -> None:
        self._scope: Callable[[Any], AbstractContextManager[object]] = backend.scope
        self._runtime, self._handle = backend.runtime, handle
        self._shape = recorded.found[0].shape
        self._dtypes: list[Any] = [array.dtype for array in recorded.found]
        self.nbytes = recorded.recording.nbytes

    def answer(self, X: Any) -> Found | None:
        card, shape, (real, integer) = self._runtime, self._shape, self._dtypes
        with self._scope(X):
            receive(X)
            distances, indices = card.empty(shape, real), card.empty(shape, integer)
            stands = card.native.replay_on_card(
                replay=self._handle.address,
                queries=card.pointer(X),
                distances=card.pointer(distances),
                indices=card.pointer(indices),
                stream=card.stream(),
            )
        return (distances, indices) if stands else None


class TensorLane(CardLane):
    """For torch's. Its answers are torch's own, so CuPy has no part in a call."""

    def __init__(self, backend: GpuBackend, recorded: Recorded, handle: Handle, torch: Any) -> None:
        super().__init__(backend, recorded, handle)
        self._dtypes = [getattr(torch, dtype.name) for dtype in self._dtypes]
        self._strided = torch.strided

    def answer(self, X: Any) -> Found | None:
        card, shape, (real, integer) = self._runtime, self._shape, self._dtypes
        is_plain = X.layout is self._strided and X.is_contiguous() and not X.is_neg()
        if not (is_plain and X.is_cuda and X.get_device() == card.ordinal):
            return None
        distances, indices = X.new_empty(shape, dtype=real), X.new_empty(shape, dtype=integer)
        stands = card.native.replay_on_card(
            replay=self._handle.address,
            queries=X.data_ptr(),
            distances=distances.data_ptr(),
            indices=indices.data_ptr(),
            stream=torch_stream(card.ordinal),
        )
        return (distances, indices) if stands else None


Result = TypeVar("Result")


def record(
    runtime: Runtime,
    queries: Array,
    search: Callable[[Array], Found],
    use: Callable[[Recorded], Result],
) -> Result | None:
    """Run a search, and ``use`` the recording if it can be repeated. Call this in a scope."""
    native = runtime.native
    recording = Recording(runtime.pinned_buffer(_FLAG_BYTES), native.Status._nbytes)
    try:
        this_thread.recording = recording
        native.start_recording()
        found = search(queries)
        native.wait_for(runtime.stream())
        if recording.is_spoiled or recording.flags.any():
            return None
        return use(Recorded(runtime, recording, queries, found))
    finally:
        this_thread.recording = None
        native.stop_recording()
