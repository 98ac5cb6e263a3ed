"""The float64 reference for searches and matrices. It shares no code with the package.

It gives each pair an interval that holds every distance which direct subtraction could return.
An answer is right if its distances lie in their intervals and no row left out must be nearer, so
ties and near-ties may fall either way, and nothing else may.
"""

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, xlogy
from sklearn.metrics.pairwise import haversine_distances
from sklearn.preprocessing import normalize

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product"]
PRODUCT_METRICS = [*METRICS, "correlation"]
DISTRIBUTION_METRICS = ["hellinger", "jensenshannon"]
DIRECT_METRICS = [
    "manhattan",
    "chebyshev",
    "minkowski",
    "canberra",
    "braycurtis",
    "hamming",
    "jaccard",
    *DISTRIBUTION_METRICS,
    "haversine",
]
ALL_METRICS = [*PRODUCT_METRICS, *DIRECT_METRICS]

# Relative to the distance, or to the product of the norms for cosine, correlation and inner
# product. A search under one of `METRICS` is held to more than the library promises.
PROMISED_TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-10}
TOLERANCE = {np.dtype(np.float32): 4e-6, np.dtype(np.float64): 1e-13}

# Dividing a row by its sum, or subtracting angles, rounds in float64 before a pair can cancel.
_ABSOLUTE_SLACK = {"hellinger": 1e-14, "jensenshannon": 1e-14, "haversine": 1e-15}

_PAIRS_AT_ONCE = 2**22


def check_neighbors(result, Q, X, k, metric="euclidean", p=None):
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
    tolerance = (TOLERANCE if metric in METRICS else PROMISED_TOLERANCE)[dtype]
    step = max(1, _PAIRS_AT_ONCE // len(X))
    for first in range(0, len(Q), step):
        block = slice(first, first + step)
        lower, upper = _intervals(Q[block], X, metric, p, dtype, tolerance)
        if without_self:
            own = np.arange(len(Q))[block]
            assert (indices[block] != own[:, None]).all(), "row returned as its own neighbour"
            upper[own - first, own] = np.inf
        _check_block(_saturate(distances[block], dtype), indices[block], lower, upper, first)


def check_matrix(distances, Q, X, metric="euclidean", p=None):
    """Assert that ``distances`` is an exact matrix from the rows of ``Q`` to those of ``X``."""
    Q, X = np.asarray(Q), np.asarray(X)
    dtype = distance_dtype(Q, X)
    assert type(distances) is np.ndarray
    assert (distances.shape, distances.dtype) == ((len(Q), len(X)), dtype)
    Q, X = Q.astype(np.float64), X.astype(np.float64)
    lower, upper = _intervals(Q, X, metric, p, dtype, PROMISED_TOLERANCE[dtype])
    values = _saturate(distances, dtype)
    wrong = ~((lower <= values) & (values <= upper))
    for i, j in np.argwhere(wrong)[:1]:
        raise AssertionError(
            f"{metric} [{i}, {j}]: {distances[i, j]} is outside [{lower[i, j]}, {upper[i, j]}]; "
            f"{wrong.sum()} of {wrong.size} entries fail"
        )
    if metric != "inner_product":
        assert not np.signbit(distances).any(), f"{metric}: negative distance"
        zero = _equal_rows(Q, X) & (lower <= 0)
        assert not distances[zero].any(), f"{metric}: not 0 between equal rows"


def assert_same_bits(result, expected, message=""):
    """Assert that two ``(distances, indices)`` answers are identical."""
    assert_array_equal(result[1], expected[1], message, strict=True)
    assert_array_equal(result[0], expected[0], message, strict=True)
    assert_array_equal(np.signbit(result[0]), np.signbit(expected[0]), message)


def distance_dtype(*arrays):
    narrow = all(array.dtype in ("float16", "bfloat16", "float32") for array in arrays)
    return np.dtype(np.float32 if narrow else np.float64)


def _equal_rows(Q, X):
    numbers = {}
    q, x = ([numbers.setdefault(row.tobytes(), len(numbers)) for row in A + 0] for A in (Q, X))
    return np.equal.outer(q, x)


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


@np.errstate(all="ignore")
def _intervals(Q, X, metric, p, dtype, tolerance):
    if metric in ("cosine", "correlation", "inner_product"):
        lower, upper = _product_intervals(Q, X, metric, tolerance)
    else:
        true, slack = _reference(Q, X, metric, p), _ABSOLUTE_SLACK.get(metric, 0)
        lower, upper = true * (1 - tolerance) - slack, true * (1 + tolerance) + slack
    tiny = float(np.finfo(dtype).tiny)
    return _saturate(lower - tiny, dtype), _saturate(upper + tiny, dtype)


def _product_intervals(Q, X, metric, tolerance):
    if metric == "correlation":
        Q, X = _centre(Q), _centre(X)
    (Q, q_norms, q_exponents), (X, x_norms, x_exponents) = _rescale(Q), _rescale(X)
    dots, norms = Q @ X.T, np.outer(q_norms, x_norms)
    if metric == "inner_product":
        exponents = q_exponents[:, None] + x_exponents
        return (np.ldexp(-dots + sign * tolerance * norms, exponents) for sign in (-1, 1))
    true, slack = 1 - dots / np.where(norms == 0, 1, norms), tolerance * (norms > 0)
    return true - slack, true + slack


def _reference(Q, X, metric, p):
    """SciPy's or scikit-learn's distances, helped where they overflow, cancel or give NaN."""
    match metric:
        case "euclidean":
            return _euclidean(Q, X)
        case "sqeuclidean":
            return _euclidean(Q, X) ** 2
        case "minkowski":
            return _minkowski(Q, X, p)
        case "canberra" | "braycurtis":
            scale = 2.0**-20 if max(np.abs(Q).max(), np.abs(X).max()) > 1e300 else 1
            return np.fmax(cdist(Q * scale, X * scale, metric), 0)
        case "jaccard":
            return cdist(Q != 0, X != 0, metric)
        case "haversine":
            return haversine_distances(Q, X)
        case "hellinger" | "jensenshannon":
            return _between_distributions(Q, X, metric)
    return cdist(Q, X, "cityblock" if metric == "manhattan" else metric)


def _minkowski(Q, X, p):
    result = cdist(Q, X, "minkowski", p=p)
    i, j = np.nonzero(~(np.abs(p * np.log10(result)) < 250))
    if len(i):
        result[i, j] = np.exp(logsumexp(p * np.log(np.abs(Q[i] - X[j])), axis=1) / p)
    return result


def _between_distributions(Q, X, metric):
    Q, X = (normalize(_rescale(A)[0], "l1") for A in (Q, X))
    if metric == "hellinger":
        result, largest = cdist(np.sqrt(Q), np.sqrt(X)) / np.sqrt(2), 1
    else:
        result, largest = _jensenshannon(Q, X), np.sqrt(np.log(2))
    n_zero_rows = np.add.outer(~Q.any(axis=1), ~X.any(axis=1), dtype=int)
    return np.choose(n_zero_rows, [result, largest, 0])


def _jensenshannon(Q, X):
    result = cdist(Q, X, "jensenshannon")
    i, j = np.nonzero(~((result > 0.05) & (result < 1)))
    a, b = Q[i], X[j]
    mean, gap = (a + b) / 2, (a - b) / (a + b)
    near = mean * (2 * gap * np.arctanh(gap) + np.log1p(-(gap**2)))
    far = xlogy(a, 1 + gap) + xlogy(b, 1 - gap)
    terms = np.where(np.abs(gap) < 0.5, near, np.where(np.abs(gap) < 1, far, 2 * np.log(2) * mean))
    result[i, j] = np.sqrt(terms.sum(axis=1) / 2)
    return result


def _centre(X):
    """Subtract each row's mean, and then what rounding left of it."""
    X = _rescale(X)[0] * (np.ptp(X, axis=1, keepdims=True) > 0)
    for _ in range(2):
        X -= X.mean(axis=1, keepdims=True)
    return X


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


def check_within(result, model, Q, radius, by_row=True):
    """Compare with the start of each query's complete ranking, bit for bit."""
    distances, indices = model.kneighbors(Q, model.n_samples_fit_ - (Q is None))
    assert len(result[0]) == len(result[1]) == len(distances)
    for query, reach in enumerate(np.broadcast_to(radius, len(distances))):
        kept = np.flatnonzero(distances[query] <= distances.dtype.type(reach))
        kept = kept[indices[query, kept].argsort()] if by_row else kept
        assert_array_equal(result[0][query], distances[query, kept], strict=True)
        assert_array_equal(result[1][query], indices[query, kept], strict=True)


def oracle(Q, X, metric="euclidean", allowed=None):
    """Every distance in float64; rows that may not be returned are at infinity."""
    Q, X = np.asarray(Q, np.float64), np.asarray(X, np.float64)
    if metric == "inner_product":
        full = -Q @ X.T
    elif metric == "cosine":
        norms = np.outer(np.linalg.norm(Q, axis=1), np.linalg.norm(X, axis=1))
        full = 1 - Q @ X.T / np.where(norms == 0, 1, norms)
    else:
        full = cdist(Q, X, metric)
    if allowed is not None:
        full[:, ~allowed] = np.inf
    return full
