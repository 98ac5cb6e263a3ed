"""Rows that are not an array, and are read as ``X[start:stop]``: an HDF5 data set, say."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..base.elements import ELEMENTS, FLOAT64
from ..base.progress import track, track_rows
from ..base.types import Array, BadValueError, Sliced
from ..device.backend import Backend
from ..device.cpu.backend import CpuBackend
from ..device.gpu.backend import GpuBackend
from ..device.gpu.runtime import UnusableGpuError
from ..device.streams import borrow
from .batches import batch_size, stream_batches
from .columns import as_rows
from .integers import find_rounded, refuse_rounded
from .interchange import is_array, is_array_type, origin_of, rows_on_host, view_of, wait_for_card
from .ownership import check_host_room

_HOST_SLICE_BYTES = 256 << 20
_GAP_BYTES = 16 << 20
"""A shorter gap between wanted rows is read, since each slice may cost a chunk of unknown size."""
_MIN_GAP_BYTES = 256 << 10
"""Likewise for a source that tells its ``chunks``."""
_NOT_SLICEABLE = TypeError, LookupError, NotImplementedError
_IF_TOO_LARGE = (
    "An inverted file with store_vectors=None, or k-means on a GPU, takes a source of any size. "
    "Exact search can stay on one mapped file, from gpuknn.io.read_vectors."
)


class SourceError(ValueError):
    """Some rows of a source could not be read, or are not what it has declared."""


class _UnlikeSourceError(SourceError):
    """It may be another kind of input altogether."""


def as_source(X: Any) -> Any:
    """Return a `Source` if ``X`` is one, for which this reads a row, and else `as_rows`."""
    kind: type = type(X)
    if not _may_be_source(kind):
        return X
    if (rows := as_rows(X)) is not X:
        return rows
    is_table = hasattr(kind, "columns") and hasattr(kind, "__array__")
    if is_table or not (hasattr(X, "shape") and hasattr(X, "dtype")) or issparse(X) or is_array(X):
        return X
    try:
        return Source(X)
    except _UnlikeSourceError:
        if not _is_convertible(X):
            raise
    return X


def read_whole(X: Any) -> Any:
    """Return a source's rows on the host, with their values unchecked, and otherwise ``X``."""
    X = as_source(X)
    return X.to_numpy(checks_values=False) if type(X) is Source else X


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
        self.given, self.shape = rows, _shape_of(rows)
        first = self._read(0, 1)
        self.origin = origin_of(first)
        """That of its slices."""
        self.is_on_host = self.origin.gpu is None
        self.metric: Any = None
        """Decides whether integers that float64 would round are refused."""
        self._checker = _checker_on(self.origin.gpu)
        self._last: Any = None
        self._remembered: tuple[np.ndarray, np.ndarray] | None = None
        with self._checker.scope(None):
            view = self._view(first)
        self._read_dtype = _native(_declared_dtype(rows, view))
        self.dtype = self._read_dtype if self._read_dtype in ELEMENTS else FLOAT64
        self.itemsize = self.dtype.itemsize
        self._check_form(view, 0, 1)
        if self._read_dtype not in ELEMENTS and not (self.is_on_host and view.dtype.kind == "f"):
            raise _UnlikeSourceError(f"X holds values of {view.dtype}, and not real numbers.")

    @property
    def has_long_integers(self) -> bool:
        """Whether float64 may round its values."""
        return self.itemsize == 8 and self.dtype.kind != "f"

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        """Rows by their numbers, or with a step, come to the host in their stored type."""
        if isinstance(rows, np.ndarray):
            return self._fetch(rows)
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self._fetch(np.arange(start, stop, step))
        view = self._slice(start, stop)
        if view.dtype.kind not in "biu":
            self._check_finite(view, start)
        elif self.has_long_integers:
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
        if backend.name == "cpu":
            check_room_for(self.shape, dtype)
        rows = backend.empty(self.shape, dtype)
        for batch, part in stream_batches(backend, self, dtype, "reading"):
            backend.write(rows, batch.start, part)
        return rows

    def to_numpy(self, *, checks_values: bool = True) -> np.ndarray:
        """Return all the rows in a new array on the host."""
        check_room_for(self.shape, self.dtype)
        rows = np.empty(self.shape, self.dtype)
        for batch in track_rows(len(self), self._slice_rows(), "reading"):
            part = self[batch] if checks_values else self._slice(*batch.indices(len(self))[:2])
            rows[batch] = rows_on_host(part)
        return rows

    def gather(self, backend: Backend, numbers: np.ndarray, dtype: np.dtype) -> Array:
        """Bring some rows into the backend. Unless all are remembered, that takes one pass."""
        ascending, places = np.unique(numbers.astype(np.int64, copy=False), return_inverse=True)
        if (recalled := self._recall(ascending, places)) is not None:
            return backend.asarray(recalled, dtype)
        rows = backend.empty((len(ascending), self.shape[1]), dtype)
        for batch, part in self._picked(backend, ascending, dtype):
            backend.write(rows, batch.start, backend.asarray(part, dtype))
        return rows if np.array_equal(ascending, numbers) else backend.take(rows, places)

    def remember(self, backend: Backend, numbers: np.ndarray) -> None:
        """Keep just these rows on the host, so that a `gather` of any of them reads nothing."""
        self._remembered = None
        ascending = np.sort(numbers).astype(np.int64, copy=False)
        if len(ascending := ascending[np.diff(ascending, prepend=-1) > 0]):
            size = len(ascending) * self.shape[1] * ELEMENTS[self.dtype].stored.itemsize
            check_host_room(size, "Free some memory.", "a sample of the rows")
            self._remembered = ascending, self._picked_to_host(backend, ascending)

    def only(self, backend: Backend, ascending: np.ndarray) -> Source:
        """Return a source of some of these rows, in their stored type."""
        return Source(_Selection(backend, self, ascending))

    def _recall(self, ascending: np.ndarray, places: np.ndarray) -> np.ndarray | None:
        """Return the rows ``ascending[places]``, if they are all remembered."""
        if self._remembered is None:
            return None
        known, rows = self._remembered
        found = known.searchsorted(ascending).clip(max=len(known) - 1)
        return CpuBackend().take(rows, found[places]) if (known[found] == ascending).all() else None

    def _fetch(self, numbers: np.ndarray) -> np.ndarray:
        ascending, places = np.unique(numbers.astype(np.int64, copy=False), return_inverse=True)
        if (recalled := self._recall(ascending, places)) is not None:
            return recalled
        with self._checker.scope(None):
            return self._picked_to_host(self._checker, ascending)[places]

    def _picked_to_host(self, backend: Backend, ascending: np.ndarray) -> np.ndarray:
        rows = np.empty((len(ascending), self.shape[1]), ELEMENTS[self.dtype].stored)
        for batch, part in self._picked(backend, ascending, rows.dtype):
            if self.is_on_host:
                rows[batch] = part
            else:
                backend.to_numpy(part, rows[batch])
        return rows

    def _picked(
        self, backend: Backend, ascending: np.ndarray, dtype: np.dtype
    ) -> Iterator[tuple[slice, Any]]:
        """Yield places in some distinct row numbers, and those rows, skipping long gaps.

        Rows on the host stay as they are. Others are in the backend's memory, as ``dtype``.
        """
        for batch in track(list(self._runs(ascending)), "sampling"):
            wanted = ascending[batch]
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
        row_bytes, chunks = self.shape[1] * self.itemsize, getattr(self.given, "chunks", ())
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
            part = self.given[start:stop]
        except SourceError:
            raise
        except MemoryError as error:
            raise MemoryError(f"Cannot read {_named(start, stop)}: {error}") from error
        except Exception as error:
            kind = _UnlikeSourceError if isinstance(error, _NOT_SLICEABLE) else SourceError
            cause = f"{type(error).__name__}: {error}"
            raise kind(f"Cannot read {_named(start, stop)}. {cause}") from error
        if not is_array(part):
            raise _UnlikeSourceError(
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
        if _native(view.dtype) != self._read_dtype:
            raise _UnlikeSourceError(
                f"Reading {_named(start, stop)} gave values of {view.dtype}, and X has the dtype "
                f"{self._read_dtype}."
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


class _Selection:
    """What `Source.only` reads."""

    def __init__(self, backend: Backend, source: Source, numbers: np.ndarray) -> None:
        self._backend, self._source, self._numbers = backend, source, numbers
        self.shape, self.dtype = (len(numbers), source.shape[1]), ELEMENTS[source.dtype].stored

    def __getitem__(self, rows: slice) -> Any:
        if self._source.is_on_host:
            return self._source[self._numbers[rows]]
        return self._source.gather(self._backend, self._numbers[rows], self.dtype)


def check_room_for(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise MemoryError if the host cannot hold such rows."""
    check_host_room(math.prod(shape) * dtype.itemsize, _IF_TOO_LARGE)


def _named(start: int, stop: int) -> str:
    return f"rows X[{start}:{stop}]"


def _shape_of(rows: Any) -> tuple[int, int]:
    try:
        shape = tuple(map(operator.index, rows.shape))
    except TypeError:
        raise _UnlikeSourceError(f"X has the shape {rows.shape!r}, and not integers.") from None
    if len(shape) != 2 or min(shape) < 1:
        raise _UnlikeSourceError(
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
