"""How an approximate index finds the settings for its recall, and says what that is."""

from __future__ import annotations

import operator
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.types import Array, BadValueError
from .._core.rows.interchange import origin_of
from .._core.rows.sampling import MAX_HELD_OUT, RowSampler, gather
from .._core.rows.validation import check_rows, query_dtype, reworded, storage_dtype
from .._engines.index import (
    MARGIN,
    USUAL,
    Answered,
    Exam,
    History,
    Measure,
    Questions,
    Schedule,
    Setting,
    Tunable,
    distinct_places,
    make_stand_ins,
    others_for,
    plan_queries,
)
from ._updates import IndexMixin
from ._warnings import warn

_NEW_ROWS = 2
"""The kind of query, in an exam, that is the first of the `make_stand_ins`."""
_MAX_SEEN_ROWS = others_for(MAX_HELD_OUT)


def seen_rows(n_rows: int, count: int = _MAX_SEEN_ROWS) -> np.ndarray:
    """Return rows for an exam that training may have seen. Fewer are the first of more."""
    return RowSampler(n_rows, np.random.RandomState(0)).draw(min(count, n_rows))


class TuningMixin(IndexMixin):
    """``tune`` and ``recall_``, over the parameters of a subclass's search."""

    _effort_parameter: ClassVar[str]
    """The parameter whose ``"auto"`` gives searches a calibrated margin. In a setting, its name
    stands for the minimum effort that a query takes."""
    _recall_parameters: ClassVar[operator.attrgetter[tuple[Any, ...]]]
    """Gives those of an index that a calibration holds for, ``target_recall`` first."""
    _hides_own_row: ClassVar[bool] = False
    """Whether a search must not meet a row that stands in for a new query: see `Questions`."""

    n_neighbors: int
    target_recall: float

    _held_out: np.ndarray
    _schedule: Schedule
    _tuned_for: tuple[Any, ...] | None = None
    """The `_recall_parameters` that the schedule was found for."""
    _recall: tuple[int, float] | None = None
    """The ``n_neighbors`` that it was measured for, and the recall."""

    @abstractmethod
    def _check_parameters(self) -> None: ...

    @abstractmethod
    def _check_search_parameters(self) -> None: ...

    @abstractmethod
    def _tunables(self, k: int) -> dict[str, Tunable]:
        """Return the search parameters that are left to calibration."""

    @abstractmethod
    def _trial(
        self, queries: Array, k: int, spare: int, tuned: Setting, hidden: np.ndarray | None
    ) -> Answered:
        """See `Trial`. With a margin it makes one attempt, and counts the efforts."""

    @abstractmethod
    def _completed(self, found: Setting, efforts: np.ndarray) -> Setting:
        """Return a setting with a margin as searches take it, given what its queries took."""

    @property
    def recall_(self) -> float | None:
        """The recall of queries like the rows, or None if the present one is not known."""
        check_is_fitted(self)
        if self._recall is None or self._tuned_for != self._recall_parameters(self):
            return None
        k, recall = self._recall
        return recall if k == self.n_neighbors else None

    def tune(self, queries: Any, target_recall: float | None = None) -> Self:
        """Calibrate the search parameters that are ``"auto"`` again, on real queries.

        Such queries then reach the target itself, and any others still come near it. Explicit
        parameters are left as they are. This sets ``recall_``, and warns if the target is out of
        reach. It needs the stored vectors. When `add` or `remove` calibrates again, it keeps this
        target, and goes no lower than these settings.

        Parameters
        ----------
        queries : array-like of shape (n_queries, n_features)
            A thousand are enough, and at most 10,000 are used. With few, the settings err towards
            more recall.
        target_recall : float, default=None
            The share of the true ``n_neighbors`` nearest to find; by default, the constructor's.

        Returns
        -------
        self : object
        """
        check_is_fitted(self)
        self._check_parameters()
        self._check_search_parameters()
        target = self.target_recall if target_recall is None else target_recall
        rules.check_parameter("tune", "target_recall", target, rules.SHARE)
        backend, origin = self._backend_for("tune"), origin_of(queries)
        with (
            backend.scope(queries),
            holding(self._fitted.device_bytes),
            Stage(f"{type(self).__name__}.tune"),
        ):
            fitted = self._fitted
            if fitted.vectors is None:
                raise ValueError(
                    "tune needs the rows to measure recall against, and store_vectors=None kept "
                    "only their codes. Set target_recall, or fit with store_vectors='host'."
                )
            queries = check_rows(self, queries, origin, reset=False)
            dtype, counts = query_dtype(fitted.metric, queries, fitted), self._levels()
            # The queries may be sorted, and some measurements take only the first few.
            count = min(len(queries), max(counts.values()))
            order = RowSampler(len(queries), np.random.RandomState(0)).draw(count)
            asked = Questions(backend.to_numpy(gather(backend, queries, order, dtype)))
            try:
                exam = self._exam(fitted.vectors, self._held_out, counts, asked)
                schedule, recall = self._calibration(exam, float(target), is_asked=True)
            except BadValueError as error:
                raise reworded(
                    error, type(self).__name__, dtype, fitted.metric, X=queries
                ) from None
            history = fitted.history._replace(
                target=float(target), floor=schedule, n_floor=fitted.n_slots
            )
            self._adopt(schedule, recall, history)
        return self

    def _is_automatic(self) -> bool:
        return bool(getattr(self, self._effort_parameter) == "auto")

    def _awaits_calibration(self) -> bool:
        return self._is_automatic() and self._tuned_for != self._recall_parameters(self)

    def _has_margin(self, tuned: Setting) -> bool:
        return MARGIN in tuned and self._is_automatic()

    def _usual_effort(self, tuned: Setting) -> int | None:
        """Return the effort parameter, as it is for an ordinary query; None if not calibrated."""
        if not self._is_automatic():
            return int(getattr(self, self._effort_parameter))
        return tuned.get(USUAL, tuned.get(self._effort_parameter))

    def _present_history(self) -> History:
        """Return the history, less what `tune` found if another target has been set since."""
        history = self._fitted.history
        if self._tuned_for is None or self._tuned_for[0] == self.target_recall:
            return history
        return history._replace(target=None, floor=None, n_floor=0)

    def _calibrate_late(self) -> None:
        self._check_parameters()
        with self._fitted.updating, Stage(type(self).__name__):
            if self._awaits_calibration():
                self._calibrate(self._fitted.vectors, self._present_history())

    def _calibrate(self, X: Any, history: History, slots: np.ndarray | None = None) -> None:
        """Calibrate as ``history`` asks, on some of the index's rows ``X`` or the held-out ones."""
        exam = self._exam(X, self._held_out if slots is None else slots, self._levels())
        schedule, recall = self._calibration(exam, history.target or float(self.target_recall))
        self._adopt(history.raised(schedule, self._fitted.n_slots), recall, history)

    def _adopt(self, schedule: Schedule, recall: float | None, history: History) -> None:
        """Take a calibration in one step, since other threads may be searching."""
        vars(self).update(
            _schedule=schedule,
            _tuned_for=self._recall_parameters(self),
            _recall=None if recall is None else (self.n_neighbors, recall),
            _fitted=self._fitted.replaced(history=history),
        )

    def _levels(self) -> dict[int, int]:
        max_k = max(self._fitted.n_slots - 1, 1)
        return plan_queries(min(int(self.n_neighbors), max_k), max_k)

    def _exam(
        self, X: Any, slots: np.ndarray, counts: dict[int, int], asked: Questions | None = None
    ) -> Exam:
        """Examine the index of ``X``. Kind 0 is the real queries, or else the rows in ``slots`` as
        if they were new; kind 1 is rows that find themselves; and the others are `make_stand_ins`.
        """
        fitted = self._fitted
        backend, dtype = fitted.placed(self._backend_after_pickle)[0], fitted.dtype
        if (limit := self._exam_limit() if asked is None else None) is not None:
            slots, counts = slots[:limit], {k: min(count, limit) for k, count in counts.items()}
        n_rows, count = X.shape[0], others_for(min(len(slots), max(counts.values())))
        # Training flatters the rows that it has seen in some ways, and slights them in others.
        seen = seen_rows(n_rows, count)
        both = backend.to_numpy(gather(backend, X, np.concatenate([slots, seen]), dtype))
        questions: list[Questions] = []
        for rows, own in zip(np.split(both, [len(slots)]), (slots, seen), strict=True):
            places = distinct_places(rows)  # A row with many copies would flatter the others.
            hides_own = self._hides_own_row and not questions
            questions.append(
                Questions(rows[places], own[places] if n_rows > 1 else None, hides_own)
            )
        questions += map(
            Questions, make_stand_ins(backend, questions[0].queries, fitted.metric, count)
        )
        if asked is not None:
            dtype = asked.queries.dtype
            questions = [asked, *questions[1:], questions[0]] if self._is_automatic() else [asked]
        return Exam(backend, X, (storage_dtype(X), dtype), fitted.metric, questions, counts, limit)

    def _exam_limit(self) -> int | None:
        """Return the most queries that an exam may ask, if finding their neighbours is its cost."""
        return None

    def _measure(self, exam: Exam) -> Measure:
        return partial(exam.recalls, self._trial)

    def _efforts(self, exam: Exam, k: int, setting: Setting) -> np.ndarray:
        return exam.efforts(self._trial, k, setting)

    def _calibration(
        self, exam: Exam, target: float, *, is_asked: bool = False, warns: bool = True
    ) -> tuple[Schedule, float]:
        """Return the settings, and the recall to report: of real queries, if any ``is_asked``."""
        schedule, recalls, reached, _ = exam.calibrate(self._tunables, self._measure(exam), target)
        for k, setting in schedule.items():
            if MARGIN in setting:
                schedule[k] = self._completed(setting, self._efforts(exam, k, setting))
        # Relatives make the rows easier than new ones, and stand-ins for those are a little harder.
        recall = recalls[0] if is_asked else min(recalls[0], max(recalls[_NEW_ROWS], target))
        if warns and not reached:
            found = f"finds {recall:.3f} of the {next(iter(exam.kinds))} nearest neighbours"
            if recall < target:
                reason = f": it {found}."
            else:
                reason = f" for queries unlike the rows. For those like them, it {found}."
            name = type(self).__name__
            warn(f"{name} cannot reach target_recall={target}{reason} {self._advice()}")
        return schedule, recall

    def _advice(self) -> str:
        """Say what would raise a recall that calibration cannot."""
        if self._is_automatic():
            return "Lower the target."
        return f"Raise {self._effort_parameter}, or set it to 'auto'."
