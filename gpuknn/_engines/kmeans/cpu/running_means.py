"""Runs of mini-batches on the CPU, and the running means that `Learner` keeps on the host."""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array, Metric
from ...._core.device.cpu.backend import CpuBackend
from ...distances.cpu import unit_vectors
from .. import ops


def merged_means(
    points: np.ndarray, held: np.ndarray, sums: np.ndarray, gained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return new means and weights, for means of weight ``held`` and sums of weight ``gained``."""
    points, weights, moving = points.copy(), held + gained, gained > 0
    kept = (held[moving] / weights[moving])[:, None]
    points[moving] = kept * points[moving] + sums[moving] / weights[moving, None]
    return points, weights


@ops.small_batch.on_cpu
def small_batch(
    backend: CpuBackend, rows: Array, weights: np.ndarray | None, metric: Metric, n_centres: int
) -> None:
    return None


@ops.average_batches.on_cpu
def average_batches(
    backend: CpuBackend, rows: Array, size: int, points: Array, weights: np.ndarray, metric: Metric
) -> ops.Averaged:
    reports, means, all_weights = [], [], []
    for batch in np.split(rows, len(rows) // size):
        partition, before = ops.make_partition(backend, batch, None, metric, "exact"), points
        centres = unit_vectors(points) if metric.name == "cosine" else points
        partition.place(np.ascontiguousarray(centres, KEPT[rows.dtype].real))
        points, weights = merged_means(points, weights, partition.sums(), partition.weights())
        with np.errstate(over="ignore", under="ignore"):
            shift = np.square(points - before).sum()
        means.append(points)
        all_weights.append(weights)
        reports.append((partition.inertia(), shift, weights.min(), weights.max()))
    return ops.Averaged(means, all_weights, np.array(reports))
