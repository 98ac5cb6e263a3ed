"""The float64 reference for exact search. It shares no code with the package.

It gives each pair an interval that holds every distance which direct subtraction could return.
An answer is right if its distances lie in their intervals and no row left out must be nearer, so
ties and near-ties may fall either way, and nothing else may.
"""

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product"]

# Relative to the distance, or to the product of the norms for cosine and inner product.
TOLERANCE = {np.dtype(np.float32): 4e-6, np.dtype(np.float64): 1e-13}

_PAIRS_AT_ONCE = 2**22


def check_neighbors(result, Q, X, k, metric="euclidean"):
    """Assert that ``result`` is an exact answer. ``Q=None`` stands for the rows without self."""
    distances, indices = result
    without_self = Q is None
    X = np.asarray(X)
    Q = X if without_self else np.asarray(Q)
    dtype = distance_dtype(Q, X)
    assert distances.shape == indices.shape == (len(Q), k)
    assert distances.dtype == dtype
    assert indices.dtype == np.int64
    assert indices.min() >= 0 and indices.max() < len(X), "row number out of range"
    assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(), "row returned twice"
    assert not np.isnan(distances).any()
    assert metric == "inner_product" or distances.min() >= 0
    _check_order(distances, indices)

    Q, X = Q.astype(np.float64), X.astype(np.float64)
    step = max(1, _PAIRS_AT_ONCE // len(X))
    for first in range(0, len(Q), step):
        block = slice(first, first + step)
        lower, upper = _intervals(Q[block], X, metric, dtype)
        if without_self:
            own = np.arange(len(Q))[block]
            assert (indices[block] != own[:, None]).all(), "row returned as its own neighbour"
            upper[own - first, own] = np.inf
        _check_block(_saturate(distances[block], dtype), indices[block], lower, upper, first)


def assert_same_bits(result, expected):
    """Assert that two ``(distances, indices)`` answers are identical."""
    assert_array_equal(result[1], expected[1], strict=True)
    assert_array_equal(result[0], expected[0], strict=True)
    assert_array_equal(np.signbit(result[0]), np.signbit(expected[0]))


def distance_dtype(*arrays):
    narrow = all(array.dtype in (np.float16, np.float32) for array in arrays)
    return np.dtype(np.float32 if narrow else np.float64)


def _check_order(distances, indices):
    before, after = distances[:, :-1], distances[:, 1:]
    assert (before <= after).all(), "distances not ascending"
    assert (np.diff(indices, axis=1) > 0)[before == after].all(), "ties not in row order"


def _check_block(distances, indices, lower, upper, first):
    low, high = (np.take_along_axis(bound, indices, axis=1) for bound in (lower, upper))
    for query, rank in np.argwhere((distances < low) | (distances > high))[:1]:
        raise AssertionError(
            f"query {first + query}, row {indices[query, rank]}: distance "
            f"{distances[query, rank]} is outside [{low[query, rank]}, {high[query, rank]}]"
        )
    missed = upper < distances[:, -1:]
    np.put_along_axis(missed, indices, False, axis=1)
    for query, row in np.argwhere(missed)[:1]:
        raise AssertionError(
            f"query {first + query} misses row {row} at {upper[query, row]} or less, but has one "
            f"at {distances[query, -1]}; {missed.any(axis=1).sum()} of {len(missed)} queries fail"
        )


@np.errstate(over="ignore", under="ignore")
def _intervals(Q, X, metric, dtype):
    tolerance = TOLERANCE[dtype]
    if metric in ("euclidean", "sqeuclidean"):
        true = _euclidean(Q, X) ** (2 if metric == "sqeuclidean" else 1)
        lower, upper = true * (1 - tolerance), true * (1 + tolerance)
    else:
        (Q, q_norms, q_exponents), (X, x_norms, x_exponents) = _rescale(Q), _rescale(X)
        dots, norms = Q @ X.T, np.outer(q_norms, x_norms)
        if metric == "cosine":
            true, slack = 1 - dots / np.where(norms == 0, 1, norms), tolerance * (norms > 0)
            lower, upper = true - slack, true + slack
        else:
            exponents = q_exponents[:, None] + x_exponents
            lower = np.ldexp(-dots - tolerance * norms, exponents)
            upper = np.ldexp(-dots + tolerance * norms, exponents)
    tiny = float(np.finfo(dtype).tiny)
    return _saturate(lower - tiny, dtype), _saturate(upper + tiny, dtype)


def _euclidean(Q, X):
    sizes = (np.abs(A[A != 0]) for A in (Q, X))
    if all(((size > 1e-100) & (size < 1e100)).all() for size in sizes):
        return cdist(Q, X)
    return np.array([np.hypot.reduce(X - query, axis=1, initial=0) for query in Q])


def _rescale(X):
    """Bring each row near 1 by a power of two. Return it, its norm, and the power."""
    exponents = np.frexp(np.abs(X).max(axis=1))[1]
    X = np.ldexp(X, -exponents[:, None])
    return X, np.linalg.norm(X, axis=1), exponents


def _saturate(values, dtype):
    """Count every distance too large for ``dtype`` as the same one."""
    largest = float(np.finfo(dtype).max)
    return np.clip(values.astype(np.float64, copy=False), -largest, largest)
