"""Copies from pageable host memory to the card.

The driver stages such a copy on one thread, at a fifth of the link's speed. Here several threads
fill pinned buffers, converting type and layout on the way, while earlier buffers are in flight.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..protocol import Array

_SMALL_BYTES = 16 << 20
_BUFFER_BYTES = 4 << 20
_MOST_THREADS = 8


def upload(cupy: Any, source: np.ndarray, target: Array) -> None:
    """Copy a 2-D array into a C-contiguous one of the same shape, on the current stream."""
    if target.nbytes <= _SMALL_BYTES:
        target.set(np.ascontiguousarray(source, target.dtype))
        return
    stream = cupy.cuda.get_current_stream()
    rows = max(1, _BUFFER_BYTES * len(target) // target.nbytes)
    starts = iter(range(0, len(target), rows))  # shared: each thread takes the next
    size = rows * target.shape[1]

    def work(_: int) -> None:
        with target.device:
            memory = cupy.cuda.alloc_pinned_memory(2 * size * target.itemsize)
            buffers = np.frombuffer(memory, target.dtype, 2 * size).reshape(2, rows, -1)
            sent = [cupy.cuda.Event(disable_timing=True) for _ in buffers]
            try:
                for turn, start in enumerate(starts):
                    part = source[start : start + rows]
                    buffer = buffers[turn % 2, : len(part)]
                    sent[turn % 2].synchronize()
                    np.copyto(buffer, part, casting="unsafe")
                    place = target.data + start * target.strides[0]
                    place.copy_from_host_async(buffer.ctypes.data, buffer.nbytes, stream)
                    sent[turn % 2].record(stream)
            finally:
                for event in sent:  # the buffers go back to the pool
                    event.synchronize()

    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)), target.nbytes // _BUFFER_BYTES // 2)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
