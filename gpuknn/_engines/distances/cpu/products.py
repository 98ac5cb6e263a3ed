"""Tiles of a distance matrix from a float64 matrix product, with doubtful entries repaired.

An entry is kept where the bound on its error (see ``screens``) is within the tolerance. The rest,
which are near pairs and vectors too large or small to multiply, come from ``distances``.

BLAS picks its order of summation by the shape of a product, by its threads, and at ragged edges.
So that a row's bits do not depend on the other rows, every product takes `PANEL` of them, padded
if need be, and callers hold BLAS to one thread.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ...._core.base.types import Metric
from .paired import centred, paired_distances, unit_vectors
from .screens import Frame, gamma, squared_norms, underflow

PANEL = 48
"""A multiple of the sides of the register tiles that BLAS libraries use."""

_TOLERANCE = {np.dtype(np.float32): 1e-7, np.dtype(np.float64): 5e-11}

_Panels: TypeAlias = Iterator[tuple[slice, np.ndarray, np.ndarray]]
"""Ranges of rows, each with its distances and a mask of those that can be trusted."""


def fill_by_product(
    out: np.ndarray, X: np.ndarray, Y: np.ndarray, metric: Metric, frame: Frame
) -> None:
    """Write the distance from each row of ``X`` to each row of ``Y`` to ``out``."""
    for rows, distances, trusted in _estimates(X, Y, metric, frame):
        out[rows] = distances
        if not trusted.all():
            i, j = np.divmod(np.flatnonzero(~trusted), len(Y))
            out[rows][i, j] = paired_distances(X[rows], Y, i, j, metric)


def _estimates(X: np.ndarray, Y: np.ndarray, metric: Metric, frame: Frame) -> _Panels:
    if metric.name == "inner_product":
        return _inner_product(X, Y)
    if metric.name == "cosine":
        return _cosine(X, Y)
    if metric.name == "correlation":
        return _cosine(centred(X), centred(Y))
    return _euclidean(X, Y, frame, squared=metric.name == "sqeuclidean")


def _euclidean(X: np.ndarray, Y: np.ndarray, frame: Frame, squared: bool) -> _Panels:
    """``|a|^2 + |b|^2 - 2 a.b`` in the frame, which is off by ``2 gamma (|a|^2 + |b|^2)``."""
    A, B = (np.subtract(rows, frame.centre, dtype=np.float64) for rows in (X, Y))
    if frame.exponent:
        A *= 2.0**frame.exponent
        B *= 2.0**frame.exponent
    a_norms, b_norms = squared_norms(A), squared_norms(B)
    width, tolerance = A.shape[1], _TOLERANCE[X.dtype]
    slope, floor = 2 * gamma(width, A.dtype) / tolerance, underflow(width, A.dtype) / tolerance
    A *= -2
    for rows, squares in _products(A, B):
        norms = np.add.outer(a_norms[rows], b_norms)
        squares += norms
        norms *= slope
        norms += floor
        trusted = squares > norms
        distances = squares if squared else np.sqrt(squares, out=squares)
        if frame.exponent:
            distances = np.ldexp(distances, -frame.exponent * (2 if squared else 1))
        yield rows, distances, trusted


def _cosine(X: np.ndarray, Y: np.ndarray) -> _Panels:
    """``1 - a.b`` for unit vectors, which is accurate enough unless it might be 0."""
    margin = 6 * gamma(X.shape[1], np.float64)
    for rows, cosines in _products(unit_vectors(X), unit_vectors(Y)):
        distances = np.subtract(1, cosines, out=cosines)
        yield rows, distances, (distances > margin) & (distances <= 2)


def _inner_product(X: np.ndarray, Y: np.ndarray) -> _Panels:
    A, B = (rows.astype(np.float64, copy=False) for rows in (X, Y))
    for rows, dots in _products(A, B):
        yield rows, np.subtract(0, dots, out=dots), np.isfinite(dots)


def _products(A: np.ndarray, B: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield ``A @ B.T`` panel by panel, each in the same buffer."""
    panel, products = np.zeros((PANEL, A.shape[1])), np.empty((PANEL, len(B)))
    for start in range(0, len(A), PANEL):
        size = min(PANEL, len(A) - start)
        rows = slice(start, start + size)
        panel[:size] = A[rows]
        yield rows, np.matmul(panel, B.T, out=products)[:size]
