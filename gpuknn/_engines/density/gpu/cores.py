"""DBSCAN: the trees of a forest of the core rows, and the rows that border on them.

Each row's nearest rows settle nearly everything, so no list of the pairs within ``eps`` is made.
Only a row that they leave undecided gets all its neighbours, in batches of bounded size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core.base.elements import FLOAT64
from ...._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ...._core.base.types import Array, Metric
from ...._core.device.gpu.call import Call
from ...._core.rows.pacing import paced
from ...exact import count_within, max_knn_batch, rows_within
from .forest import Forest

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Neighbourhoods

_MAX_WEIGHED = 1024
_PAIR_BYTES, _BATCH_BYTES = 32, 256 << 20


def dbscan(
    backend: Any,
    rows: Array,
    metric: Metric,
    eps: float,
    min_samples: int,
    weights: np.ndarray | None,
) -> tuple[Array, np.ndarray]:
    """Return the labels, and on the host the core rows' numbers. Raises as `prepare_index` does.

    Clusters are numbered in the order of their first core rows, and a row that borders on several
    goes to the first. scikit-learn's search comes to the same.
    """
    with Call(backend.runtime) as call:
        native, stream, k = call.native, call.stream, _n_deciding(min_samples, weights)
        forest = Forest(backend, call, rows, metric, k, eps)
        view, marks = forest.view, backend.empty((len(rows),), np.int32)
        address, density = (
            call.runtime.pointer(marks),
            native.Density(minimum=min_samples, has_negative=False),
        )
        if weights is not None:
            density = density._replace(
                weights=call.upload(weights, FLOAT64), has_negative=bool(weights.min() < 0)
            )
        for near in forest.plant(rank=0, factor=0):
            native.weigh_neighbours(view, near, density, verdicts=address, stream=stream)
        if weights is not None:
            for near in _within_reach(forest, backend.to_numpy(marks)):
                native.weigh_neighbours(view, near, density, verdicts=address, stream=stream)
        forest.grow()
        if native.find_owners(view, owners=address, stream=stream):
            for near in _within_reach(forest, backend.to_numpy(marks)):
                native.settle_owners(view, near, owners=address, stream=stream)
        labels = backend.empty((len(rows),), np.int64)
        native.label_rows(view, owners=address, labels=call.runtime.pointer(labels), stream=stream)
        return labels, np.flatnonzero(backend.to_numpy(forest.trees) != native.kNoTree)


def _n_deciding(min_samples: int, weights: np.ndarray | None) -> int:
    """How many nearest rows usually weigh enough."""
    if weights is None or weights.min() >= 1:
        return min_samples
    usual = max(float(np.median(weights)), min_samples / _MAX_WEIGHED)
    return math.ceil(2 * min_samples / usual)


def _within_reach(forest: Forest, marks: np.ndarray) -> Iterator[Neighbourhoods]:
    """Yield all the neighbours of the rows that are marked as undecided."""
    backend, call, index, eps = forest.backend, forest.call, forest.index, forest.view.limit
    numbers = np.flatnonzero(marks == call.native.kUndecided)
    if not len(numbers):
        return
    size = max_knn_batch(backend, index, (len(numbers), index.rows.shape[1]), FLOAT64, 1)
    max_pairs = max(1, share_of_limit(BATCH_SHARE, _BATCH_BYTES) // _PAIR_BYTES)
    for batch in paced(backend, len(numbers), size, "searching"):
        queries = forest.widened(numbers[batch])
        shares = count_within(backend, index, queries, eps).cumsum() // max_pairs
        cuts = np.flatnonzero(np.diff(shares, prepend=-1, append=-1)).tolist()
        for part in map(slice, cuts, cuts[1:]):
            starts, distances, indices = rows_within(backend, index, queries[part], eps)
            with call.temporaries():
                yield call.native.Neighbourhoods(
                    rows=call.upload(numbers[batch][part], np.int32),
                    count=len(starts) - 1,
                    starts=call.upload(starts, np.int64),
                    distances=call.runtime.pointer(distances),
                    indices=call.runtime.pointer(indices),
                )
