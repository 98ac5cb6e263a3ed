"""Defaults for the whole library: each thread's own, which follow it into parallel tasks."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sklearn

from .parameters import DEVICE, NONE, PRECISION, check_parameter, instance_of, int_from
from .types import Precision

MIN_MEMORY_LIMIT = 1 << 20

is_patched = False
"""Whether `patch_sklearn` is in force, so that callers may be written for scikit-learn."""

_KEEP: Any = object()
_RULES = {
    "device": (DEVICE,),
    "precision": (PRECISION,),
    "memory_limit": (int_from(MIN_MEMORY_LIMIT), NONE),
    "progress": (instance_of(bool),),
}
_DEFAULTS = {"device": "auto", "precision": "exact", "memory_limit": None, "progress": True}
_CARRIED_BY = "pairwise_dist_chunk_size"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()
        self.settings: dict[str, Any] = _DEFAULTS  # replaced, and never changed


class _Carrier(int):
    """One value of scikit-learn's configuration, with the settings of the thread that made it.

    scikit-learn applies the caller's configuration around each parallel task, on any backend, but
    takes no new keys. So the settings ride on a value that is seldom set, and leave it equal.
    """

    sender: object
    settings: dict[str, Any]
    exists = False
    """Whether one has been made or unpickled. Until then, every thread has the defaults."""

    def __new__(cls, value: int = 0) -> _Carrier:
        cls.exists = True
        return super().__new__(cls, value)


_thread = _Thread()


def _current() -> dict[str, Any]:
    """Return the caller's settings inside one of scikit-learn's tasks, and else this thread's."""
    carrier = sklearn.get_config()[_CARRIED_BY]
    if type(carrier) is _Carrier and carrier.sender is not _thread.token:
        return carrier.settings
    return _thread.settings


def _carry(carrier: object) -> None:
    """Attach what ``carrier`` holds, if anything, to scikit-learn's present value."""
    value = int(sklearn.get_config()[_CARRIED_BY])
    if isinstance(carrier, _Carrier):
        value = _Carrier(value)
        value.sender, value.settings = carrier.sender, carrier.settings
    sklearn.set_config(**{_CARRIED_BY: value})


def get_setting(name: str) -> Any:
    return (_current() if _Carrier.exists else _DEFAULTS)[name]


def get_config() -> dict[str, Any]:
    """Return a copy of this thread's settings: see `set_config`."""
    return dict(_current())


def set_config(
    *,
    device: str | None = None,
    precision: str | None = None,
    memory_limit: int | None = _KEEP,
    progress: bool | None = None,
) -> None:
    """Set this thread's defaults. A setting that is left out keeps its value.

    They also apply in the workers that scikit-learn runs for this thread, as under
    ``GridSearchCV(n_jobs=2)``.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        Where estimators and functions with ``device="auto"`` run. Starts as ``"auto"``.
    precision : {"exact", "3xtf32", "tf32"}, optional
        The precision of those with ``precision=None``. Starts as ``"exact"``.
    memory_limit : int or None, optional
        The bytes of GPU memory, from 1 MiB, that a model and its calls may allocate, or a call of a
        function. Rows that do not fit stay on the host where an estimator can work that way.
        Otherwise the call raises MemoryError, and leaves the model as it was. A result on the GPU
        counts until it is returned. Starts as None, which goes by the free memory.
    progress : bool, optional
        Whether long work may show its progress. Starts as True.
    """
    given = {"device": device, "precision": precision, "progress": progress}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if memory_limit is not _KEEP:
        changes["memory_limit"] = memory_limit
    for name, value in changes.items():
        check_parameter("set_config", name, value, *_RULES[name])
    carrier = _Carrier()
    carrier.sender = _thread.token
    carrier.settings = _thread.settings = _current() | changes
    _carry(None if carrier.settings == _DEFAULTS else carrier)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Apply the settings of `set_config` inside a ``with`` block."""
    own, carrier = _thread.settings, sklearn.get_config()[_CARRIED_BY]
    set_config(**settings)
    try:
        yield
    finally:
        _thread.settings = own
        _carry(carrier)


def resolve_precision(requested: str | None) -> Precision:
    """Return the precision that runs: the environment wins, then the argument, then the setting."""
    precision: Any = get_setting("precision") if requested is None else requested
    if precision != "exact" and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0":
        return "exact"
    resolved: Precision = precision
    return resolved
