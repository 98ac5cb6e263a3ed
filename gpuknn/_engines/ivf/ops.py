"""The operations of an inverted-file index."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from ..._core.base.types import Array, Found
from ..._core.device.backend import Backend
from ..._core.device.operation import operation
from ..codes import Codes
from ..filters import Subset
from ..index import Attempt, Margin

FAIR_SHARE = 0.95
"""Of the share of all the rows that is allowed, the least that an anchor has of its own."""


def min_anchor_size(sizes: np.ndarray) -> int:
    """Return the rows that a list needs to be an anchor. One that has lost many is off-centre."""
    return math.ceil(0.6 * np.quantile(sizes[sizes > 0], 0.75))


class Lists(Protocol):
    """Encoded rows, grouped by list. Never changed once built, so threads can share it."""

    @property
    def sizes(self) -> np.ndarray:
        """Each list's rows, on the host."""

    @property
    def nbytes(self) -> int:
        """The backend's memory that this holds, besides the vectors, centres and codebooks."""

    def order(self) -> np.ndarray:
        """Return the row numbers on the host, list after list, in any order within a list."""

    def codes(self) -> Codes:
        """Return the rows on the host, the same for any backend. Flat lists have 0 bytes a row."""

    def encoded(self, rows: np.ndarray | None = None) -> Codes:
        """Return all the rows, or some by their ascending numbers, as `Coder.encode` gave them."""

    def search(
        self,
        queries: Array,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        allowed: Subset | None = None,
        min_allowed: int = 0,
        spare_bytes: int = 0,
    ) -> Found:
        """Return ``k`` rows for each query, of at least ``k`` that are ``allowed``.

        A query probes the ``n_probes`` lists whose centres are nearest, or have the largest inner
        product. While those are not all the lists, and hold fewer allowed rows than ``k`` or than
        ``min_allowed``, it probes twice as many. Of those rows, the ``n_candidates`` (from ``k``
        to the row count) that are first by (estimate, row) are measured against the vectors, as
        `knn` measures. With None, the estimates are the answer: they are the distances to
        the decoded rows, kept within the metric's range.

        Distances have the type of ``queries``, which are at least as precise as any vectors, and
        each answer is sorted by (distance, row). Raises `BadValueError` if a query is not finite.

        ``spare_bytes`` is memory that the search may take for larger batches, if that is more than
        it usually takes. It changes no answer.
        """

    def attempt(
        self,
        queries: Array,
        k: int,
        n_probes: int,
        n_candidates: int | None,
        margin: Margin,
        blur: float = 0.0,
        allowed: Subset | None = None,
        deviations: float = 0.0,
    ) -> Attempt:
        """As `search`, and probe every other list within a margin that has an allowed row.

        A query's anchor is the nearest list that has `min_anchor_size` rows, and its `FAIR_SHARE`
        of allowed ones. Among the points, let a be the squared distance to its centre, and r the
        mean length of its residuals. The margin reaches the centres within a + share (a + 2 r^2),
        and so is wide where the query is far from any centre, or the rows from theirs. Under inner
        product, it reaches those that are at most ``share`` of `Space.steps` behind the anchor's in
        the query's direction. A query with more than ``margin.maximum`` lists is declined.

        The noise of a query's estimates is the standard deviation of their errors, over up to 32
        evenly spaced candidates. An answer is doubtful if that is over 0.71 of the standard
        deviation of their true distances, and the last estimate is within ``blur`` times it of the
        k-th; or if it is over half, and that is within a quarter as much.

        ``deviations`` is for scalar codes, whose errors are known. Candidates are then measured up
        to the last whose estimate is within so many of its standard deviations of the k-th, and an
        answer is doubtful if the last candidate is within ``blur`` of them.
        """


@operation
def arrange_lists(
    backend: Backend,
    coder: Any,
    batches: Iterable[Codes],
    vectors: Array | None,
    labels: np.ndarray | None = None,
) -> Lists:
    """Group encoded rows, which are numbered through the batches.

    Codes that are not flat may be on the host. Given all the ``labels`` beforehand, a GPU takes a
    few batches at a time and drops them, so that it never holds the codes twice.

    The lists keep a reference to ``vectors``, the rows themselves: an `Array`, or one from
    `Backend.host_empty`. Flat lists need them, in the type that they were encoded from.
    """
