"""Which rows a search may return."""

from __future__ import annotations

from typing import Any, Protocol

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.device.operation import operation


class Subset(Protocol):
    """Some of the rows of an index. It can be used again, by any thread."""

    @property
    def count(self) -> int:
        """How many."""


@operation
def make_subset(
    backend: Backend, mask: Any, numbers: Array | None = None, among: Subset | None = None
) -> Subset:
    """Return the rows ``i`` of ``among`` for which ``mask[numbers[i]]`` is true.

    ``mask`` is a 1-D bool array, NumPy's or CuPy's, of any layout, and may change afterwards.
    ``numbers`` are int64 and by default all of its places. No array is empty.
    """
