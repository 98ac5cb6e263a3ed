"""A search within groups on the CPU: one group after another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.base.types import Found, Metric
from ..._core.device.cpu.backend import CpuBackend
from ..exact import check_values, knn_among
from ..filters import Subset
from . import ops
from .ops import NOWHERE, Members
from .search import by_group

_MAX_COPIED_VALUES = 1 << 24


class CpuGroupedRows(NamedTuple):
    """See `GroupedRows`."""

    rows: np.ndarray
    metric: Metric
    members: Members
    nbytes: int = 0


@ops.group_rows.on_cpu
def group_rows(
    backend: CpuBackend, rows: np.ndarray, metric: Metric, members: Members
) -> CpuGroupedRows:
    return CpuGroupedRows(rows, metric, members)


@ops.knn_in_groups.on_cpu
def knn_in_groups(
    backend: CpuBackend,
    grouped: CpuGroupedRows,
    queries: np.ndarray,
    groups: np.ndarray,
    k: int,
    allowed: Subset | None,
) -> tuple[Found, np.ndarray]:
    rows, metric, members, _ = grouped
    check_values(backend, queries, metric)
    distances = np.full((len(queries), k), np.inf, metric.distance_dtype(queries.dtype))
    indices, is_left = np.full(distances.shape, NOWHERE), np.zeros(len(queries), bool)
    for group, places in by_group(groups):
        some = members.of(group)
        some = some if allowed is None else some[allowed.mask[some]]
        if len(some) * rows.shape[1] > _MAX_COPIED_VALUES:
            is_left[places] = True
        elif count := min(k, len(some)):
            found = knn_among(backend, rows[some], metric, queries[places], count, None)
            distances[places, :count], indices[places, :count] = found[0], some[found[1]]
    return (distances, indices), np.flatnonzero(is_left)
