"""Copies between pageable host memory and the card.

The driver stages such a copy on one thread, at a fifth of the link's speed. Here several threads
each have a pinned buffer: while some are in flight, the others are filled or emptied.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ..protocol import Array

_SMALL_BYTES = 16 << 20
_BUFFER_BYTES = 4 << 20
_MOST_THREADS = 12

Move: TypeAlias = Callable[[int, np.ndarray, Callable[[], None]], None]
"""Takes the number of a piece, a pinned buffer, and what waits for the stream."""


def upload(cupy: Any, source: np.ndarray, target: Array) -> None:
    """Copy a 2-D array of any type and layout into a C-contiguous one, on the current stream."""
    if target.nbytes <= _SMALL_BYTES:
        target.set(np.ascontiguousarray(source, target.dtype))
        return
    for _ in feed(cupy, source, [target], cupy.cuda.get_current_stream()):
        pass


def feed(cupy: Any, source: np.ndarray, targets: Sequence[Array], stream: Any) -> Iterator[Array]:
    """Yield the parts of ``source`` as they land in equal ``targets``, which take turns.

    The next parts are copied meanwhile. A target is overwritten once the caller asks for more.
    """
    size, row_bytes = len(targets[0]), targets[0][:1].nbytes
    step = _rows_of_piece(targets[0])
    each, count = -(-size // step), len(source)
    missing = [-(-min(size, count - first) // step) for first in range(0, count, size)]
    changed, turns = threading.Condition(), _Turns(len(targets))

    def move(piece: int, buffer: np.ndarray, wait: Callable[[], None]) -> None:
        part, start = piece // each, piece % each * step
        rows = source[part * size : (part + 1) * size][start : start + step]
        np.copyto(buffer[: len(rows)], rows, casting="unsafe")
        with changed:
            changed.wait_for(lambda: part < turns.open or turns.stopped)
        if turns.stopped:
            return
        place = targets[part % len(targets)].data + start * row_bytes
        place.copy_from_host_async(buffer.ctypes.data, len(rows) * row_bytes, stream)
        wait()
        with changed:
            missing[part] -= 1
            if not missing[part]:
                changed.notify_all()

    def stop() -> None:
        with changed:
            turns.stopped = True
            changed.notify_all()

    with _moving(cupy, targets[0], sum(missing), stream, move, stop):
        for part, first in enumerate(range(0, count, size)):
            with changed:
                while missing[part] and not turns.stopped:
                    changed.wait()
            if turns.stopped:  # by an error, which is raised on the way out
                return
            yield targets[part % len(targets)][: count - first]
            with changed:
                turns.open += 1
                changed.notify_all()


class _Turns:
    """How far a feed's threads may go."""

    def __init__(self, open_parts: int) -> None:
        self.open, self.stopped = open_parts, False


def download(cupy: Any, source: Array, target: np.ndarray) -> None:
    """Copy a C-contiguous 1-D or 2-D array into another, after the work on the current stream."""
    if source.nbytes <= _SMALL_BYTES or _is_pinned(cupy, target):
        source.get(out=target)
        return
    source, target = source.reshape(len(source), -1), target.reshape(len(source), -1)
    stream, step = cupy.cuda.get_current_stream(), _rows_of_piece(source)

    def move(piece: int, buffer: np.ndarray, wait: Callable[[], None]) -> None:
        rows = target[piece * step : (piece + 1) * step]
        place = source.data + piece * buffer.nbytes
        place.copy_to_host_async(buffer.ctypes.data, rows.nbytes, stream)
        wait()
        rows[...] = buffer[: len(rows)]

    with _moving(cupy, source, -(-len(source) // step), stream, move, lambda: None):
        pass


def _is_pinned(cupy: Any, array: np.ndarray) -> bool:
    runtime = cupy.cuda.runtime
    return bool(runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost)


def _rows_of_piece(array: Array) -> int:
    return min(len(array), max(1, _BUFFER_BYTES * len(array) // array.nbytes))


@contextmanager
def _moving(
    cupy: Any, array: Array, n_pieces: int, stream: Any, move: Move, stop: Callable[[], None]
) -> Iterator[None]:
    """Move pieces of arrays like this one, in threads, until the block ends or anything raises."""
    shape, failed = (_rows_of_piece(array), array.shape[1]), threading.Event()
    pieces = iter(range(n_pieces))  # shared: each thread takes the next

    @contextmanager
    def stopping_on_error() -> Iterator[None]:
        try:
            yield
        except BaseException:
            failed.set()
            stop()
            raise

    def work() -> None:
        with stopping_on_error(), array.device:
            memory = cupy.cuda.alloc_pinned_memory(shape[0] * shape[1] * array.itemsize)
            buffer = np.frombuffer(memory, array.dtype, shape[0] * shape[1]).reshape(shape)
            done = cupy.cuda.Event(disable_timing=True)

            def wait() -> None:
                done.record(stream)
                done.synchronize()

            for piece in pieces:
                if failed.is_set():
                    return
                move(piece, buffer, wait)

    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)), -(-n_pieces // 2))
    with ThreadPoolExecutor(threads) as pool, stopping_on_error():
        running = [pool.submit(work) for _ in range(threads)]
        yield
        for thread in running:
            thread.result()
