"""Chooses the coordinates of an inverted-file index from a few rows, on the host."""

from __future__ import annotations

import heapq
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..._core.base.types import BadValueError, Metric
from ..distances.cpu import unit_vectors
from .mixing import unmix
from .types import Space

_ROWS_FOR_MEDIAN = 33
_OUTLIER_FROM = 64
"""A row this many times farther out than most would decide the mean and the scale by itself."""
_MIN_COSINE_SPREAD = 2.0**-16
"""Unit vectors any closer are all at distance 0 in float32."""
_MAX_EXPONENT = 1000

_MAX_ROTATED_WIDTH = 2048
_MAX_QUICKLY_ROTATED_WIDTH = 768
_MIN_ROTATION_GAIN = 2.0
"""A rotation costs every query a product, so it must promise this much less squared error."""


def power_of_two_for(size: float, wanted: float = 1.0) -> float:
    """Return the power of two that brings a positive ``size`` nearest to ``wanted``."""
    exponent = round(math.log2(wanted) - math.log2(size))
    return 2.0 ** min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)


@np.errstate(over="ignore", under="ignore")
def choose_space(rows: np.ndarray, metric: Metric, parts: int) -> tuple[Space, np.ndarray]:
    """Return an unrotated space in which these rows are about 1 from the origin.

    Also returns the rows, less any outliers, as float64 features in that space. Raises
    `BadValueError` if they are not finite.
    """
    if not np.isfinite(rows).all():
        raise BadValueError("nan" if np.isnan(rows).any() else "infinity")
    rows = unit_vectors(rows) if metric.name == "cosine" else rows.astype(np.float64)

    # Nothing is squared or summed until it is near 1, so rows of any size can be measured. The
    # work is in place, since the pages of a new array cost more than its arithmetic.
    few = np.sort(rows[:_ROWS_FOR_MEDIAN], axis=0)
    median = few[len(few) // 2]
    rows -= median
    reaches = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    reaches = np.minimum(reaches, np.finfo(np.float64).max / _OUTLIER_FROM)
    apart = np.sort(reaches[reaches > 0])
    usual = float(apart[len(apart) // 2] if len(apart) else np.abs(median).max() or 1)
    unit = power_of_two_for(usual)
    is_usual = reaches / _OUTLIER_FROM <= usual
    features = rows if is_usual.all() else rows[is_usual]
    features *= unit
    features.clip(-(2.0**40), 2.0**40, out=features)

    offset = features.mean(axis=0)
    features -= offset
    spread = (math.sqrt(np.einsum("ij,ij->", features, features) / len(features)) or 1) / unit
    if metric.name == "cosine":
        spread = max(spread, _MIN_COSINE_SPREAD)
    scale = power_of_two_for(min(spread, 2.0**_MAX_EXPONENT))
    features *= scale / unit
    return Space(metric, median + offset / unit, scale, None, parts), features


def features_of(space: Space, rows: np.ndarray) -> np.ndarray:
    """Map rows to their float64 coordinates in an unrotated space, with no padding."""
    assert space.rotation is None
    features = (unit_vectors(rows) if space.metric.name == "cosine" else rows) - space.mean
    features *= space.scale
    return features


def rows_of(space: Space, points: np.ndarray) -> np.ndarray:
    """Map points back to float64 rows, which under cosine are about unit vectors."""
    features = (points if space.signs is None else unmix(space.signs, points))[:, space.places()]
    if space.rotation is not None:
        features = features @ space.rotation
    return features.astype(np.float64) / space.scale + space.mean


def is_worth_rotating(space: Space, features: np.ndarray, bits: int) -> bool:
    """Whether a few parts hold so much of the variance that their codes would spoil the ranking.

    A part's quantisation error goes as the geometric mean of its variances, and it disturbs a
    distance in proportion to their sum.
    """
    width = features.shape[1]
    if not 1 < space.parts < width <= _MAX_ROTATED_WIDTH or len(features) <= 2**bits:
        return False
    variances = np.einsum("ij,ij->j", features, features)
    if not variances.any():
        return False
    logs, owners = _log_variances(variances, bits * space.parts), _owners(space)
    errors = np.exp(np.bincount(owners, logs) / np.bincount(owners))
    even_errors = np.exp(np.bincount(even := _allocate(logs, owners), logs) / np.bincount(even))
    before, after = variances @ errors[owners], variances @ even_errors[even]
    return bool(before > _MIN_ROTATION_GAIN * after)


def even_rotation(space: Space, features: np.ndarray, bits: int) -> np.ndarray:
    """Return the principal axes, ordered so that each part gets an even share of the variance."""
    variances, axes = _principal_axes(features)
    owners = _allocate(_log_variances(variances, bits * space.parts), _owners(space))
    return np.ascontiguousarray(axes.T[np.argsort(owners, kind="stable")], np.float32)


def _principal_axes(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For wide rows LAPACK takes seconds. Ctrl-C cannot stop that, but can stop a wait for it."""

    def decompose() -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(features.T @ features)

    if features.shape[1] <= _MAX_QUICKLY_ROTATED_WIDTH:
        return decompose()
    pool = ThreadPoolExecutor(1, thread_name_prefix="gpuknn")
    future = pool.submit(decompose)
    pool.shutdown(wait=False)
    return future.result()


def _owners(space: Space) -> np.ndarray:
    """Return the part of each feature."""
    return space.places() // space.part_width


def _log_variances(variances: np.ndarray, bits: int) -> np.ndarray:
    """Measure variances from the error that a code of ``bits`` leaves, as less gets no bits."""
    noise = variances.mean() * 4.0 ** (-bits / len(variances))
    return np.log(np.maximum(variances / noise, 1))


def _allocate(loads: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return new owners: the heaviest load left goes to the lightest part that has room."""
    room = np.bincount(owners).tolist()
    totals = [(0.0, part) for part in range(len(room))]
    owners = np.empty_like(owners)
    for feature in np.argsort(-loads, kind="stable").tolist():
        total, part = heapq.heappop(totals)
        owners[feature] = part
        room[part] -= 1
        if room[part]:
            heapq.heappush(totals, (total + float(loads[feature]), part))
    return owners
