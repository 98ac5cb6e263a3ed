"""Thread-local defaults for the whole library."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ._backends.protocol import Precision
from ._parameters import DEVICE, NONE, PRECISION, check_parameter, instance_of, int_from

LEAST_MEMORY_LIMIT = 1 << 20

_KEEP: Any = object()
_RULES = {
    "device": (DEVICE,),
    "precision": (PRECISION,),
    "memory_limit": (int_from(LEAST_MEMORY_LIMIT), NONE),
    "progress": (instance_of(bool),),
}


class _Settings(threading.local):
    def __init__(self) -> None:
        self.device = "auto"
        self.precision = "exact"
        self.memory_limit: int | None = None
        self.progress = True


_settings = _Settings()
get_setting: Callable[[str], Any] = partial(getattr, _settings)


def get_config() -> dict[str, Any]:
    """Return a copy of this thread's settings: see `set_config`."""
    return dict(vars(_settings))


def set_config(
    *,
    device: str | None = None,
    precision: str | None = None,
    memory_limit: int | None = _KEEP,
    progress: bool | None = None,
) -> None:
    """Set this thread's defaults. A setting that is left out keeps its value.

    Parameters
    ----------
    device : {"auto", "cpu", "cuda", "cuda:N"}, optional
        Where estimators and functions with ``device="auto"`` run. Starts as ``"auto"``.
    precision : {"exact", "3xtf32", "tf32"}, optional
        The precision of those with ``precision=None``. Starts as ``"exact"``.
    memory_limit : int or None, optional
        The bytes of GPU memory, from 1 MiB, for a call's workspace and batches and for fitted rows
        that came from the host. Rows that do not fit stay on the host, or make `CAGRAIndex` raise
        MemoryError. Arrays that are given or returned on the GPU, and the lists of an
        inverted-file index, are not limited. Starts as None, which goes by the free memory.
    progress : bool, optional
        Whether long work may show its progress. Starts as True.
    """
    given = {"device": device, "precision": precision, "progress": progress}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if memory_limit is not _KEEP:
        changes["memory_limit"] = memory_limit
    for name, value in changes.items():
        check_parameter("set_config", name, value, *_RULES[name])
    vars(_settings).update(changes)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Apply the settings of `set_config` inside a ``with`` block."""
    before = get_config()
    set_config(**settings)
    try:
        yield
    finally:
        vars(_settings).update(before)


def resolve_precision(requested: str | None) -> Precision:
    """Return the precision that runs: the environment wins, then the argument, then the setting."""
    precision: Any = _settings.precision if requested is None else requested
    if precision != "exact" and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0":
        return "exact"
    resolved: Precision = precision
    return resolved
