"""Finds the cheapest search settings that reach a recall, for any index and any k."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from .._progress import track

Setting: TypeAlias = dict[str, int]
"""A value for each knob, by its name."""
Schedule: TypeAlias = dict[int, Setting]
"""The settings that were found for a few values of k, which ascend. It is pickled as it is."""

_SHORTFALL = 0.01
"""How far below the target the recall of other queries may be."""
_STANDARD_ERRORS = 3.0
_NEAR_BEST = 0.003
"""If the target is out of reach, the last of the recall is not worth probing everything for."""
_RESOLUTION = 1.05
_MOST_EXTRA_K = 1000


class Knob(NamedTuple):
    """An integer that buys recall with time, and need grow no faster than k."""

    least: int
    most: int
    cost: float
    """The time that one more takes, in any unit that the knobs share."""
    generous: bool = False
    """Whether to go twice as far above ``least`` as the target needs, and save on other knobs."""


class _Recall(NamedTuple):
    mean: float
    assured: float
    """The highest target that other queries can be trusted to meet."""


def plan_queries(k: int, most_k: int, n_queries: int) -> dict[int, int]:
    """Return the values of k to measure, the given one first, and how many queries each takes."""
    larger = {min(factor * k, _MOST_EXTRA_K, most_k) for factor in (10, 100)}
    counts = {k: min(max(200_000 // k, 250), 10_000)}
    for other in sorted({1} | {other for other in larger if other > k}):
        counts.setdefault(other, min(max(20_000 // other, 200), 1000))
    return {level: min(count, n_queries) for level, count in counts.items()}


def calibrate(
    levels: Iterable[int],
    knobs_for: Callable[[int], Mapping[str, Knob]],
    measure: Callable[[int, Setting], np.ndarray],
    target: float,
) -> tuple[Schedule, float]:
    """Return a setting for each k of ``levels``, and the recall at the first of them.

    ``measure`` gives each query's recall. Where the target is out of reach, the setting comes close
    to the best recall that there is. The later levels, which have fewer queries to go by, never
    take less than the first or than a smaller one.
    """
    schedule: Schedule = {}
    recalls = []
    for k in track(list(levels), "calibrating", may_end_early=True):
        knobs = dict(knobs_for(k))
        if schedule:
            start = schedule[max((level for level in schedule if level < k), default=min(schedule))]
            for name, knob in knobs.items():
                knobs[name] = knob._replace(least=min(max(start[name], knob.least), knob.most))
        trials = _Trials(k, knobs, measure)
        schedule[k] = trials.cheapest(target)
        recalls.append(trials.recall(schedule[k]).mean)
    return dict(sorted(schedule.items())), recalls[0]


def setting_at(schedule: Schedule, k: int) -> Setting:
    """Return the setting for any k. Its values may be past their knobs' ends.

    On logarithmic axes a knob's curve bends upwards towards a slope of 1, so a chord lies above it,
    and so does that slope beyond the last point.
    """
    if k in schedule or not schedule:
        return schedule.get(k, {})
    levels = list(schedule)
    place = bisect.bisect(levels, k)
    below = levels[place - 1]
    if place == len(levels):
        return {name: -(-value * k // below) for name, value in schedule[below].items()}
    above = schedule[levels[place]]
    share = math.log(k / below) / math.log(levels[place] / below)
    return {
        name: math.ceil(value * (above[name] / value) ** share)
        for name, value in schedule[below].items()
    }


class _Trials:
    """The settings that have been tried for one k."""

    def __init__(
        self, k: int, knobs: Mapping[str, Knob], measure: Callable[[int, Setting], np.ndarray]
    ) -> None:
        self._k, self._knobs, self._measure = k, knobs, measure
        self._recalls: dict[tuple[int, ...], _Recall] = {}

    def recall(self, setting: Setting) -> _Recall:
        key = tuple(setting.values())
        if key not in self._recalls:
            recalls = self._measure(self._k, setting)
            mean, error = float(recalls.mean()), float(recalls.std()) / math.sqrt(len(recalls))
            assured = min(mean, mean + _SHORTFALL - _STANDARD_ERRORS * error)
            self._recalls[key] = _Recall(mean, assured)
        return self._recalls[key]

    def cheapest(self, target: float) -> Setting:
        """Turn the knobs up until the target is reached, and then each down as far as it holds."""
        path = [{name: knob.least for name, knob in self._knobs.items()}]
        while self.recall(path[-1]).assured < target and (wider := self._widened(path[-1])):
            path.append(wider)
        best = max(self.recall(setting).assured for setting in path)
        goal = target if best >= target else best - _NEAR_BEST
        setting = next(setting for setting in path if self.recall(setting).assured >= goal)
        for name in sorted(setting, key=lambda name: -setting[name] * self._knobs[name].cost):
            setting = self._trimmed(setting, name, goal)
        for name, knob in self._knobs.items():
            if knob.generous:
                setting = setting | {name: min(2 * setting[name] - knob.least, knob.most)}
        for name, knob in self._knobs.items():
            if not knob.generous:
                setting = self._trimmed(setting, name, goal)
        return setting

    def _widened(self, setting: Setting) -> Setting | None:
        """Double the knob that gains the most recall for its cost, or all if none gains any."""
        doubled = {
            name: min(2 * setting[name], knob.most)
            for name, knob in self._knobs.items()
            if setting[name] < knob.most
        }
        if not doubled:
            return None

        def gain(name: str) -> float:
            more = self.recall(setting | {name: doubled[name]}).mean - self.recall(setting).mean
            return more / ((doubled[name] - setting[name]) * self._knobs[name].cost)

        name = max(doubled, key=gain)
        return setting | ({name: doubled[name]} if gain(name) > 0 else doubled)

    def _trimmed(self, setting: Setting, name: str, goal: float) -> Setting:
        """Halve a knob while the goal holds, and then bisect."""
        short, enough = self._knobs[name].least - 1, setting[name]
        while enough > max(short + 1, short * _RESOLUTION):
            value = enough // 2 if enough // 2 > short else (short + enough) // 2
            if self.recall(setting | {name: value}).assured >= goal:
                enough = value
            else:
                short = value
        return setting | {name: enough}
