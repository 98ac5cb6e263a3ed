"""Finds every row's nearest other rows, as the graph that a graph index is pruned from."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from ..._core.base.progress import track, track_rows
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import max_exact_queries, max_index_queries
from ..._core.rows.sampling import RowSampler, gather
from ..._core.rows.validation import query_dtype
from ..codes import Layout, Quantiser, train_quantiser, usual_lists, usual_parts
from ..exact import knn, prepare_index
from ..index import Truth, without_own
from ..ivf import lists_over, min_candidates
from .cells import search_cells
from .ops import descend, keep_neighbors

BuildAlgo: TypeAlias = Literal["brute_force", "ivf_pq", "nn_descent"]

_BATCH_ROWS = 100_000
_BATCH_BYTES = 512 << 20

_SAMPLE_ROWS = 500
_MEASURED_NEIGHBORS = 32
_AIM = 0.9
"""The recall of those first neighbours beyond which the pruned graph is hardly any better."""

_PROBED_SHARE = 0.04
_PROBE_CAPS = 8, 32
"""That share of the lists is the most that a row probes, kept within this range."""
_MAX_SCANNED = 45_000
"""Rows for each row, so that the time grows hardly faster than their number."""
_PROBES_OF_LONG_LISTS = 4
"""That a row may have even so."""
_PROBE_STEP = 1.25
_SCANNED_PER_NEIGHBOR = 4
"""The fewest rows that are scanned, so that a row's last neighbours are near it too."""
_PQ_REFINE_RATIO = 2

_DESCENT_BELOW = 0.8
"""Above this recall, a round of NN-descent takes longer than it is worth to a search."""
_MAX_ROUNDS = 3
_MIN_ROUND_GAIN = 0.02

_MAX_EXACT_ROWS_ON_CPU = 25_000
# The times on a GPU, in seconds.
_EXACT_PER_FEATURE = 3e-15
"""For each pair of rows."""
_SELECTION_FEATURES = 60
"""The features that take as long as deciding whether to keep a pair."""
_LISTS_PER_ROW = 1e-7
"""Beyond the time that an exact search, too, takes for each row's answer."""
_CELLS_PER_ROW = 1e-6
"""The same for bits."""
_LISTS_AT_LEAST = 0.025


def choose_build_algo(backend: Backend, n_rows: int, width: int, metric: Metric) -> BuildAlgo:
    """Return the quickest way to a graph of this many rows."""
    return "brute_force" if n_rows <= max_exact_rows(backend, width, metric) else "nn_descent"


def max_exact_rows(backend: Backend, width: int, metric: Metric) -> int:
    """Return the most rows among which an exact search is the quickest way to their neighbours."""
    if backend.name == "cpu":
        return _MAX_EXACT_ROWS_ON_CPU
    # The positive root of: per_pair * n**2 = per_row * n + _LISTS_AT_LEAST.
    per_row = _CELLS_PER_ROW if metric.takes_bits else _LISTS_PER_ROW
    per_pair = (width + _SELECTION_FEATURES) * _EXACT_PER_FEATURE
    root = math.sqrt(per_row**2 + 4 * per_pair * _LISTS_AT_LEAST)
    return int((per_row + root) / (2 * per_pair))


def knn_graph(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    degree: int,
    algo: BuildAlgo,
    sampler: RowSampler,
    random_state: np.random.RandomState,
    spare_bytes: int = 0,
) -> Array:
    """Return the int32 numbers of ``degree`` other rows for each row, nearest first.

    ``spare_bytes`` is as for `Lists.search`. Raises `BadValueError` if the rows are not finite.
    """
    if algo == "brute_force":
        return _search_exactly(backend, vectors, metric, degree)

    n_rows, width = vectors.shape
    layout = Layout(usual_lists(n_rows))
    if algo == "ivf_pq":
        layout = layout._replace(parts=usual_parts(width), bits=8)
    sample = _Sample(backend, vectors, metric, degree, sampler)
    if metric.takes_bits:
        neighbors = search_cells(backend, vectors, metric, degree, sampler)
    else:
        quantiser = train_quantiser(
            backend, vectors, vectors.dtype, metric, layout, sampler, random_state
        )
        neighbors = _search_lists(backend, vectors, quantiser, degree, sample, spare_bytes)
    if algo == "ivf_pq":
        return neighbors

    before, recall = -math.inf, sample.recall_of_graph(neighbors)
    for _ in track(range(_MAX_ROUNDS), "NN-descent", may_end_early=True):
        if recall >= _DESCENT_BELOW or recall < before + _MIN_ROUND_GAIN:
            break
        neighbors = descend(backend, vectors, metric, neighbors)
        before, recall = recall, sample.recall_of_graph(neighbors)
    return neighbors


class _Sample:
    """A few rows and their true first neighbours, which tell how good a graph is."""

    def __init__(
        self, backend: Backend, vectors: Array, metric: Metric, degree: int, sampler: RowSampler
    ) -> None:
        self._backend, self._numbers = backend, sampler.held_out()[:_SAMPLE_ROWS]
        self.rows = gather(backend, vectors, self._numbers, query_dtype(metric, vectors))
        k = min(degree, _MEASURED_NEIGHBORS)
        with_ties = min(min_candidates(k), len(vectors))
        found = knn(backend, prepare_index(backend, vectors, metric), self.rows, with_ties, "exact")
        distances, indices = map(backend.to_numpy, found)
        self._truth = Truth(k, *without_own(distances, indices, self._numbers))

    def recall_of_answers(self, found: Array) -> float:
        """Measure the answers to `rows`, which may hold those rows themselves."""
        indices = self._backend.to_numpy(found)
        return self._recall(without_own(indices, indices, self._numbers)[1])

    def recall_of_graph(self, neighbors: Array) -> float:
        """Measure a k-NN graph of all the rows."""
        return self._recall(self._backend.to_numpy(self._backend.take(neighbors, self._numbers)))

    def _recall(self, neighbors: np.ndarray) -> float:
        return float(self._truth.recalls(None, neighbors[:, : self._truth.k]).mean())


def _search_exactly(backend: Backend, vectors: Array, metric: Metric, degree: int) -> Array:
    neighbors = backend.empty((len(vectors), degree), np.int32)  # before a screen takes the room
    index = prepare_index(backend, vectors, metric)

    def search(rows: Array) -> Array:
        return knn(backend, index, rows, degree + 1, "exact")[1]

    maximum = max_exact_queries(backend, vectors.shape, metric)
    return _fill(backend, vectors, metric, neighbors, np.arange(len(vectors)), search, maximum)


def _search_lists(
    backend: Backend,
    vectors: Array,
    quantiser: Quantiser,
    degree: int,
    sample: _Sample,
    spare_bytes: int,
) -> Array:
    """Search as few lists as reach the aim. Flat ones rank well enough with no re-ranking."""
    lists, k = lists_over(backend, quantiser, vectors), degree + 1
    n_candidates = min(_PQ_REFINE_RATIO * k, len(vectors)) if quantiser.bits else None

    def search(rows: Array, n_probes: int) -> Array:
        return lists.search(rows, k, n_probes, n_candidates, spare_bytes=spare_bytes)[1]

    def is_enough(n_probes: int) -> bool:
        return sample.recall_of_answers(search(sample.rows, n_probes)) >= _AIM

    choices = _probe_choices(len(vectors), len(quantiser.centres), degree)
    n_probes = choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=is_enough)]
    n_scanned = n_probes * len(vectors) // len(quantiser.centres)
    maximum = max_index_queries(backend, "lists", n_scanned, vectors.shape[1])
    # In the lists' order, the rows of a batch probe few lists between them.
    metric, order = quantiser.space.metric, lists.order()
    neighbors = backend.empty((len(vectors), degree), np.int32)
    return _fill(
        backend, vectors, metric, neighbors, order, lambda rows: search(rows, n_probes), maximum
    )


def _probe_choices(n_rows: int, n_lists: int, degree: int) -> list[int]:
    """Return the numbers of probes that are worth trying, ascending."""
    cap = min(max(round(_PROBED_SHARE * n_lists), _PROBE_CAPS[0]), _PROBE_CAPS[1], n_lists)
    cap = min(cap, max(_MAX_SCANNED * n_lists // n_rows, _PROBES_OF_LONG_LISTS))
    # With one probe, no edge would leave its list.
    choices = [min(max(math.ceil(_SCANNED_PER_NEIGHBOR * degree * n_lists / n_rows), 2), n_lists)]
    while choices[-1] < cap:
        choices.append(min(math.ceil(choices[-1] * _PROBE_STEP), cap))
    return choices


def _fill(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    neighbors: Array,
    order: np.ndarray,
    search: Callable[[Array], Array],
    max_queries: int,
) -> Array:
    """Fill a graph from a search for one more than its degree. It takes the rows in this order."""
    (n_rows, width), dtype = vectors.shape, query_dtype(metric, vectors)
    row_bytes = query_bytes(width, dtype, neighbors.shape[1] + 1)
    size = batch_size(
        n_rows, row_bytes, min(min(_BATCH_ROWS, max_queries) * row_bytes, _BATCH_BYTES)
    )
    for batch in track_rows(n_rows, size, "finding neighbours"):
        numbers = order[batch]
        found = search(gather(backend, vectors, numbers, dtype))
        keep_neighbors(backend, neighbors, numbers, found)
        del found  # The next batch needs its room.
    return neighbors
