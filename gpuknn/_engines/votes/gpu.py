"""Labels, and predictions from those of the neighbours. ops.py describes the operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.base.elements import KEPT
from ..._core.base.types import Array
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count
from . import ops
from .ops import Voters

if TYPE_CHECKING:
    from ..._core.device.gpu import _native

_FEW_LABELS = 10_000
"""NumPy sorts so many sooner than the card can be asked."""


def _view(call: Call, voters: Voters) -> _native.Voters:
    (indices, weighting, values, starts), pointer = voters, call.runtime.pointer
    return call.native.Voters(
        indices=pointer(indices),
        count=voters.n_queries,
        k=indices.shape[1] if starts is None else 0,
        weighting=weighting,
        values=0 if values is None else pointer(values),
        type="float32" if values is None else KEPT[values.dtype].name,
        starts=0 if starts is None else call.upload(starts, np.int64),
    )


@ops.vote.on_gpu
def vote(
    backend: GpuBackend, voters: Voters, labels: Sequence[Array], classes: Sequence[Array]
) -> Array:
    call = Call(backend.runtime)
    pointer, view = call.runtime.pointer, _view(call, voters)
    winners = call.runtime.empty((view.count, len(labels)), classes[0].dtype)
    for output, (own, table) in enumerate(zip(labels, classes, strict=True)):
        out = call.native.Output(
            data=pointer(winners) + output * winners.itemsize, stride=len(labels)
        )
        call.native.vote(
            view, labels=pointer(own), classes=call.items(table), out=out, stream=call.stream
        )
    return winners


@ops.class_shares.on_gpu
def class_shares(backend: GpuBackend, voters: Voters, labels: Array, n_classes: int) -> Array:
    call = Call(backend.runtime)
    pointer, view = call.runtime.pointer, _view(call, voters)
    result = call.runtime.empty((view.count, n_classes), np.float64)
    call.native.share_votes(
        view, labels=pointer(labels), n_classes=n_classes, out=pointer(result), stream=call.stream
    )
    return result


@ops.average_targets.on_gpu
def average_targets(backend: GpuBackend, voters: Voters, targets: Array) -> Array:
    call = Call(backend.runtime)
    view = _view(call, voters)
    means = call.runtime.empty((view.count, targets.shape[1]), targets.dtype)
    call.native.average(
        view, call.view(targets), out=call.runtime.pointer(means), stream=call.stream
    )
    return means


@ops.measure_localities.on_gpu
def measure_localities(backend: GpuBackend, voters: Voters) -> Array:
    call = Call(backend.runtime)
    localities = call.runtime.empty((voters.n_queries, 2), np.float64)
    out = call.runtime.pointer(localities)
    call.native.measure_localities(_view(call, voters), out=out, stream=call.stream)
    return localities


@ops.score_outliers.on_gpu
def score_outliers(backend: GpuBackend, voters: Voters, localities: Array) -> Array:
    call, pointer = Call(backend.runtime), backend.runtime.pointer
    scores = call.runtime.empty((voters.n_queries, 1), np.float64)
    call.native.score_outliers(
        _view(call, voters), localities=pointer(localities), out=pointer(scores), stream=call.stream
    )
    return scores


@ops.any_weightless.on_gpu
def any_weightless(backend: GpuBackend, weights: Array) -> bool:
    with Call(backend.runtime) as call:
        call.native.check_weights(call.view(weights), status=call.status, stream=call.stream)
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
    listed, slots = runtime.pointer(patterns), call.allocate(count, np.int64)
    workspace = call.allocate(native.list_distinct_bytes(count))
    found = native.list_distinct(
        call.column(column), values=listed, places=slots, workspace=workspace, stream=call.stream
    )
    unsorted = runtime.download(patterns[:found]).astype(f"u{column.itemsize}").view(column.dtype)
    values, ranks = np.unique(unsorted, return_inverse=True)
    table, out = runtime.upload(ranks[:, None], np.int32), runtime.pointer(codes)
    native.look_up(call.items(table), places=slots, count=count, out=out, stream=call.stream)
    call.finish()
    return values, codes
