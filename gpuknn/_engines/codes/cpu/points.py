"""Rows as the points of an inverted-file index's `Space`, and points as residuals.

Callers silence NumPy's warnings: whatever overflows is clipped.
"""

from __future__ import annotations

import numpy as np

from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_finite
from ...._core.device.cpu.parallel import Workers, pass_work, slices
from ...distances.cpu import unit_vectors
from .. import ops
from ..mixing import mix
from ..types import Quantiser, Space

_LARGEST_POINT = 2.0**40
_LARGEST_RESIDUAL = 2.0**15

# Keeps a rotation from adding infinities of both signs.
_LARGEST_OPERAND = 2.0**500

# Values that are projected in one step: the float64 temporaries stay in the cache.
_PROJECTED_VALUES = 2**17


def project(space: Space, rows: np.ndarray) -> np.ndarray:
    """Return finite rows as float32 points."""
    features = unit_vectors(rows) if space.metric.name == "cosine" else rows.astype(np.float64)
    features -= space.mean
    features *= space.scale
    points = orient(space, features)
    return np.clip(points, -_LARGEST_POINT, _LARGEST_POINT, out=points)


def orient(space: Space, features: np.ndarray) -> np.ndarray:
    """Rotate float64 vectors, and return them in the columns of float32 points."""
    if space.signs is not None:
        return mix(space.signs, features.clip(-_LARGEST_OPERAND, _LARGEST_OPERAND)).astype(
            np.float32
        )
    if space.rotation is not None:
        # In float64, what BLAS does differently from one batch to the next is rounded away.
        features = features.clip(-_LARGEST_OPERAND, _LARGEST_OPERAND) @ space.rotation.T
    width = features.shape[1]
    if space.parts * space.part_width == width == space.columns:
        return features.astype(np.float32)
    padded = np.zeros((len(features), width + 1), np.float32)
    padded[:, :width] = features
    sources = np.full(space.columns, width)
    sources[space.places()] = np.arange(width)
    return padded.take(sources, axis=1)  # Several times faster than assigning to the places.


def residuals(quantiser: Quantiser, points: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
    """Return the float32 residuals of points in these lists, or all in this one."""
    gaps = points - quantiser.centres[labels]
    gaps *= quantiser.gain
    return np.clip(gaps, -_LARGEST_RESIDUAL, _LARGEST_RESIDUAL, out=gaps)


@ops.project_rows.on_cpu
def project_rows(backend: CpuBackend, space: Space, rows: np.ndarray) -> np.ndarray:
    check_finite(rows, backend.n_threads)
    points = np.empty((len(rows), space.columns), np.float32)

    def project_tile(tile: slice) -> None:
        points[tile] = project(space, rows[tile])

    rotates = space.rotation is not None or space.signs is not None
    work = 2 * pass_work(*points.shape) + rotates * 2 * rows.size * rows.shape[1]
    tiles = slices(len(rows), max(1, _PROJECTED_VALUES // space.columns))
    Workers(backend.n_threads).map(project_tile, tiles, work, uses_blas=rotates)
    return points


@ops.split_residuals.on_cpu
@np.errstate(all="ignore")
def split_residuals(
    backend: CpuBackend, quantiser: Quantiser, points: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    parts = quantiser.space.split(residuals(quantiser, points, labels))
    return np.ascontiguousarray(parts).reshape(-1, quantiser.space.part_width)
