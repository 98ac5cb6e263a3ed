"""What an inverted-file index asks of a backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .answers import Found, Subset
from .basics import Array, Metric
from .margins import Attempt, Margin


class Space(NamedTuple):
    """The float32 coordinates in which an inverted-file index works. Its arrays are on the host.

    A row, made a unit vector under cosine, becomes the point ``rotation @ (row - mean) * scale``.
    The features are then shared out among ``parts`` runs of columns, each padded with zeros.
    """

    metric: Metric
    """Euclidean, sqeuclidean, cosine or inner product."""
    mean: np.ndarray
    """float64, of shape (width,)."""
    scale: float
    """A power of two."""
    rotation: np.ndarray | None
    """float32 and orthogonal, of shape (width, width)."""
    parts: int
    """From 1 to the width."""

    @property
    def part_width(self) -> int:
        """The columns of a part: 1, 2, 4 or a multiple of 8."""
        features = -(-len(self.mean) // self.parts)
        return 1 << (features - 1).bit_length() if features < 8 else -(-features // 8) * 8

    @property
    def columns(self) -> int:
        """The width of a point: its parts, and zeros up to a multiple of 8."""
        return -(-self.parts * self.part_width // 8) * 8

    @np.errstate(all="ignore")
    def steps(self, queries: np.ndarray) -> np.ndarray:
        """Return the length, among the points, that each query's margin under inner product is a
        share of. It grows from 1 as a query turns away from the rows' mean, which makes it harder.
        """
        mean, queries = self.mean * self.scale, queries.astype(np.float64)
        queries /= np.abs(queries).max(axis=1, keepdims=True)
        along = np.nan_to_num((queries * mean).sum(axis=1) / np.linalg.norm(queries, axis=1))
        steps: np.ndarray = 1 + 2 * (np.linalg.norm(mean) - along).clip(0, 2.0**40)
        return steps

    def places(self) -> np.ndarray:
        """Return the column of each feature."""
        features = np.arange(len(self.mean))
        parts = features * self.parts // len(features)
        return parts * self.part_width + features - parts.searchsorted(parts)


class Quantiser(NamedTuple):
    """What an inverted-file index has learnt. Its arrays are on the host.

    A point belongs to the list of its nearest centre, and its residual is
    ``gain * (point - centre)``.
    """

    space: Space
    centres: np.ndarray
    """float32, of shape (n_lists, columns)."""
    gain: float
    """A power of two that makes a usual residual about 64 long, which suits fp16."""
    codebooks: np.ndarray | None
    """float16, of shape (parts, 2**bits, part_width) for 4 to 8 bits. None for flat lists."""

    @property
    def bits(self) -> int:
        """The bits of a part's code, or 0 for flat lists."""
        return 0 if self.codebooks is None else self.codebooks.shape[1].bit_length() - 1

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Return the float32 residuals, of shape (n, columns), that product codes stand for."""
        assert self.codebooks is not None
        parts, bits = self.space.parts, self.bits
        if bits < 8:
            stream = np.unpackbits(codes, axis=1, count=parts * bits, bitorder="little")
            codes = np.packbits(stream.reshape(-1, parts, bits), axis=2, bitorder="little")[..., 0]
        residuals = np.zeros((len(codes), self.space.columns), np.float32)
        used = parts * self.space.part_width
        residuals[:, :used] = self.codebooks[np.arange(parts), codes].reshape(len(codes), used)
        return residuals


class Codes(NamedTuple):
    """Encoded rows, in their own order."""

    labels: Array
    """int32, of shape (n,): each row's list."""
    codes: Array
    """uint8, of shape (n, ceil(parts * bits / 8)): each part's nearest codeword, with part j at bit
    ``j * bits``, lowest bits first. For flat lists, whatever the backend that made them needs."""
    norms: Array
    """float32, of shape (n,): the squared length of the decoded residual. A zero row under cosine
    has ``(gain * scale)**2`` more, which puts it at distance 1. All 0 under inner product."""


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
        `Backend.knn` measures. With None, the estimates are the answer: they are the distances to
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
    ) -> Attempt:
        """As `search`, and probe every other list within a margin that has an allowed row.

        A query's anchor is the nearest list that has `min_anchor_size` rows, and its `FAIR_SHARE`
        of allowed ones. Among the points, let a be the squared distance to its centre, and r the
        mean length of its residuals. The margin reaches the centres within a + share (a + 2 r^2),
        and so is wide where the query is far from any centre, or the rows from theirs. Under inner
        product, it reaches those that are at most ``share`` of `Space.steps` behind the anchor's in
        the query's direction. A query with more than ``margin.maximum`` lists is declined.

        The noise of a query's estimates is the standard deviation of their errors, over up to 32
        evenly spaced candidates. An answer is doubtful if that is over half the standard deviation
        of their true distances, and the last estimate is within ``blur`` times it of the k-th.
        """


class Coder(Protocol):
    """A `Quantiser` in a backend's memory."""

    def encode(self, rows: Array, labels: np.ndarray | None = None) -> Codes:
        """Encode float32 or float64 rows, into these lists if any are given on the host.

        Raises `BadValueError` if the rows are not finite.
        """

    def arrange(self, batches: Sequence[Codes], vectors: Array | None) -> Lists:
        """Group encoded rows, which are numbered through the batches.

        Product codes may be on the host. The lists keep a reference to ``vectors``, the rows
        themselves: an `Array`, or one from `Backend.host_empty`. Flat lists need them.
        """
