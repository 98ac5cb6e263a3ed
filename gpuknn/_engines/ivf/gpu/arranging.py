"""Groups encoded rows by list on the GPU, in the layout of cuda/codes/layout.cuh."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array
from ...._core.device.gpu.call import Call, check_count
from ...._core.tile import ROW_TILE
from ...codes import Codes
from ...codes.gpu import view_codes

if TYPE_CHECKING:
    from ...._core.device.gpu._native import InvertedLists, Quantiser


def arrange(
    call: Call, quantiser: Quantiser, batches: Iterable[Codes], labels: np.ndarray | None
) -> tuple[np.ndarray, Array, InvertedLists]:
    """Return the lists' sizes, the row at each position, and a layout that ``call`` holds."""
    room = call.budget // 2
    if labels is None:
        batches = list(batches)
        sizes, ids, lists = _place(call, quantiser, [batch.labels for batch in batches], room)
    else:
        sizes, ids, lists = _place(call, quantiser, [labels], room)
    # A pass over the positions writes each group. Batches that are held anyway cost no room.
    group: list[Codes] = []
    first = held = 0
    for batch in batches:
        for piece, is_new in _pieces(call, batch, room // 2):
            group.append(piece)
            held += (is_new or labels is not None) * sum(array.nbytes for array in piece)
            if 2 * held >= room:
                first, held = _fill(call, quantiser, lists, group, first), 0
    _fill(call, quantiser, lists, group, first)
    return sizes, ids, lists


def _cut(call: Call, arrays: Sequence[Array], room: int) -> Iterator[tuple[list[Array], bool]]:
    """Yield arrays of one length on the card, in pieces if they must be brought there."""
    runtime, count = call.runtime, len(arrays[0])
    if not count:
        return
    if runtime.is_resident(arrays[0]):
        yield list(arrays), False
        return
    size = max(1, room * count // sum(array.nbytes for array in arrays))
    for first in range(0, count, size):
        parts = (array[first : first + size] for array in arrays)
        yield [runtime.upload(part.reshape(len(part), -1), part.dtype) for part in parts], True


def _pieces(call: Call, batch: Codes, room: int) -> Iterator[tuple[Codes, bool]]:
    return ((Codes(*arrays), is_new) for arrays, is_new in _cut(call, batch, room))


def _place(
    call: Call, quantiser: Quantiser, labels: Sequence[Array], room: int
) -> tuple[np.ndarray, Array, InvertedLists]:
    """Allocate the lists, and give each row its position."""
    runtime, native, stream, n_lists = call.runtime, call.native, call.stream, quantiser.n_lists

    def runs() -> Iterator[tuple[int, int]]:
        for each in labels:
            for (run,), _ in _cut(call, [each], room // 2):
                yield runtime.pointer(run), len(run)

    counters = runtime.empty((2, n_lists), np.int32)
    counts = runtime.pointer(counters)
    native.fill_bytes(memory=counts, value=0, bytes=counters.nbytes, stream=stream)
    for run, count in runs():
        native.count_labels(labels=run, count=count, sizes=counts, stream=stream)
    sizes = runtime.download(counters)[0].astype(np.int64)

    padded, tiles = -(-sizes // 4) * 4, -(-sizes // ROW_TILE)
    starts, first_tiles = (np.concatenate([[0], each.cumsum()]) for each in (padded, tiles))
    n_positions, n_tiles = int(starts[-1]), int(first_tiles[-1])
    check_count(n_tiles * ROW_TILE)
    tile_starts = np.repeat(starts[:-1] - ROW_TILE * first_tiles[:-1], tiles)
    tile_starts += ROW_TILE * np.arange(n_tiles)
    ids = runtime.empty(n_positions, np.int32)
    lists = native.InvertedLists(
        first_tiles=call.upload(first_tiles, np.int32),
        tile_starts=call.upload(np.append(tile_starts, n_positions), np.int32),
        n_tiles=n_tiles,
        ids=runtime.pointer(ids),
        words=call.allocate(n_positions * native.words_per_row(quantiser), np.uint32),
    )
    native.fill_bytes(memory=lists.ids, value=0xFF, bytes=4 * n_positions, stream=stream)
    first, cursors = 0, counts + 4 * n_lists
    for run, count in runs():
        native.place_rows(
            lists,
            labels=run,
            count=count,
            first=first,
            sizes=counts,
            cursors=cursors,
            stream=stream,
        )
        first += count
    return sizes, ids, lists


def _fill(
    call: Call, quantiser: Quantiser, lists: InvertedLists, group: list[Codes], first: int
) -> int:
    """Write the rows from ``first`` and empty their group. Returns the number after the last."""
    end, table = first, b""
    for batch in group:
        table += bytes(view_codes(call.runtime, batch)._replace(count=end))
        end += len(batch.labels)
    if group:
        with call.temporaries():
            call.native.fill_lists(
                quantiser,
                lists,
                batches=call.upload(np.frombuffer(table, np.uint64), np.uint64),
                n_batches=len(group),
                first=first,
                end=end,
                stream=call.stream,
            )
    group.clear()
    return end
