"""A device's memory. What runs on the device is an `Operation` of some engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..base.types import Array


class Backend(Protocol):
    """The CPU or one GPU. Algorithms do no arithmetic on its arrays, for which CuPy would compile
    kernels."""

    @property
    def name(self) -> str:
        """What ``device_`` reports: ``"cpu"`` or ``"cuda:N"``."""

    def scope(self, X: object) -> AbstractContextManager[object]:
        """Make the device, and the stream that the owner of ``X`` works on, current.

        Every other method, and every operation, is called inside such a scope.
        """

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array, or raise MemoryError."""

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Allocate an array on the host that this backend can read in place."""

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        """Bring a 2-D NumPy or CuPy array of any layout, or `Sliced` rows, into this memory."""

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """Bring a 1-D or 2-D array to the host, into a C-contiguous ``out`` if one is given."""

    def free_bytes(self, enough: float = np.inf) -> int | None:
        """Return the memory that can still be allocated, at most; None on the CPU.

        It may stop counting once it has found ``enough``.
        """

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[Array]:
        """Yield `asarray` of ``size`` rows at a time. Each part lasts until the next is asked for.

        From the host to a GPU, the next is copied meanwhile, so two are in its memory.
        """

    def check_finite(self, rows: Array) -> None:
        """Raise `BadValueError` unless a 2-D array of rows is finite. Either way, any stream may
        read the array afterwards."""

    def pack_bits(self, X: Any) -> Any:
        """Return ``numpy.packbits(X, axis=1)`` of NumPy's or CuPy's booleans, in any layout.

        The result is on the host if ``X`` is, and otherwise in this backend's memory.
        """

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Gather rows of a 2-D array, which may be from `host_empty`, by numbers on the host."""

    def write(self, array: Array, first: int, rows: Array) -> None:
        """Overwrite a run of rows with another `Array` of their type.

        CuPy's own assignment compiles a kernel for a single row, and CuPy 13 has none for bfloat16.
        """

    def put(self, array: Array, rows: np.ndarray, values: Any) -> None:
        """Overwrite distinct rows of a 2-D array, with values on the host or in another `Array`."""
