"""What the classifiers and the regressors share: their targets, and their voters' weights."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.types import Array, BadValueError, Metric
from .._core.device.backend import Backend
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import HOST, Origin, on_host, origin_of, unwrap
from .._core.rows.validation import (
    as_matrix,
    check_matrix,
    reworded,
    unchanged_on_failure,
    working_dtype,
)
from .._engines.exact import ExactIndex
from .._engines.votes import Voters, search_voters, voters_within
from ._polling import BasePolling
from ._radius import BaseRadius, rules_by_radius
from ._ragged import object_array
from ._selections import Wanted


class BaseSupervised(BasePolling):
    """An exact estimator with a target for each row."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **BasePolling._rules,
        "weights": (rules.one_of(["uniform", "distance"]), rules.CALLABLE, rules.NONE),
    }

    def __init__(
        self,
        n_neighbors: int | None = 5,
        *,
        weights: str | Callable[[Any], Any] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.precision = precision
        self.device = device

    @abstractmethod
    def _fit_targets(self, backend: Backend, y: Any, origin: Origin) -> list[Array]:
        """Set the fitted attributes from a 1-D or 2-D NumPy or CuPy array, and return ``_targets``.

        Raises `BadValueError` if it is not finite.
        """

    def fit(self, X: Any, y: Any) -> Self:
        """Keep a copy of the rows and of their targets.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, as for `NearestNeighbors`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets, on the host or on a GPU.

        Returns
        -------
        self : object
        """
        if y is None:
            raise ValueError(
                f"This {type(self).__name__} estimator requires y to be passed, but the target y "
                "is None."
            )
        with unchanged_on_failure(self):
            self._fit_rows(X)
            self._check_weighting()
            backend, origin = self._backend(), origin_of(y)
            with backend.scope(y):
                y = self._checked_y(y, origin)
                try:
                    self._keep(backend, self._fit_targets(backend, y, origin))
                except BadValueError as error:
                    raise reworded(error, None, working_dtype(y), Metric(""), "y") from None
        return self

    def _checked_y(self, y: Any, origin: Origin) -> Any:
        y = unwrap(y, origin)
        if origin.gpu is None:
            y = as_matrix(y).toarray() if is_sparse(y) else y
            y = check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)
            y = y if y.dtype.isnative else y.astype(y.dtype.newbyteorder())
        else:
            check_matrix(y[:, None] if y.ndim == 1 else y, Origin("cupy", origin.gpu), self, "y")
        if len(y) != self.n_samples_fit_:
            raise ValueError(
                "Found input variables with inconsistent numbers of samples: "
                f"{[self.n_samples_fit_, len(y)]}"
            )
        return y

    def _reach(self, X: Any | None) -> Any:
        k = self._checked_k(X, None)
        self._check_weighting()
        return k

    def _check_weighting(self) -> None:
        """``weights`` needs no refit, so each prediction checks it against the fitted metric."""
        rules.check_parameters(self, {"weights": self._rules["weights"]})
        if self.weights == "distance" and self.effective_metric_ == "inner_product":
            raise _negative_distances("metric='inner_product'")

    def _weighting(self) -> Literal["uniform", "distance"]:
        return "distance" if self.weights == "distance" else "uniform"

    def _find_voters(
        self, backend: Backend, index: ExactIndex, X: Any, dtype: np.dtype, reach: Any, size: int
    ) -> Iterator[Voters]:
        precision = self._resolve_precision()
        return search_voters(backend, index, X, dtype, reach, precision, self._weighting(), size)

    def _needs_all_voters(self, X: Any | None) -> bool:
        """A function gets all the distances at once, as in scikit-learn."""
        return callable(self.weights) or super()._needs_all_voters(X)

    def _all_voters(self, X: Any | None, reach: Any, origin: Origin) -> Voters:
        values, indices = self._search(X, reach, as_numpy=False)
        indices = unwrap(indices, origin)
        if not callable(self.weights):
            return self._weighed(indices, unwrap(values, origin))
        values = self.weights(values)
        if (shape := tuple(np.shape(values))) != indices.shape:
            raise ValueError(
                f"weights must return an array of the distances' shape, {indices.shape}. Got "
                f"{shape} instead."
            )
        return Voters(indices, "given", check_matrix(values, origin_of(values), self, "weights"))

    def _weighed(self, indices: Any, distances: Any) -> Voters:
        if self.weights != "distance":
            return Voters(indices)
        if self._delegate and on_host(distances).min(initial=0) < 0:
            raise _negative_distances(f"metric={self.effective_metric_!r}")
        return Voters(indices, "distance", distances)


class SupervisedByRadius(BaseSupervised, BaseRadius):
    """One whose voters are the rows within a radius."""

    _rules = rules_by_radius(BaseSupervised._rules)
    n_neighbors = precision = None

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: str | Callable[[Any], Any] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.radius = radius
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def _reach(self, X: Any | None) -> Any:
        check_is_fitted(self)
        self._check_weighting()
        rules.check_parameter(type(self).__name__, "radius", self.radius, rules.NOT_NEGATIVE)
        return self._checked_radius(self.radius)

    def _find_voters(
        self, backend: Backend, index: ExactIndex, X: Any, dtype: np.dtype, reach: Any, size: int
    ) -> Iterator[Voters]:
        return voters_within(backend, index, X, dtype, reach, self._weighting(), size)

    def _all_voters(self, X: Any | None, reach: Any, origin: Origin) -> Voters:
        starts, distances, indices = self._within(X, reach, HOST, False, True, Wanted())
        if not callable(self.weights):
            return self._weighed(indices, distances)._replace(starts=starts)
        weights = [np.ravel(each) for each in self.weights(object_array(distances, starts))]
        if not np.array_equal(list(map(len, weights)), np.diff(starts)):
            raise ValueError("weights must return, for each query, a weight for each distance.")
        return Voters(indices, "given", np.concatenate(weights, dtype=np.float64), starts)


def _negative_distances(cause: str) -> ValueError:
    return ValueError(
        f"weights='distance' does not take {cause}, which gives negative distances: their inverses "
        "are no weights. Use weights='uniform', a function as weights, or metric='cosine'."
    )
