"""Plans for searching a graph: see cuda/graph/graph_search.cu."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.base.elements import FLOAT32
from ..._core.base.types import Metric, Precision
from ..._core.device.card import Card, Overrides
from ..._core.tile import QUERY_TILE, ceil_div
from ..distances.plan import Pairwise, ProductPlan, plan_pairwise
from ..exact.plan import even_batch
from ..index import Margin
from .ops import Beam

_WARP = 32
_MAX_THREADS = 512
_MAX_BLOCKS = 16

_MAX_EDGES = 1024
"""That a block follows at once."""
_MAX_BEAM_WIDTH = 4096
"""Beyond this ``itopk_size``, an exact search is faster."""
_FEW_QUERIES = 32
_LARGE_BEAM = 256
"""So few blocks of this capacity fit a multiprocessor that each needs more threads to fill it."""
_MAX_WIDENED = 3
"""A search that a margin makes long follows more rows at once, or the batch would wait for it.
With long rows that only pays while the card is not full."""
_STATIC_SHARED_BYTES = 1536
"""With the codebook of product codes."""


class GraphShape(NamedTuple):
    """What plans need to know about a graph."""

    degree: int
    n_entries: int
    width: int
    rotated: bool
    columns: int
    row_bytes: int
    """In the compressed copy."""
    query_bytes: int
    """In shared memory."""
    has_bits: bool = False
    """Then its entries are rows too, which no product measures."""
    n_centres: int = 0
    """Of product codes. They are measured with the entries, and finely, as costs build on that."""


class BeamSearch(NamedTuple):
    """The shape of a search."""

    graph: GraphShape
    n_queries: int
    beam: Beam
    itemsize: int = 4
    margin: Margin | None = None


class BeamPlan(NamedTuple):
    """How a batch of queries traverses a graph."""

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
    min_allowed: int
    capacity: int
    """Of a block's beam."""
    max_width: int
    widening: int
    """A step follows one more row for every so many that a beam has beyond ``itopk_size``."""
    n_followed: int

    @property
    def margin_factor(self) -> float:
        """Each of several blocks sees fewer rows, and needs a wider margin for the same recall."""
        return 1 + 0.05 * (self.blocks.bit_length() - 1)


def plan_beam_search(
    search: BeamSearch, card: Card, overrides: Overrides, workspace: int
) -> BeamPlan | None:
    """Plan a search within ``workspace`` bytes, or return None if its beam is too wide."""
    card = overrides.restrict(card)
    graph, n_queries, beam, itemsize, margin = search
    room = card.shared_memory - _STATIC_SHARED_BYTES
    blocks = _blocks(search, card, room)
    # Each of several blocks sees fewer rows, and needs a wider beam for the same recall.
    size = beam.itopk_size if blocks == 1 else beam.itopk_size * 3 // 2
    usual = size if margin is None else max(size, margin.usual)
    capacity = size if margin is None else max(size + 1, margin.maximum)
    n_written = beam.n_candidates if margin is None else capacity
    # With few blocks, more threads and more parents shorten each search. With many, they only wait
    # for each other and measure rows that a narrower search would not.
    per_multiprocessor = ceil_div(n_queries * blocks, card.multiprocessors)
    is_short, is_large = graph.row_bytes <= 256, capacity >= _LARGE_BEAM
    min_threads = 2 * _WARP if is_short and not is_large else 4 * _WARP
    threads = min(_MAX_THREADS, max(min_threads, _power_of_two_within(1024 // per_multiprocessor)))
    width, slots_for_each = 1 if threads == min_threads else threads // 128, 16
    if is_short and is_large and threads == min_threads:  # Merging costs more than measuring.
        width, slots_for_each = 3, 8
    width = beam.search_width or width + size // blocks // 192
    widest = max(1, min(_WARP, size, _MAX_EDGES // max(graph.degree, 1)))
    width = max_width = min(width, widest)
    if margin is not None and beam.search_width is None:
        max_width = min(width + _MAX_WIDENED, widest)

    fixed = graph.query_bytes + 16 * capacity + 12 * max(max_width * graph.degree, _WARP) + 64
    too_wide = fixed + 1024 > room or 2 * itemsize * blocks * n_written > room
    if too_wide or (beam.itopk_size > _MAX_BEAM_WIDTH and beam.falls_back):
        return None
    # A larger visited set would save fewer measurements than it costs in blocks.
    edges = (usual // blocks + 12) * max(graph.degree, 4)
    slots = max(32 * threads, slots_for_each * usual)
    slots = _power_of_two_within(min(2 * edges, slots, (room - fixed) // 4))

    n_measured = graph.n_entries + graph.n_centres
    each = 4 * (graph.columns + graph.width * graph.rotated + n_measured + 8)
    each += 8 * blocks * (n_written + 1) + 2 * graph.columns + 56
    batch = even_batch(n_queries, workspace * 3 // 4 // each, 2 * QUERY_TILE)
    coarse = None
    if n_queries > _FEW_QUERIES and not graph.has_bits:
        precision: Precision = "3xtf32" if graph.n_centres else "tf32"
        product = Pairwise(
            batch, n_measured, graph.columns, FLOAT32, Metric("sqeuclidean"), precision
        )
        coarse = plan_pairwise(
            product, card, Overrides(), workspace // 4 + batch * 2 * graph.columns
        )
        assert coarse is not None
        batch = coarse.batch
    work = (beam.n_candidates if margin is None else usual) * graph.width
    finish = 256 if per_multiprocessor <= 4 else _WARP if work <= 8192 else 4 * _WARP
    bits = slots.bit_length() - 1
    min_allowed = beam.min_allowed * size // beam.itopk_size
    fixed_effort = batch, size, beam.n_candidates, width, blocks, threads, bits, finish, coarse
    widening = 24 if is_short or threads > min_threads else 128
    n_followed = beam.n_followed or capacity
    return BeamPlan(*fixed_effort, min_allowed, capacity, max_width, widening, n_followed)


def _power_of_two_within(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def _blocks(search: BeamSearch, card: Card, room: int) -> int:
    """Several blocks take a query if they would otherwise be idle."""
    beam, degree, margin = search.beam, search.graph.degree, search.margin
    usual = beam.itopk_size if margin is None else max(beam.itopk_size, margin.usual)
    n_written = beam.n_candidates if margin is None else max(margin.maximum, 2 * beam.itopk_size)
    idle = card.multiprocessors // search.n_queries
    # A block's share of the edges must still lead to the whole beam, in a step or two.
    spare = min(idle, degree // 4) if usual <= degree**2 // 8 else 1
    maximum = {"multi_cta": max(spare, 2), "auto": spare}.get(beam.algo, 1)
    fitting = room // (2 * search.itemsize * n_written)  # their candidates are merged
    return _power_of_two_within(min(maximum, _MAX_BLOCKS, max(usual // 2, 2), fitting))
