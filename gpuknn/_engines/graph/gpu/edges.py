"""The operations that build a graph on the GPU. ops.py describes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.pulse import pulse
from ...._core.base.types import Array, Metric
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, check_count, check_numbers
from .. import ops

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Edges, RowRange

_STEP_READS = 2**34
"""The values that a step reads, in about 0.2 s on an H100."""
_ATOMIC_READS = 64
"""That take as long as an atomic at a random address."""
_DESCENT_READS = 128
"""The rows that NN-descent measures for a usual one."""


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
    """A row reads only the first few edges of others, so a copy of those lets it work in place."""
    call = Call(backend.runtime)
    native, graph, rows = call.native, view_edges(call, neighbors), call.view(vectors, metric)
    if not neighbors.size:
        return neighbors
    heads = graph._replace(degree=min(graph.degree, native.kDescentPlaces))
    heads = heads._replace(data=call.allocate(heads.count * heads.degree, np.int32))
    native.copy_heads(from_=graph, to=heads, stream=call.stream)
    workspace = _reversed(call, heads)
    for some in _ranges(call, graph.count, _DESCENT_READS * vectors.shape[1], 2, 3):
        native.descend(
            rows,
            metric=metric.name,
            heads=heads,
            neighbors=graph,
            rows=some,
            workspace=workspace,
            stream=call.stream,
        )
    return neighbors


@ops.direct_edges.on_gpu
def direct_edges(backend: GpuBackend, neighbors: Array, degree: int) -> Array:
    call = Call(backend.runtime)
    edges = call.runtime.empty((len(neighbors), degree), np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, edges)
    for some in _ranges(call, source.count if degree else 0, source.degree**2):
        call.native.keep_direct_edges(from_=source, to=target, rows=some, stream=call.stream)
    return edges


@ops.add_reverse_edges.on_gpu
def add_reverse_edges(backend: GpuBackend, edges: Array) -> None:
    call = Call(backend.runtime)
    graph = view_edges(call, edges)
    workspace = _reversed(call, graph)
    for some in _ranges(call, graph.count, _ATOMIC_READS * graph.degree, 2, 3):
        call.native.add_reverse_edges(graph, some, workspace=workspace, stream=call.stream)


def _reversed(call: Call, edges: Edges) -> int:
    """Return a workspace with the reverse of these edges. That takes two passes."""
    workspace = call.allocate(call.native.reversed_bytes(edges, n_old=0))
    for turn, step in enumerate((call.native.count_reversed, call.native.fill_reversed)):
        for some in _ranges(call, edges.count, _ATOMIC_READS * edges.degree, turn, 3):
            step(edges, some, workspace=workspace, stream=call.stream)
    return workspace


def _ranges(
    call: Call, count: int, row_reads: int, turn: int = 0, n_turns: int = 1
) -> Iterator[RowRange]:
    """Cut one of an operation's passes over the rows into steps that Ctrl-C can come between."""
    size = max(1, _STEP_READS // max(row_reads, 1))
    for first in range(0, count, size):
        yield call.native.RowRange(first=first, count=min(size, count - first))
        if size < count:
            call.native.wait_for(call.stream)
            pulse((turn + min(first + size, count) / count) / n_turns)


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
    workspace = call.allocate(call.native.reversed_bytes(target, n_old=old.count))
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
