"""What the classifier and the regressor share: their targets, and the way from query to vote."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.utils import check_array

from .._core.base import parameters as rules
from .._core.base.types import Array, BadValueError, Metric
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files.schema import Derived
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import Origin, on_host, origin_of, unwrap
from .._core.rows.validation import (
    as_matrix,
    check_matrix,
    reworded,
    unchanged_on_failure,
    working_dtype,
)
from .._engines.votes import Voters, collect, place_voters, search_voters
from ._drop_in import DropIn


class BaseSupervised(DropIn):
    """An exact estimator with a target for each row."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **DropIn._rules,
        "weights": (rules.one_of(["uniform", "distance"]), rules.CALLABLE, rules.NONE),
    }
    _schema = DropIn._schema | {"backend": Derived(None, attr="_targets_on")}

    _targets: list[Array]
    """What the subclass makes of ``y``, as 2-D arrays: in ``_targets_on``, or on the host."""
    _targets_on: Backend | None = None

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

    def _backend(self) -> Backend:
        if self._delegate is not None:
            return select_backend("cpu", None, self.n_jobs)
        return self._settled()[0]

    def _keep(self, backend: Backend, targets: list[Array]) -> None:
        backend.to_numpy(targets[0][:1, :1])  # This waits, so that any stream may read them.
        self._targets, self._targets_on = targets, backend

    def _predict(
        self,
        X: Any | None,
        decide: Callable[[Backend, Voters], list[Array]],
        result_bytes: int,
        *,
        as_numpy: bool = False,
    ) -> list[Any]:
        """Return what ``decide`` makes of the queries' neighbours, where the queries live.

        It may read ``_targets``, and takes ``result_bytes`` for each query.
        """
        k = self._checked_k(X, None)
        self._check_weighting()
        backend, origin = self._backend(), self._origin_for(X)
        with backend.scope(X):
            if self._targets_on is None:  # after a pickle
                self._keep(backend, [backend.asarray(part, part.dtype) for part in self._targets])
            # A function gets all the distances at once, as in scikit-learn.
            if self._delegate is not None or callable(self.weights) or is_sparse(X):
                voters, dtype = self._all_voters(X, k, origin)
                count = len(voters.indices)
                batches = place_voters(backend, voters, dtype, result_bytes)
            else:
                fitted, X, dtype = self._queries(backend, self._settled()[1], X, origin)
                index, precision = fitted.index, self._resolve_precision()
                count = len(index.rows if X is None else X)
                batches = search_voters(
                    backend, index, X, dtype, k, precision, self._weighting(), result_bytes
                )
            to_host = as_numpy or origin.gpu is None
            try:
                results = collect(
                    backend, batches, count, lambda v: decide(backend, v), to_host=to_host
                )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, index.metric, X=X) from None
            return results if as_numpy else [origin.deliver(result) for result in results]

    def _check_weighting(self) -> None:
        """``weights`` needs no refit, so each prediction checks it against the fitted metric."""
        rules.check_parameters(self, {"weights": self._rules["weights"]})
        if self.weights == "distance" and self.effective_metric_ == "inner_product":
            raise _negative_distances("metric='inner_product'")

    def _weighting(self) -> Literal["uniform", "distance"]:
        return "distance" if self.weights == "distance" else "uniform"

    def _all_voters(self, X: Any | None, k: int, origin: Origin) -> tuple[Voters, np.dtype]:
        """Search as `kneighbors` does. Returns NumPy or CuPy arrays, and a type for the values."""
        values, indices = self._search(X, k, as_numpy=False)
        indices = unwrap(indices, origin)
        if not callable(self.weights):
            values = unwrap(values, origin)
            if self._delegate and self.weights == "distance" and on_host(values).min() < 0:
                raise _negative_distances(f"metric={self.effective_metric_!r}")
            return Voters(indices, self._weighting(), values), working_dtype(values)
        values = self.weights(values)
        if (shape := tuple(np.shape(values))) != indices.shape:
            raise ValueError(
                f"weights must return an array of the distances' shape, {indices.shape}. Got "
                f"{shape} instead."
            )
        values = check_matrix(values, origin_of(values), self, "weights")
        return Voters(indices, "given", values), working_dtype(values)

    def _host_targets(self) -> list[Array]:
        if (backend := self._targets_on) is None:
            return self._targets
        with backend.scope(None):
            return [backend.to_numpy(part) for part in self._targets]


def _negative_distances(cause: str) -> ValueError:
    return ValueError(
        f"weights='distance' does not take {cause}, which gives negative distances: their inverses "
        "are no weights. Use weights='uniform', a function as weights, or metric='cosine'."
    )
