"""The operation behind a distance matrix."""

from __future__ import annotations

from ..._core.base.types import Array, Metric, Precision
from ..._core.device.backend import Backend
from ..._core.device.operation import operation


@operation
def pairwise(
    backend: Backend,
    X: Array,
    Y: Array,
    metric: Metric,
    precision: Precision,
    first: int | None = None,
) -> Array:
    """Return the distances from each row of ``X`` to each row of ``Y``.

    ``X`` is queries and ``Y`` is rows, as for an exact search. Both have one type, unless ``Y`` has
    16 bits a value or fewer.

    If ``X`` is the rows of ``Y`` from ``first`` on, a row's distance to itself is exact at any
    precision, except under inner product. A row of the result does not depend on the other rows
    of ``X``. Raises `BadValueError` if the metric cannot take a value.
    """
