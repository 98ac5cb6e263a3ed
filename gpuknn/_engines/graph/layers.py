"""Keeps a row's copies and near copies from using up its edges.

In groups of m such relatives, a row's nearest rows come from few groups, and all its relatives have
the same ones. So the rows are dealt at random into m layers. A row keeps its very nearest, which
link its group, and takes its other neighbours from its own layer, where few rows are related. Its
edges then reach m times as many groups, and each of its relatives reaches others.
"""

from __future__ import annotations

import numpy as np

from ..._core.base.progress import track
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.residence import fits
from ..._core.rows.sampling import RowSampler, gather
from ..._core.rows.validation import query_dtype
from ..exact import knn_among
from .knn_graph import BuildAlgo, choose_build_algo, knn_graph
from .ops import splice

_SAMPLE_ROWS = 64
_MAX_RELATIVES = 256
_GAP = 2.0
"""Rows are related if the next nearest is this many times farther away."""
_LAYER_RANGE = 3, 32
_KEPT_SHARE = 1 / 8
"""Of a row's edges, the most that is kept for the very nearest rows."""


def group_size(backend: Backend, vectors: Array, metric: Metric, sampler: RowSampler) -> int:
    """Return how many relatives a usual row has, itself included, from a few finite ones."""
    n_rows, is_squared = len(vectors), metric.name == "cosine" or metric.takes_bits
    if n_rows == 1:
        return 1
    numbers, k = sampler.draw(min(_SAMPLE_ROWS, n_rows)), min(_MAX_RELATIVES, max(n_rows // 8, 2))
    rows = gather(backend, vectors, numbers, query_dtype(metric, vectors))
    nearness = metric if is_squared else Metric("euclidean")
    distances = backend.to_numpy(knn_among(backend, vectors, nearness, rows, k, None)[0])
    is_gap = distances[:, 1:] / (_GAP**2 if is_squared else _GAP) > distances[:, :-1]
    is_gap[:, -1] |= distances[:, -1] == 0
    sizes = (is_gap * np.arange(1, distances.shape[1])).max(axis=1)
    return max(1, int(np.median(sizes)))


def spread_over_layers(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    neighbors: Array,
    algo: BuildAlgo,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> None:
    """Change a k-NN graph in place, if most of its rows have several relatives."""
    (n_rows, width), degree = vectors.shape, neighbors.shape[1]
    maximum = min(n_rows // (2 * degree), _LAYER_RANGE[1])
    if maximum < _LAYER_RANGE[0]:
        return
    n_layers = min(group_size(backend, vectors, metric, sampler), maximum)
    row_bytes = width * (vectors.dtype.itemsize + 4) + 4 * degree + 64
    if n_layers < _LAYER_RANGE[0] or not fits(backend, n_rows // n_layers * row_bytes):
        return
    if algo != "brute_force":
        algo = choose_build_algo(backend, n_rows // n_layers, width, metric)
    n_kept = max(1, min(2 * n_layers, int(_KEPT_SHARE * degree)))
    layers = np.array_split(random_state.permutation(n_rows), n_layers)
    for members in track(layers, "spreading edges"):
        rows, within = backend.take(vectors, members), RowSampler(len(members), random_state)
        adjacency = knn_graph(backend, rows, metric, degree, algo, within, random_state)
        splice(backend, neighbors, members, adjacency, n_kept)
