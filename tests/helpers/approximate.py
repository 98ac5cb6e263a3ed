"""Data and checks for the tests of the approximate indexes."""

import numpy as np
import pytest

import gpuknn
from gpuknn._check.common import dataset as dataset
from gpuknn._check.common import degrees as degrees
from tests.helpers.oracle import check_neighbors, distance_dtype
from tests.helpers.oracle import oracle as all_distances

IVF_INDEXES = ["IVFFlatIndex", "IVFPQIndex"]
both_indexes = pytest.mark.parametrize("name", IVF_INDEXES)
every_index = pytest.mark.parametrize("name", [*IVF_INDEXES, "CAGRAIndex"])


every_type_offset_and_scale = pytest.mark.parametrize(
    "dtype, factor, offset",
    [
        ("float16", 1, 0),
        ("uint8", 20, 128),
        ("int64", 1000, 0),
        ("float32", 1, 1e4),
        ("float32", 1e-25, 0),
        ("float32", 1e25, 0),
        ("float64", 1, 1e12),
        ("float64", 1e-120, 0),
        ("float64", 1e120, 0),
    ],
)


def make(name, n_neighbors=10, **params):
    return getattr(gpuknn, name)(n_neighbors, **{"random_state": 0} | params)


def effort(name, n_probes, itopk_size):
    """Whichever of the two sets the recall of this index, as a parameter."""
    return {"itopk_size": itopk_size} if name == "CAGRAIndex" else {"n_probes": n_probes}


def recall(indices, Q, X, metric="euclidean"):
    """The share of rows that are no farther than the k-th nearest. ``Q=None`` leaves self out."""
    full = all_distances(X if Q is None else Q, X, metric)
    if Q is None:
        np.fill_diagonal(full, np.inf)
    k = indices.shape[1]
    kth = np.partition(full, k - 1, axis=1)[:, k - 1, None]
    return (np.take_along_axis(full, indices, axis=1) <= kth + 1e-6 * np.abs(kth)).mean()


def check_rows(result, Q, X, k):
    """Assert that each answer is full, of distinct rows, and sorted by (distance, row)."""
    distances, indices = result
    queries = X if Q is None else Q
    assert distances.shape == indices.shape == (len(queries), k)
    assert (distances.dtype, indices.dtype) == (distance_dtype(queries, X), np.int64)
    assert indices.min() >= 0 and indices.max() < len(X), "row number out of range"
    assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all(), "row returned twice"
    assert np.isfinite(distances).all()
    assert (np.lexsort((indices, distances)) == np.arange(k)).all(), "not by (distance, row)"
    assert Q is not None or (indices != np.arange(len(X))[:, None]).all(), "own neighbour"


def check_answer(result, Q, X, k, metric="euclidean", min_recall=0.9):
    """Hold the recall, the rows and their true distances together, and return the recall."""
    check_rows(result, Q, X, k)
    for query, distances, rows in zip(X if Q is None else Q, *result, strict=True):
        check_neighbors((distances[None], np.arange(k)[None]), query[None], X[rows], k, metric)
    found = recall(result[1], Q, X, metric)
    assert found >= min_recall, f"recall {found:.3f}"
    return found


def check_estimates(result, Q, X, k, metric="euclidean", min_recall=0.7):
    """The same for distances that are within a tenth on average. Return that relative error."""
    check_rows(result, Q, X, k)
    full = all_distances(X if Q is None else Q, X, metric)
    true = np.take_along_axis(full, result[1], axis=1)
    error = np.abs(result[0] - true).mean() / np.abs(true).mean()
    assert error < 0.1
    assert metric == "inner_product" or result[0].min() >= 0
    found = recall(result[1], Q, X, metric)
    assert found >= min_recall, f"recall {found:.3f}"
    return error
