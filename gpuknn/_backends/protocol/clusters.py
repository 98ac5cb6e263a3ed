"""What k-means asks of a backend."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from .basics import Array


class Step(NamedTuple):
    """What `Partition.step` found."""

    changed: int
    """Rows whose label differs from the one that the step before saw; all rows, at first."""
    shift: float
    """The sum of the squared distances that the centres moved."""
    n_empty: int
    """Clusters with no weight. If there are any, the step has moved nothing."""


class Seeding(Protocol):
    """The cost of each row to the nearest of the rows chosen so far, for k-means++."""

    @property
    def max_candidates(self) -> int:
        """How many candidates are worth drawing at once, or 0 to draw for one choice at a time."""

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replace the candidates, and return their row numbers and their unweighted costs.

        Each is the first row at which the running sum of weight times cost reaches that fraction of
        the total.
        """

    def choose(self, slots: np.ndarray) -> int:
        """Choose the first of these candidates that lowers the total most, and return its slot."""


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
        """The centres, of the rows' type."""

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
