"""`Subset` on the CPU."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..._core.device.cpu.backend import CpuBackend, on_host
from . import ops
from .ops import Subset


class CpuSubset:
    """See `Subset`. It takes over ``mask``, which has an entry for each row."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))

    @cached_property
    def numbers(self) -> np.ndarray:
        """The rows, ascending."""
        return np.flatnonzero(self.mask)


def as_subset(subset: Subset) -> CpuSubset:
    assert isinstance(subset, CpuSubset), "The subset is another backend's."
    return subset


@ops.make_subset.on_cpu
def make_subset(
    backend: CpuBackend, mask: Any, numbers: np.ndarray | None = None, among: Subset | None = None
) -> CpuSubset:
    mask = on_host(mask)
    mask = mask.copy() if numbers is None else mask[numbers]
    if among is not None:
        mask &= as_subset(among).mask
    return CpuSubset(mask)
