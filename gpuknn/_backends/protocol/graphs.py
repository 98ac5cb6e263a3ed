"""What a graph index asks of a backend."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

import numpy as np

from .answers import Found, Subset
from .basics import Array
from .lists import Quantiser, Space
from .margins import Attempt, Margin

MAX_DEGREE = 1024
"""Of any graph that a backend is given."""


class Compression(NamedTuple):
    """The copy of the rows that a search walks. The CPU backend walks the rows themselves."""

    kind: Literal["fp16", "int8", "pq"] | None
    """None stands for the rows themselves."""
    space: Space
    """Holds the metric. Only under ``"pq"``, where it is the quantiser's, has it several parts."""
    gain: float = 1.0
    """``"fp16"`` and ``"int8"`` round ``gain * point``, kept within 65,504 or 127. A query is not
    rounded for ``"fp16"``, and for ``"int8"`` to a step of 1/127 of its largest coordinate."""
    quantiser: Quantiser | None = None
    """For ``"pq"``."""


class Beam(NamedTuple):
    """The settings of a graph search."""

    itopk_size: int
    """The rows that it keeps in hand: from k to the row count."""
    n_candidates: int
    """The first of those, from k to ``itopk_size``, that are measured exactly at the end."""
    search_width: int | None = None
    """The rows whose edges it follows at once. None leaves that to the backend."""
    algo: Literal["auto", "single_cta", "multi_cta"] = "auto"
    """On a GPU, whether one block or several take a query."""
    falls_back: bool = True
    """Whether an exact search answers the queries that a walk cannot. If not, they raise
    RuntimeError, which lets a test be sure of what ran."""
    min_allowed: int = 0
    """With a subset, a walk cannot answer if it ends with ``itopk_size`` rows in hand, of which
    fewer than this are allowed. The allowed rows are then too far off for it to rank them."""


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
    ) -> Found:
        """Return the distances and int64 row numbers of ``k`` distinct rows for each query.

        A walk starts from the nearest entry and some of the next nearest. It keeps the best rows
        that it has seen, and ends when it has followed the edges of them all. It cannot answer if
        it reaches fewer than ``k`` rows, or if ``itopk_size`` is in the thousands and so beyond a
        GPU's shared memory.

        ``hidden`` has an int32 row, or -1, for each query, which is never visited or returned. Rows
        that are not ``allowed`` are walked like any other, but are no candidates, and do not count
        towards ``k``. At least ``k`` must be allowed, besides a hidden one.

        Distances are those of `Backend.knn`, and each answer is sorted by (distance, row). Raises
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
        """As `search`, and keep in hand every other row within a margin, up to ``margin.maximum``.

        That is at least twice ``itopk_size``, or else the row count. Of the allowed rows so far,
        let b be the squared distance to the k-th, and a that to the anchor, which has k // 4 before
        it or, where k allows, at least 2. The margin reaches the rows within (a + b + share b) / 2.
        So it holds few where the nearest stand out, and many where they do not. Under inner product
        a and b are the distances themselves, and ``share`` is of the query's length times its step
        in the `Space`.

        A walk whose margin holds ``margin.maximum`` rows may end early, and its answer is doubtful.
        """
