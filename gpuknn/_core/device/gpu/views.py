"""Describes arrays, and some of their rows, to the kernels. A view keeps no memory alive."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ...base.elements import BY_NAME, FLOAT32, KEPT

if TYPE_CHECKING:
    from ._native import Matrix, Module, Strided

NORMALISING = {
    "cosine": "unit",
    "correlation": "centred_unit",
    "hellinger": "unit_sum",
    "jensenshannon": "unit_sum",
}
"""What these metrics do to a row before they read it."""


class HasKernels(Protocol):
    """A `Runtime`, as the owner of the extension."""

    native: Module


class Tree(NamedTuple):
    rows: Matrix
    nodes: int


def matrix_at(
    runtime: HasKernels, data: int, count: int, width: int, dtype: np.dtype = FLOAT32
) -> Matrix:
    """All the rows of a C-contiguous array. With no ``data``, it is only a shape."""
    return runtime.native.Matrix(
        data=data, width=width, type=KEPT[dtype].name, first=0, count=count
    )


def real_of(rows: Matrix) -> np.dtype:
    """The type that some rows are computed in, which their distances have."""
    return BY_NAME[rows.type].real


def part_of(rows: Matrix, start: int, max_count: int) -> Matrix:
    """Up to ``max_count`` rows of a view, from ``start``."""
    if start == 0 and max_count >= rows.count:
        return rows
    return rows._replace(first=rows.first + start, count=min(max_count, rows.count - start))


def subset_of(rows: Matrix, ids: int, count: int) -> Matrix:
    """The rows of the array that a list of row numbers names."""
    return rows._replace(first=0, count=count, ids=ids)


def strided_at(runtime: HasKernels, data: int, array: Any) -> Strided:
    """A NumPy or CuPy array of any layout. One of one dimension is a column."""
    return runtime.native.Strided(
        data=data,
        rows=len(array),
        width=(*array.shape, 1)[1],
        row_stride=array.strides[0],
        column_stride=array.strides[-1],
        item_size=array.itemsize,
    )
