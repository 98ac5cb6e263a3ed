"""The names of the metrics. doc/metrics.md defines them."""

from __future__ import annotations

import math

from ._backends.protocol import Metric
from ._parameters import POSITIVE, check_parameter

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


def resolve_metric(name: str, p: float | None = 2) -> Metric:
    """Return the canonical form of one of `METRIC_NAMES`."""
    if name != "minkowski":
        return Metric(_ALIASES.get(name, name))
    check_parameter("the minkowski metric", "p", p, POSITIVE)
    assert p is not None
    return Metric(_POWERS[p]) if p in _POWERS else Metric(name, float(p))


def check_width(metric: Metric, width: int) -> None:
    """Raise ValueError if the metric cannot measure rows of this width."""
    if metric.name == "haversine" and width != 2:
        raise ValueError(f"Haversine distance only valid in 2 dimensions. Got {width} instead.")
