"""Decodes the vectors of a table, which Parquet and Arrow files both give in record batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, ClassVar

import numpy as np

from .._core.rows.columns import RaggedError, as_rows
from ._columns import Wanted, choose_columns
from ._common import BadFileError, import_optional


class TableRows(ABC):
    """Columns that are decoded as they are sliced, by one thread at a time.

    A slice starts from its group of rows or, if that is nearer, from where the last one ended.
    """

    kind: ClassVar[str]

    def __init__(self, file: BinaryIO, wanted: Wanted, max_rows: int | None = None) -> None:
        self._arrow = import_optional("pyarrow", self.kind)
        with self._explained():
            self._columns = choose_columns(self._arrow, self._open(file), wanted)
            starts = [0]
            for size in self._group_sizes():
                if size < 0:
                    raise BadFileError(f"it declares a group of {size:,} rows")
                starts.append(starts[-1] + size)
                if max_rows and starts[-1] >= max_rows:
                    break
            self._starts = np.array(starts)
            self.shape, self.dtype = (starts[-1], 0), np.dtype(float)
            if self.shape[0]:
                self._restart(0)
                first = self._rows_from(0, 1)
                self.shape, self.dtype = (self.shape[0], first.shape[1]), first.dtype
        self.chunks = int(np.diff(starts).max(initial=1)), self.shape[1]

    @classmethod
    def read(cls, file: BinaryIO, max_rows: int | None, wanted: Wanted) -> np.ndarray:
        """Decode the first rows into one array, a batch at a time."""
        rows = cls(file, wanted, max_rows)
        if not rows.shape[0]:
            raise BadFileError("it has no rows")
        return rows[:max_rows]

    @abstractmethod
    def _open(self, file: BinaryIO) -> Any:
        """Return the schema."""

    @abstractmethod
    def _group_sizes(self) -> Iterator[int]:
        """Yield the rows in each group, which is where decoding can start."""

    @abstractmethod
    def _batches_from(self, group: int) -> Iterator[Any]:
        """Yield record batches that have the chosen columns."""

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        vectors, at = np.empty((stop - start, self.shape[1]), self.dtype), start
        with self._explained():
            group = int(self._starts.searchsorted(start, side="right")) - 1
            if start < self._first or self._starts[group] > self._first + len(self._batch):
                self._restart(group)
            while at < stop:
                part = self._rows_from(at, stop - at)
                vectors[at - start : at - start + len(part)] = part
                at += len(part)
        return vectors

    def _restart(self, group: int) -> None:
        self._first, self._batches = int(self._starts[group]), self._batches_from(group)
        self._batch: Any = ()

    def _rows_from(self, row: int, most: int) -> np.ndarray:
        """Decode up to the batch that holds a row, and return some of the rest of that."""
        while row >= self._first + len(self._batch):
            self._first += len(self._batch)
            if (batch := next(self._batches, None)) is None:
                raise BadFileError(
                    f"it declares {self.shape[0]:,} rows, but its column "
                    f"{self._columns[0].name!r} has {self._first:,}"
                )
            self._batch = batch
        batch, column = self._batch.slice(row - self._first, most), self._columns[0]
        if column.is_vector:
            lists = column.of(batch)
            return _as_vectors(getattr(lists, "storage", lists), column.name, row, self.shape[1])
        return np.stack([_as_feature(each.of(batch), each.name, row) for each in self._columns]).T

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            if "Expected all lists to be of size" in str(error):  # as older versions meet a null
                raise BadFileError(f"its column has null or ragged rows ({error})") from None
            raise BadFileError(f"it is not valid {self.kind} ({error})") from None


def _first_null(array: Any) -> int:
    return int(array.is_null().index(True).as_py())


def _as_feature(numbers: Any, name: str, first: int) -> np.ndarray:
    if numbers.null_count:
        row = first + _first_null(numbers)
        raise BadFileError(f"row {row:,} of its column {name!r} is null or NaN")
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def _as_vectors(lists: Any, name: str, first: int, width: int) -> np.ndarray:
    """Convert a batch that starts at row ``first``. ``width`` is that of row 0, if it is known."""
    try:
        rows: np.ndarray = as_rows(lists)
    except RaggedError:  # It counts from the batch's start, and knows no other batch's width.
        raise _misfit(lists, name, first, width) from None
    if width and rows.shape[1] != width:
        raise _misfit(lists, name, first, width)
    if not rows.shape[1]:
        raise BadFileError(f"row 0 of its column {name!r} has no values")
    if (values := lists.flatten()).null_count:
        row = first + _first_null(values) // rows.shape[1]
        raise BadFileError(f"row {row:,} of its column {name!r} holds a null value")
    return rows


def _misfit(lists: Any, name: str, first: int, width: int) -> BadFileError:
    if lists.null_count:
        return BadFileError(f"row {first + _first_null(lists):,} of its column {name!r} is null")
    widths = lists.value_lengths().to_numpy()
    row = int((widths != width).argmax())
    return BadFileError(
        f"its column {name!r} is ragged: row {first + row:,} has {widths[row]:,} values, and "
        f"row 0 has {width:,}"
    )
