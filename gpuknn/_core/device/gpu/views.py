"""The structs of cuda/api*.h as tuples. They hold addresses, and keep no memory alive."""

from __future__ import annotations

import struct
from typing import NamedTuple

STATUS = struct.Struct("4?4d")
UNANSWERED, TOO_FEW_ROWS = -2, -3

_METRICS = (
    *("euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev", "minkowski"),
    *("canberra", "braycurtis", "hamming", "jaccard", "hellinger", "jensenshannon", "haversine"),
)
METRIC_CODES = {name: code for code, name in enumerate(_METRICS)}
METRIC_CODES["correlation"] = METRIC_CODES["cosine"]
COPY_CODES = {None: 0, "fp16": 1, "int8": 2, "pq": 3}
NORMALISING_CODES = {"cosine": 0, "correlation": 1, "hellinger": 2, "jensenshannon": 2}


class Matrix(NamedTuple):
    data: int
    width: int
    is_double: bool
    first: int
    size: int
    ids: int = 0
    normalisers: int = 0

    def part(self, start: int, maximum: int) -> Matrix:
        """Up to ``maximum`` rows of this view, from ``start``."""
        if start == 0 and maximum >= self.size:
            return self
        return self._replace(first=self.first + start, size=min(maximum, self.size - start))

    def subset(self, ids: int, size: int) -> Matrix:
        """The rows of the array that a list of row numbers names."""
        return self._replace(first=0, size=size, ids=ids)


class Answers(NamedTuple):
    distances: int
    indices: int
    k: int


class Frame(NamedTuple):
    centre: int
    scale: int


class Screen(NamedTuple):
    rows: Matrix
    metric: int
    frame: Frame
    packed: int
    mask: int = 0


class Tree(NamedTuple):
    rows: Matrix
    nodes: int


class Nearest(NamedTuple):
    points: Matrix
    centres: Matrix
    metric: int
    out: int
    status: int


class Clusters(NamedTuple):
    points: Matrix
    size: int
    weights: int
    weight_shrink: float
    shrinks: int
    nearest: int
    labels: int
    table: int
    block_points: int
    all_points: int = 0


class Costs(NamedTuple):
    distances: int
    is_double: bool
    squared: bool
    size: int
    weights: int


class SpaceView(NamedTuple):
    metric: int
    width: int
    columns: int
    mean: int
    scale: float
    features: int
    rotation: int


class QuantiserView(NamedTuple):
    space: SpaceView
    centres: int
    n_lists: int
    gain: float
    parts: int
    part_width: int
    bits: int
    books: int


class CodesView(NamedTuple):
    labels: int
    codes: int
    norms: int
    size: int


class ListsView(NamedTuple):
    first_tiles: int
    tile_starts: int
    n_tiles: int
    ids: int
    words: int


class EdgesView(NamedTuple):
    data: int
    size: int
    degree: int


class CopyView(NamedTuple):
    kind: int
    quantiser: QuantiserView
    data: int


class Dropped(NamedTuple):
    hidden: int = 0
    own: int = 0
    first: int = 0


class TiledRows(NamedTuple):
    ids: int
    n_positions: int
    tile_starts: int
    n_tiles: int


class RadiusSearch(NamedTuple):
    queries: Matrix
    radius: float
    own: int | None
    offset: int
    counts: int
    runs: int = 0


class Runs(NamedTuple):
    entries: int
    starts: int
    chosen: int
    size: int


class VotersView(NamedTuple):
    indices: int
    size: int
    k: int
    weighting: int
    values: int
    is_double: bool
