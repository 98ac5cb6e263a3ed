"""The arguments that the functions of two sets of rows share."""

from __future__ import annotations

import functools
from typing import Any

from .. import _parameters as rules
from .._backends.protocol import Metric
from .._devices import allow_delegation
from .._interchange import Origin
from .._metrics import METRIC_RULES, check_width, resolve_metric, why_no_kernel
from .._validation import check_matrix

_RULES = {
    "metric": METRIC_RULES,
    "precision": (rules.PRECISION, rules.NONE),
    "device": (rules.DEVICE,),
    "n_jobs": (rules.INT, rules.NONE),
}
_OPTIONS = {"minkowski": ["p"], "euclidean": ["squared"], "l2": ["squared"]}
_UNREAD = ("X_norm_squared", "Y_norm_squared")
"""These only spare scikit-learn some work."""


def resolve_arguments(owner: str, X: Any, Y: Any, *arguments: Any, **options: Any) -> Metric | None:
    """Check (metric, precision, device, n_jobs) and the metric's options.

    Returns the metric, or None if there is no kernel for the call and scikit-learn may make it.
    """
    metric, _, device, _ = arguments
    foreign = {}
    if options:
        foreign["w"] = options.pop("w", None)
        if (finite := options.pop("ensure_all_finite", True)) is not True:
            foreign["ensure_all_finite"] = finite
        options = {name: value for name, value in options.items() if name not in _UNREAD}
    if reason := why_no_kernel(metric, foreign, X, Y):
        _check_rules(owner, arguments)
        allow_delegation(device, reason)
        return None
    try:
        return _remembered(owner, *arguments, **options)
    except TypeError:  # a value is wrong, or cannot be hashed
        pass
    return _resolve(owner, *arguments, **options)


def _check_rules(owner: str, arguments: tuple[Any, ...]) -> None:
    for (name, valid), value in zip(_RULES.items(), arguments, strict=True):
        rules.check_parameter(owner, name, value, *valid)


def _resolve(owner: str, *arguments: Any, **options: Any) -> Metric:
    _check_rules(owner, arguments)
    metric = arguments[0]
    known = _OPTIONS.get(metric, [])
    if unknown := sorted(set(options).difference(known)):
        raise rules.InvalidParameterError(
            f"{owner} got unexpected keyword arguments {unknown}; the {metric} metric takes "
            f"{known or 'none'}."
        )
    return resolve_metric("sqeuclidean" if options.get("squared") else metric, options.get("p", 2))


_remembered = functools.lru_cache(maxsize=64, typed=True)(_resolve)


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
