"""Which rows a search may return, and what it calls them."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Found
from ..._core.device.backend import Backend
from ..._core.device.operation import operation


class Subset(Protocol):
    """Some of the rows of an index. It can be used again, by any thread."""

    @property
    def count(self) -> int:
        """How many."""

    @property
    def mask(self) -> Array:
        """A bool for each row of the index."""


class Naming(NamedTuple):
    """What an answer calls some rows: the int64 values of a table, or else those from ``first``."""

    count: int  # type: ignore[assignment]
    table: Array | None
    first: int


@operation
def make_subset(
    backend: Backend,
    mask: Any,
    numbers: Array | None = None,
    among: Subset | None = None,
    is_shared: bool = True,
) -> Subset:
    """Return the rows ``i`` of ``among`` for which ``mask[numbers[i]]`` is true.

    ``mask`` is a 1-D bool array, NumPy's or CuPy's, of any layout, and may change afterwards.
    ``numbers`` are int64 and by default all of its places. No array is empty. Unless the result
    ``is_shared``, only this call may use it, which saves a wait.
    """


@operation
def list_subset(backend: Backend, count: int, rows: np.ndarray, among: Subset | None) -> Subset:
    """Return those of some distinct ``rows``, out of ``count``, that are ``among`` the others.

    They are on the host, and there is at least one. Only this call may use the result.
    """


@operation
def name_rows(backend: Backend, rows: Array, first: Naming, second: Naming) -> Array:
    """Return the names of int64 ``rows``, of which the ``second`` follow the ``first``.

    Any other number becomes -1.
    """


@operation
def drop_excluded(
    backend: Backend, found: Found, ids: Array, ranges: np.ndarray, k: int
) -> tuple[Found, Array]:
    """Keep the first ``k`` entries of answer ``i`` that are not in ``ids[slice(*ranges[i])]``.

    Answers have at least ``k`` entries, and both they and the result are padded with (infinity,
    -1). ``ids`` is an int64 column, and ``ranges`` is on the host. The second result is how many
    each has lost before its ``k`` were complete, as int32.
    """
