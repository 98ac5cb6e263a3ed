"""Mini-batches on the GPU: see cuda/kmeans/running_means.cu."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Array, HostRows, Metric
from ...._core.device.card import current_overrides
from ...._core.device.gpu.backend import GpuBackend
from ...._core.device.gpu.call import Call, workspace_budget
from ...._core.device.gpu.views import part_of
from .. import ops
from ..plan import stores_batch_distances
from .nearest import find_nearest
from .points import total_cost

if TYPE_CHECKING:
    from ...._core.device.gpu._native import Matrix

_MAX_SMALL = 4096
"""One block adds up all the rows of a centre, which may be all the rows."""


class GpuBatch:
    """A `Batch` that is measured against every centre, with no preparing."""

    def __init__(
        self, call: Call, rows: Array, weights: np.ndarray | None, metric: Metric, n_centres: int
    ) -> None:
        self._call, self._rows, self._weights, self._metric = call, rows, weights, metric
        self._real = real = KEPT[rows.dtype].real
        self._matrix, self._stored = (
            call.view(rows, metric),
            call.allocate(len(rows) * n_centres, real),
        )
        self._nearest = call.native.Answers(
            distances=call.allocate(len(rows), real),
            indices=call.allocate(len(rows), np.int64),
            k=1,
        )

    def merge(
        self, centres: np.ndarray, points: np.ndarray, held: np.ndarray, exponent: int
    ) -> tuple[np.ndarray, np.ndarray]:
        call, runtime, shares = self._call, self._call.runtime, self._weights
        if exponent:
            with np.errstate(under="ignore"):
                shares = np.ldexp(np.ones(len(self._rows)) if shares is None else shares, exponent)
        means, weights = runtime.upload(points, np.float64), runtime.empty(len(held), np.float64)
        with call, call.temporaries():
            job = call.native.Averaging(
                rows=self._matrix,
                size=len(self._rows),
                metric=self._metric.name,
                nearest=self._nearest,
                centres=self._view(centres),
                first_means=runtime.pointer(means),
                first_weights=call.upload(held, np.float64),
                means=runtime.pointer(means),
                weights=runtime.pointer(weights),
                distances=self._stored,
                row_weights=0 if shares is None else call.upload(shares, np.float64),
            )
            call.check_finite(self._matrix)
            call.native.average_batches(job, first_step=0, steps=1, stream=call.stream)
            merged = runtime.download(means), runtime.download(weights)
            call.finish(wait=False)
        return merged

    def label(self, centres: np.ndarray) -> tuple[Array, float]:
        call, native, nearest = self._call, self._call.native, self._nearest
        labels = call.runtime.empty(len(self._rows), np.int32)
        with call.temporaries():
            costs = native.Costs(
                distances=nearest.distances,
                type=KEPT[self._real].name,
                squared=self._metric.name == "euclidean",
                count=len(labels),
                weights=0 if self._weights is None else call.upload(self._weights, np.float64),
            )
            job = native.Nearest(
                points=self._matrix,
                centres=self._view(centres),
                metric=self._metric.name,
                out=nearest.indices,
            )
            native.nearest_of_all(
                job,
                matrix=self._stored,
                distances=nearest.distances,
                labels=call.runtime.pointer(labels),
                stream=call.stream,
            )
            return labels, total_cost(call, costs)

    def _view(self, centres: np.ndarray) -> Matrix:
        self._call.held.append(copy := self._call.runtime.upload(centres, self._real))
        return self._call.view(copy, self._metric)


@ops.small_batch.on_gpu
def small_batch(
    backend: GpuBackend, rows: Array, weights: np.ndarray | None, metric: Metric, n_centres: int
) -> GpuBatch | None:
    if isinstance(rows, HostRows) or len(rows) > _MAX_SMALL:
        return None
    shape = len(rows), n_centres, rows.shape[1]
    if not stores_batch_distances(*shape, current_overrides(), workspace_budget()):
        return None
    return GpuBatch(Call(backend.runtime), rows, weights, metric, n_centres)


@ops.average_batches.on_gpu
def average_batches(
    backend: GpuBackend, rows: Array, size: int, points: Array, weights: np.ndarray, metric: Metric
) -> ops.Averaged:
    runtime, native, pointer = backend.runtime, backend.runtime.native, backend.runtime.pointer
    (count, width), steps, real = points.shape, len(rows) // size, KEPT[rows.dtype].real
    means = runtime.empty((steps, count, width), np.float64)
    all_weights = runtime.empty((steps, count), np.float64)
    centres, reports = (
        backend.asarray(points, real, copy=True),
        runtime.empty((steps, 4), np.float64),
    )
    with Call(runtime) as call:
        stream, n_shifts = call.stream, native.shifts_count(centres=count, width=width)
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
            first_means=pointer(points),
            first_weights=call.upload(weights, np.float64),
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
