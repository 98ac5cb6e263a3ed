"""The names of the metrics."""

from __future__ import annotations

from ._backends.protocol import Metric

_ALIASES = {"l2": "euclidean"}
_CANONICAL = ("euclidean", "sqeuclidean", "cosine", "inner_product")

METRIC_NAMES = tuple(sorted([*_CANONICAL, *_ALIASES, "minkowski"]))


def resolve_metric(name: str, p: float | None = 2) -> Metric:
    """Return the canonical form of one of `METRIC_NAMES`."""
    if name != "minkowski":
        return Metric(_ALIASES.get(name, name))
    if p != 2:
        raise ValueError(f"The minkowski metric is supported only with p=2. Got p={p!r} instead.")
    return Metric("euclidean")
