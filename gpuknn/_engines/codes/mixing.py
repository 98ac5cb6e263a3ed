"""A random rotation that takes O(d log d) steps, after which any vector's columns are about normal.

Each round flips the signs of random columns, and applies a Walsh-Hadamard transform: whole within
every 32 columns, and then between those groups, less the butterflies that would reach past the
last one. Each round begins a third further round the groups, to mix what that leaves out.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import hadamard

GROUP = 32
ROUNDS = 3
_WITHIN_GROUP = hadamard(GROUP) / GROUP**0.5


def draw_signs(width: int, random_state: np.random.RandomState) -> np.ndarray:
    """Return int8 signs for each round and column. The columns are the width in whole groups."""
    shape = ROUNDS, -(-width // GROUP) * GROUP
    return (2 * random_state.randint(2, size=shape) - 1).astype(np.int8)


def mix(signs: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Pad float64 vectors with zeros, and rotate them."""
    points = np.pad(features, ((0, 0), (0, signs.shape[1] - features.shape[1])))
    for turn, flips in enumerate(signs):
        points = _between_groups(_within_groups(points * flips), turn, 1)
    return points


def unmix(signs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Undo the rotation. The padding stays."""
    points = points.astype(np.float64)
    for turn, flips in reversed(list(enumerate(signs))):
        points = _within_groups(_between_groups(points, turn, -1)) * flips
    return points


def _within_groups(points: np.ndarray) -> np.ndarray:
    return (points.reshape(-1, GROUP) @ _WITHIN_GROUP).reshape(points.shape)


def _between_groups(points: np.ndarray, turn: int, direction: int) -> np.ndarray:
    """Each butterfly undoes itself, so the opposite ``direction`` undoes them all."""
    columns = points.shape[1]
    start = turn * (columns // GROUP) // ROUNDS * GROUP
    points = np.roll(points, -start, axis=1)
    for level in range((columns // GROUP - 1).bit_length())[::direction]:
        step = GROUP << level
        for first in range(step, columns, 2 * step):
            high = points[:, first : first + step]
            low = points[:, first - step : first - step + high.shape[1]]
            low[...], high[...] = (low + high) * 0.5**0.5, (low - high) * 0.5**0.5
    return np.roll(points, start, axis=1)
