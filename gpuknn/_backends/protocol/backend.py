"""The operations that a backend offers to the algorithms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from .answers import Found, Subset, Voters, Within
from .basics import Array, ExactIndex, Metric, Precision
from .clusters import Partition
from .graphs import Compression, Graph
from .lists import Coder, Quantiser, Space


class Backend(Protocol):
    """Coarse operations, each about as wide as a fused kernel."""

    @property
    def name(self) -> str:
        """What ``device_`` reports: ``"cpu"`` or ``"cuda:N"``."""

    def scope(self, X: object) -> AbstractContextManager[object]:
        """Make the device, and the stream that the owner of ``X`` works on, current.

        Every other method is called inside such a scope.
        """

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array, or raise MemoryError."""

    def host_empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Allocate an array on the host that this backend can read in place."""

    def asarray(self, X: Any, dtype: DTypeLike, *, copy: bool = False) -> Array:
        """Bring a 2-D NumPy or CuPy array of any layout into this backend's memory."""

    def to_numpy(self, array: Array, out: np.ndarray | None = None) -> np.ndarray:
        """Bring a 1-D or 2-D array to the host, into a C-contiguous ``out`` if one is given."""

    def free_bytes(self) -> int | None:
        """Return the memory that can still be allocated, at most; None on the CPU."""

    def stream(self, X: Any, dtype: DTypeLike, size: int) -> Iterator[Array]:
        """Yield `asarray` of ``size`` rows at a time. Each part lasts until the next is asked for.

        From the host to a GPU, the next is copied meanwhile, so two are in its memory.
        """

    def prepare(self, rows: Array, metric: Metric, n_finite: int = 0) -> ExactIndex:
        """Prepare ``rows`` for `knn`. The index keeps a reference to them.

        Raises `BadValueError` if the metric cannot take one of their values. The first ``n_finite``
        rows are known to be finite, which may save a pass over them.
        """

    def check_finite(self, rows: Array) -> None:
        """Raise `BadValueError` unless a 2-D array of floats is finite. Either way, any stream may
        read the array afterwards."""

    def subset(
        self, mask: Any, numbers: Array | None = None, among: Subset | None = None
    ) -> Subset:
        """Return the rows ``i`` of ``among`` for which ``mask[numbers[i]]`` is true.

        ``mask`` is a 1-D bool array, NumPy's or CuPy's, of any layout, and may change afterwards.
        ``numbers`` are int64 and by default all of its places. No array is empty.
        """

    def knn(
        self,
        index: Any,
        queries: Array,
        k: int,
        precision: Precision,
        allowed: Subset | None = None,
    ) -> Found:
        """Return each query's ``k`` nearest rows, of at least ``k`` that are ``allowed``.

        ``queries`` are at least as precise as the rows, and give the distances their type. An
        answer does not depend on the other queries. With ``allowed``, the precision is exact.
        Raises `BadValueError` if the metric cannot take one of the queries' values.
        """

    def knn_among(
        self, rows: Array, metric: Metric, queries: Array, k: int, allowed: Subset | None
    ) -> Found:
        """As `knn`, for finite rows that are not prepared, and may be from `host_empty`.

        It takes time for the allowed rows only.
        """

    def within(
        self,
        index: Any,
        queries: Array,
        radius: float,
        first: int | None = None,
        by_row: bool = False,
        maximum: int | None = None,
    ) -> Within:
        """Return the rows whose distance, as `knn` gives it, is at most ``radius``.

        The radius may be negative or infinite, and is rounded to the queries' type. If the queries
        are the rows from ``first`` on, none finds itself. A query's rows are sorted by (distance,
        row), or else ``by_row``. Raises as `knn` does, and MemoryError if there are more than
        ``maximum`` in all; a GPU knows that before it stores them.
        """

    def count_within(self, index: Any, queries: Array, radius: float) -> np.ndarray:
        """Return, on the host, how many rows `within` finds for each query, keeping none."""

    def drop_self(self, distances: Array, indices: Array, own: int | np.ndarray) -> Found:
        """Take one column out of the answers for the rows ``own``, or for those from ``own`` on.

        Each loses its own number. If copies have crowded that out, so that all its distances are
        equal, it loses its first entry; if nearer rows have, as under inner product, its last. So
        does one whose number in ``own``, which is on the host, is -1.
        """

    def merge(self, first: Found, second: Found, offset: int, k: int) -> Found:
        """Return the first ``k`` entries of two answers together, padded with (infinity, -1).

        ``offset`` is added to the second's row numbers, after which the two have none in common.
        Their distances have one type, neither is padded, and either may have no columns.
        """

    def look_up(self, table: Array, places: Array) -> Array:
        """Return ``table[places]``, for a 1-D table of numbers or bools and valid int64 places."""

    def distinct(self, column: Any) -> tuple[np.ndarray, Array]:
        """Return a column's distinct values, ascending and on the host, and the int32 place of
        each of its values among them, as `numpy.unique` does.

        It is a 1-D array of numbers or bools, NumPy's or CuPy's, of any layout.
        """

    def vote(self, voters: Voters, labels: Sequence[Array], classes: Sequence[Array]) -> Array:
        """Return each query's heaviest class, or the first of several, for each output.

        An output has the int32 label of every row, and the 1-D table that those are places in. The
        tables are as for `look_up`, and of one type, which the result of shape
        (n_queries, n_outputs) has too. A class with no voters weighs 0, and takes no memory.
        """

    def shares(self, voters: Voters, labels: Array, n_classes: int) -> Array:
        """Return each class's share of each query's weight, in float64, for one output.

        If a query's weights sum to 0, they are not divided.
        """

    def any_weightless(self, weights: Array) -> bool:
        """Return whether any line of a 2-D array of floats is all zeros."""

    def average(self, voters: Voters, targets: Array) -> Array:
        """Return each query's weighted mean of its neighbours' ``targets``, in their type.

        ``targets`` are float32 or float64, of shape (n_rows, n_outputs).
        """

    def pairwise(
        self, X: Array, Y: Array, metric: Metric, precision: Precision, first: int | None = None
    ) -> Array:
        """Return the distances from each row of ``X`` to each row of ``Y``, both of one type.

        If ``X`` is the rows of ``Y`` from ``first`` on, a row's distance to itself is exact at any
        precision, except under inner product. A row of the result does not depend on the other rows
        of ``X``. Raises `BadValueError` if the metric cannot take a value.
        """

    def nearest(
        self, X: Array, Y: Array, metric: Metric, precision: Precision
    ) -> tuple[Array, Array]:
        """Return the distance from each row of ``X`` to the nearest row of ``Y``, and its number.

        Both results are 1-D, and equal those of `knn` with ``k=1``. Raises `BadValueError` if the
        metric cannot take a value.
        """

    def take(self, array: Array, rows: np.ndarray) -> Array:
        """Gather rows of a 2-D array of floats or of int32, by their numbers on the host."""

    def partition(
        self,
        rows: Array,
        weights: np.ndarray | None,
        metric: Metric,
        precision: Precision,
        groups: int = 1,
        n_centres: int | None = None,
    ) -> Partition:
        """Prepare rows for k-means. It keeps a reference to them, and has no centres yet.

        ``weights`` are finite float64 values on the host. Raises `BadValueError` if the rows are
        not finite. If ``n_centres`` are sure to be placed, a GPU starts on what they will need.
        """

    def project(self, space: Space, rows: Array) -> Array:
        """Return the rows as points, of shape (n, columns), with coordinates kept within 2**40.

        Raises `BadValueError` if the rows are not finite.
        """

    def residual_parts(self, quantiser: Quantiser, points: Array, labels: Array) -> Array:
        """Return the residuals of points in these int32 lists, part by part.

        The shape is (parts * n, part_width), and coordinates are kept within 2**15. This reads no
        codebooks.
        """

    def coder(self, quantiser: Quantiser) -> Coder:
        """Bring a quantiser into this backend's memory."""

    def put(self, array: Array, rows: np.ndarray, values: Any) -> None:
        """Overwrite distinct rows of a 2-D array, with values on the host or in another `Array`."""

    def keep_neighbors(self, neighbors: Array, rows: np.ndarray, found: Array) -> None:
        """Write the int64 answers for some rows into their lines of an int32 k-NN graph.

        ``found`` has one column more. Each answer loses its own row or, without that, its last.
        """

    def splice(self, neighbors: Array, members: np.ndarray, lines: Array, n_kept: int) -> None:
        """Refill the lines of some distinct rows of a k-NN graph, past their first ``n_kept``.

        ``lines`` is a graph of the same width over places in ``members``. Its edges are taken in
        order, without those that a line has kept.
        """

    def descend(self, vectors: Array, metric: Metric, neighbors: Array) -> Array:
        """Return a k-NN graph after one round of NN-descent.

        A row's new line is the nearest, by (distance, row), of the other rows among: its line, its
        first 16 reverse edges (see `prune_graph`), and the first 16 in the line of each of the
        first 8 of either. Edges are reversed only from the first 16 places of a line.
        """

    def prune_graph(self, neighbors: Array, degree: int) -> Array:
        """Return the int32 edges, ``degree`` for each row, that a k-NN graph is pruned to.

        A line of ``neighbors`` has distinct other rows, nearest first, and at least ``degree``.

        1. An edge from A to B has a detour for each row that comes before B in A's line, and has B
           anywhere in its own. A keeps its first ``degree`` edges by (detours, place).
        2. B's reverse edges go to the rows A that kept an edge to it, in order of (that edge's
           place, ``(0x9E3779B1 * A + 0x85EBCA77 * B) % 2**32 >> 22``, A). The hash shares out
           the copies of one row among their neighbours.
        3. A row's edges are the first ``degree`` distinct rows among: the first
           ``ceil(degree / 2)`` that it kept, its first ``degree // 2`` reverse edges, and the rest
           that it kept.
        """

    def extend_graph(self, vectors: Array, metric: Metric, edges: Array, neighbors: Array) -> Array:
        """Return a graph with more rows, and leave ``edges`` as it is.

        ``neighbors`` has the new rows' lines, as for `prune_graph` but in int64, over the old rows
        and the new. The degree is that of ``edges``, and at least 1.

        1. A new row keeps edges as there. The line of an old row is its edges.
        2. The reverse edges are as there, of what the new rows kept.
        3. A new row's edges are as there. An old row B with no reverse edge keeps its line.
        4. Otherwise B's edges and its first ``degree`` reverse edges are sorted by (distance, row).
           The first ``ceil(degree / 2)`` begin its line. The rest of the line is the first of the
           others by (B's place among that row's first ``ceil(degree / 2)`` edges, distance, row).
           Those are its edges as given, or as kept if it is new, and without B count as last.
        """

    def unreachable(self, edges: Array, entries: np.ndarray) -> np.ndarray:
        """Return, ascending and on the host, the rows that no path from an entry leads to."""

    def graph(
        self, vectors: Array, edges: Array, entries: np.ndarray, compression: Compression
    ) -> Graph:
        """Prepare finite rows for search, from distinct entries whose numbers are on the host.

        It keeps references to ``vectors`` and to ``edges``, and sees what `put` does to those. A
        single row has edges of shape (1, 0).
        """
