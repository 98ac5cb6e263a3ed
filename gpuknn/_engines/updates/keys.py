"""What a user has given some slots besides their rows: ids and labels.

They are held in a few runs, each at most half as long as the one before. Appending merges only the
short ones at the end, so it takes time for the new slots alone, on average.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..groups import Grouping
from .labels import NO_LABELS, Labels, places_in


def as_table(backend: Backend, values: np.ndarray) -> Array:
    """Return at least one int64 value in the backend's memory, where any stream may read it."""
    table = backend.asarray(values[:, None], np.int64)
    backend.to_numpy(table[:1])  # This waits.
    return table.reshape(-1)


class Run:
    """The ids of some slots, or their labels, or both, or neither."""

    def __init__(
        self, count: int, ids: np.ndarray | None = None, labels: Labels | None = None
    ) -> None:
        self.count, self.ids, self.labels = count, ids, labels

    @property
    def nbytes(self) -> int:
        """The bytes of both, and of the ids in order."""
        size = 0 if self.ids is None else 3 * self.ids.nbytes
        return size + (0 if self.labels is None else self.labels.nbytes)

    @cached_property
    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids, ascending, and their slots. An id that has been given again has its last."""
        assert self.ids is not None
        slots = self.ids.argsort()
        ids = self.ids[slots]
        if (is_new := np.diff(ids, prepend=-1) != 0).all():
            return ids, slots
        return ids[is_new], np.maximum.reduceat(slots, np.flatnonzero(is_new))


class Keys:
    """Runs, one after another. All have ids, or none has."""

    def __init__(self, *runs: Run) -> None:
        self.runs = runs
        self._table: Array | None = None

    @property
    def has_ids(self) -> bool:
        """Whether slots have ids of their own."""
        return self.runs[0].ids is not None

    @property
    def nbytes(self) -> int:
        """The bytes of the runs, and of what searches have made of them."""
        made = [vars(self).get(name) for name in ["grouping", "labels"][: len(self.runs)]]
        return sum(each.nbytes for each in [*self.runs, *made] if each is not None)

    @property
    def ids(self) -> np.ndarray | None:
        """Those of all the slots, which may be a new array."""
        ids = [run.ids for run in self.runs if run.ids is not None]
        return None if not ids else ids[0] if len(ids) == 1 else np.concatenate(ids)

    @cached_property
    def labels(self) -> Labels | None:
        """Those of all the slots, if any has one."""
        parts = [(run.labels, first) for run, first in self._placed() if run.labels is not None]
        if len(self.runs) == 1 or not parts:
            return self.runs[0].labels
        return Labels.joined(parts)

    @cached_property
    def grouping(self) -> Grouping:
        """The slots of each label. It comes to refer to their rows, so no other keys share it."""
        labels = self.labels or NO_LABELS
        return Grouping(labels.rows, labels.starts)

    def table(self, backend: Backend) -> Array:
        """Return the ids in the backend's memory."""
        if self._table is None:
            ids = self.ids
            assert ids is not None
            self._table = as_table(backend, ids)
        return self._table

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the last slot that has each id, or -1."""
        slots = np.full(len(ids), -1)
        for run, first in self._placed():
            ascending, own = run.in_order
            places = places_in(ascending, ids)
            slots = np.where(places < 0, slots, first + own[places])
        return slots

    def extended(self, more: Sequence[Run]) -> Keys:
        """Return these with further runs."""
        runs = list(self.runs)
        for run in more:
            last = [run]
            while runs and runs[-1].count < 2 * sum(each.count for each in last):
                last.insert(0, runs.pop())
            merged = Keys(*last)
            count = sum(each.count for each in last)
            runs.append(run if len(last) == 1 else Run(count, merged.ids, merged.labels))
        return Keys(*runs)

    def among(self, is_kept: np.ndarray) -> Keys:
        """Return those of the slots that a mask keeps."""
        ids, labels = self.ids, (self.labels or NO_LABELS).among(is_kept)
        ids = None if ids is None else ids[is_kept]
        count = int(np.count_nonzero(is_kept))
        return Keys(Run(count, ids, labels if len(labels.rows) else None))

    def _placed(self) -> Iterator[tuple[Run, int]]:
        first = 0
        for run in self.runs:
            yield run, first
            first += run.count
