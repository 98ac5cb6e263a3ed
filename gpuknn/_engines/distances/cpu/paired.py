"""The distance between given pairs of vectors, under the metrics that a product can estimate.

These functions define what the backend returns. They work in float64 and round once at the end.
Each pair is summed on its own in a fixed order, so its bits do not depend on the other pairs.
Callers silence NumPy's overflow and underflow warnings: both are expected, and repaired.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.types import Metric
from .extension import native

# Values per operand in one step: the float64 temporaries stay in the cache.
_CHUNK_VALUES = 2**16

# einsum is the faster, but may cut a longer row at places that depend on the other rows.
_EINSUM_MAX_WIDTH = 2**12

# A smaller sum may have lost terms to underflow.
_SMALLEST_SAFE_SUM = 2.0**-900


def paired_distances(
    queries: np.ndarray,
    rows: np.ndarray,
    query_ids: np.ndarray,
    row_ids: np.ndarray,
    metric: Metric,
) -> np.ndarray:
    """Return the distance from each ``queries[query_ids]`` to its ``rows[row_ids]``.

    The result has the type of the queries. A compiled loop measures ordinary pairs. NumPy takes
    those that need rescaling or centring, and rows so long that it adds them pairwise.
    """

    def carefully(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        return _DISTANCES[metric.name](A, widened(B))

    if metric.name not in native.FORMULAS or rows.shape[1] > _EINSUM_MAX_WIDTH:
        return measure_pairs(carefully, queries, rows, query_ids, row_ids)

    def measure(A: np.ndarray, B: np.ndarray, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        result = np.empty(len(i))
        if native.measure_pairs(A, B, i, j, metric.name, result):
            unsafe = np.flatnonzero(np.isnan(result))
            result[unsafe] = measure_pairs(carefully, A, B, i[unsafe], j[unsafe])
        return result

    def gathered(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        places = np.arange(len(A), dtype=np.int64)
        return measure(A, np.ascontiguousarray(widened(B)), places, places)

    if rows.itemsize < 4 or not rows.flags.c_contiguous:
        return measure_pairs(gathered, queries, rows, query_ids, row_ids)
    ids = (np.ascontiguousarray(each, np.int64) for each in (query_ids, row_ids))
    distances = measure(np.ascontiguousarray(queries, np.float64), rows, *ids)
    return distances.astype(queries.dtype, copy=False)


def measure_pairs(
    distance: Callable[[np.ndarray, np.ndarray], np.ndarray],
    queries: np.ndarray,
    rows: np.ndarray,
    query_ids: np.ndarray,
    row_ids: np.ndarray,
) -> np.ndarray:
    """Gather a few pairs at a time for ``distance``, which gets the queries in float64."""
    result = np.empty(len(query_ids), queries.dtype)
    queries = queries.astype(np.float64, copy=False)
    step = max(1, _CHUNK_VALUES // rows.shape[1])
    for start in range(0, len(result), step):
        chunk = slice(start, start + step)
        result[chunk] = distance(
            queries.take(query_ids[chunk], axis=0), rows.take(row_ids[chunk], axis=0)
        )
    return result


def distances_to_centres(
    rows: np.ndarray, centres: np.ndarray, labels: np.ndarray, metric: Metric
) -> np.ndarray:
    """Return the distance from each row to ``centres[labels]``, in float64."""
    centres = centres.astype(np.float64, copy=False)
    return paired_distances(centres, rows, labels, np.arange(len(rows)), metric)


def distances_to_row(rows: np.ndarray, ids: np.ndarray, row: int, metric: Metric) -> np.ndarray:
    """Return the distance from each of ``rows[ids]`` to ``rows[row]``, in float64."""
    return paired_distances(
        rows[row, None].astype(np.float64), rows, np.zeros_like(ids), ids, metric
    )


def split_exponents(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write each row as ``mantissas * 2**exponent``, with the largest mantissa in [0.5, 1)."""
    _, exponents = np.frexp(np.abs(X).max(axis=1))
    return np.ldexp(X, -exponents[:, None]), exponents


@np.errstate(all="ignore")
def unit_vectors(X: np.ndarray) -> np.ndarray:
    """Scale each row to length 1, in float64. Zero vectors stay zero."""
    X = X.astype(np.float64, copy=False)
    squares, unsafe = _sum_products(X, X)
    result = X / np.sqrt(squares)[:, None]
    if unsafe.size:
        mantissas, _ = split_exponents(X[unsafe])
        lengths = np.sqrt(_dots(mantissas, mantissas))[:, None]
        result[unsafe] = mantissas / np.where(lengths == 0, 1, lengths)
    return result


def centred(X: np.ndarray) -> np.ndarray:
    """Return a multiple of each row less its mean, in float64. Constant rows become zero."""
    result, _ = split_exponents(X.astype(np.float64, copy=False))
    result -= result[:, :1].copy()  # Exact for a row far from the origin, unlike its mean.
    result -= result.mean(axis=1, keepdims=True)
    return result


def _dots(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    if A.shape[1] <= _EINSUM_MAX_WIDTH:
        return np.einsum("ij,ij->i", A, B)
    return (A * B).sum(axis=1)


def _sum_products(A: np.ndarray, B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's dot product, and the pairs for which it overflowed or underflowed."""
    sums = _dots(A, B)
    sizes = np.abs(sums)
    return sums, np.flatnonzero(~((sizes >= _SMALLEST_SAFE_SUM) & (sizes < np.inf)))


def _squared_lengths(X: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's squared length as ``sums``, or as ``sums[unsafe] * 4**exponents``."""
    sums, unsafe = _sum_products(X, X)
    exponents = np.empty(0, np.intc)
    if unsafe.size and not X.take(unsafe, axis=0).any():  # Copies are common, and need no repair.
        unsafe = unsafe[:0]
    if unsafe.size:
        mantissas, exponents = split_exponents(X[unsafe])
        sums[unsafe] = _dots(mantissas, mantissas)
    return sums, unsafe, exponents


def _euclidean(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    sums, unsafe, exponents = _squared_lengths(np.subtract(A, B, out=A))
    lengths = np.sqrt(sums)
    lengths[unsafe] = np.ldexp(lengths[unsafe], exponents)
    return lengths


def _sqeuclidean(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    sums, unsafe, exponents = _squared_lengths(np.subtract(A, B, out=A))
    sums[unsafe] = np.ldexp(sums[unsafe], 2 * exponents)
    return sums


def _cosine(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Half the squared distance between unit vectors: unlike ``1 - a.b``, it does not cancel."""
    gaps = unit_vectors(A) - unit_vectors(B)
    halves = _dots(gaps, gaps) / 2
    return np.where(A.any(axis=1) & B.any(axis=1), np.minimum(halves, 2), 1)


def _correlation(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return _cosine(centred(A), centred(B))


def _inner_product(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    B = B.astype(np.float64, copy=False)
    sums, _ = _sum_products(A, B)
    overflowed = np.flatnonzero(~np.isfinite(sums))
    if overflowed.size:
        A, a_exponents = split_exponents(A[overflowed])
        B, b_exponents = split_exponents(B[overflowed])
        sums[overflowed] = np.ldexp(_dots(A, B), a_exponents + b_exponents)
    return 0 - sums  # Negation would turn 0 into -0.


# Each takes two arrays of the same shape. The first is float64, and may be overwritten.
_DISTANCES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "euclidean": _euclidean,
    "sqeuclidean": _sqeuclidean,
    "cosine": _cosine,
    "correlation": _correlation,
    "inner_product": _inner_product,
}
