"""Large copies between pageable host memory and the card: see cuda/core/transfer.cu."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Protocol

import numpy as np

from ...base.elements import ELEMENTS, KEPT
from ...base.types import Array, Sliced
from .views import HasKernels, strided_at

SMALL_BYTES = 16 << 20
"""The driver copies this much as soon as threads could."""
_PIECE_BYTES = 4 << 20
_MAX_THREADS = 12


class _Memory(HasKernels, Protocol):
    """As much of a `Runtime` as a copy needs."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...
    def pinned_buffer(self, size: int) -> np.ndarray: ...
    def pointer(self, array: Array) -> int: ...
    def stream(self) -> int: ...


def transfer(
    runtime: _Memory, host: np.ndarray, arrays: Sequence[Array], stream: int, *, to_host: bool
) -> Generator[Array, None, None]:
    """Yield the parts of a 2-D host array as they land in one or two equal ``arrays`` on the card.

    Those take turns: one is overwritten once the caller asks for the part after it. The other way,
    ``to_host``, one array is copied whole. Other threads use ``stream``, so it cannot be a thread's
    own default stream.
    """
    size, dtype = len(arrays[0]), arrays[0].dtype
    if host.dtype != dtype and not (host.dtype in ELEMENTS and dtype in KEPT):
        host = host.astype(dtype)
    row_bytes = host.shape[1] * host.itemsize
    # Equal pieces keep the threads in step.
    piece_rows = -(-size // -(-size * row_bytes // _PIECE_BYTES))
    spare_cores = len(os.sched_getaffinity(0)) - 1
    threads = max(1, min(_MAX_THREADS, spare_cores, len(host) // piece_rows // 2))
    pinned = runtime.pinned_buffer(threads * piece_rows * row_bytes)

    job = runtime.native.TransferJob(
        host=strided_at(runtime, host.ctypes.data, host),
        to_host=to_host,
        on_card=(runtime.pointer(arrays[0]), runtime.pointer(arrays[-1])),
        part_rows=size,
        pinned=pinned.ctypes.data,
        piece_rows=piece_rows,
        threads=threads,
        stream=stream,
    )
    if host.dtype != dtype:
        job = job._replace(host_type=ELEMENTS[host.dtype].name, card_type=KEPT[dtype].name)
    started: list[int] = []
    try:
        # Ctrl-C can come between a call and an assignment, but not within this line. The threads
        # must be stopped before this frame lets go of their memory.
        started.extend(map(runtime.native.start_transfer, [job]))
        for part, first in enumerate(range(0, len(host), size)):
            while not runtime.native.wait_for_part(transfer=started[0], part=part):
                pass  # Ctrl-C gets its turn here.
            yield arrays[part % 2][: len(host) - first]
    finally:
        if started:
            runtime.native.end_transfer(started[0])


def feed(
    runtime: _Memory, X: np.ndarray | Sliced, dtype: np.dtype, size: int, stream: int
) -> Iterator[Array]:
    """See `Backend.stream`. The copies run on ``stream``, beside the work on the current one."""
    shape, own = (min(size, len(X)), X.shape[1]), runtime.stream()
    arrays = [runtime.empty(shape, dtype) for _ in range(1 + (size < len(X)))]
    runtime.native.wait_for(own)  # The pool's memory may still be in use.
    for host in X.slices(size) if isinstance(X, Sliced) else [X]:
        turns = [array[: len(host)] for array in arrays]
        with closing(transfer(runtime, host, turns, stream, to_host=False)) as parts:
            for part in parts:
                yield part
                runtime.native.wait_for(own)
