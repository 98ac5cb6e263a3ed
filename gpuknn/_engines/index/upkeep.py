"""Judges whether an index that has grown or shrunk still suits its training and its settings."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .calibration import Schedule, Setting, setting_at, widened

_RECALIBRATE_AT = 1.25
_TOLERANCE = 0.015
"""How much less recall new rows may have than the others."""
_STANDARD_ERRORS = 2.0


class History(NamedTuple):
    """What an index's training and settings were made for. A count of 0 is the fitted rows."""

    n_trained: int = 0
    n_calibrated: int = 0
    excused: float = 0.0
    """How much recall some rows lacked even after training on them."""
    target: float | None = None
    """The one that `tune` was last given."""
    floor: Schedule | None = None
    """Settings that calibrating on a sample of the rows would not find again, such as `tune`'s."""
    n_floor: int = 0
    """The rows that they were for."""
    code_recall: float = 0.0
    """With no vectors, the highest target that the codes can meet, or 0 if that is not known."""
    code_errors: tuple[float, float] | None = None
    """Likewise, the `CodeErrors.means` that go with that."""
    n_refused: int = 0
    """The rows in the tail when the codes were last found not to suit them."""

    def is_outgrown(self, n_rows: int, factor: float) -> bool:
        """Whether so many rows are this many times more, or fewer, than were trained for."""
        return _factor(self.n_trained, n_rows) >= factor

    def is_stale(self, n_rows: int) -> bool:
        """Whether so many rows call for other search settings."""
        return _factor(self.n_calibrated, n_rows) >= _RECALIBRATE_AT

    def raised(self, schedule: Schedule, n_rows: int) -> Schedule:
        """Raise settings to the floor, and that by the root of the change in size, which few
        parameters outrun."""
        if not self.floor:
            return schedule
        factor = math.sqrt(_factor(self.n_floor, n_rows))
        return {k: _at_least(old, setting_at(self.floor, k), factor) for k, old in schedule.items()}


def _at_least(setting: Setting, floor: Setting, factor: float) -> Setting:
    return {
        name: max(value, round(widened(name, floor.get(name, 0), factor)))
        for name, value in setting.items()
    }


def _factor(before: int, after: int) -> float:
    return max(before / after, after / before)


def falls_short(recalls: np.ndarray, usual: np.ndarray | float) -> bool:
    """Whether some queries' recalls are clearly lower than others', or than a known figure."""
    variance = sum(np.var(sample) / np.size(sample) for sample in (recalls, usual))
    gap = np.mean(usual) - recalls.mean()
    return bool(gap > _TOLERANCE + _STANDARD_ERRORS * math.sqrt(variance))
