"""Plans for rows that pass through the card a part at a time."""

from __future__ import annotations

from typing import NamedTuple

from ...._core.base.types import HostRows
from ...._core.tile import ROW_TILE, STEP, screen_steps
from .search import even_batch

_BESIDE_A_ROW = 96
"""Its normaliser, label, close calls and trial distances."""


class StreamPlan(NamedTuple):
    """One part is worked on while the next is copied."""

    part_rows: int
    workspace: int
    """The bytes that are left for the work on a part, its 16-bit copy among them."""


def plan_stream(n_rows: int, width: int, itemsize: int, room: int) -> StreamPlan:
    """Plan a pass within ``room`` bytes, or with parts of one tile if that is too few."""
    row, packed = width * itemsize, 2 * STEP * screen_steps(width)
    maximum = min(
        room * 3 // 5 // (2 * row + packed + _BESIDE_A_ROW), HostRows.MAX_PART_BYTES // row
    )
    size = even_batch(n_rows, max(maximum, ROW_TILE), ROW_TILE)
    return StreamPlan(size, max(0, room - size * (2 * row + _BESIDE_A_ROW)))
