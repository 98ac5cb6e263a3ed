"""Runs of mini-batches on the GPU: see cuda/kmeans/running_means.cu."""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.views import part_of
from ...distances.gpu import queue_direct
from .. import ops
from ..plan import stores_batch_distances
from .nearest import find_nearest


@ops.average_batches.on_gpu
def average_batches(
    backend: GpuBackend, rows: Array, size: int, points: Array, weights: np.ndarray, metric: Metric
) -> ops.Averaged:
    runtime, native, pointer = backend.runtime, backend.runtime.native, backend.runtime.pointer
    (count, width), steps, real = points.shape, len(rows) // size, KEPT[rows.dtype].real
    kind, n_shifts = KEPT[real].name, native.shifts_count(centres=count, width=width)
    turns = [runtime.empty(points.shape, np.float64) for _ in range(min(steps, 2))]
    centres = backend.asarray(points, real, copy=True)
    all_weights = runtime.empty((steps + 1, count), np.float64)
    backend.put(all_weights, np.zeros(1, np.int64), weights[None])
    summaries, before, after = runtime.empty((steps, 4), np.float64), points, points
    with Call(runtime) as call:
        stream, matrix = call.stream, call.view(rows, metric)
        distances, nearest = call.allocate(len(rows), real), call.allocate(len(rows), np.int64)
        shifts = call.allocate(steps * n_shifts, np.float64)
        is_stored = stores_batch_distances(size, count, width, current_overrides(), call.budget)
        stored = call.allocate(size * count, real) if is_stored else 0
        plain, jobs = call.view(centres), []
        for step in range(steps):
            batch, before, after = part_of(matrix, step * size, size), after, turns[step % 2]
            with call.temporaries():
                current = call.view(centres, metric) if matrix.normalisers else plain
                first = step * size if stored else 0  # A search goes by the rows' own numbers.
                found = native.Answers(
                    distances=distances + first * real.itemsize, indices=nearest + 8 * first, k=1
                )
                if stored:
                    queue_direct(call, batch, current, metric, stored)
                    native.row_minima(
                        matrix=stored,
                        type=kind,
                        rows=size,
                        columns=count,
                        answers=found,
                        stream=stream,
                    )
                else:
                    find_nearest(call, batch, current, metric, "exact", found)
            jobs.append(
                native.Averaging(
                    batch=batch,
                    nearest=nearest,
                    count=count,
                    before=pointer(before),
                    after=pointer(after),
                    centres=plain.data,
                    weights=pointer(all_weights) + 8 * step * count,
                    shifts=shifts + 8 * step * n_shifts,
                )
            )
            native.average_batch(jobs[-1], stream=stream)
        costs = native.Costs(
            distances=distances,
            type=kind,
            squared=metric.name == "euclidean",
            count=len(rows),
            weights=0,
        )
        native.summarise_batches(jobs[0], costs, out=pointer(summaries), stream=stream)
        reports = runtime.download(summaries)
    return ops.Averaged(before, after, runtime.download(all_weights[steps]), reports)
