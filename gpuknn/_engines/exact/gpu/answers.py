"""Editing the answers of a search on the GPU."""

from __future__ import annotations

import numpy as np

from ...._core.base.types import Array, Found
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import Answers, Dropped, Matrix
from .. import ops


def _lines_of(distances: Array) -> Matrix:
    """Stand in for the queries that some answers belong to."""
    return Matrix(0, 0, distances.itemsize == 8, 0, len(distances))


@ops.drop_own_rows.on_gpu
def drop_own_rows(
    backend: GpuBackend, distances: Array, indices: Array, own: int | np.ndarray
) -> Found:
    call, (count, k) = Call(backend.runtime), indices.shape
    *result, target = call.new_answers(count, k - 1, distances.dtype)
    if isinstance(own, np.ndarray):
        dropped = Dropped(own=call.upload(own, np.int64))
    else:
        dropped = Dropped(first=own)
    source = _answers(backend, (distances, indices))
    call.native.drop_self(source, target, _lines_of(distances), dropped, call.stream)
    return result[0], result[1]


@ops.merge_found.on_gpu
def merge_found(backend: GpuBackend, first: Found, second: Found, offset: int, k: int) -> Found:
    call, lines = Call(backend.runtime), _lines_of(first[0])
    distances, indices, target = call.new_answers(lines.size, k, first[0].dtype)
    sources = _answers(backend, first), _answers(backend, second)
    call.native.merge_answers(*sources, offset, target, lines, call.stream)
    return distances, indices


@ops.look_up.on_gpu
def look_up(backend: GpuBackend, table: Array, places: Array) -> Array:
    call, pointer = Call(backend.runtime), backend.runtime.pointer
    found = backend.runtime.empty(places.shape, table.dtype)
    call.native.look_up(
        call.items(table), pointer(places), places.size, pointer(found), call.stream
    )
    return found


def _answers(backend: GpuBackend, found: Found) -> Answers:
    pointer = backend.runtime.pointer
    return Answers(pointer(found[0]), pointer(found[1]), found[1].shape[1])
