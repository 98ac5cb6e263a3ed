"""How an approximate index takes rows in and drops them, and keeps its recall as it does."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from sklearn.utils import check_random_state

from .._core.device.backend import Backend
from .._core.rows.joined import JoinedRows
from .._core.rows.sampling import RowSampler, gather
from .._engines.index import (
    MARGIN,
    Exam,
    History,
    Questions,
    Setting,
    ask,
    falls_short,
    find_truths,
    setting_at,
)
from ._index import BaseIndex
from ._warnings import warn

_MAX_JUDGED_K = 32
_SCREENED_ROWS = 256
_JUDGED_ROWS = 1000
_SURELY_FOUND = 0.98
"""If a screening finds this share of the neighbours, the new rows cannot have lost much."""


class GrowingIndex(BaseIndex):
    """An index that extends its structure while that suits the rows, and otherwise builds anew."""

    _outgrown_at: ClassVar[float]
    """The factor by which the rows may grow or shrink before it is built anew."""

    @abstractmethod
    def _can_extend(self, n_rows: int, drops_rows: bool) -> bool:
        """Whether the structure can be changed to hold this many rows as a build would."""

    @abstractmethod
    def _extend(
        self,
        backend: Backend,
        rows: JoinedRows,
        kept: np.ndarray | None,
        n_new: int,
        random_state: np.random.RandomState,
    ) -> None:
        """As `_restructure`, with no training."""

    def _restructure(
        self, backend: Backend, rows: JoinedRows, kept: np.ndarray | None, n_new: int
    ) -> None:
        self._check_parameters()
        self._check_search_parameters()
        n_rows, history = len(rows), self._counted_history()
        random_state, drops_rows = check_random_state(self.random_state), kept is not None
        is_outgrown = history.is_outgrown(n_rows, self._outgrown_at)
        is_all_new = n_new == n_rows or rows.dtype != self._fitted.stored_dtype
        if is_outgrown or is_all_new or not self._can_extend(n_rows, drops_rows):
            self._rebuild(backend, rows, history, random_state)
            return
        self._extend_and_sample(backend, rows, kept, n_new, history, random_state)
        if n_new and self._loses_new_rows(backend, n_new, random_state):
            self._rebuild(backend, rows, history, random_state)
            self._make_up_for_new_rows(backend, n_new, random_state)
        elif drops_rows or history.is_stale(n_rows):
            self._recalibrate(history)

    def _counted_history(self) -> History:
        history, n_slots = self._present_history(), self._fitted.n_slots
        return history._replace(
            n_trained=history.n_trained or n_slots, n_calibrated=history.n_calibrated or n_slots
        )

    def _extend_and_sample(
        self,
        backend: Backend,
        rows: JoinedRows,
        kept: np.ndarray | None,
        n_new: int,
        history: History,
        random_state: np.random.RandomState,
    ) -> None:
        """Extend, and hold out other rows if the present ones no longer stand for them all."""
        self._extend(backend, rows, kept, n_new, random_state)
        self._fitted.history = history
        if kept is not None or history.is_stale(len(rows)):
            self._held_out = self._fit_as_queries(RowSampler(len(rows), random_state).held_out())

    def _rebuild(
        self,
        backend: Backend,
        rows: JoinedRows,
        history: History,
        random_state: np.random.RandomState,
    ) -> None:
        old, sampler = self._fitted, RowSampler(len(rows), random_state)
        self._build(backend, rows, old.metric, old.origin, old.store, sampler, random_state)
        self._fitted.dtype = old.dtype
        self._held_out = self._fit_as_queries(sampler.held_out())
        self._recalibrate(history._replace(n_trained=len(rows), excused=0.0))

    def _recalibrate(self, history: History) -> None:
        """Find the settings for the present rows, or else carry the last ones over to them."""
        n_rows = self._fitted.n_slots
        if self._is_automatic() and self._fitted.vectors is not None:
            self._calibrate(self._fitted.vectors, history._replace(n_calibrated=n_rows))
            return
        if self._schedule and not history.floor:
            history = history._replace(floor=self._schedule, n_floor=history.n_calibrated)
        self._schedule, self._recall = history.raised(self._schedule, n_rows), None
        if not self._is_automatic():
            self._tuned_for = None
        self._fitted.history = history._replace(n_calibrated=n_rows)

    def _loses_new_rows(
        self, backend: Backend, n_new: int, random_state: np.random.RandomState
    ) -> bool:
        """Whether the usual effort finds clearly less for the newest rows than for the others.

        A margin would make up for that, but in time that training on them saves.
        """
        if self._awaits_calibration():
            self._calibrate(self._fitted.vectors, self._fitted.history)
        if self._screen(backend, n_new, random_state).mean() >= _SURELY_FOUND:
            return False
        new, old = self._recalls_of_new_and_old(backend, n_new, random_state)
        return falls_short(new + self._fitted.history.excused, old)

    def _make_up_for_new_rows(
        self, backend: Backend, n_new: int, random_state: np.random.RandomState
    ) -> None:
        """After training on them, calibrate for the newest rows if they are still harder."""
        new, old = self._recalls_of_new_and_old(backend, n_new, random_state)
        if not falls_short(new, old):
            return
        history = self._fitted.history._replace(excused=float(old.mean() - new.mean()))
        if self._is_automatic():
            usual = history._replace(floor=self._schedule, n_floor=self._fitted.n_slots)
            self._calibrate(
                self._fitted.vectors, usual, self._sample_of_newest(n_new, random_state)
            )
            history = usual._replace(floor=self._schedule)
        else:
            warn(
                f"{type(self).__name__} finds {new.mean():.3f} of the neighbours of the rows that "
                f"were added, and {old.mean():.3f} of the others', though it has been built again "
                f"with them. {self._advice()}"
            )
        self._fitted.history = history

    def _screen(
        self, backend: Backend, n_new: int, random_state: np.random.RandomState
    ) -> np.ndarray:
        """Return the highest recall that some of the newest rows can have as queries.

        It counts the recent rows that an answer misses, which is quick, and is all that it misses
        if those lie apart from the others. A cluster may arrive in many small parts, so it looks
        among all that have come since the last calibration.
        """
        fitted = self._fitted
        assert fitted.vectors is not None
        first = min(fitted.n_slots - n_new, fitted.history.n_calibrated)
        recent = fitted.vectors[first:]
        if not (k := min(int(self.n_neighbors), _MAX_JUDGED_K, len(recent) - 1)):
            return np.ones(1)
        own = self._sample_of_newest(n_new, random_state)[:_SCREENED_ROWS]
        queries, counts = gather(backend, fitted.vectors, own, fitted.dtype), {k: len(own)}
        truths = find_truths(
            backend, recent, recent.dtype, fitted.metric, queries, own - first, counts
        )
        found = ask(self._trial, queries, k, self._usual_setting(k), own, self._hides_own_row)
        if found.distances is None:
            return np.zeros(1)
        recalls = 1 - truths[k].misses(found.distances, found.indices - first) / k
        return recalls if found.passed_on is None else np.where(found.passed_on, 1, recalls)

    def _recalls_of_new_and_old(
        self, backend: Backend, n_new: int, random_state: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        fitted = self._fitted
        vectors, n_old = fitted.vectors, fitted.n_slots - n_new
        assert vectors is not None
        new = self._sample_of_newest(n_new, random_state)
        old = self._fit_as_queries(RowSampler(n_old, random_state).draw(min(n_old, _JUDGED_ROWS)))
        own = np.concatenate([new, old])
        k = min(int(self.n_neighbors), _MAX_JUDGED_K, fitted.n_slots - 1)
        rows = backend.to_numpy(gather(backend, vectors, own, fitted.dtype))
        questions, dtypes = (
            [Questions(rows, own, self._hides_own_row)],
            (vectors.dtype, fitted.dtype),
        )
        exam = Exam(backend, vectors, dtypes, fitted.metric, questions, {k: len(own)})
        recalls = exam.recalls(self._trial, k, self._usual_setting(k), np.arange(len(own)))
        return recalls[: len(new)], recalls[len(new) :]

    def _usual_setting(self, k: int) -> Setting:
        """Return the setting that gives every query the usual effort."""
        tuned = setting_at(self._schedule, k)
        return {name: value for name, value in tuned.items() if name != MARGIN}

    def _sample_of_newest(self, n_new: int, random_state: np.random.RandomState) -> np.ndarray:
        places = RowSampler(n_new, random_state).draw(min(n_new, _JUDGED_ROWS))
        return self._fit_as_queries(places + (self._fitted.n_slots - n_new))
