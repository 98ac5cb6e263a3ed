"""The memory that a graph index takes, and how many rows its build has room for at once."""

from __future__ import annotations

import bisect
import sys
from typing import NamedTuple

import numpy as np

from ..._core.base.memory_limit import RESIDENT_SHARE, share_of_limit
from ..._core.device.backend import Backend
from ..._core.rows.residence import fits, resident_room
from ..codes import usual_parts
from .compression import WantedKind
from .knn_graph import BuildAlgo

_MIN_PART_SHARE = 1 / 64
_MIN_PART_PER_NEIGHBOR = 8
"""Smaller parts would cut through too many neighbourhoods."""
_SPARE_PER_EDGE, _SPARE_PER_FEATURE = 8, 2
_MAX_SPARE_BYTES = 8 << 30


class Recipe(NamedTuple):
    """How to build. The degrees are below the row count, and so 0 for a single row."""

    degree: int
    intermediate_degree: int
    algo: BuildAlgo
    compression: WantedKind


class Footprint(NamedTuple):
    """The bytes of a graph in the backend's memory, besides workspaces."""

    width: int
    dtype: np.dtype
    recipe: Recipe
    on_host: bool
    """Whether the vectors are."""

    @property
    def copied(self) -> int:
        """Of a row in the compressed copy, if ``"auto"`` finds int8 good enough."""
        kind = self.recipe.compression
        if kind == "pq":
            return -(-usual_parts(self.width) // 8) * 8 + 8
        itemsize = {"fp16": 2, None: 0}.get(kind, self.dtype.itemsize > 1)
        return -(-itemsize * self.width // 16) * 16

    def needed(self, n_rows: int) -> int:
        """Return the least with which so many rows can be built."""
        in_parts = n_rows * self._held + self._min_part(n_rows) * self._building
        finished = n_rows * (self._held + self.copied + 16)
        return max(finished, min(in_parts, n_rows * self._building))

    def max_rows(self, room: int) -> int:
        """Return the most that can be built within so many bytes."""
        return bisect.bisect(range(1, room + 1), room, key=self.needed)

    def part_size(self, backend: Backend, n_rows: int) -> int:
        """Return the rows to build at once, before any is allocated: all, if those fit."""
        if backend.name == "cpu":
            room = share_of_limit(RESIDENT_SHARE, sys.maxsize)
        elif fits(backend, n_rows * self._building):
            return n_rows
        else:
            room = resident_room(backend) or 0
        if n_rows * self._building <= room:
            return n_rows
        size = (room - n_rows * self._held) // self._building
        return min(max(size, self._min_part(n_rows)), n_rows)

    def spare(self, backend: Backend, n_rows: int) -> int:
        """Return what the search of the lists of so many resident rows may take.

        More rows have more lists, whose tiles of queries only larger batches fill.
        """
        room = (resident_room(backend) or 0) - n_rows * self._stages[0]
        each = max(_SPARE_PER_EDGE * self.recipe.degree, _SPARE_PER_FEATURE * self.width)
        return min(n_rows * each, _MAX_SPARE_BYTES, room)

    def _min_part(self, n_rows: int) -> int:
        for_neighbors = _MIN_PART_PER_NEIGHBOR * (self.recipe.intermediate_degree + 1)
        return max(int(_MIN_PART_SHARE * n_rows), for_neighbors)

    @property
    def _held(self) -> int:
        """For every row, while parts are built."""
        return 4 * self.recipe.degree + (0 if self.on_host else self.width * self.dtype.itemsize)

    @property
    def _building(self) -> int:
        """For a row that is being built."""
        return self.width * self.dtype.itemsize + max(self._stages)

    @property
    def _stages(self) -> tuple[int, ...]:
        """While lists are searched or filled, in NN-descent, in pruning, and in reversing."""
        (degree, intermediate_degree, algo, _), width = self.recipe, self.width
        listed = 32 + (2 * width if self.dtype.itemsize >= 4 else width // 2 * (algo == "ivf_pq"))
        neighbors, edges = 4 * intermediate_degree, 4 * degree
        descent = neighbors + 12 * min(intermediate_degree, 16) * (algo == "nn_descent") + 28
        return listed + neighbors, 2 * listed, descent, neighbors + edges, 3 * edges + 16
