"""Tells whether new rows can be stored in a narrower type than their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.elements import FLOAT64
from ..base.types import Metric
from ..device.backend import Backend
from .batches import row_batches


@np.errstate(over="ignore", under="ignore")
def holds_exactly(backend: Backend, X: Any, dtype: np.dtype) -> bool:
    """Whether converting ``X`` to ``dtype`` changes no value."""
    return all(
        np.array_equal(rows.astype(dtype), rows, equal_nan=True)
        for _, rows in _batches_if_wider(backend, X, dtype)
    )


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
    """Yield the first row's number and the float64 values, on the host, of each batch."""
    if np.can_cast(X.dtype, dtype):
        return
    for batch in row_batches(X.shape, FLOAT64):
        if isinstance(X, np.ndarray):
            yield batch.start, np.asarray(X[batch], FLOAT64)
        else:
            yield batch.start, backend.to_numpy(backend.asarray(X[batch], FLOAT64))
