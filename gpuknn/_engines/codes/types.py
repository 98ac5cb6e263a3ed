"""The coordinates of an index, and the codes that stand for rows in them."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._core.base.types import Array, Metric
from ..._core.device.cpu.parallel import Workers


class Space(NamedTuple):
    """The float32 coordinates in which an inverted-file index works. Its arrays are on the host.

    A row, made a unit vector under cosine, becomes the point ``rotation @ (row - mean) * scale``.
    The features are then shared out among ``parts`` runs of columns, each padded with zeros.
    With ``signs``, the padded point is then mixed: see mixing.py.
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
    signs: np.ndarray | None = None
    """As `draw_signs` gives them. Such a space has one part, and no other rotation."""

    @property
    def part_width(self) -> int:
        """The columns of a part: 1, 2, 4 or a multiple of 8."""
        features = -(-len(self.mean) // self.parts)
        return 1 << (features - 1).bit_length() if features < 8 else -(-features // 8) * 8

    @property
    def columns(self) -> int:
        """The width of a point: its parts, and zeros up to a multiple of 8, or of 32 if mixed."""
        if self.signs is not None:
            return int(self.signs.shape[1])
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

    def split(self, vectors: np.ndarray) -> np.ndarray:
        """View points or residuals with the shape (parts, n, part_width)."""
        used = vectors[:, : self.parts * self.part_width]
        return used.reshape(len(vectors), self.parts, self.part_width).swapaxes(0, 1)


class Codec(Protocol):
    """How a residual is stored in few bytes. Lists know their codes only by this."""

    bits: int
    """Of each part's code or, in a mixed space, of each column's."""
    codebooks: Any
    """float16, of shape (parts, 2**bits, part_width), if a code is the nearest of some codewords.
    Otherwise None."""

    def code_bytes(self, space: Space) -> int:
        """Return the size of a row's codes."""

    def encode(
        self, space: Space, residuals: np.ndarray, centres: np.ndarray, workers: Workers
    ) -> np.ndarray:
        """Return the packed codes of float32 residuals from these centres, on the CPU."""

    def decode(self, space: Space, codes: np.ndarray) -> np.ndarray:
        """Return the float64 residuals, of shape (n, columns), that codes on the host stand for."""

    def norms(self, space: Space, residuals: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the squared lengths that estimates take for residuals with these codes."""

    def kernel_tables(self, space: Space) -> np.ndarray | None:
        """Return what kernels decode with, in float16 and laid out as cuda/codes says."""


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
    codec: Codec | None
    """None for flat lists, which keep the residual itself."""

    @property
    def bits(self) -> int:
        """See `Codec.bits`. It is 0 for flat lists."""
        return 0 if self.codec is None else self.codec.bits

    @property
    def code_bytes(self) -> int:
        """See `Codec.code_bytes`. It is 0 for flat lists."""
        return 0 if self.codec is None else self.codec.code_bytes(self.space)

    @property
    def codebooks(self) -> np.ndarray | None:
        """See `Codec.codebooks`."""
        return None if self.codec is None else self.codec.codebooks

    def reads_in_place(self, dtype: np.dtype) -> bool:
        """Whether lists of such rows form each residual from the row itself, on any backend."""
        is_plain = self.space.rotation is None and self.space.parts == 1
        return self.codec is None and is_plain and dtype.itemsize <= 2


class Codes(NamedTuple):
    """Encoded rows, in their own order."""

    labels: Array
    """int32, of shape (n,): each row's list."""
    codes: Array
    """uint8, of shape (n, code_bytes): as `Codec.encode` gives them. For flat lists,
    whatever the backend that made them needs for rows of that type."""
    norms: Array
    """float32, of shape (n,): as `Codec.norms` gives them. A zero row under cosine
    has ``(gain * scale)**2`` more, which puts it at distance 1. All 0 under inner product."""
