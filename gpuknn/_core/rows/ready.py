"""Input that a GPU's operations take as it is, and whose answers go back as they are.

Checking, converting and batching take longer than the kernels of a small call. For such input they
would change nothing, so a call that is one batch goes straight to its operation.
"""

from __future__ import annotations

from typing import Any

from ..base.config import get_setting
from ..base.elements import FLOAT32, FLOAT64
from ..device.backend import Backend
from ..device.gpu.backend import GpuBackend

_REALS = frozenset([FLOAT32, FLOAT64])


def is_ready(backend: Backend, X: Any) -> bool:
    """Whether ``X`` is an `Array` of this GPU: a matrix of float32 or float64 that is not empty.

    Under a memory limit none is, since answers then have to be handed over.
    """
    return (
        type(backend) is GpuBackend
        and backend.runtime.is_plain(X)
        and X.ndim == 2
        and X.size > 0
        and X.dtype in _REALS
        and get_setting("memory_limit") is None
    )
