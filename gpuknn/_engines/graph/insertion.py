"""Adds rows to a graph index, in time that goes by the new rows far more than by the old."""

from __future__ import annotations

import numpy as np

from ..._core.base.types import Array, Found
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import max_index_queries
from ..._core.rows.sampling import RowSampler
from ..._core.rows.validation import query_dtype
from ..exact import drop_own_rows, knn, merge_found, prepare_index, search_in_batches
from .build import make_searchable
from .compression import WantedKind, compression_for_new_rows
from .entries import GraphParts, even_entries
from .knn_graph import max_exact_rows
from .ops import MAX_DEGREE, Beam, Graph, extend_graph

_NEIGHBORS_PER_EDGE = 2
_MIN_ITOPK = 64
_ANSWERS = 3
"""That a batch holds at once: among the old rows, among the new, and among both."""


def insert_rows(
    backend: Backend,
    graph: Graph,
    parts: GraphParts,
    vectors: Array,
    random_state: np.random.RandomState,
    kind: WantedKind = "auto",
) -> tuple[Graph, GraphParts]:
    """Return a graph of the same degree over ``vectors``: its own rows, and then finite new ones.

    The old graph stays as it is. If its compression does not suit the new rows, one of this
    ``kind`` is fitted.
    """
    (n_rows, width), metric = vectors.shape, parts.compression.space.metric
    while (n_old := len(parts.vectors)) < n_rows:
        # The rows of a stage find each other by an exact search.
        n_stages = -(-(n_rows - n_old) // max_exact_rows(backend, width, metric))
        rows = vectors[: n_old + (n_rows - n_old) // n_stages]
        graph, parts = _insert_stage(backend, graph, parts, rows, random_state, kind)
    return graph, parts


def _insert_stage(
    backend: Backend,
    graph: Graph,
    parts: GraphParts,
    vectors: Array,
    random_state: np.random.RandomState,
    kind: WantedKind,
) -> tuple[Graph, GraphParts]:
    n_rows, n_old = len(vectors), len(parts.vectors)
    sampler = RowSampler(n_rows - n_old, random_state)
    if parts.edges.shape[1]:
        neighbors = _new_neighbors(backend, graph, parts, vectors)
        edges = extend_graph(
            backend, vectors, parts.compression.space.metric, parts.edges, neighbors
        )
        entries = even_entries(n_rows, sampler, n_old)
    else:  # With no edges, a row can only be found as an entry.
        edges, entries = backend.empty((n_rows, 0), np.int32), np.arange(n_old, n_rows)
    compression = compression_for_new_rows(
        backend, vectors, edges, n_old, parts.compression, kind, random_state
    )
    grown = GraphParts(vectors, edges, np.concatenate([parts.entries, entries]), compression)
    return make_searchable(backend, grown, sampler, n_old)


def _new_neighbors(backend: Backend, graph: Graph, parts: GraphParts, vectors: Array) -> Array:
    """Return the new rows' nearest other rows: old ones by beam search, and new ones exactly."""
    n_old, degree = parts.edges.shape
    new = backend.asarray(vectors[n_old:], vectors.dtype)
    width = min(_NEIGHBORS_PER_EDGE * degree, MAX_DEGREE, len(vectors) - 1)
    k_old, k_new = min(width, n_old), min(width + 1, len(new))
    beam = Beam(min(max(k_old, _MIN_ITOPK), n_old), k_old)
    metric = parts.compression.space.metric
    index, dtype = prepare_index(backend, new, metric), query_dtype(metric, new)

    def search(rows: Array) -> Found:
        among_old = graph.search(rows, k_old, beam)
        among_new = knn(backend, index, rows, k_new, "exact")
        return merge_found(backend, among_old, among_new, n_old, width + 1)

    size = batch_size(len(new), _ANSWERS * query_bytes(new.shape[1], dtype, width + 1))
    size = min(size, max_index_queries(backend, "graph", beam.itopk_size * degree, new.shape[1]))
    found = search_in_batches(
        backend, search, new, dtype, width + 1, size, drop_self=False, to_host=False
    )
    return drop_own_rows(backend, *found, n_old)[1]
