"""Finding the values that no metric can take."""

from __future__ import annotations

import numpy as np

from ...base.types import BadValueError, Metric
from .parallel import map_row_ranges


def check_finite(X: np.ndarray, n_threads: int | None) -> None:
    """Raise `BadValueError` for NaN or infinity, as a rule in one pass and with no copy."""
    if X.itemsize == 1:
        return
    if X.itemsize == 2:  # Arithmetic on these is slow, but their bits are in order of size.
        largest = max(map_row_ranges(lambda rows: _largest_bits(X[rows]), X.shape, n_threads))
        if largest >= (infinity := np.array(np.inf, X.dtype).view(np.uint16)):
            raise BadValueError("nan" if largest > infinity else "infinity")
        return
    sums = map_row_ranges(lambda rows: np.einsum("ij->", X[rows]), X.shape, n_threads)
    if np.isfinite(sums).all():
        return
    extremes = np.array([X.min(), X.max()])  # A sum may only have overflowed.
    if not np.isfinite(extremes).all():
        raise BadValueError("nan" if np.isnan(extremes).any() else "infinity")


def _largest_bits(X: np.ndarray) -> int:
    """Return the largest of some 16-bit floats, as bits without the sign."""
    return max(int(X.view(np.int16).max(initial=0)), int(X.view(np.uint16).max(initial=0)) - 0x8000)


def check_values(X: np.ndarray, metric: Metric, n_threads: int | None) -> None:
    """Likewise for any value that the metric cannot take."""
    check_finite(X, n_threads)
    if metric.takes_distributions and X.min() < 0:
        raise BadValueError("negative")
