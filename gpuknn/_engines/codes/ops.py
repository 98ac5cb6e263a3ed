"""The operations that turn rows into codes."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.device.operation import operation
from .types import Codes, Quantiser, Space


class Coder(Protocol):
    """A `Quantiser` in a backend's memory."""

    def label(self, rows: Array) -> Array:
        """Return just the labels that `encode` would give, or raise as it would."""

    def encode(self, rows: Array, labels: np.ndarray | None = None) -> Codes:
        """Encode rows, into these lists if any are given on the host.

        Raises `BadValueError` if the rows are not finite.
        """


@operation
def project_rows(backend: Backend, space: Space, rows: Array) -> Array:
    """Return the rows as points, of shape (n, columns), with coordinates kept within 2**40.

    Raises `BadValueError` if the rows are not finite.
    """


@operation
def split_residuals(backend: Backend, quantiser: Quantiser, points: Array, labels: Array) -> Array:
    """Return the residuals of points in these int32 lists, part by part.

    The shape is (parts * n, part_width), and coordinates are kept within 2**15. This reads no
    codebooks.
    """


@operation
def make_coder(backend: Backend, quantiser: Quantiser) -> Coder:
    """Bring a quantiser into this backend's memory."""
