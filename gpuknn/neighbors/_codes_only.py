"""How an inverted file keeps its recall when it has nothing but codes to search."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._core.device.backend import Backend
from .._core.rows.joined import JoinedRows
from .._core.rows.sampling import RowSampler, gather
from .._core.rows.validation import unchanged_on_failure
from .._engines.codes import Layout
from .._engines.index import MARGIN, Exam, History, highest_target, make_stand_ins, tunable_margin
from .._engines.ivf import CodeErrors, measure_code_errors
from .._engines.updates import Changes, Slots
from ._ivf import BaseIVF
from ._updates import NewRows
from ._warnings import warn

_EVERY_LIST = {MARGIN: tunable_margin(0).maximum}
_EXHAUSTIVE_QUERIES = 2000
_CODES_SHARE = 0.7
"""Of the recall that a target gives up. The rest is for the lists that are not probed."""
_MAX_PROBE_RECALL = 0.997
_MIN_LOSS = 0.005

_JUDGED_ROWS = 256
_HARMLESS_RATIO = 1.3
"""Of the codes' errors for new rows to those for the old."""
_CROWDING_POWER = 1 / 4
"""More rows of the same kind are closer together, by up to about this power of the growth."""
_RETRAINED_SHARE = 1 / 4
"""The new rows for each old one that are worth encoding the old ones a second time."""
_RETRAINING_LOSS = 0.01
_MIN_EXAMINED_ROWS, _EXAMINED_ROWS = 100, 1000


class _MisfitError(Exception):
    """The new rows cannot be encoded without losing recall."""


class CodesOnlyMixin(BaseIVF):
    """With ``store_vectors=None``, sizes the codes for the target, and encodes only rows that they
    suit. Other rows wait in the tail, whole, until codes can be trained for them."""

    @abstractmethod
    def _code_size(self) -> int:
        """Return the value of the parameter that sizes the codes."""

    @abstractmethod
    def _sizes_codes(self) -> bool:
        """Whether that is left to the index, and it has another value to try."""

    @abstractmethod
    def _resized_layout(self, losses: Mapping[int, float]) -> Layout | None:
        """Return the codes to try next, or None to keep the present ones.

        Each size that has been tried has the recall that it loses, over what it may lose.
        """

    def _finish_fit(self, X: Any, sampler: RowSampler, random_state: np.random.RandomState) -> None:
        if self._fitted.vectors is not None:
            return super()._finish_fit(X, sampler, random_state)
        backend, history = self._fitted.placed(self._backend_after_pickle)[0], History()
        if self._is_automatic() or self._sizes_codes():
            exam = self._exam(X, self._held_out, self._levels())
            recall = self._size_codes(backend, X, [exam], 1.0, sampler, random_state)
            history = history._replace(code_recall=recall)
        errors = self._errors(backend, X, self._held_out)
        self._fitted.history = history = history._replace(code_errors=errors.means())
        if self._is_automatic():
            schedule, recall = self._calibration(exam, float(self.target_recall))
            self._adopt(schedule, recall, history)

    def _size_codes(
        self,
        backend: Backend,
        X: Any,
        exams: list[Exam],
        before: float,
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> float:
        """Size the codes for the target, and return the highest target that they allow.

        ``before`` is the highest that ``X`` itself allows, if it has been decoded.
        """

        def highest(exam: Exam) -> float:
            k, kinds = next(iter(exam.kinds.items()))
            kinds = kinds[:_EXHAUSTIVE_QUERIES]
            recalls = exam.recalls(self._trial, k, _EVERY_LIST, np.arange(len(kinds)))
            # Errors are independent, and each loses recall in proportion to its size.
            return max(0.0, 1 - math.hypot(1 - before, 1 - highest_target(recalls, kinds)))

        losses: dict[int, float] = {}
        while True:
            recall = min(map(highest, exams))
            losses[self._code_size()] = (1 - recall) / self._allowed_code_loss()
            if not self._sizes_codes() or (layout := self._resized_layout(losses)) is None:
                return recall
            metric, origin = self._fitted.metric, self._fitted.origin
            del self._fitted  # Its memory may be needed.
            self._build_lists(backend, X, metric, origin, None, layout, sampler, random_state)

    def _allowed_code_loss(self) -> float:
        return max(_CODES_SHARE * (1 - float(self.target_recall)), 1e-9)

    def _errors(
        self, backend: Backend, X: Any, slots: np.ndarray, new: JoinedRows | None = None
    ) -> CodeErrors:
        fitted = self._fitted
        sample = backend.to_numpy(gather(backend, X, slots[:_JUDGED_ROWS], fitted.dtype))
        return measure_code_errors(backend, fitted.quantiser, fitted.lists, sample, new)

    def _calibrate(self, X: Any, history: History, slots: np.ndarray | None = None) -> None:
        """Without rows, calibrate on the decoded ones, which shows what the probes alone lose."""
        if X is not None:
            return super()._calibrate(X, history, slots)
        target, maximum = float(self.target_recall), history.code_recall
        if 0 < maximum < target:
            warn(
                f"{type(self).__name__} cannot reach target_recall={target}: its codes allow "
                f"{maximum:.3f}. Fit again, with that target or with store_vectors='host'."
            )
        exam = self._exam(self._fitted.source(), self._held_out, self._levels())
        share = min(target / maximum if maximum else 1, _MAX_PROBE_RECALL)
        schedule, recall = self._calibration(exam, share, warns=False)
        self._adopt(schedule, maximum * recall or None, history._replace(floor=None, n_floor=0))

    def _absorb(self, backend: Backend, new: NewRows | None = None, *, reclaim: bool) -> None:
        fitted = self._fitted
        if fitted.vectors is not None:
            return super()._absorb(backend, new, reclaim=reclaim)
        main, recent, _ = fitted.all_changes()
        count = recent.count + (0 if new is None else len(new.rows))
        drops_rows = reclaim and main.is_worth_reclaiming
        # Rows that were refused are judged again once as many more have come, or enough to train.
        refused, enough = fitted.history.n_refused, _RETRAINED_SHARE * main.count
        if count >= 2 * refused or refused < enough <= count or drops_rows:
            try:
                with unchanged_on_failure(self):
                    return super()._absorb(backend, new, reclaim=reclaim)
            except _MisfitError:
                self._fitted = fitted.replaced(history=fitted.history._replace(n_refused=count))
        if new is not None:
            self._keep_in_tail(backend, new.rows, new.keys)
        if (changes := self._fitted.all_changes()).recent.is_worth_reclaiming:
            changes, history = changes.with_live_tail(backend), self._fitted.history
            history = history._replace(n_refused=min(history.n_refused, changes.recent.count))
            self._fitted = self._fitted.replaced(changes=changes, history=history)
        if drops_rows:
            main, recent, tail = self._fitted.all_changes()
            self._fitted = self._fitted.replaced(changes=Changes(main, Slots(0, recent.first)))
            super()._absorb(backend, reclaim=True)
            self._fitted.changes = Changes(self._fitted.all_changes().main, recent, tail)

    def _restructure(
        self, backend: Backend, rows: JoinedRows, kept: np.ndarray | None, n_new: int
    ) -> None:
        if self._fitted.vectors is not None:
            return super()._restructure(backend, rows, kept, n_new)
        self._check_parameters()
        self._check_search_parameters()
        history, random_state = self._counted_history(), check_random_state(self.random_state)
        if n_new:
            growth = len(rows) / self._fitted.n_slots
            judged = self._judged(backend, rows.last(n_new), growth, history, random_state)
            if judged is None:
                return self._retrain(backend, rows, n_new, history, random_state)
            if judged.code_recall != history.code_recall:
                self._tuned_for = None
            history = judged._replace(n_refused=0)
        n_rows = len(rows)
        if n_rows > history.n_trained and history.is_outgrown(n_rows, self._outgrown_at):
            warn(
                f"{type(self).__name__} has grown to {n_rows} rows from the {history.n_trained} "
                "that its lists were made for, which slows its searches. Fit again on all the "
                "rows, or with store_vectors='host', which trains again by itself."
            )
            history = history._replace(n_trained=n_rows)
        self._extend_and_sample(backend, rows, kept, n_new, history, random_state)
        if self._awaits_calibration():
            self._calibrate(None, history._replace(n_calibrated=n_rows))
        elif kept is not None or history.is_stale(n_rows):
            self._recalibrate(history)

    def _judged(
        self,
        backend: Backend,
        new: JoinedRows,
        growth: float,
        history: History,
        random_state: np.random.RandomState,
    ) -> History | None:
        """Return the history with which these rows may be encoded, or None if they may not."""
        fitted = self._fitted
        if (usual := history.code_errors) is None:  # Format 1 lacks them.
            rows = backend.to_numpy(gather(backend, fitted.source(), self._held_out, fitted.dtype))
            sample = make_stand_ins(backend, rows, fitted.metric, _JUDGED_ROWS)[0]
            usual = measure_code_errors(backend, fitted.quantiser, fitted.lists, sample).means()
        usual = usual[0], usual[1] * max(growth, 1) ** _CROWDING_POWER
        counts = {len(new), min(history.n_refused, len(new)) or len(new)}
        samples = (
            RowSampler(count, random_state).draw(min(count, _JUDGED_ROWS)) for count in counts
        )
        measured = [self._errors(backend, new, slots, new) for slots in samples]
        errors = max(measured, key=lambda each: each.ratio_to(usual))
        if (ratio := errors.ratio_to(usual)) <= _HARMLESS_RATIO:
            return history._replace(code_errors=usual)
        recall = 1 - max(ratio * max(1 - history.code_recall, _MIN_LOSS), errors.means()[1])
        if 1 - recall > self._allowed_code_loss():
            return None
        return history._replace(code_errors=errors.means(), code_recall=recall)

    def _retrain(
        self,
        backend: Backend,
        rows: JoinedRows,
        n_new: int,
        history: History,
        random_state: np.random.RandomState,
    ) -> None:
        """Build anew on the decoded rows and the new ones, or raise `_MisfitError`."""
        old, n_old = self._fitted, len(rows) - n_new
        if n_new < _RETRAINED_SHARE * n_old:
            raise _MisfitError
        sampler = RowSampler(len(rows), random_state)
        layout = self._layout(self._count_lists(len(rows)), rows.shape[1], None)
        layout = layout._replace(parts=max(layout.parts, old.quantiser.space.parts))
        self._build_lists(
            backend, rows, old.metric, old.origin, None, layout, sampler, random_state
        )
        self._held_out = sampler.held_out()
        parts = [
            first + RowSampler(count, random_state).draw(min(count, _EXAMINED_ROWS))
            for first, count in ((0, n_old), (n_old, n_new))
            if count >= _MIN_EXAMINED_ROWS or first + count == len(rows)
        ]
        first_level = dict([next(iter(self._levels().items()))])
        exams = [self._exam(rows, part, first_level) for part in parts]
        before = (history.code_recall or float(self.target_recall)) if n_old else 1.0
        recall = self._size_codes(backend, rows, exams, before, sampler, random_state)
        if n_old and recall < min(self.target_recall, before - _RETRAINING_LOSS):
            warn(
                f"{type(self).__name__} keeps {n_new} added rows uncompressed, which takes more "
                "memory, since no codes suit both them and the older rows. Give them an index of "
                "their own, or fit with store_vectors='host'."
            )
            raise _MisfitError
        self._fitted.dtype, errors = old.dtype, self._errors(backend, rows, parts[-1]).means()
        self._fitted.history = History(len(rows), len(rows), code_recall=recall, code_errors=errors)
        self._schedule, self._tuned_for, self._recall = {}, None, None
        if self._is_automatic():
            self._calibrate(None, self._fitted.history)
