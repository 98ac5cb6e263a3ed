"""Tells whether new rows can be stored in a narrower type than their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.elements import BFLOAT16, FLOAT32, FLOAT64
from ..base.types import Metric
from ..device.backend import Backend
from ..device.cpu.checks import check_finite
from .batches import is_on_host, row_batches

_FLOATS = np.dtype(np.float16), BFLOAT16, FLOAT32, FLOAT64


@np.errstate(all="ignore")
def narrowest_dtype(backend: Backend, X: Any, dtype: np.dtype) -> np.dtype:
    """Return ``dtype`` if it holds all of ``X`` exactly, or else the first wider float that does.

    It may raise `BadValueError`, since no wider type would help.
    """
    types = [dtype, *(each for each in _FLOATS if each != dtype and np.can_cast(dtype, each))]
    for _, rows in _batches_if_wider(backend, X, dtype):
        check_finite(rows, 1)
        types = [each for each in types if np.array_equal(rows.astype(each), rows)]
        if len(types) == 1:
            break
    return types[0]


def check_range(backend: Backend, X: Any, dtype: np.dtype, metric: Metric) -> None:
    """Raise ValueError if ``dtype`` would make a finite row infinite, or lose its direction."""
    limits = np.finfo(dtype)
    minimum = limits.smallest_normal if metric.name == "cosine" else 0
    for first, rows in _batches_if_wider(backend, X, dtype):
        sizes = np.maximum(rows.max(axis=1), -rows.min(axis=1))
        is_beyond = np.isfinite(sizes) & (sizes > 0) & ((sizes < minimum) | (sizes > limits.max))
        if is_beyond.any():
            row = int(is_beyond.argmax())
            raise ValueError(
                f"Row {first + row} of X has values of size {sizes[row]:.3g}, beyond the range of "
                f"{dtype}, in which this index keeps its rows. Scale them, or fit on float64 rows."
            )


def _batches_if_wider(
    backend: Backend, X: Any, dtype: np.dtype
) -> Iterator[tuple[int, np.ndarray]]:
    return iter(()) if np.can_cast(X.dtype, dtype) else host_batches(backend, X)


def host_batches(backend: Backend, X: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first row's number and the float64 values, on the host, of each batch."""
    for batch in row_batches(X.shape, FLOAT64):
        if is_on_host(X):
            yield batch.start, np.asarray(X[batch], FLOAT64)
        else:
            yield batch.start, backend.to_numpy(backend.asarray(X[batch], FLOAT64))
