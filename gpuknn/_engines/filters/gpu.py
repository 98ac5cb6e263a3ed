"""Subsets, names and exclusions on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.base.elements import KEPT
from ..._core.base.types import Array, Found
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count
from ..._core.device.gpu.views import Tree, subset_of
from ..._core.tile import ROW_TILE
from . import ops
from .ops import Naming

if TYPE_CHECKING:
    from ..._core.device.gpu._native import Matrix, TiledRows


class GpuSubset:
    """Rows as a bool for each, as a list, and in the form that the last index to use them needs."""

    def __init__(
        self,
        call: Call,
        mask: Any,
        numbers: Array | None,
        among: GpuSubset | None,
        is_shared: bool = True,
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
        self._is_shared = is_shared
        self._derived: tuple[object, Array] | None = None

    @property
    def mask(self) -> Array:
        """A bool for each row."""
        return self._held[0]

    def of(self, rows: Matrix) -> Matrix:
        """Return these rows of an array, in no fixed order."""
        return subset_of(rows, self._ids, self.count)

    def part(self, call: Call, first: int, size: int) -> GpuSubset:
        """Return those among ``size`` rows from ``first``, numbered from there."""
        return GpuSubset(call, self.mask[first : first + size], None, None)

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
            if self._is_shared:
                call.native.wait_for(call.stream)  # any stream may use it from here on
            self._derived = derived
        call.held.append(derived[1])
        return call.runtime.pointer(derived[1])


@ops.make_subset.on_gpu
def make_subset(
    backend: GpuBackend,
    mask: Any,
    numbers: Array | None = None,
    among: Any = None,
    is_shared: bool = True,
) -> GpuSubset:
    return GpuSubset(Call(backend.runtime), mask, numbers, among, is_shared)


@ops.list_subset.on_gpu
def list_subset(backend: GpuBackend, count: int, rows: np.ndarray, among: Any) -> GpuSubset:
    call, mask = Call(backend.runtime), backend.empty((count, 1), np.bool_)
    call.native.fill_bytes(
        memory=call.runtime.pointer(mask), value=0, bytes=count, stream=call.stream
    )
    backend.put(mask, rows, np.ones((len(rows), 1), bool))
    return GpuSubset(call, mask.reshape(-1), None, among, is_shared=False)


@ops.name_rows.on_gpu
def name_rows(backend: GpuBackend, rows: Array, first: Naming, second: Naming) -> Array:
    card, out = backend.runtime, backend.empty(rows.shape, np.int64)
    names = card.native.Names(
        main=0 if first.table is None else card.pointer(first.table),
        tail=0 if second.table is None else card.pointer(second.table),
        main_first=first.first,
        tail_first=second.first,
        n_main=first.count,
        n_tail=second.count,
    )
    card.native.name_rows(
        names, rows=card.pointer(rows), count=rows.size, out=card.pointer(out), stream=card.stream()
    )
    return out


@ops.drop_excluded.on_gpu
def drop_excluded(
    backend: GpuBackend, found: Found, ids: Array, ranges: np.ndarray, k: int
) -> tuple[Found, Array]:
    call, pointer, (count, wider) = Call(backend.runtime), backend.runtime.pointer, found[1].shape
    distances, indices, target = call.new_answers(count, k, found[0].dtype)
    skipped = backend.empty((count,), np.int32)
    call.native.drop_excluded(
        from_=call.native.Answers(distances=pointer(found[0]), indices=pointer(found[1]), k=wider),
        to=target,
        type=KEPT[distances.dtype].name,
        exclusions=call.native.Exclusions(
            ids=pointer(ids), ranges=call.upload(ranges, np.int64), count=count
        ),
        skipped=pointer(skipped),
        stream=call.stream,
    )
    return (distances, indices), skipped
