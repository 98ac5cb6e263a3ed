"""Chooses a way for each group that queries ask for: with the others, or by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.rows.residence import fits
from ..exact import Search, answer_again, check_values, merge_found
from ..filters import Naming, Subset, list_subset, make_subset, name_rows
from .ops import NOWHERE, GroupedRows, Members, group_rows, knn_in_groups
from .plan import grouped_bytes

_MAX_KEPT_MEMBERS = 4
"""For each row. Beyond that, a prepared copy would outweigh the rows themselves."""
_PART_BYTES = 512 << 20
"""Of the groups that are copied and prepared at a time, where all cannot stay so."""
_LARGE_SHARE = 1 / 8
"""Of the rows: with fewer allowed, an index gains little over an exact search."""
_GPU_LARGE_WORK, _CPU_LARGE_WORK = 3e11, 1e8
"""The values to score, in all, that take about as long as a search under a filter."""


def by_group(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each group that is named, and the places that name it."""
    if len(groups):
        order = groups.argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            yield int(groups[places[0]]), places


class Grouping:
    """Groups of rows, followed by an empty one, and what searches have prepared of them."""

    def __init__(self, rows: np.ndarray, starts: np.ndarray) -> None:
        self.members = Members(rows, np.append(starts, len(rows)))
        self.sizes = np.diff(self.members.starts)
        self.max_size = int(self.sizes.max())
        self._kept: tuple[Array, GroupedRows] | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the latter, and of the groups' bounds."""
        prepared = 0 if self._kept is None else self._kept[1].nbytes
        return 2 * self.sizes.nbytes + prepared

    def prepared(self, backend: Backend, rows: Array, metric: Metric) -> GroupedRows | None:
        """Return all the groups, prepared once, unless they take too much memory to stay."""
        if (kept := self._kept) is None or kept[0] is not rows:
            size = int(grouped_bytes(self.sizes, rows.shape[1], metric).sum())
            if len(self.members.rows) > _MAX_KEPT_MEMBERS * len(rows) or not fits(backend, size):
                return None
            kept = self._kept = rows, group_rows(backend, rows, metric, self.members)
        return kept[1]

    def some(self, groups: np.ndarray) -> Members:
        """Return the members of these groups alone."""
        rows = np.concatenate([self.members.of(group) for group in groups.tolist()])
        return Members(rows, np.append(0, self.sizes[groups].cumsum()))


class GroupedSearch(NamedTuple):
    """The search for ``k`` allowed rows in each query's group, padded as by `knn_in_groups`."""

    backend: Backend
    grouping: Grouping
    n_rows: int
    rows: Any | None
    """None if only a structure's own search can reach them."""
    is_resident: bool
    metric: Metric
    k: int
    allowed: Subset | None
    searcher: Callable[[int, Subset, int], Search]
    """Gives the best search for so many of some rows, and so many queries."""

    def search(self, queries: Array, groups: np.ndarray) -> Found:
        """Answer queries, given the group of each on the host."""
        grouping, rows = self.grouping, self.rows
        if rows is None or not grouping.max_size:
            found, left = self._padding(queries), np.flatnonzero(grouping.sizes[groups])
        else:
            is_apart = self._is_large(groups, queries.shape[1])
            others = (
                groups if is_apart is None else np.where(is_apart, len(grouping.sizes) - 1, groups)
            )
            found, left = self._together(queries, others)
            left = left if is_apart is None else np.append(left, np.flatnonzero(is_apart))
        for group, places in by_group(groups[left]):
            self._alone(group, queries, left[places], found)
        return found

    def _is_large(self, groups: np.ndarray, width: int) -> np.ndarray | None:
        """Return which queries a structure's own search may answer sooner, or None for none."""
        work = _CPU_LARGE_WORK if self.backend.name == "cpu" else _GPU_LARGE_WORK
        if self.grouping.max_size < max(_LARGE_SHARE * self.n_rows, work / width / len(groups)):
            return None
        sizes = self.grouping.sizes
        pairs = np.bincount(groups, minlength=len(sizes)) * sizes
        is_large = (sizes >= _LARGE_SHARE * self.n_rows) & (pairs >= work / width)
        return is_large[groups] if is_large.any() else None

    def _together(self, queries: Array, groups: np.ndarray) -> tuple[Found, np.ndarray]:
        """As `knn_in_groups`."""
        backend, grouping, rows, metric = self.backend, self.grouping, self.rows, self.metric
        assert rows is not None
        if self.is_resident and (grouped := grouping.prepared(backend, rows, metric)):
            return knn_in_groups(backend, grouped, queries, groups, self.k, self.allowed)
        found, room = self._padding(queries), share_of_limit(BATCH_SHARE, _PART_BYTES) // 2
        asked = np.unique(groups[grouping.sizes[groups] > 0])
        sizes = grouping.sizes[asked]
        sizes = (
            grouped_bytes(sizes, queries.shape[1], metric)
            + sizes * rows.shape[1] * rows.dtype.itemsize
        )
        is_left, asked = np.isin(groups, asked[sizes > room]), asked[sizes <= room]
        for _, some in by_group(sizes[sizes <= room].cumsum() // room):
            places = np.flatnonzero(np.isin(groups, part := asked[some]))
            answers, left = self._in_a_copy(
                grouping.some(part),
                backend.take(queries, places),
                part.searchsorted(groups[places]),
            )
            for array, values in zip(found, answers, strict=True):
                backend.put(array, places, values)
            is_left[places[left]] = True
        return found, np.flatnonzero(is_left)

    def _in_a_copy(
        self, members: Members, queries: Array, groups: np.ndarray
    ) -> tuple[Found, np.ndarray]:
        """As `knn_in_groups`, in a copy of these rows, since the others may be on the host."""
        backend, (rows, places) = self.backend, np.unique(members.rows, return_inverse=True)
        table = backend.asarray(rows[:, None].astype(np.int64), np.int64).reshape(-1)
        allowed = None if self.allowed is None else make_subset(backend, self.allowed.mask, table)
        copy = backend.take(self.rows, rows)
        grouped = group_rows(backend, copy, self.metric, members._replace(rows=places))
        (distances, found), left = knn_in_groups(backend, grouped, queries, groups, self.k, allowed)
        padding = Naming(NOWHERE, None, len(rows))  # keeps its number
        return (distances, name_rows(backend, found, Naming(len(rows), table, 0), padding)), left

    def _alone(self, group: int, queries: Array, places: np.ndarray, found: Found) -> None:
        """Replace the answers to the queries of one group."""
        backend, k = self.backend, self.k
        subset = list_subset(backend, self.n_rows, self.grouping.members.of(group), self.allowed)

        def search(some: Array) -> Found:
            if not subset.count:
                return self._padding(some)
            nearest = self.searcher(min(k, subset.count), subset, len(some))(some)
            if subset.count >= k:
                return nearest
            return merge_found(backend, nearest, self._padding(some), 0, k)

        answer_again(backend, search, queries, places, found)

    def _padding(self, queries: Array) -> Found:
        """Check queries, and answer them with no row."""
        check_values(self.backend, queries, self.metric)
        shape, dtype = (len(queries), self.k), self.metric.distance_dtype(queries.dtype)
        distances = self.backend.asarray(np.full(shape, np.inf, dtype), dtype)
        return distances, self.backend.asarray(np.full(shape, NOWHERE), np.int64)
