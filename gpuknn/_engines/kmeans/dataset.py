"""The rows that k-means works on, and random draws from them."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.elements import KEPT
from ..._core.base.types import Array, HostRows, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.rows.residence import admit
from ..._core.rows.sources import Source
from ..distances.cpu import unit_vectors
from .assignment import nearest_rows
from .ops import Partition, make_partition

_POOL_BYTES = 512 << 20
"""The rows of mini-batches that one pass over a source collects on the host."""


class Outliers(NamedTuple):
    """Some rows that are far from their centres, on the host."""

    points: np.ndarray
    distances: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    is_spread: np.ndarray
    """For each cluster, whether any row at all is off its centre."""


class Dataset:
    """Weighted rows, as an `Array` or `HostRows`, with their `Partition`.

    ``weights`` are on the host, not negative and not all zero. None stands for ones. Raises
    `BadValueError` if the rows are not finite. ``n_centres`` is as for `make_partition`. If it is
    ``lazy``, it prepares and checks the rows only once the partition is asked for.
    """

    def __init__(
        self,
        backend: Backend,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        n_centres: int | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        self.backend = backend
        self.rows = rows
        self.dtype = KEPT[rows.dtype].real
        """That of the centres and the distances. The rows may be narrower."""
        self.weights = weights
        self.metric = metric
        self.precision = precision
        if not lazy:
            self.partition = make_partition(
                backend, rows, weights, metric, precision, n_centres=n_centres
            )

    @cached_property
    def partition(self) -> Partition:
        return make_partition(self.backend, self.rows, self.weights, self.metric, self.precision)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source(self) -> Any:
        """The array or the `Source` that holds the rows."""
        return self.rows.array if isinstance(self.rows, HostRows) else self.rows

    @property
    def is_spherical(self) -> bool:
        return self.metric.name == "cosine"

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    def take(self, numbers: np.ndarray) -> Array:
        """Return some rows, as `dtype`."""
        taken = self.backend.take(self.rows, numbers)
        return taken if taken.dtype == self.dtype else self.backend.asarray(taken, self.dtype)

    def fetch(self, numbers: np.ndarray) -> np.ndarray:
        """Likewise, on the host."""
        return self.backend.to_numpy(self.take(numbers))

    def host_labels(self) -> np.ndarray:
        """Return each row's centre on the host."""
        return self.backend.to_numpy(self.partition.labels())

    def labels_at(self, numbers: np.ndarray) -> np.ndarray:
        """Likewise for some rows."""
        if isinstance(labels := self.partition.labels(), np.ndarray):
            return labels[numbers]
        return self.backend.to_numpy(self.backend.take(labels.reshape(-1, 1), numbers))[:, 0]

    def reducible_distances(self) -> np.ndarray:
        """Return each row's distance to its centre, or 0 if one of its own would gain nothing."""
        backend, rows = self.backend, self.rows
        distances = backend.to_numpy(self.partition.distances())
        if self.weights is not None:
            distances[self.weights == 0] = 0
        if self.is_spherical:
            origin, plain = np.zeros((1, rows.shape[1])), Metric("euclidean")
            found = nearest_rows(
                backend, self.source, origin, self.dtype, plain, "exact", to_host=True
            )
            is_zero = found[0] == 0
            distances[is_zero | (distances <= 4 * np.finfo(self.dtype).eps)] = 0
        return distances

    def outliers(self, count: int, n_clusters: int) -> Outliers:
        """Return at most ``count`` rows with the largest `reducible_distances`, none of them 0."""
        labels, distances = self.host_labels(), self.reducible_distances()
        far = np.argpartition(distances, -min(count, len(self)))[::-1][:count]
        far = far[distances[far] > 0]
        points = self.fetch(far) if len(far) else np.empty((0, self.rows.shape[1]), self.dtype)
        weights = np.ones(len(far)) if self.weights is None else self.weights[far]
        is_spread = np.bincount(labels[distances > 0], minlength=n_clusters) > 0
        return Outliers(points, distances[far], labels[far], weights, is_spread)

    def are_renumbered(self, first: Array, second: Array, n_clusters: int) -> bool:
        """Whether rows that share a label in ``first`` always share one in ``second``."""
        ours, theirs = self.backend.to_numpy(first), self.backend.to_numpy(second)
        renumbered = np.empty(n_clusters, theirs.dtype)
        renumbered[ours] = theirs
        return np.array_equal(renumbered[ours], theirs)

    def count_labels(self, labels: Array, weights: np.ndarray) -> int:
        """Return how many distinct labels there are, given the ``weights`` of their clusters."""
        sizes = weights if self.weights is None else np.bincount(self.backend.to_numpy(labels))
        return int(np.count_nonzero(sizes))

    def subset(self, numbers: np.ndarray, *, weighted: bool = True) -> Dataset:
        """Copy some rows. If none of them has any weight, they all count alike."""
        weights = self.weights[numbers] if weighted and self.weights is not None else None
        if weights is not None and not weights.any():
            weights = None
        if isinstance(self.rows, HostRows):
            rows = admit(self.backend, self.source[numbers], self.rows.dtype)
        else:
            rows = self.backend.take(self.rows, numbers)
        return Dataset(self.backend, rows, weights, self.metric, self.precision)

    def as_centres(self, points: np.ndarray) -> np.ndarray:
        """Give host points the centres' type and, under cosine, unit length."""
        if self.is_spherical:
            points = unit_vectors(points)
        return np.ascontiguousarray(points, self.dtype)

    def draw(self, count: int, random_state: np.random.RandomState) -> np.ndarray:
        """Draw row numbers by weight, with replacement.

        Like `draw_distinct`, this uses the random state as ``RandomState.choice`` does when it is
        given probabilities, but needs no array of them for unweighted rows.
        """
        fractions = random_state.random_sample(count)
        if self.weights is None:
            return (fractions * len(self)).astype(np.int64)
        return self._running_shares.searchsorted(fractions, side="right")

    def draw_distinct(self, count: int, random_state: np.random.RandomState) -> np.ndarray:
        """Draw row numbers by weight, without replacement."""
        if self.weights is not None:
            shares = self.weights / self.weights.sum()
            return random_state.choice(len(self), count, replace=False, p=shares)
        drawn = np.empty(0, np.int64)
        while (done := len(drawn)) < count:
            ranks = (random_state.random_sample(count - done) * (len(self) - done)).astype(np.int64)
            ranks = ranks[np.sort(np.unique(ranks, return_index=True)[1])]
            # A rank counts only the rows that are left, so step over those already drawn.
            skipped = (np.sort(drawn) - np.arange(done)).searchsorted(ranks, side="right")
            drawn = np.concatenate([drawn, ranks + skipped])
        return drawn

    @cached_property
    def _running_shares(self) -> np.ndarray:
        assert self.weights is not None
        sums = self.weights.cumsum()
        return sums / sums[-1]


class Batches:
    """Up to ``count`` draws of ``size`` rows. Those that are only looked at leave no trace."""

    def __init__(
        self, data: Dataset, size: int, count: int, random_state: np.random.RandomState
    ) -> None:
        self._data, self._size, self._left, self._random_state = data, size, count, random_state
        self._ahead = np.empty((0, size), np.int64)
        self._state: Any = {}

    def look(self, count: int) -> np.ndarray:
        """Return a row of row numbers for each of the next batches: from 1 to ``count``."""
        data, size, count = self._data, self._size, min(count, self._left)
        if not isinstance(source := data.source, Source):
            self._state = self._random_state.get_state(legacy=False) if count > 1 else {}
            self._ahead = data.draw(size * count, self._random_state).reshape(-1, size)
        elif not len(self._ahead):
            at_once = max(1, _POOL_BYTES // (size * (source.shape[1] * source.itemsize + 32)))
            pool = data.draw(size * min(at_once, self._left), self._random_state)
            source.remember(data.backend, pool)
            self._ahead = pool.reshape(-1, size)
        return self._ahead[:count]

    def use(self, count: int) -> None:
        """Count the first of those as drawn."""
        if self._state and count < len(self._ahead):
            self._random_state.set_state(self._state)
            self._random_state.random_sample(count * self._size)
        self._ahead, self._left = self._ahead[count:], self._left - count
