"""The operations of a search within groups."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.device.operation import operation
from ..filters import Subset

NOWHERE = 2**62
"""The row of an entry that pads an answer. It sorts after any other, so answers can be merged."""


class Members(NamedTuple):
    """Groups of rows, on the host. A row may be in several, and a group may be empty."""

    rows: np.ndarray
    """Group after group, and ascending in each."""
    starts: np.ndarray
    """Where each group begins, and then the end."""

    def of(self, group: int) -> np.ndarray:
        """Return a group's rows."""
        return self.rows[self.starts[group] : self.starts[group + 1]]


class GroupedRows(Protocol):
    """Rows prepared for `knn_in_groups`. Never changed once built, so threads can share it."""

    @property
    def nbytes(self) -> int:
        """The memory that this holds besides the rows."""


@operation
def group_rows(backend: Backend, rows: Array, metric: Metric, members: Members) -> GroupedRows:
    """Prepare at least one of some finite ``rows``. The result keeps a reference to them."""


@operation
def knn_in_groups(
    backend: Backend,
    grouped: Any,
    queries: Array,
    groups: np.ndarray,
    k: int,
    allowed: Subset | None,
) -> tuple[Found, np.ndarray]:
    """As `knn`, among the allowed rows of each query's group, padded with (infinity, `NOWHERE`).

    It may leave queries of groups that have rows unanswered, where a search of that group alone
    is the better way. Their places come second, on the host, as ``groups`` is.
    """
