"""The operations that turn neighbours into predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.device.operation import operation


class Voters(NamedTuple):
    """Each query's neighbours, and what each of them counts for. Weights are summed in float64,
    in the order of the neighbours."""

    indices: Array
    """int64, of shape (n_queries, k) or, with ``starts``, query after query."""
    weighting: Literal["uniform", "distance", "given"] = "uniform"
    """Under ``"distance"`` a weight is 1 / value. If any of a query's is infinite, those count 1
    and the others 0."""
    values: Array | None = None
    """float32 or float64, of the same shape: the distances, or the weights that are given. None
    under ``"uniform"``."""
    starts: np.ndarray | None = None
    """As in `Within`, if queries differ in how many voters they have. Some may have none."""

    @property
    def n_queries(self) -> int:
        return len(self.indices) if self.starts is None else len(self.starts) - 1


@operation
def distinct_labels(backend: Backend, column: Any) -> tuple[np.ndarray, Array]:
    """Return a column's distinct values, ascending and on the host, and the int32 place of
    each of its values among them, as `numpy.unique` does.

    It is a 1-D array of numbers or bools, NumPy's or CuPy's, of any layout.
    """


@operation
def vote(
    backend: Backend, voters: Voters, labels: Sequence[Array], classes: Sequence[Array]
) -> Array:
    """Return each query's heaviest class, or the first of several, for each output.

    An output has the int32 label of every row, and the 1-D table that those are places in. The
    tables are as for `look_up`, and of one type, which the result of shape
    (n_queries, n_outputs) has too. A class with no voters weighs 0, and takes no memory.
    """


@operation
def class_shares(backend: Backend, voters: Voters, labels: Array, n_classes: int) -> Array:
    """Return each class's share of each query's weight, in float64, for one output.

    If a query's weights sum to 0, they are not divided.
    """


@operation
def any_weightless(backend: Backend, weights: Array) -> bool:
    """Return whether any row of a 2-D array of floats is all zeros."""


@operation
def average_targets(backend: Backend, voters: Voters, targets: Array) -> Array:
    """Return each query's weighted mean of its neighbours' ``targets``, in their type.

    ``targets`` are float32 or float64, of shape (n_rows, n_outputs). The mean of none is NaN.
    """


@operation
def measure_localities(backend: Backend, voters: Voters) -> Array:
    """Return each row's reach and density, in float64 and of shape (n_rows, 2).

    The queries are the rows, and the values are the ascending distances to k others. A row's reach
    is the last of its own. A query's density is 1 / (1e-10 + the mean, over its neighbours, of the
    greater of the distance and the neighbour's reach).
    """


@operation
def score_outliers(backend: Backend, voters: Voters, localities: Array) -> Array:
    """Return minus the mean density of each query's k neighbours over the query's own, in float64
    and of shape (n_queries, 1). The values are distances."""
