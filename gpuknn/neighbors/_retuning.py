"""Settings that only some calls need, which the first of those calibrates and the others reuse."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Self, TypeVar, cast

import numpy as np

from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.types import Array
from .._engines.index import Answered, History, Schedule, Setting, calibrate, setting_at
from .._engines.updates import FIRST_DEPTH
from ._tuning import TuningMixin

T = TypeVar("T")

_MAX_KEPT = 16
_MAX_QUERIES = 600
_OWN_ROOM = 2
"""The rows that a search adds if it may drop the query's own."""


def _longest(k: int) -> int:
    """Return the length of the answers whose last ``k`` rows are calibrated for."""
    return k + max(FIRST_DEPTH, 4 * k)


class RetuningMixin(TuningMixin):
    """Gives copies of an index that have other settings, and share all else."""

    def _aiming_at(self, target: float) -> Self:
        """Return one that is calibrated for another target."""
        self._check_search_parameters()
        if not self._is_automatic():
            name = self._effort_parameter
            raise ValueError(
                f"target_recall needs {name}='auto', but this index has {name}="
                f"{getattr(self, name)}, which fixes its effort."
            )
        fitted = self._fitted
        if (
            target == (fitted.history.target or self.target_recall)
            and not self._awaits_calibration()
        ):
            return self
        twin = copy.copy(self)
        twin.target_recall = target

        def find() -> tuple[Schedule, History]:
            history = fitted.history._replace(target=None, floor=None, n_floor=0)
            twin._calibrate(fitted.vectors, history)
            return twin._schedule, twin._fitted.history

        schedule, history = self._once((self.n_neighbors, self._recall_parameters(twin)), find)
        twin._adopt(schedule, None, history)
        return twin

    def _for_last(self, k: int) -> Self:
        """Return one that meets the target on the last ``k`` rows of a longer answer.

        Those are what exclusions may leave, and a search misses more of them than of the first.
        """
        fitted = self._fitted
        level = min(_longest(k), fitted.n_slots - 1)
        if (
            level <= k
            or fitted.vectors is None
            or not self._has_margin(setting_at(self._schedule, k))
        ):
            return self
        target, twin = fitted.history.target or float(self.target_recall), copy.copy(self)
        key = k, target, self._recall_parameters(self)
        longest = self._once(key, lambda: self._calibrate_last(k, level, target))
        twin._schedule = {k: setting_at(self._schedule, k), level: longest}
        return twin

    def _is_too_deep(self, k: int, n: int) -> bool:
        """Whether only an exact search meets the target on the last ``k`` of ``n`` rows."""
        has_promise = self._fitted.vectors is not None and self._is_automatic()
        return has_promise and n > _longest(k) + _OWN_ROOM

    def _calibrate_last(self, k: int, level: int, target: float) -> Setting:
        backend = self._backend_for("kneighbors")
        n_before, count = level - k, min(max(self._levels().values()), _MAX_QUERIES)
        exam = self._exam(self._fitted.vectors, self._held_out, {level: count, n_before: count})

        def measure(_: int, setting: Setting, places: np.ndarray) -> np.ndarray:
            answers: dict[Hashable, Answered] = {}

            def trial(
                queries: Array, wanted: int, spare: int, tuned: Setting, hidden: np.ndarray | None
            ) -> Answered:
                """Give the first rows of one search for them all."""
                key = (
                    backend.to_numpy(queries).tobytes(),
                    spare,
                    None if hidden is None else hidden.tobytes(),
                )
                if key not in answers:
                    answers[key] = self._trial(queries, level, spare, tuned, hidden)
                (distances, indices, *rest), cut = answers[key], np.s_[:, : wanted + spare]
                return Answered(None if distances is None else distances[cut], indices[cut], *rest)

            n_found = level * exam.recalls(trial, level, setting, places)
            n_found -= n_before * exam.recalls(trial, n_before, setting, places)
            return n_found.round().clip(0, k) / k

        found = calibrate({level: exam.kinds[level]}, self._tunables, measure, target).schedule[
            level
        ]
        return self._completed(found, exam.efforts(self._trial, level, found))

    def _once(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return what depends on the structure and the ``key`` alone."""
        fitted, backend = self._fitted, self._backend_for("kneighbors")
        if (found := fitted.calibrations.get(key)) is None:
            with backend.scope(None), holding(fitted.device_bytes), Stage(type(self).__name__):
                found = find()
            for oldest in list(fitted.calibrations)[: 1 - _MAX_KEPT]:
                fitted.calibrations.pop(oldest, None)
            fitted.calibrations[key] = found
        return cast(T, found)
