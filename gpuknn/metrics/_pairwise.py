"""Distance matrices."""

from __future__ import annotations

from typing import Any

from sklearn.metrics import pairwise_distances as scikit_distances

from .._core.base.config import resolve_precision
from .._core.base.types import BadValueError
from .._core.device.select import select_backend
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.validation import for_scikit_learn, naming_rows, query_dtype, reworded
from .._engines.distances import distance_matrix, pairwise, sparse_euclidean
from ._operands import are_ready, as_operands, check_pair, packed_pair, resolve_arguments


def pairwise_distances(
    X: Any,
    Y: Any | None = None,
    metric: Any = "euclidean",
    *,
    precision: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    **kwds: Any,
) -> Any:
    """Compute the distance from each row of ``X`` to each row of ``Y``.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples_X, n_features)
        Rows on the host or on a GPU.
    Y : {array-like, sparse matrix} of shape (n_samples_Y, n_features), default=None
        Other rows; by default, ``X``.
    metric : str or callable, default="euclidean"
        ``"euclidean"`` (``"l2"``), ``"sqeuclidean"``, ``"cosine"``, ``"inner_product"`` (minus the
        dot product), ``"correlation"``, ``"manhattan"`` (``"l1"``, ``"cityblock"``),
        ``"chebyshev"``, ``"minkowski"``, ``"canberra"``, ``"braycurtis"``, ``"hamming"``,
        ``"jaccard"``, ``"hellinger"``, ``"jensenshannon"`` or ``"haversine"``; and for uint8
        rows of packed bits, ``"bitwise_hamming"`` or ``"bitwise_jaccard"``. scikit-learn's other
        metrics, callables and sparse input are left to it, on the CPU.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`, which starts as ``"exact"``. The others only affect
        float32 data on a GPU, under the first five metrics.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    **kwds
        ``p`` for ``"minkowski"``, and ``squared`` for ``"euclidean"``. With ``w``, or with
        ``ensure_all_finite`` other than True, scikit-learn does the work.

    Returns
    -------
    distances : array of shape (n_samples_X, n_samples_Y)
        Of the same library, and on the same device, as ``X``. It is float32 if both inputs are
        floats of at most 32 bits, or packed bits, and otherwise float64.

    Examples
    --------
    >>> from gpuknn import pairwise_distances
    >>> pairwise_distances([[0, 0], [3, 4]])
    array([[0., 5.],
           [5., 0.]])
    """
    owner = "pairwise_distances"
    X, Y = as_operands(owner, X, Y, metric)
    resolved = resolve_arguments(owner, X, Y, metric, precision, device, n_jobs, **kwds)
    if resolved is None:
        options = {name: on_host(value) for name, value in kwds.items()}
        x, y = for_scikit_learn(X, metric), None if Y is X else for_scikit_learn(Y, metric)
        if not kwds.keys() - {"squared"} and sparse_euclidean.applies(metric, x, y):
            distances = sparse_euclidean.distance_matrix(x, y)
            return origin_of(X).deliver(distances**2 if kwds.get("squared") else distances)
        with naming_rows(X=x, Y=y):
            distances = scikit_distances(x, y, metric, n_jobs=n_jobs, **options)
        return origin_of(X).deliver(distances)
    Y = X if Y is None else Y
    of_x, of_y = origin_of(X), origin_of(Y)
    backend = select_backend(device, of_y.gpu if of_x.gpu is None else of_x.gpu, n_jobs)
    with backend.scope(Y if of_x.gpu is None else X):
        if are_ready(backend, X, Y, resolved):
            try:
                first = 0 if X is Y else None
                return pairwise(backend, X, Y, resolved, resolve_precision(precision), first)
            except BadValueError as error:
                raise reworded(error, None, X.dtype, resolved, name="") from None
        X, Y = check_pair(owner, X, Y, of_x, of_y, resolved)
        X, Y, resolved = packed_pair(backend, X, Y, resolved)
        dtype = query_dtype(resolved, X, Y)
        try:
            distances = distance_matrix(
                backend,
                X,
                Y,
                dtype,
                resolved,
                resolve_precision(precision),
                to_host=of_x.gpu is None,
            )
        except BadValueError as error:
            raise reworded(error, None, dtype, resolved, name="", X=X, Y=Y) from None
        return of_x.deliver(distances)
