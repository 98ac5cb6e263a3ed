"""Plans for searching a graph: see cuda/kernels/graph_search.cu."""

from __future__ import annotations

from typing import NamedTuple

from ..protocol import Margin, Metric, Walk
from .pairwise import Pairwise, ProductPlan, plan_pairwise
from .search import even_batch
from .target import Card, Overrides
from .tiles import QUERY_TILE, ceil_div

_WARP = 32
_MOST_THREADS = 512
_MOST_BLOCKS = 16

_MOST_EDGES = 1024
"""That a block follows at once."""
_LONGEST_WALK = 4096
"""Beyond this ``itopk_size``, an exact search is faster."""
_FEW_QUERIES = 32
_WIDENING = 32
_MOST_WIDENED = 3
"""A walk that a margin makes long follows more rows at once, or the batch would wait for it."""
_STATIC_SHARED_BYTES = 1024


class GraphShape(NamedTuple):
    """What plans need to know about a graph."""

    degree: int
    n_entries: int
    width: int
    rotated: bool
    columns: int
    row_bytes: int
    """In the copy that is walked."""
    query_bytes: int
    """In shared memory."""


class GraphWalk(NamedTuple):
    """The shape of a search."""

    graph: GraphShape
    n_queries: int
    walk: Walk
    itemsize: int = 4
    margin: Margin | None = None


class WalkPlan(NamedTuple):
    """How a batch of queries walks a graph."""

    batch: int
    itopk_size: int
    n_candidates: int
    search_width: int
    blocks: int
    """For each query."""
    threads: int

    visited_bits: int
    finish_threads: int
    coarse: ProductPlan | None
    """For the distances to the entries. A few queries subtract."""
    fewest_allowed: int
    capacity: int
    """Of a block's list."""
    most_width: int
    widening: int
    """A step follows one more row for every so many that a list has beyond ``itopk_size``."""

    @property
    def margin_factor(self) -> float:
        """Each of several blocks sees fewer rows, and needs a wider margin for the same recall."""
        return 1 + 0.05 * (self.blocks.bit_length() - 1)


def plan_walk(
    search: GraphWalk, card: Card, overrides: Overrides, workspace: int
) -> WalkPlan | None:
    """Plan a search within ``workspace`` bytes, or return None if its list is too long to walk."""
    card = overrides.restrict(card)
    graph, n_queries, walk, itemsize, margin = search
    room = card.shared_memory - _STATIC_SHARED_BYTES
    blocks = _blocks(search, card, room)
    # Each of several blocks sees fewer rows, and needs a longer list for the same recall.
    size = walk.itopk_size if blocks == 1 else walk.itopk_size * 3 // 2
    usual = size if margin is None else max(size, margin.usual)
    capacity = size if margin is None else max(size + 1, margin.most)
    n_written = walk.n_candidates if margin is None else capacity
    # With few blocks, more threads and more parents shorten each walk. With many, they only wait
    # for each other and measure rows that a narrower walk would not.
    per_multiprocessor = ceil_div(n_queries * blocks, card.multiprocessors)
    least = 2 * _WARP if graph.row_bytes <= 256 else 4 * _WARP
    threads = min(_MOST_THREADS, max(least, _power_of_two_within(1024 // per_multiprocessor)))
    width = walk.search_width or (1 if threads == least else threads // 128) + size // blocks // 192
    widest = max(1, min(_WARP, size, _MOST_EDGES // max(graph.degree, 1)))
    width = most_width = min(width, widest)
    if margin is not None and walk.search_width is None:
        most_width = min(width + _MOST_WIDENED, widest)

    fixed = graph.query_bytes + 16 * capacity + 12 * max(most_width * graph.degree, _WARP) + 64
    too_long = fixed + 1024 > room or 2 * itemsize * blocks * n_written > room
    if too_long or (walk.itopk_size > _LONGEST_WALK and walk.falls_back):
        return None
    # A larger visited set would save fewer measurements than it costs in blocks.
    edges = (usual // blocks + 12) * max(graph.degree, 4)
    slots = _power_of_two_within(min(2 * edges, max(32 * threads, 16 * usual), (room - fixed) // 4))

    each = 4 * (graph.columns + graph.width * graph.rotated + graph.n_entries + 8)
    each += 8 * blocks * (n_written + 1) + 2 * graph.columns + 56
    batch = even_batch(n_queries, workspace * 3 // 4 // each, 2 * QUERY_TILE)
    coarse = None
    if n_queries > _FEW_QUERIES:
        product = Pairwise(batch, graph.n_entries, graph.columns, 4, Metric("sqeuclidean"), "tf32")
        coarse = plan_pairwise(
            product, card, Overrides(), workspace // 4 + batch * 2 * graph.columns
        )
        assert coarse is not None
        batch = coarse.batch
    work = (walk.n_candidates if margin is None else usual) * graph.width
    finish = 256 if per_multiprocessor <= 4 else _WARP if work <= 8192 else 4 * _WARP
    bits = slots.bit_length() - 1
    fewest = walk.fewest_allowed * size // walk.itopk_size
    fixed_effort = batch, size, walk.n_candidates, width, blocks, threads, bits, finish, coarse
    return WalkPlan(*fixed_effort, fewest, capacity, most_width, _WIDENING)


def _power_of_two_within(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def _blocks(search: GraphWalk, card: Card, room: int) -> int:
    """Several blocks take a query if they would otherwise be idle."""
    walk, degree, margin = search.walk, search.graph.degree, search.margin
    usual = walk.itopk_size if margin is None else max(walk.itopk_size, margin.usual)
    n_written = walk.n_candidates if margin is None else max(margin.most, 2 * walk.itopk_size)
    idle = card.multiprocessors // search.n_queries
    # A block's share of the edges must still lead to the whole list, in a step or two.
    spare = min(idle, degree // 4) if usual <= degree**2 // 8 else 1
    most = {"single_cta": 1, "multi_cta": max(spare, 2), "auto": spare}[walk.algo]
    fitting = room // (2 * search.itemsize * n_written)  # their candidates are merged
    return _power_of_two_within(min(most, _MOST_BLOCKS, max(usual // 2, 2), fitting))
