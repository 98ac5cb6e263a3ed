"""The k nearest rows on the GPU, whether they are resident, streamed or filtered."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...._core.base.types import Array, Found, HostRows, Metric, Precision
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import real_of
from ...._core.rows.residence import fits
from .. import ops
from .building import prepare
from .filtered import find_allowed, find_among
from .index import GpuIndex
from .search import find_neighbors
from .streaming import StreamedIndex, find_streamed, prepare_streamed


@ops.prepare_index.on_gpu
def prepare_index(
    backend: GpuBackend, rows: Array, metric: Metric, n_finite: int = 0
) -> GpuIndex | StreamedIndex:
    with Call(backend.runtime) as call:
        if isinstance(rows, HostRows):
            return prepare_streamed(call, rows, metric)
        return prepare(call, rows, metric, n_finite, partial(fits, backend))


@ops.knn.on_gpu
def knn(
    backend: GpuBackend,
    index: Any,
    queries: Array,
    k: int,
    precision: Precision,
    allowed: Any = None,
) -> Found:
    with Call(backend.runtime) as call:
        matrix = call.view(queries, index.metric)
        distances, indices, answers = call.new_answers(len(queries), k, real_of(matrix))
        if isinstance(index, StreamedIndex):
            find_streamed(call, index, allowed, matrix, answers)
        elif allowed is None:
            find_neighbors(call, index, matrix, answers, precision)
        else:
            find_allowed(call, index, allowed, matrix, answers)
    return distances, indices


@ops.knn_among.on_gpu
def knn_among(
    backend: GpuBackend, rows: Array, metric: Metric, queries: Array, k: int, allowed: Any
) -> Found:
    with Call(backend.runtime) as call:
        some = call.view(rows, metric, None if allowed is None else allowed.of)
        matrix = call.view(queries, metric)
        distances, indices, answers = call.new_answers(len(queries), k, real_of(matrix))
        find_among(call, some, metric, matrix, len(queries), answers)
    return distances, indices
