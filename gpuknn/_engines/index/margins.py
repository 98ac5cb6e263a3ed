"""The terms of a search that suits its effort to each query, and says where it may fall short."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.base.types import Array

SURE = 0
DOUBTFUL = 1
"""The query has an answer, but more effort is likely to find a better one."""
DECLINED = 2
"""The query would take more effort than was allowed, and its answer is all (infinity, -1)."""


class Margin(NamedTuple):
    """How far beyond the nearest lists or rows a search goes.

    Effort is counted in the lists that a query probes, or in the rows that its beam holds.
    """

    share: float
    """Positive. `Lists.attempt` and `Graph.attempt` say what it is a share of."""
    maximum: int
    """The effort that a query may take."""
    usual: int
    """What an ordinary query takes. A backend plans by it, and it changes no effort."""
    counts: bool = False
    """Whether to report every query's effort."""


class Attempt(NamedTuple):
    """The answers of such a search. The last two arrays are on the host."""

    distances: Array
    indices: Array
    verdicts: np.ndarray | None
    """`SURE`, `DOUBTFUL` or `DECLINED` for each query. It may be None if all are sure."""
    efforts: np.ndarray | None
    """If `Margin.counts`: what each query took or, if it was declined, would have taken."""
