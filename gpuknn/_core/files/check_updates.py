"""Checks what ``add``, ``remove`` and calibration leave in an estimator's state."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..._engines.index import MARGIN, USUAL
from .fields import Fields, is_integer

_MAX_COUNT = 2**31 - 1


def count_slots(fitted: Fields, n_numbers: int) -> int:
    """Return how many rows a structure holds, by changes that `check_changes` has yet to see."""
    if "changes" not in fitted:
        return n_numbers
    changes = fitted.section("changes")
    if not changes.is_none("numbers"):
        count = len(changes.array("numbers", [np.int64], (None,)))
    elif changes.is_none("tail"):
        count = n_numbers
    else:
        count = n_numbers - len(changes.array("tail", ["f4", "f8"], (None, None), finite=False))
    if count < 1:
        raise fitted.error("changes", "must leave the structure at least one row")
    return count


def check_changes(
    fitted: Fields,
    n_numbers: int,
    width: int,
    dtypes: Sequence[DTypeLike],
    minimum: float = -math.inf,
) -> None:
    """Check any `Changes`. The tail has one of ``dtypes``, and no value below ``minimum``."""
    if "changes" not in fitted:
        return
    n_slots, n_tail = count_slots(fitted, n_numbers), 0
    with fitted.section("changes") as changes:
        changes.integer("n_numbers", n_numbers, n_numbers)
        if not changes.is_none("tail"):
            n_tail = len(changes.array("tail", dtypes, (None, width), minimum=minimum))
            if not n_tail:
                raise changes.error("tail", "must not be empty")
        if not changes.is_none("numbers"):
            numbers = changes.numbers("numbers", [np.int64], (n_slots,), n_numbers - n_tail)
            if (np.diff(numbers) <= 0).any():
                raise changes.error("numbers", "must ascend")
        for key, count in (("alive", n_slots), ("tail_alive", n_tail)):
            if changes.is_none(key):
                continue
            if changes.array(key, [np.bool_], (count,)).view(np.uint8).max(initial=0) > 1:
                raise changes.error(key, "must hold only 0 and 1")


def check_history(fitted: Fields, tunables: Collection[str]) -> None:
    """Check any `History` of an approximate index."""
    if "history" not in fitted:
        return
    with fitted.section("history") as history:
        history.integer("n_trained", 0)
        history.integer("n_calibrated", 0)
        history.real("excused", 0, 1)
        if not history.is_none("target"):
            history.real("target", math.ulp(0), 1)
        if has_floor := not history.is_none("floor"):
            check_schedule(history, "floor", tunables)
        history.integer("n_floor", int(has_floor))
        if "code_recall" in history:  # Format 1 lacks these.
            history.real("code_recall", 0, 1)
            errors = (
                (0.0, 0.0) if history.is_none("code_errors") else history.unchecked("code_errors")
            )
            if not isinstance(errors, tuple) or len(errors) != 2 or not all(map(_is_size, errors)):
                raise history.error("code_errors", "must be two numbers from 0 up")
            history.integer("n_refused", 0)


def check_calibration(state: Fields, tunables: Sequence[str]) -> None:
    """Check an index's settings, and its record of what they were measured for.

    The first of the ``knobs`` is the one that ``"auto"`` stands for.
    """
    check_schedule(state, "_schedule", tunables)
    if "recall_" in state:  # as format 1 has it
        if not state.is_none("recall_"):
            state.real("recall_", 0, 1)
        return
    if not state.is_none("_recall"):
        k, recall = (*state.instance("_recall", tuple), None, None)[:2]
        if len(state.unchecked("_recall")) != 2 or not is_integer(k) or not _is_size(recall, 1):
            raise state.error("_recall", "must be a number of neighbours and a recall")
    if not state.is_none("_tuned_for"):
        parameters = state.instance("_tuned_for", tuple)
        if len(parameters) < 2 or not all(map(_is_scalar, parameters)):
            raise state.error("_tuned_for", "must hold the values of parameters")
        first = state.unchecked("_schedule").get(1, {})
        if parameters[1] == "auto" and (
            tunables[0] not in first or (MARGIN in first) != (USUAL in first)
        ):
            raise state.error("_schedule", "lacks a setting that searches need")


def _is_size(value: object, maximum: float = math.inf) -> bool:
    return isinstance(value, float) and 0 <= value <= maximum


def _is_scalar(value: object) -> bool:
    return value is None or np.isscalar(value)


def check_schedule(state: Fields, key: str, tunables: Collection[str]) -> None:
    """A `Schedule` starts at k=1, and sets the same knobs at every level."""
    schedule = state.instance(key, dict)
    levels = list(schedule)
    if not all(is_integer(level) and 1 <= level <= _MAX_COUNT for level in levels):
        raise state.error(key, "must have numbers of neighbours for keys")
    if levels and (levels[0] != 1 or levels != sorted(levels)):
        raise state.error(key, "must ascend from k=1")
    for level in levels:
        with Fields(schedule[level], state.name(f"{key}[{level}]")) as setting:
            for tunable in tunables:
                if tunable in schedule[1]:
                    setting.integer(tunable, 1, _MAX_COUNT)
