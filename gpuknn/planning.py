"""See, and override, which kernels run. doc/planner.md describes the choices."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from ._core.base.metrics import METRIC_NAMES, resolve_metric
from ._core.base.parameters import check_parameter, int_from, one_of
from ._core.device.card import Card, current_overrides, override
from ._core.device.gpu import call, runtime
from ._core.rows.validation import working_dtype
from ._core.tile import TilePlan
from ._engines.kmeans.plan import NearestCentre, NearestPlan, plan_nearest

__all__ = ["Card", "NearestPlan", "current_card", "nearest_centre", "override"]

TilePlan.__module__ = __name__  # The pickle of a NearestPlan names it.


def current_card() -> Card:
    """Return the properties of the current GPU, or raise RuntimeError if none is usable."""
    return runtime.open_runtime(None).card


def nearest_centre(
    n_samples: int,
    n_centres: int,
    n_features: int,
    *,
    dtype: DTypeLike = np.float32,
    metric: str = "euclidean",
    card: Card | None = None,
) -> NearestPlan:
    """Return the plan that k-means and ``pairwise_distances_argmin`` follow for this shape.

    Parameters
    ----------
    n_samples, n_centres, n_features : int
        The shape of the problem.
    dtype : dtype, default=float32
        The type of the data.
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`.
    card : Card, default=None
        The card to plan for, which need not be present. By default, `current_card`.

    Returns
    -------
    plan : NearestPlan
        It honours any `override` in force.
    """
    sizes = {"n_samples": n_samples, "n_centres": n_centres, "n_features": n_features}
    for name, size in sizes.items():
        check_parameter("nearest_centre", name, size, int_from(1))
    check_parameter("nearest_centre", "metric", metric, one_of(METRIC_NAMES))
    real = working_dtype(np.empty(0, dtype))
    shape = NearestCentre(
        int(n_samples), int(n_centres), int(n_features), real, resolve_metric(metric)
    )
    card = current_card() if card is None else card
    return plan_nearest(shape, card, current_overrides(), call.workspace_budget())
