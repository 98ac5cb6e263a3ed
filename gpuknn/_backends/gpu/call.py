"""What the steps of one backend operation share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..._config import get_setting
from ..protocol import Array, Metric, NonFiniteError
from .runtime import Runtime
from .views import Matrix

Plan = TypeVar("Plan")

_MOST_WORKSPACE = 704 << 20  # with a batch of queries and answers, under 1 GiB
_LEAST_WORKSPACE = 1 << 20
_MOST_ROWS = 2**31 - 2**16  # row numbers are 32-bit inside the kernels, which round counts up


class Call:
    """The stream that an operation runs on, the memory that it holds, and its kernels' status."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.native = runtime.native
        self.stream = runtime.stream()
        self.held: list[Array] = []
        self._status = runtime.empty(self.native.STATUS_BYTES)
        self.status = runtime.pointer(self._status)
        self.native.clear_status(self.status, self.stream)

    def allocate(self, size: int, dtype: DTypeLike = np.uint8) -> int:
        """Return the address of new memory, which lives as long as `held`."""
        self.held.append(self.runtime.empty(size, dtype))
        return self.runtime.pointer(self.held[-1])

    def view(self, array: Array, metric: Metric) -> Matrix:
        """Describe an array to the kernels. `finish` raises if it is not finite."""
        count, width = array.shape
        if count > _MOST_ROWS:
            raise ValueError(f"The GPU takes at most {_MOST_ROWS:,} rows at once; got {count:,}.")
        matrix = Matrix(self.runtime.pointer(array), width, array.dtype.itemsize == 8, 0, count)
        self.native.check_finite(matrix, self.status, self.stream)
        if metric.name != "cosine":
            return matrix
        inverse_norms = self.allocate(count, np.float64)
        self.native.inverse_norms(matrix, inverse_norms, self.stream)
        return matrix._replace(inverse_norms=inverse_norms)

    def workspace(self, plan_for: Callable[[int], tuple[Plan, int]]) -> tuple[Plan, Array]:
        """Return the roomiest plan whose workspace can be had, and that workspace.

        ``plan_for`` takes a budget in bytes, and gives a plan with the bytes that it needs.
        """
        budget = min(_MOST_WORKSPACE, get_setting("memory_limit") or _MOST_WORKSPACE)
        while True:
            plan, size = plan_for(budget)
            try:
                return plan, self.runtime.empty(size)
            except MemoryError:
                if size > budget or budget <= _LEAST_WORKSPACE:
                    raise
                budget = size // 2

    def finish(self) -> int:
        """Wait for the kernels, and return how many queries they left unanswered."""
        has_nan, has_infinity, unanswered = self.native.read_status(self.status, self.stream)
        if has_nan or has_infinity:
            raise NonFiniteError(has_nan)
        if unanswered:
            self.native.clear_status(self.status, self.stream)
        return int(unanswered)
