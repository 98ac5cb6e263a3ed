"""Plans for exact search: which route a query takes, and in what batches."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Literal, NamedTuple, TypeAlias

from scipy.special import bdtrc

from ...._core.base.types import Metric
from ...._core.device.card import Card, Overrides
from ...._core.tile import (
    QUERY_TILE,
    ROW_TILE,
    STEP_BYTES,
    Operand,
    TilePlan,
    ceil_div,
    plan_tiles,
    screen_row_bytes,
    screen_steps,
)

Structure: TypeAlias = Literal["tree", "screen"] | None

_TREE_WIDTH = 4
_TREE_BUFFER_BYTES = 32 << 10

_STATIC_SHARED_BYTES = 9 << 10  # a selecting kernel declares at most this much itself

_SHORTFALL = 1e-6
"""The chance that a sampled threshold lets too few rows through, which costs a second attempt."""
_LISTED_COST = 50
"""The multiprocessor cycles that one listed row costs, in the scan and afterwards."""
_SCORING_CYCLES = {"float16": 0, "rounded": 26}
"""What turning a tile's integer sums into scores takes for each query, however few the steps."""
_MAX_GATHERING = 1024
"""Each tile of queries gathers the rows for itself, while two share a packed tile."""
_BESIDE_A_QUERY = 76
"""The bytes of its bound, factor, threshold and count."""

_SMALL_PROBLEM = 1 << 27
"""Multiply-adds that take less time than the launches of a screened search."""


class Screening(NamedTuple):
    """What a screen multiplies, and how well that tells its rows apart."""

    operand: Operand = "float16"
    storage: Literal["packed", "in place", "none"] = "packed"
    """With ``"none"``, each pass packs the rows anew, a part at a time."""
    excess: float = 1.0
    """How many rows pass a threshold, for each that exact scores would let through."""
    overflows: float = 0.0
    """The share of queries whose lists overflow."""
    is_tried: bool = False
    """Whether those two have been measured."""


class Search(NamedTuple):
    """The shape of a search."""

    n_queries: int
    n_rows: int
    width: int
    k: int
    itemsize: int
    """Of the queries, and so of the distances."""
    structure: Structure
    """What ``fit`` built."""
    attempt: int = 0
    """How many plans have left these queries unanswered."""
    trusting: bool = False
    """Whether one fp16 product may decide the neighbours."""
    screening: Screening = Screening()

    @property
    def steps(self) -> int:
        return screen_steps(self.width, self.screening.operand)

    @property
    def packs_parts(self) -> bool:
        """Whether each pass packs the rows: if it must, or if that is quicker than gathering."""
        storage = self.screening.storage
        return storage == "none" or (storage == "in place" and self.n_queries > _MAX_GATHERING)


class SelectPlan(NamedTuple):
    """How a block keeps its best k: see cuda/core/select.cuh."""

    threads: int
    capacity: int
    in_shared: bool

    def spilled_bytes(self, itemsize: int) -> int:
        return 0 if self.in_shared else 2 * itemsize * self.capacity


class ScreenPlan(NamedTuple):
    """Discard rows on the tensor cores, then decide directly: see cuda/exact/screen.cu."""

    batch: int
    sample_tiles: int
    sample_group: int
    rank: int
    folds: int
    list_capacity: int
    part_tiles: int
    caution: float
    trusting: bool
    sample: TilePlan
    scan: TilePlan
    threshold: SelectPlan
    finish: SelectPlan


class DirectPlan(NamedTuple):
    """Compute every distance: see cuda/exact/direct.cu."""

    batch: int
    chunk: int
    select: SelectPlan


class TreePlan(NamedTuple):
    """Traverse a tree of boxes: see cuda/exact/tree_search.cu."""

    batch: int
    select: SelectPlan


SearchPlan: TypeAlias = ScreenPlan | DirectPlan | TreePlan


class Sample(NamedTuple):
    """The rows that a threshold is guessed from."""

    tiles: int
    group: int
    rank: int
    listed: float
    """How many rows are expected to pass the threshold."""

    @property
    def minima(self) -> int:
        return self.tiles * ROW_TILE // self.group


def plan_structure(width: int, metric: Metric, overrides: Overrides) -> Structure:
    """Choose what ``fit`` builds beside the rows."""
    if not (metric.has_product_form or metric.takes_bits):
        return None
    if overrides.search is not None:
        return "screen" if overrides.search == "screen" else None
    return (
        "tree" if width <= _TREE_WIDTH and metric.name in ("euclidean", "sqeuclidean") else "screen"
    )


def plan_search(search: Search, card: Card, overrides: Overrides, workspace: int) -> SearchPlan:
    """Plan a search within ``workspace`` bytes, or for one query at a time if that is too few.

    A `ScreenPlan` may leave queries unanswered. Those are planned again with the next ``attempt``:
    first with a threshold that cannot fall short and longer lists, and then directly.
    """
    card = overrides.restrict(card)
    structure = None if overrides.search == "direct" else search.structure
    if structure == "tree":
        select = plan_select(search.k, 32, search.itemsize, card)
        if 2 * search.itemsize * select.capacity <= _TREE_BUFFER_BYTES:
            return TreePlan(search.n_queries, select)
    if (
        structure == "screen"
        and search.attempt < 2
        and (overrides.search or worth_screening(search))
    ):
        return plan_screen(search, card, workspace, _sample_for(search))
    return _plan_direct(search, card, workspace)


def worth_screening(search: Search) -> bool:
    """Whether the products save more than their launches cost."""
    work = max(search.n_queries, 64) * search.n_rows * (search.width + 16)
    # A trusting search always screens, so that its answers do not depend on the batch.
    return (search.trusting or work > _SMALL_PROBLEM) and 16 * search.k <= search.n_rows


def plan_select(k: int, threads: int, itemsize: int, card: Card, room: int = 0) -> SelectPlan:
    """A buffer for k, some room to collect in, and one more entry from every thread."""
    capacity = 1 << (k + k // 2 + threads - 1).bit_length()
    capacity = min(max(capacity, min(room, 2048) + threads), 2**31 - 1)
    in_shared = 2 * itemsize * capacity <= card.shared_memory - _STATIC_SHARED_BYTES
    return SelectPlan(threads, capacity, in_shared)


def select_threads(k: int, batch: int, card: Card) -> int:
    if k > 2048 or batch <= card.multiprocessors:
        return 512
    return 256 if k > 256 else 128


def even_batch(n_queries: int, maximum: int, multiple: int) -> int:
    """The size of the fewest equal batches of at most ``maximum``, in whole tiles if possible."""
    if n_queries <= maximum or maximum < multiple:
        return max(1, min(n_queries, maximum))
    batches = ceil_div(n_queries, maximum // multiple * multiple)
    return ceil_div(n_queries, batches * multiple) * multiple


def _plan_direct(search: Search, card: Card, workspace: int) -> DirectPlan:
    select = plan_select(search.k, 512 if search.n_rows > 8192 else 128, search.itemsize, card)
    spilled = select.spilled_bytes(search.itemsize)
    # Enough queries to fill the card with selections; the rest of the room goes to longer chunks.
    wanted = min(search.n_queries, 8 * card.multiprocessors)
    chunk = min(search.n_rows, max(workspace // (2 * wanted * search.itemsize), 2 * search.k, 128))
    maximum = (workspace - 512) // ((chunk + 3) * search.itemsize + spilled)
    return DirectPlan(even_batch(search.n_queries, maximum, 64), chunk, select)


def sample_of(search: Search, tiles: int, shortfall: float = _SHORTFALL) -> Sample:
    """The threshold to take from the first ``tiles`` tiles, which are an even share of the rows."""
    k, share = search.k, min(1.0, tiles * ROW_TILE / search.n_rows)
    # It falls short if `rank` of the k - 1 nearest rows happen to be in the sample.
    rank = 1 + bisect_left(range(k - 1), True, key=lambda j: bdtrc(j, k - 1, share) <= shortfall)
    group = 64 if tiles * ROW_TILE >= 4 * 64 * rank else 8
    groups = share * search.n_rows / group
    if rank >= groups:
        return Sample(tiles, group, rank, search.n_rows)
    return Sample(tiles, group, rank, -groups * math.log1p(-rank / groups) / share)


def _tile_cycles(search: Search) -> float:
    """What a multiprocessor takes for one query and one tile of rows."""
    products = 2 * search.steps + 4
    # Below a few hundred queries, reading a tile takes longer than multiplying it.
    reading = products * 256 / search.n_queries
    return max(products, reading, _SCORING_CYCLES.get(search.screening.operand, 21))


def _sample_cycles(search: Search, sample: Sample) -> float:
    listed = sample.listed * search.screening.excess
    return sample.tiles * _tile_cycles(search) + sample.minima + listed * _LISTED_COST


def _cheapest_sample(search: Search) -> Sample:
    samples = (sample_of(search, ceil_div(search.n_rows, ROW_TILE << shift)) for shift in range(7))
    return min(samples, key=lambda sample: _sample_cycles(search, sample))


def expected_listed(search: Search) -> float:
    """The rows that a first attempt lists for a query, if its scores are exact."""
    return _cheapest_sample(search).listed


def query_cycles(search: Search) -> float:
    """Estimate what a multiprocessor takes for each query of a first attempt."""
    scan = search.n_rows / ROW_TILE * _tile_cycles(search)
    measured = search.k * search.screening.excess * (search.width / 3 + 30)
    return scan + _sample_cycles(search, _cheapest_sample(search)) + measured


def list_capacity(search: Search, workspace: int) -> int:
    """The rows that a screen has room to list for a query, whatever it expects."""
    if (
        search.attempt
    ):  # Past a sixteenth of the rows, measuring a list costs more than all of them.
        return min(max(search.n_rows // 16, 1 << 14), 1 << 17)
    # Wide rows have more near-ties, and their scan costs too much to repeat.
    usual = 8192 if screen_steps(search.width) >= 16 else 4096
    workspace -= workspace // 3 * search.packs_parts
    # In a small workspace, many small batches cost more than a few second attempts.
    return min(usual, max(workspace // (8 * min(search.n_queries, 6000)), 512))


def plan_batch(search: Search, each: int, workspace: int) -> tuple[int, int]:
    """Return the queries of a batch that need ``each`` more bytes, and the tiles of a part."""
    packed, part_tiles = STEP_BYTES * search.steps, 0
    if search.packs_parts:
        tile_bytes = ROW_TILE * screen_row_bytes(search.width, search.screening.operand)
        part_tiles = even_batch(ceil_div(search.n_rows, ROW_TILE), workspace // 3 // tile_bytes, 1)
        workspace -= part_tiles * tile_bytes
    maximum = (workspace - 2 * QUERY_TILE * (packed + 4) - 3072) // (
        packed + _BESIDE_A_QUERY + each
    )
    return even_batch(search.n_queries, maximum, 2 * QUERY_TILE), part_tiles


def plan_pass(search: Search, card: Card, batch: int, tiles: int, part_tiles: int) -> TilePlan:
    """Plan a pass of a batch over the first ``tiles`` tiles."""
    in_place = search.screening.storage == "in place" and not part_tiles
    return plan_tiles(
        card,
        batch,
        min(tiles, part_tiles or tiles),
        search.steps,
        operand=search.screening.operand,
        in_place=in_place,
    )


def _caution(search: Search, is_thin: bool) -> float:
    """The share of the error bound that a threshold allows for.

    The real error of a wide product is a small part of its bound, and a thin sample's threshold
    has room to spare. Allowing for all of the bound would only lengthen the lists.
    """
    if search.screening.operand != "float16":
        return min(1.0, (0.5 if is_thin else 4 + 4 * search.attempt) / math.sqrt(search.width))
    return 2**-10 if search.trusting else 1 / 8 if search.steps >= 16 and is_thin else 1.0


def _sample_for(search: Search) -> Sample:
    if search.attempt:
        return sample_of(search, ceil_div(search.n_rows, ROW_TILE))
    return _cheapest_sample(search)


def plan_screen(search: Search, card: Card, workspace: int, sample: Sample) -> ScreenPlan:
    """Plan a screened search whose thresholds come from this sample."""
    row_tiles = ceil_div(search.n_rows, ROW_TILE)
    listed = math.ceil(3 * sample.listed * search.screening.excess)
    capacity = min(search.n_rows, max(list_capacity(search, workspace), listed))

    threads = select_threads(search.k, search.n_queries, card)
    if threads == 128 and search.k <= 16:  # More blocks then share a multiprocessor.
        threads = 64
    # Few of the lowest minima share a fold, so folding barely loosens the threshold.
    folds = min(sample.minima, max(64, 1 << (5 * sample.rank).bit_length()))
    threshold = plan_select(sample.rank, 64 if folds <= 64 else 128, 4, card, room=folds)
    finish = plan_select(search.k, threads, search.itemsize, card)
    spilled = max(threshold.spilled_bytes(4), finish.spilled_bytes(search.itemsize))
    batch, part_tiles = plan_batch(
        search, max(8 * capacity, 4 * sample.minima) + spilled, workspace
    )
    return ScreenPlan(
        batch=batch,
        sample_tiles=sample.tiles,
        sample_group=sample.group,
        rank=sample.rank,
        folds=folds,
        list_capacity=capacity,
        part_tiles=part_tiles,
        caution=_caution(search, is_thin=4 * sample.tiles <= row_tiles),
        trusting=search.trusting,
        sample=plan_pass(search, card, batch, sample.tiles, part_tiles),
        scan=plan_pass(search, card, batch, row_tiles, part_tiles),
        threshold=threshold,
        finish=finish,
    )
