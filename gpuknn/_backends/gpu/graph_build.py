"""The operations that build a graph on the GPU. `Backend` describes them."""

from __future__ import annotations

import numpy as np

from ..protocol import Array, Metric
from .call import Call, check_count
from .views import METRIC_CODES, EdgesView


def view_edges(call: Call, edges: Array) -> EdgesView:
    return EdgesView(call.runtime.pointer(edges), *edges.shape)


def put(call: Call, array: Array, rows: np.ndarray, values: Array) -> None:
    """Items of 8 bytes are copied as two of 4."""
    pointer, words = call.runtime.pointer, array.shape[1] * array.itemsize // 4
    target, lines = (EdgesView(pointer(each), len(each), words) for each in (array, values))
    call.native.put_lines(target, call.upload(rows, np.int32), lines, call.stream)


def keep_neighbors(call: Call, neighbors: Array, rows: np.ndarray, found: Array) -> None:
    lines = call.upload(rows, np.int32), call.runtime.pointer(found), len(rows)
    call.native.keep_neighbors(view_edges(call, neighbors), *lines, call.stream)


def splice(call: Call, neighbors: Array, members: np.ndarray, lines: Array, n_kept: int) -> None:
    source = call.upload(members, np.int32), view_edges(call, lines), n_kept
    call.native.splice_lines(view_edges(call, neighbors), *source, call.stream)


def descend(call: Call, vectors: Array, metric: Metric, neighbors: Array) -> Array:
    result = call.runtime.empty(neighbors.shape, np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, result)
    rows = call.view(vectors, metric), METRIC_CODES[metric.name]
    workspace = call.allocate(call.native.descend_bytes(source))
    call.native.descend(*rows, source, target, workspace, call.stream)
    return result


def prune(call: Call, neighbors: Array, degree: int) -> Array:
    edges = call.runtime.empty((len(neighbors), degree), np.int32)
    source, target = view_edges(call, neighbors), view_edges(call, edges)
    workspace = call.allocate(call.native.prune_graph_bytes(target, 0))
    call.native.prune_graph(source, target, workspace, call.stream)
    return edges


def extend(call: Call, vectors: Array, metric: Metric, edges: Array, neighbors: Array) -> Array:
    check_count(neighbors.size)
    lines = EdgesView(call.allocate(neighbors.size, np.int32), *neighbors.shape)
    call.native.narrow(call.runtime.pointer(neighbors), lines.data, neighbors.size, call.stream)
    result = call.runtime.empty((len(vectors), edges.shape[1]), np.int32)
    old, target = view_edges(call, edges), view_edges(call, result)
    rows = call.view(vectors, metric), METRIC_CODES[metric.name]
    workspace = call.allocate(call.native.prune_graph_bytes(target, old.size))
    call.native.extend_graph(*rows, old, lines, target, workspace, call.stream)
    return result


def unreachable(call: Call, edges: Array, entries: np.ndarray) -> np.ndarray:
    runtime, count, entries = call.runtime, len(edges), np.unique(entries)
    queue, reached = runtime.empty((count + 1, 1), np.int32), runtime.empty(count, np.int32)
    queue[: len(entries)] = runtime.upload(entries[:, None], np.int32)
    arrays = runtime.pointer(queue), runtime.pointer(reached)
    found = call.native.mark_reachable(view_edges(call, edges), len(entries), *arrays, call.stream)
    return np.flatnonzero(runtime.download(reached) == 0 if found < count else [])
