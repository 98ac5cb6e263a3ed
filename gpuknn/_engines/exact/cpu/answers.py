"""Editing the answers of a search."""

from __future__ import annotations

import numpy as np

from ...._core.base.types import Found
from ...._core.device.cpu.backend import CpuBackend
from .. import ops


@ops.drop_own_rows.on_cpu
def drop_own_rows(
    backend: CpuBackend, distances: np.ndarray, indices: np.ndarray, own: int | np.ndarray
) -> Found:
    n_queries, k = indices.shape
    if not isinstance(own, np.ndarray):
        own = np.arange(own, own + n_queries)
    keep = indices != own[:, None]
    keep[own < 0] = True  # Padding is no query's own row.
    absent = np.flatnonzero(keep.all(axis=1))
    # Copies all tie. Otherwise, as under inner product, the row is just not that near itself.
    crowded_out = (distances[absent, 0] == distances[absent, -1]) & (own[absent] >= 0)
    keep[absent, np.where(crowded_out, 0, -1)] = False
    shape = (n_queries, k - 1)
    return distances[keep].reshape(shape), indices[keep].reshape(shape)


@ops.merge_found.on_cpu
def merge_found(backend: CpuBackend, first: Found, second: Found, offset: int, k: int) -> Found:
    distances = np.hstack([first[0], second[0]])
    indices = np.hstack([first[1], second[1] + offset])
    order = np.lexsort((indices, distances))[:, :k]
    shape, n_found = (len(order), k), order.shape[1]
    merged = np.full(shape, np.inf, distances.dtype), np.full(shape, -1, np.int64)
    for target, source in zip(merged, (distances, indices), strict=True):
        target[:, :n_found] = np.take_along_axis(source, order, axis=1)
    return merged


@ops.look_up.on_cpu
def look_up(backend: CpuBackend, table: np.ndarray, places: np.ndarray) -> np.ndarray:
    return table.take(places)
