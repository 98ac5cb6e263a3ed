"""The operations of exact search, and those that edit its answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Found, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.device.operation import operation
from ..filters import Subset


class ExactIndex(Protocol):
    """Rows prepared for exact search. Never changed once built, so threads can share it."""

    @property
    def rows(self) -> Array:
        """The rows as they were given, in any type that rows are kept in."""

    @property
    def nbytes(self) -> int:
        """The memory that this holds besides them."""

    @property
    def metric(self) -> Metric:
        """The metric that the rows were prepared for."""


class Within(NamedTuple):
    """The rows within a radius, query after query."""

    starts: np.ndarray
    """int64 and on the host: where each query's rows begin, and then the end."""
    distances: Array
    """None once they are known not to be wanted. A backend always gives them."""
    indices: Array

    def converted(self, convert: Callable[[Array], Array]) -> Within:
        """The same answers, in other arrays."""
        distances = None if self.distances is None else convert(self.distances)
        return Within(self.starts, distances, convert(self.indices))


def check_max_entries(count: int, maximum: int | None) -> None:
    """Raise MemoryError if a radius holds more rows than `rows_within` was to allow."""
    if maximum is not None and count > maximum:
        raise MemoryError(f"The radius holds more than {maximum:,} neighbours.")


@operation
def prepare_index(backend: Backend, rows: Array, metric: Metric, n_finite: int = 0) -> ExactIndex:
    """Prepare ``rows`` for `knn`. The index keeps a reference to them.

    Raises `BadValueError` if the metric cannot take one of their values. The first ``n_finite``
    rows are known to be finite, which may save a pass over them.
    """


@operation
def knn(
    backend: Backend,
    index: Any,
    queries: Array,
    k: int,
    precision: Precision,
    allowed: Subset | None = None,
) -> Found:
    """Return each query's ``k`` nearest rows, of at least ``k`` that are ``allowed``.

    ``queries`` are at least as precise as the type that the rows are computed in, or are bits as
    the rows are. The distances have their `Metric.distance_dtype`. An answer does not depend on
    the other queries. With ``allowed``, the precision is exact.
    Raises `BadValueError` if the metric cannot take one of the queries' values.
    """


@operation
def knn_of_rows(backend: Backend, index: Any, k: int, dtype: np.dtype) -> Found | None:
    """As `knn`, for all the rows as queries of this type, if that is quicker than batches of them.

    Otherwise, or without the memory for it, returns None.
    """


@operation
def knn_among(
    backend: Backend, rows: Array, metric: Metric, queries: Array, k: int, allowed: Subset | None
) -> Found:
    """As `knn`, for finite rows that are not prepared, and may be from `host_empty`.

    It takes time for the allowed rows only.
    """


@operation
def rows_within(
    backend: Backend,
    index: Any,
    queries: Array,
    radius: float,
    first: int | None = None,
    by_row: bool = False,
    maximum: int | None = None,
) -> Within:
    """Return the rows whose distance, as `knn` gives it, is at most ``radius``.

    The radius may be negative or infinite, and is rounded to the distances' type. If the queries
    are the rows from ``first`` on, none finds itself. A query's rows are sorted by (distance,
    row), or else ``by_row``. Raises as `knn` does, and MemoryError if there are more than
    ``maximum`` in all; a GPU knows that before it stores them.
    """


@operation
def count_within(backend: Backend, index: Any, queries: Array, radius: float) -> np.ndarray:
    """Return, on the host, how many rows `rows_within` finds for each query, keeping none."""


@operation
def drop_own_rows(
    backend: Backend, distances: Array, indices: Array, own: int | np.ndarray
) -> Found:
    """Take one column out of the answers for the rows ``own``, or for those from ``own`` on.

    Each loses its own number. If copies have crowded that out, so that all its distances are
    equal, it loses its first entry; if nearer rows have, as under inner product, its last. So
    does one whose number in ``own``, which is on the host, is -1.
    """


@operation
def merge_found(backend: Backend, first: Found, second: Found, offset: int, k: int) -> Found:
    """Return the first ``k`` entries of two answers together, padded with (infinity, -1).

    ``offset`` is added to the second's row numbers, after which the two have none in common.
    Their distances have one type, neither is padded, and either may have no columns.
    """


@operation
def look_up(backend: Backend, table: Array, places: Array) -> Array:
    """Return ``table[places]``, for a 1-D table of numbers or bools and valid int64 places."""
