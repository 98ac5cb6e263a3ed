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
from ..exact import ExactIndex, prepare_index
from .keys import Keys, Run
from .labels import Labels
from .slots import Slots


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
            backend.write(buffer.array, 0, self.rows)
        buffer.used = total
        backend.write(buffer.array, count, rows)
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
    def none(cls, n_rows: int, keys: Keys | None = None) -> Changes:
        """Return those of a structure that has just been fitted."""
        return cls(Slots(n_rows, keys=keys), Slots(0, n_rows))

    @property
    def n_numbers(self) -> int:
        """The row numbers that have been handed out."""
        return self.recent.end

    @property
    def n_slots(self) -> int:
        """The rows that are held, whether or not they have been removed."""
        return self.main.count + self.recent.count

    @property
    def n_live(self) -> int:
        """The rows that have not been removed."""
        return self.main.n_live + self.recent.n_live

    @property
    def has_ids(self) -> bool:
        """Whether the rows have ids other than their numbers."""
        return self.main.has_ids

    @property
    def nbytes(self) -> int:
        """The bytes of the tail, the tables, the masks and the keys."""
        return self.main.nbytes + self.recent.nbytes + (self.tail.nbytes if self.tail else 0)

    def live_numbers(self) -> np.ndarray:
        """Return the numbers of the rows that have not been removed, ascending."""
        return np.concatenate([part.numbers_at(part.live()) for part in (self.main, self.recent)])

    def live_ids(self) -> np.ndarray:
        """Return their ids, in that order."""
        return np.concatenate([part.ids_at(part.live()) for part in (self.main, self.recent)])

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Return the place of the live row that has each of some int64 ids, or -1.

        A place is a slot of the structure or, after all those, of the tail.
        """
        places = self.main.find(ids)
        if not self.recent.n_live:
            return places
        newest = self.recent.find(ids)
        return np.where(newest < 0, places, self.main.count + newest)

    def names_at(self, places: np.ndarray, by_number: bool) -> np.ndarray:
        """Return the ids, or else the numbers, of the rows at some places, and -1 for -1."""
        names = np.full(len(places), -1)
        for part, slots in (self.main, places), (self.recent, places - self.main.count):
            is_here = (slots >= 0) & (slots < part.count)
            names[is_here] = (part.numbers_at if by_number else part.ids_at)(slots[is_here])
        return names

    def without(self, places: np.ndarray) -> Changes:
        """Remove the live rows at distinct places."""
        is_recent = places >= self.main.count
        main, recent = places[~is_recent], places[is_recent] - self.main.count
        return Changes(self.main.without(main), self.recent.without(recent), self.tail)

    def absorbed(self) -> Changes | None:
        """Return what is left to record once the structure holds every slot, if anything."""
        main = self._joined()
        if main.numbers is None and main.alive is None and main.keys is None:
            return None
        return Changes(main, Slots(0, self.n_numbers))

    def reclaimed(self) -> Changes:
        """Likewise, once it holds just the live rows or, as none is empty, its first slot."""
        main = self._joined()
        is_kept = main.live_mask() if self.n_live else np.arange(main.count) == 0
        return Changes(main.among(is_kept), Slots(0, self.n_numbers))

    def with_live_tail(self, backend: Backend) -> Changes:
        """Drop the removed rows of the tail."""
        main, recent, tail = self
        if tail is None or (live := recent.live()) is None:
            return self
        # Only a table tells a file which numbers the structure has, once the tail skips some.
        main = Slots(main.count, 0, main.numbers_at(), main.alive, main.keys)
        if not len(live):
            return Changes(main, Slots(0, self.n_numbers))
        tail = Tail(backend.take(tail.rows, live))
        backend.check_finite(tail.rows)  # This waits, so that any stream may read them.
        return Changes(main, recent.among(recent.live_mask()), tail)

    def _joined(self) -> Slots:
        main, recent, _ = self
        numbers = alive = keys = None
        if main.numbers is not None:
            numbers = np.concatenate([main.numbers, recent.numbers_at()])
        if self.n_live < self.n_slots:
            alive = np.concatenate([main.live_mask(), recent.live_mask()])
        if main.keys is not None or recent.keys is not None:
            keys = main.all_keys().extended(recent.all_keys().runs)
        return Slots(self.n_slots, 0, numbers, alive, keys)

    @classmethod
    def restore(cls, n_slots: int, state: dict[str, Any]) -> Changes:
        """Take back what a file holds. The tail is on the host until `placed`."""

        def slots(count: int, first: int, prefix: str, end: int | None = None) -> Slots:
            ids: np.ndarray | None = state[f"{prefix}ids"]
            labels: Labels | None = state[f"{prefix}labels"]
            keys = None if ids is None and labels is None else Keys(Run(count, ids, labels))
            numbers, alive = state[f"{prefix}numbers"], state[f"{prefix}alive"]
            return Slots(count, first, numbers, alive, keys, end)

        rows, end = state["tail"], state["n_numbers"]
        recent = slots(0 if rows is None else len(rows), state["n_older"], "tail_", end)
        return cls(slots(n_slots, 0, ""), recent, None if rows is None else Tail(rows))

    def placed(self, backend: Backend) -> Changes:
        """Bring a restored tail into the backend's memory."""
        if self.tail is None:
            return self
        return self._replace(tail=Tail(backend.asarray(self.tail.rows, self.tail.rows.dtype)))
