"""Answers small calls by replaying a recorded search: see `gpuknn._core.device.gpu.lanes`.

Calls are alike if their queries have one class, shape and type, and they ask for as many neighbours
under the same settings. After a few such calls, one is recorded, and so is any that later finds all
the lanes busy. Whatever a lane cannot answer takes the ordinary way, errors included.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from .._core.base.config import get_setting, resolve_precision
from .._core.base.elements import KEPT
from .._core.base.types import Found
from .._core.device.card import current_overrides
from .._core.device.gpu import runtime
from .._core.device.gpu.backend import GpuBackend
from .._core.device.gpu.lanes import CardLane, Recorded, TensorLane, record
from .._core.device.gpu.recording import Lane
from .._core.rows.interchange import origin_of, view_of
from .._core.rows.validation import query_dtype

MAX_QUERIES = 32
_MAX_VALUES = 1 << 16
"""Of a call's queries, and of its answers. With more, launching is a small part of its time."""
MAX_BYTES = 128 << 20
"""Of the card's memory, for all of a model's lanes."""
_MIN_CHARGE = MAX_BYTES // 128
"""Each recording also has a stream and some pinned memory."""
CALLS_BEFORE_RECORDING = 3
_MAX_KINDS = 256
_PATIENCE = 4096
"""The calls that a model turns away for want of room, before it forgets all and starts again."""


class _Kind:
    """The lanes for calls that are alike."""

    __slots__ = ("charge", "failures", "idle", "wait")

    def __init__(self) -> None:
        self.idle: list[Lane] = []
        self.wait: float = CALLS_BEFORE_RECORDING
        self.failures = 0
        self.charge = _MIN_CHARGE


class Prepared:
    """A structure's lanes, for as long as the estimator's attributes are the same objects."""

    def __init__(self, attributes: dict[str, Any], owner: object) -> None:
        # Without its owner among them, this is freed as soon as that is.
        self._attributes = [None if each is owner else each for each in [*attributes.values()]]
        self.kinds: dict[Hashable, _Kind] = {}
        self.room, self.patience = MAX_BYTES, _PATIENCE
        self._lock = threading.Lock()

    def is_for(self, attributes: dict[str, Any]) -> bool:
        """Whether the attributes of an estimator that has the owner are unchanged."""
        kept = self._attributes
        return len(attributes) == len(kept) == 1 + sum(map(is_, attributes.values(), kept))

    def admit(self, kind: _Kind, lanes: Sequence[Lane]) -> bool:
        """Keep new lanes, if there are any and they fit."""
        with self._lock:
            kind.charge = max(sum(lane.nbytes for lane in lanes), _MIN_CHARGE)
            if kind.wait == np.inf:  # Another thread has just made a resident kernel's.
                return False
            if not lanes or kind.charge > self.room:
                kind.failures += 1
                kind.wait, kind.charge = 1 << min(kind.failures, 12), _MIN_CHARGE
                return False
            self.room -= kind.charge
            kind.failures, kind.wait = 0, np.inf if lanes[0].is_resident else 0
            kind.idle += lanes
            return True


def search_prepared(estimator: Any, X: Any, k: int) -> Found | None:
    """Return what the estimator's ``_search`` would, or None to leave the call to that."""
    attributes = estimator.__dict__
    if (fitted := attributes.get("_fitted")) is None:
        return None
    backend = fitted.placed(estimator._backend_after_pickle)[0]
    if type(backend) is not GpuBackend or not (type(X) is np.ndarray or _is_on_card(backend, X)):
        return None
    if get_setting("memory_limit") is not None or runtime.is_forked():
        return None
    shape, prepared = X.shape, fitted.prepared
    if len(shape) != 2 or shape[0] > MAX_QUERIES:
        return None
    if prepared is None or not prepared.is_for(attributes):
        prepared = fitted.prepared = Prepared(attributes, fitted)

    precision = resolve_precision(attributes.get("precision"))
    key = type(X), shape, X.dtype, k, current_overrides(), str(precision)
    if (kind := prepared.kinds.get(key)) is None:
        kind = prepared.kinds.setdefault(key, _Kind())
        if len(prepared.kinds) > _MAX_KINDS:
            fitted.prepared = None
    if not kind.idle:
        _add_lanes(estimator, backend, prepared, kind, X, k)
    try:
        lane = kind.idle.pop()
    except IndexError:
        return None
    try:
        found: Found | None = lane.answer(X)
    finally:
        kind.idle.append(lane)
    return found


def _is_on_card(backend: GpuBackend, X: Any) -> bool:
    """Subclasses, here as with NumPy's masked arrays, may not mean what their memory holds."""
    is_tensor = type(X) is getattr(sys.modules.get("torch"), "Tensor", None)
    return bool(X.is_cuda and not X.is_nested) if is_tensor else backend.runtime.is_plain(X)


def _add_lanes(
    estimator: Any, backend: GpuBackend, prepared: Prepared, kind: _Kind, X: Any, k: int
) -> None:
    if kind.wait > 0:
        kind.wait -= 1
    elif kind.charge > prepared.room:
        prepared.patience -= 1
        if prepared.patience <= 0:
            estimator._fitted.prepared = None
    else:
        try:
            lanes = _record(estimator, backend, X, k)
        except (ValueError, TypeError, MemoryError):  # The ordinary way has the words for these.
            lanes = []
        prepared.admit(kind, lanes)


def _record(estimator: Any, backend: GpuBackend, X: Any, k: int) -> Sequence[Lane]:
    """Search a copy of the queries on the card, and return the lanes that repeat that."""
    fitted, (count, width) = estimator._fitted, X.shape
    if not 0 < count * max(width, k) <= _MAX_VALUES:
        return []
    # These models warn, or look at the values of the queries, in every call.
    if hasattr(estimator, "feature_names_in_") or fitted.metric.n_booleans:
        return []
    card, origin, is_on_host = backend.runtime, origin_of(X), type(X) is np.ndarray
    if origin.library == "torch" and origin.gpu != card.ordinal:
        return []

    def make_lanes(recorded: Recorded) -> Sequence[Lane]:
        has_tail = fitted.changes is not None and fitted.changes.tail is not None
        if is_on_host and recorded.recording.resident_lanes is not None and not has_tail:
            return recorded.recording.resident_lanes(fitted.id_table(backend))
        if is_on_host:
            return [lane] if (lane := recorded.host_lane()) else []
        if (handle := recorded.finish()) is None:
            return []
        if origin.library == "torch":
            return [TensorLane(backend, recorded, handle, sys.modules["torch"])]
        return [CardLane(backend, recorded, handle)]

    with backend.scope(X):
        rows = view_of(X, origin)
        if rows.dtype not in KEPT or rows.itemsize != X.itemsize:
            return []
        dtype = query_dtype(fitted.metric, rows, fitted) if is_on_host else rows.dtype
        queries = backend.asarray(rows, dtype, copy=True)
        search = partial(estimator._search, k=k, as_numpy=False)
        return record(card, queries, search, make_lanes) or []
