"""Prints where each call ran, and why not on a GPU, for ``patch_sklearn(verbose=True)``.

Whatever chooses a place leaves a note. Only the outermost call is printed, once for each line that
makes it and each outcome.
"""

from __future__ import annotations

import inspect
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_DELEGATED = "scikit-learn"
_FITS = ("fit", "partial_fit")
_QUERIES = ("decision", "kneighbors", "predict", "radius", "score", "transform")


class _Note(NamedTuple):
    place: str
    reason: str

    def __str__(self) -> str:
        if self.place.startswith("cuda"):
            return f"on the GPU ({self.place})"
        where = "on the CPU" if self.place == "cpu" else "in scikit-learn"
        return f"{where}, because {self.reason}"


class _Thread(threading.local):
    notes: list[_Note] | None = None


is_on = False
printed: set[str] = set()
_thread = _Thread()
_fitted: weakref.WeakKeyDictionary[Any, _Note] = weakref.WeakKeyDictionary()
"""Where each model is, since its queries do not choose again."""


def note_backend(name: str, reason: str = "") -> None:
    """Record that this call runs on a backend and, for the CPU's, why."""
    if is_on and (notes := _thread.notes) is not None:
        notes.append(_Note(name, reason))


def note_delegation(reason: str) -> None:
    """Record that scikit-learn does this call's work. The reason follows the word "because"."""
    note_backend(_DELEGATED, reason)


@contextmanager
def reported(name: str, model: Any = None) -> Iterator[None]:
    """Print a line for a function, or for a method of ``model``, unless it raises."""
    is_work = model is None or name.startswith(_FITS + _QUERIES)
    if not (is_on and is_work) or _thread.notes is not None:
        yield
        return
    notes = _thread.notes = []
    try:
        yield
    finally:
        _thread.notes = None
    outcome = _outcome(notes)
    if model is not None:
        if outcome is None or not (name.startswith(_FITS) or outcome.place == _DELEGATED):
            outcome = _fitted.get(model, outcome) or _Note(model.device_, "it was fitted there")
        _fitted[model], name = outcome, f"{type(model).__name__}.{name}"
    if outcome and (line := f"gpuknn: {_caller()}: {name} ran {outcome}") not in printed:
        printed.add(line)
        print(line, file=sys.stderr)


def _outcome(notes: list[_Note]) -> _Note | None:
    """Return the first place, or scikit-learn if that took over, with the reasons up to there."""
    places = [note.place for note in notes]
    if _DELEGATED not in places:
        return notes[0] if notes else None
    reasons = (note.reason for note in notes[: places.index(_DELEGATED) + 1] if note.reason)
    return _Note(_DELEGATED, ", and ".join(dict.fromkeys(reasons)))


def _caller() -> str:
    frame = inspect.currentframe()
    assert frame is not None
    inner = "gpuknn.", "contextlib", "sklearn.utils."
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(inner):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
