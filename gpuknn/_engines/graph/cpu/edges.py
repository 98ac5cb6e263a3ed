"""Improving a k-NN graph, pruning it to the edges of a graph index, and adding rows to those.

ops.py defines the results. An adjacency list that is short of rows is padded with its own row,
which no result may hold.
"""

from __future__ import annotations

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.parallel import Workers, checkpoint, gather_work, pass_work, slices
from ...index import without_own
from .. import ops
from .extension import native

# NN-descent reads this much of the edges of this many neighbours, and of as many reverse ones.
_DESCENT_PLACES = 16
_DESCENT_SOURCES = 8

# Short enough for Ctrl-C, and long enough to pay for a task's table of all the rows.
_TILE_ROWS = 2048
_MAX_TILE_WORK = 5 * 10**9
_TILE_VALUES = 1 << 22


@ops.descend.on_cpu
def descend(
    backend: CpuBackend, vectors: np.ndarray, metric: Metric, neighbors: np.ndarray
) -> np.ndarray:
    heads = neighbors[:, :_DESCENT_PLACES]
    reverse = _reverse_edges(heads, _DESCENT_PLACES)
    own, result = _own_rows(neighbors), np.empty_like(neighbors)

    def improve(tile: slice) -> None:
        sources = np.hstack([heads[tile, :_DESCENT_SOURCES], reverse[tile, :_DESCENT_SOURCES]])
        onward = heads[sources].reshape(len(sources), -1)
        candidates = np.hstack([neighbors[tile], reverse[tile], onward])
        queries = vectors[tile].astype(np.float64, copy=False)
        native.rank(vectors, metric.name, candidates, queries, own[tile], result[tile])

    n_candidates = neighbors.shape[1] + 2 * _DESCENT_SOURCES * _DESCENT_PLACES
    work = gather_work(len(own) * n_candidates, vectors.shape[1])
    if neighbors.size:
        Workers(backend.n_threads).map(improve, _tiles(len(own), work), work)
    return result


@ops.direct_edges.on_cpu
def direct_edges(backend: CpuBackend, neighbors: np.ndarray, degree: int) -> np.ndarray:
    return _direct_edges(neighbors, 0, degree, Workers(backend.n_threads))


@ops.add_reverse_edges.on_cpu
def add_reverse_edges(backend: CpuBackend, edges: np.ndarray) -> None:
    reverse = _reverse_edges(edges, edges.shape[1] // 2)
    _add_reverse_edges(edges, reverse, 0, Workers(backend.n_threads))


@ops.extend_graph.on_cpu
def extend_graph(
    backend: CpuBackend,
    vectors: np.ndarray,
    metric: Metric,
    edges: np.ndarray,
    neighbors: np.ndarray,
) -> np.ndarray:
    workers = Workers(backend.n_threads)
    n_old, degree = edges.shape
    kept = _direct_edges(_all_neighbors(edges, neighbors), n_old, degree, workers)
    reverse = _reverse_edges(kept, degree, n_old)
    _add_reverse_edges(kept, reverse[n_old:, : degree // 2], n_old, workers)
    result, half = np.vstack([edges, kept]), degree - degree // 2
    heads = result[:, :half].copy()
    changed = np.flatnonzero(reverse[:n_old, 0] >= n_old).astype(np.int32)

    def choose(tile: slice) -> None:
        rows = changed[tile]
        choices = np.hstack([edges[rows], reverse[rows]])
        choices = np.ascontiguousarray(choices[:, (choices != rows[:, None]).any(axis=0)])
        nearest = np.empty_like(choices)  # Padded with -1.
        native.rank(vectors, metric.name, choices, vectors[rows].astype(np.float64), rows, nearest)
        rest = nearest[:, half:]
        returns = heads[rest] == rows[:, None, None]
        places = np.where(returns.any(axis=2) & (rest >= 0), returns.argmax(axis=2), half)
        first = np.argsort(places, axis=1, kind="stable")[:, : degree // 2]
        result[rows] = np.hstack([nearest[:, :half], np.take_along_axis(rest, first, axis=1)])

    work = gather_work(len(changed) * degree, vectors.shape[1])
    workers.map(choose, slices(len(changed), max(1, _TILE_VALUES // degree**2)), work)
    return result


@ops.unreachable.on_cpu
def unreachable(backend: CpuBackend, edges: np.ndarray, entries: np.ndarray) -> np.ndarray:
    reached = np.zeros(len(edges), np.uint8)
    native.reach(edges, as_row_numbers(entries, len(edges)), reached)
    return np.flatnonzero(reached == 0)


def as_row_numbers(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Return an int32 copy. The cast could otherwise wrap a bad number into the range."""
    if rows.size and not 0 <= rows.min() <= rows.max() < n_rows:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are not all in a graph of {n_rows}.")
    return rows.astype(np.int32)


def _tiles(n_rows: int, work: int) -> list[slice]:
    return slices(n_rows, max(1, min(_TILE_ROWS, _MAX_TILE_WORK * n_rows // max(work, 1))))


def _own_rows(graph: np.ndarray) -> np.ndarray:
    return np.arange(len(graph), dtype=np.int32)


def _all_neighbors(edges: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the old rows' edges and then the new. Only those that a new row lists are filled."""
    (n_old, degree), width = edges.shape, neighbors.shape[1]
    adjacency = np.empty((n_old + len(neighbors), max(width, degree)), np.int32)
    listed = np.flatnonzero(np.bincount(neighbors.ravel())[:n_old])
    adjacency[listed, :degree], adjacency[listed, degree:] = edges[listed], listed[:, None]
    adjacency[n_old:] = neighbors
    return adjacency


def _direct_edges(adjacency: np.ndarray, first: int, degree: int, workers: Workers) -> np.ndarray:
    """Return the edges with the fewest detours, for the rows from ``first`` on."""
    neighbors, width = adjacency[first:], adjacency.shape[1]
    if degree > width:
        raise ValueError(f"Lists of {width} neighbours cannot be pruned to degree {degree}.")
    edges = np.empty((len(neighbors), degree), np.int32)

    def keep(tile: slice) -> None:
        detours = np.empty(neighbors[tile].shape, np.uint16)
        native.count_detours(adjacency, first + tile.start, detours)
        places = np.argsort(detours, axis=1, kind="stable")[:, :degree]
        edges[tile] = np.take_along_axis(neighbors[tile], places, axis=1)

    if degree:
        work = pass_work(neighbors.size, width)
        workers.map(keep, _tiles(len(edges), work), work)
    return edges


def _add_reverse_edges(
    edges: np.ndarray, reverse: np.ndarray, first: int, workers: Workers
) -> None:
    """Put reverse edges in the second half of the edges of the rows from ``first`` on."""
    own, degree = first + _own_rows(edges), edges.shape[1]

    def add(tile: slice) -> None:
        best, rest = np.hsplit(edges[tile], [degree - degree // 2])
        adjacency = np.hstack([own[tile, None], best, reverse[tile], rest])
        edges[tile] = _first_distinct(adjacency, 1 + degree)[:, 1:]

    workers.map(add, slices(len(edges), _TILE_ROWS), 16 * pass_work(len(edges), degree))


def _reverse_edges(edges: np.ndarray, count: int, first: int = 0) -> np.ndarray:
    """Return each row's first ``count`` reverse edges.

    ``edges`` are those of the rows from ``first`` on, and are dealt out one place at a time.
    """
    n_rows = first + len(edges)
    reverse = np.arange(n_rows, dtype=np.int32)[:, None].repeat(count, axis=1)
    filled = np.zeros(n_rows, np.int64)
    for column in edges.T:
        checkpoint()
        is_wanted = filled[column] < count
        sources, targets = first + np.flatnonzero(is_wanted), column[is_wanted].astype(np.int64)
        hashes = (0x9E3779B1 * sources + 0x85EBCA77 * targets) % 2**32 >> 22
        order = np.argsort(targets << 10 | hashes, kind="stable")
        sources, targets = sources[order], targets[order]
        arrivals = np.bincount(targets, minlength=n_rows)
        slots = (filled - (np.cumsum(arrivals) - arrivals))[targets] + np.arange(len(targets))
        fits = slots < count
        reverse[targets[fits], slots[fits]] = sources[fits]
        filled += arrivals
    return reverse


def _first_distinct(adjacency: np.ndarray, count: int) -> np.ndarray:
    """Return the first ``count`` distinct values of each row, which must have that many."""
    order = np.argsort(adjacency, axis=1, kind="stable")
    ordered = np.take_along_axis(adjacency, order, axis=1)
    repeated = np.zeros(adjacency.shape, bool)
    np.put_along_axis(repeated, order[:, 1:], ordered[:, 1:] == ordered[:, :-1], axis=1)
    places = np.argsort(repeated, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(adjacency, places, axis=1)


@ops.keep_neighbors.on_cpu
def keep_neighbors(
    backend: CpuBackend, neighbors: np.ndarray, rows: np.ndarray, found: np.ndarray
) -> None:
    neighbors[rows] = without_own(found, found, rows)[1]


@ops.splice.on_cpu
def splice(
    backend: CpuBackend,
    neighbors: np.ndarray,
    members: np.ndarray,
    adjacency: np.ndarray,
    n_kept: int,
) -> None:
    width = neighbors.shape[1]
    for tile in slices(len(adjacency), max(1, _TILE_VALUES // (width * max(n_kept, 1)))):
        rows, offered = members[: len(adjacency)][tile], members[adjacency[tile]]
        is_kept = (offered[:, None] == neighbors[rows, :n_kept, None]).any(axis=1)
        order = is_kept.argsort(axis=1, kind="stable")[:, : width - n_kept]
        neighbors[rows, n_kept:] = np.take_along_axis(offered, order, axis=1)
