"""Parquet files with a column of lists, as collections of embeddings often are."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np

from ._common import BadFileError, import_optional

_BATCH_ROWS = 4096
_BUFFER_BYTES = 1 << 20


def read_parquet(file: BinaryIO, max_rows: int | None, wanted: str | None) -> np.ndarray:
    """Decode one column into one array, a batch at a time."""
    arrow, parquet = (import_optional(name, "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        return _read_column(table, _choose(arrow, table.schema_arrow, wanted), max_rows)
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


def _read_column(table: Any, name: str, max_rows: int | None) -> np.ndarray:
    n_rows = min(table.metadata.num_rows, max_rows or table.metadata.num_rows)
    vectors, done = None, 0
    for batch in table.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
        lists = batch.column(name)[: n_rows - done]
        if not len(lists):
            continue
        width = None if vectors is None else vectors.shape[1]
        rows = _as_rows(getattr(lists, "storage", lists), name, done, width)
        if vectors is None:
            vectors = np.empty((n_rows, rows.shape[1]), rows.dtype)
        vectors[done : done + len(rows)] = rows
        if (done := done + len(rows)) == n_rows:
            return vectors
    if n_rows:
        raise BadFileError(f"it declares {n_rows:,} rows, but its column {name!r} has {done:,}")
    raise BadFileError("it has no rows")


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
