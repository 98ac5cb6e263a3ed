"""Outliers, by how much sparser a row's surroundings are than those of its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import neighbors
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.threads import atomic
from .._core.base.types import Array
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files import schema
from .._core.files.schema import FLOATS, Depends, Integer, Real
from .._core.rows.batches import query_bytes
from .._core.rows.interchange import on_host
from .._core.rows.residence import fits
from .._core.rows.validation import unchanged_on_failure, working_dtype
from .._engines.exact import ExactIndex
from .._engines.votes import (
    Voters,
    certain_batches,
    certain_voters,
    measure_localities,
    score_outliers,
)
from ._base import KNeighborsMixin
from ._polling import BasePolling
from ._warnings import warn

_SHARE = rules.Rule(
    "a float in the range (0.0, 0.5]", lambda v: rules.POSITIVE.accepts(v) and v <= 0.5
)
_AUTO_OFFSET = -1.5
_AMONG_COPIES = -1e7
"""Only a row whose neighbours are copies of each other scores lower."""


def _if_novelty(wanted: bool, method: str) -> Callable[[Any], Any]:
    instead = "fit_predict or negative_outlier_factor_" if wanted else "novelty=False"

    def check(model: LocalOutlierFactor) -> bool:
        if bool(model.novelty) != wanted:
            raise AttributeError(
                f"{method} is not available when novelty={not wanted}. Use {instead} for the "
                "training rows, and novelty=True for new ones."
            )
        return True

    return lambda function: available_if(check)(atomic(function))


class LocalOutlierFactor(BasePolling, KNeighborsMixin, neighbors.LocalOutlierFactor):
    """Find the rows that lie where it is much sparser than around their exact nearest neighbours.

    The search and the scores both run on the device.

    Parameters
    ----------
    n_neighbors : int, default=20
        How many neighbours a row is compared with. It is lowered if there are too few rows.
    contamination : "auto" or float, default="auto"
        The share of the fitted rows that are outliers, up to 0.5. With ``"auto"`` they are those
        whose factor is above 1.5.
    novelty : bool, default=False
        Whether to judge new rows, with `predict`, `decision_function` and `score_samples`, or the
        fitted ones, with `fit_predict`. The other methods are then not there.
    algorithm, leaf_size, metric, p, metric_params, n_jobs, precision, device
        As for `NearestNeighbors`, but ``metric="inner_product"`` is refused.

    Attributes
    ----------
    negative_outlier_factor_ : array of shape (`n_samples_fit_`,)
        About -1 for an ordinary row, and lower for an outlier. It has the type of the distances,
        and is of the same library, and on the same device, as ``X``.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        How many neighbours were used.
    device_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.
    n_samples_fit_ : int
        The number of fitted rows.

    References
    ----------
    Breunig et al., "LOF: Identifying Density-Based Local Outliers", 2000.

    Examples
    --------
    >>> from gpuknn import LocalOutlierFactor
    >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [1], [2], [3], [40]])
    array([ 1,  1,  1,  1, -1])
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **BasePolling._rules,
        "n_neighbors": (rules.int_from(1),),
        "contamination": (rules.AUTO, _SHARE),
        "novelty": (rules.BOOL,),
    }
    _schema = BasePolling._schema | {
        "n_neighbors_": Integer(1, lambda s: s.n_samples_fit_ - 1),
        "negative_outlier_factor_": schema.Array(FLOATS, ("n_samples_fit_",), finite=False),
        "offset_": Real(-np.inf, 0),
        "localities": Depends(
            lambda *_: [schema.Array([np.float64], ("n_samples_fit_", 2), finite=False)],
            attr="_targets",
            get=BasePolling._host_targets,
        ),
    }

    n_neighbors: int

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.contamination = contamination
        self.novelty = novelty
        self.n_jobs = n_jobs
        self.precision = precision
        self.device = device

    def fit(self, X: Any, y: object = None) -> Self:
        """Keep a copy of the rows, and score each of them.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, as for `NearestNeighbors`.
        y : None
            Ignored.

        Returns
        -------
        self : LocalOutlierFactor
        """
        if self.metric == "inner_product":
            raise ValueError(
                "LocalOutlierFactor does not take metric='inner_product': a density needs "
                "distances that are not negative. Use metric='cosine'."
            )
        with unchanged_on_failure(self), Stage(f"{type(self).__name__}.fit"):
            self._fit_rows(X)
            if self.n_neighbors > (count := self.n_samples_fit_):
                warn(
                    f"n_neighbors ({self.n_neighbors}) is greater than the total number of samples "
                    f"({count}). n_neighbors will be set to (n_samples - 1) for estimation."
                )
            self.n_neighbors_ = self._checked_k(None, max(1, min(self.n_neighbors, count - 1)))
            with (backend := self._backend()).scope(X):
                scores = self._score_rows(backend)
                self.negative_outlier_factor_ = self._origin_for(None).deliver(scores)
            self.offset_: float = _AUTO_OFFSET
            if not isinstance(self.contamination, str):
                self.offset_ = np.percentile(scores, 100.0 * self.contamination)
            if scores.min() < _AMONG_COPIES and not self.novelty:
                warn(
                    "Duplicate values are leading to incorrect results. Increase the number of "
                    "neighbors for more accurate results."
                )
        return self

    def _score_rows(self, backend: Backend) -> np.ndarray:
        """Keep the rows' localities, and return their scores. A graph that is too large for the
        device is scored on the host."""
        k, scorer = self.n_neighbors_, select_backend("cpu", None, self.n_jobs)
        if self._delegate is not None:
            distances, indices = self._search(None, k, as_numpy=True)
            voters, dtype = Voters(indices, "distance", distances), working_dtype(self._fit_X)
        else:
            fitted, precision = self._fitted, self._resolve_precision()
            dtype = fitted.metric.distance_dtype(fitted.dtype)
            with holding(fitted.device_bytes):
                if fits(backend, self.n_samples_fit_ * query_bytes(0, dtype, 2 * k)):
                    scorer = backend
                how = fitted.dtype, k, precision
                voters = certain_voters(backend, scorer, fitted.index, None, *how)
        localities = measure_localities(scorer, voters)
        scores = scorer.to_numpy(score_outliers(scorer, voters, localities))
        # Only new rows need the localities on the device, and the first of those puts them there.
        self._targets, self._targets_on = [localities], backend if scorer is backend else None
        with np.errstate(over="ignore"):
            return scores[:, 0].astype(dtype)

    @_if_novelty(False, "fit_predict")
    def fit_predict(self, X: Any, y: object = None) -> Any:
        """Fit, with the same arguments as `fit`, and judge the same rows.

        Returns
        -------
        is_inlier : int64 array of shape (n_samples,)
            -1 for an outlier and otherwise 1, of the same library and device as ``X``.
        """
        return self.fit(X)._predict()

    @_if_novelty(True, "predict")
    def predict(self, X: Any | None = None) -> Any:
        """Judge new rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), default=None
            The queries, on the host or on a GPU. With None, the fitted rows are judged.

        Returns
        -------
        is_inlier : int64 array of shape (n_queries,)
            -1 for an outlier and otherwise 1, of the same library and device as the queries.
        """
        return self._predict(X)

    @_if_novelty(True, "decision_function")
    def decision_function(self, X: Any) -> Any:
        """Return `score_samples` less `offset_`, which is negative for an outlier.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            The queries, on the host or on a GPU.

        Returns
        -------
        scores : array of shape (n_queries,)
        """
        scores = self._scores(X) - self.offset_
        return self._origin_for(X).deliver(scores)

    @_if_novelty(True, "score_samples")
    def score_samples(self, X: Any) -> Any:
        """Return minus the local outlier factor of new rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            The queries, on the host or on a GPU.

        Returns
        -------
        scores : array of shape (n_queries,)
            Of the distances' type, and of the same library and device as the queries.
        """
        scores = self._scores(X)
        return self._origin_for(X).deliver(scores)

    def _predict(self, X: Any | None = None) -> Any:
        labels = np.where(self._scores(X) < self.offset_, -1, 1)
        return self._origin_for(X).deliver(labels)

    def _scores(self, X: Any | None) -> np.ndarray:
        check_is_fitted(self)
        if X is None:
            return np.asarray(on_host(self.negative_outlier_factor_))
        dtypes = []

        def decide(backend: Backend, voters: Voters) -> list[Array]:
            dtypes.append(working_dtype(voters.values))
            return [score_outliers(backend, voters, self._targets[0])]

        (scores,) = self._poll(X, decide, 8, as_numpy=True)
        if self._delegate is not None and hasattr(X, "dtype"):  # Its distances may be wider.
            dtypes = [working_dtype(self._fit_X, on_host(X))]
        with np.errstate(over="ignore"):
            return np.asarray(scores[:, 0], dtypes[0])

    def _reach(self, X: Any | None) -> int:
        return self.n_neighbors_

    def _find_voters(
        self, backend: Backend, index: ExactIndex, X: Any, dtype: np.dtype, reach: Any, size: int
    ) -> Iterator[Voters]:
        return certain_batches(backend, index, X, dtype, reach, self._resolve_precision())
