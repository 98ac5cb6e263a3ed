"""What the readers share. Each takes an open file that is not empty, and the most rows to give."""

from __future__ import annotations

import importlib
from types import ModuleType

import numpy as np

from .._core.base.elements import BFLOAT16

_MOST_LISTED = 40


class BadFileError(ValueError):
    """A file does not hold what its suffix promises. The message is a clause that says why."""


def check_matrix(shape: tuple[int, ...] | None, dtype: np.dtype, subject: str = "it") -> None:
    """Raise `BadFileError` unless these are of a matrix of real numbers that has columns."""
    if dtype.kind not in "biuf" and dtype != BFLOAT16:
        held = "Python objects, such as ragged rows" if dtype.kind == "O" else f"values of {dtype}"
        raise BadFileError(f"{subject} holds {held}, and not real numbers")
    if shape is None or len(shape) != 2 or not shape[1]:
        raise BadFileError(f"{subject} has the shape {shape}, and not that of rows of values")


def abridged(items: list[str]) -> str:
    """Join the choices for a message, without the middle of a long list."""
    if (extra := len(items) - _MOST_LISTED) > 1:
        half = _MOST_LISTED // 2
        items = [*items[:half], f"... {extra:,} more ...", *items[-half:]]
    return ", ".join(items)


def import_optional(name: str, kind: str) -> ModuleType:
    """Import the module that reads a kind of file, or say how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise ImportError(
            f"Reading {kind} files needs {package}. Install it with: pip install 'gpuknn[io]'",
            name=package,
        ) from error
