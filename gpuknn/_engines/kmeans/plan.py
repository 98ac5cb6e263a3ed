"""Plans for the nearest centre. Lloyd, k-means++, predict and argmin all take theirs from here."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from ..._core.base.elements import FLOAT32
from ..._core.base.types import Metric
from ..._core.device.card import Card, Overrides
from ..._core.tile import (
    QUERY_TILE,
    ROW_TILE,
    SHORT_TILE,
    STEP,
    STEP_BYTES,
    TilePlan,
    ceil_div,
    plan_gathered,
    plan_tiles,
    screen_row_bytes,
    screen_steps,
)

Kernel: TypeAlias = Literal["direct", "tensor", "unfused", "search", "grouped"]

_FUSED = ("direct", "tensor", "grouped")
_MAX_DIRECT_BYTES = 64
_MAX_TENSOR_CENTRES = 1 << 16
_MAX_GROUPED_CENTRES = 256
_INT8_WIDTHS = range(704, 1 << 16)
"""Narrower rows take longer to rank than to multiply, and wider ones could overflow a sum."""
_MIN_INT8_CENTRES = 4096
"""With fewer, the products take less time than measuring int8's candidates."""
_CHANGED_FOR_LISTED = 2.7
"""The share of points that change cluster is about this times the listed share to the fourth."""
_MAX_ZONES = 256
_MIN_ZONED_CENTRES = 30_000
_MIN_KEPT_ZONED_CENTRES = 12_000
"""With fewer, a point is near so many of the zones that `PruningPlan` does better."""
_MIN_ZONED_POINTS = 1 << 19
"""With fewer, drawing the zones on the host takes longer than the steps that they save."""
_ZONE_BATCH = 1 << 19
_BESIDE_AN_INT8_POINT = 196
"""The bytes of its bound, its factor and its keys."""


class NearestCentre(NamedTuple):
    """The shape of a nearest-centre problem."""

    n_points: int
    n_centres: int
    width: int
    real: np.dtype = FLOAT32
    """The type that the points are computed in."""
    metric: Metric = Metric("euclidean")
    trusting: bool = False
    """Whether one fp16 product may decide the labels."""
    groups: int = 1
    """Problems of this shape side by side. Only ``"grouped"`` runs them in one launch."""


class NearestPlan(NamedTuple):
    """Which kernel finds each point's nearest centre. The first four give the same labels."""

    kernel: Kernel
    """
    - ``"direct"`` subtracts, with the points in registers: Euclidean rows of up to 64 bytes.
    - ``"tensor"`` runs the tile loop, and measures close calls: Euclidean and cosine.
    - ``"unfused"`` stores tiles of distances, then reduces them: any metric.
    - ``"search"`` indexes the centres and searches them, as `NearestNeighbors` does.
    - ``"grouped"`` takes all the parts of product quantisation at once: up to 16 floats each.
    """
    batch: int
    """Points at a time."""
    tiles: TilePlan | None = None
    """How ``"tensor"`` runs the tile loop."""

    @property
    def fused(self) -> bool:
        """Whether one kernel both measures and reduces."""
        return self.kernel in _FUSED


class PruningPlan(NamedTuple):
    """When and how Lloyd's iteration keeps bounds. The limits are shares of the points."""

    max_changed: float
    """Bounds are kept once no more than this changed cluster in a step."""
    max_listed: float
    """A step that leaves more to the tile loop has cost more than a plain one."""
    max_gathered: float
    """More are not worth packing again."""
    n_movers: int
    """The centres that moved most, which are measured against every point."""
    batch: int
    """Listed points at a time."""
    is_slow: bool
    """Whether a labelling takes so long that a wait before it costs nothing."""


class ZonePlan(NamedTuple):
    """How Lloyd's iteration keeps a bound for each zone of centres."""

    n_zones: int
    tiles: TilePlan
    """Its span is a zone."""
    are_kept: bool
    """Whether a block keeps a zone's centres in shared memory."""
    batch: int
    """Points at a time."""
    max_share: float
    """Zones are given up once a step takes more than this share of the plain products."""


class _Rates(NamedTuple):
    """What one multiprocessor does in a cycle."""

    floats: int
    doubles: int
    products: int
    """fp16 multiply-adds, as far as the tile loop can feed them."""
    memory: int
    """Its share of the bytes from device memory."""


# By exact capability: 10.0 and 12.0 have little in common. Only 9.0 was measured.
_CONSUMER = _Rates(128, 2, 256, 4)
_RATES = {
    (7, 5): _Rates(64, 2, 256, 5),
    (8, 0): _Rates(64, 32, 650, 11),
    (9, 0): _Rates(128, 64, 650, 12),
    (10, 0): _Rates(128, 64, 650, 24),
    (10, 3): _Rates(128, 2, 650, 24),
}
_WGMMA_PRODUCTS = 1700
_LAUNCH = 7000  # cycles


def plan_nearest(
    shape: NearestCentre, card: Card, overrides: Overrides, workspace: int
) -> NearestPlan:
    """Choose the kernel with the lowest estimate, or the forced one if it can run."""
    card = overrides.restrict(card)
    # Unproven labels depend on the kernel, which must then not depend on the batch.
    cycles = _estimates(shape._replace(n_points=1 << 20) if shape.trusting else shape, card)
    kernel = cast(Kernel, overrides.nearest)
    if kernel not in cycles:
        fused: list[Kernel] = [name for name in cycles if name in _FUSED]
        choices = fused if fused and _favours_fused(shape, card) else list(cycles)
        kernel = min(choices, key=cycles.__getitem__)
    if kernel != "tensor":
        return NearestPlan(kernel, shape.n_points)
    steps, row_tiles = screen_steps(shape.width), ceil_div(shape.n_centres, ROW_TILE)
    packed = 2 * STEP * steps
    room = workspace - row_tiles * ROW_TILE * (packed + 2) - 2048
    batch = _batch(shape, room // (packed + 21))
    row_tile = SHORT_TILE if shape.n_centres <= SHORT_TILE else ROW_TILE
    tiles = plan_tiles(card, batch, row_tiles, steps, whole_rows=True, row_tile=row_tile)
    return NearestPlan(kernel, batch, tiles)


def plan_whole_rows(card: Card, n_points: int, n_centres: int, width: int) -> TilePlan:
    """Plan the tile loop for an epilogue that takes only tiles of 256 centres."""
    row_tiles = ceil_div(n_centres, ROW_TILE)
    return plan_tiles(card, n_points, row_tiles, screen_steps(width), whole_rows=True)


def plan_pruning(
    shape: NearestCentre, card: Card, overrides: Overrides, workspace: int
) -> PruningPlan | None:
    """Plan the bounds for the ``"tensor"`` kernel, or return None if they would not pay."""
    n_points, n_centres, width = shape[:3]
    if shape.trusting or overrides.prunes is False:
        return None
    columns = STEP * screen_steps(width)
    batch = _batch(shape, min(workspace // (2 * columns), max(n_points // 4, 1 << 17)))
    n_movers = round(n_centres / 16 / ROW_TILE) * ROW_TILE
    if overrides.prunes:
        return PruningPlan(1, 1, 0.9, n_movers or n_centres // 64 * 8, batch, is_slow=False)

    # In cycles for each point.
    rates = _RATES.get(card.capability, _CONSUMER)
    products = _WGMMA_PRODUCTS if overrides.restrict(card).wgmma else rates.products
    each = max(columns / products, 3 / 64)
    row = shape.real.itemsize * width / rates.memory
    plain, packing = n_centres * each, row + 2 * columns / rates.memory
    upkeep = (160 + 128 * bool(n_movers)) / rates.memory + row / 2 + n_movers * each
    fixed = 12 * _LAUNCH * card.multiprocessors / n_points
    max_listed = (plain - upkeep - fixed) / (1.1 * plain + packing)
    if max_listed < 0.15:
        return None
    is_slow = n_points * plain > 400 * _LAUNCH * card.multiprocessors
    max_changed = _CHANGED_FOR_LISTED * max_listed**4
    return PruningPlan(max_changed, max_listed, plain / (plain + packing), n_movers, batch, is_slow)


def plan_zones(
    shape: NearestCentre, card: Card, overrides: Overrides, workspace: int
) -> ZonePlan | None:
    """Plan the bounds for many centres, or return None if they would not pay."""
    n_points, n_centres, width = shape[:3]
    if n_points < _MIN_ZONED_POINTS and overrides.prunes != "zones":
        return None
    if shape.trusting or shape.metric.name not in ("euclidean", "cosine"):
        return None
    row_tiles, steps = ceil_div(n_centres, ROW_TILE), screen_steps(width)
    span = ceil_div(row_tiles, _MAX_ZONES)
    count = ceil_div(row_tiles, span)
    tiles, are_kept = plan_gathered(overrides.restrict(card), span, steps)
    batch = _batch(shape, min(_ZONE_BATCH, workspace // (16 * count + STEP_BYTES * steps + 160)))
    if overrides.prunes == "zones":
        return ZonePlan(count, tiles, are_kept, batch, math.inf)
    minimum = _MIN_KEPT_ZONED_CENTRES if are_kept else _MIN_ZONED_CENTRES
    pays = overrides.prunes is None and n_centres >= minimum
    return ZonePlan(count, tiles, are_kept, batch, 0.6) if pays else None


def seeds_in_rounds(n_points: int, n_centres: int, width: int, overrides: Overrides) -> bool:
    """Whether k-means++ makes many choices for each pass, and not scikit-learn's one by one."""
    if overrides.seeding:
        return overrides.seeding == "rounds"
    return n_points * width * max(n_centres, 256) >= 1 << 32


def stores_batch_distances(
    size: int, n_centres: int, width: int, overrides: Overrides, workspace: int
) -> bool:
    """Whether a mini-batch measures every pair, which is quicker than a wait for a fused kernel."""
    pairs = size * n_centres
    is_small = pairs * (width + 16) <= 1 << 30 and 16 * pairs <= workspace
    return is_small and overrides.nearest in (None, "unfused")


def tries_int8(shape: NearestCentre, card: Card, overrides: Overrides) -> bool:
    """Whether points that are used once are screened on int8 before ``"tensor"``."""
    if shape.trusting or shape.width >= _INT8_WIDTHS.stop or overrides.operand == "float16":
        return False
    is_large = shape.width in _INT8_WIDTHS and shape.n_centres >= _MIN_INT8_CENTRES
    return bool(overrides.operand) or (is_large and shape.n_points >= 8 * trial_points(card))


def plan_int8(
    shape: NearestCentre, card: Card, overrides: Overrides, workspace: int
) -> NearestPlan:
    """Plan that screen."""
    steps, row_tiles = screen_steps(shape.width, "rounded"), ceil_div(shape.n_centres, ROW_TILE)
    room = workspace - row_tiles * ROW_TILE * screen_row_bytes(shape.width, "rounded") - 2048
    batch = _batch(shape, room // (STEP_BYTES * steps + _BESIDE_AN_INT8_POINT))
    tiles = plan_tiles(
        overrides.restrict(card), batch, row_tiles, steps, whole_rows=True, operand="rounded"
    )
    return NearestPlan("tensor", batch, tiles)


def trial_points(card: Card) -> int:
    """How many points show whether int8 settles enough of them: a tile for each block."""
    return QUERY_TILE * card.multiprocessors


def _batch(shape: NearestCentre, maximum: int) -> int:
    batches = ceil_div(shape.n_points, max(1, maximum // ROW_TILE) * ROW_TILE)
    return min(shape.n_points, ceil_div(shape.n_points, batches * ROW_TILE) * ROW_TILE)


def plan_sums(card: Card, n_points: int, n_centres: int) -> int:
    """The points of a block in cuda/kmeans/cluster_sums.cu: the more, the fewer atomics."""
    # A move takes 4 bytes for each of its two clusters, which share 31 bits with the point.
    maximum = min(8192, (card.shared_memory - 6144) // 8, 1 << (31 - n_centres.bit_length()))
    blocks = card.multiprocessors * ceil_div(n_points, maximum * card.multiprocessors)
    return min(maximum, max(128, ceil_div(n_points, blocks)))


def _favours_fused(shape: NearestCentre, card: Card) -> bool:
    """Where cuVS measured its fused kernel to win on consumer Blackwell: PQ's widths."""
    narrow = shape.width <= 8 or (shape.width <= 16 and shape.n_centres >= 512)
    return narrow and card.capability in ((12, 0), (12, 1))


def _estimates(shape: NearestCentre, card: Card) -> dict[Kernel, float]:
    """The cycles that each kernel which can run would take, for one group."""
    m, n, width, real, metric, *_ = shape
    itemsize = real.itemsize
    rates = _RATES.get(card.capability, _CONSUMER)
    lanes = 0.8 * (rates.floats if real == FLOAT32 else rates.doubles)
    products = _WGMMA_PRODUCTS if card.wgmma else rates.products
    columns = STEP * screen_steps(width)

    def each(points_per_block: int) -> float:
        """The points that the busiest multiprocessor gets."""
        return points_per_block * ceil_div(m, points_per_block * card.multiprocessors)

    matrix = 2 * itemsize / rates.memory
    pairs = max(m, 64) * ceil_div(n, 128) * 128 / card.multiprocessors
    cycles: dict[Kernel, float] = {
        "unfused": 12 * _LAUNCH + pairs * ((2 * width + 40) / lanes + matrix)
    }
    if not metric.has_product_form:
        return cycles

    padded = SHORT_TILE if n <= SHORT_TILE else ceil_div(n, ROW_TILE) * ROW_TILE
    scan = max(columns / products, 3 / 64)
    passes = (2 * itemsize * width + 4 * columns + 60) / rates.memory
    index = n * (3 * itemsize * width + 2 * columns) / rates.memory / card.multiprocessors
    spread = max(m, 128) / card.multiprocessors
    cycles["search"] = 25 * _LAUNCH + index + spread * (1.2 * padded * scan + passes + 5000)
    if metric.name == "inner_product":
        return cycles
    if n <= _MAX_TENSOR_CENTRES:
        # In few dimensions centres lie close together, and many calls are close.
        close_calls = min(n, n ** (1 + 2 / width) / 15_000)
        cycles["tensor"] = (
            14 * _LAUNCH + index + each(128) * (padded * scan + passes + close_calls + 12)
        )
    if "euclidean" in metric.name and width * itemsize <= _MAX_DIRECT_BYTES:
        registers = max(2, 1 << (width - 1).bit_length())
        cycles["direct"] = 2 * _LAUNCH + each(512) * (n + 48) * (2 * registers + 2) / lanes
        if shape.groups > 1 and real == FLOAT32 and n <= _MAX_GROUPED_CENTRES:
            cycles["grouped"] = _LAUNCH / shape.groups + spread * (n + 48) * (registers + 1) / lanes
    return cycles
