"""Integers that float64 does not hold, such as 64-bit hashes. The backends take only floats.

The hamming metric asks only whether values are equal, so each such integer is given a code: a tiny
float of its own, with its sign. Metrics that subtract would lose the difference, and refuse them.
"""

from __future__ import annotations

from contextlib import nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .interchange import on_host, origin_of

NO_CODES = np.empty((2, 0), np.uint64)
"""Codes are two rows: magnitudes in ascending order, and the number of each, from 2 on."""
_UNKNOWN = 1
"""The number of any magnitude that is not among them."""
_UNIT = 2.0**-960
_EXACT_UP_TO = 2**53
_OBJECT = np.dtype(object)
_UNHARMED = ("cosine", "hellinger", "inner_product", "jaccard", "jensenshannon", "precomputed")
"""Rounding a value moves these distances by no more than their own arithmetic does."""


class Rounded(NamedTuple):
    """The integers in an array that float64 would round, on the host."""

    where: np.ndarray
    magnitudes: np.ndarray
    is_negative: np.ndarray

    def added_to(self, codes: np.ndarray) -> np.ndarray:
        """Return codes that cover these too. Those that were there keep their numbers."""
        new = np.setdiff1d(self.magnitudes, codes[0])
        numbers = np.arange(len(new), dtype=np.uint64) + np.uint64(codes.shape[1] + _UNKNOWN + 1)
        return np.insert(codes, codes[0].searchsorted(new), np.stack([new, numbers]), axis=1)


def find_rounded(given: Any, rows: Any) -> Rounded | None:
    """Look at a NumPy or CuPy array, and at the list or table that it was ``given`` as."""
    kind = rows.dtype.kind
    if kind == "f":
        if given is rows or getattr(getattr(given, "dtype", _OBJECT), "kind", None) != "O":
            return None
    elif kind not in "iu" or rows.itemsize < 8:
        return None
    with nullcontext() if isinstance(rows, np.ndarray) else rows.device:
        if not rows.size or max(-float(rows.min()), float(rows.max())) < _EXACT_UP_TO:
            return None
    rows = on_host(rows)
    where = (rows <= -_EXACT_UP_TO) | (rows >= _EXACT_UP_TO)
    if kind == "f":
        # A DataFrame would give NumPy its columns' common type.
        objects = given.astype(object) if hasattr(given, "astype") else given
        objects = given.rows() if hasattr(given, "iter_rows") else objects  # as polars has
        magnitudes = _magnitudes(np.asarray(objects, object)[where])
    else:
        magnitudes = np.abs(rows[where]).astype(np.uint64)
    # A float64 holds a number whose odd factor has at most 53 bits.
    lowest_bits = np.maximum(magnitudes & -magnitudes, 1)
    where[where] = is_rounded = magnitudes // lowest_bits > _EXACT_UP_TO
    return Rounded(where, magnitudes[is_rounded], rows[where] < 0) if is_rounded.any() else None


def _magnitudes(values: np.ndarray) -> np.ndarray:
    """Return those of the Python objects that are rounded integers, and 0 for the others."""
    sizes = [abs(int(v)) if isinstance(v, Integral) and int(v) != float(v) else 0 for v in values]
    if max(sizes, default=0) >= 2**64:
        raise ValueError(
            "Input contains integers of more than 64 bits, which float64 would round. Cut hashes "
            "into 64-bit parts, or convert the values to floats to accept the rounding."
        )
    return np.array(sizes, np.uint64)


def refuse_rounded(rounded: Rounded | None, metric: Any) -> None:
    """Raise ValueError if there are any, unless rounding does the metric no harm."""
    if rounded is not None and metric not in _UNHARMED:
        example = f"{'-' if rounded.is_negative[0] else ''}{rounded.magnitudes[0]}"
        raise ValueError(
            f"Input contains integers beyond 2**53, such as {example}, which float64 would round, "
            "so that near values become equal. Subtract an offset first, as from timestamps, or "
            "convert them to floats to accept the rounding. Hashes are compared exactly by "
            "metric='hamming' with no weights, or by a function under algorithm='brute'."
        )


def encode(rows: Any, rounded: Rounded | None, codes: np.ndarray) -> Any:
    """Return the rows, where they live, with a code in the place of each rounded integer."""
    if rounded is None:
        return rows
    magnitudes, numbers = np.append(codes, np.array([[0], [_UNKNOWN]], np.uint64), axis=1)
    places = magnitudes[:-1].searchsorted(rounded.magnitudes)
    places[magnitudes[places] != rounded.magnitudes] = -1
    floats = on_host(rows).astype(np.float64)
    floats[rounded.where] = numbers[places] * np.where(rounded.is_negative, -_UNIT, _UNIT)
    return origin_of(rows).deliver(floats)


def decode(rows: np.ndarray, codes: np.ndarray | None) -> np.ndarray:
    """Undo `encode` on the host. The result has Python's numbers if no one type holds them all."""
    if codes is None:
        return rows
    values = rows.astype(object)
    where = (rows != 0) & (np.abs(rows) <= (codes.shape[1] + _UNKNOWN) * _UNIT)
    numbers = (np.abs(rows[where]) / _UNIT).astype(np.int64)
    magnitudes = codes[0, codes[1].argsort()][numbers - (_UNKNOWN + 1)].astype(object)
    values[where] = np.where(rows[where] < 0, -magnitudes, magnitudes)
    for dtype in (np.int64, np.uint64):
        limits = np.iinfo(dtype)
        if limits.min <= values.min() and values.max() <= limits.max and not (values % 1).any():
            return values.astype(dtype)
    return values
