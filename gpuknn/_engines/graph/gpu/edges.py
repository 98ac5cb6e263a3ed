"""The operations that build a graph on the GPU. ops.py describes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array, Metric
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_count, check_numbers
from .. import ops

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Edges


def view_edges(call: Call, edges: Array) -> Edges:
    count, degree = edges.shape
    return call.native.Edges(data=call.runtime.pointer(edges), count=count, degree=degree)


@ops.keep_neighbors.on_gpu
def keep_neighbors(backend: GpuBackend, neighbors: Array, rows: np.ndarray, found: Array) -> None:
    check_numbers(rows, len(neighbors))
    call = Call(backend.runtime)
    call.native.keep_neighbors(
        view_edges(call, neighbors),
        rows=call.upload(rows, np.int32),
        found=call.runtime.pointer(found),
        count=len(rows),
        stream=call.stream,
    )


@ops.splice.on_gpu
def splice(
    backend: GpuBackend, neighbors: Array, members: np.ndarray, adjacency: Array, n_kept: int
) -> None:
    check_numbers(members, len(neighbors))
    call = Call(backend.runtime)
    call.native.splice_edges(
        to=view_edges(call, neighbors),
        members=call.upload(members, np.int32),
        subgraph=view_edges(call, adjacency),
        n_kept=n_kept,
        stream=call.stream,
    )


@ops.descend.on_gpu
def descend(backend: GpuBackend, vectors: Array, metric: Metric, neighbors: Array) -> Array:
    call = Call(backend.runtime)
    result = call.runtime.empty(neighbors.shape, np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, result)
    rows = call.view(vectors, metric)
    workspace = call.allocate(call.native.descend_bytes(source))
    call.native.descend(
        rows, metric=metric.name, from_=source, to=target, workspace=workspace, stream=call.stream
    )
    return result


@ops.prune_graph.on_gpu
def prune_graph(backend: GpuBackend, neighbors: Array, degree: int) -> Array:
    call = Call(backend.runtime)
    edges = call.runtime.empty((len(neighbors), degree), np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, edges)
    workspace = call.allocate(call.native.prune_graph_bytes(target, n_old=0))
    call.native.prune_graph(from_=source, to=target, workspace=workspace, stream=call.stream)
    return edges


@ops.extend_graph.on_gpu
def extend_graph(
    backend: GpuBackend, vectors: Array, metric: Metric, edges: Array, neighbors: Array
) -> Array:
    call = Call(backend.runtime)
    check_count(neighbors.size)
    wide = view_edges(call, neighbors)
    new = wide._replace(data=call.allocate(neighbors.size, np.int32))
    call.native.narrow(from_=wide.data, to=new.data, count=neighbors.size, stream=call.stream)
    result = call.runtime.empty((len(vectors), edges.shape[1]), np.int32)
    old, target = view_edges(call, edges), view_edges(call, result)
    rows = call.view(vectors, metric)
    workspace = call.allocate(call.native.prune_graph_bytes(target, n_old=old.count))
    call.native.extend_graph(
        rows,
        metric=metric.name,
        old=old,
        from_=new,
        to=target,
        workspace=workspace,
        stream=call.stream,
    )
    return result


@ops.unreachable.on_gpu
def unreachable(backend: GpuBackend, edges: Array, entries: np.ndarray) -> np.ndarray:
    check_numbers(entries, len(edges))
    call = Call(backend.runtime)
    runtime, count, entries = call.runtime, len(edges), np.unique(entries)
    queue, reached = runtime.empty((count + 1, 1), np.int32), runtime.empty(count, np.int32)
    queue[: len(entries)] = runtime.upload(entries[:, None], np.int32)
    found = call.native.mark_reachable(
        view_edges(call, edges),
        n_entries=len(entries),
        queue=runtime.pointer(queue),
        reached=runtime.pointer(reached),
        stream=call.stream,
    )
    return np.flatnonzero(runtime.download(reached) == 0 if found < count else [])
