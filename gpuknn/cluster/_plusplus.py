"""k-means++ seeding on its own."""

from __future__ import annotations

from typing import Any

from sklearn.cluster import kmeans_plusplus as scikit_plusplus
from sklearn.utils import check_random_state

from .._core.base import parameters as rules
from .._core.base.types import Metric
from .._core.device.select import select_backend
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.integers import find_rounded, refuse_rounded
from .._core.rows.interchange import origin_of
from .._core.rows.validation import (
    check_matrix,
    check_sparse,
    dense,
    for_scikit_learn,
    working_dtype,
)
from .._engines.distances import far_offset, shifted
from .._engines.kmeans import plusplus_rows
from ._inputs import METRIC, check_enough_rows, deliver, load_dataset
from ._sparse import allow_sparse
from ._weights import Weighing, check_weights


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any | None = None,
    x_squared_norms: Any | None = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
    metric: str = "euclidean",
    precision: str | None = None,
    device: str = "auto",
) -> tuple[Any, Any]:
    """Choose rows that are spread over the data, to start k-means from.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Rows on the host or on a GPU. Sparse rows are left to scikit-learn, on the CPU.
    n_clusters : int
        How many rows to choose.
    sample_weight : array-like of shape (n_samples,), default=None
        How much each row counts. No weight may be negative, and no row of weight 0 is chosen.
    x_squared_norms : array-like of shape (n_samples,), default=None
        Accepted as in scikit-learn. Only its length is read.
    random_state : int, RandomState instance or None, default=None
        The source of the draws. A seed picks the rows that it picks in scikit-learn, up to
        rounding. A GPU seeds a large problem in rounds, and then picks other rows.
    n_local_trials : int, default=None
        How many candidates compete for each choice; by default ``2 + log(n_clusters)``. With 1,
        this is plain k-means++ and not the greedy kind.
    metric : {"euclidean", "cosine"}, default="euclidean"
        Candidates are drawn by their squared Euclidean distance, or by their cosine distance.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`, which starts as ``"exact"``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.

    Returns
    -------
    centers : array of shape (n_clusters, n_features)
        The chosen rows.
    indices : int64 array of shape (n_clusters,)
        Their numbers. Both arrays are of the same library, and on the same device, as ``X``.

    Examples
    --------
    >>> from gpuknn import kmeans_plusplus
    >>> kmeans_plusplus([[0, 0], [0, 1], [9, 9], [9, 8]], 2, random_state=0)[1]
    array([2, 1])
    """
    owner = "kmeans_plusplus"
    rules.check_parameter(owner, "n_clusters", n_clusters, rules.int_from(1))
    rules.check_parameter(owner, "random_state", random_state, *rules.RANDOM_STATE)
    rules.check_parameter(owner, "n_local_trials", n_local_trials, rules.int_from(1), rules.NONE)
    rules.check_parameter(owner, "metric", metric, METRIC)
    rules.check_parameter(owner, "precision", precision, rules.PRECISION, rules.NONE)
    rules.check_parameter(owner, "device", device, rules.DEVICE)
    if is_sparse(X := as_rows(X)) and metric == "cosine":
        X = dense(X, owner)
    if is_sparse(X):
        allow_sparse(device, metric)
        X = check_sparse(for_scikit_learn(X, metric), owner)
        weighing = _weigh(X, n_clusters, sample_weight, x_squared_norms)
        rows = weighing.select(X).astype(working_dtype(X), copy=False)
        _, places = scikit_plusplus(
            rows if (offset := far_offset(rows)) is None else shifted(rows, offset),
            n_clusters,
            sample_weight=weighing.weights,
            random_state=random_state,
            n_local_trials=n_local_trials,
        )
        return rows[places].toarray(), weighing.original(places)
    origin = origin_of(X)
    backend = select_backend(device, origin.gpu)
    with backend.scope(X):
        given, X = X, check_matrix(X, origin, owner)
        refuse_rounded(find_rounded(given, X), metric)
        weighing, dtype = _weigh(X, n_clusters, sample_weight, x_squared_norms), working_dtype(X)
        data = load_dataset(backend, X, weighing, dtype, Metric(metric), precision, None).data
        trials = None if n_local_trials is None else int(n_local_trials)
        places = plusplus_rows(data, int(n_clusters), check_random_state(random_state), trials)
        centres = deliver(backend, data.take(places), origin)
        return centres, origin.deliver(weighing.original(places))


def _weigh(X: Any, n_clusters: int, sample_weight: Any, x_squared_norms: Any) -> Weighing:
    """Check all that goes by the number of rows."""
    check_enough_rows(n_samples := X.shape[0], n_clusters)
    if x_squared_norms is not None and len(x_squared_norms) != n_samples:
        raise ValueError(
            f"The length of x_squared_norms {len(x_squared_norms)} should be equal to the "
            f"length of n_samples {n_samples}."
        )
    return Weighing.of(check_weights(sample_weight, n_samples), int(n_clusters))
