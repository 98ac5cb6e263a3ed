"""Choosing the rows that a search may return, and editing its answers."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..protocol import Found, Subset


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


def drop_self(distances: np.ndarray, indices: np.ndarray, own: int | np.ndarray) -> Found:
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


def merge(first: Found, second: Found, offset: int, k: int) -> Found:
    distances = np.hstack([first[0], second[0]])
    indices = np.hstack([first[1], second[1] + offset])
    order = np.lexsort((indices, distances))[:, :k]
    shape, n_found = (len(order), k), order.shape[1]
    merged = np.full(shape, np.inf, distances.dtype), np.full(shape, -1, np.int64)
    for target, source in zip(merged, (distances, indices), strict=True):
        target[:, :n_found] = np.take_along_axis(source, order, axis=1)
    return merged
