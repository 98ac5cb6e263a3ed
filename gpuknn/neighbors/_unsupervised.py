"""Exact nearest neighbours."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.neighbors import VALID_METRICS, BallTree, KDTree

from .. import _parameters as rules
from .._algorithms import exact
from .._backends.protocol import Backend, BadValueError, Metric
from .._config import resolve_precision
from .._devices import select_backend
from .._interchange import origin_of
from .._metrics import METRIC_NAMES, check_width, resolve_metric
from .._validation import check_rows, reworded, unchanged_on_failure, working_dtype
from ._fitted import FittedRows
from ._updates import IndexMixin


class NearestNeighbors(IndexMixin, BaseEstimator):
    """Exact k-nearest-neighbour search.

    The neighbours are those that direct subtraction in the input's precision gives, whatever the
    offset or scale of the data.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours `kneighbors` finds by default.
    radius : float, default=1.0
        Accepted as in scikit-learn.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Changes no result. Combinations with ``metric`` that scikit-learn rejects are rejected.
    leaf_size : int, default=30
        Changes no result.
    metric : str, default="minkowski"
        Any metric of `pairwise_distances`. The default, with ``p=2``, is Euclidean.
    p : float, default=2
        The power of the Minkowski metric.
    metric_params : dict, default=None
        May hold ``"p"``, which then replaces the parameter above.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`. ``"tf32"`` takes the rows that one tensor-core
        product ranks first. ``"3xtf32"`` searches exactly, which is faster than three products.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where ``fit`` put it.

    Attributes
    ----------
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    effective_metric_ : str
        The metric's canonical name.
    effective_metric_params_ : dict
        Its parameters.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]])
    >>> model.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "n_neighbors": (rules.int_from(1), rules.NONE),
        "radius": (rules.NOT_NEGATIVE, rules.NONE),
        "algorithm": (rules.one_of(["auto", "ball_tree", "kd_tree", "brute"]),),
        "leaf_size": (rules.int_from(1),),
        "metric": (rules.one_of(METRIC_NAMES),),
        "p": (rules.POSITIVE, rules.NONE),
        "metric_params": (rules.instance_of(dict), rules.NONE),
        "n_jobs": (rules.INT, rules.NONE),
        "precision": (rules.PRECISION, rules.NONE),
        "device": (rules.DEVICE,),
    }

    def __init__(
        self,
        n_neighbors: int | None = 5,
        *,
        radius: float | None = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.precision = precision
        self.device = device

    def fit(self, X: Any, y: object = None) -> Self:
        """Keep a copy of the rows, and prepare it for search.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, on the host or on a GPU; or a fitted neighbours estimator, ``KDTree`` or
            ``BallTree`` to take them from.
        y : None
            Ignored.

        Returns
        -------
        self : NearestNeighbors
        """
        rules.check_parameters(self, self._rules)
        metric = self._resolve_metric()
        X = _rows_of(X)
        origin = origin_of(X)
        backend = select_backend(self.device, origin.gpu, self.n_jobs)
        with unchanged_on_failure(self), backend.scope(X):
            X = check_rows(self, X, origin, reset=True)
            check_width(metric, X.shape[1])
            dtype = working_dtype(X)
            try:
                index = backend.prepare(backend.asarray(X, dtype, copy=True), metric)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, metric) from None
            self._fitted = FittedRows(backend, index, origin)
            self.device_ = backend.name
            self.effective_metric_ = metric.name
            self.effective_metric_params_ = {"p": metric.p} if metric.name == "minkowski" else {}
            self.n_samples_fit_ = X.shape[0]
        return self

    def _resolve_metric(self) -> Metric:
        if self.algorithm.endswith("_tree") and self.metric not in VALID_METRICS[self.algorithm]:
            raise ValueError(
                f"Metric {self.metric!r} not valid. Use "
                f"sorted(sklearn.neighbors.VALID_METRICS[{self.algorithm!r}]) to get valid options."
            )
        params = dict(self.metric_params or {})
        if "p" in params and self.p is not None:
            warnings.warn(
                "Parameter p is found in metric_params. The corresponding parameter from __init__ "
                "is ignored.",
                SyntaxWarning,
                stacklevel=3,
            )
        p = params.pop("p", self.p)
        if unknown := sorted(name for name, value in params.items() if value is not None):
            raise ValueError(f"metric_params may hold only 'p'. Got {unknown} instead.")
        return resolve_metric(self.metric, p)

    def _backend_after_pickle(self) -> Backend:
        rules.check_parameters(self, self._rules)
        backend = select_backend(self.device, None, self.n_jobs)
        self.device_ = backend.name
        return backend

    def _search(self, X: Any | None, k: int, *, as_numpy: bool) -> tuple[Any, Any]:
        if self.precision is not None:
            rules.check_parameters(self, {"precision": self._rules["precision"]})
        precision = resolve_precision(self.precision)
        backend, index = self._fitted.placed(self._backend_after_pickle)
        origin = self._fitted.origin if X is None else origin_of(X)
        with backend.scope(X):
            if X is None:
                dtype = index.rows.dtype
            else:
                X = check_rows(self, X, origin, reset=False)
                dtype = working_dtype(X, index.rows)
            to_host = as_numpy or origin.gpu is None
            try:
                found = exact.kneighbors(backend, index, X, dtype, k, precision, to_host=to_host)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, index.metric) from None
            return found if as_numpy else (origin.deliver(found[0]), origin.deliver(found[1]))


def _rows_of(X: Any) -> Any:
    """Return the rows inside a fitted estimator or a tree, and anything else as it is."""
    if isinstance(X, KDTree | BallTree):
        return np.asarray(X.data)
    if not isinstance(X, BaseEstimator):
        return X
    if isinstance(fitted := getattr(X, "_fitted", None), FittedRows):
        return fitted.to_numpy() if fitted.origin.gpu is None else fitted.rows
    if hasattr(X, "_fit_X"):  # scikit-learn's estimators have no public way to their rows
        return X._fit_X
    raise ValueError(f"X is a {type(X).__name__} with no fitted rows to take.")
