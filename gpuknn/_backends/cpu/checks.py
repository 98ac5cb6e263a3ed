"""Finding the values that no metric can take."""

from __future__ import annotations

import numpy as np

from ..protocol import BadValueError
from .parallel import map_row_ranges


def check_finite(X: np.ndarray, n_threads: int | None) -> None:
    """Raise `BadValueError` for NaN or infinity, as a rule in one pass and with no copy."""
    sums = map_row_ranges(lambda rows: np.einsum("ij->", X[rows]), X.shape, n_threads)
    if np.isfinite(sums).all():
        return
    extremes = np.array([X.min(), X.max()])  # A sum may only have overflowed.
    if not np.isfinite(extremes).all():
        raise BadValueError("nan" if np.isnan(extremes).any() else "infinity")
