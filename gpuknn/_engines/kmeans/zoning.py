"""An order of centres in which each run lies close together. Only speed depends on it."""

from __future__ import annotations

import numpy as np

from ..._core.tile import ceil_div

_SAMPLE = 512
_MAX_AXES = 32
_POWER_STEPS = 6


def zone_order(centres: np.ndarray, size: int) -> np.ndarray:
    """Halve the centres across their main axis, again and again, into runs of ``size``."""
    points = _on_main_axes(centres)

    def split(members: np.ndarray) -> list[np.ndarray]:
        if len(members) <= size:
            return [members]
        sample = points[_spread(members)]
        sample -= sample.mean(axis=0)
        scatter, axis = sample.T @ sample, sample[0]
        for _ in range(_POWER_STEPS):
            axis = scatter @ (axis / (np.abs(axis).max() or 1))
        half = ceil_div(len(members), size) // 2 * size
        members = members[np.argpartition(points.take(members, axis=0) @ axis, half)]
        return split(members[:half]) + split(members[half:])

    return np.concatenate(split(np.arange(len(centres))))


def are_unrelated(centres: np.ndarray, others: np.ndarray) -> bool:
    """Whether most centres are farther from their namesakes than from the middle of them all."""
    ours, theirs = (_spread(each).astype(np.float64) for each in (centres, others))
    with np.errstate(all="ignore"):
        moves, radii = (np.abs(ours - to).sum(axis=1) for to in (theirs, ours.mean(axis=0)))
    return bool((moves > radii).mean() > 0.5)


def _spread(items: np.ndarray) -> np.ndarray:
    return items[:: ceil_div(len(items), _SAMPLE)]


def _on_main_axes(centres: np.ndarray) -> np.ndarray:
    """Return float32 coordinates of a moderate size, in few dimensions."""
    with np.errstate(all="ignore"):
        points = centres - _spread(centres).mean(axis=0)
        points /= np.median(np.abs(_spread(points)).max(axis=1))
    points = np.fmin(np.fmax(points, -100, out=points), 100, out=points).astype("f4", copy=False)
    if points.shape[1] <= _MAX_AXES:
        return points
    sample = _spread(points)
    return points @ np.linalg.qr(sample.T @ (sample @ sample[:_MAX_AXES].T))[0]
