"""The table of element types, read from the header that the kernels are compiled with."""

from __future__ import annotations

import re
from importlib.resources import files
from typing import NamedTuple

import numpy as np

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Element(NamedTuple):
    """A row of elements.h."""

    name: str
    """Its member of the C++ enum."""
    dtype: np.dtype
    real: np.dtype
    """The type that its values are computed in."""
    is_kept: bool
    """Whether rows stay in this type. Others become `real` as they arrive."""

    @property
    def stored(self) -> np.dtype:
        return self.dtype if self.is_kept else self.real


_TABLE = files(__package__).joinpath("elements.h").read_text(encoding="ascii")

BY_NAME = {
    name: Element(name, np.dtype(getattr(np, name)), np.dtype(real), is_kept == "true")
    for name, real, is_kept in re.findall(r"ROW\((\w+), +\w+, +(\w+), +(true|false)\)", _TABLE)
}
ELEMENTS = {element.dtype: element for element in BY_NAME.values()}
KEPT = {dtype: element for dtype, element in ELEMENTS.items() if element.is_kept}
"""The types of the rows that kernels read."""
REAL_OF_SIZE = {dtype.itemsize: dtype for dtype in (FLOAT32, FLOAT64)}
