"""Rows divided among centres, for k-means."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...._core.base.types import Metric, Precision
from ...._core.device.cpu.backend import CpuBackend
from ...distances.cpu import unit_vectors
from .. import ops
from ..ops import Step
from .labels import FramedRows, frame_rows, frame_runs, label_rows, label_runs, labelled_distances
from .seeding import CpuSeeding
from .sums import ClusterSums, mean_variance


class CpuPartition:
    """See `Partition`. An array of labels is replaced, never changed, so it can be shared."""

    def __init__(self, framed: FramedRows, weights: np.ndarray | None, groups: int) -> None:
        self._framed, self._weights = framed, weights
        self._runs = frame_runs(framed.rows.reshape(groups, -1, framed.width)) if groups > 1 else []
        self._cosine = framed.metric.name == "cosine"
        self._centres = framed.read(slice(0))
        self._labels = np.empty(0, np.int32)
        self._seen: np.ndarray | None = None

    @cached_property
    def variance(self) -> float:
        return mean_variance(self._framed.rows, self._cosine, self._framed.workers)

    def seeding(self, first: int) -> CpuSeeding:
        return CpuSeeding(self._framed, self._weights, first)

    def place(self, centres: np.ndarray) -> None:
        centres = np.array(centres, self._framed.real, order="C")
        if len(centres) != len(self._centres):
            self._seen = None
        if not np.array_equal(centres, self._centres):
            self._labels = self._label(centres)
        self._centres = centres

    @np.errstate(all="ignore")
    def step(self) -> Step:
        labels, seen, before = self._labels, self._seen, self._centres
        changed = len(labels) if seen is None else int(np.count_nonzero(labels != seen))
        self._seen = labels
        clusters = self._clusters()
        empty = clusters.weights == 0
        if (n_empty := int(np.count_nonzero(empty))) and not self._runs:
            return Step(changed, 0.0, n_empty)
        means = clusters.means()
        means[empty] = before[empty]
        self.place(unit_vectors(means) if self._cosine else means)
        moves = np.subtract(self._centres, before, dtype=np.float64)
        return Step(changed, float(np.einsum("ij,ij->", moves, moves)), n_empty)

    def centres(self) -> np.ndarray:
        return self._centres.copy()

    def weights(self) -> np.ndarray:
        return self._clusters().weights.copy()

    @np.errstate(all="ignore")
    def sums(self) -> np.ndarray:
        return self._clusters().sums()

    def labels(self) -> np.ndarray:
        return self._labels.copy()

    def distances(self) -> np.ndarray:
        return self._measure(self._framed.metric, self._framed.real)

    @np.errstate(all="ignore")
    def inertia(self) -> float:
        metric = self._framed.metric if self._cosine else Metric("sqeuclidean")
        costs = self._measure(metric, np.dtype(np.float64))
        if self._weights is not None:
            costs[self._weights == 0] = 0  # Even a cost that has overflowed.
            costs *= self._weights
        return float(costs.sum())

    def _label(self, centres: np.ndarray) -> np.ndarray:
        if not self._runs:
            return label_rows(self._framed, centres)
        shares = centres.reshape(len(self._runs), -1, self._framed.width)
        labels = label_runs(self._runs, shares, self._framed.workers)
        labels += np.arange(0, len(centres), shares.shape[1])[:, None]
        return labels.ravel()

    def _measure(self, metric: Metric, dtype: np.dtype) -> np.ndarray:
        return labelled_distances(self._framed, self._centres, self._labels, metric, dtype)

    @np.errstate(all="ignore")
    def _clusters(self) -> ClusterSums:
        self._sums.update(self._labels, len(self._centres))
        return self._sums

    @cached_property
    def _sums(self) -> ClusterSums:
        return ClusterSums(self._framed.rows, self._weights, self._cosine, self._framed.workers)


@ops.make_partition.on_cpu
def make_partition(
    backend: CpuBackend,
    rows: np.ndarray,
    weights: np.ndarray | None,
    metric: Metric,
    precision: Precision,
    groups: int = 1,
    n_centres: int | None = None,
) -> CpuPartition:
    """Label exactly, whatever the ``precision``."""
    return CpuPartition(frame_rows(rows, metric, backend.n_threads), weights, groups)
