"""The neighbours of all the rows, from half of the products: see cuda/exact/self_join.cu."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core.base.types import Found
from ...._core.device.card import Overrides, current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import part_of, real_of, subset_of
from ...._core.rows.pacing import paced
from ...._core.rows.residence import fits
from .. import ops
from ..plan.search import Search
from ..plan.self_join import JoinPlan, plan_join, takes_half
from .index import GpuIndex
from .routes import screen_workspace
from .search import settle

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Answers, SelfJoin


@ops.knn_of_rows.on_gpu
def knn_of_rows(backend: GpuBackend, index: Any, k: int, dtype: np.dtype) -> Found | None:
    if not isinstance(index, GpuIndex) or real_of(index.matrix) != dtype:
        return None
    shape = index.search_of(index.matrix, k)
    if not takes_half(shape, index.metric, current_overrides()):
        return None
    with suppress(MemoryError), Call(backend.runtime) as call:
        plan, workspace = call.workspace(_sized_plan, shape)
        if plan is not None and fits(backend, plan.nbytes):
            distances, indices, answers = call.new_answers(shape.n_rows, k, dtype)
            with call.temporaries():
                job = _ordered_by_reach(backend, call, index, plan, workspace)
                has_leftovers = _join(backend, call, job, shape, plan, workspace, answers)
            if has_leftovers:
                settle(call, index, index.matrix, answers)
            return distances, indices
    return None


@functools.lru_cache(maxsize=16)
def _sized_plan(
    runtime: Runtime, shape: Search, overrides: Overrides, budget: int
) -> tuple[JoinPlan | None, int]:
    if (plan := plan_join(shape, runtime.card, overrides, budget)) is None:
        return None, 0
    return plan, screen_workspace(
        runtime, shape, runtime.native.ScreenPlan(**plan.screen._asdict())
    )


def _ordered_by_reach(
    backend: GpuBackend, call: Call, index: GpuIndex, plan: JoinPlan, workspace: int
) -> SelfJoin:
    assert index.screen is not None
    native, stream, rows, size = call.native, call.stream, index.matrix, plan.screen.batch
    inboxes = call.allocate(rows.count * plan.capacity, np.int64)
    guesses = backend.empty((rows.count,), np.float64)
    for batch in paced(backend, rows.count, size, "sampling"):
        with call.before():
            native.guess_reaches(
                index.screen,
                part_of(rows, batch.start, size),
                plan.screen,
                reaches=call.runtime.pointer(guesses),
                workspace=workspace,
                stream=stream,
            )
    order, reaches = _descending(backend.to_numpy(guesses))
    ordered = subset_of(rows, call.upload(np.tile(order, 2), np.int32), rows.count)
    screen = index.screen._replace(
        rows=ordered, packed=call.allocate(native.screen_bytes(index.screen))
    )
    native.pack_screen(screen, stream=stream)
    sizes = call.allocate(2 * rows.count + 1, np.int32)
    native.fill_bytes(memory=sizes, value=0, bytes=4 * (rows.count + 1), stream=stream)
    return native.SelfJoin(
        screen=screen,
        reaches=call.upload(reaches, np.float64),
        inboxes=inboxes,
        capacity=plan.capacity,
        sizes=sizes,
        owed=sizes + 4 * rows.count,
    )


def _descending(guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order, and the guesses in it. Their last bits make way for the row numbers.

    That is several times as fast as ``argsort``.
    """
    low = (1 << len(guesses).bit_length()) - 1
    keys = np.fmax(guesses, 0, out=guesses).view(np.int64)
    keys &= ~low
    keys |= np.arange(len(keys))
    keys.sort()
    return (keys[::-1] & low).astype(np.int32), (keys[::-1] & ~low).view(np.float64)


def _join(
    backend: GpuBackend,
    call: Call,
    job: SelfJoin,
    shape: Search,
    plan: JoinPlan,
    workspace: int,
    answers: Answers,
) -> bool:
    """Return whether a row is left unanswered."""
    card = current_overrides().restrict(call.runtime.card)
    for batch in paced(backend, shape.n_rows, plan.screen.batch, "searching"):
        own = plan.for_batch(shape, card, batch.start)  # while the batch before it runs
        call.native.join_batch(
            job,
            first=batch.start,
            n_owed=call.native.read_count(count=job.owed, stream=call.stream),
            answers=answers,
            plan=own,
            workspace=workspace,
            status=call.status,
            stream=call.stream,
        )
    return call.finish()
