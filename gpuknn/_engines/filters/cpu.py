"""Subsets, names and exclusions on the CPU."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..._core.base.types import Found
from ..._core.device.cpu.backend import CpuBackend, on_host
from . import ops
from .ops import Naming, Subset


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
    backend: CpuBackend,
    mask: Any,
    numbers: np.ndarray | None = None,
    among: Subset | None = None,
    is_shared: bool = True,
) -> CpuSubset:
    mask = on_host(mask)
    mask = mask.copy() if numbers is None else mask[numbers]
    if among is not None:
        mask &= as_subset(among).mask
    return CpuSubset(mask)


@ops.list_subset.on_cpu
def list_subset(
    backend: CpuBackend, count: int, rows: np.ndarray, among: Subset | None
) -> CpuSubset:
    mask = np.zeros(count, bool)
    mask[rows] = True if among is None else as_subset(among).mask[rows]
    return CpuSubset(mask)


@ops.name_rows.on_cpu
def name_rows(backend: CpuBackend, rows: np.ndarray, first: Naming, second: Naming) -> np.ndarray:
    names = np.full(rows.shape, -1, np.int64)
    for (count, table, lowest), slots in (first, rows), (second, rows - first.count):
        is_here = (slots >= 0) & (slots < count)
        names[is_here] = lowest + slots[is_here] if table is None else table[slots[is_here]]
    return names


@ops.drop_excluded.on_cpu
def drop_excluded(
    backend: CpuBackend, found: Found, ids: np.ndarray, ranges: np.ndarray, k: int
) -> tuple[Found, np.ndarray]:
    distances, indices = found
    is_excluded = np.empty(indices.shape, bool)
    for query, (begin, end) in enumerate(ranges.tolist()):
        own = np.append(np.sort(ids[begin:end, 0]), -1)
        is_excluded[query] = own[own[:-1].searchsorted(indices[query])] == indices[query]
    stays = (indices >= 0) & ~is_excluded
    is_early = stays.cumsum(axis=1) - stays < k
    skipped = (is_early & is_excluded & (indices >= 0)).sum(axis=1, dtype=np.int32)
    order = np.argsort(~stays, axis=1, kind="stable")[:, :k]
    distances, indices, stays = (np.take_along_axis(a, order, 1) for a in (*found, stays))
    distances[~stays], indices[~stays] = np.inf, -1
    return (distances, indices), skipped
