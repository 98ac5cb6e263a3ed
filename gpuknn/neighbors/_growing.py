"""How an approximate index takes rows in and drops them, and keeps its recall as it does."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from sklearn.utils import check_random_state

from .._algorithms.calibration import setting_at
from .._algorithms.joined import JoinedRows
from .._algorithms.recall import find_truths
from .._algorithms.sampling import Split, gather
from .._algorithms.upkeep import History, falls_short
from .._backends.protocol import Backend
from ._index import BaseIndex, warn

_MOST_JUDGED_K = 32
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
        old, n_rows = self._fitted, len(rows)
        random_state, drops_rows = check_random_state(self.random_state), kept is not None
        history = old.history._replace(
            n_trained=old.history.n_trained or old.n_slots,
            n_calibrated=old.history.n_calibrated or old.n_slots,
        )
        is_outgrown = history.is_outgrown(n_rows, self._outgrown_at)
        if old.vectors is not None and (
            is_outgrown or n_new == n_rows or not self._can_extend(n_rows, drops_rows)
        ):
            history = self._rebuild(backend, rows, history, random_state)
        else:
            self._extend(backend, rows, kept, n_new, random_state)
            if drops_rows or history.is_stale(n_rows):
                self._held_out = self._fit_as_queries(Split(n_rows, random_state).held_out())
            if old.vectors is None:
                history = self._watch_codes(backend, rows, n_new, history, random_state)
            elif self._loses_new_rows(backend, n_new, history, random_state):
                history = self._rebuild(backend, rows, history, random_state)
                history = self._make_up_for_new_rows(n_new, history, random_state)
            if history.is_stale(n_rows) or (drops_rows and history.n_calibrated != n_rows):
                history = self._recalibrate(history)
        self._fitted.history = history

    def _rebuild(
        self,
        backend: Backend,
        rows: JoinedRows,
        history: History,
        random_state: np.random.RandomState,
    ) -> History:
        old, split = self._fitted, Split(len(rows), random_state)
        self._build(backend, rows, old.metric, old.origin, old.store, split, random_state)
        self._fitted.dtype = old.dtype
        self._held_out = self._fit_as_queries(split.held_out())
        return self._recalibrate(history._replace(n_trained=len(rows), excused=0.0))

    def _recalibrate(self, history: History) -> History:
        """Find the settings for the present rows, or else carry the last ones over to them."""
        vectors, n_rows = self._fitted.vectors, self._fitted.n_slots
        if vectors is not None and getattr(self, self._recall_knob) == "auto":
            self._calibrate_on_rows(vectors, self._held_out, history.target)
            self._raise_settings({k: history.floor_at(k, n_rows) for k in self._schedule})
        elif self._schedule:
            if not history.floor:
                history = history._replace(floor=self._schedule, n_floor=history.n_calibrated)
            self._schedule = {
                k: setting | history.floor_at(k, n_rows) for k, setting in self._schedule.items()
            }
        return history._replace(n_calibrated=n_rows)

    def _raise_settings(self, least: dict[int, dict[str, int]]) -> None:
        self._schedule = {
            k: {name: max(value, setting_at(least, k).get(name, 0)) for name, value in old.items()}
            for k, old in self._schedule.items()
        }

    def _loses_new_rows(
        self, backend: Backend, n_new: int, history: History, random_state: np.random.RandomState
    ) -> bool:
        """Whether queries like the newest rows have clearly less recall than the others."""
        vectors, n_rows = self._fitted.vectors, self._fitted.n_slots
        assert vectors is not None
        if not n_new:
            return False
        if self._awaits_calibration():
            self._calibrate_on_rows(vectors, self._held_out, history.target)
        # A cluster may arrive in many small parts, so this looks among all the recent rows.
        recent = vectors[min(n_rows - n_new, history.n_calibrated) :]
        if self._screen(backend, recent, n_new, random_state).mean() >= _SURELY_FOUND:
            return False
        new, old = self._recalls_of_new_and_old(n_new, random_state)
        return falls_short(new + history.excused, old)

    def _make_up_for_new_rows(
        self, n_new: int, history: History, random_state: np.random.RandomState
    ) -> History:
        """After training on them, calibrate for the newest rows if they are still harder."""
        new, old = self._recalls_of_new_and_old(n_new, random_state)
        if not falls_short(new, old):
            return history
        if getattr(self, self._recall_knob) == "auto":
            usual, sample = self._schedule, self._sample_of_newest(n_new, random_state)
            self._calibrate_on_rows(self._fitted.vectors, sample, history.target)
            self._raise_settings(usual)
            history = history._replace(floor=self._schedule, n_floor=self._fitted.n_slots)
            new, old = self._recalls_of_new_and_old(n_new, random_state)
        else:
            warn(
                f"{type(self).__name__} finds {new.mean():.3f} of the neighbours of the rows that "
                f"were added, and {old.mean():.3f} of the others', though it has been built again "
                f"with them. {self._advice()}"
            )
        return history._replace(excused=max(0.0, float(old.mean() - new.mean())))

    def _watch_codes(
        self,
        backend: Backend,
        rows: JoinedRows,
        n_new: int,
        history: History,
        random_state: np.random.RandomState,
    ) -> History:
        """Warn where an index with its vectors would be trained again."""
        n_rows = len(rows)
        remedy = (
            "store_vectors=None keeps no rows to train on again. Fit again on all the rows, or "
            "with store_vectors='host', which retrains by itself."
        )
        if n_rows > history.n_trained and history.is_outgrown(n_rows, self._outgrown_at):
            warn(
                f"{type(self).__name__} has grown to {n_rows} rows from the {history.n_trained} "
                f"that its lists and codebooks suited, which may cost speed and recall. {remedy}"
            )
            return history._replace(n_trained=n_rows)
        if not n_new or self._awaits_calibration():
            return history
        recalls = self._screen(backend, rows.last(n_new), n_new, random_state)
        # Unmeasured recall may be low by design, but then few of the missed rows would be new.
        usual = (
            min(self.target_recall, 1 - n_new / n_rows) if self.recall_ is None else self.recall_
        )
        if falls_short(recalls, usual):
            warn(
                f"The rows that were added do not fit the codebooks: {type(self).__name__} finds "
                f"at most {recalls.mean():.3f} of their neighbours. {remedy}"
            )
        return history

    def _screen(
        self,
        backend: Backend,
        recent: JoinedRows | np.ndarray,
        n_new: int,
        random_state: np.random.RandomState,
    ) -> np.ndarray:
        """Return the most recall that some of the newest rows can have as queries.

        It counts the ``recent`` rows that an answer misses, which is quick, and is all that it
        misses if those lie apart from the others.
        """
        fitted, count = self._fitted, recent.shape[0]
        k, first = min(int(self.n_neighbors), _MOST_JUDGED_K, count - 1), fitted.n_slots - count
        if not k:
            return np.ones(1)
        own = self._sample_of_newest(n_new, random_state)[:_SCREENED_ROWS]
        if fitted.vectors is None:
            queries = gather(backend, recent, own - first, fitted.dtype)
        else:
            queries = self._rows_as_queries(backend, fitted.vectors, own, fitted.dtype)
        counts = {k: len(own)}
        truths = find_truths(
            backend, recent, recent.dtype, fitted.metric, queries, own - first, counts
        )
        distances, slots = self._trial(queries, own, k, setting_at(self._schedule, k))
        return 1 - truths[k].misses(distances, slots - first) / k

    def _recalls_of_new_and_old(
        self, n_new: int, random_state: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        vectors, n_rows = self._fitted.vectors, self._fitted.n_slots
        new, n_old = self._sample_of_newest(n_new, random_state), n_rows - n_new
        old = self._fit_as_queries(Split(n_old, random_state).walk(min(n_old, _JUDGED_ROWS)))
        own, k = np.concatenate([new, old]), min(int(self.n_neighbors), _MOST_JUDGED_K, n_rows - 1)
        counts, dtype = {k: len(own)}, self._fitted.dtype
        measure = self._measurer(vectors, vectors, own, dtype, counts, are_rows=True)
        recalls = measure(k, setting_at(self._schedule, k))
        return recalls[: len(new)], recalls[len(new) :]

    def _sample_of_newest(self, n_new: int, random_state: np.random.RandomState) -> np.ndarray:
        places = Split(n_new, random_state).walk(min(n_new, _JUDGED_ROWS))
        return self._fit_as_queries(places + (self._fitted.n_slots - n_new))
