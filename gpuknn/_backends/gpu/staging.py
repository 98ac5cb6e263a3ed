"""Copies between pageable host memory and the card.

The driver stages such a copy on one thread, at a fifth of the link's speed. Here several threads
each have a pinned buffer: while some are in flight, the others are filled or emptied.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..protocol import Array

_SMALL_BYTES = 16 << 20
_BUFFER_BYTES = 4 << 20
_MOST_THREADS = 12


def upload(cupy: Any, source: np.ndarray, target: Array) -> None:
    """Copy a 2-D array of any type and layout into a C-contiguous one, on the current stream."""
    if target.nbytes <= _SMALL_BYTES:
        target.set(np.ascontiguousarray(source, target.dtype))
        return
    stream = cupy.cuda.get_current_stream()

    def move(rows: slice, buffer: np.ndarray, place: Any, wait: Callable[[], None]) -> None:
        np.copyto(buffer, source[rows], casting="unsafe")
        place.copy_from_host_async(buffer.ctypes.data, buffer.nbytes, stream)
        wait()

    _in_parts(cupy, target, stream, move)


def download(cupy: Any, source: Array, target: np.ndarray) -> None:
    """Copy a C-contiguous 1-D or 2-D array into another, after the work on the current stream."""
    if source.nbytes <= _SMALL_BYTES:
        source.get(out=target)
        return
    source, target = source.reshape(len(source), -1), target.reshape(len(source), -1)
    stream = cupy.cuda.get_current_stream()

    def move(rows: slice, buffer: np.ndarray, place: Any, wait: Callable[[], None]) -> None:
        place.copy_to_host_async(buffer.ctypes.data, buffer.nbytes, stream)
        wait()
        target[rows] = buffer

    _in_parts(cupy, source, stream, move)


def _in_parts(cupy: Any, array: Array, stream: Any, move: Callable[..., None]) -> None:
    """Call ``move(rows, pinned buffer, their device address, wait for the stream)`` in threads."""
    count, width = array.shape
    step = max(1, _BUFFER_BYTES * count // array.nbytes)
    starts = iter(range(0, count, step))  # shared: each thread takes the next

    def work(_: int) -> None:
        with array.device:
            memory = cupy.cuda.alloc_pinned_memory(step * width * array.itemsize)
            buffer = np.frombuffer(memory, array.dtype, step * width).reshape(step, width)
            done = cupy.cuda.Event(disable_timing=True)

            def wait() -> None:
                done.record(stream)
                done.synchronize()

            for start in starts:
                place = array.data + start * width * array.itemsize
                move(slice(start, start + step), buffer[: count - start], place, wait)

    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)), array.nbytes // _BUFFER_BYTES // 2)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
