"""Builds a graph index: a k-NN graph, pruned to a fixed degree and made searchable throughout."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.base.progress import Stage
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.sampling import RowSampler
from .compression import WantedKind, choose_compression
from .entries import GraphParts, enter_lost_clusters, even_entries
from .knn_graph import BuildAlgo, knn_graph
from .layers import spread_over_layers
from .ops import Graph, make_graph, prune_graph
from .reachability import connect


class Recipe(NamedTuple):
    """How to build. The degrees are below the row count, and so 0 for a single row."""

    degree: int
    intermediate_degree: int
    algo: BuildAlgo
    compression: WantedKind


def row_bytes_to_build(width: int, dtype: np.dtype, recipe: Recipe) -> int:
    """Return the most that a build holds for each row at one time, besides its workspace."""
    return width * dtype.itemsize + max(_row_bytes_by_stage(width, dtype, recipe))


def _row_bytes_by_stage(width: int, dtype: np.dtype, recipe: Recipe) -> tuple[int, ...]:
    """While lists are searched, while they are filled, while edges are reversed, and at the end."""
    listed = 32 + (2 * width if dtype.itemsize >= 4 else width // 2 * (recipe.algo == "ivf_pq"))
    copied = {"fp16": 2, "pq": 1, None: 0}.get(recipe.compression, dtype.itemsize > 1) * width
    neighbors, edges = 4 * recipe.intermediate_degree, 4 * recipe.degree
    return listed + neighbors, 2 * listed, neighbors + 3 * edges + 16, copied + edges + 16


def _spare_bytes(vectors: Array, recipe: Recipe) -> int:
    """Return what the search of the lists can take without raising the build's peak.

    More rows have more lists, whose tiles of queries only larger batches fill.
    """
    stages = _row_bytes_by_stage(vectors.shape[1], vectors.dtype, recipe)
    return len(vectors) * (max(stages) - stages[0])


def build_graph(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    recipe: Recipe,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> tuple[Graph, GraphParts]:
    """Build over rows that the graph keeps. Raises `BadValueError` if they are not finite."""
    degree, intermediate_degree, algo, kind = recipe
    if degree:
        spare = _spare_bytes(vectors, recipe)
        # Under inner product too, the edges are by the metric: euclidean ones lose far more recall.
        edges = knn_graph(
            backend, vectors, metric, intermediate_degree, algo, sampler, random_state, spare
        )
    else:
        edges = backend.empty((1, 0), np.int32)
    compression = choose_compression(backend, vectors, metric, kind, edges, sampler, random_state)
    if degree:
        spread_over_layers(backend, vectors, metric, edges, algo, sampler, random_state)
        with Stage("pruning"):  # This frees the k-NN graph before the compressed copy is made.
            edges = prune_graph(backend, edges, degree)

    parts = GraphParts(vectors, edges, even_entries(len(vectors), sampler), compression)
    return make_searchable(backend, parts, sampler)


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
