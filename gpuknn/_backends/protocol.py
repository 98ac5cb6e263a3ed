"""The operations that a backend offers to the algorithms."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = Any
"""A C-contiguous array in a backend's own memory: NumPy on the CPU, CuPy on a GPU."""

Precision: TypeAlias = Literal["exact", "3xtf32", "tf32"]


class Metric(NamedTuple):
    """A metric by its canonical name. Only ``"minkowski"`` reads ``p``."""

    name: str
    p: float = 2.0

    @property
    def has_product_form(self) -> bool:
        """Whether the distance can be written with one dot product."""
        return self.name in ("euclidean", "sqeuclidean", "cosine", "correlation", "inner_product")

    @property
    def takes_distributions(self) -> bool:
        """Whether rows must not be negative, and are divided by their sums."""
        return self.name in ("hellinger", "jensenshannon")


class ExactIndex(Protocol):
    """Rows prepared for exact search. Never changed once built, so threads can share it."""

    @property
    def rows(self) -> Array:
        """The float32 or float64 rows, as they were given."""

    @property
    def metric(self) -> Metric:
        """The metric that the rows were prepared for."""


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
    def most_candidates(self) -> int:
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


class Backend(Protocol):
    """Coarse operations, each about as wide as a fused kernel."""

    @property
    def name(self) -> str:
        """What ``device_`` reports: ``"cpu"`` or ``"cuda:N"``."""

    def scope(self, X: object) -> AbstractContextManager[object]:
        """Make the device, and the stream that the owner of ``X`` works on, current.

        Every other method is called inside such a scope.
        """

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array, or raise MemoryError."""

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        """Bring a 2-D NumPy or CuPy array of any layout into this backend's memory."""

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """Bring a 1-D or 2-D array to the host, into a C-contiguous ``out`` if one is given."""

    def prepare(self, rows: Array, metric: Metric) -> ExactIndex:
        """Prepare ``rows`` for `knn`. The index keeps a reference to them.

        Raises `BadValueError` if the metric cannot take one of their values.
        """

    def knn(self, index: Any, queries: Array, k: int, precision: Precision) -> tuple[Array, Array]:
        """Return the distances and int64 row numbers of each query's ``k`` nearest rows.

        ``queries`` are at least as precise as the rows, and give the distances their type. Each
        answer is sorted by (distance, row) and does not depend on the other queries. Raises
        `BadValueError` if the metric cannot take one of their values.
        """

    def drop_self(self, distances: Array, indices: Array, first: int) -> tuple[Array, Array]:
        """Take one column out of the answers for rows ``first``, ``first + 1``, and so on.

        Each loses its own number. If copies have crowded that out, so that all its distances are
        equal, it loses its first entry; if nearer rows have, as under inner product, its last.
        """

    def pairwise(
        self, X: Array, Y: Array, metric: Metric, precision: Precision, first: int | None = None
    ) -> Array:
        """Return the distances from each row of ``X`` to each row of ``Y``, both of one type.

        If ``X`` is the rows of ``Y`` from ``first`` on, a row's distance to itself is exact at any
        precision, except under inner product. A row of the result does not depend on the other rows
        of ``X``. Raises `BadValueError` if the metric cannot take a value.
        """

    def nearest(
        self, X: Array, Y: Array, metric: Metric, precision: Precision
    ) -> tuple[Array, Array]:
        """Return the distance from each row of ``X`` to the nearest row of ``Y``, and its number.

        Both results are 1-D, and equal those of `knn` with ``k=1``. Raises `BadValueError` if the
        metric cannot take a value.
        """

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Gather rows of a 2-D array, by their numbers on the host."""

    def partition(
        self, rows: Array, weights: np.ndarray | None, metric: Metric, precision: Precision
    ) -> Partition:
        """Prepare rows for k-means. It keeps a reference to them, and has no centres yet.

        ``weights`` are finite float64 values on the host. Raises `BadValueError` if the rows are
        not finite.
        """


class BadValueError(ValueError):
    """A backend met a value that it cannot take. The caller rewords it as scikit-learn would."""

    def __init__(self, kind: Literal["nan", "infinity", "negative"]) -> None:
        super().__init__(kind)
        self.kind = kind
