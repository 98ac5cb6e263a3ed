"""How well each row fits its cluster."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.metrics import silhouette_samples as scikit_samples
from sklearn.metrics import silhouette_score as scikit_score
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d

from .._core.base import parameters as rules
from .._core.base.metrics import SCIKIT_LEARN_METRIC_RULES
from .._core.base.progress import Stage
from .._core.base.report import note_delegation
from .._core.base.types import BadValueError, Metric
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.residence import check_limit
from .._core.rows.validation import (
    for_scikit_learn,
    naming_rows,
    reworded,
    storage_dtype,
    working_dtype,
)
from .._engines.density import silhouettes
from ._operands import as_operands, check_pair, resolve_arguments


def silhouette_samples(
    X: Any, labels: Any, *, metric: Any = "euclidean", device: str = "auto", **kwds: Any
) -> Any:
    """Compute each row's silhouette, ``(b - a) / max(a, b)``.

    ``a`` is its mean distance to the other rows of its cluster, and ``b`` that to the rows of the
    nearest other cluster. A GPU takes no sample, and is within 1e-4 of float64. On the CPU,
    scikit-learn does the work.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Rows on the host or on a GPU. Sparse rows and precomputed distances are left to
        scikit-learn.
    labels : array-like of shape (n_samples,)
        Each row's cluster. There must be from 2 to ``n_samples - 1``.
    metric : str or callable, default="euclidean"
        One of scikit-learn's. Those that `pairwise_distances` has no kernel for are left to it.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.
    **kwds
        As for `pairwise_distances`.

    Returns
    -------
    silhouettes : array of shape (n_samples,)
        From -1 to 1, and 0 for a row that is alone in its cluster. Of the same library, and on the
        same device, as ``X``.

    Examples
    --------
    >>> from gpuknn import silhouette_samples
    >>> silhouette_samples([[0], [1], [4], [6]], [0, 0, 1, 1]).round(2)
    array([0.8 , 0.75, 0.43, 0.64])
    """
    owner = "silhouette_samples"
    X, on_gpu = _route(owner, X, metric, device, kwds)
    if on_gpu is not None:
        return origin_of(X).deliver(_measure(owner, *on_gpu, X, labels))
    with naming_rows(X=(rows := for_scikit_learn(X, metric))):
        return origin_of(X).deliver(scikit_samples(rows, on_host(labels), metric=metric, **kwds))


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: Any = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    device: str = "auto",
    **kwds: Any,
) -> float:
    """Compute the mean of `silhouette_samples`.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Rows on the host or on a GPU.
    labels : array-like of shape (n_samples,)
        Each row's cluster.
    metric : str or callable, default="euclidean"
        As for `silhouette_samples`.
    sample_size : int, default=None
        If given, only so many rows count: those that scikit-learn draws.
    random_state : int, RandomState instance or None, default=None
        The source of that draw.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.
    **kwds
        As for `pairwise_distances`.

    Returns
    -------
    score : float
        From -1 to 1. Higher is better.

    Examples
    --------
    >>> from gpuknn import silhouette_score
    >>> round(silhouette_score([[0], [1], [4], [6]], [0, 0, 1, 1]), 2)
    0.65
    """
    owner = "silhouette_score"
    rules.check_parameter(owner, "sample_size", sample_size, rules.NONE, rules.int_from(1))
    rules.check_parameter(owner, "random_state", random_state, *rules.RANDOM_STATE)
    X, on_gpu = _route(owner, X, metric, device, kwds)
    if on_gpu is not None:
        values = _measure(owner, *on_gpu, X, labels, sample_size, random_state)
        return float(values.mean(dtype=np.float64))
    options = {"metric": metric, "sample_size": sample_size, "random_state": random_state}
    with naming_rows(X=(rows := for_scikit_learn(X, metric))):
        return float(scikit_score(rows, on_host(labels), **options, **kwds))


def _route(
    owner: str, X: Any, metric: Any, device: str, kwds: dict[str, Any]
) -> tuple[Any, tuple[Backend, Metric] | None]:
    """Return the rows as a matrix and, unless scikit-learn is to do the work, where and how."""
    rules.check_parameter(owner, "metric", metric, *SCIKIT_LEARN_METRIC_RULES)
    X = as_operands(owner, X, None, metric)[0]
    options = {name: kwds[name] for name in kwds.keys() - {"n_jobs", "working_memory"}}
    resolved = resolve_arguments(owner, X, X, metric, None, device, kwds.get("n_jobs"), **options)
    if resolved is None:
        return X, None
    if (backend := select_backend(device, origin_of(X).gpu)).name == "cpu":
        note_delegation(f"gpuknn's {owner} needs a GPU")
        return X, None
    return X, (backend, resolved)


def _measure(
    owner: str,
    backend: Backend,
    metric: Metric,
    X: Any,
    labels: Any,
    sample_size: int | None = None,
    random_state: Any = None,
) -> np.ndarray:
    rules.check_parameter(owner, "labels", labels, rules.ARRAY_LIKE)
    labels = check_array(on_host(labels), ensure_2d=False, dtype=None, input_name="y")
    labels, origin = column_or_1d(labels, warn=True), origin_of(X)
    with backend.scope(X), Stage(owner):
        rows = X = check_pair(owner, X, X, origin, origin, metric)[0]
        check_consistent_length(range(len(X)), labels)
        dtype = storage_dtype(X)
        if sample_size is not None:
            drawn = check_random_state(random_state).permutation(len(X))[:sample_size]
            rows = (
                X[drawn] if origin.gpu is None else backend.take(backend.asarray(X, dtype), drawn)
            )
            labels = labels[drawn]
        codes = _encoded(labels)
        if not 1 < (count := codes.max() + 1) < len(rows):
            raise ValueError(
                f"Number of labels is {count}. Valid values are 2 to n_samples - 1 (inclusive)"
            )
        check_limit(backend, rows.size * dtype.itemsize, "The rows", "give a sample_size")
        try:
            values = silhouettes(backend, backend.asarray(rows, dtype), metric, codes)
        except BadValueError as error:
            raise reworded(error, None, working_dtype(X), metric, X=X) from None
    return values.astype(working_dtype(X), copy=False)


def _encoded(labels: np.ndarray) -> np.ndarray:
    """Number the labels from 0. Those that a clustering gives need no sort."""
    if labels.dtype.kind != "i" or labels.min() < -1 or labels.max() >= len(labels):
        return LabelEncoder().fit_transform(labels)
    places = labels.astype(np.intp) + 1
    return ((np.bincount(places) > 0).cumsum() - 1)[places]
