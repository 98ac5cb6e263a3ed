"""k-means on sparse rows, which has no kernel and is left to scikit-learn."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from .._core.base import parameters as rules
from .._core.device.select import allow_delegation
from .._core.rows.interchange import on_host
from .._core.rows.validation import for_scikit_learn, forget, working_dtype
from .._engines.distances import sparse_euclidean
from .._engines.kmeans import unrounded
from ._inputs import check_centres
from ._weights import Weighing, check_weights, exponent_for, scaled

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
    resumed.cluster_centers_ = unrounded(centres, model.cluster_centers_, spherical=False)
    return resumed


def run(owner: Any, model: Any, method: str, X: Any, sample_weight: Any) -> None:
    """Call a model's ``fit`` or ``partial_fit``, and give ``owner`` its results."""
    goes_on, has_means = hasattr(model, "cluster_centers_"), hasattr(model, "partial_fit")
    X = validate_data(
        owner, for_scikit_learn(X, "euclidean"), reset=not goes_on, accept_sparse="csr"
    )
    dtype = working_dtype(
        check_centres(owner.cluster_centers_, "cluster_centers_") if goes_on else X
    )
    weights = check_weights(sample_weight, X.shape[0])
    exponent = exponent_for(1 if weights is None else weights.max())
    if goes_on:
        # There is no public way to the weights that the centres have attracted.
        counts, before = model._counts.astype(np.float64), owner._weight_exponent
        exponent = max(exponent, before)
        model._counts = scaled(counts, before - exponent)
        weights = np.ones(X.shape[0]) if weights is None else weights
    weighing = Weighing.of(weights, 1 if goes_on else int(owner.n_clusters), exponent)
    # Running means would stall in float32.
    rows = weighing.select(X).astype(np.float64 if has_means else dtype, copy=False)
    _fit_near_origin(model, method, rows, weighing.weights)
    forget(owner, *_RESULTS, "_means")
    for name in _RESULTS:
        if hasattr(model, name):
            setattr(owner, name, getattr(model, name))
    owner.cluster_centers_ = model.cluster_centers_.astype(dtype)
    if hasattr(model, "labels_"):  # A near tie must fall as it does in predict.
        owner.labels_ = nearest(X, owner.cluster_centers_)[0]
    if hasattr(model, "inertia_"):
        owner.inertia_ = weighing.total(model.inertia_)
    if has_means:  # fit draws by weight, and then counts each row as 1.
        owner._weight_exponent = exponent if method == "partial_fit" else 0
    owner.device_, owner._fitted_metric, owner._fitted_sparse = "cpu", "euclidean", True


def _fit_near_origin(model: Any, method: str, rows: Any, weights: np.ndarray | None) -> None:
    """scikit-learn centres only dense rows, and its distances cancel far from the origin."""
    if (offset := sparse_euclidean.far_offset(rows)) is None:
        getattr(model, method)(rows, sample_weight=weights)
        return
    init = model.init
    if hasattr(model, "cluster_centers_"):
        model.cluster_centers_ -= offset
    elif np.shape(init)[1:] == offset.shape:
        model.init = init - offset
    elif callable(init):
        model.init = lambda part, *arguments, **options: (
            init(sparse_euclidean.shifted(part, -offset), *arguments, **options) - offset
        )
    getattr(model, method)(sparse_euclidean.shifted(rows, offset), sample_weight=weights)
    model.init, model.cluster_centers_ = init, model.cluster_centers_ + offset


def nearest(X: Any, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's int32 label, and its float64 distance to that centre."""
    labels, distances = sparse_euclidean.nearest(X, centres)
    return labels.astype(np.int32), distances.astype(np.float64)
