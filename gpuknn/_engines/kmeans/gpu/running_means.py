"""Runs of mini-batches on the GPU: see cuda/kmeans/running_means.cu."""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import part_of
from .. import ops
from ..plan import stores_batch_distances
from .nearest import find_nearest


@ops.average_batches.on_gpu
def average_batches(
    backend: GpuBackend, rows: Array, size: int, points: Array, weights: np.ndarray, metric: Metric
) -> ops.Averaged:
    runtime, native, pointer = backend.runtime, backend.runtime.native, backend.runtime.pointer
    (count, width), steps, real = points.shape, len(rows) // size, KEPT[rows.dtype].real
    means = runtime.empty((steps + 1, count, width), np.float64)
    all_weights = runtime.empty((steps + 1, count), np.float64)
    backend.put(all_weights, np.zeros(1, np.int64), weights[None])
    centres, reports = (
        backend.asarray(points, real, copy=True),
        runtime.empty((steps, 4), np.float64),
    )
    with Call(runtime) as call:
        stream, n_shifts = call.stream, native.shifts_count(centres=count, width=width)
        native.copy_bytes(
            from_=pointer(points), to=pointer(means), bytes=points.nbytes, stream=stream
        )
        is_stored = stores_batch_distances(size, count, width, current_overrides(), call.budget)
        job = native.Averaging(
            rows=call.view(rows, metric),
            size=size,
            metric=metric.name,
            nearest=native.Answers(
                distances=call.allocate(len(rows), real),
                indices=call.allocate(len(rows), np.int64),
                k=1,
            ),
            centres=call.view(centres, metric),
            means=pointer(means),
            weights=pointer(all_weights),
            shifts=call.allocate(steps * n_shifts, np.float64),
            distances=call.allocate(size * count, real) if is_stored else 0,
        )
        if is_stored:
            native.average_batches(job, first_step=0, steps=steps, stream=stream)
        else:
            for step in range(steps):
                with call.temporaries():
                    batch = part_of(job.rows, step * size, size)
                    find_nearest(call, batch, job.centres, metric, "exact", job.nearest)
                native.average_batches(job, first_step=step, steps=1, stream=stream)
        native.summarise_batches(job, out=pointer(reports), stream=stream)
        return ops.Averaged(means, all_weights, runtime.download(reports))
