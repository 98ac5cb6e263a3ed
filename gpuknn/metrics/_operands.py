"""The arguments that the functions of two sets of rows share."""

from __future__ import annotations

from typing import Any

from .. import _parameters as rules
from .._backends.protocol import Backend, Metric, Precision
from .._config import resolve_precision
from .._devices import select_backend
from .._interchange import Origin, origin_of
from .._metrics import METRIC_NAMES, check_width, resolve_metric
from .._validation import check_matrix

_METRIC = rules.one_of(METRIC_NAMES)


def check_metric(owner: str, name: Any, options: dict[str, Any]) -> Metric:
    """Return the metric that a name and its keyword arguments stand for."""
    rules.check_parameter(owner, "metric", name, _METRIC)
    if not options:
        return resolve_metric(name)
    known = {"minkowski": ["p"], "euclidean": ["squared"], "l2": ["squared"]}.get(name, [])
    if unknown := sorted(set(options).difference(known)):
        raise rules.InvalidParameterError(
            f"{owner} got unexpected keyword arguments {unknown}; the {name} metric takes "
            f"{known or 'none'}."
        )
    return resolve_metric("sqeuclidean" if options.get("squared") else name, options.get("p", 2))


def check_precision(owner: str, precision: Any) -> Precision:
    rules.check_parameter(owner, "precision", precision, rules.PRECISION, rules.NONE)
    return resolve_precision(precision)


def choose_backend(
    owner: str, device: Any, n_jobs: Any, X: Any, Y: Any
) -> tuple[Backend, Origin, Origin]:
    """Return the backend, and where ``X`` and ``Y`` live."""
    rules.check_parameter(owner, "device", device, rules.DEVICE)
    if n_jobs is not None:
        rules.check_parameter(owner, "n_jobs", n_jobs, rules.INT, rules.NONE)
    of_x, of_y = origin_of(X), origin_of(Y)
    return select_backend(device, of_y.gpu if of_x.gpu is None else of_x.gpu, n_jobs), of_x, of_y


def check_pair(
    owner: str, X: Any, Y: Any, of_x: Origin, of_y: Origin, metric: Metric
) -> tuple[Any, Any]:
    """Validate both arrays. If they were one object, they still are."""
    x = check_matrix(X, of_x, owner)
    y = x if Y is X else check_matrix(Y, of_y, owner, "Y")
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            "Incompatible dimension for X and Y matrices: "
            f"X.shape[1] == {x.shape[1]} while Y.shape[1] == {y.shape[1]}"
        )
    check_width(metric, x.shape[1])
    return x, y
