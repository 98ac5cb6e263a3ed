"""The arguments that the functions of two sets of rows share."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._core.base import parameters as rules
from .._core.base.elements import FLOAT32
from .._core.base.metrics import METRIC_RULES, check_width, resolve_metric, why_no_kernel
from .._core.base.types import Metric
from .._core.device.backend import Backend
from .._core.device.select import allow_delegation
from .._core.device.streams import receive
from .._core.rows.booleans import packing
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.integers import NO_CODES, encode, find_rounded, refuse_rounded
from .._core.rows.interchange import Origin, is_array_type
from .._core.rows.pacing import max_exact_queries
from .._core.rows.ready import is_ready
from .._core.rows.validation import as_matrix, check_matrix, dense

_RULES = {
    "metric": METRIC_RULES,
    "precision": (rules.PRECISION, rules.NONE),
    "device": (rules.DEVICE,),
    "n_jobs": (rules.INT, rules.NONE),
}
_QUICK_TERMS = 1 << 32
"""So many are one batch under any metric."""
_OPTIONS = {"minkowski": ["p"], "euclidean": ["squared"], "l2": ["squared"]}
_NUMBERS = frozenset(name for names in _OPTIONS.values() for name in names)
_UNREAD = ("X_norm_squared", "Y_norm_squared")
"""These only spare scikit-learn some work."""


def resolve_arguments(owner: str, X: Any, Y: Any, *arguments: Any, **options: Any) -> Metric | None:
    """Check (metric, precision, device, n_jobs) and the metric's options.

    Returns the metric, or None if there is no kernel for the call and scikit-learn may make it.
    """
    kinds: Any = type(X), type(Y)
    outcome = None
    # Only names and numbers are remembered, so that the cache keeps nothing large alive.
    if isinstance(arguments[0], str) and (not options or _NUMBERS.issuperset(options)):
        try:  # noqa: SIM105 (suppress is slower than the look-up)
            outcome = _remembered(owner, kinds, *arguments, **options)
        except TypeError:  # a value is wrong, or cannot be hashed
            pass
    outcome = outcome or _resolve(owner, kinds, *arguments, **options)
    if isinstance(outcome, Metric):
        return outcome
    allow_delegation(arguments[2], outcome)
    return None


def _check_rules(owner: str, arguments: tuple[Any, ...]) -> None:
    for (name, valid), value in zip(_RULES.items(), arguments, strict=True):
        rules.check_parameter(owner, name, value, *valid)


def _resolve(owner: str, kinds: tuple[type, type], *arguments: Any, **options: Any) -> Metric | str:
    """Return the metric, or else what there is no kernel for."""
    _check_rules(owner, arguments)
    metric, foreign = arguments[0], {"w": options.pop("w", None)}
    if (finite := options.pop("ensure_all_finite", True)) is not True:
        foreign["ensure_all_finite"] = finite
    if reason := why_no_kernel(metric, foreign, *kinds):
        return reason
    known = _OPTIONS.get(metric, [])
    if unknown := sorted(set(options).difference(known, _UNREAD)):
        raise rules.InvalidParameterError(
            f"{owner} got unexpected keyword arguments {unknown}; the {metric} metric takes "
            f"{known or 'none'}."
        )
    return resolve_metric("sqeuclidean" if options.get("squared") else metric, options.get("p", 2))


_remembered = functools.lru_cache(maxsize=64, typed=True)(_resolve)


def as_operands(owner: str, X: Any, Y: Any, metric: Any) -> tuple[Any, Any]:
    """Make matrices of columns of vectors, and of sparse frames. One object stays one."""
    kind: type = type(X)
    if kind is type(Y) and kind is not np.ndarray and is_array_type(kind):
        return X, Y
    x = _as_operand(owner, X, metric, "X")
    return x, x if Y is X else _as_operand(owner, Y, metric, "Y")


def _as_operand(owner: str, X: Any, metric: Any, name: str) -> Any:
    kind: type = type(X)
    if X is None or (kind is not np.ndarray and is_array_type(kind)):
        return X
    if is_sparse(X):
        return dense(X, owner) if metric == "inner_product" else as_matrix(X)
    return X if callable(metric) else as_rows(X, name)


def are_ready(backend: Backend, X: Any, Y: Any, metric: Metric) -> bool:
    """Whether both arrays `is_ready`, and an operation may measure them in one batch."""
    if not (is_ready(backend, X) and is_ready(backend, Y)) or metric.takes_bits:
        return False
    (count, width), shape, dtype = X.shape, Y.shape, X.dtype
    if width != shape[1] or dtype != Y.dtype:
        return False
    check_width(metric, width)
    receive(X)
    receive(Y)
    if count * shape[0] * width <= _QUICK_TERMS:
        return True
    return bool(count <= max_exact_queries(backend, shape, metric, by_product=dtype == FLOAT32))


def packed_pair(backend: Backend, X: Any, Y: Any, metric: Metric) -> tuple[Any, Any, Metric]:
    """Pack checked arrays, if both are booleans under a metric that counts them."""
    if not (metric := packing(metric, X, Y)).n_booleans:
        return X, Y, metric
    x = backend.pack_bits(X)
    return x, x if Y is X else backend.pack_bits(Y), metric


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
    in_x = find_rounded(X, x)
    in_y = None if Y is X else find_rounded(Y, y)
    if in_x is None and in_y is None:
        return x, y
    if metric.name != "hamming":
        refuse_rounded(in_x or in_y, metric.name)
        return x, y
    codes = NO_CODES if in_x is None else in_x.added_to(NO_CODES)
    x = encode(x, in_x, codes)
    return x, x if Y is X else encode(y, in_y, codes)
