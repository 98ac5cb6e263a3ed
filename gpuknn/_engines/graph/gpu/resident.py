"""Lanes whose queries go to a kernel that is already running: see cuda/graph/resident.cu."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.types import Array
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.lanes import Handle, HostLane, pinned_arrays
from ...._core.device.gpu.recording import this_thread
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import real_of

if TYPE_CHECKING:
    from ...._core.device.gpu import _native

_MAX_SLOTS = 64


class _ResidentLane(HostLane):
    is_resident = True


def offer_resident(
    runtime: Runtime, job: _native.GraphSearch, plan: _native.BeamPlan, queries: Array, held: object
) -> None:
    """If a search is being recorded, and a resident kernel could do it, tell the recording."""
    space, recording = job.copy.quantiser.space, this_thread.recording
    is_simple = not (space.rotation or space.signs or plan.coarse.by_product)
    if recording is not None and is_simple and job.queries.count == len(queries):
        form = queries.dtype, queries.shape[1]
        recording.resident_lanes = partial(_lanes, runtime, job, plan, *form, held)


def _lanes(
    runtime: Runtime,
    job: _native.GraphSearch,
    plan: _native.BeamPlan,
    dtype: np.dtype,
    width: int,
    held: object,
    ids: Array | None,
) -> list[HostLane]:
    """Return all the lanes of one kernel, for calls like this job's, with queries of this form.

    A slot takes a whole multiprocessor once it is used, so the last lane has the first slots.
    """
    call, native, count, k = Call(runtime), runtime.native, job.queries.count, job.answers.k
    n_lanes = max(1, min(_MAX_SLOTS, runtime.card.multiprocessors // 2) // count)
    n_slots, real = n_lanes * count, real_of(job.queries)
    pinned = queries, distances, indices, notes, mailboxes = pinned_arrays(
        runtime,
        ((n_slots, width), dtype),
        ((n_slots, k), real),
        ((n_slots, k), np.int64),
        ((n_slots,), np.int32),
        ((n_slots, native.kMailboxBytes), np.uint8),
    )
    slots = job.queries._replace(data=call.allocate(n_slots * width, dtype), count=n_slots)
    if slots.normalisers:
        slots = slots._replace(normalisers=call.allocate(2 * n_slots, np.float64))
    answers = native.Answers(  # A query that is left unanswered writes only its mark.
        distances=call.upload(distances, real), indices=call.upload(indices, np.int64), k=k
    )
    margin = job.margin._replace(notes=notes.ctypes.data)
    job = job._replace(queries=slots, answers=answers, margin=margin)
    resident = native.ResidentJob(
        search=job,
        plan=plan,
        workspace=call.allocate(native.search_graph_bytes(job, plan)),
        ids=0 if ids is None else runtime.pointer(ids),
        asked=queries.ctypes.data,
        answered=answers._replace(distances=distances.ctypes.data, indices=indices.ctypes.data),
        mailboxes=mailboxes.ctypes.data,
    )
    call.finish()
    held = held, ids, pinned, call.held
    handle = Handle(native.make_resident(resident), native.free_resident, held)
    nbytes = sum(array.nbytes for array in call.held) // n_lanes

    def lane(first: int) -> HostLane:
        own = slice(first, first + count)
        run = partial(native.ask_resident, resident=handle.address, first=first, count=count)
        return _ResidentLane(queries[own], (distances[own], indices[own]), run, handle, nbytes)

    return [lane(first) for first in reversed(range(0, n_slots, count))]
