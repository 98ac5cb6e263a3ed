"""The formats that are a header and plain values, and so can be mapped into memory."""

from __future__ import annotations

import math
import os
import struct
from typing import BinaryIO, Literal

import numpy as np

from .._core.files.npy import read_npy_header
from ._common import BadFileError, check_matrix

_WIDTH = struct.Struct("<i")
_SHAPE_32, _SHAPE_64 = struct.Struct("<II"), struct.Struct("<QQ")
_WINDOW_BYTES = 1 << 26


def read_npy(file: BinaryIO, max_rows: int | None) -> np.ndarray:
    """NumPy's own format, in either order of axes and of bytes."""
    try:
        header = read_npy_header(file)
    except ValueError as error:
        raise BadFileError(str(error)) from None
    shape, fortran_order, dtype, offset = header
    check_matrix(shape, dtype)
    if (size := _size_of(file)) != header.file_size:
        raise BadFileError(_disagreement(shape, dtype, header.file_size, size))
    return _map(file, dtype, offset, shape, "F" if fortran_order else "C")[:max_rows]


def read_bin(file: BinaryIO, max_rows: int | None, dtype: np.dtype) -> np.ndarray:
    """A number of rows and a width, both uint32 or both uint64, and then the values."""
    size = _size_of(file)
    shape, offset = _read_shape(file, size, dtype)
    check_matrix(shape, dtype)
    n_values = shape[0] * shape[1]
    if size != (needed := offset + n_values * dtype.itemsize):
        problem = _disagreement(shape, dtype, needed, size)
        if n_values and (each := (size - offset) / n_values) in (1, 2, 4, 8):
            problem += f". That is {each:.0f} for each value, so the suffix may be wrong"
            if each == 8 and dtype.kind == "i":
                problem += ", or it may be ground truth with distances after the row numbers"
        raise BadFileError(problem)
    return _map(file, dtype, offset, shape)[:max_rows]


def _read_shape(file: BinaryIO, size: int, dtype: np.dtype) -> tuple[tuple[int, ...], int]:
    """Return a .bin file's shape, and the size of its header, which only the file's size tells."""
    short = _unpack(file, _SHAPE_32)
    if size >= _SHAPE_64.size and size != _SHAPE_32.size + math.prod(short) * dtype.itemsize:
        file.seek(0)
        long = _unpack(file, _SHAPE_64)
        # If neither fits, the error is about the likelier: a uint64's upper half reads as width 0.
        is_likelier = short[1] == 0 and long[1] < 2**32
        if is_likelier or size == _SHAPE_64.size + math.prod(long) * dtype.itemsize:
            return long, _SHAPE_64.size
    return short, _SHAPE_32.size


def read_vecs(file: BinaryIO, max_rows: int | None, dtype: np.dtype) -> np.ndarray:
    """Each row is an int32 width, and then its values."""
    (width,), size = _unpack(file, _WIDTH), _size_of(file)
    if width < 1:
        raise BadFileError(f"its first row declares the width {width:,}, which is not positive")
    row_bytes = _WIDTH.size + width * dtype.itemsize
    n_whole, rest = divmod(size, row_bytes)
    n_rows = min(n_whole, max_rows or n_whole)
    # Bytes left over may be the start of a row that is narrower, and not cut short.
    _check_widths(file, n_rows + (n_rows == n_whole and rest >= _WIDTH.size), row_bytes, width)
    if rest:
        raise BadFileError(
            f"its size of {size:,} bytes is no whole number of rows of width {width:,}, which take "
            f"{row_bytes:,} bytes each. It may be truncated or ragged, or have the wrong suffix"
        )
    return _map(file, np.dtype("u1"), 0, (n_rows, row_bytes))[:, _WIDTH.size :].view(dtype)


def _check_widths(file: BinaryIO, n_rows: int, row_bytes: int, width: int) -> None:
    """Map one window at a time, so that the pages of a large file do not pile up."""
    step = max(1, _WINDOW_BYTES // row_bytes)
    for first in range(0, n_rows, step):
        count = min(step, n_rows - first)
        span = (count - 1) * row_bytes + _WIDTH.size
        window = _map(file, np.dtype("u1"), first * row_bytes, (span,))
        widths = np.ndarray((count,), "<i4", window, strides=(row_bytes,))
        if (differs := widths != width).any():
            row = int(differs.argmax())
            raise BadFileError(
                f"its rows are ragged, or it has the wrong suffix: row {first + row:,} declares "
                f"the width {widths[row]:,}, and row 0 the width {width:,}"
            )


def _size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _unpack(file: BinaryIO, header: struct.Struct) -> tuple[int, ...]:
    if len(data := file.read(header.size)) < header.size:
        raise BadFileError(f"it is truncated, with {len(data)} of its header's {header.size} bytes")
    return header.unpack(data)


def _disagreement(shape: tuple[int, ...], dtype: np.dtype, needed: int, size: int) -> str:
    return (
        f"its header declares {shape[0]:,} rows of {shape[1]:,} {dtype.name} values, which make a "
        f"file of {needed:,} bytes, but its size is {size:,}. It is "
        f"{'truncated' if size < needed else 'too long'}, or the header is wrong"
    )


def _map(
    file: BinaryIO,
    dtype: np.dtype,
    offset: int,
    shape: tuple[int, ...],
    order: Literal["C", "F"] = "C",
) -> np.ndarray:
    if not shape[0]:  # No bytes cannot be mapped.
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", offset, shape, order)
