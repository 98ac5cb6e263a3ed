"""The nearest row of one array to each row of another."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min as scikit_argmin_min

from .._core.base import parameters as rules
from .._core.base.config import resolve_precision
from .._core.base.types import Array, BadValueError, Metric, Precision
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.validation import (
    for_scikit_learn,
    naming_rows,
    query_dtype,
    reworded,
    storage_dtype,
)
from .._engines.distances import sparse_euclidean
from .._engines.exact import kneighbors, prepare_index
from .._engines.kmeans import nearest_centres, nearest_rows
from ._operands import are_ready, as_operands, check_pair, packed_pair, resolve_arguments

_AXIS = rules.Rule("0 or 1", lambda v: rules.INT.accepts(v) and v in (0, 1))
_METRIC_KWARGS = (rules.NONE, rules.instance_of(dict))
_MAX_WIDENED_VALUES = 1 << 22
"""So few narrow values may be widened, to be taken for centres."""


def pairwise_distances_argmin_min(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: Any = "euclidean",
    metric_kwargs: dict[str, Any] | None = None,
    precision: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> tuple[Any, Any]:
    """Find the nearest row of ``Y`` to each row of ``X``, and the distance to it.

    The answer is that of `NearestNeighbors` with one neighbour. The whole distance matrix is never
    stored.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples_X, n_features)
        Rows on the host or on a GPU.
    Y : {array-like, sparse matrix} of shape (n_samples_Y, n_features)
        The rows to search among.
    axis : {0, 1}, default=1
        The axis of the distance matrix to reduce. With 0, ``X`` and ``Y`` swap roles.
    metric : str or callable, default="euclidean"
        Any metric of `pairwise_distances`.
    metric_kwargs : dict, default=None
        ``"p"`` for ``"minkowski"``, and ``"squared"`` for ``"euclidean"``.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`, which starts as ``"exact"``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.

    Returns
    -------
    argmin : int64 array of shape (n_samples_X,)
        Row numbers in ``Y``; at equal distances, the lowest.
    distances : array of shape (n_samples_X,)
        Of the type that `pairwise_distances` gives. Both arrays are of the same library, and on the
        same device, as ``X``.

    Examples
    --------
    >>> from gpuknn import pairwise_distances_argmin_min
    >>> pairwise_distances_argmin_min([[0, 0], [9, 9]], [[9, 8], [3, 4]])
    (array([1, 0]), array([5., 1.]))
    """
    owner = "pairwise_distances_argmin_min"
    return _nearest(owner, X, Y, axis, metric, metric_kwargs, precision, device, n_jobs)


def pairwise_distances_argmin(
    X: Any,
    Y: Any,
    *,
    axis: int = 1,
    metric: Any = "euclidean",
    metric_kwargs: dict[str, Any] | None = None,
    precision: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
) -> Any:
    """Find the nearest row of ``Y`` to each row of ``X``.

    The parameters are those of `pairwise_distances_argmin_min`.

    Returns
    -------
    argmin : int64 array of shape (n_samples_X,)
        Row numbers in ``Y``; at equal distances, the lowest. It is of the same library, and on the
        same device, as ``X``.

    Examples
    --------
    >>> from gpuknn import pairwise_distances_argmin
    >>> pairwise_distances_argmin([[0, 0], [9, 9]], [[9, 8], [3, 4]])
    array([1, 0])
    """
    owner = "pairwise_distances_argmin"
    return _nearest(owner, X, Y, axis, metric, metric_kwargs, precision, device, n_jobs)[0]


def _search_rows(
    backend: Backend,
    X: Any,
    Y: Any,
    dtype: np.dtype,
    metric: Metric,
    precision: Precision,
    *,
    to_host: bool,
) -> tuple[Array, Array]:
    """As `nearest_rows`, with ``Y`` left in its own type."""
    index = prepare_index(backend, backend.asarray(Y, storage_dtype(Y)), metric)
    distances, numbers = kneighbors(backend, index, X, dtype, 1, precision, to_host=to_host)
    return distances.reshape(-1), numbers.reshape(-1)


def _nearest(
    owner: str,
    X: Any,
    Y: Any,
    axis: int,
    metric: Any,
    metric_kwargs: dict[str, Any] | None,
    precision: str | None,
    device: str,
    n_jobs: int | None,
) -> tuple[Any, Any]:
    if type(axis) is not int or axis != 1 or metric_kwargs is not None:
        rules.check_parameter(owner, "axis", axis, _AXIS)
        rules.check_parameter(owner, "metric_kwargs", metric_kwargs, *_METRIC_KWARGS)
    options = metric_kwargs or {}
    X, Y = as_operands(owner, X, Y, metric)
    resolved = resolve_arguments(owner, X, Y, metric, precision, device, n_jobs, **options)
    of_x, of_y = origin_of(X), origin_of(Y)
    origin = of_x if axis == 1 else of_y
    if resolved is None:
        options = {name: on_host(value) for name, value in options.items()}
        x, y = for_scikit_learn(X, metric), for_scikit_learn(Y, metric)
        if not options.keys() - {"squared"} and sparse_euclidean.applies(metric, x, y):
            numbers, distances = sparse_euclidean.nearest(*((x, y) if axis == 1 else (y, x)))
            distances = distances**2 if options.get("squared") else distances
            return origin.deliver(numbers), origin.deliver(distances)
        with naming_rows(X=x, Y=y):
            numbers, distances = scikit_argmin_min(
                x, y, axis=axis, metric=metric, metric_kwargs=options
            )
        return origin.deliver(numbers), origin.deliver(distances)
    backend = select_backend(device, of_y.gpu if of_x.gpu is None else of_x.gpu, n_jobs)
    asking, other = (X, Y) if axis == 1 else (Y, X)  # The results belong to the first's stream.
    with backend.scope(other if origin.gpu is None else asking):
        if are_ready(backend, asking, other, resolved):
            try:
                found = nearest_centres(
                    backend, asking, other, resolved, resolve_precision(precision)
                )
            except BadValueError as error:
                raise reworded(error, None, X.dtype, resolved, name="") from None
            return found[1], found[0]
        X, Y = check_pair(owner, X, Y, of_x, of_y, resolved)
        X, Y, resolved = packed_pair(backend, X, Y, resolved)
        queries, rows = (X, Y) if axis == 1 else (Y, X)
        dtype = query_dtype(resolved, X, Y)
        stays_narrow = resolved.takes_bits or (
            rows.itemsize < 4 and rows.size > _MAX_WIDENED_VALUES
        )
        try:
            distances, numbers = (_search_rows if stays_narrow else nearest_rows)(
                backend,
                queries,
                rows,
                dtype,
                resolved,
                resolve_precision(precision),
                to_host=origin.gpu is None,
            )
        except BadValueError as error:
            raise reworded(error, None, dtype, resolved, name="", X=X, Y=Y) from None
        return origin.deliver(numbers), origin.deliver(distances)
