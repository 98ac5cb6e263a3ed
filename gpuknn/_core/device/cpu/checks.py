"""Finding the values that no metric can take."""

from __future__ import annotations

import numpy as np

from ...base.types import BadValueError, Metric
from .parallel import map_row_ranges


def check_finite(X: np.ndarray, n_threads: int | None) -> None:
    """Raise `BadValueError` for NaN or infinity, as a rule in one pass and with no copy."""
    sums = map_row_ranges(lambda rows: np.einsum("ij->", X[rows]), X.shape, n_threads)
    if np.isfinite(sums).all():
        return
    extremes = np.array([X.min(), X.max()])  # A sum may only have overflowed.
    if not np.isfinite(extremes).all():
        raise BadValueError("nan" if np.isnan(extremes).any() else "infinity")


def check_values(X: np.ndarray, metric: Metric, n_threads: int | None) -> None:
    """Likewise for any value that the metric cannot take."""
    check_finite(X, n_threads)
    if metric.takes_distributions and X.min() < 0:
        raise BadValueError("negative")
