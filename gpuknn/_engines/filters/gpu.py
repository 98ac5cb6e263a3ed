"""`Subset` on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.base.types import Array
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count
from ..._core.device.gpu.views import Tree, subset_of
from ..._core.tile import ROW_TILE
from . import ops

if TYPE_CHECKING:
    from ..._core.device.gpu._native import Matrix, TiledRows


class GpuSubset:
    """Rows as a bool for each, as a list, and in the form that the last index to use them needs."""

    def __init__(
        self, call: Call, mask: Any, numbers: Array | None, among: GpuSubset | None
    ) -> None:
        pointer, size = call.runtime.pointer, len(mask if numbers is None else numbers)
        check_count(size)
        self._held = call.runtime.empty(size, np.bool_), call.runtime.empty(size + 1, np.int32)
        self.chosen, self._ids = map(pointer, self._held)
        choice = call.native.Choice(
            mask=call.column(mask),
            numbers=0 if numbers is None else pointer(numbers),
            among=among.chosen if among else 0,
            count=size,
        )
        self.count: int = call.native.choose_rows(
            choice, chosen=self.chosen, list=self._ids, stream=call.stream
        )
        self._derived: tuple[object, Array] | None = None

    def of(self, rows: Matrix) -> Matrix:
        """Return these rows of an array, in no fixed order."""
        return subset_of(rows, self._ids, self.count)

    def part(self, call: Call, first: int, size: int) -> GpuSubset:
        """Return those among ``size`` rows from ``first``, numbered from there."""
        return GpuSubset(call, self._held[0][first : first + size], None, None)

    def tile_mask(self, call: Call, owner: object, rows: TiledRows) -> int:
        """Return the address of the bits by which the tile loop passes over ``owner``'s others."""
        return self._derive(
            call,
            owner,
            rows.n_tiles * ROW_TILE // 8,
            lambda mask: call.native.mask_tiles(
                rows, chosen=self.chosen, mask=mask, stream=call.stream
            ),
        )

    def masked_tree(self, call: Call, owner: object, tree: Tree) -> Tree:
        """Return a copy of ``owner``'s tree that hides the others."""
        nodes = self._derive(
            call,
            owner,
            call.native.tree_bytes(tree.rows),
            lambda copy: call.native.mask_tree(
                tree.rows, tree=tree.nodes, chosen=self.chosen, copy=copy, stream=call.stream
            ),
        )
        return tree._replace(nodes=nodes)

    def _derive(self, call: Call, owner: object, size: int, fill: Callable[[int], None]) -> int:
        derived = self._derived
        if derived is None or derived[0] is not owner:
            derived = owner, call.runtime.empty(size)
            fill(call.runtime.pointer(derived[1]))
            call.native.wait_for(call.stream)  # any stream may use it from here on
            self._derived = derived
        call.held.append(derived[1])
        return call.runtime.pointer(derived[1])


@ops.make_subset.on_gpu
def make_subset(
    backend: GpuBackend, mask: Any, numbers: Array | None = None, among: Any = None
) -> GpuSubset:
    return GpuSubset(Call(backend.runtime), mask, numbers, among)
