"""Euclidean distances between sparse rows, at any offset.

scikit-learn expands ``|a - b|^2``, which cancels between rows that are near each other and far from
the origin, as with a column of times. What it may have lost is measured again, by subtraction.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, issparse
from sklearn.metrics import euclidean_distances
from sklearn.metrics.pairwise import check_pairwise_arrays
from sklearn.utils import gen_batches
from sklearn.utils.extmath import row_norms

from ..._core.rows.validation import working_dtype

_CANCELLED = 1e-3
"""Beyond this share of a row's norm, the expanded form in float64 is right to about 1e-10."""
_BATCH_VALUES = 1 << 24


def applies(metric: Any, *arrays: Any) -> bool:
    return metric in ("euclidean", "l2") and any(map(issparse, arrays))


def is_doubtful(distances: Any, X: Any) -> np.ndarray:
    """Whether the expanded form may misjudge rows that are this far from each row of ``X``."""
    norms = row_norms(X.astype(np.float64, copy=False))
    doubtful: np.ndarray = np.transpose(distances) < _CANCELLED * norms
    return doubtful.T


def distance_batches(X: Any, Y: Any) -> Iterator[np.ndarray]:
    """Yield the distances from some rows of ``X`` at a time to all of ``Y``, which may be dense."""
    X, Y = check_pairwise_arrays(X, Y)
    dtype = working_dtype(X, Y)
    X, Y = (A.astype(np.float64, copy=False) for A in (X, Y))
    pair_values = sum(A.size // A.shape[0] + 1 for A in (X, Y))
    for batch in gen_batches(X.shape[0], max(1, _BATCH_VALUES // Y.shape[0])):
        distances = euclidean_distances(part := X[batch], Y)
        rows, columns = is_doubtful(distances, part).nonzero()
        for first in range(0, len(rows), size := max(1, _BATCH_VALUES // pair_values)):
            i, j = rows[first : first + size], columns[first : first + size]
            distances[i, j] = row_norms(csr_matrix(part[i]) - csr_matrix(Y[j]))
        yield distances.astype(dtype, copy=False)


def distance_matrix(X: Any, Y: Any) -> np.ndarray:
    X, Y = check_pairwise_arrays(X, Y)
    row = np.dtype((working_dtype(X, Y), (Y.shape[0],)))
    return np.fromiter(chain.from_iterable(distance_batches(X, Y)), row, X.shape[0])


def nearest(X: Any, Y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of the nearest row of ``Y`` to each row of ``X``, and the distance."""
    parts = ((part.argmin(axis=1), part.min(axis=1)) for part in distance_batches(X, Y))
    numbers, distances = map(np.concatenate, zip(*parts, strict=True))
    return numbers, distances


def far_offset(X: Any) -> np.ndarray | None:
    """Return the corner of the rows' box nearest to the origin, if that is far for its size.

    It is 0 wherever a row is, so the rows less this are no denser.
    """
    low, high = (np.ravel(A.toarray() if issparse(A) else A) for A in (X.min(0), X.max(0)))
    corner: np.ndarray = np.clip(0, low, high)
    return corner if np.abs(corner).max() / 4 > (high - low).max() else None


def shifted(X: Any, offset: np.ndarray) -> Any:
    """Subtract a `far_offset` from CSR rows with no repeated entry, or from dense ones."""
    if not issparse(X):
        return X - offset
    return type(X)((X.data - offset[X.indices], X.indices, X.indptr), shape=X.shape)
