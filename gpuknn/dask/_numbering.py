"""Which shard has each row number of a `ShardedIndex`, and which gets the next ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Spans: TypeAlias = Sequence[tuple[int, int]]
"""All the numbers, from 0: a shard's place, and how many of the next numbers it has."""

_TURNS = 4
"""A shard takes new rows until it is ahead by this part of a usual shard, so spans are few."""


class Numbering(NamedTuple):
    """A shard's spans: the first number of each in the whole index, and how many it has."""

    firsts: list[int]
    counts: list[int]

    def to_global(self, numbers: np.ndarray) -> np.ndarray:
        """Turn the shard's own row numbers into those of the index, and keep -1."""
        starts = np.cumsum([0, *self.counts[:-1]])
        spans = starts.searchsorted(numbers, "right") - 1
        return np.where(numbers < 0, -1, numbers + (self.firsts - starts)[spans])

    def to_local(self, numbers: np.ndarray) -> np.ndarray:
        """Undo that. Any number that is not the shard's becomes -1."""
        firsts, counts = np.array(self.firsts), np.array(self.counts)
        spans = firsts.searchsorted(numbers, "right") - 1
        offsets = numbers - firsts[spans]
        is_own = (spans >= 0) & (offsets < counts[spans])
        return np.where(is_own, (counts.cumsum() - counts)[spans] + offsets, -1)

    def slices(self) -> list[slice]:
        """Return the shard's parts of an array over the numbers of the index."""
        return [slice(first, first + count) for first, count in zip(*self, strict=True)]


def numberings(spans: Spans) -> list[Numbering]:
    """Return that of each shard."""
    found, first = [Numbering([], []) for _ in range(1 + max(place for place, _ in spans))], 0
    for place, count in spans:
        found[place].firsts.append(first)
        found[place].counts.append(count)
        first += count
    return found


def local_ranges(spans: Spans) -> Iterator[tuple[int, range]]:
    """Yield each span's shard, and its numbers there."""
    ends: dict[int, int] = {}
    for place, count in spans:
        ends[place] = ends.get(place, 0) + count
        yield place, range(ends[place] - count, ends[place])


def share_out(n_new: int, sizes: Sequence[int], last: int) -> list[tuple[int, int]]:
    """Return the spans of new rows, given each shard's live rows and the one that took the last."""
    sizes, spans = list(sizes), []
    lead = max(1, (sum(sizes) + n_new) // (_TURNS * len(sizes)))
    while n_new:
        if sizes[last] >= min(sizes) + lead:
            last = sizes.index(min(sizes))
        count = min(n_new, min(sizes) + lead - sizes[last])
        spans.append((last, count))
        sizes[last], n_new = sizes[last] + count, n_new - count
    return joined(spans)


def joined(spans: Spans) -> list[tuple[int, int]]:
    """Make one of any spans that follow each other in a shard."""
    fewer: list[tuple[int, int]] = []
    for place, count in spans:
        fewer.append((place, count + (fewer.pop()[1] if fewer and fewer[-1][0] == place else 0)))
    return fewer
