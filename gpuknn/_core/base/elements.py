"""The table of element types, read from the header that the kernels are compiled with."""

from __future__ import annotations

import re
from importlib.resources import files
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16, UINT8 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint8)


class Element(NamedTuple):
    """A row of elements.h."""

    name: str
    """Its member of the C++ enum."""
    dtype: np.dtype
    real: np.dtype
    """The type that its values are computed in."""
    stored: np.dtype
    """The type that rows of it are kept in."""
    is_packed: bool
    """Whether a byte holds eight features."""


_TABLE = files(__package__).joinpath("elements.h").read_text(encoding="ascii")
_ROWS = re.findall(r"ROW\((\w+), +(\w+), +(\w+), +(\w+)\)", _TABLE)
_DTYPES = {
    name: UINT8 if kind == "Bits" else np.dtype(name.rstrip("_")) for name, kind, *_ in _ROWS
}

BY_NAME = {
    name: Element(name, _DTYPES[name], _DTYPES[real], _DTYPES[stored], kind == "Bits")
    for name, kind, real, stored in _ROWS
}
ELEMENTS = {element.dtype: element for element in BY_NAME.values() if not element.is_packed}
KEPT = {dtype: element for dtype, element in ELEMENTS.items() if element.stored == dtype}
"""The types of the rows that kernels read."""
REAL_OF_SIZE = {dtype.itemsize: dtype for dtype in (FLOAT32, FLOAT64)}


def widened(rows: np.ndarray) -> np.ndarray:
    """Return a few kept rows as float32 or float64, in which NumPy's arithmetic is safe."""
    return rows.astype(FLOAT32) if rows.itemsize < 4 else rows


def as_bits(array: Any) -> Any:
    """View bfloat16 as uint16. CuPy 13 holds such an array, but cannot rearrange or export it."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array
