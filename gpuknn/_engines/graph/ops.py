"""The operations that build a graph index, and search it."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Found, Metric
from ..._core.device.backend import Backend
from ..._core.device.operation import operation
from ..codes import Quantiser, Space
from ..filters import Subset
from ..index import Attempt, Margin

CONTRASTS = (0.6, 0.8)
"""The range within which a query's contrast changes its margin: see `Graph.attempt`."""
CODED_LENGTH = 64.0
"""See `Compression.quantiser`."""
MAX_ROWS = 2**30 - 1
"""On a GPU, where a beam keeps a flag beside each row number."""
MAX_DEGREE = 1024
"""Of any graph that a backend is given."""


class Compression(NamedTuple):
    """The copy of the rows that a search traverses. The CPU reads the rows themselves."""

    kind: Literal["fp16", "int8", "pq"] | None
    """None stands for the rows themselves, and so does ``"int8"`` if they are int8 or uint8. Bits
    have no other."""
    space: Space
    """Holds the metric. Only under ``"pq"``, where it is the quantiser's, has it several parts.
    Nothing else of it is used for bits."""
    gain: float = 1.0
    """``"fp16"`` and ``"int8"`` round ``gain * point``, kept within 65,504 or 127. A query is not
    rounded for ``"fp16"``, and for ``"int8"`` to a step of 1/127 of its largest coordinate."""
    quantiser: Quantiser | None = None
    """For ``"pq"``: up to 65,536 centres, and parts of up to 4 columns that share one codebook. A
    residual is scaled to `CODED_LENGTH` to find its codewords, and has a scale of its own."""


class Beam(NamedTuple):
    """The settings of a graph search."""

    itopk_size: int
    """The rows that the beam holds: from k to the row count."""
    n_candidates: int
    """The first of those, from k to ``itopk_size``, that are measured exactly at the end."""
    search_width: int | None = None
    """The rows whose edges it follows at once. None leaves that to the backend."""
    algo: Literal["auto", "single_cta", "multi_cta", "persistent"] = "auto"
    """On a GPU, whether one block or several take a query. The last is as ``"single_cta"``, and
    lets a resident kernel repeat the search."""
    falls_back: bool = True
    """Whether an exact search answers the queries that a beam cannot. If not, they raise
    RuntimeError, which lets a test be sure of what ran."""
    min_allowed: int = 0
    """With a subset, a beam cannot answer if it ends with ``itopk_size`` rows, of which
    fewer than this are allowed. The allowed rows are then too far off for it to rank them."""
    n_followed: int | None = None
    """Without a margin: once a beam is full, only its first so many rows have their edges
    followed, rather than all."""


class Graph(Protocol):
    """Rows and their edges, ready to search. Threads can share it."""

    @property
    def nbytes(self) -> int:
        """The backend's memory that this holds, besides the vectors and the edges."""

    def with_entries(self, entries: np.ndarray) -> Graph:
        """Return the same graph, sharing its memory, with other entries."""

    def search(
        self,
        queries: Array,
        k: int,
        beam: Beam,
        hidden: Array | None = None,
        allowed: Subset | None = None,
        starts: Array | None = None,
    ) -> Found:
        """Return the distances and int64 row numbers of ``k`` distinct rows for each query.

        A search starts from the nearest entry and some of the next nearest. It keeps the best rows
        that it has seen, and ends when it has followed the edges of them all. It cannot answer if
        it reaches fewer than ``k`` rows, or if ``itopk_size`` is in the thousands and so beyond a
        GPU's shared memory.

        ``hidden`` has an int32 row, or -1, for each query, which is never visited or returned. Rows
        that are not ``allowed`` are visited like any other, but are no candidates, and do not count
        towards ``k``. At least ``k`` must be allowed, besides a hidden one. ``starts`` has an int32
        row for each query, at which it starts instead.

        Distances are those of `knn`, and each answer is sorted by (distance, row). Raises
        `BadValueError` if a query is not finite.
        """

    def attempt(
        self,
        queries: Array,
        k: int,
        beam: Beam,
        margin: Margin,
        hidden: Array | None = None,
        allowed: Subset | None = None,
    ) -> Attempt:
        """As `search`, and keep every other row within a margin too, up to ``margin.maximum``.

        That is at least twice ``itopk_size``, or else the row count. Of the allowed rows so far,
        let b be the squared distance to the k-th, and a that to the anchor, which has k // 4 before
        it or, where k allows, at least 2. The margin reaches the rows within (a + b + share b) / 2.
        So it holds few where the nearest stand out, and many where they do not. Under inner product
        a and b are the distances themselves, and ``share`` is of the query's length times its step
        in the `Space`. A count of bits is a squared distance as it is.

        With 128 entries or more, and under any other metric, ``share`` is multiplied by the cube
        of the contrast, kept within `CONTRASTS`, over the highest of those. The contrast is b over
        the squared distance to about the 22nd nearest entry: low for a query among the rows, and
        high for one between them.

        A beam that holds ``margin.maximum`` rows may end early, and its answer is doubtful.
        """


@operation
def keep_neighbors(backend: Backend, neighbors: Array, rows: np.ndarray, found: Array) -> None:
    """Write the int64 answers for some rows as their edges in an int32 k-NN graph.

    ``found`` has one column more. Each answer loses its own row or, without that, its last.
    """


@operation
def splice(
    backend: Backend, neighbors: Array, members: np.ndarray, adjacency: Array, n_kept: int
) -> None:
    """Refill the edges of some distinct rows of a k-NN graph, past their first ``n_kept``.

    ``adjacency`` has as many edges, to places in ``members``, for each of the first of those. They
    are taken in order, without those that a row has kept.
    """


@operation
def descend(backend: Backend, vectors: Array, metric: Metric, neighbors: Array) -> Array:
    """Return a k-NN graph after one round of NN-descent. It may take the memory of ``neighbors``.

    A row's new edges are the nearest, by (distance, row), of the other rows among: its edges, its
    first 16 reverse edges (see `add_reverse_edges`), and the first 16 edges of each of the
    first 8 of either. Edges are reversed only from the first 16 places of a row.
    """


@operation
def direct_edges(backend: Backend, neighbors: Array, degree: int) -> Array:
    """Return the int32 edges, ``degree`` for each row, that the rows of a k-NN graph keep.

    A row of ``neighbors`` has distinct other rows, nearest first, and at least ``degree``. An edge
    from A to B has a detour for each row that comes before B in A's list, and has B anywhere in its
    own. A keeps its first ``degree`` edges by (detours, place).
    """


@operation
def add_reverse_edges(backend: Backend, edges: Array) -> None:
    """Give up to half of each row's places to reverse edges.

    1. B's reverse edges go to the rows A that have an edge to it, in order of (that edge's
       place, ``(0x9E3779B1 * A + 0x85EBCA77 * B) % 2**32 >> 22``, A). The hash shares out
       the copies of one row among their neighbours.
    2. A row's new edges are the first ``degree`` distinct rows among: the first
       ``ceil(degree / 2)`` that it had, its first ``degree // 2`` reverse edges, and the rest
       that it had.
    """


@operation
def extend_graph(
    backend: Backend, vectors: Array, metric: Metric, edges: Array, neighbors: Array
) -> Array:
    """Return a graph with more rows, and leave ``edges`` as it is.

    ``neighbors`` has the new rows' lists, as for `direct_edges` but in int64, over the old rows
    and the new. The degree is that of ``edges``, and at least 1.

    1. A new row keeps edges as there. The list of an old row is its edges.
    2. The reverse edges are as for `add_reverse_edges`, of what the new rows kept.
    3. A new row's edges are as there. An old row B with no reverse edge keeps its edges.
    4. Otherwise B's edges and its first ``degree`` reverse edges are sorted by (distance, row).
       The first ``ceil(degree / 2)`` begin its list. The rest of the list is the first of the
       others by (B's place among that row's first ``ceil(degree / 2)`` edges, distance, row).
       Those are its edges as given, or as kept if it is new, and without B count as last.
    """


@operation
def unreachable(backend: Backend, edges: Array, entries: np.ndarray) -> np.ndarray:
    """Return, ascending and on the host, the rows that no path from an entry leads to."""


@operation
def make_graph(
    backend: Backend, vectors: Array, edges: Array, entries: np.ndarray, compression: Compression
) -> Graph:
    """Prepare finite rows for search, from distinct entries whose numbers are on the host.

    It keeps references to ``vectors``, which may be from `Backend.host_empty`, and to ``edges``,
    and sees what `put` does to those. A single row has edges of shape (1, 0).
    """
