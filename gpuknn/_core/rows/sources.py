"""Rows that are not an array, and are read as ``X[start:stop]``: an HDF5 data set, say."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..base.elements import ELEMENTS, FLOAT64
from ..base.progress import track_rows
from ..base.types import Array, BadValueError, Sliced
from ..device.backend import Backend
from ..device.cpu.backend import CpuBackend
from ..device.gpu.backend import GpuBackend
from ..device.gpu.runtime import UnusableGpuError
from ..device.streams import borrow
from .batches import batch_size, stream_batches
from .integers import find_rounded, refuse_rounded
from .interchange import is_array, is_array_type, origin_of, rows_on_host, view_of, wait_for_card

_HOST_SLICE_BYTES = 256 << 20
_GAP_BYTES = 16 << 20
"""A shorter gap between wanted rows is read, since each slice may cost a chunk of unknown size."""
_MIN_GAP_BYTES = 256 << 10
"""Likewise for a source that tells its ``chunks``."""
_NOT_SLICEABLE = TypeError, LookupError, NotImplementedError


class SourceError(ValueError):
    """Some rows of a source could not be read, or are not what it has declared."""


def as_source(X: Any) -> Any:
    """Return a `Source` if ``X`` is one, for which this reads a row, and otherwise ``X``."""
    kind: type = type(X)
    if not _may_be_source(kind):
        return X
    if hasattr(X, "columns") or not (hasattr(X, "shape") and hasattr(X, "dtype")):
        return X
    if issparse(X) or is_array(X):
        return X
    try:
        return Source(X)
    except (SourceError, TypeError) as error:
        has_failed = error.__cause__ is not None and not isinstance(error.__cause__, _NOT_SLICEABLE)
        if has_failed or not _is_convertible(X):
            raise
    return X


def _is_convertible(X: Any) -> bool:
    """Whether NumPy can read it whole: a Dask array, say, whose slices are not yet arrays."""
    if hasattr(X, "__array__"):
        return len(X.shape) <= 2
    try:
        return len(X) > 0 and isinstance(X[0], list | tuple)
    except Exception:  # A source need have no length, and may refuse a number in any way.
        return False


@functools.cache
def _may_be_source(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and not (is_array_type(kind) or issubclass(kind, Source))


class Source(Sliced):
    """Checks each slice of the caller's rows, and gives it as a NumPy or CuPy view.

    A slice lasts until the next is read, since the source may use its memory again. It is finite,
    and the current stream may read it. A `Source` serves one call of an estimator.
    """

    def __init__(self, rows: Any) -> None:
        self._rows, self.shape = rows, _shape_of(rows)
        first = self._read(0, 1)
        self.origin = origin_of(first)
        """That of its slices."""
        self.is_on_host = self.origin.gpu is None
        self.metric: Any = "inner_product"
        """Decides whether integers that float64 would round are refused."""
        self._checker = _checker_on(self.origin.gpu)
        self._last: Any = None
        self._remembered: tuple[np.ndarray, np.ndarray] | None = None
        with self._checker.scope(None):
            view = self._view(first)
        self._given = _native(_declared_dtype(rows, view))
        self.dtype = self._given if self._given in ELEMENTS else FLOAT64
        self.itemsize = self.dtype.itemsize
        self._check_form(view, 0, 1)
        if self._given not in ELEMENTS and not (self.is_on_host and self._given.kind == "f"):
            raise SourceError(f"X holds values of {self._given}, and not real numbers.")

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(len(self))
        view = self._slice(start, stop)
        if view.dtype.kind not in "biu":
            self._check_finite(view, start)
        elif self.itemsize == 8:
            try:
                refuse_rounded(find_rounded(view, view), self.metric)
            except ValueError as error:
                raise SourceError(f"In {_named(start, stop)}: {error}") from None
        return view

    def slices(self, size: int) -> Iterator[Any]:
        if self.is_on_host:
            size *= max(1, self._slice_rows() // size)
        return (self[first : first + size] for first in range(0, len(self), size))

    def copy(self, backend: Backend, dtype: np.dtype) -> Array:
        rows = backend.empty(self.shape, dtype)
        for batch, part in stream_batches(backend, self, dtype, "reading"):
            rows[batch] = part
        return rows

    def to_numpy(self, *, checks_values: bool = True) -> np.ndarray:
        """Return all the rows in a new array on the host."""
        rows = np.empty(self.shape, self.dtype)
        for batch in track_rows(len(self), self._slice_rows(), "reading"):
            part = self[batch] if checks_values else self._slice(*batch.indices(len(self))[:2])
            rows[batch] = rows_on_host(part)
        return rows

    def gather(self, backend: Backend, numbers: np.ndarray, dtype: np.dtype) -> Array:
        """Bring some rows into the backend. Unless all are remembered, that takes one pass."""
        ascending, places = np.unique(numbers.astype(np.int64, copy=False), return_inverse=True)
        if self._remembered is not None:
            known, values = self._remembered
            found = known.searchsorted(ascending).clip(max=len(known) - 1)
            if (known[found] == ascending).all():
                return backend.asarray(CpuBackend().take(values, found[places]), dtype)
        rows = backend.empty((len(ascending), self.shape[1]), dtype)
        for batch, part in self.picked(backend, ascending, dtype):
            rows[batch] = backend.asarray(part, dtype)
        return rows if np.array_equal(ascending, numbers) else backend.take(rows, places)

    def remember(self, backend: Backend, numbers: np.ndarray) -> None:
        """Keep just these rows on the host, so that a `gather` of any of them reads nothing."""
        self._remembered = None
        ascending = np.sort(numbers).astype(np.int64, copy=False)
        if len(ascending := ascending[np.diff(ascending, prepend=-1) > 0]):
            self._remembered = ascending, self.pick_to_host(backend, ascending)

    def pick_to_host(
        self, backend: Backend, ascending: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return some distinct rows on the host: in ``out``, or else in their stored type."""
        if out is None:
            out = np.empty((len(ascending), self.shape[1]), ELEMENTS[self.dtype].stored)
        for batch, part in self.picked(backend, ascending, out.dtype):
            if self.is_on_host:
                out[batch] = part
            else:
                backend.to_numpy(part, out[batch])
        return out

    def picked(
        self, backend: Backend, ascending: np.ndarray, dtype: np.dtype
    ) -> Iterator[tuple[slice, Any]]:
        """Yield places in some distinct row numbers, and those rows, skipping long gaps.

        Rows on the host stay as they are. Others are in the backend's memory, as ``dtype``.
        """
        runs = list(self._runs(ascending))
        for run in track_rows(len(runs), 1, "sampling"):
            wanted = ascending[batch := runs[run.start]]
            rows, within = self[int(wanted[0]) : int(wanted[-1]) + 1], wanted - wanted[0]
            if self.is_on_host:
                yield batch, rows[within]
            else:
                yield batch, backend.take(backend.asarray(rows, dtype), within)

    def _runs(self, ascending: np.ndarray) -> Iterator[slice]:
        """Cut row numbers into those that are read as one slice."""
        ends = np.append(np.flatnonzero(np.diff(ascending) > self._max_gap()) + 1, len(ascending))
        first, size = 0, self._slice_rows()
        for end in ends.tolist():
            while first < end:
                last = min(end, int(ascending.searchsorted(ascending[first] + size)))
                yield slice(first, last)
                first = last

    def _max_gap(self) -> int:
        row_bytes, chunks = self.shape[1] * self.itemsize, getattr(self._rows, "chunks", ())
        if chunks is None:  # HDF5's word for a data set that is stored in one run
            chunks = (1,)
        if isinstance(chunks, tuple) and chunks and isinstance(chunks[0], int):
            return max(chunks[0], _MIN_GAP_BYTES // row_bytes)
        return max(1, _GAP_BYTES // row_bytes)

    def _slice_rows(self) -> int:
        row_bytes = self.shape[1] * self.itemsize
        if self.is_on_host:
            return max(1, _HOST_SLICE_BYTES // row_bytes)
        return batch_size(len(self), row_bytes)

    def _slice(self, start: int, stop: int) -> Any:
        if self.origin.gpu is None:
            view = self._view(self._read(start, stop))
        else:
            # Its owner may hand out the last slice's memory on a stream that is not ours.
            wait_for_card(self.origin.gpu)
            self._last = None
            with self._checker.scope(None):  # The call's scope would hold every slice to its end.
                view = self._last = self._view(self._read(start, stop))
            borrow(self)
        self._check_form(view, start, stop)
        return view if view.dtype == self.dtype else view.astype(self.dtype)

    def _read(self, start: int, stop: int) -> Any:
        try:
            part = self._rows[start:stop]
        except MemoryError as error:
            raise MemoryError(f"Cannot read {_named(start, stop)}: {error}") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise SourceError(f"Cannot read {_named(start, stop)}. {cause}") from error
        if not is_array(part):
            raise SourceError(
                f"Reading {_named(start, stop)} gave a {type(part).__name__}, and not an array."
            )
        if np.ma.isMaskedArray(part) and part.mask.any():
            raise SourceError(f"Reading {_named(start, stop)} gave masked values.")
        return part

    def _view(self, part: Any) -> Any:
        view = rows_on_host(part) if self.is_on_host else view_of(part, origin := origin_of(part))
        return np.asarray(view) if self.is_on_host or origin.gpu is None else view

    def _check_form(self, view: Any, start: int, stop: int) -> None:
        if view.shape != (shape := (stop - start, self.shape[1])):
            raise SourceError(
                f"Reading {_named(start, stop)} gave an array of shape {view.shape}, and not "
                f"{shape}. X declares the shape {self.shape}."
            )
        if _native(view.dtype) != self._given:
            raise SourceError(
                f"Reading {_named(start, stop)} gave values of {view.dtype}, and X has the dtype "
                f"{self._given}."
            )

    def _check_finite(self, view: Any, start: int) -> None:
        checker = self._checker
        try:
            with checker.scope(None):
                checker.check_finite(view if self.is_on_host else checker.asarray(view, view.dtype))
        except BadValueError as error:
            values = rows_on_host(view)
            is_bad = np.isnan(values) if error.kind == "nan" else np.isinf(values)
            row, what = start + int(is_bad.any(axis=1).argmax()), error.kind.replace("nan", "NaN")
            raise SourceError(
                f"Input X contains {what} in row {row}, read with "
                f"{_named(start, start + len(view))}."
            ) from None


def _named(start: int, stop: int) -> str:
    return f"rows X[{start}:{stop}]"


def _shape_of(rows: Any) -> tuple[int, int]:
    try:
        shape = tuple(map(operator.index, rows.shape))
    except TypeError:
        raise TypeError(f"The shape of X must be two integers; got {rows.shape!r}.") from None
    if len(shape) != 2 or min(shape) < 1:
        raise SourceError(
            f"Expected a 2D source with at least one row and one feature; X has the shape {shape}."
        )
    return shape


def _declared_dtype(rows: Any, first: Any) -> np.dtype:
    """A type that is not NumPy's, such as torch's, is taken from the first slice."""
    try:
        declared = np.dtype(rows.dtype)
    except TypeError:
        return first.dtype
    is_widened = declared.itemsize == 1 and declared.kind not in "biu"  # as `view_of` does
    return first.dtype if is_widened else declared


def _native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder()


def _checker_on(gpu: int | None) -> Backend:
    """Values are checked where they are, unless only CuPy can use that card."""
    try:
        return CpuBackend(1) if gpu is None else GpuBackend(gpu)
    except UnusableGpuError:
        return CpuBackend(1)
