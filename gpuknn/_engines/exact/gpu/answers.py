"""Editing the answers of a search on the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array, Found
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import matrix_at
from .. import ops

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, Matrix


def _queries_of(call: Call, distances: Array) -> Matrix:
    """Stand in for the queries that some answers belong to."""
    return matrix_at(call.runtime, 0, len(distances), 0, distances.dtype)


@ops.drop_own_rows.on_gpu
def drop_own_rows(
    backend: GpuBackend, distances: Array, indices: Array, own: int | np.ndarray
) -> Found:
    call, (count, k) = Call(backend.runtime), indices.shape
    *result, target = call.new_answers(count, k - 1, distances.dtype)
    if isinstance(own, np.ndarray):
        dropped = call.native.Dropped(own=call.upload(own, np.int64))
    else:
        dropped = call.native.Dropped(first=own)
    source, queries = _answers(call, (distances, indices)), _queries_of(call, distances)
    call.native.drop_self(
        from_=source, to=target, queries=queries, dropped=dropped, stream=call.stream
    )
    return result[0], result[1]


@ops.merge_found.on_gpu
def merge_found(backend: GpuBackend, first: Found, second: Found, offset: int, k: int) -> Found:
    call = Call(backend.runtime)
    distances, indices, target = call.new_answers(len(first[0]), k, first[0].dtype)
    call.native.merge_answers(
        first=_answers(call, first),
        second=_answers(call, second),
        offset=offset,
        to=target,
        queries=_queries_of(call, first[0]),
        stream=call.stream,
    )
    return distances, indices


@ops.look_up.on_gpu
def look_up(backend: GpuBackend, table: Array, places: Array) -> Array:
    call, pointer = Call(backend.runtime), backend.runtime.pointer
    found = backend.runtime.empty(places.shape, table.dtype)
    call.native.look_up(
        call.items(table),
        places=pointer(places),
        count=places.size,
        out=pointer(found),
        stream=call.stream,
    )
    return found


def _answers(call: Call, found: Found) -> Answers:
    distances, indices = map(call.runtime.pointer, found)
    return call.native.Answers(distances=distances, indices=indices, k=found[1].shape[1])
