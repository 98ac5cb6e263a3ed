"""Regression by the mean of the nearest rows' targets."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from .._core.base.types import Array
from .._core.device.backend import Backend
from .._core.files import schema
from .._core.files.schema import FLOATS, Depends, Field, Instance, Scope
from .._core.rows.interchange import Origin, on_host
from .._core.rows.validation import working_dtype
from .._engines.votes import Voters, average_targets
from ._base import KNeighborsMixin
from ._supervised import BaseSupervised


def _target_fields(_: Any, s: Scope) -> list[Field]:
    return [schema.Array(FLOATS, ("n_samples_fit_", None if s.outputs_2d else 1), nonempty=True)]


class BaseRegressor(BaseSupervised):
    """Predicts a weighted mean, whoever the voters are."""

    _schema = BaseSupervised._schema | {
        "outputs_2d": Instance(bool, attr="_outputs_2d"),
        "targets": Depends(_target_fields, attr="_targets", get=BaseSupervised._host_targets),
    }

    def _fit_targets(self, backend: Backend, y: Any, origin: Origin) -> list[Array]:
        self._outputs_2d = y.ndim == 2
        if y.dtype.kind not in "biuf":
            y = y.astype(np.float64)
        targets = backend.asarray(y if y.ndim == 2 else y[:, None], working_dtype(y), copy=True)
        backend.check_finite(targets)
        return [targets]

    def predict(self, X: Any | None) -> Any:
        """Return the weighted mean of each query's neighbours' targets.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries, on the host or on a GPU. With None, each fitted row is a query, and is not
            its own neighbour.

        Returns
        -------
        y : array of shape (n_queries,) or (n_queries, n_outputs)
            Of the same library, and on the same device, as the queries. It is float32 if the
            targets were float32 or float16, and otherwise float64.
        """
        return self._average(X, as_numpy=False)

    def score(self, X: Any | None, y: Any, sample_weight: Any | None = None) -> float:
        """Return the coefficient of determination, averaged over the outputs.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features), or None
            The queries, on the host or on a GPU. With None, each fitted row is a query, and is not
            its own neighbour.
        y : array-like of shape (n_queries,) or (n_queries, n_outputs)
            Their true targets. These and the predictions are compared on the host.
        sample_weight : array-like of shape (n_queries,), default=None
            How much each query counts.

        Returns
        -------
        score : float
        """
        predicted = self._average(X, as_numpy=True)
        return float(r2_score(on_host(y), predicted, sample_weight=on_host(sample_weight)))

    def _average(self, X: Any | None, *, as_numpy: bool) -> Any:
        return self._average_by(X, self._means, as_numpy)

    def _average_by(self, X: Any | None, decide: Any, as_numpy: bool) -> Any:
        if not hasattr(self, "_targets"):
            check_is_fitted(self)
        (means,) = self._poll(X, decide, 8 * self._targets[0].shape[1], as_numpy=as_numpy)
        return means if self._outputs_2d else means.reshape(-1)

    def _means(self, backend: Backend, voters: Voters) -> list[Array]:
        return [average_targets(backend, voters, self._targets[0])]

    @property
    def _y(self) -> np.ndarray:
        """As in scikit-learn, whose users look their neighbours' targets up in it."""
        (targets,) = self._host_targets()
        return np.array(targets if self._outputs_2d else targets[:, 0])


class KNeighborsRegressor(BaseRegressor, KNeighborsMixin, neighbors.KNeighborsRegressor):
    """Predict the weighted mean of the targets of each query's exact nearest neighbours.

    The search and the mean both run on the device.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours are averaged.
    weights : {"uniform", "distance"}, callable or None, default="uniform"
        What a neighbour counts for: 1, or 1 / distance. Under ``"distance"``, if some are at
        distance 0, only those count, and ``metric="inner_product"`` is refused. A function gets all
        the distances, in the queries' own kind of array, and returns weights of the same shape.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Changes no result. Combinations with ``metric`` that scikit-learn rejects are rejected.
    leaf_size : int, default=30
        Changes no result.
    p : float, default=2
        The power of the Minkowski metric.
    metric : str or callable, default="minkowski"
        As for `NearestNeighbors`. The default, with ``p=2``, is Euclidean.
    metric_params : dict, default=None
        As for `NearestNeighbors`.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        As for `NearestNeighbors`. By default, the one from `set_config`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where ``fit`` put it.

    Attributes
    ----------
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    effective_metric_ : str or callable
        The metric's canonical name.
    effective_metric_params_ : dict
        Its parameters.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """
