"""Rows divided among centres, for k-means."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csc_array

from ..protocol import Metric, Step
from .distances import paired_distances, unit_vectors
from .screens import choose_frame
from .search import search


class CpuPartition:
    """See `Partition`."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray | None, metric: Metric) -> None:
        self._rows, self._metric = rows, metric
        self._weights = np.ones(len(rows)) if weights is None else weights
        self._cosine = metric.name == "cosine"
        self._points = unit_vectors(rows) if self._cosine else rows.astype(np.float64)
        self._centres = rows[:0]
        self._seen = np.full(len(rows), -1)

    @property
    def variance(self) -> float:
        return float(self._points.var(axis=0).mean())

    def seeding(self, first: int) -> CpuSeeding:
        return CpuSeeding(self, first)

    def place(self, centres: np.ndarray) -> None:
        if len(centres) != len(self._centres):
            self._seen[:] = -1
        self._centres = centres = np.array(centres, self._rows.dtype, order="C")
        frame = choose_frame(centres, self._metric)
        blocks = (self._rows[at : at + 512] for at in range(0, len(self._rows), 512))
        self._labels = np.vstack([search(b, centres, 1, self._metric, frame)[1] for b in blocks])[
            :, 0
        ]

    def step(self) -> Step:
        changed = int(np.count_nonzero(self._labels != self._seen))
        self._seen = self._labels.copy()
        weights, old = self.weights(), self._centres
        if n_empty := int(np.count_nonzero(weights == 0)):
            return Step(changed, 0.0, n_empty)
        means = self.sums() / weights[:, None]
        with np.errstate(all="ignore"):
            self.place(unit_vectors(means) if self._cosine else means)
        shift = np.square(np.subtract(self._centres, old, dtype=np.float64)).sum()
        return Step(changed, float(shift), 0)

    def centres(self) -> np.ndarray:
        return self._centres.copy()

    def weights(self) -> np.ndarray:
        return np.bincount(self._labels, self._weights, len(self._centres))

    def sums(self) -> np.ndarray:
        n = len(self._rows)
        members = (self._weights, self._labels, np.arange(n + 1))
        return csc_array(members, (len(self._centres), n)) @ self._points

    def labels(self) -> np.ndarray:
        return self._labels.astype(np.int32)

    def distances(self) -> np.ndarray:
        ids = np.arange(len(self._rows))
        with np.errstate(all="ignore"):
            return paired_distances(self._rows, self._centres, ids, self._labels, self._metric)

    def inertia(self) -> float:
        return float(self._weights @ self.costs(self._centres, self._labels))

    def costs(self, centres: np.ndarray, labels: np.ndarray) -> np.ndarray:
        metric = self._metric if self._cosine else Metric("sqeuclidean")
        with np.errstate(all="ignore"):
            return paired_distances(self._points, centres, np.arange(len(labels)), labels, metric)


class CpuSeeding:
    """See `Seeding`."""

    most_candidates = 0

    def __init__(self, partition: CpuPartition, first: int) -> None:
        self._partition, self._weights = partition, partition._weights
        self._costs = self._costs_to(first)

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        running = np.cumsum(self._weights * self._costs)
        self._drawn = np.searchsorted(running, fractions * running[-1]).clip(max=len(running) - 1)
        return self._drawn.copy(), self._costs[self._drawn]

    def choose(self, slots: np.ndarray) -> int:
        costs = np.minimum([self._costs_to(row) for row in self._drawn[slots]], self._costs)
        best = np.argmin((costs * self._weights).sum(axis=1))
        self._costs = costs[best]
        return int(slots[best])

    def _costs_to(self, row: int) -> np.ndarray:
        return self._partition.costs(self._partition._rows, np.full(len(self._weights), row))
