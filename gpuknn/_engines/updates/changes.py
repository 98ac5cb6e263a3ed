"""Keeps track of the rows that have been added to a searchable structure, or removed from it.

A structure holds its rows in slots. A row's number is its slot until the first removed rows are
dropped, and never changes. Nothing here changes either, besides caches: an update makes new
objects, so a search that has begun sees none of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..exact import ExactIndex, look_up, prepare_index
from ..filters import Subset, make_subset

MAX_DEAD = 0.25
"""The share of removed rows at which their space is reclaimed."""


class Slots:
    """The row numbers of some slots, and which of them have not been removed.

    Without a table of ``numbers``, which ascend, they count up from ``first``.
    """

    def __init__(
        self,
        count: int,
        first: int = 0,
        numbers: np.ndarray | None = None,
        alive: np.ndarray | None = None,
    ) -> None:
        self.count, self.first, self.numbers = count, first, numbers
        self.n_live = count if alive is None else int(np.count_nonzero(alive))
        self.alive = None if self.n_live == count else alive
        self._table: Array | None = None
        self._living: Subset | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the table and the mask on the host."""
        return sum(array.nbytes for array in (self.numbers, self.alive) if array is not None)

    @property
    def is_worth_reclaiming(self) -> bool:
        """Whether so many have been removed that their space should be."""
        return self.n_live <= (1 - MAX_DEAD) * self.count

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

    def without(self, numbers: np.ndarray) -> Slots:
        """Remove distinct rows. Raises ValueError if one is not here, or has been removed."""
        if not len(numbers):
            return self
        if self.numbers is None:
            slots = numbers - self.first
        else:
            slots = self.numbers.searchsorted(numbers).clip(max=self.count - 1)
        alive = self.live_mask().copy()
        if not (is_live := alive[slots] & (self.numbers_at(slots) == numbers)).all():
            raise ValueError(f"Row {numbers[~is_live][0]} has already been removed.")
        alive[slots] = False
        fewer = Slots(self.count, self.first, self.numbers, alive)
        fewer._table = self._table
        return fewer

    def extended(self, count: int) -> Slots:
        """Append live slots, which take the next numbers. There must be no table."""
        alive = None if self.alive is None else np.concatenate([self.alive, np.ones(count, bool)])
        return Slots(self.count + count, self.first, None, alive)

    def allowed(self, backend: Backend, mask: Any | None) -> tuple[int, Subset | None]:
        """Count the live slots that a mask over row numbers allows, and give them unless all."""
        if not self.n_live:
            return 0, None
        if self.alive is not None and self._living is None:
            self._living = make_subset(backend, self.alive)
        if mask is None:
            return self.n_live, self._living
        if self.numbers is None:
            subset = make_subset(
                backend, mask[self.first : self.first + self.count], None, self._living
            )
        else:
            subset = make_subset(backend, mask, self.table(backend), self._living)
        return subset.count, None if subset.count == self.count else subset

    def renumbered(self, backend: Backend, slots: Array) -> Array:
        """Return the row numbers, less ``first``, of slots in the backend's memory."""
        if self.numbers is None or not slots.size:
            return slots
        return look_up(backend, self.table(backend), slots)

    def table(self, backend: Backend) -> Array | None:
        """Return the table of numbers, if there is one, in the backend's memory."""
        if self._table is None and self.numbers is not None:
            table = backend.asarray(self.numbers[:, None], np.int64)
            backend.to_numpy(table[:1])  # This waits, so that any stream may read the table.
            self._table = table.reshape(-1)
        return self._table


class _Buffer:
    """Room for rows. Every tail that shares it is a beginning of the ``used`` ones."""

    def __init__(self, array: Array, used: int) -> None:
        self.array, self.used = array, used


class Tail:
    """The newest rows, which are searched exactly until a structure takes them in."""

    def __init__(self, rows: Array, buffer: _Buffer | None = None) -> None:
        self.rows = rows
        self._buffer = buffer or _Buffer(rows, len(rows))
        self._index: ExactIndex | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the rows, their spare room, and what a search has prepared of them."""
        return int(self._buffer.array.nbytes) + (0 if self._index is None else self._index.nbytes)

    def has_room(self, count: int) -> bool:
        """Whether so many rows can be appended in place."""
        return self._buffer.used == len(self.rows) <= len(self._buffer.array) - count

    def appended(self, backend: Backend, rows: Array) -> Tail:
        """Return a longer tail, in amortised time for the new rows alone."""
        buffer, count, total = self._buffer, len(self.rows), len(self.rows) + len(rows)
        if not self.has_room(len(rows)):
            buffer = _Buffer(backend.empty((2 * total, rows.shape[1]), rows.dtype), count)
            buffer.array[:count] = self.rows
        buffer.used = total
        buffer.array[count:total] = rows
        return Tail(buffer.array[:total], buffer)

    def index(self, backend: Backend, metric: Metric) -> ExactIndex:
        """Return the rows, prepared for search."""
        if self._index is None:
            self._index = prepare_index(backend, self.rows, metric)
        return self._index


class Changes(NamedTuple):
    """The slots of a structure, and those of the tail, whose numbers are the last handed out."""

    main: Slots
    recent: Slots
    tail: Tail | None = None

    @classmethod
    def none(cls, n_rows: int) -> Changes:
        """Return those of a structure that has just been fitted."""
        return cls(Slots(n_rows), Slots(0, n_rows))

    @property
    def n_numbers(self) -> int:
        """The row numbers that have been handed out."""
        return self.recent.first + self.recent.count

    @property
    def n_slots(self) -> int:
        """The rows that are held, whether or not they have been removed."""
        return self.main.count + self.recent.count

    @property
    def n_live(self) -> int:
        """The rows that have not been removed."""
        return self.main.n_live + self.recent.n_live

    @property
    def nbytes(self) -> int:
        """The bytes of the tail, the table and the masks."""
        return self.main.nbytes + self.recent.nbytes + (self.tail.nbytes if self.tail else 0)

    def live_numbers(self) -> np.ndarray:
        """Return the numbers of the rows that have not been removed, ascending."""
        return np.concatenate([part.numbers_at(part.live()) for part in (self.main, self.recent)])

    def without(self, numbers: np.ndarray) -> Changes:
        """Remove rows by their int64 numbers, which are distinct and have been handed out."""
        is_recent = numbers >= self.recent.first
        main, recent = numbers[~is_recent], numbers[is_recent]
        return Changes(self.main.without(main), self.recent.without(recent), self.tail)

    def absorbed(self) -> Changes | None:
        """Return what is left to record once the structure holds every slot, if anything."""
        main, recent, _ = self
        numbers = alive = None
        if main.numbers is not None:
            numbers = np.concatenate([main.numbers, recent.numbers_at()])
        if self.n_live < self.n_slots:
            alive = np.concatenate([main.live_mask(), recent.live_mask()])
        if numbers is None and alive is None:
            return None
        return Changes(Slots(self.n_slots, 0, numbers, alive), Slots(0, self.n_numbers))

    def reclaimed(self) -> Changes:
        """Likewise, once it holds just the live rows or, as none is empty, its first slot."""
        if self.n_live:
            slots = Slots(self.n_live, 0, self.live_numbers())
        else:
            slots = Slots(1, 0, self.main.numbers_at(np.zeros(1, int)), np.zeros(1, bool))
        return Changes(slots, Slots(0, self.n_numbers))

    @classmethod
    def restore(cls, n_slots: int, state: dict[str, Any]) -> Changes:
        """Take back what a file holds. The tail is on the host until `placed`."""
        rows = state["tail"]
        count = 0 if rows is None else len(rows)
        main = Slots(n_slots, 0, state["numbers"], state["alive"])
        recent = Slots(count, state["n_numbers"] - count, None, state["tail_alive"])
        return cls(main, recent, None if rows is None else Tail(rows))

    def placed(self, backend: Backend) -> Changes:
        """Bring a restored tail into the backend's memory."""
        if self.tail is None:
            return self
        return self._replace(tail=Tail(backend.asarray(self.tail.rows, self.tail.rows.dtype)))
