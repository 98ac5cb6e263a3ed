"""Finds the cheapest search settings that reach a recall, for any index and any k.

The queries are of several kinds. Kind 0, which is expected to be asked, must reach the target, and
each of the others must come near it.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.base.progress import track

Setting: TypeAlias = dict[str, int]
"""A value for each parameter, by its name."""
Schedule: TypeAlias = dict[int, Setting]
"""The settings that were found for a few values of k, which ascend. It is pickled as it is."""
Measure: TypeAlias = Callable[[int, Setting, np.ndarray], np.ndarray]
"""Gives the recalls, for some k and at some setting, of the queries at some places."""

MARGIN = "margin"
"""The parameter of a `Margin`'s share, in units of `MARGIN_UNIT`."""
MARGIN_UNIT = 1e-3
USUAL = "usual"
"""A setting with a margin also has the effort that queries of kind 0 took with it."""

_SHORTFALL, _STANDARD_ERRORS = 0.01, 3.0
"""How far below the target the recall of further queries of kind 0 may be, and how surely."""
_UNLIKE_SHORTFALL, _UNLIKE_STANDARD_ERRORS = 0.02, 2.5
_NEAR_BEST = 0.003
"""If the target is out of reach, the last of the recall is not worth probing everything for."""
_MAX_EXTRA_K = 1000
_QUERIES_PER_LIST = 10
_QUICK_PAIRS = 25_000_000
_MARGIN_POWER = 0.35
"""Effort grows about as the cube of a margin."""


class Tunable(NamedTuple):
    """An integer that buys recall with time, and need grow no faster than k."""

    minimum: int
    maximum: int
    cost: float
    """The time that one more takes, in any unit that the parameters share."""
    generous: bool = False
    """Whether to go twice as far above ``minimum`` as the target needs, and save on the others."""
    resolution: float = 1.05
    """The factor within which its value is found."""
    for_kinds: tuple[int, ...] = ()
    """If any, it stays at its minimum until the others have been set for all other kinds."""
    guess: int = 0
    """Where the search for its value begins, if that is above ``minimum``."""
    has_ceiling: bool = False
    """Whether even ``maximum`` may fall short. If a first step does, that is tried next: a query
    that has reached what it finds there is not asked again, and no goal is higher."""


def tunable_margin(cost: float, *, has_ceiling: bool = False) -> Tunable:
    """Return the parameter `MARGIN`. At its end, any query is searched exhaustively."""
    return Tunable(20, 20 << 16, cost, resolution=1.02, guess=160, has_ceiling=has_ceiling)


class Calibration(NamedTuple):
    """The settings, and what they give for the first k."""

    schedule: Schedule
    recalls: list[float]
    """Of each kind of query."""
    reached: bool
    """Whether every kind has the recall that it should."""
    room: dict[int, np.ndarray]
    """For each k, by how much each kind is assured of more than that."""


def plan_queries(k: int, max_k: int) -> dict[int, int]:
    """Return the k to measure, the given one first, and the queries of kind 0 for each."""
    larger = {min(factor * k, _MAX_EXTRA_K, max_k) for factor in (10, 100)}
    counts = {k: min(max(200_000 // k, 250), 10_000)}
    for other in sorted({1} | {other for other in larger if other > k}):
        counts.setdefault(other, min(max(20_000 // other, 100), 1000))
    return counts


def affordable_queries(n_rows: int) -> int:
    """Return how many queries a CPU can search exactly in less time than it builds lists.

    Training and filling those measures each row against some ``sqrt(n_rows)`` centres, a dozen
    times. A small search is quick in any case.
    """
    return max(_QUERIES_PER_LIST * math.isqrt(n_rows), _QUICK_PAIRS // n_rows)


def calibrate(
    kinds: Mapping[int, np.ndarray],
    tunables_for: Callable[[int], Mapping[str, Tunable]],
    measure: Measure,
    target: float,
    unasked: Mapping[int, np.ndarray] | None = None,
) -> Calibration:
    """Find a setting for each k of ``kinds``, which has the kind of each of its queries.

    Where the target is out of reach, the setting comes close to the best recall that there is. The
    later levels, which have fewer queries to go by, never take less than the first or than a
    smaller one. If some queries have been left out, ``unasked`` has their share of each kind, for
    each k that is to allow for chance at all.
    """
    schedule: Schedule = {}
    outcomes = []
    for k in track(list(kinds), "calibrating", may_end_early=True):
        tunables = dict(tunables_for(k))
        if schedule:
            start = schedule[max((level for level in schedule if level < k), default=min(schedule))]
            for name, tunable in tunables.items():
                minimum = min(max(start[name], tunable.minimum), tunable.maximum)
                tunables[name] = tunable._replace(minimum=minimum, resolution=tunable.resolution**3)
        trials = _Trials(k, kinds[k], tunables, measure, 0.0 if unasked is None else unasked.get(k))
        schedule[k] = trials.cheapest(target)
        outcomes.append(trials.recall(schedule[k]))
    mean, _, hoped = outcomes[0]
    room = {k: outcome.assured - target for k, outcome in zip(kinds, outcomes, strict=True)}
    return Calibration(dict(sorted(schedule.items())), mean, bool((hoped >= target).all()), room)


def highest_target(recalls: np.ndarray, kinds: np.ndarray) -> float:
    """Return the highest target that queries with these recalls can be said to meet."""
    return float(_summary(recalls, kinds).hoped.min())


def widened(name: str, value: int, factor: float) -> float:
    """Return the value of a parameter that takes this many times the effort."""
    return float(value * (factor**_MARGIN_POWER if name == MARGIN else factor))


def setting_at(schedule: Schedule, k: int) -> Setting:
    """Return the setting for any k. Its values may be past their parameters' ends.

    On logarithmic axes each curve bends upwards towards the slope at which effort grows as k,
    so a chord lies above it, and so does that slope beyond the last point.
    """
    if k in schedule or not schedule:
        return schedule.get(k, {})
    levels = list(schedule)
    place = bisect.bisect(levels, k)
    below = levels[place - 1]
    if place == len(levels):
        return {
            name: math.ceil(widened(name, value, k / below))
            for name, value in schedule[below].items()
        }
    above = schedule[levels[place]]
    share = math.log(k / below) / math.log(levels[place] / below)
    return {
        name: math.ceil(value * (above[name] / value) ** share)
        for name, value in schedule[below].items()
    }


class _Recall(NamedTuple):
    """Each has a figure for every kind of query."""

    mean: list[float]
    assured: np.ndarray
    """The highest target that further queries can be trusted to meet."""
    hoped: np.ndarray
    """The same, with no allowance for chance."""


def _summary(
    recalls: np.ndarray, kinds: np.ndarray, unasked: np.ndarray | float | None = 0.0
) -> _Recall:
    """A short sample may hide rare failures, so its error counts up to one that it has not met."""
    counts = np.bincount(kinds)
    mean = np.bincount(kinds, recalls) / counts
    squares = np.bincount(kinds, np.square(recalls - mean[kinds]))
    error = np.zeros(len(mean)) if unasked is None else np.sqrt(squares + unasked) / counts
    assured = mean + _UNLIKE_SHORTFALL - _UNLIKE_STANDARD_ERRORS * error
    assured[0] = mean[0] + min(_SHORTFALL - _STANDARD_ERRORS * error[0], 0)
    return _Recall(mean.tolist(), assured, mean + _UNLIKE_SHORTFALL * (np.arange(len(mean)) > 0))


def _within(goals: np.ndarray, best: np.ndarray) -> np.ndarray:
    """Lower the goals that are out of reach."""
    return np.where(best >= goals, goals, best - _NEAR_BEST)


class _Trials:
    """The settings that have been tried for one k."""

    def __init__(
        self,
        k: int,
        kinds: np.ndarray,
        tunables: Mapping[str, Tunable],
        measure: Measure,
        unasked: np.ndarray | float | None,
    ) -> None:
        self._k, self._kinds, self._tunables, self._measure = k, kinds, tunables, measure
        self._unasked = unasked
        self._tried: dict[tuple[int, ...], tuple[np.ndarray, _Recall]] = {}

    def recall(self, setting: Setting) -> _Recall:
        """A query is not asked again if a lower and a higher setting gave it the same recall."""
        key = tuple(setting.values())
        if key not in self._tried:
            low, high = np.full(len(self._kinds), -1.0), np.ones(len(self._kinds))
            for other, (recalls, _) in self._tried.items():
                if all(theirs <= ours for theirs, ours in zip(other, key, strict=True)):
                    np.maximum(low, recalls, out=low)
                elif all(theirs >= ours for theirs, ours in zip(other, key, strict=True)):
                    np.minimum(high, recalls, out=high)
            if len(places := np.flatnonzero(low != high)):
                low[places] = self._measure(self._k, setting, places)
            self._tried[key] = low, _summary(low, self._kinds, self._unasked)
        return self._tried[key][1]

    def cheapest(self, target: float) -> Setting:
        """Return a setting at which every kind reaches the target, or else nearly its best."""
        setting = {
            name: max(tunable.minimum, tunable.guess) for name, tunable in self._tunables.items()
        }
        goals = np.full(self._kinds.max() + 1, target)
        late = [name for name, tunable in self._tunables.items() if tunable.for_kinds]
        early = goals.copy()
        early[[kind for name in late for kind in self._tunables[name].for_kinds]] = -math.inf
        setting = self._settled(setting, [name for name in setting if name not in late], early)
        return self._settled(setting, late, goals)

    def _settled(self, start: Setting, names: list[str], goals: np.ndarray) -> Setting:
        """Raise some parameters until the goals are met, then lower each as far as they hold."""
        path = [start]
        ends = {name: each.maximum for name, each in self._tunables.items() if each.has_ceiling}
        while not self._meets(path[-1], goals) and (wider := self._widened(path[-1], names)):
            path.append(wider)
            if ends and not self._meets(wider, goals):
                goals = _within(goals, self.recall(wider | ends).assured)
        goals = _within(goals, np.max([self.recall(setting).assured for setting in path], axis=0))
        setting = next((each for each in path if self._meets(each, goals)), path[-1])
        for name in sorted(names, key=lambda name: -setting[name] * self._tunables[name].cost):
            setting = self._trimmed(setting, name, goals)
        generous = [name for name in names if self._tunables[name].generous]
        for name in generous:
            tunable = self._tunables[name]
            setting = setting | {name: min(2 * setting[name] - tunable.minimum, tunable.maximum)}
        for name in names:
            if generous and name not in generous:
                setting = self._trimmed(setting, name, goals, self._tunables[name].resolution)
        return setting

    def _meets(self, setting: Setting, goals: np.ndarray) -> bool:
        return bool((self.recall(setting).assured >= goals).all())

    def _widened(self, setting: Setting, names: list[str]) -> Setting | None:
        """Double the parameter that gains the most recall for its cost, or all if none gains."""
        doubled = {
            name: min(2 * setting[name], self._tunables[name].maximum)
            for name in names
            if setting[name] < self._tunables[name].maximum
        }
        if len(doubled) < 2:
            return setting | doubled if doubled else None

        def gain(name: str) -> float:
            after, before = self.recall(setting | {name: doubled[name]}), self.recall(setting)
            more = sum(after.mean) - sum(before.mean)
            return more / ((doubled[name] - setting[name]) * self._tunables[name].cost)

        name = max(doubled, key=gain)
        return setting | ({name: doubled[name]} if gain(name) > 0 else doubled)

    def _trimmed(self, setting: Setting, name: str, goals: np.ndarray, step: float = 2) -> Setting:
        """Divide a parameter by a growing ``step`` while the goals hold, and then bisect."""
        tunable = self._tunables[name]
        short, enough = tunable.minimum - 1, setting[name]
        while enough > max(short + 1, short * tunable.resolution):
            value, step = int(enough / step), min(step**2, 2)
            value = value if value > short else (short + enough) // 2
            if self._meets(setting | {name: value}, goals):
                enough = value
            else:
                short = value
        return setting | {name: enough}
