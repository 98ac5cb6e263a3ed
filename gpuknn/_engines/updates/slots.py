"""What is known of the slots of a structure or of its tail: numbers, ids, labels and removals."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..filters import Naming, Subset, list_subset, make_subset
from ..groups import Grouping
from .keys import Keys, Run, as_table
from .labels import NO_INTEGERS, NO_LABELS, Tags, places_in

MAX_DEAD = 0.25
"""The share of removed rows at which their space is reclaimed."""
_MAX_UNMASKED = 1 << 14
"""So many removed slots are only listed, since a new mask takes time for all the slots."""
_NO_GROUPS = Grouping(NO_LABELS.rows, NO_LABELS.starts)


class Slots:
    """The row numbers of some slots, their `Keys` if any, and which have not been removed.

    Without a table of ``numbers``, which ascend from at least ``first``, they count up from that.
    """

    def __init__(
        self,
        count: int,
        first: int = 0,
        numbers: np.ndarray | None = None,
        alive: np.ndarray | None = None,
        keys: Keys | None = None,
        end: int | None = None,
    ) -> None:
        self.count, self.first, self.numbers, self.keys = count, first, numbers, keys
        self.end = first + count if end is None else end
        """The number of a tail's next slot."""
        self.n_live = count if alive is None else int(np.count_nonzero(alive))
        self._removed = None if self.n_live == count else alive, NO_INTEGERS
        """A mask of the live ones among the first slots, if any, and others that are not."""
        self._table: Array | None = None
        self._living: Subset | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the table, the mask and the keys."""
        size = self.count * (8 * (self.numbers is not None) + (self.n_live < self.count))
        return size + (0 if self.keys is None else self.keys.nbytes)

    @property
    def is_worth_reclaiming(self) -> bool:
        """Whether so many have been removed that their space should be."""
        return self.n_live <= (1 - MAX_DEAD) * self.count

    @property
    def has_ids(self) -> bool:
        """Whether the rows have ids other than their numbers."""
        return self.keys is not None and self.keys.has_ids

    @property
    def grouping(self) -> Grouping:
        """The slots that have each label, removed ones included."""
        return _NO_GROUPS if self.keys is None else self.keys.grouping

    def groups_of(self, tags: Tags) -> np.ndarray:
        """Return the group of each tag there: the empty one, for a label that no slot has."""
        return ((self.keys and self.keys.labels) or NO_LABELS).groups_of(tags)

    @property
    def alive(self) -> np.ndarray | None:
        """Whether each slot has not been removed, or None if none has."""
        if self.n_live == self.count:
            return None
        mask, listed = self._removed
        if mask is None or len(mask) < self.count or len(listed):
            whole = np.ones(self.count, bool)
            if mask is not None:
                whole[: len(mask)] = mask
            whole[listed] = False
            self._removed = (mask := whole), NO_INTEGERS
        return mask

    def live(self) -> np.ndarray | None:
        """Return the slots that have not been removed, or None for all."""
        return None if self.alive is None else np.flatnonzero(self.alive)

    def live_mask(self) -> np.ndarray:
        """Return whether each slot has not been removed."""
        return np.ones(self.count, bool) if self.alive is None else self.alive

    def numbers_at(self, slots: np.ndarray | None = None) -> np.ndarray:
        """Return the int64 row numbers of some slots, by default all."""
        if self.numbers is not None:
            return self.numbers if slots is None else self.numbers[slots]
        return self.first + (np.arange(self.count) if slots is None else slots).astype(np.int64)

    def ids_at(self, slots: np.ndarray | None = None) -> np.ndarray:
        """Likewise their ids. A removed slot may have that of a later one."""
        if self.keys is None or (ids := self.keys.ids) is None:
            return self.numbers_at(slots)
        return ids if slots is None else ids[slots]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the slots whose numbers are in a range."""
        if self.numbers is not None:
            return np.arange(*self.numbers.searchsorted([start, stop]))
        return np.arange(max(start - self.first, 0), min(stop - self.first, self.count))

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the live slot that has each of some int64 ids, or -1."""
        if self.keys is not None and self.keys.has_ids:
            slots = self.keys.find(ids)
        elif self.numbers is not None:
            slots = places_in(self.numbers, ids)
        else:
            is_here = (ids >= self.first) & (ids < self.first + self.count)
            slots = np.where(is_here, ids - self.first, -1)
        mask, listed = self._removed
        slots[places_in(listed, slots) >= 0] = -1
        if mask is not None:
            slots[(slots < len(mask)) & ~mask.take(slots, mode="clip")] = -1
        return slots

    def without(self, slots: np.ndarray) -> Slots:
        """Remove distinct live slots."""
        if not len(slots):
            return self
        (mask, listed), fewer = self._removed, copy.copy(self)
        fewer.n_live, fewer._living = self.n_live - len(slots), None
        fewer._removed = mask, np.sort(np.append(listed, np.sort(slots)), kind="stable")
        if len(listed) + len(slots) > _MAX_UNMASKED:
            fewer._removed = fewer.alive, NO_INTEGERS
        return fewer

    def extended(self, new: Run) -> Slots:
        """Append live slots to a tail, which take the next numbers."""
        more = copy.copy(self)
        more.count, more.n_live = self.count + new.count, self.n_live + new.count
        more.end, more._table, more._living = self.end + new.count, None, None
        if self.numbers is not None:
            more.numbers = np.append(self.numbers, np.arange(self.end, more.end))
        if self.keys is not None or new.ids is not None or new.labels is not None:
            more.keys = self.all_keys().extended([new])
        return more

    def all_keys(self) -> Keys:
        """Return the keys, even if there are none."""
        return self.keys or Keys(*[Run(self.count)] * bool(self.count))

    def among(self, is_kept: np.ndarray) -> Slots:
        """Return the slots that a mask keeps, which must be at least one."""
        numbers, alive = self.numbers_at()[is_kept], self.live_mask()[is_kept]
        keys = self.keys and self.keys.among(is_kept)
        return Slots(len(numbers), self.first, numbers, alive, keys, self.end)

    def allowed(
        self, backend: Backend, mask: Any | None, included: np.ndarray | None
    ) -> tuple[int, Subset | None]:
        """Count the live slots that a mask over row numbers and some distinct ids allow, and give
        them unless all."""
        if not self.n_live:
            return 0, None
        if included is not None:
            slots = self.find(included)
            if not len(slots := slots[slots >= 0]):
                return 0, None
            subset: Subset | None = list_subset(backend, self.count, slots, None)
        else:
            if self.n_live < self.count and self._living is None:
                self._living = make_subset(backend, self.alive)
            subset = self._living
        if mask is not None:
            own = mask[self.first : self.first + self.count] if self.numbers is None else mask
            subset = make_subset(backend, own, self.table(backend), subset, is_shared=False)
        count = self.count if subset is None else subset.count
        return count, None if count == self.count else subset

    def naming(self, backend: Backend, by_number: bool = False) -> Naming:
        """Return what turns slots into ids, or else into row numbers."""
        if self.keys is not None and self.keys.has_ids and not by_number:
            return Naming(self.count, self.keys.table(backend), 0)
        return Naming(self.count, self.table(backend), self.first)

    def table(self, backend: Backend) -> Array | None:
        """Return the table of numbers, if there is one, in the backend's memory."""
        if self._table is None and self.numbers is not None:
            self._table = as_table(backend, self.numbers)
        return self._table
