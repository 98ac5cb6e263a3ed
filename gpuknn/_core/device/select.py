"""Turns a ``device`` argument into a backend."""

from __future__ import annotations

import warnings

from ..base.config import get_setting
from ..base.report import note_backend, note_delegation
from .backend import Backend
from .cpu.backend import CpuBackend
from .gpu.backend import GpuBackend
from .gpu.runtime import UnusableGpuError

_warned: set[str] = set()


def select_backend(device: str, data_on: int | None = None, n_jobs: int | None = None) -> Backend:
    """Return the backend for a valid ``device``.

    Unless ``device`` names a card, the one that holds the data (``data_on``) is preferred.
    """
    if device == "auto":
        device = get_setting("device")
    reason = "device is 'cpu'"
    if device != "cpu":
        _, _, ordinal = device.partition(":")
        try:
            backend = GpuBackend(int(ordinal) if ordinal else data_on)
        except UnusableGpuError as error:
            if device != "auto":
                raise RuntimeError(
                    f"device={device!r} cannot be used: {error}. Use device='auto' or 'cpu'; "
                    "set_params gives that to a model that was loaded or unpickled."
                ) from None
            if error.present and str(error) not in _warned:
                _warned.add(str(error))
                warnings.warn(f"gpuknn runs on the CPU: {error}.", RuntimeWarning, stacklevel=5)
            reason = str(error)
        else:
            note_backend(backend.name)
            return backend
    note_backend("cpu", reason)
    return CpuBackend(int(n_jobs) if n_jobs is not None and n_jobs > 0 else None)


def allow_delegation(device: str, reason: str) -> None:
    """Raise if ``device`` insists on a GPU, for work that only scikit-learn can do."""
    if device == "auto":
        device = get_setting("device")
    if device.startswith("cuda"):
        raise RuntimeError(
            f"device={device!r} cannot be used: there is no GPU kernel for {reason}. With "
            "device='auto' or 'cpu', scikit-learn does the work."
        )
    note_delegation(f"there is no kernel for {reason}")
