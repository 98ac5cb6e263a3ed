"""Sample weights, and the rows that they leave to cluster."""

from __future__ import annotations

import math
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from .._core.rows.interchange import on_host

_PLAIN_EXPONENTS = range(-32, 33)
"""Weights of such a size are used as they are: their sums are safe even in float32."""


def check_weights(sample_weight: Any, n_samples: int, any_sign: bool = False) -> np.ndarray | None:
    """Return one float64 weight for each row, on the host, or None for no weights."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Number):
        sample_weight = np.full(n_samples, sample_weight)
    weights: np.ndarray = check_array(
        on_host(sample_weight),
        ensure_2d=False,
        allow_nd=True,
        dtype=np.float64,
        order="C",
        input_name="sample_weight",
    )
    if weights.ndim != 1:
        raise ValueError(f"Sample weights must be 1D array or scalar, got {weights.ndim}D array.")
    if len(weights) != n_samples:
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_samples,)}!")
    if weights.min() < 0 and not any_sign:
        raise ValueError("Negative values in data passed to `sample_weight`.")
    if not 0 < max(weights.max(), -weights.min()) < np.inf:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def exponent_for(heaviest: float) -> int:
    """Return the power of two to count weights in, so that no sum overflows or underflows."""
    exponent = math.frexp(heaviest)[1]
    return 0 if exponent in _PLAIN_EXPONENTS else exponent


def scaled(values: Any, exponent: int) -> Any:
    """Multiply by a power of two, which is exact unless the result leaves the range of floats."""
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(values, exponent)


class Weighing(NamedTuple):
    """The rows that have weight. A fit sees no others, so those cannot sway any part of it."""

    numbers: np.ndarray | None
    """None stands for all the rows."""
    weights: np.ndarray | None
    exponent: int
    """The weights are in units of ``2**exponent``."""

    @classmethod
    def of(
        cls, weights: np.ndarray | None, minimum: int = 1, exponent: int | None = None
    ) -> Weighing:
        """Take checked weights. If under ``minimum`` rows have any, weightless copies follow."""
        if weights is None:
            return cls(None, None, 0)
        exponent = exponent_for(weights.max()) if exponent is None else exponent
        given: np.ndarray = scaled(weights, -exponent) if exponent else weights
        if given.all():
            return cls(None, given, exponent)
        numbers = np.flatnonzero(given)
        n_copies = max(0, min(minimum, len(given)) - len(numbers))
        padded = np.pad(given[numbers], (0, n_copies))
        return cls(np.resize(numbers, len(padded)), padded, exponent)

    def select(self, X: Any) -> Any:
        """Return those rows of a host array or a CSR matrix."""
        return X if self.numbers is None else X[self.numbers]

    def original(self, places: np.ndarray) -> np.ndarray:
        """Return the numbers among all the rows of some of those."""
        return places if self.numbers is None else self.numbers[places]

    def total(self, value: float) -> float:
        """Return a sum over these weights in the caller's units."""
        return float(scaled(value, self.exponent)) if self.exponent else value
