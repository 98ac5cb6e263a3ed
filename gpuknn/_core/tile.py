"""Plans for the tile loops. cuda/core/tile.cuh defines the terms and the sizes."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from .device.card import Card

QUERY_TILE = 128
ROW_TILE = 256
SHORT_TILE = 64
STEP = 16
STEP_BYTES = 32

Operand: TypeAlias = Literal["float16", "rounded", "int8", "uint8", "bits"]
"""What the tensor cores multiply: a copy in fp16, one rounded to int8, or the rows' own values."""

_QUERY_STEP_BYTES = QUERY_TILE * STEP * 2

RESERVED_BYTES = 256 + 11 * 1024  # barriers, and the largest epilogue's scratch
_PANEL_ALIGNMENT = 1024
_MIN_GATHERING_BYTES = 128 << 10
_FEW_STAGES, _MANY_STAGES = 3, 6  # of the portable loop
_MAX_STAGES = 14
_MAX_STAGE_STEPS = 4
_SPAN_BYTES = 4 << 20
_BAND_BYTES = 6 << 20


class TilePlan(NamedTuple):
    """How one product runs on a tile loop."""

    wgmma: bool
    row_tile: int
    blocks: int
    cluster: int
    """Blocks that share each load of rows."""
    span: int
    """Row tiles in an item of work."""
    band: int
    """Clusters' worth of query tiles that pass over all the rows together."""
    stages: int
    stage_steps: int
    query_slots: int
    """Whole query tiles kept in shared memory; with 0, queries come through the stages."""
    lead: int
    """Stages of a tile that one warpgroup issues before the other may start; 0 for no turns."""

    def shared_bytes(self, steps: int) -> int:
        """A block asks for at most this much shared memory."""
        step_bytes = 2 * STEP * self.row_tile + (0 if self.query_slots else _QUERY_STEP_BYTES)
        resident = self.query_slots * steps * _QUERY_STEP_BYTES
        return RESERVED_BYTES + resident + self.stages * self.stage_steps * step_bytes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def screen_steps(width: int, operand: Operand = "float16") -> int:
    """The steps of a row: in fp16, with the six columns of cuda/core/bound.cuh."""
    if operand == "float16":
        return ceil_div(width + 6, STEP)
    return ceil_div(width, 8 * STEP_BYTES if operand == "bits" else STEP_BYTES)


def screen_row_bytes(width: int, operand: Operand = "float16") -> int:
    """What a packed row takes, with its terms."""
    return STEP_BYTES * screen_steps(width, operand) + (0 if operand == "float16" else 12)


def plan_tiles(
    card: Card,
    n_queries: int,
    row_tiles: int,
    steps: int,
    *,
    whole_rows: bool = False,
    row_tile: int = ROW_TILE,
    operand: Operand = "float16",
    in_place: bool = False,
    is_long: bool = False,
) -> TilePlan:
    """Plan the product of ``n_queries`` with ``row_tiles`` tiles, both ``steps`` steps wide.

    With ``whole_rows``, one item covers all the rows, for epilogues that reduce over them. Rows
    ``in_place`` are gathered from their own array. An item that ``is_long`` keeps wider queries in
    shared memory, so that they leave the L2 cache's bandwidth to the rows.
    """
    query_tiles, row_step = ceil_div(n_queries, QUERY_TILE), 2 * STEP * row_tile
    room = card.shared_memory - RESERVED_BYTES
    wgmma = card.wgmma and (room >= _MIN_GATHERING_BYTES or not in_place)
    if wgmma:
        # A cluster saves bandwidth, which matters once long tiles fill the card. It also pads an
        # odd count of query tiles, which pays only when there are many.
        full = row_tile == ROW_TILE and query_tiles * row_tiles > card.multiprocessors // 2
        cluster = 2 if full and not in_place and (query_tiles % 2 == 0 or query_tiles > 16) else 1
        stages, stage_steps, query_slots, lead = _wgmma_ring(
            room, steps, row_tiles, row_step, operand != "float16", in_place, is_long
        )
    else:
        cluster, stage_steps, lead = 1, 1, 0
        stages, query_slots = _mma_ring(room, steps, row_tiles, row_step)

    groups = ceil_div(query_tiles, cluster)
    workers = card.multiprocessors // cluster
    span = row_tiles if whole_rows else _balanced_span(groups, row_tiles, workers, steps)
    blocks = cluster * min(workers, groups * ceil_div(row_tiles, span))
    widest = max(1, _BAND_BYTES // (cluster * steps * _QUERY_STEP_BYTES))
    band = ceil_div(groups, ceil_div(groups, widest))
    return TilePlan(
        wgmma, row_tile, blocks, cluster, span, band, stages, stage_steps, query_slots, lead
    )


def plan_gathered(card: Card, span: int, steps: int) -> tuple[TilePlan, bool]:
    """Plan items of ``span`` row tiles whose queries are gathered, and whether a block keeps rows.

    A gather takes long to arrive, so the more queries the stages hold, the better.
    """
    room, row_step = card.shared_memory - RESERVED_BYTES - _PANEL_ALIGNMENT, 2 * STEP * ROW_TILE
    keeps_rows = card.wgmma and span == 1 and 2 * steps * row_step <= room
    if keeps_rows:
        capacity = (room - steps * row_step) // _QUERY_STEP_BYTES
    else:
        capacity = room // (row_step + _QUERY_STEP_BYTES)
    card = card._replace(wgmma=card.wgmma and capacity >= 6)
    plan = plan_tiles(card, QUERY_TILE, span, steps, whole_rows=True)
    plan = plan._replace(blocks=card.multiprocessors, cluster=1)
    if not plan.wgmma:
        return plan, False
    stage_steps = 4 if steps > 2 and capacity >= 16 else 2  # in whole panels
    stages = min(capacity // stage_steps, _MAX_STAGES)
    lead = max(1, min(ceil_div(steps, stage_steps), stages - 3)) if steps > 3 else 0
    return plan._replace(
        stages=stages, stage_steps=stage_steps, query_slots=0, lead=lead
    ), keeps_rows


def plan_decoded(card: Card, span: int, steps: int) -> TilePlan:
    """Plan the portable loop for items of ``span`` row tiles that are decoded on the way."""
    room = (card.shared_memory - RESERVED_BYTES) // (_FEW_STAGES * STEP_BYTES)
    stage_steps = _even_stage(steps, min(room // (ROW_TILE + QUERY_TILE), _MAX_STAGE_STEPS))
    blocks = card.multiprocessors
    return TilePlan(False, ROW_TILE, blocks, 1, span, 1, _FEW_STAGES, stage_steps, 0, 0)


def _even_stage(steps: int, maximum: int) -> int:
    """The size of the fewest equal stages, of at most ``maximum`` steps, that cover a tile."""
    return ceil_div(steps, ceil_div(steps, maximum))


def _mma_ring(room: int, steps: int, row_tiles: int, row_step: int) -> tuple[int, int]:
    """Share out the portable loop's shared memory: (stages, query_slots)."""
    if row_tiles > 1 and _MANY_STAGES * row_step + steps * _QUERY_STEP_BYTES <= room:
        return _MANY_STAGES, 1
    return _MANY_STAGES if _MANY_STAGES * (row_step + _QUERY_STEP_BYTES) <= room else _FEW_STAGES, 0


def _wgmma_ring(
    room: int,
    steps: int,
    row_tiles: int,
    row_step: int,
    integers: bool,
    in_place: bool,
    is_long: bool,
) -> tuple[int, int, int, int]:
    """Share out Hopper's shared memory: (stages, stage_steps, query_slots, lead)."""
    query_bytes = steps * _QUERY_STEP_BYTES
    room -= in_place * _PANEL_ALIGNMENT
    # A second slot hides the change of queries, which matters more the sooner it comes. Integers
    # drain the stages twice as fast, and so gain more from a first one.
    has_one = query_bytes <= min(
        room * (0.46 if integers or is_long else 1 / 3), room - 3 * row_step
    )
    query_slots = 2 if query_bytes <= room // (5 if row_tiles <= 16 else 8) else int(has_one)
    room -= query_slots * query_bytes
    step_bytes = row_step + (0 if query_slots else _QUERY_STEP_BYTES)
    stage_steps = _even_stage(steps, min(room // (3 * step_bytes), _MAX_STAGE_STEPS))
    if in_place:  # in whole panels
        stage_steps = 4 if steps > 2 and room >= 12 * step_bytes else 2
    elif query_slots and 2 * query_bytes > room:  # Few long stages would leave few loads in flight.
        stage_steps = min(stage_steps, 2)
    stages = min(room // (stage_steps * step_bytes), _MAX_STAGES)
    # The stages between the two warpgroups are not free for loads in flight.
    lead = max(1, min(ceil_div(steps, stage_steps), stages - (2 if query_slots else 3)))
    return (
        stages,
        stage_steps,
        query_slots,
        lead if steps > 3 and not integers else 0,
    )


def _balanced_span(groups: int, row_tiles: int, workers: int, steps: int) -> int:
    """The span with which the busiest worker finishes first."""
    start_cost = 6 / steps  # of an item, in tiles

    def finish(span: int) -> float:
        return ceil_div(groups * ceil_div(row_tiles, span), workers) * (span + start_cost)

    longest = max(1, min(row_tiles, 128, _SPAN_BYTES // (steps * 2 * STEP * ROW_TILE)))
    return min(range(1, longest + 1), key=finish)
