"""Plans for searching inverted lists: see cuda/ivf/list_search.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._core.base.elements import FLOAT32
from ..._core.base.types import Metric
from ..._core.device.card import Card, Overrides
from ..._core.tile import (
    QUERY_TILE,
    RESERVED_BYTES,
    ROW_TILE,
    STEP,
    TilePlan,
    ceil_div,
    plan_decoded,
)
from ..distances.plan import Pairwise, ProductPlan, plan_pairwise
from ..exact.plan import SelectPlan, even_batch, plan_select, select_threads

_GROUP = 8
"""The sample keeps the lowest cost of this many rows."""
_TILE_MINIMA = ROW_TILE // _GROUP
_SLOT_PADDING = 15
_STAGE_STEPS = 2
_PIECE_BUFFER = 512 + (8 + 144) * ROW_TILE
"""What Hopper gathers rows into: see cuda/ivf/in_place_source_sm90.cuh."""
_MAX_SCALAR_STAGES = 4
_SCALAR_TERMS_BYTES = (_MAX_SCALAR_STAGES + 1) * 8 * ROW_TILE
"""See cuda/ivf/scalar_source.cuh."""
_MIN_CAPACITY = 768
_MAX_COARSE_BYTES = 192 << 20
_MAX_RESCORED_COLUMNS = 1024

# In the cycles of one multiprocessor, as measured on an H100.
_STEP_COST = 480
"""Decoding and multiplying one step of a tile."""
_PORTABLE_SLOWDOWN = 3
_LISTED_COST = 70
_TURN_COST = 350
_LOOKUP_COST = 0.25
_SCALAR_COST = 1 / 25
_BYTE_COST = 1 / 25
_TABLE_BLOCK_COST = 8000
_TILE_LAUNCHES = 130_000
"""What the tile route's further kernels take, however little they have to do."""


class ListShape(NamedTuple):
    """What plans need to know about an index."""

    n_lists: int
    n_rows: int
    n_tiles: int
    usual: int
    """The size of the list that the average row is in."""
    largest: int
    width: int
    rotated: bool
    columns: int
    parts: int
    part_width: int
    bits: int
    in_place: bool = False
    """Whether a scan gathers narrow rows, and has no codes to read."""
    scalar: bool = False
    """Whether the codes are scalar, and so are multiplied in int8."""

    @property
    def steps(self) -> int:
        return self.columns // (2 * STEP) if self.scalar else self.columns // STEP + 1

    @property
    def timed_steps(self) -> float:
        """What a tile takes, in `_STEP_COST`. Integers are quick to decode, but slow to score."""
        return 0.7 * self.steps + 2.5 if self.scalar else self.steps

    @property
    def book_bytes(self) -> int:
        """Of all the codebooks."""
        return 2 * self.columns << self.bits if self.bits and not self.scalar else 0


class ListScan(NamedTuple):
    """The shape of a search."""

    lists: ListShape
    n_queries: int
    n_probes: int
    """Of a usual query."""
    n_candidates: int
    max_tiles: int
    """That one query may probe."""
    itemsize: int = 4
    by_tiles: bool | None = None
    """For queries that a first plan left unanswered, the route that it took."""
    room: int = 0
    """For queries that listed too many rows, how many each must now have room for."""
    probe_range: tuple[int, int] | None = None
    """With a margin, the minimum and the maximum of a query's probes."""

    @property
    def min_probes(self) -> int:
        return self.probe_range[0] if self.probe_range else self.n_probes

    @property
    def max_probes(self) -> int:
        return self.probe_range[1] if self.probe_range else self.n_probes


class FoldedSelect(NamedTuple):
    select: SelectPlan
    folds: int


class TableScan(NamedTuple):
    """By lookup tables: see cuda/ivf/list_tables.cu."""

    block_tiles: int
    pieces: int
    max_tiles: int


class Sample(NamedTuple):
    """The rows of each list that thresholds are taken from."""

    tiles: int
    kept: bool
    """Whether their scores are stored, in place of being computed again."""


class TileScan(NamedTuple):
    """On the tile loop: see cuda/ivf/list_tiles.cu."""

    coarse: ProductPlan
    sample: Sample
    max_items: int
    code_stages: int
    books_resident: bool
    tiles: TilePlan


class ListPlan(NamedTuple):
    """How a batch of queries scans its lists. The two routes round their estimates differently."""

    batch: int
    min_probes: int
    max_probes: int
    n_probes: int
    """That a query has blocks or room for, on average. One that finds no room is deferred."""
    n_candidates: int
    capacity: int
    """For the rows within a query's threshold. If there are more, it is searched again."""
    probe: FoldedSelect
    threshold: FoldedSelect
    finish: FoldedSelect
    scan: TableScan | TileScan

    @property
    def by_tiles(self) -> bool:
        return isinstance(self.scan, TileScan)


class _Batching(NamedTuple):
    batch: int
    capacity: int
    sample: Sample


def plan_lists(scan: ListScan, card: Card, overrides: Overrides, workspace: int) -> ListPlan:
    """Plan a search within ``workspace`` bytes, or for one query at a time if that is too few."""
    card = overrides.restrict(card)
    lists, n_candidates, by_tiles = scan.lists, scan.n_candidates, scan.by_tiles
    if by_tiles is None:
        forced = overrides.lists
        by_tiles = forced == "tiles" if forced else _tile_cost(scan, card) < _table_cost(scan, card)
    probe = _folded(scan.min_probes, lists.n_lists, 4, scan, card)
    threshold = _folded(n_candidates, scan.max_tiles * _TILE_MINIMA, 4, scan, card)
    finish = _folded(n_candidates, lists.n_rows, scan.itemsize, scan, card, measures=True)
    spilled = max(part.select.spilled_bytes(8) for part in (probe, threshold, finish))
    if by_tiles:
        scan = scan._replace(n_probes=_room_for_probes(scan))
    n_pairs = scan.n_probes if by_tiles else scan.max_probes
    lasting = 12 * n_pairs + 48 + spilled  # of a query's bytes, those that nothing overlays
    workspace -= 8192 + 16 * lists.n_lists

    route: TableScan | TileScan
    if by_tiles:
        samples = _sample_choices(lists, _keeps_sample(scan, card, overrides))
        batchings = (_tile_batching(scan, each, lasting, workspace) for each in samples)
        batch, capacity, sample = min(batchings, key=lambda b: _whole_cost(scan, b, card))
        room = workspace - batch * (lasting + max(4 * lists.columns, 8 * capacity))
        route = _plan_tile_scan(scan._replace(n_queries=batch), card, sample, room)
    else:
        capacity = min(_probed_rows(scan), max(scan.room, 4 * n_candidates + 4096))
        coarse = 4 * lists.n_lists + 16 + 4 * lists.width * lists.rotated
        each = lasting + max(4 * lists.columns, 8 * capacity)
        each += max(coarse, scan.max_tiles * (4 * ROW_TILE + 36))
        batch = even_batch(scan.n_queries, workspace // each, 1)
        route = _plan_table_scan(scan._replace(n_queries=batch), card)
    probes = scan.min_probes, scan.max_probes, scan.n_probes
    return ListPlan(batch, *probes, n_candidates, capacity, probe, threshold, finish, route)


def _room_for_probes(scan: ListScan) -> int:
    """Enough that a batch of usual queries seldom defers one, however few they are."""
    if scan.room:
        return scan.max_probes
    return min(math.ceil(scan.n_probes * (1.1 + 2 / math.sqrt(scan.n_queries))), scan.max_probes)


def _probed_rows(scan: ListScan) -> int:
    return min(scan.lists.n_rows, scan.max_tiles * ROW_TILE)


def _keeps_sample(scan: ListScan, card: Card, overrides: Overrides) -> bool | None:
    """None if the costs decide. They favour keeping too much for flat lists with a margin."""
    lists = scan.lists
    is_light = card.wgmma and not lists.bits and lists.columns <= _MAX_RESCORED_COLUMNS
    is_full = scan.n_queries * scan.n_probes >= QUERY_TILE * lists.n_lists
    scores_again = is_light and is_full and scan.probe_range is not None
    return False if scores_again and overrides.keeps_sample is None else overrides.keeps_sample


def _sample_choices(lists: ListShape, kept: bool | None) -> list[Sample]:
    choices, maximum = [1], ceil_div(min(lists.largest, lists.usual * 5 // 4), ROW_TILE)
    while choices[-1] < maximum:
        choices.append(min(maximum, ceil_div(4 * choices[-1], 3)))
    return [Sample(n, keeps) for n in choices for keeps in (False, True) if kept in (None, keeps)]


def _tile_batching(scan: ListScan, sample: Sample, lasting: int, workspace: int) -> _Batching:
    """The largest even batches that fit."""
    # A list that is longer than usual has a thinner sample, and counts vary by chance.
    lists, narrowest = scan.lists, scan._replace(n_probes=scan.min_probes)
    longer = (lists.usual + min(lists.largest, 3 * lists.usual)) // 2
    listed = max(_listed(each, sample.tiles, longer) for each in (scan, narrowest))
    listed *= 1.1 + 5 / math.sqrt(scan.n_candidates)
    capacity = min(_probed_rows(scan), max(math.ceil(listed), _MIN_CAPACITY, scan.room))
    slot = 2 * STEP * lists.steps + 17 + 4 * lists.scalar
    scores = 4 * sample.tiles * (_TILE_MINIMA + ROW_TILE * sample.kept)
    pair = slot + scores + 32 * ceil_div(lists.largest, ROW_TILE) / QUERY_TILE
    each = lasting + max(4 * lists.columns, 8 * capacity) + 4 * lists.width * lists.rotated
    each += math.ceil(scan.n_probes * pair)
    padding = _SLOT_PADDING * slot
    workspace -= math.ceil((scan.max_probes - scan.n_probes) * (pair + 12 + padding))
    maximum = max(
        (workspace - lists.n_lists * padding - 32 * lists.n_tiles) // each,
        workspace // (each + scan.n_probes * padding + 32 * scan.max_tiles),
    )
    batch = even_batch(scan.n_queries, maximum, 1)
    # Room that is left over saves second searches, where neighbours crowd into a few lists.
    spare = max(0, maximum - batch) * each // (16 * batch)
    return _Batching(batch, min(_probed_rows(scan), capacity + min(spare, 4096)), sample)


def _whole_cost(scan: ListScan, batching: _Batching, card: Card) -> float:
    """The cycles of all the batches. A larger sample costs memory or products, but lists less."""
    lists, (batch, _, (sample_tiles, kept)) = scan.lists, batching
    listed = _listed(scan, sample_tiles, lists.usual)
    # A tile's busy warps list at the same time, and each takes a turn for every group of registers
    # that has a row to list.
    warps = min(max(batch * scan.n_probes / lists.n_lists / 16, 1), 8)
    of_warp = 16 * ROW_TILE * listed / (scan.n_probes * lists.usual)
    query = listed * (_LISTED_COST + _TURN_COST * min(1, 16 / of_warp)) / warps
    # In steps. The stores of a wide tile's scores hide behind the next one's products.
    again = (lists.timed_steps + 1) * (8 / warps + 0.4) * (1 if card.wgmma else _PORTABLE_SLOWDOWN)
    sampled = max(10, 30 - lists.timed_steps) if kept else again
    query += scan.n_probes * sample_tiles * sampled * _STEP_COST / QUERY_TILE
    batches = ceil_div(scan.n_queries, batch) * _tile_cost(scan._replace(n_queries=batch), card)
    return batches + scan.n_queries * query / card.multiprocessors


def _folded(
    k: int, count: int, itemsize: int, scan: ListScan, card: Card, measures: bool = False
) -> FoldedSelect:
    """Select ``k`` of up to ``count``. With twice as many folds, about 1.4 k pass their bound."""
    folds = min(count, 64 * ceil_div(2 * k, 64))
    threads = select_threads(k, scan.n_queries, card)
    if threads == 128 and folds <= 64:  # one warp waits at no barrier, and more blocks fit
        work = k * scan.lists.width // 8 if measures else count
        threads = 32 if work <= 1024 else 128 if measures else 64
    return FoldedSelect(plan_select(k, threads, itemsize, card, room=folds), folds)


def _listed(scan: ListScan, sample_tiles: int, size: int) -> float:
    """The rows that a threshold lets through, if the probed lists have this size."""
    sampled = min(size, sample_tiles * ROW_TILE)
    groups, wanted = scan.n_probes * sampled / _GROUP, scan.n_candidates
    if wanted >= 0.9 * groups:
        return scan.n_probes * size
    return -1.4 * groups * math.log1p(-wanted / groups) * size / sampled


def _table_cost(scan: ListScan, card: Card) -> float:
    """The cycles that a search by tables takes."""
    lists = scan.lists
    blocks = scan.n_probes * max(1, lists.usual / (4 * ROW_TILE) + 0.5)
    row = lists.parts * _LOOKUP_COST if lists.bits else 4 * lists.columns * _BYTE_COST
    row = lists.columns * _SCALAR_COST if lists.scalar else row
    query = blocks * (_TABLE_BLOCK_COST + lists.book_bytes * _BYTE_COST)
    query += scan.n_probes * lists.usual * row + 4 * lists.n_lists * lists.columns * _BYTE_COST
    return scan.n_queries * query / card.multiprocessors


def _query_tiles(scan: ListScan) -> float:
    """How many tiles of queries the lists get."""
    n_lists, pairs = scan.lists.n_lists, scan.n_queries * scan.n_probes
    return max(
        -n_lists * math.expm1(-pairs / n_lists), pairs / QUERY_TILE + min(pairs, n_lists) / 2
    )


def _tile_cost(scan: ListScan, card: Card) -> float:
    """The cycles that one batch takes by tiles."""
    lists = scan.lists
    products = _query_tiles(scan) * (lists.usual / ROW_TILE + 0.5)
    step = _STEP_COST * (1 if card.wgmma else _PORTABLE_SLOWDOWN)
    return _TILE_LAUNCHES + (products / card.multiprocessors + 1) * lists.timed_steps * step


def _plan_table_scan(scan: ListScan, card: Card) -> TableScan:
    """Blocks share a table among more rows once there are enough of them to fill the card."""
    # A second wave of blocks would double the time, and probed lists are longer than usual.
    room = 0.9 * card.multiprocessors / (scan.n_queries * scan.n_probes) - 0.5
    block_tiles = min(4, math.ceil(scan.lists.usual / ROW_TILE / room)) if room > 0 else 4
    pieces = ceil_div(scan.lists.largest, block_tiles * ROW_TILE)
    return TableScan(block_tiles, pieces, scan.max_tiles)


def _plan_tile_scan(scan: ListScan, card: Card, sample: Sample, room: int) -> TileScan:
    lists, pairs = scan.lists, (scan.n_queries - 1) * scan.n_probes + scan.max_probes
    room = max(room - 4 * lists.width * lists.rotated * scan.n_queries, 0)
    maximum = min(room // 2, _MAX_COARSE_BYTES) // (4 * lists.n_lists + 16)
    n_queries = even_batch(scan.n_queries, maximum, 2 * QUERY_TILE)
    product = Pairwise(
        n_queries, lists.n_lists, lists.columns, FLOAT32, Metric("sqeuclidean"), "3xtf32"
    )
    coarse = plan_pairwise(product, card, Overrides(), room // 2)
    assert coarse is not None

    # Long items hide the consumers' start and end, which only narrow rows notice; short ones share
    # the work out evenly, and keep what is in flight within the L2 cache.
    products = _query_tiles(scan) * ceil_div(lists.usual, ROW_TILE)
    span = max(1, min(64 // lists.steps, int(products / card.multiprocessors / 16)))
    card = card._replace(shared_memory=card.shared_memory - lists.scalar * _SCALAR_TERMS_BYTES)
    for steps in _stage_steps(lists):
        stages, code_stages, resident = _share_out_memory(lists, card, steps)
        if code_stages:
            tiles = TilePlan(True, ROW_TILE, card.multiprocessors, 1, span, 1, stages, steps, 0, 0)
            break
    else:
        tiles = plan_decoded(card, span, lists.steps)
    spans = ceil_div(lists.largest, span * ROW_TILE)
    first_tiles = min(
        lists.n_tiles // span + lists.n_lists, lists.n_tiles, scan.n_queries * scan.max_tiles
    )
    max_items = (pairs + _SLOT_PADDING) // QUERY_TILE * spans + first_tiles
    return TileScan(coarse, sample, max_items, code_stages, resident, tiles)


def _stage_steps(lists: ListShape) -> list[int]:
    """Of each of Hopper's stages, the best first. Only scalar codes have a choice."""
    if not lists.scalar:
        return [_STAGE_STEPS]
    return [4, 2] if lists.steps == 4 else [min(lists.steps, 3), _STAGE_STEPS]


def _share_out_memory(lists: ListShape, card: Card, steps: int) -> tuple[int, int, bool]:
    """Hopper's stages, its buffers for codes, and whether the codebooks stay; or no buffers."""
    chunks = 2 * steps
    chunk_bits = max(1, 8 // lists.part_width) * lists.bits or 128
    stage = 2 * STEP * steps * (ROW_TILE + QUERY_TILE)
    words = 2 + (steps * lists.bits if lists.scalar else ceil_div(chunks * chunk_bits, 32))
    codes = 4 * ROW_TILE * words
    room = card.shared_memory - RESERVED_BYTES - 256
    if lists.in_place:  # One buffer is being read while two fill.
        stages = (room - 3 * _PIECE_BUFFER) // stage
        return (stages, 3, False) if card.wgmma and stages >= 3 else (0, 0, False)
    resident = 0 < lists.book_bytes <= room - 4 * (stage + codes)
    if resident:
        room -= lists.book_bytes
    else:
        codes += lists.book_bytes // (lists.columns // 8) * chunks
    stages = min(room // (stage + codes), _MAX_SCALAR_STAGES if lists.scalar else 8)
    if not card.wgmma or stages < 3:
        return 0, 0, False
    return stages, min((room - stages * stage) // codes, 12), resident
