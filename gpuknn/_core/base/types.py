"""The terms that all the operations share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .elements import ELEMENTS, FLOAT32, FLOAT64

BIT_METRICS = ("bitwise_hamming", "bitwise_jaccard")

Array: TypeAlias = Any
"""A C-contiguous array in a backend's own memory: NumPy on the CPU, CuPy on a GPU."""

Precision: TypeAlias = Literal["exact", "3xtf32", "tf32"]


class Metric(NamedTuple):
    """A metric by its canonical name. Only ``"minkowski"`` reads ``p``."""

    name: str
    p: float = 2.0
    n_booleans: int = 0
    """Under ``"hamming"`` and ``"jaccard"``: the width of boolean rows that have been packed."""

    @property
    def takes_bits(self) -> bool:
        """Whether rows and queries are uint8, with eight features in each byte."""
        return self.n_booleans > 0 or self.name in BIT_METRICS

    def distance_dtype(self, queries: np.dtype) -> np.dtype:
        """The type of the distances from queries of this type."""
        if self.takes_bits:
            return FLOAT64 if self.n_booleans else FLOAT32
        return ELEMENTS[queries].real

    @property
    def has_product_form(self) -> bool:
        """Whether the distance can be written with one dot product."""
        return self.name in ("euclidean", "sqeuclidean", "cosine", "correlation", "inner_product")

    @property
    def takes_distributions(self) -> bool:
        """Whether rows must not be negative, and are divided by their sums."""
        return self.name in ("hellinger", "jensenshannon")


class Sliced:
    """Rows that exist only a slice at a time. `Backend.asarray` and `Backend.stream` take them."""

    shape: tuple[int, int]
    dtype: np.dtype
    is_on_host: bool
    """Whether the slices are NumPy's arrays, and not CuPy's."""
    origin: Any

    def __len__(self) -> int:
        return self.shape[0]

    def slices(self, size: int) -> Iterator[Any]:
        """Yield all the rows, ``size`` at a time or, on the host, a multiple of that."""
        raise NotImplementedError

    def copy(self, backend: Any, dtype: np.dtype) -> Array:
        """Return all the rows in a new `Array`."""
        raise NotImplementedError

    def parts(self, size: int) -> Iterator[Any]:
        """Yield all the rows, ``size`` at a time."""
        for rows in self.slices(size):
            yield from (rows[first : first + size] for first in range(0, len(rows), size))


class HostRows:
    """Rows too large for a GPU's memory, left in a host array of any type and layout.

    `prepare_index` and `make_partition` accept them in place of an `Array`, and convert them
    to ``dtype`` a part at a time. A `Partition` of them gives NumPy arrays. `Backend.take` and
    `Backend.asarray` accept them too. If others can change the array, ``check`` raises once they
    have. For as long as k-means fits, the array may be a `Source`.
    """

    MAX_PART_BYTES = 256 << 20

    def __init__(
        self, array: Any, dtype: np.dtype, check: Callable[[], None] | None = None
    ) -> None:
        self._array, self.dtype, self.shape = array, dtype, (len(array), int(array.shape[1]))
        self.check = check or (lambda: None)

    @property
    def array(self) -> Any:
        """The host array, once it is checked."""
        self.check()
        return self._array

    @property
    def nbytes(self) -> int:
        """Of the host array."""
        return int(self._array.nbytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.array[rows]


class BadValueError(ValueError):
    """A backend met a value that it cannot take. The caller rewords it as scikit-learn would."""

    def __init__(self, kind: Literal["nan", "infinity", "negative"]) -> None:
        super().__init__(kind)
        self.kind = kind


Found: TypeAlias = tuple[Array, Array]
"""Distances and int64 row numbers, with a row for each query, sorted by (distance, row)."""
