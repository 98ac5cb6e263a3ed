"""A search within groups on the GPU: all the groups in one chain of kernels."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._core.base.elements import REAL_OF_SIZE
from ..._core.base.types import Array, Found, Metric
from ..._core.device.card import Overrides
from ..._core.device.gpu.backend import GpuBackend
from ..._core.device.gpu.call import Call, check_count
from ..._core.device.gpu.runtime import Runtime
from ..._core.device.gpu.views import matrix_at, part_of, real_of, subset_of
from ..._core.tile import ROW_TILE
from ..exact.gpu import choose_frame
from . import ops
from .ops import NOWHERE, Members
from .plan import GroupSearch, plan_groups, tiles_of

if TYPE_CHECKING:
    from ..._core.device.gpu._native import GroupPlan, Groups


class GpuGroupedRows(NamedTuple):
    """See `GroupedRows`."""

    rows: Array
    metric: Metric
    groups: Groups
    tiles: np.ndarray
    """Of each group."""
    held: list[Array]
    """The memory behind the addresses above."""

    @property
    def nbytes(self) -> int:
        """That memory."""
        return sum(array.nbytes for array in self.held)


@ops.group_rows.on_gpu
def group_rows(
    backend: GpuBackend, rows: Array, metric: Metric, members: Members
) -> GpuGroupedRows:
    tiles = tiles_of(np.diff(members.starts), metric)
    first_tiles = np.append(0, tiles.cumsum())
    n_members, n_positions = len(members.rows), int(first_tiles[-1]) * ROW_TILE
    check_count(max(n_members, n_positions))
    with Call(backend.runtime) as call:
        native, ids = call.native, call.upload(members.rows, np.int32)
        matrix = call.view(rows, metric, lambda every: subset_of(every, ids, n_members))
        order = call.allocate(n_positions, np.int32) if n_positions else 0
        frame = choose_frame(call, matrix) if n_positions else native.Frame._zeros()
        screen = native.Screen(
            rows=subset_of(matrix, order, n_positions), metric=metric.name, frame=frame, packed=0
        )
        if n_positions:
            screen = screen._replace(packed=call.allocate(native.screen_bytes(screen)))
        groups = native.Groups(
            members=matrix,
            starts=call.upload(members.starts, np.int32),
            first_tiles=call.upload(first_tiles, np.int32),
            count=len(tiles),
            screen=screen,
        )
        if n_positions:
            tile_groups = call.upload(np.arange(len(tiles)).repeat(tiles), np.int32)
            native.lay_out_groups(groups, tile_groups=tile_groups, ids=order, stream=call.stream)
            native.pack_screen(screen, stream=call.stream)
        call.finish()  # any stream may use them from here on
    return GpuGroupedRows(rows, metric, groups, tiles, call.held)


@functools.lru_cache(maxsize=256)
def _sized_plan(
    runtime: Runtime, shape: GroupSearch, overrides: Overrides, budget: int
) -> tuple[GroupPlan, int]:
    native, plan = runtime.native, plan_groups(shape, runtime.card, overrides, budget)
    fields: dict[str, Any] = plan._asdict() | {"screen": native.ScreenPlan(**plan.screen._asdict())}
    converted = native.GroupPlan(**fields)
    rows = matrix_at(runtime, 0, shape.n_tiles * ROW_TILE, shape.width)
    screen = native.Screen._zeros()._replace(rows=rows)
    groups = native.Groups._zeros()._replace(count=shape.n_groups, screen=screen)
    batch = matrix_at(runtime, 0, plan.screen.batch, shape.width, REAL_OF_SIZE[shape.itemsize])
    return converted, native.search_groups_bytes(groups, batch, converted)


@ops.knn_in_groups.on_gpu
def knn_in_groups(
    backend: GpuBackend,
    grouped: GpuGroupedRows,
    queries: Array,
    groups: np.ndarray,
    k: int,
    allowed: Any,
) -> tuple[Found, np.ndarray]:
    metric = grouped.metric
    with Call(backend.runtime) as call:
        native, matrix = call.native, call.view(queries, metric)
        call.check_finite(matrix)
        distances, indices, answers = call.new_answers(len(queries), k, real_of(matrix))
        shape = GroupSearch(
            len(queries),
            matrix.width,
            k,
            real_of(matrix).itemsize,
            len(grouped.tiles),
            grouped.groups.screen.rows.count // ROW_TILE,
            int(grouped.tiles.take(groups).max()),
            metric.has_product_form or metric.takes_bits,
        )
        plan, workspace = call.workspace(_sized_plan, shape)
        wanted = call.upload(groups, np.int32)
        for first in range(0, len(queries), plan.screen.batch):
            job = native.GroupedJob(
                groups=grouped.groups,
                queries=part_of(matrix, first, plan.screen.batch),
                wanted=wanted,
                chosen=0 if allowed is None else allowed.chosen,
                answers=answers,
                padding=NOWHERE,
            )
            native.search_groups(
                job, plan, workspace=workspace, status=call.status, stream=call.stream
            )
        left = np.empty(0, np.int64)
        if call.finish():
            left = np.flatnonzero(backend.to_numpy(indices)[:, 0] == native.kUnanswered)
    return (distances, indices), left
