"""Parquet files with a column of lists, as collections of embeddings often are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from ._common import BadFileError, import_optional

_BATCH_ROWS = 4096
_BUFFER_BYTES = 1 << 20


def read_parquet(file: BinaryIO, max_rows: int | None, wanted: str | None) -> np.ndarray:
    """Decode one column into one array, a batch at a time."""
    rows = ParquetRows(file, wanted)
    if not rows.shape[0]:
        raise BadFileError("it has no rows")
    return rows[:max_rows]


class ParquetRows:
    """A column that is decoded as it is sliced, by one thread at a time.

    A slice starts from its row group or, if that is nearer, from where the last one ended.
    """

    def __init__(self, file: BinaryIO, wanted: str | None) -> None:
        arrow = self._arrow = import_optional("pyarrow", "Parquet")
        parquet = import_optional("pyarrow.parquet", "Parquet")
        with _explained(arrow):
            self._table = table = parquet.ParquetFile(
                arrow.OSFile(file.name), buffer_size=_BUFFER_BYTES, pre_buffer=False
            )
            self._name = _choose(arrow, table.schema_arrow, wanted)
            sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
            self._starts = np.cumsum([0, *sizes])
            self.shape, self.dtype = (table.metadata.num_rows, 0), np.dtype(float)
            if self.shape[0]:
                self._restart(0)
                first = _as_rows(self._lists_from(0)[:1], self._name, 0, None)
                self.shape, self.dtype = (self.shape[0], first.shape[1]), first.dtype
        self.chunks = max(sizes, default=1), self.shape[1]

    def __getitem__(self, rows: slice) -> np.ndarray:
        (start, stop, _), width = rows.indices(self.shape[0]), self.shape[1]
        vectors, at = np.empty((stop - start, width), self.dtype), start
        with _explained(self._arrow):
            group = int(self._starts.searchsorted(start, side="right")) - 1
            if start < self._first or self._starts[group] > self._first + len(self._lists):
                self._restart(group)
            while at < stop:
                part = _as_rows(self._lists_from(at)[: stop - at], self._name, at, width)
                vectors[at - start : at - start + len(part)] = part
                at += len(part)
        return vectors

    def _restart(self, group: int) -> None:
        table, name, self._first = self._table, self._name, int(self._starts[group])
        self._lists: Any = ()
        self._batches = (  # A batch would otherwise run on into the next row group.
            batch
            for each in range(group, table.num_row_groups)
            for batch in table.iter_batches(_BATCH_ROWS, [each], [name], use_threads=False)
        )

    def _lists_from(self, row: int) -> Any:
        """Decode up to the batch that holds a row, and return the rest of that."""
        while row >= self._first + len(self._lists):
            self._first += len(self._lists)
            if (batch := next(self._batches, None)) is None:
                raise BadFileError(
                    f"it declares {self.shape[0]:,} rows, but its column {self._name!r} has "
                    f"{self._first:,}"
                )
            lists = batch.column(self._name)
            self._lists = getattr(lists, "storage", lists)
        return self._lists[row - self._first :]


@contextmanager
def _explained(arrow: Any) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        if "Expected all lists to be of size" in str(error):  # as older versions meet a null
            raise BadFileError(f"its column has null or ragged rows ({error})") from None
        raise BadFileError(f"it is not valid Parquet ({error})") from None


def _choose(arrow: Any, schema: Any, wanted: str | None) -> str:
    types = arrow.types

    def holds_vectors(kind: Any) -> bool:
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        numbers = types.is_floating, types.is_integer, types.is_boolean
        return is_list and any(accepts(kind.value_type) for accepts in numbers)

    suitable: list[str] = [field.name for field in schema if holds_vectors(_storage(field.type))]
    chosen = [name for name in suitable if wanted in (None, name)]
    if len(chosen) == 1:
        return chosen[0]
    if chosen:
        problem = f"several columns hold lists of numbers, so choose one of {chosen} with column="
    else:
        problem = (
            f"no column{'' if wanted is None else f' named {wanted!r}'} holds lists of numbers"
        )
    listed = ", ".join(f"{field.name!r} ({field.type})" for field in schema)
    raise BadFileError(f"{problem}. Its columns are: {listed}")


def _storage(kind: Any) -> Any:
    """See through an extension type, such as Arrow's tensors."""
    return getattr(kind, "storage_type", kind)


def _as_rows(lists: Any, name: str, first: int, width: int | None) -> np.ndarray:
    """Return a batch that starts at row ``first``, whose rows must be as wide as any before."""

    def first_null(array: Any) -> int:
        return int(array.is_null().to_numpy(zero_copy_only=False).argmax())

    if lists.null_count:
        raise BadFileError(f"row {first + first_null(lists):,} of its column {name!r} is null")
    widths = lists.value_lengths().to_numpy()
    width = width or int(widths[0])
    if (differs := widths != width).any():
        row = int(differs.argmax())
        raise BadFileError(
            f"its column {name!r} is ragged: row {first + row:,} has {widths[row]:,} values, and "
            f"row 0 has {width:,}"
        )
    if not width:
        raise BadFileError(f"row 0 of its column {name!r} has no values")
    if (values := lists.flatten()).null_count:
        row = first + first_null(values) // width
        raise BadFileError(f"row {row:,} of its column {name!r} holds a null value")
    rows: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(-1, width)
    return rows
