"""HDBSCAN on the host: from a spanning tree to a hierarchy, and from that to flat clusters."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from .extension import native

LINKAGE = np.dtype(
    [("left_node", np.intp), ("right_node", np.intp), ("value", "f8"), ("cluster_size", np.intp)]
)
"""A merge, as scikit-learn stores it. The columns are those of SciPy's linkage matrix."""
_ROOT, _NOISE = 0, -1


def linkage_of(
    left: np.ndarray, right: np.ndarray, heights: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the merges that have these columns."""
    return unstructured_to_structured(np.column_stack([left, right, heights, sizes]), LINKAGE)


def single_linkage(sources: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the merges of a spanning tree, whatever the order of its edges.

    As after Prim's method, the left side of each is the one towards row 0, which decides how
    clusters are numbered. Edges of one weight go outwards from there, and so split nothing apart.
    """
    n = len(weights) + 1
    graph = coo_array((np.ones(n - 1), (sources, targets)), shape=(n, n)).tocsr()
    outwards, parents = breadth_first_order(graph, 0, directed=False)
    heights = np.empty(n)
    heights[np.where(parents[sources] == targets, sources, targets)] = weights
    order = outwards[1:][np.argsort(heights[outwards[1:]], kind="stable")]
    left, right = parents[order].astype(np.int64), order.astype(np.int64)
    sizes = np.ones(2 * n - 1, np.int64)
    native.merge_edges(left, right, sizes, np.arange(2 * n - 1, dtype=np.int64))
    return linkage_of(left, right, heights[order], sizes[n:])


def with_outliers(linkage: np.ndarray, is_finite: np.ndarray) -> np.ndarray:
    """Return the merges for all the rows, in which the others join last, from infinitely far."""
    n, n_merges, others = len(is_finite), len(linkage), np.flatnonzero(~is_finite)
    nodes = np.concatenate([np.flatnonzero(is_finite), n + np.arange(n_merges)])
    merges = np.resize(linkage, n - 1)
    first, last, steps = merges[:n_merges], merges[n_merges:], np.arange(len(others))
    for side in ("left_node", "right_node"):
        first[side] = nodes[first[side]]
    last["left_node"], last["right_node"] = others, nodes[-1] + steps
    last["value"], last["cluster_size"] = np.inf, n_merges + 2 + steps
    return merges


class Selection(NamedTuple):
    """HDBSCAN's parameters that choose among the clusters."""

    min_size: int
    max_size: int | None
    method: str
    epsilon: float
    allows_root: bool


class _Condensed(NamedTuple):
    """A level is the inverse of a distance. A cluster comes after its parent."""

    homes: np.ndarray
    """The last cluster that each row is in."""
    exits: np.ndarray
    """The level at which it leaves that."""
    parents: np.ndarray
    births: np.ndarray
    sizes: np.ndarray

    def stabilities(self) -> np.ndarray:
        count, parents = len(self.parents), self.parents[1:]
        with np.errstate(invalid="ignore"):  # Copies of a row are born and leave at infinity.
            of_rows = self.exits - self.births[self.homes]
            of_children = (self.births[1:] - self.births[parents]) * self.sizes[1:]
        return np.bincount(self.homes, of_rows, count) + np.bincount(parents, of_children, count)

    def deaths(self) -> np.ndarray:
        deaths = np.zeros(len(self.parents))
        np.maximum.at(deaths, self.homes, self.exits)
        np.maximum.at(deaths, self.parents[1:], self.births[1:])
        return deaths


def flat_clusters(linkage: np.ndarray, selection: Selection) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's label, and the strength with which it belongs there."""
    tree = _condense(linkage, selection.min_size)
    parents = tree.parents.tolist()
    if selection.method == "eom":
        chosen = _by_excess_of_mass(tree, selection)
    else:
        chosen = np.bincount(tree.parents, minlength=len(parents)) == 0
    owners = _highest(chosen, parents)
    if selection.epsilon:
        owners = _highest(_coarsened(np.unique(owners[owners != _NOISE]), tree, selection), parents)

    homes = owners[tree.homes]
    deaths = tree.deaths()[homes]
    if owners[_ROOT] == _ROOT:  # It would take every row, so it keeps only those that stay.
        homes[tree.exits < (1 / selection.epsilon if selection.epsilon else deaths)] = _NOISE
    numbers = np.cumsum(owners == np.arange(len(owners))) - 1
    labels = np.where(homes == _NOISE, _NOISE, numbers[homes])
    strengths = np.ones(len(homes))
    np.divide(tree.exits, deaths, out=strengths, where=tree.exits < deaths)
    strengths[homes == _NOISE] = 0
    return labels, strengths


def _condense(linkage: np.ndarray, min_size: int) -> _Condensed:
    n = len(linkage) + 1
    children = np.stack([linkage["left_node"], linkage["right_node"]], 1, dtype=np.int64)
    sizes = np.concatenate([np.ones(n, np.int64), linkage["cluster_size"]])
    clusters, levels = np.empty(2 * n - 1, np.int64), np.empty(2 * n - 1)
    firsts, queue = np.empty((2, n), np.int64)
    heights = np.ascontiguousarray(linkage["value"])
    count = native.condense(
        children, heights, sizes, min(min_size, n), clusters, levels, firsts, queue
    )
    firsts, above = firsts[:count], np.full(2 * n - 1, 2 * n - 2)
    above[children] = np.arange(n, 2 * n - 1)[:, None]
    return _Condensed(
        clusters[:n], levels[:n], clusters[above[firsts]], levels[firsts], sizes[firsts]
    )


def _by_excess_of_mass(tree: _Condensed, selection: Selection) -> np.ndarray:
    """Mark the clusters that are at least as stable as the best of their descendants."""
    parents, sizes, own = tree.parents.tolist(), tree.sizes.tolist(), tree.stabilities().tolist()
    sizes[_ROOT] = sum(sizes[1:3])  # scikit-learn counts only the rows of its two children.
    below, chosen = [0.0] * len(own), np.zeros(len(own), bool)
    max_size = selection.max_size or len(tree.homes)
    for cluster in reversed(range(not selection.allows_root, len(own))):
        chosen[cluster] = wins = not (below[cluster] > own[cluster] or sizes[cluster] > max_size)
        below[parents[cluster]] += own[cluster] if wins else below[cluster]
    return chosen


def _coarsened(clusters: np.ndarray, tree: _Condensed, selection: Selection) -> np.ndarray:
    """Mark these clusters, but in place of one born under epsilon, an ancestor born above it."""
    with np.errstate(divide="ignore"):
        heights = 1 / tree.births
    is_high, ancestors = (heights > selection.epsilon).tolist(), [_ROOT]
    for cluster, parent in enumerate(tree.parents[1:].tolist(), 1):
        if parent == _ROOT and not selection.allows_root:
            ancestors.append(cluster)
        else:
            ancestors.append(parent if is_high[parent] else ancestors[parent])
    chosen = np.zeros(len(heights), bool)
    chosen[np.where(heights < selection.epsilon, ancestors, np.arange(len(heights)))[clusters]] = (
        True
    )
    return chosen


def _highest(chosen: np.ndarray, parents: list[int]) -> np.ndarray:
    """Return the highest chosen one among each cluster and its ancestors, or else noise."""
    owners = np.where(chosen, np.arange(len(chosen)), _NOISE).tolist()
    for cluster, parent in enumerate(parents):
        if owners[parent] != _NOISE:
            owners[cluster] = owners[parent]
    return np.array(owners)
