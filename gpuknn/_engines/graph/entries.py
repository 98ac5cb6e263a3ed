"""Chooses the rows that a graph search starts from, so that it finds every cluster."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._core.base.progress import track_rows
from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.sampling import RowSampler, gather
from ..._core.rows.validation import query_dtype
from .ops import Beam, Compression, Graph

_ENTRIES_PER_ROOT = 2
_MAX_EVEN_ENTRIES = 4096
_MAX_ADDED_ENTRIES = 4096
"""Every query is measured against every entry, and on hard data no number would be enough."""

_ANSWER_SIZE = 4
_QUICK_ITOPK = 16
_PATIENT_ITOPK = 64
"""A row that this beam finds is merely hard to get to, which is for ``itopk_size`` to settle."""
_MAX_ROUNDS = 4
_MAX_COMPARED = 16 * _MAX_ADDED_ENTRIES
"""Of the lost rows, which come in an even order, in one round."""


class GraphParts(NamedTuple):
    """The arguments of `make_graph`, which are all that an index needs to keep."""

    vectors: Array
    edges: Array
    entries: np.ndarray
    compression: Compression


def even_entries(n_rows: int, sampler: RowSampler, first: int = 0) -> np.ndarray:
    """Return, ascending, the share of an even sample that falls to the rows from ``first`` on.

    ``split`` is over those rows, here and below.
    """
    return first + np.sort(sampler.draw(_even_share(n_rows, first))).astype(np.int64)


def enter_lost_clusters(
    backend: Backend, graph: Graph, parts: GraphParts, sampler: RowSampler, first: int = 0
) -> np.ndarray:
    """Return the entries with one more in each cluster whose own rows a search cannot find.

    Only rows from ``first`` on are tried.
    """
    (n_rows, degree), entries = parts.edges.shape, parts.entries
    n_tried = n_rows - first
    # A graph that has all the added entries of a build gains more only as it grows.
    room = _MAX_EVEN_ENTRIES + _MAX_ADDED_ENTRIES - len(entries)
    share = -(-_MAX_ADDED_ENTRIES * n_tried // n_rows)
    maximum = len(entries) + min(max(room, share), _MAX_ADDED_ENTRIES)
    # A cluster that no edge leaves has more rows than the degree, so this samples it about twice.
    # Fewer edges lead into a cluster of added rows, so those are sampled more closely.
    lost = first + sampler.draw(-(-n_tried // max(degree // (8 if first else 2), 1)))
    lost = _lost_among(backend, graph, parts, lost, _QUICK_ITOPK)
    if first and len(lost):  # For the same reason, a few get an entry without a wide beam.
        apart = _one_in_each_cluster(backend, parts.edges, lost)
        entries = np.union1d(
            entries, apart[: min(_even_share(n_rows, first), maximum - len(entries))]
        )
        graph = graph.with_entries(entries)
    for _ in range(_MAX_ROUNDS):
        lost = _lost_among(backend, graph, parts, lost[~np.isin(lost, entries)], _PATIENT_ITOPK)
        if not len(lost) or len(entries) == maximum:
            break
        apart = _one_in_each_cluster(backend, parts.edges, lost)
        entries = np.union1d(entries, apart[: maximum - len(entries)])
        graph = graph.with_entries(entries)
    return entries


def _even_share(n_rows: int, first: int) -> int:
    count = min(math.ceil(_ENTRIES_PER_ROOT * math.sqrt(n_rows)), _MAX_EVEN_ENTRIES, n_rows)
    return count - count * first // n_rows


def _lost_among(
    backend: Backend, graph: Graph, parts: GraphParts, numbers: np.ndarray, itopk_size: int
) -> np.ndarray:
    """Return the rows for which a search finds neither them, nor a copy, nor one of their edges."""
    if not len(numbers):
        return numbers
    vectors, edges, _, compression = parts
    (n_rows, width), degree = vectors.shape, edges.shape[1]
    k, dtype = min(_ANSWER_SIZE, degree + 1), query_dtype(compression.space.metric, vectors)
    beam = Beam(min(itopk_size, n_rows), min(_QUICK_ITOPK, n_rows))

    def lost_in(batch: np.ndarray) -> np.ndarray:
        answers = graph.search(gather(backend, vectors, batch, dtype), k, beam)
        distances, found = map(backend.to_numpy, answers)
        if compression.space.metric.name != "inner_product":
            missed = distances[:, 0] != 0  # which spares most rows the fetching of their edges
            batch, found = batch[missed], found[missed]
        if not len(batch):
            return batch
        near = _with_edges(backend, edges, batch)
        return batch[~(near[:, None, :] == found[:, :, None]).any(axis=(1, 2))]

    size = batch_size(len(numbers), query_bytes(width, dtype, k) + 4 * degree)
    batches = track_rows(len(numbers), size, "finding clusters")
    return np.concatenate([lost_in(numbers[batch]) for batch in batches])


def _with_edges(backend: Backend, edges: Array, numbers: np.ndarray) -> np.ndarray:
    """Return each of these rows, followed by its edges."""
    return np.column_stack([numbers, backend.to_numpy(backend.take(edges, numbers))])


def _one_in_each_cluster(backend: Backend, edges: Array, numbers: np.ndarray) -> np.ndarray:
    """Return the rows that, with their edges, have no row in common with an earlier one."""
    numbers = numbers[:_MAX_COMPARED]
    groups = _with_edges(backend, edges, numbers)
    firsts = np.unique(groups, return_index=True)[1] // groups.shape[1]
    return numbers[np.bincount(firsts, minlength=len(groups)) == groups.shape[1]]
