"""Which rows a search may return, and what is made of those that it finds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from .basics import Array

Found: TypeAlias = tuple[Array, Array]
"""Distances and int64 row numbers, with a line for each query, sorted by (distance, row)."""


class Subset(Protocol):
    """Some of the rows of an index. It can be used again, by any thread."""

    @property
    def count(self) -> int:
        """How many."""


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
    """Raise MemoryError if a radius holds more rows than `Backend.within` was to allow."""
    if maximum is not None and count > maximum:
        raise MemoryError(f"The radius holds more than {maximum:,} neighbours.")


class Voters(NamedTuple):
    """Each query's neighbours, and what each of them counts for. Weights are summed in float64,
    in the order of the neighbours."""

    indices: Array
    """int64, of shape (n_queries, k)."""
    weighting: Literal["uniform", "distance", "given"] = "uniform"
    """Under ``"distance"`` a weight is 1 / value. If any of a query's is infinite, those count 1
    and the others 0."""
    values: Array | None = None
    """float32 or float64, of the same shape: the distances, or the weights that are given."""
