"""Sequences of arrays that differ in length."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._core.device.cpu.extension import Missing

try:
    from . import _cut
except ImportError as error:
    _cut = Missing(error)  # type: ignore[assignment]


class RaggedArray(Sequence[Any]):
    """An array for each query, as ``radius_neighbors`` returns them for CuPy or torch queries.

    It is read like scikit-learn's array of arrays, but makes each view only when it is asked for.
    A slice with a step of 1 is another `RaggedArray`, and any other slice is a list.

    Attributes
    ----------
    values : 1-D CuPy array or torch tensor
        All the queries' entries, end to end.
    starts : int64 ndarray of shape (n_queries + 1,)
        On the host. Query ``i`` has ``values[starts[i]:starts[i + 1]]``.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuknn import RaggedArray
    >>> list(RaggedArray(np.array([7, 8, 9]), np.array([0, 2, 3])))
    [array([7, 8]), array([9])]
    """

    def __init__(self, values: Any, starts: np.ndarray) -> None:
        self.values = values
        self.starts = starts

    @property
    def shape(self) -> tuple[int]:
        """The number of queries, as a tuple."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            if not -len(self) <= (place := operator.index(key)) < len(self):
                raise IndexError(f"index {place} is out of bounds for {len(self)} queries")
            place %= len(self)
            return self.values[int(self.starts[place]) : int(self.starts[place + 1])]
        places = range(len(self))[key]
        if places.step != 1:
            return [self[place] for place in places]
        starts = self.starts[places.start : places.start + len(places) + 1]
        return RaggedArray(self.values[int(starts[0]) : int(starts[-1])], starts - starts[0])

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:end] for start, end in pairwise(self.starts.tolist()))

    def __repr__(self) -> str:
        return f"<RaggedArray of {len(self)} arrays, with {len(self.values)} {self.values.dtype}>"


def object_array(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Cut a flat array into scikit-learn's array of arrays, with no copy."""
    arrays = np.empty(len(starts) - 1, object)
    _cut.cut(np.ascontiguousarray(values), np.ascontiguousarray(starts, np.int64), arrays)
    return arrays
