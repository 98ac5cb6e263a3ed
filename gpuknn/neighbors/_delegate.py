"""Searches that have no kernel, which scikit-learn's ``NearestNeighbors`` does on the host."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._backends.protocol import Within
from .._devices import allow_delegation
from .._interchange import HOST, Origin, on_host, origin_of
from .._metrics import why_no_kernel

_SHARED = ("n_neighbors", "algorithm", "leaf_size", "metric", "p", "metric_params", "n_jobs")


def why_delegated(estimator: Any, X: Any) -> str | None:
    """Name what keeps an exact estimator from fitting these rows itself."""
    options = {k: v for k, v in (estimator.metric_params or {}).items() if k != "p"}
    if reason := why_no_kernel(estimator.metric, options, type(X)):
        return reason
    # Under "brute", scikit-learn takes such rows, and refuses only the queries.
    if (estimator.metric, estimator.algorithm) == ("haversine", "brute") and np.shape(X)[1:] != (
        2,
    ):
        return "the haversine metric on rows that are not two wide"
    return None


class Delegate:
    """Stands in for the backend of ``owner``, and sets its fitted attributes."""

    def __init__(self, owner: Any, X: Any, reason: str) -> None:
        allow_delegation(owner.device, reason)
        self.reason = reason
        self.origin = origin_of(X)
        self.model = NearestNeighbors(**{name: getattr(owner, name) for name in _SHARED})
        self.model.fit(_checked(owner, X, reset=True))
        owner.device_ = "cpu"
        for name in ("effective_metric_", "effective_metric_params_", "n_samples_fit_"):
            setattr(owner, name, getattr(self.model, name))

    def refuse(self, feature: str) -> ValueError:
        """Return the error for a feature that scikit-learn lacks."""
        return ValueError(
            f"{feature} is not available with {self.reason}, which scikit-learn searches."
        )

    def origin_for(self, X: Any | None) -> Origin:
        return self.origin if X is None else origin_of(X)

    def search(self, owner: Any, X: Any | None, k: int, *, as_numpy: bool) -> tuple[Any, Any]:
        """As an estimator's ``_search``."""
        distances, indices = self.model.kneighbors(_checked(owner, X), k)
        origin = HOST if as_numpy else self.origin_for(X)
        return origin.deliver(distances), origin.deliver(indices.astype(np.int64, copy=False))

    def within(self, owner: Any, X: Any | None, radius: Any, *, sort: bool) -> Within:
        """Return the rows within a radius, on the host."""
        distances, indices = self.model.radius_neighbors(
            _checked(owner, X), radius, sort_results=sort
        )
        starts = np.cumsum([0, *map(len, indices)])
        return Within(starts, np.concatenate(distances), np.concatenate(indices, dtype=np.int64))

    def __getstate__(self) -> dict[str, Any]:
        """Hold none of scikit-learn's estimators, which change with its version."""
        parameters = {name: getattr(self.model, name) for name in _SHARED}
        # They have no public way to their rows.
        return {"reason": self.reason, "parameters": parameters, "rows": self.model._fit_X}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.reason, self.origin = state["reason"], HOST
        with warnings.catch_warnings(action="ignore"):  # The first fit gave them.
            self.model = NearestNeighbors(**state["parameters"]).fit(state["rows"])


def _checked(owner: Any, X: Any | None, *, reset: bool = False) -> Any:
    """Check what concerns the owner, so that errors name it. Sparse formats stay as they are."""
    if X is None and not reset:
        return None
    X = on_host(X)
    if owner.metric == "precomputed" and not reset:
        X = X if issparse(X) else check_array(X, input_name="X")
        if X.shape[1:] == (owner.n_features_in_,):
            return X  # Its columns are rows, whose names need not match.
    return validate_data(owner, X, reset=reset, accept_sparse=True, ensure_all_finite=False)
