"""Distances from queries to the decoded rows of an inverted-file index.

A score is the estimate less a constant for each query, in the units of a residual. It is worked
out in float64 and rounded to float32. That rounds away the last bits, in which BLAS treats a pair
according to its place in the product, so copies of a row tie and the batch does not matter.
Callers silence NumPy's warnings.
"""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from ...codes import Quantiser
from ...codes.cpu import orient
from ...distances.cpu import split_exponents


class Estimates(Protocol):
    """A block of queries, ready to be scored."""

    per_product: int
    """How many times a score has the product of a query and a residual."""

    def score(
        self, ids: np.ndarray, label: int, residuals: np.ndarray, norms: np.ndarray
    ) -> np.ndarray:
        """Score these queries, one a row, against float64 residuals in one list."""

    def distances(self, scores: np.ndarray) -> np.ndarray:
        """Turn a row of scores for every query into float64 distances."""

    def reaches(self, scores: np.ndarray) -> np.ndarray:
        """Likewise, into how far at most the query is from the line of each residual."""


class GapEstimates:
    """Scores ``|a|^2 + |r|^2 - 2 a.r`` for the residuals ``a`` of a query and ``r`` of a row.

    The constant is ``|a|^2`` in the ``nearest`` list, so that a far query keeps its resolution.
    """

    per_product = 2

    def __init__(
        self, quantiser: Quantiser, queries: np.ndarray, points: np.ndarray, nearest: np.ndarray
    ) -> None:
        self._quantiser, self._points = quantiser, points
        self._constants = np.square(self._residuals(points, nearest)).sum(axis=1)
        self._aimless = np.logical_and(
            ~queries.any(axis=1), quantiser.space.metric.name == "cosine"
        )

    def score(
        self, ids: np.ndarray, label: int, residuals: np.ndarray, norms: np.ndarray
    ) -> np.ndarray:
        gaps = self._residuals(self._points[ids], label)
        scores = (-2 * gaps) @ residuals.T
        scores += (np.square(gaps).sum(axis=1) - self._constants[ids])[:, None]
        scores += norms.astype(np.float64)
        scores[self._aimless[ids]] = 0
        return scores.astype(np.float32)

    def distances(self, scores: np.ndarray) -> np.ndarray:
        squares = np.maximum(scores + self._constants[:, None], 0)
        exponent = -_exponent(self._quantiser.gain) - _exponent(self._quantiser.space.scale)
        if self._quantiser.space.metric.name == "euclidean":
            return np.ldexp(np.sqrt(squares), exponent)
        squares = np.ldexp(squares, 2 * exponent)
        if self._quantiser.space.metric.name == "sqeuclidean":
            return squares
        return np.where(self._aimless[:, None], 1, np.minimum(squares / 2, 2))

    def reaches(self, scores: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(scores + self._constants[:, None], 0))

    def _residuals(self, points: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
        centres = self._quantiser.centres[labels]
        return self._quantiser.gain * np.subtract(points, centres, dtype=np.float64)


class ProductEstimates:
    """Scores ``-a.(gain c + r)`` for the `directions` ``a`` of a query and a row's centre ``c``.

    The constant is the query's product with the mean.
    """

    per_product = 1

    def __init__(self, quantiser: Quantiser, queries: np.ndarray, points: np.ndarray) -> None:
        self._quantiser, self._queries, self._points = quantiser, queries, points

    def score(
        self, ids: np.ndarray, label: int, residuals: np.ndarray, norms: np.ndarray
    ) -> np.ndarray:
        factors = np.negative(self._points[ids], dtype=np.float64)
        scores = factors @ residuals.T
        biases = (factors * self._quantiser.centres[label]).sum(axis=1, keepdims=True)
        scores += self._quantiser.gain * biases
        return scores.astype(np.float32)

    def distances(self, scores: np.ndarray) -> np.ndarray:
        space, _, gain, _ = self._quantiser
        mantissas, exponents = split_exponents(self._queries.astype(np.float64))
        products = np.ldexp(scores.astype(np.float64), -_exponent(gain) - _exponent(space.scale))
        products -= (mantissas * space.mean).sum(axis=1, keepdims=True)
        return np.ldexp(products, exponents[:, None])

    def reaches(self, scores: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self._points, axis=1, keepdims=True)


def directions(quantiser: Quantiser, queries: np.ndarray) -> np.ndarray:
    """Return the queries as points for an inner product: uncentred, and each on its own scale."""
    mantissas, _ = split_exponents(queries.astype(np.float64))
    return orient(quantiser.space, mantissas)


def _exponent(power_of_two: float) -> int:
    return math.frexp(power_of_two)[1] - 1
