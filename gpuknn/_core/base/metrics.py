"""The names of the metrics. doc/metrics.md defines them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from scipy.sparse import sparray, spmatrix
from sklearn.metrics import DistanceMetric
from sklearn.neighbors import VALID_METRICS

from .parameters import CALLABLE, POSITIVE, check_parameter, instance_of, one_of
from .types import BIT_METRICS, Metric

_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_CANONICAL = (
    "braycurtis",
    "canberra",
    "chebyshev",
    "correlation",
    "cosine",
    "euclidean",
    "hamming",
    "haversine",
    "hellinger",
    "inner_product",
    "jaccard",
    "jensenshannon",
    "manhattan",
    "minkowski",
    "sqeuclidean",
)

METRIC_NAMES = tuple(sorted([*_CANONICAL, *_ALIASES]))
"""Those for rows of numbers, and so not the `BIT_METRICS`."""
_OWN_NAMES = (*BIT_METRICS, "hellinger", "inner_product", "jensenshannon")
"""scikit-learn has none of these, so they are never left to it."""
METRIC_RULES = (
    one_of(sorted(set(METRIC_NAMES).union(BIT_METRICS, *VALID_METRICS.values()))),
    CALLABLE,
    instance_of(DistanceMetric),
)
SCIKIT_LEARN_METRIC_RULES = (one_of(sorted(set().union(*VALID_METRICS.values()))), CALLABLE)
"""For what scikit-learn does on the CPU."""


def resolve_metric(name: str, p: float | None = 2) -> Metric:
    """Return the canonical form of one of `METRIC_NAMES` or `BIT_METRICS`."""
    if name != "minkowski":
        return Metric(_ALIASES.get(name, name))
    check_parameter("the minkowski metric", "p", p, POSITIVE)
    assert p is not None
    return Metric(_POWERS[p]) if p in _POWERS else Metric(name, float(p))


def check_width(metric: Metric, width: int) -> None:
    """Raise ValueError if the metric cannot measure rows of this width."""
    if metric.name == "haversine" and width != 2:
        raise ValueError(f"Haversine distance only valid in 2 dimensions. Got {width} instead.")


def why_no_kernel(metric: Any, options: Mapping[str, Any], *kinds: type) -> str | None:
    """Name what only scikit-learn can do in a call, on arrays of these types.

    ``options`` are those that gpuknn does not read. Raises ValueError if scikit-learn cannot do it
    either.
    """
    if not isinstance(metric, str):
        return "a callable metric" if callable(metric) else "a DistanceMetric object"
    if metric not in METRIC_NAMES and metric not in BIT_METRICS:
        return f"the {metric} metric"
    if any(issubclass(kind, (sparray, spmatrix)) for kind in kinds):
        reason = "sparse input"
    elif options and (given := sorted(k for k, value in options.items() if value is not None)):
        reason = f"the metric parameters {given}"
    else:
        return None
    if metric in _OWN_NAMES:
        raise ValueError(f"The {metric} metric does not take {reason}.")
    return reason


def warn_if_p_is_ignored(p: float | None, metric_params: dict[str, Any] | None, level: int) -> None:
    """Give scikit-learn's warning, at the caller's ``stacklevel``."""
    if p is not None and "p" in (metric_params or {}):
        warnings.warn(
            "Parameter p is found in metric_params. The corresponding parameter from __init__ is "
            "ignored.",
            SyntaxWarning,
            stacklevel=level + 1,
        )
