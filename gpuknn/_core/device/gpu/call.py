"""What the steps of one backend operation share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ...base.elements import KEPT
from ...base.memory_limit import WORKSPACE_SHARE, share_of_limit
from ...base.types import Array, BadValueError, Metric
from ..card import Overrides, current_overrides
from .recording import spoil, this_thread
from .runtime import Runtime
from .views import NORMALISING, strided_at

if TYPE_CHECKING:
    from ._native import Answers, Items, Matrix, Strided

Plan = TypeVar("Plan")
Shape = TypeVar("Shape")

# The pool may come to hold two of these. With a batch of queries and answers, that is under 1 GiB.
_MAX_WORKSPACE = 400 << 20
_MIN_WORKSPACE = 32 << 10
_MAX_ROWS = 2**31 - 2**16  # row numbers are 32-bit inside the kernels, which round counts up
_INT64 = np.dtype(np.int64)
_PLAIN = Metric("euclidean")


def workspace_budget(maximum: int = _MAX_WORKSPACE) -> int:
    """The bytes that a call may take, under the configured limit."""
    return share_of_limit(WORKSPACE_SHARE, maximum)


def check_count(count: int) -> None:
    """Raise ValueError if the kernels cannot number this many rows."""
    if count > _MAX_ROWS:
        raise ValueError(f"The GPU takes at most {_MAX_ROWS:,} rows at once; got {count:,}.")


def check_numbers(rows: np.ndarray, count: int) -> None:
    """Raise IndexError before a row number that is out of range reaches a kernel."""
    if len(rows) and not 0 <= rows.min() <= rows.max() < count:
        raise IndexError(f"Row numbers must be from 0 to {count - 1}.")


class Call:
    """The stream that an operation runs on, the memory that it holds, and its kernels' status.

    Memory may be dropped while kernels still use it: the pool hands it out again only on the same
    stream.
    """

    def __init__(self, runtime: Runtime, budget: int = _MAX_WORKSPACE) -> None:
        self.runtime = runtime
        self.native = runtime.native
        self.stream = runtime.stream()
        self.held: list[Array] = []
        self.budget = share_of_limit(WORKSPACE_SHARE, budget)
        self._workspace: Any = None
        if (recording := this_thread.recording) is None:
            self.status, self._flags, self._clear = runtime.status()
        else:
            self.status, self._flags, self._clear = recording.status
            recording.held.append(self.held)
        self._flags[:] = self._clear

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.native.wait_for(self.stream)  # no kernel may raise a flag in a later call

    def allocate(self, size: int, dtype: DTypeLike = np.uint8) -> int:
        """Return the address of new memory, which lives as long as `held`."""
        self.held.append(self.runtime.empty(size, dtype))
        return self.runtime.pointer(self.held[-1])

    def new_answers(self, count: int, k: int, dtype: DTypeLike) -> tuple[Array, Array, Answers]:
        """Allocate distances and row numbers that outlive the call, and describe them."""
        card = self.runtime
        distances, indices = card.empty((count, k), dtype), card.empty((count, k), _INT64)
        answers = self.native.Answers(
            distances=card.pointer(distances), indices=card.pointer(indices), k=k
        )
        return distances, indices, answers

    def upload(self, values: np.ndarray, dtype: DTypeLike) -> int:
        """Return the address of a copy of a host array, which lives as long as `held`."""
        self.held.append(
            self.runtime.upload(values.reshape(len(values), math.prod(values.shape[1:])), dtype)
        )
        return self.runtime.pointer(self.held[-1])

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Free what the block allocates, and give back what it takes from the budget."""
        count, budget = len(self.held), self.budget
        try:
            yield
        finally:
            del self.held[count:]
            self.budget = budget

    def column(self, array: Any) -> Strided:
        """Describe a 1-D NumPy or CuPy array of any layout, bringing it to the card if need be."""
        if not self.runtime.is_resident(array):
            array = self.runtime.upload(array[:, None], array.dtype)
            self.held.append(array)
        return strided_at(self.runtime, self.runtime.pointer(array), array)

    def items(self, array: Array) -> Items:
        """Describe an array as a run of items."""
        data = self.runtime.pointer(array)
        return self.native.Items(data=data, count=array.size, item_size=array.itemsize)

    def view(
        self, array: Array, metric: Metric = _PLAIN, only: Callable[[Matrix], Matrix] | None = None
    ) -> Matrix:
        """Describe an array to the kernels, or ``only`` some of its rows."""
        count, width = array.shape
        check_count(count)
        data, kind = self.runtime.readable_pointer(array), KEPT[array.dtype].name
        if kind == "uint8" and metric.takes_bits:
            kind, width = (
                ("booleans", metric.n_booleans) if metric.n_booleans else ("bits", 8 * width)
            )
        matrix = self.native.Matrix(data=data, width=width, type=kind, first=0, count=count)
        if only is not None:
            matrix = only(matrix)
        if (normalising := NORMALISING.get(metric.name)) is None:
            return matrix
        normalisers = self.allocate(2 * count, np.float64)
        self.budget -= 16 * count
        self.native.find_normalisers(
            matrix, kind=normalising, out=normalisers, status=self.status, stream=self.stream
        )
        return matrix._replace(normalisers=normalisers)

    def check_finite(self, *matrices: Matrix) -> None:
        """Have `finish` raise `BadValueError` if a matrix holds NaN or infinity."""
        for matrix in matrices:
            self.native.check_finite(matrix, status=self.status, stream=self.stream)

    def workspace(
        self, sized_plan: Callable[[Runtime, Shape, Overrides, int], tuple[Plan, int]], shape: Shape
    ) -> tuple[Plan, int]:
        """Return the roomiest plan whose workspace can be had, and that workspace's address.

        ``sized_plan`` takes a budget in bytes, and gives a plan with the bytes that it needs. The
        workspace lasts until the next one is asked for.
        """
        self._workspace = None
        budget = max(self.budget, _MIN_WORKSPACE)
        while True:
            plan, size = sized_plan(self.runtime, shape, current_overrides(), budget)
            if size == 0:
                return plan, 0
            try:
                self._workspace = self.runtime.reserve(size)
                return plan, self._workspace.ptr
            except MemoryError:
                if size > budget or budget <= _MIN_WORKSPACE:
                    raise
                budget = size // 2

    def drop_workspace(self) -> None:
        self._workspace = None

    @contextmanager
    def before(self) -> Iterator[None]:
        """Wait, after the block, only for what was queued before it."""
        event = self.native.record_event(self.stream)
        try:
            yield
        finally:
            self.native.wait_for_event(event)

    def finish(self, wait: bool = True) -> bool:
        """Wait for the kernels, and return whether they left anything unanswered."""
        if wait:
            self.native.wait_for(self.stream)
        if self._flags == self._clear:
            return False
        spoil()
        status = self.native.Status._frombytes(self._flags)
        has_nan, has_infinity = status.has_nan, status.has_infinity
        if has_nan or has_infinity or status.has_negative:
            raise BadValueError("nan" if has_nan else "infinity" if has_infinity else "negative")
        self._flags[:] = self._clear
        return True

    def report(self) -> tuple[float, ...]:
        """Take what a kernel has reported, once it is known to have finished."""
        spoil()
        numbers = self.native.Status._frombytes(self._flags).report
        self._flags[:] = self._clear
        return numbers
