"""k-means on sparse rows, which has no kernel and is left to scikit-learn."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.utils.validation import validate_data

from .. import _parameters as rules
from .._devices import allow_delegation
from .._interchange import on_host
from .._validation import forget
from ._inputs import check_centres, check_weights

_RESULTS = ("cluster_centers_", "labels_", "inertia_", "n_iter_", "n_steps_")


def allow_sparse(device: str, metric: str, balanced: bool = False) -> None:
    """Raise unless scikit-learn can, and may, do the work."""
    if metric != "euclidean" or balanced:
        option = "balanced=True" if balanced else f"metric={metric!r}"
        raise TypeError(f"Sparse data was passed, but with {option} dense data is required.")
    allow_delegation(device, "sparse input")


def new_model(owner: Any, kind: type) -> Any:
    """Return scikit-learn's estimator of this ``kind``, with the parameters of ``owner``."""
    rules.check_parameters(owner, owner._rules)
    allow_sparse(owner.device, owner.metric, getattr(owner, "balanced", False))
    model = kind()
    model.set_params(**{name: on_host(getattr(owner, name)) for name in model.get_params()})
    return model


def resumed_model(owner: Any, model: Any) -> Any:
    """Return a copy of a fitted ``model``, with the centres and parameters of ``owner``."""
    resumed = copy.deepcopy(model).set_params(**new_model(owner, type(model)).get_params())
    centres = check_centres(owner.cluster_centers_, "cluster_centers_")
    if centres.shape != (shape := model.cluster_centers_.shape):
        raise ValueError(
            f"cluster_centers_ has shape {centres.shape}, but {shape} was fitted. Call fit, or "
            "start a new model from them with init."
        )
    resumed.cluster_centers_ = centres.astype(model.cluster_centers_.dtype)
    return resumed


def run(owner: Any, method: Any, X: Any, sample_weight: Any, dtype: np.dtype | None = None) -> None:
    """Call a model's ``fit`` or ``partial_fit``, and give ``owner`` its results.

    To continue a fit, give the ``dtype`` of its centres: scikit-learn takes batches of no other.
    """
    X = validate_data(
        owner,
        on_host(X),
        reset=dtype is None,
        accept_sparse="csr",
        dtype="numeric" if dtype is None else dtype,
    )
    model = method(X, sample_weight=check_weights(sample_weight, X.shape[0]))
    forget(owner, *_RESULTS)
    for name in _RESULTS:
        if hasattr(model, name):
            setattr(owner, name, getattr(model, name))
    if hasattr(model, "labels_"):  # A near tie must fall as it does in predict.
        owner.labels_ = nearest(X, model.cluster_centers_)[0]
    owner.device_, owner._fitted_metric, owner._fitted_sparse = "cpu", "euclidean", True


def nearest(X: Any, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's int32 label, and its float64 distance to that centre."""
    labels, distances = pairwise_distances_argmin_min(X, centres)
    return labels.astype(np.int32), distances.astype(np.float64)
