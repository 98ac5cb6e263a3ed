"""Exact nearest neighbours."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import neighbors

from .._core.base import parameters as rules
from .._core.base.types import HostRows
from .._core.device.backend import Backend
from .._core.files.schema import Let
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.integers import NO_CODES, find_rounded
from .._core.rows.interchange import origin_of
from .._core.rows.joined import JoinedRows
from .._core.rows.residence import fits_search
from .._core.rows.sources import Source, as_source, check_room_for, read_whole
from .._core.rows.validation import (
    check_columns,
    dense,
    has_no_rows,
    query_dtype,
    unchanged_on_failure,
)
from .._engines.exact import prepare_index
from .._engines.updates import Changes, Run
from ._fitted import FittedRows
from ._radius import BaseRadius
from ._selections import check_keys, warn_if_ids
from ._updates import IndexMixin


class NearestNeighbors(IndexMixin, BaseRadius, neighbors.NearestNeighbors):
    """Exact search for the nearest rows, or for those within a radius.

    The neighbours are those that direct subtraction in the input's precision gives, whatever the
    offset or scale of the data.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours `kneighbors` finds by default.
    radius : float, default=1.0
        How far `radius_neighbors` looks by default.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Changes no result. Combinations with ``metric`` that scikit-learn rejects are rejected.
    leaf_size : int, default=30
        Changes no result.
    metric : str or callable, default="minkowski"
        Any metric of `pairwise_distances`. The default, with ``p=2``, is Euclidean. Those with no
        kernel, like sparse rows, are left to scikit-learn on the CPU.
    p : float, default=2
        The power of the Minkowski metric.
    metric_params : dict, default=None
        May hold ``"p"``, which then replaces the parameter above. Any other entry leaves the
        search to scikit-learn.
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
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The row numbers that `fit` and `add` have handed out.
    n_samples_live_ : int
        How many of those rows have not been removed.
    ids_ : int64 array of shape (`n_samples_fit_`,)
        The id of each row number, or -1 for a removed row. Every access makes a copy.

    Examples
    --------
    >>> from gpuknn import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]])
    >>> model.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **BaseRadius._rules,
        "radius": (rules.NOT_NEGATIVE, rules.NONE),
    }
    _schema = BaseRadius._schema | {"can_change": Let(True)}
    _fitted: FittedRows

    def __init__(
        self,
        n_neighbors: int | None = 5,
        *,
        radius: float | None = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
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

    def fit(
        self, X: Any, y: object = None, *, ids: Any | None = None, labels: Any | None = None
    ) -> Self:
        """Keep a copy of the rows, and prepare it for search.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, on the host or on a GPU; a source of them, such as an HDF5 data set; or a
            fitted neighbours estimator, ``KDTree`` or ``BallTree`` to take them from. Rows from the
            host or from a source that do not fit on the GPU, or under ``memory_limit``, are kept on
            the host, and each search reads them from there.
        y : None
            Ignored.
        ids : array-like of int, of shape (n_samples,), default=None
            Distinct values from 0 up to 2**63 - 1, which searches return and `remove` takes. By
            default a row's id is its number.
        labels : array-like of shape (n_samples,), default=None
            For each row an integer or a string, a list of those, or None. A query may then ask for
            the rows that have one label.

        Returns
        -------
        self : NearestNeighbors
        """
        warn_if_ids(y, ids)
        with unchanged_on_failure(self):
            self._fit_rows(X)
            if ids is not None or labels is not None:
                self._backend_for("labels" if ids is None else "ids")
                self._take_keys(check_keys(ids, labels, self.n_samples_fit_))
        return self

    def add(self, X: Any, ids: Any | None = None, labels: Any | None = None) -> Self:
        metric = getattr(self, "effective_metric_", None)
        if metric == "inner_product" and is_sparse(X) and X.shape[0]:
            X = dense(X, self)
        if metric != "hamming" or has_no_rows(X := as_rows(X)):
            return super().add(X, ids, labels)
        if isinstance(X := as_source(X), Source) and X.has_long_integers:
            X = read_whole(X)
        backend, origin = self._backend_for("add"), origin_of(X)
        with backend.scope(X), self._draft("add") as draft:
            rounded = find_rounded(X, check_columns(self, X, origin, reset=False))
            if rounded is not None:
                draft._integer_codes = rounded.added_to(vars(self).get("_integer_codes", NO_CODES))
            IndexMixin.add(draft, X, ids, labels)
        return self

    add.__doc__ = IndexMixin.add.__doc__

    def _append(self, backend: Backend, X: Any, keys: Run) -> None:
        self._fitted, X = self._fitted.meeting(backend, X)
        super()._append(backend, X, keys)

    def _restructure(
        self, backend: Backend, rows: JoinedRows, kept: np.ndarray | None, n_new: int
    ) -> None:
        old = self._fitted
        stays = old.origin.gpu is not None and old.store == "device"
        if stays or fits_search(backend, rows.shape, rows.dtype):
            copy = rows.copy()
        else:
            check_room_for(rows.shape, rows.dtype)
            copy = HostRows(rows.copy_to_host(np.empty(rows.shape, rows.dtype)), rows.dtype)
        index = prepare_index(backend, copy, old.metric, n_finite=len(rows) - n_new)
        self._fitted = FittedRows(backend, index, old.origin, query_dtype(old.metric, old, rows))

    def _settled(self) -> tuple[Backend, FittedRows]:
        backend, fitted = super()._settled()
        if fitted.is_settled:
            return backend, fitted
        with backend.scope(None), self._draft("radius_neighbors") as draft:
            changes = draft._fitted.all_changes()
            if changes.tail is not None or changes.n_slots > max(changes.n_live, 1):
                draft._absorb(backend, reclaim=changes.n_live < changes.n_slots)
        return backend, draft._fitted

    def _changes(self) -> Changes | None:
        return None if self._delegate is not None else self._fitted.changes

    def _backend_for(self, method: str) -> Backend:
        if self._delegate is not None:
            raise self._delegate.refuse(method)
        return super()._backend_for(method)
