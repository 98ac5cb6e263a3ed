"""The metrics that no matrix product can estimate, for every pair of two sets of rows.

These functions define what the backend returns, for matrices and searches alike. They work in
float64, and a pair's bits do not depend on the other pairs. Callers silence NumPy's warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy.spatial.distance import cdist

from ...._core.base.types import Metric
from ...._core.device.cpu.parallel import checkpoint
from .bits import fill_by_counting
from .paired import split_exponents

_Formula: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Values per temporary, so that it stays in the cache.
_CHUNK_VALUES = 2**16

_BELOW_ONE = math.nextafter(1, 0)


def fill_directly(out: np.ndarray, X: np.ndarray, Y: np.ndarray, metric: Metric) -> None:
    """Write the distance from each row of ``X`` to each row of ``Y`` to ``out``."""
    if metric.takes_bits:
        fill_by_counting(out, X, Y, metric)
        return
    formula = _formula(metric)
    A = _operand(X, metric)
    step = max(1, _CHUNK_VALUES // max(X.shape))
    for start in range(0, len(Y), step):
        checkpoint()
        chunk = slice(start, start + step)
        out[:, chunk] = formula(A, _operand(Y[chunk], metric))


def paired_directly(
    queries: np.ndarray,
    rows: np.ndarray,
    query_ids: np.ndarray,
    row_ids: np.ndarray,
    metric: Metric,
) -> np.ndarray:
    """As `paired_distances`, under haversine and the norms, with the bits of `fill_directly`."""
    result = np.empty(len(query_ids), queries.dtype)
    step = max(1, _CHUNK_VALUES // rows.shape[1])
    for start in range(0, len(result), step):
        chunk = slice(start, start + step)
        A = _operand(queries.take(query_ids[chunk], axis=0), metric)
        B = _operand(rows.take(row_ids[chunk], axis=0), metric)
        if metric.name == "haversine":
            result[chunk] = _haversine(A, B)
        else:
            result[chunk] = _formula(metric)(np.zeros_like(A[:1]), B - A)[0]
    return result


def _formula(metric: Metric) -> _Formula:
    if metric.name == "minkowski":
        return partial(_broadcast, partial(_minkowski, p=metric.p))
    return _FORMULAS[metric.name]


def _operand(X: np.ndarray, metric: Metric) -> np.ndarray:
    """Return the rows in float64, divided by their sums if the metric asks for that."""
    X = X.astype(np.float64, copy=False)
    if not metric.takes_distributions:
        return X
    mantissas, _ = split_exponents(X)
    sums = mantissas.sum(axis=1, keepdims=True)
    return mantissas / np.where(sums == 0, 1, sums)


def _broadcast(formula: _Formula, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Apply a formula over the last axis to every pair, a few rows of ``A`` at a time."""
    step = max(1, _CHUNK_VALUES // B.size)
    parts = []
    for at in range(0, len(A), step):
        checkpoint()
        parts.append(formula(A[at : at + step, None], B))
    return np.vstack(parts)


def _minkowski(A: np.ndarray, B: np.ndarray, p: float) -> np.ndarray:
    gaps = np.abs(A - B)
    if p < 1:  # Such a power only brings a value nearer to 1.
        return (gaps**p).sum(axis=-1) ** (1 / p)
    largest = gaps.max(axis=-1)
    scales = np.where((largest > 0) & (largest < np.inf), largest, 1)
    gaps /= scales[..., None]
    return scales * (gaps**p).sum(axis=-1) ** (1 / p)


def _ratio(A: np.ndarray, B: np.ndarray, name: str) -> np.ndarray:
    """A metric that no common factor changes, so pairs whose sums might overflow are shrunk."""
    distances = cdist(A, B, name)
    factor = 2.0 ** -(2 * A.shape[1]).bit_length()
    huge_a, huge_b = (np.abs(X).max(axis=1) > factor * np.finfo(X.dtype).max for X in (A, B))
    if huge_a.any() or huge_b.any():
        np.copyto(distances, cdist(factor * A, factor * B, name), where=huge_a[:, None] | huge_b)
    return np.fmax(distances, 0)  # 0 / 0 is 0.


def _jaccard(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    A, B = ((X != 0).astype(np.float64) for X in (A, B))
    both = A @ B.T  # Counts are exact in any order of summation.
    either = A.sum(axis=1)[:, None] + B.sum(axis=1) - both
    return (either - both) / np.maximum(either, 1)


def _hellinger(P: np.ndarray, Q: np.ndarray) -> np.ndarray:
    return _root(cdist(np.sqrt(P), np.sqrt(Q), "sqeuclidean") / 2, P, Q, largest=1)


def _jensenshannon(P: np.ndarray, Q: np.ndarray) -> np.ndarray:
    return _root(_broadcast(_divergence, P, Q), P, Q, largest=math.log(2))


def _divergence(P: np.ndarray, Q: np.ndarray) -> np.ndarray:
    """Jensen and Shannon's, in terms of the relative gap: ``log(p / m)`` loses a near pair."""
    sums = P + Q
    gaps = np.fmin(np.abs(P - Q) / sums, _BELOW_ONE)  # Any gap will do for 0 / 0.
    terms = (1 + gaps) * np.log1p(gaps) + (1 - gaps) * np.log1p(-gaps)
    return (sums * terms).sum(axis=-1) / 4


def _root(squares: np.ndarray, P: np.ndarray, Q: np.ndarray, largest: float) -> np.ndarray:
    """Turn squares into distances. A zero row is as far as can be from any distribution."""
    squares[np.not_equal.outer(P.any(axis=1), Q.any(axis=1))] = largest
    return np.sqrt(np.clip(squares, 0, largest))


def _haversine(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """From the sine and cosine of half the angle. Neither cancels, even between antipodes."""
    A, B = A / 2, B / 2
    north, east, middle = A[..., 0] - B[..., 0], A[..., 1] - B[..., 1], A[..., 0] + B[..., 0]
    sin_east, cos_east = np.sin(east), np.cos(east)
    sine = np.hypot(np.sin(north) * cos_east, np.cos(middle) * sin_east)
    cosine = np.hypot(np.cos(north) * cos_east, np.sin(middle) * sin_east)
    return 2 * np.arctan2(sine, cosine)


_FORMULAS: dict[str, _Formula] = {
    "braycurtis": partial(_ratio, name="braycurtis"),
    "canberra": partial(_ratio, name="canberra"),
    "chebyshev": partial(cdist, metric="chebyshev"),
    "hamming": partial(cdist, metric="hamming"),
    "haversine": partial(_broadcast, _haversine),
    "hellinger": _hellinger,
    "jaccard": _jaccard,
    "jensenshannon": _jensenshannon,
    "manhattan": partial(cdist, metric="cityblock"),
}
