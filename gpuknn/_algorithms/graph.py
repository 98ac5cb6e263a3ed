"""Builds a graph index: a k-NN graph, pruned to a fixed degree and made searchable throughout."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from .._backends.protocol import Array, Backend, Compression, Graph, Metric
from .compression import choose_compression
from .entries import enter_lost_clusters, even_entries
from .knn_graph import BuildAlgo, knn_graph
from .reachability import connect
from .sampling import Split


class Recipe(NamedTuple):
    """How to build. The degrees are below the row count, and so 0 for a single row."""

    degree: int
    intermediate_degree: int
    algo: BuildAlgo
    compression: Literal["auto", "fp16", "int8", "pq"] | None


class GraphParts(NamedTuple):
    """The arguments of `Backend.graph`, which are all that an index needs to keep."""

    vectors: Array
    edges: Array
    entries: np.ndarray
    compression: Compression


def build_graph(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    recipe: Recipe,
    split: Split,
    random_state: np.random.RandomState,
) -> tuple[Graph, GraphParts]:
    """Build over rows that the graph keeps. Raises `BadValueError` if they are not finite."""
    degree, intermediate_degree, algo, kind = recipe
    if degree:
        edges = knn_graph(backend, vectors, metric, intermediate_degree, algo, split, random_state)
    else:
        edges = backend.empty((1, 0), np.int32)
    compression = choose_compression(backend, vectors, metric, kind, edges, split, random_state)
    if degree:  # This frees the k-NN graph before the compressed copy is made.
        edges = backend.prune_graph(edges, degree)

    entries = even_entries(len(vectors), split)
    graph = backend.graph(vectors, edges, entries, compression)
    if (n_even := len(entries)) < len(vectors):
        entries = enter_lost_clusters(backend, graph, vectors, edges, entries, compression, split)
        entries = connect(backend, edges, entries)
    if len(entries) > n_even:
        graph = graph.with_entries(entries)
    return graph, GraphParts(vectors, edges, entries, compression)
