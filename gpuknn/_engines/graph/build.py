"""Builds a graph index: a k-NN graph, pruned to a fixed degree and made searchable throughout."""

from __future__ import annotations

import numpy as np

from ..._core.base.progress import Stage
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.sampling import RowSampler
from .compression import choose_compression
from .entries import GraphParts, enter_lost_clusters, even_entries
from .footprint import Footprint
from .knn_graph import knn_graph
from .layers import spread_over_layers
from .ops import Compression, Graph, add_reverse_edges, direct_edges, make_graph, splice
from .parts import overlapping_parts
from .reachability import connect


def build_graph(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    footprint: Footprint,
    part_size: int,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> tuple[Graph, GraphParts]:
    """Build over rows that the graph keeps, ``part_size`` at a time.

    They may be from `Backend.host_empty`. Raises `BadValueError` if they are not finite.
    """
    n_rows, (degree, intermediate_degree, _, kind) = len(vectors), footprint.recipe

    def choose(neighbors: Array) -> Compression:
        return choose_compression(backend, vectors, metric, kind, neighbors, sampler, random_state)

    if not degree:
        edges = backend.empty((1, 0), np.int32)
        compression = choose(edges)
    elif part_size >= n_rows:
        rows = backend.asarray(vectors, vectors.dtype)
        steps = _Steps(backend, rows, metric, footprint, sampler, random_state)
        compression, edges = choose(steps.neighbors), steps.pruned()
        del rows, steps
    else:
        edges = backend.empty((n_rows, degree), np.int32)
        sizes = part_size, intermediate_degree + 1
        parts = overlapping_parts(backend, vectors, metric, *sizes, sampler, random_state)
        for members, n_own in parts:
            rows, within = backend.take(vectors, members), RowSampler(len(members), random_state)
            found = _Steps(backend, rows, metric, footprint, within, random_state).pruned()
            splice(backend, edges, members, found[:n_own], 0)
            del rows, found  # The next part needs their room.
        compression = choose(edges)
    entries = even_entries(n_rows, sampler)
    return make_searchable(backend, GraphParts(vectors, edges, entries, compression), sampler)


class _Steps:
    """The k-NN graph of some resident rows, on its way to be pruned."""

    def __init__(
        self,
        backend: Backend,
        rows: Array,
        metric: Metric,
        footprint: Footprint,
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> None:
        self._backend, self._rows, self._metric = backend, rows, metric
        self._degree, width, algo, _ = footprint.recipe
        self._how = algo, sampler, random_state
        spare = footprint.spare(backend, len(rows))
        # Under inner product too, the edges are by the metric: euclidean ones lose far more recall.
        self.neighbors = knn_graph(backend, rows, metric, width, *self._how, spare)

    def pruned(self) -> Array:
        """Return the edges. The k-NN graph is freed, to make room for reversing them."""
        spread_over_layers(self._backend, self._rows, self._metric, self.neighbors, *self._how)
        with Stage("pruning"):
            edges = direct_edges(self._backend, self.neighbors, self._degree)
        del self.neighbors
        with Stage("reversing edges"):
            add_reverse_edges(self._backend, edges)
        return edges


def make_searchable(
    backend: Backend, parts: GraphParts, sampler: RowSampler, first: int = 0
) -> tuple[Graph, GraphParts]:
    """Add entries and change edges until every cluster is found and every row reached.

    Clusters are looked for among the rows from ``first`` on, which ``split`` is over.
    """
    graph = make_graph(backend, *parts)
    if len(parts.entries) == len(parts.vectors):
        return graph, parts
    with Stage("connecting"):
        entries = enter_lost_clusters(backend, graph, parts, sampler, first)
        entries = connect(backend, parts.edges, entries)
    if len(entries) > len(parts.entries):
        graph = graph.with_entries(entries)
    return graph, parts._replace(entries=entries)
