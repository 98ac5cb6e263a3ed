"""Checks of the arguments that pick rows: a filter, and the numbers to remove."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import numpy as np

from .._core.rows.interchange import origin_of, unwrap


def check_filter(mask: Any, n_numbers: int) -> Any:
    """Return a 1-D bool array, NumPy's or CuPy's, with a place for each row number."""
    origin = origin_of(mask)
    mask = unwrap(mask, origin)
    if origin.gpu is None:
        mask = np.asarray(mask)
    if mask.dtype != np.bool_:
        raise ValueError(
            f"filter must be a boolean mask, in which True allows a row. Got {mask.dtype} instead."
        )
    if mask.shape != (n_numbers,):
        raise ValueError(
            f"filter must have shape ({n_numbers},): a place for each of the n_samples_fit_ row "
            f"numbers, removed ones included. Got shape {mask.shape} instead."
        )
    return mask


def check_numbers(rows: Any, n_numbers: int) -> np.ndarray:
    """Return distinct row numbers that have been handed out: int64, ascending and on the host."""
    origin = origin_of(rows := list(rows) if isinstance(rows, Set) else rows)
    rows = unwrap(rows, origin)
    numbers = np.ravel(rows if origin.gpu is None else rows.get())
    if not numbers.size:
        return np.empty(0, np.int64)
    if numbers.dtype.kind not in "iu":
        hint = " For a mask, pass numpy.flatnonzero(mask)." if numbers.dtype == np.bool_ else ""
        raise ValueError(f"rows must be integer row numbers. Got {numbers.dtype} instead.{hint}")
    numbers = np.sort(numbers)
    for number in (int(numbers[0]), int(numbers[-1])):
        if not 0 <= number < n_numbers:
            raise ValueError(f"There is no row {number}: the numbers are 0 to {n_numbers - 1}.")
    if (is_repeated := numbers[1:] == numbers[:-1]).any():
        raise ValueError(f"Row {numbers[1:][is_repeated][0]} is given more than once.")
    return numbers.astype(np.int64)
