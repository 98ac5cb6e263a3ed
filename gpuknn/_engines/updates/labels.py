"""Labels, on the host: integers and strings, of which a row may have any number."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

NO_INTEGERS, NO_STRINGS = np.empty(0, np.int64), np.empty(0, object)
_MAX_TABLE = 1 << 16
"""Integers within so short a range are looked up in a table, which is many times as fast."""


class Tags(NamedTuple):
    """A sequence of labels, each as its place among the ``integers`` and then the ``strings``."""

    integers: np.ndarray
    strings: np.ndarray
    codes: np.ndarray | None = None
    """None stands for the integers, as they are."""

    def at(self, which: slice | np.ndarray) -> Tags:
        """Return some of the sequence."""
        if self.codes is None:
            return self._replace(integers=self.integers[which])
        return self._replace(codes=self.codes[which])

    def pick(self, values: np.ndarray) -> np.ndarray:
        """Turn a value for each of the integers and strings into one for each of the sequence."""
        return values if self.codes is None else values.take(self.codes)


def places_in(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the last place of each value in an array, or -1 if it has none."""
    if not len(ascending):
        return np.full(len(values), -1)
    places = ascending.searchsorted(values, "right") - 1
    return np.where(ascending[places] == values, places, -1)


class Labels:
    """The rows that have each label. Those are distinct and ascending, the integers first."""

    def __init__(
        self, integers: np.ndarray, strings: np.ndarray, starts: np.ndarray, rows: np.ndarray
    ) -> None:
        self.integers, self.strings, self.starts, self.rows = integers, strings, starts, rows

    @classmethod
    def of(cls, tags: Tags, rows: np.ndarray) -> Labels:
        """Return those in which ``rows[i]`` has tag ``i``. Labels that no row has are left out."""
        integers, firsts = np.unique(tags.integers, return_inverse=True)
        strings, seconds = np.unique(tags.strings, return_inverse=True)
        span = int(rows.max(initial=0)) + 1
        pairs = np.sort(tags.pick(np.append(firsts, len(integers) + seconds)) * span + rows)
        codes, rows = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], span)
        sizes = np.bincount(codes, minlength=len(integers) + len(strings))
        is_used = np.split(sizes > 0, [len(integers)])
        starts = np.append(0, sizes[sizes > 0].cumsum())
        rows = rows.astype(np.int32 if span < 2**31 else np.int64)
        return cls(integers[is_used[0]], strings[is_used[1]], starts, rows)

    @classmethod
    def joined(cls, parts: Sequence[tuple[Labels, int]]) -> Labels:
        """Return those of several parts, each with the number of its first row."""
        integers = np.concatenate([part.integers for part, _ in parts])
        strings = np.concatenate([part.strings for part, _ in parts])
        codes, n_integers, n_strings = [], 0, len(integers)
        for part, _ in parts:
            places = n_integers + np.arange(len(part.integers))
            places = np.append(places, n_strings + np.arange(len(part.strings)))
            codes.append(places.repeat(np.diff(part.starts)))
            n_integers, n_strings = n_integers + len(part.integers), n_strings + len(part.strings)
        rows = np.concatenate([part.rows + np.int64(first) for part, first in parts])
        return cls.of(Tags(integers, strings, np.concatenate(codes)), rows)

    @property
    def nbytes(self) -> int:
        """About all the bytes."""
        names = self.integers.nbytes + self.strings.nbytes + self._text_bytes
        return names + self.starts.nbytes + self.rows.nbytes

    def among(self, is_kept: np.ndarray) -> Labels:
        """Return those of the rows that a mask keeps, which are numbered anew."""
        stays = is_kept[self.rows]
        codes = np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))[stays]
        rows = (is_kept.cumsum() - 1)[self.rows[stays]]
        return Labels.of(Tags(self.integers, self.strings, codes), rows)

    def groups_of(self, tags: Tags) -> np.ndarray:
        """Return each tag's place among the labels, or for an unknown one their number."""
        unknown = len(self.starts) - 1
        if (table := self._table) is not None:
            groups = table.take(tags.integers - (self.integers[0] - 1), mode="clip")
        else:
            groups = places_in(self.integers, tags.integers) % (unknown + 1)
        if len(tags.strings):
            places = places_in(self.strings, tags.strings)
            groups = np.append(groups, np.where(places < 0, unknown, len(self.integers) + places))
        return tags.pick(groups)

    @cached_property
    def _text_bytes(self) -> int:
        return sum(map(len, self.strings))

    @cached_property
    def _table(self) -> np.ndarray | None:
        """The group of each integer, from the one below the lowest to the one above the highest."""
        if not len(self.integers):
            return None
        low, high = int(self.integers[0]) - 1, int(self.integers[-1]) + 1
        # Among smaller ones, no difference can wrap round into the table.
        if high - low > _MAX_TABLE or max(-low, high) >= 2**62:
            return None
        table = np.full(high - low + 1, len(self.starts) - 1)
        table[self.integers - low] = np.arange(len(self.integers))
        return table


NO_LABELS = Labels(NO_INTEGERS, NO_STRINGS, np.zeros(1, np.int64), np.empty(0, np.int32))
