"""The operations that build a graph on the GPU. `Backend` describes them."""

from __future__ import annotations

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_count, check_numbers
from ...._core.device.gpu.views import METRIC_CODES, EdgesView
from .. import ops


def view_edges(call: Call, edges: Array) -> EdgesView:
    return EdgesView(call.runtime.pointer(edges), *edges.shape)


@ops.keep_neighbors.on_gpu
def keep_neighbors(backend: GpuBackend, neighbors: Array, rows: np.ndarray, found: Array) -> None:
    check_numbers(rows, len(neighbors))
    call = Call(backend.runtime)
    lines = call.upload(rows, np.int32), call.runtime.pointer(found), len(rows)
    call.native.keep_neighbors(view_edges(call, neighbors), *lines, call.stream)


@ops.splice.on_gpu
def splice(
    backend: GpuBackend, neighbors: Array, members: np.ndarray, adjacency: Array, n_kept: int
) -> None:
    check_numbers(members, len(neighbors))
    call = Call(backend.runtime)
    source = call.upload(members, np.int32), view_edges(call, adjacency), n_kept
    call.native.splice_lines(view_edges(call, neighbors), *source, call.stream)


@ops.descend.on_gpu
def descend(backend: GpuBackend, vectors: Array, metric: Metric, neighbors: Array) -> Array:
    call = Call(backend.runtime)
    result = call.runtime.empty(neighbors.shape, np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, result)
    rows = call.view(vectors, metric), METRIC_CODES[metric.name]
    workspace = call.allocate(call.native.descend_bytes(source))
    call.native.descend(*rows, source, target, workspace, call.stream)
    return result


@ops.prune_graph.on_gpu
def prune_graph(backend: GpuBackend, neighbors: Array, degree: int) -> Array:
    call = Call(backend.runtime)
    edges = call.runtime.empty((len(neighbors), degree), np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, edges)
    workspace = call.allocate(call.native.prune_graph_bytes(target, 0))
    call.native.prune_graph(source, target, workspace, call.stream)
    return edges


@ops.extend_graph.on_gpu
def extend_graph(
    backend: GpuBackend, vectors: Array, metric: Metric, edges: Array, neighbors: Array
) -> Array:
    call = Call(backend.runtime)
    check_count(neighbors.size)
    lines = EdgesView(call.allocate(neighbors.size, np.int32), *neighbors.shape)
    call.native.narrow(call.runtime.pointer(neighbors), lines.data, neighbors.size, call.stream)
    result = call.runtime.empty((len(vectors), edges.shape[1]), np.int32)
    old, target = view_edges(call, edges), view_edges(call, result)
    rows = call.view(vectors, metric), METRIC_CODES[metric.name]
    workspace = call.allocate(call.native.prune_graph_bytes(target, old.size))
    call.native.extend_graph(*rows, old, lines, target, workspace, call.stream)
    return result


@ops.unreachable.on_gpu
def unreachable(backend: GpuBackend, edges: Array, entries: np.ndarray) -> np.ndarray:
    check_numbers(entries, len(edges))
    call = Call(backend.runtime)
    runtime, count, entries = call.runtime, len(edges), np.unique(entries)
    queue, reached = runtime.empty((count + 1, 1), np.int32), runtime.empty(count, np.int32)
    queue[: len(entries)] = runtime.upload(entries[:, None], np.int32)
    arrays = runtime.pointer(queue), runtime.pointer(reached)
    found = call.native.mark_reachable(view_edges(call, edges), len(entries), *arrays, call.stream)
    return np.flatnonzero(runtime.download(reached) == 0 if found < count else [])
