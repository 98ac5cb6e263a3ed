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


class ExactIndex(Protocol):
    """Rows prepared for exact search. Never changed once built, so threads can share it."""

    @property
    def rows(self) -> Array:
        """The float32 or float64 rows, as they were given."""

    @property
    def metric(self) -> Metric:
        """The metric that the rows were prepared for."""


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

    def to_numpy(self, array: Array) -> np.ndarray:
        """Bring one of this backend's arrays to the host."""

    def prepare(self, rows: Array, metric: Metric) -> ExactIndex:
        """Prepare ``rows`` for `knn`. The index keeps a reference to them.

        Raises `NonFiniteError` if they hold NaN or infinity.
        """

    def knn(self, index: Any, queries: Array, k: int, precision: Precision) -> tuple[Array, Array]:
        """Return the distances and int64 row numbers of each query's ``k`` nearest rows.

        ``queries`` are at least as precise as the rows, and give the distances their type. Each
        answer is sorted by (distance, row) and does not depend on the other queries. Raises
        `NonFiniteError` if the queries hold NaN or infinity.
        """

    def drop_self(self, distances: Array, indices: Array, first: int) -> tuple[Array, Array]:
        """Take one column out of the answers for rows ``first``, ``first + 1``, and so on.

        Each loses its own number. If copies have crowded that out, so that all its distances are
        equal, it loses its first entry; if nearer rows have, as under inner product, its last.
        """


class NonFiniteError(ValueError):
    """A backend met NaN or infinity. The estimators reword it as scikit-learn would."""

    def __init__(self, has_nan: bool) -> None:
        super().__init__(has_nan)
        self.has_nan = has_nan
