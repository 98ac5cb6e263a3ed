"""Chooses the rows that a graph search starts from, so that it finds every cluster."""

from __future__ import annotations

import math

import numpy as np

from .._backends.protocol import Array, Backend, Compression, Graph, Walk
from .batches import batch_size, query_bytes
from .sampling import Split

_ENTRIES_PER_ROOT = 2
_MOST_EVEN_ENTRIES = 4096
_MOST_ADDED_ENTRIES = 4096
"""Every query is measured against every entry, and on hard data no number would be enough."""

_ANSWER_SIZE = 4
_QUICK_ITOPK = 16
_PATIENT_ITOPK = 64
"""A row that this walk finds is merely hard to get to, which is for ``itopk_size`` to settle."""
_MOST_ROUNDS = 4


def even_entries(n_rows: int, split: Split) -> np.ndarray:
    """Return an even sample of the rows, ascending."""
    count = min(math.ceil(_ENTRIES_PER_ROOT * math.sqrt(n_rows)), _MOST_EVEN_ENTRIES, n_rows)
    return np.sort(split.walk(count)).astype(np.int64)


def enter_lost_clusters(
    backend: Backend,
    graph: Graph,
    vectors: Array,
    edges: Array,
    entries: np.ndarray,
    compression: Compression,
    split: Split,
) -> np.ndarray:
    """Return the entries with one more in each cluster whose own rows a search cannot find."""
    n_rows, degree = edges.shape
    # A cluster that no edge leaves has more rows than the degree, so this samples it about twice.
    lost = split.walk(-(-n_rows // max(degree // 2, 1)))
    most = len(entries) + _MOST_ADDED_ENTRIES
    is_product = compression.space.metric.name == "inner_product"
    lost = _lost_among(backend, graph, vectors, edges, lost, _QUICK_ITOPK, is_product)
    for _ in range(_MOST_ROUNDS):
        lost = _lost_among(backend, graph, vectors, edges, lost, _PATIENT_ITOPK, is_product)
        lost = lost[~np.isin(lost, entries)]
        if not len(lost) or len(entries) == most:
            break
        # The rows of a small cluster mostly agree on the lowest number among their edges.
        names = np.minimum(lost, backend.to_numpy(backend.take(edges, lost)).min(axis=1))
        _, firsts, sizes = np.unique(names, return_index=True, return_counts=True)
        largest = firsts[np.argsort(-sizes, kind="stable")[: most - len(entries)]]
        entries = np.union1d(entries, lost[largest])
        graph = graph.with_entries(entries)
    return entries


def _lost_among(
    backend: Backend,
    graph: Graph,
    vectors: Array,
    edges: Array,
    numbers: np.ndarray,
    itopk_size: int,
    is_product: bool,
) -> np.ndarray:
    """Return the rows for which a search finds neither them, nor a copy, nor one of their edges."""
    if not len(numbers):
        return numbers
    n_rows, width = vectors.shape
    k, itopk_size = min(_ANSWER_SIZE, edges.shape[1] + 1), min(itopk_size, n_rows)
    walk = Walk(itopk_size, min(_QUICK_ITOPK, itopk_size))

    def lost_in(batch: np.ndarray) -> np.ndarray:
        distances, found = map(
            backend.to_numpy, graph.search(backend.take(vectors, batch), k, walk)
        )
        if not is_product:  # Most rows find themselves, and their edges need not be fetched.
            missed = distances[:, 0] != 0
            batch, found = batch[missed], found[missed]
        if not len(batch):
            return batch
        near = np.column_stack([batch, backend.to_numpy(backend.take(edges, batch))])
        return batch[~(near[:, None, :] == found[:, :, None]).any(axis=(1, 2))]

    size = batch_size(len(numbers), query_bytes(width, vectors.dtype, k) + 4 * edges.shape[1])
    return np.concatenate([lost_in(numbers[at : at + size]) for at in range(0, len(numbers), size)])
