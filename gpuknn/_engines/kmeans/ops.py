"""The operations of k-means, and of finding the nearest centre."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.device.operation import operation


class Step(NamedTuple):
    """What `Partition.step` found."""

    changed: int
    """Rows whose label differs from the one that the step before saw; all rows, at first."""
    shift: float
    """The sum of the squared distances that the centres moved."""
    n_empty: int
    """Clusters with no weight. If there are any, the step has moved nothing."""


class Averaged(NamedTuple):
    """What `average_batches` leaves. Only the reports are on the host."""

    points: Sequence[Array] | Array
    """The means after each batch."""
    weights: Sequence[Array] | Array
    reports: np.ndarray
    """For each batch: its cost, the means' squared move, and the least and the greatest weight."""


class Candidates(NamedTuple):
    """What `Rounds.draw` found, on the host."""

    numbers: np.ndarray
    distances: np.ndarray
    """From each to the nearest of the rows chosen so far."""
    gains: np.ndarray
    """In proportion to an estimate of what choosing each alone would take off the total."""


class Rounds(Protocol):
    """Choices of many rows at once."""

    def draw(self, fractions: np.ndarray, n_sample: int) -> Candidates:
        """Draw a candidate for each fraction but the last, which draws the rows that judge them."""

    def add(self, points: np.ndarray) -> None:
        """Lower the costs to those of these chosen rows."""


class Seeding(Protocol):
    """The cost of each row to the nearest of the rows chosen so far, for k-means++."""

    def choose_each(self, fractions: np.ndarray) -> np.ndarray:
        """Choose a row for each row of ``fractions`` in turn, and return their numbers.

        A fraction draws the first row at which the running sum of weight times cost reaches that
        share of the total. The first of those candidates that lowers the total most is chosen.
        """

    def rounds(self, n_centres: int) -> Rounds | None:
        """Return None if that many rows are better chosen one by one."""


class Partition(Protocol):
    """Weighted rows, divided among centres. Every row always belongs to its nearest centre.

    The metric is euclidean, whose cost is the squared distance, or cosine, whose cost is the
    distance. Under cosine, sums are of the rows as unit vectors, and `step` makes unit centres.
    Ties go to the lowest centre. All but `labels` and `distances` return host values.

    Several ``groups`` are as many euclidean problems side by side: rows and centres are each cut
    into that many equal runs, and a row sees only its own run's centres. Then only `place`, `step`,
    `centres`, `weights` and `labels` are used, and an empty cluster keeps its centre while the
    others move. Their rows lie about the origin, and near-ties may go either way.
    """

    @property
    def variance(self) -> float:
        """The unweighted variance of a feature (of unit rows, under cosine), averaged."""

    def seeding(self, first: int) -> Seeding:
        """Begin k-means++ with row ``first`` chosen. This needs no centres."""

    def place(self, centres: np.ndarray) -> None:
        """Replace the centres with any number of finite ones, and label the rows again."""

    def step(self) -> Step:
        """Move each centre to the weighted mean of its rows, and label the rows again."""

    def centres(self) -> np.ndarray:
        """The centres, of the type that the rows are computed in."""

    def weights(self) -> np.ndarray:
        """Each cluster's total weight, in float64."""

    def sums(self) -> np.ndarray:
        """Each cluster's weighted sum of rows, in float64."""

    def labels(self) -> Array:
        """A new int32 array of each row's centre."""

    def distances(self) -> Array:
        """A new array of each row's distance to its centre, by direct subtraction."""

    def inertia(self) -> float:
        """The sum of weight times cost, by direct subtraction."""


class Batch(Protocol):
    """Weighted rows that running means take in once. Centres are as for `Partition.place`."""

    def merge(
        self, centres: np.ndarray, points: np.ndarray, held: np.ndarray, exponent: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take each row into the mean of its nearest centre, and return new means and weights.

        The means are float64 ``points`` of weight ``held``. A row counts for its weight times
        ``2**exponent``.
        """

    def label(self, centres: np.ndarray) -> tuple[Array, float]:
        """Return `Partition.labels` and `Partition.inertia` for these centres."""


@operation
def small_batch(
    backend: Backend, rows: Array, weights: np.ndarray | None, metric: Metric, n_centres: int
) -> Batch | None:
    """Return None unless the rows are so few that preparing a `Partition` would not pay.

    `Batch.merge` raises `BadValueError` if they are not finite.
    """


@operation
def nearest_centres(
    backend: Backend, X: Array, Y: Array, metric: Metric, precision: Precision
) -> tuple[Array, Array]:
    """Return the distance from each row of ``X`` to the nearest row of ``Y``, and its number.

    ``Y`` has the type that ``X`` is computed in. Both results are 1-D, and equal those of `knn`
    with ``k=1``. Raises `BadValueError` if the metric cannot take a value.
    """


@operation
def average_batches(
    backend: Backend, rows: Array, size: int, points: Array, weights: np.ndarray, metric: Metric
) -> Averaged:
    """Take finite rows into running means, ``size`` at a time, each row into the nearest.

    The means are float64 ``points`` that stand for ``weights`` rows, and are left as they are.
    Under cosine, rows count as unit vectors. The same batches give the same bits in any run.
    """


@operation
def make_partition(
    backend: Backend,
    rows: Array,
    weights: np.ndarray | None,
    metric: Metric,
    precision: Precision,
    groups: int = 1,
    n_centres: int | None = None,
) -> Partition:
    """Prepare rows of any kept type for k-means. It refers to them, and has no centres yet.

    ``weights`` are finite float64 values on the host. Raises `BadValueError` if the rows are
    not finite. If ``n_centres`` are sure to be placed, a GPU starts on what they will need.
    """
