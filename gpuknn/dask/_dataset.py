"""The chunks on all the workers, as one `Clusterable` for Lloyd's iteration.

Whatever they return is combined on the client in the order of the chunks, so the bits of a result
do not depend on which worker held which.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .._engines.distances.cpu import unit_vectors
from .._engines.kmeans import Outliers, Step
from ._arrays import check_unchanged
from ._chunk import Chunk, Problem, Summary
from ._cluster import Residents


class SpreadDataset:
    """Both the `Clusterable` and its `Clusters`, for chunks that have ``sizes`` rows, none 0.

    Its only state is the centres. Labels follow from those, so they stand in for the labels too.
    """

    def __init__(
        self, chunks: Residents, summaries: list[Summary], problem: Problem, is_weighted: bool
    ) -> None:
        self.is_weighted = is_weighted
        self.chunks, self._problem = chunks, problem
        self._sizes = [summary.n_weighted for summary in summaries]
        self._sources = [(summary.n_weighted, summary.checksum) for summary in summaries]
        self.is_spherical = problem.metric.name == "cosine"
        self.dtype = problem.dtype
        self.rows = self._centres = np.empty((0, problem.width), problem.dtype)
        self._totals: tuple[np.ndarray, np.ndarray] | None = None
        self._seen: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def partition(self) -> SpreadDataset:
        return self

    def as_centres(self, points: np.ndarray) -> np.ndarray:
        points = unit_vectors(points) if self.is_spherical else points
        return np.ascontiguousarray(points, self._problem.dtype)

    @cached_property
    def variance(self) -> float:
        means, within = map(np.array, zip(*self.chunks.call(Chunk.moments), strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            between = np.square(means - np.average(means, 0, self._sizes)).mean(axis=1)
            return float(np.average(within + between, weights=self._sizes))

    def place(self, centres: np.ndarray) -> None:
        if not np.array_equal(centres, self._centres):
            self._centres, self._totals = np.array(centres, self._problem.dtype), None

    def step(self) -> Step:
        """``changed`` is all the rows or none: none if the sums are those of the step before.

        That saves keeping labels. Equal labels give equal sums, and equal sums move no centre.
        """
        sums, weights = totals = self._add_up()
        is_same = self._seen is not None and all(map(np.array_equal, totals, self._seen))
        changed, before, self._seen = 0 if is_same else sum(self._sizes), self._centres, totals
        if n_empty := int(np.count_nonzero(weights == 0)):
            return Step(changed, 0.0, n_empty)
        self.place(self.as_centres(sums / weights[:, None]))
        with np.errstate(over="ignore"):
            shift = np.square(np.subtract(self._centres, before, dtype=np.float64)).sum()
        return Step(changed, float(shift), 0)

    def centres(self) -> np.ndarray:
        return self._centres.copy()

    labels = centres

    def sums(self) -> np.ndarray:
        return self._add_up()[0]

    def weights(self) -> np.ndarray:
        if self._totals is not None:
            return self._totals[1]
        return np.sum(self.chunks.call(Chunk.weights, centres=self._centres, weighted=True), 0)

    def inertia(self) -> float:
        return float(sum(self.chunks.call(Chunk.inertia, centres=self._centres)))

    def outliers(self, count: int, n_clusters: int) -> Outliers:
        parts = self.chunks.call(Chunk.outliers, centres=self._centres, count=count)
        *columns, is_spread = zip(*parts, strict=True)
        points, distances, labels, weights = map(np.concatenate, columns)
        far = np.argsort(-distances, kind="stable")[:count]
        return Outliers(
            points[far], distances[far], labels[far], weights[far], np.any(is_spread, axis=0)
        )

    def are_renumbered(self, first: np.ndarray, second: np.ndarray, n_clusters: int) -> bool:
        parts = self.chunks.call(Chunk.label_pairs, first=first, second=second)
        pairs = np.unique(np.concatenate(parts))
        return len(np.unique(pairs // n_clusters)) == len(pairs)

    def count_labels(self, labels: np.ndarray, weights: np.ndarray) -> int:
        sizes = self.chunks.call(Chunk.weights, centres=labels, weighted=False)
        return int(np.count_nonzero(np.sum(sizes, axis=0)))

    def _add_up(self) -> tuple[np.ndarray, np.ndarray]:
        if self._totals is None:
            sums, weights = np.zeros(self._centres.shape), np.zeros(len(self._centres))
            parts = self.chunks.call(Chunk.sums, centres=self._centres)
            for (part, weight, source), first in zip(parts, self._sources, strict=True):
                check_unchanged(source, first)
                with np.errstate(over="ignore", invalid="ignore"):
                    sums += part
                    weights += weight
            if not (np.isfinite(sums).all() and np.isfinite(weights).all()):
                raise ValueError("A cluster's weighted sum overflows float64. Scale X down.")
            self._totals = sums, weights
        return self._totals
