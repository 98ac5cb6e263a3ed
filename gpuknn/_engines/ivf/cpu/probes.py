"""Chooses the lists that each query of an inverted-file index probes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.backend import Backend
from ...._core.device.cpu.parallel import single_threaded_blas, slices
from ...codes import Quantiser, project_rows
from ...exact import knn, prepare_index
from ..ops import FAIR_SHARE, min_anchor_size
from .estimates import directions

_TILE_DISTANCES = 2**21

# In multiply-adds: what BLAS does on one thread anyway, and what takes one some milliseconds.
_TRIVIAL_PRODUCT = 2**18
_BRIEF_PRODUCT = 2**28


class Probes(NamedTuple):
    """Some queries as points, and their lists, query after query."""

    points: np.ndarray
    nearest: np.ndarray
    """Each query's nearest list."""
    counts: np.ndarray
    lists: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """The query of each of the lists."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sum, for each query, the integers that its lists have in ``values``."""
        sums = np.concatenate([[0], values[self.lists].cumsum()])
        return np.diff(sums[self.counts.cumsum()], prepend=0)

    def where(self, mask: np.ndarray) -> Probes:
        """Keep some of the queries."""
        lists = self.lists[mask.repeat(self.counts)]
        return Probes(self.points[mask], self.nearest[mask], self.counts[mask], lists)


class Prober:
    """The centres of some lists, their sizes, and their squared mean residuals among the points."""

    def __init__(
        self, backend: Backend, quantiser: Quantiser, sizes: np.ndarray, spreads: np.ndarray
    ) -> None:
        self._sizes, self._may_anchor = sizes, sizes >= min_anchor_size(sizes)
        self._backend, self._quantiser, self._spreads = backend, quantiser, spreads
        metric = quantiser.space.metric
        self._by_product = metric.name == "inner_product"
        nearness = metric if self._by_product else Metric("sqeuclidean")
        self._centres = prepare_index(backend, quantiser.centres, nearness)
        self._negated = np.negative(quantiser.centres, dtype=np.float64)
        self._norms = np.square(self._negated).sum(axis=1)

    def nearest(self, queries: np.ndarray, n_probes: int) -> Probes:
        """Give each query its nearest lists."""
        points = self._points(queries)
        lists = knn(self._backend, self._centres, points, n_probes, "exact")[1]
        return Probes(points, lists[:, 0], np.full(len(lists), n_probes), lists.ravel())

    def within(
        self, queries: np.ndarray, n_probes: int, share: float, sizes: np.ndarray, maximum: int
    ) -> tuple[Probes, np.ndarray]:
        """Add the lists within a margin, given each one's allowed rows: see `Lists.attempt`.

        Also returns how many each query wants. One that wants more than ``maximum`` gets none.
        """
        points = self._points(queries)
        parts = []
        for gaps, first, unit in self._margins(queries, points, sizes):
            own = np.arange(len(gaps))
            is_probed = (gaps <= (first + share * unit)[:, None]) & (sizes > 0)
            is_probed[own[:, None], gaps.argpartition(n_probes - 1)[:, :n_probes]] = True
            counts = is_probed.sum(axis=1)
            parts.append((gaps.argmin(axis=1), counts, is_probed[counts <= maximum].nonzero()[1]))
        nearest, wanted, lists = map(np.concatenate, zip(*parts, strict=True))
        return Probes(points, nearest, wanted * (wanted <= maximum), lists), wanted

    def reach(self, queries: np.ndarray, labels: np.ndarray, k: int, maximum: int) -> np.ndarray:
        """Return the least share at which a search for ``k`` rows covers each of a query's lists.

        It covers the nearest that hold so many rows, and all once it wants over ``maximum``.
        """
        parts, done = [], 0
        for gaps, first, unit in self._margins(queries, self._points(queries), self._sizes):
            own, nearest = np.arange(len(gaps))[:, None], gaps.argmin(axis=1)
            least = gaps[own, nearest[:, None]]
            if (short := np.flatnonzero(self._sizes[nearest] < k)).size:
                order = gaps[short].argsort(axis=1)
                n_short = (self._sizes[order[:, :-1]].cumsum(axis=1) < k).sum(axis=1)
                least[short, 0] = gaps[short, order[np.arange(len(short)), n_short]]
            wanted = gaps[own, labels[done : (done := done + len(gaps))]]
            if maximum < np.count_nonzero(self._sizes):
                held = gaps.compress(self._sizes > 0, axis=1)
                held.partition(maximum, axis=1)
                wanted = np.minimum(wanted, held[:, maximum, None])
            is_covered = wanted <= np.maximum(least, first[:, None])
            parts.append(np.where(is_covered, 0, (wanted - first[:, None]) / unit[:, None]))
        return np.vstack(parts)

    def _margins(
        self, queries: np.ndarray, points: np.ndarray, sizes: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield some queries' gaps to the lists, where their margins begin, and those' units."""
        is_fair = sizes >= FAIR_SHARE * sizes.sum() / self._sizes.sum() * self._sizes
        for tile in slices(len(points), max(1, _TILE_DISTANCES // len(sizes))):
            gaps = self._gaps(points[tile])
            to_anchors = np.where(self._may_anchor & is_fair, gaps, np.inf)
            anchor = to_anchors.argmin(axis=1)
            first = to_anchors[np.arange(len(gaps)), anchor]
            if self._by_product:
                unit = np.linalg.norm(points[tile], axis=1)
                unit *= self._quantiser.space.steps(queries[tile])
            else:
                unit = first + 2 * self._spreads[anchor]
            yield gaps, first, unit

    def _gaps(self, points: np.ndarray) -> np.ndarray:
        """Rounding to float32 hides the last bits, in which BLAS goes by the size of the batch."""
        points = points.astype(np.float64)
        # BLAS's own threads would spin on after the product, and slow the search that follows.
        is_brief = _TRIVIAL_PRODUCT < len(points) * self._negated.size < _BRIEF_PRODUCT
        with single_threaded_blas if is_brief else nullcontext():
            gaps = points @ self._negated.T
        if not self._by_product:
            gaps *= 2
            gaps += self._norms
            gaps += np.square(points, out=points).sum(axis=1, keepdims=True)
            gaps.clip(0, out=gaps)
        return gaps.astype(np.float32)

    def _points(self, queries: np.ndarray) -> np.ndarray:
        points = project_rows(
            self._backend, self._quantiser.space, queries
        )  # This checks the values.
        return directions(self._quantiser, queries) if self._by_product else points
