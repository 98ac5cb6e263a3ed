"""Improving a k-NN graph, and pruning it to the edges of a graph index.

`Backend.descend` and `Backend.prune_graph` define the results. A line that is short of rows is
padded with its own row, which no result may hold.
"""

from __future__ import annotations

import numpy as np

from ..protocol import Metric
from .extension import native
from .parallel import Workers, gather_work, pass_work, slices

# NN-descent reads this much of the lines of this many neighbours, and of as many reverse ones.
_DESCENT_PLACES = 16
_DESCENT_SOURCES = 8

# Short enough for Ctrl-C, and long enough to pay for a task's table of all the rows.
_TILE_ROWS = 2048


def descend(
    vectors: np.ndarray, metric: Metric, neighbors: np.ndarray, workers: Workers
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
        workers.map(improve, slices(len(own), _TILE_ROWS), work)
    return result


def prune(neighbors: np.ndarray, degree: int, workers: Workers) -> np.ndarray:
    n_rows, width = neighbors.shape
    if degree > width:
        raise ValueError(f"Lines of {width} rows cannot be pruned to degree {degree}.")
    own, edges = _own_rows(neighbors), np.empty((n_rows, degree), np.int32)
    if degree == 0:
        return edges
    tiles = slices(n_rows, _TILE_ROWS)

    def keep_direct_edges(tile: slice) -> None:
        detours = np.empty(neighbors[tile].shape, np.uint16)
        native.count_detours(neighbors, tile.start, detours)
        places = np.argsort(detours, axis=1, kind="stable")[:, :degree]
        edges[tile] = np.take_along_axis(neighbors[tile], places, axis=1)

    workers.map(keep_direct_edges, tiles, pass_work(neighbors.size, width))
    reverse = _reverse_edges(edges, degree // 2)

    def add_reverse_edges(tile: slice) -> None:
        best, rest = np.hsplit(edges[tile], [degree - degree // 2])
        lines = np.hstack([own[tile, None], best, reverse[tile], rest])
        edges[tile] = _first_distinct(lines, 1 + degree)[:, 1:]

    workers.map(add_reverse_edges, tiles, 16 * pass_work(n_rows, degree))
    return edges


def unreachable(edges: np.ndarray, entries: np.ndarray) -> np.ndarray:
    reached = np.zeros(len(edges), np.uint8)
    native.reach(edges, as_row_numbers(entries, len(edges)), reached)
    return np.flatnonzero(reached == 0)


def as_row_numbers(rows: np.ndarray, n_rows: int) -> np.ndarray:
    """Return an int32 copy. The cast could otherwise wrap a bad number into the range."""
    if rows.size and not 0 <= rows.min() <= rows.max() < n_rows:
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are not all in a graph of {n_rows}.")
    return rows.astype(np.int32)


def without_own(found: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Mark all of each answer but its entry of ``rows`` or, if that is absent, but its last."""
    keep = found != rows[:, None]
    keep[keep.all(axis=1), -1] = False
    return keep


def _own_rows(graph: np.ndarray) -> np.ndarray:
    return np.arange(len(graph), dtype=np.int32)


def _reverse_edges(edges: np.ndarray, count: int) -> np.ndarray:
    """Return each row's first ``count`` reverse edges, dealing them out one place at a time."""
    reverse = _own_rows(edges)[:, None].repeat(count, axis=1)
    filled = np.zeros(len(edges), np.int64)
    for column in edges.T:
        sources = np.flatnonzero(filled[column] < count)
        targets = column[sources].astype(np.int64)
        hashes = (0x9E3779B1 * sources + 0x85EBCA77 * targets) % 2**32 >> 22
        order = np.argsort(targets << 10 | hashes, kind="stable")
        sources, targets = sources[order], targets[order]
        arrivals = np.bincount(targets, minlength=len(edges))
        slots = (filled - (np.cumsum(arrivals) - arrivals))[targets] + np.arange(len(targets))
        fits = slots < count
        reverse[targets[fits], slots[fits]] = sources[fits]
        filled += arrivals
    return reverse


def _first_distinct(lines: np.ndarray, count: int) -> np.ndarray:
    """Return the first ``count`` distinct values of each line, which must have that many."""
    order = np.argsort(lines, axis=1, kind="stable")
    ordered = np.take_along_axis(lines, order, axis=1)
    repeated = np.zeros(lines.shape, bool)
    np.put_along_axis(repeated, order[:, 1:], ordered[:, 1:] == ordered[:, :-1], axis=1)
    places = np.argsort(repeated, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(lines, places, axis=1)
