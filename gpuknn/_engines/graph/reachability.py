"""Gives every row of a graph a path from an entry. Only rows that lack one come to the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_matrix

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from .ops import unreachable


class _Stranded(NamedTuple):
    """The rows that no path from an entry leads to."""

    rows: np.ndarray
    adjacency: np.ndarray
    """Their edges."""
    exits: np.ndarray
    """The first reachable row among each one's edges, or -1."""
    links: Any
    """The edges of those with no exit, as a sparse matrix over their places in ``rows``."""


def connect(backend: Backend, edges: Array, entries: np.ndarray) -> np.ndarray:
    """Change a few edges so that every row is reachable from the entries that this returns."""
    stranded = _find_stranded(backend, edges, entries)
    if stranded is not None and len(closed := _one_of_each_closed_group(stranded)):
        entries = np.union1d(entries, closed)
        stranded = _find_stranded(backend, edges, entries)
    if stranded is not None:
        _chain_in(backend, edges, stranded.rows, stranded.adjacency, _nearest_exits(stranded))
    return entries


def _find_stranded(backend: Backend, edges: Array, entries: np.ndarray) -> _Stranded | None:
    rows = unreachable(backend, edges, entries)
    if not len(rows):
        return None
    adjacency = backend.to_numpy(backend.take(edges, rows))
    is_stranded = np.zeros(len(edges), bool)
    is_stranded[rows] = True
    firsts = adjacency[np.arange(len(rows)), is_stranded[adjacency].argmin(axis=1)]
    is_inner = is_stranded[firsts]
    targets = rows.searchsorted(adjacency[is_inner].ravel())
    starts = np.concatenate([[0], is_inner.cumsum() * adjacency.shape[1]])
    links = csr_matrix((np.ones(len(targets)), targets, starts), shape=(len(rows), len(rows)))
    return _Stranded(rows, adjacency, np.where(is_inner, -1, firsts), links)


def _one_of_each_closed_group(stranded: _Stranded) -> np.ndarray:
    """Return a row of each strongly connected component that no edge leaves."""
    count, groups = csgraph.connected_components(stranded.links, connection="strong")
    sources, targets = (groups[ends] for ends in stranded.links.nonzero())
    is_closed = np.ones(count, bool)
    is_closed[sources[sources != targets]] = False
    is_closed[groups[stranded.exits >= 0]] = False
    return stranded.rows[np.unique(groups, return_index=True)[1][is_closed]]


def _nearest_exits(stranded: _Stranded) -> np.ndarray:
    """Return the reachable row that is the fewest edges from each. No group may be closed."""
    if not stranded.links.nnz:
        return stranded.exits
    outer = np.flatnonzero(stranded.exits >= 0)
    *_, nearest = csgraph.dijkstra(
        stranded.links.T, indices=outer, return_predecessors=True, min_only=True
    )
    return stranded.exits[nearest]


def _chain_in(
    backend: Backend, edges: Array, rows: np.ndarray, adjacency: np.ndarray, anchors: np.ndarray
) -> None:
    """Turn each anchor's last edge into a path through its rows, by way of their last edges.

    The path ends where the edge did, so no row that was reachable is cut off.
    """
    order = np.argsort(anchors, kind="stable")
    rows, adjacency = rows[order], adjacency[order]
    anchors, firsts = np.unique(anchors[order], return_index=True)
    anchor_edges = backend.to_numpy(backend.take(edges, anchors))

    targets = np.roll(rows, -1)
    targets[np.roll(firsts, -1) - 1] = anchor_edges[:, -1]
    anchor_edges[:, -1] = rows[firsts]
    lacking = ~(adjacency == targets[:, None]).any(axis=1)
    adjacency[lacking, -1] = targets[lacking]
    backend.put(edges, np.concatenate([anchors, rows]), np.concatenate([anchor_edges, adjacency]))
