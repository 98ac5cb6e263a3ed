"""Labels, and predictions from those of the neighbours. `Backend` describes the operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.base.types import Array
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count
from ..._core.device.gpu.views import VotersView
from . import ops
from .ops import Voters

_WEIGHTING_CODES = {"uniform": 0, "distance": 1, "given": 2}
_FEW_LABELS = 10_000
"""NumPy sorts so many sooner than the card can be asked."""


def _view(call: Call, voters: Voters) -> VotersView:
    indices, weighting, values = voters
    pointer, (count, k) = call.runtime.pointer, indices.shape
    given = (0, False) if values is None else (pointer(values), values.itemsize == 8)
    return VotersView(pointer(indices), count, k, _WEIGHTING_CODES[weighting], *given)


@ops.vote.on_gpu
def vote(
    backend: GpuBackend, voters: Voters, labels: Sequence[Array], classes: Sequence[Array]
) -> Array:
    call = Call(backend.runtime)
    pointer, view = call.runtime.pointer, _view(call, voters)
    winners = call.runtime.empty((view.size, len(labels)), classes[0].dtype)
    for output, (own, table) in enumerate(zip(labels, classes, strict=True)):
        column = pointer(winners) + output * winners.itemsize, len(labels)
        call.native.vote(view, pointer(own), call.items(table), *column, call.stream)
    return winners


@ops.class_shares.on_gpu
def class_shares(backend: GpuBackend, voters: Voters, labels: Array, n_classes: int) -> Array:
    call = Call(backend.runtime)
    pointer, view = call.runtime.pointer, _view(call, voters)
    result = call.runtime.empty((view.size, n_classes), np.float64)
    call.native.share_votes(view, pointer(labels), n_classes, pointer(result), call.stream)
    return result


@ops.average_targets.on_gpu
def average_targets(backend: GpuBackend, voters: Voters, targets: Array) -> Array:
    call = Call(backend.runtime)
    view = _view(call, voters)
    means = call.runtime.empty((view.size, targets.shape[1]), targets.dtype)
    call.native.average(view, call.view(targets), call.runtime.pointer(means), call.stream)
    return means


@ops.any_weightless.on_gpu
def any_weightless(backend: GpuBackend, weights: Array) -> bool:
    with Call(backend.runtime) as call:
        call.native.check_weights(call.view(weights), call.status, call.stream)
        return call.finish()


@ops.distinct_labels.on_gpu
def distinct_labels(backend: GpuBackend, column: Any) -> tuple[np.ndarray, Array]:
    """Only the distinct values of a column on the GPU come to the host, where they are sorted."""
    call = Call(backend.runtime)
    runtime, native, count = call.runtime, call.native, len(column)
    if (
        not runtime.is_resident(column)
        and isinstance(column, np.ndarray)
        and (count < _FEW_LABELS or column.itemsize > 8)
    ):
        values, places = np.unique(column, return_inverse=True)
        return values, runtime.upload(places[:, None], np.int32).reshape(-1)
    check_count(count)
    patterns, codes = runtime.empty(count, np.uint64), runtime.empty(count, np.int32)
    listed = runtime.pointer(patterns), call.allocate(count, np.int64)
    workspace = call.allocate(native.list_distinct_bytes(count))
    found = native.list_distinct(call.column(column), *listed, workspace, call.stream)
    unsorted = runtime.download(patterns[:found]).astype(f"u{column.itemsize}").view(column.dtype)
    values, ranks = np.unique(unsorted, return_inverse=True)
    table = runtime.upload(ranks[:, None], np.int32)
    native.look_up(call.items(table), listed[1], count, runtime.pointer(codes), call.stream)
    call.finish()
    return values, codes
