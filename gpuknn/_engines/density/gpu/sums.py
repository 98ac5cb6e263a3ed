"""Sums of each row's distances to many others: see cuda/density/silhouette.cu."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core.base.elements import FLOAT64
from ...._core.base.types import Array, Metric
from ...._core.device.card import Overrides, current_overrides
from ...._core.device.gpu.call import Call
from ...._core.device.gpu.runtime import Runtime
from ...._core.device.gpu.views import matrix_at, real_of, subset_of
from ...._core.rows.pacing import max_exact_queries, paced
from ...._core.rows.residence import fits
from ...._core.tile import ROW_TILE, ceil_div
from ...distances.gpu import queue_direct
from ..plan import (
    LARGE_CLUSTER,
    MAX_MARKED,
    Pass,
    SumPlan,
    plan_sums,
    screens_clusters,
    takes_products,
)

if TYPE_CHECKING:
    from ...._core.device.gpu._native import ClusteredRows, Matrix, SilhouetteJob

TOLERANCE = 1e-4


def silhouettes(backend: Any, rows: Array, metric: Metric, labels: np.ndarray) -> np.ndarray:
    """Return each row's silhouette, within `TOLERANCE`, for labels that take every value from 0.

    Raises `BadValueError` if the metric cannot take one of the rows' values.
    """
    sizes = np.bincount(labels)
    by_size = np.argsort(-sizes, kind="stable")
    ranks = np.argsort(by_size).astype(np.min_scalar_type(len(sizes)))  # Short keys sort by radix.
    order = np.argsort(ranks[labels], kind="stable")
    with Call(backend.runtime) as call:
        matrix = call.view(rows, metric)
        call.check_finite(matrix)
        call.finish()
        clusters = call.native.ClusteredRows(
            rows=subset_of(matrix, call.upload(order, np.int32), len(order)),
            ends=call.upload(sizes[by_size].cumsum(), np.int32),
            count=len(sizes),
            n_large=int((sizes >= LARGE_CLUSTER).sum()),
        )
        found = backend.empty((len(rows),), FLOAT64)
        out, left = call.runtime.pointer(found), np.arange(len(rows))
        if _sum_products(backend, call, clusters, metric, out):
            left = np.flatnonzero(np.isnan(values := backend.to_numpy(found)))
        if len(left):
            positions = call.upload(left, np.int32)
            real = FLOAT64 if matrix.normalisers else real_of(matrix)  # as the products normalise
            job = backend, call, rows, order[left], clusters.rows, metric, real
            for first, distances in matrix_batches(*job):
                call.native.matrix_silhouettes(
                    clusters,
                    positions=positions + 4 * first,
                    distances=distances,
                    out=out,
                    stream=call.stream,
                )
            values = backend.to_numpy(found)
    result = np.empty(len(rows))
    result[order] = values
    return result


@functools.lru_cache(maxsize=64)
def _sized_plan(
    runtime: Runtime, shape: Pass, overrides: Overrides, budget: int
) -> tuple[SumPlan, int]:
    plan = plan_sums(shape, runtime.card, overrides, budget)
    batch = matrix_at(runtime, 0, plan.batch, shape.width)
    return plan, runtime.native.product_silhouettes_bytes(batch, plan.tiles)


def _sum_products(
    backend: Any, call: Call, clusters: ClusteredRows, metric: Metric, out: int
) -> bool:
    """Fill ``out`` on the tensor cores, or return False if they cannot take these rows."""
    native, rows, overrides = call.native, clusters.rows, current_overrides()

    def pack(split: bool) -> int:
        """Return the address of a copy, or 0 if there is no room for it."""
        if not fits(backend, size := native.pack_clusters_bytes(rows, split=split)):
            return 0
        packed = call.allocate(size)
        native.pack_clusters(
            rows,
            metric=metric.name,
            split=split,
            packed=packed,
            status=call.status,
            stream=call.stream,
        )
        return packed

    if not takes_products(rows.count**2, metric, overrides):
        return False
    with call.temporaries():
        if not (packed := pack(split=True)) or call.finish():
            return False
        screens = screens_clusters(rows.count, rows.width, clusters.count, overrides)
        job = native.SilhouetteJob._zeros(
            clusters=clusters, metric=metric.name, packed=packed, tolerance=TOLERANCE, out=out
        )
        _sum_batches(backend, call, job, metric, pack(split=False) if screens else 0)
    call.drop_workspace()
    return True


def _sum_batches(backend: Any, call: Call, job: SilhouetteJob, metric: Metric, screen: int) -> None:
    """Run a job for all the rows, after a ``screen`` of them for as long as that pays."""
    native, rows = call.native, job.clusters.rows
    maximum = max_exact_queries(backend, (rows.count, 3 * rows.width), metric)
    plan, workspace = call.workspace(_sized_plan, Pass(rows.count, rows.count, rows.width, maximum))
    run = functools.partial(native.product_silhouettes, workspace=workspace, stream=call.stream)
    for batch in paced(backend, rows.count, plan.batch, "measuring"):
        part = job._replace(first=batch.start, count=min(plan.batch, rows.count - batch.start))
        if screen:
            shape = ceil_div(part.count, native.kMarkedQueries), ceil_div(rows.count, ROW_TILE)
            part = part._replace(marks=call.runtime.pointer(marks := backend.empty(shape, bool)))
            run(part._replace(packed=screen, out=0), plan.screen)
        run(part, plan.tiles)
        call.finish()
        if screen and np.count_nonzero(backend.to_numpy(marks)) > MAX_MARKED * marks.size:
            screen = 0


def medoid(
    backend: Any, rows: Array, metric: Metric, members: np.ndarray, weights: np.ndarray
) -> int:
    """Return the first of some finite rows with the least weighted sum of distances to them all."""
    with Call(backend.runtime) as call:
        ids, on_card = call.upload(members, np.int32), call.upload(weights, FLOAT64)
        some = call.view(rows, metric, lambda matrix: subset_of(matrix, ids, len(members)))
        sums = backend.empty((len(members),), FLOAT64)
        for first, matrix in matrix_batches(backend, call, rows, members, some, metric, FLOAT64):
            out = call.runtime.pointer(sums) + FLOAT64.itemsize * first
            call.native.weigh_distances(matrix, weights=on_card, out=out, stream=call.stream)
        return int(members[backend.to_numpy(sums).argmin()])


def _sized_batch(
    runtime: Runtime, shape: tuple[int, int, int], overrides: Overrides, budget: int
) -> tuple[int, int]:
    maximum, row_bytes, query_bytes = shape
    size = max(1, min(maximum, budget // (row_bytes + 2 * query_bytes)))
    return size, size * row_bytes


def matrix_batches(
    backend: Any,
    call: Call,
    array: Array,
    numbers: np.ndarray,
    rows: Matrix,
    metric: Metric,
    dtype: np.dtype,
) -> Iterator[tuple[int, Matrix]]:
    """Yield the distances of ``array[numbers]`` to the rows in batches, each after its start."""
    maximum = max_exact_queries(backend, (rows.count, rows.width), metric, by_product=False)
    shape = min(maximum, len(numbers)), rows.count * dtype.itemsize, rows.width * dtype.itemsize
    size, distances = call.workspace(_sized_batch, shape)
    for batch in paced(backend, len(numbers), size, "measuring"):
        queries = backend.asarray(backend.take(array, numbers[batch]), dtype)
        with call.temporaries():
            queue_direct(call, call.view(queries, metric), rows, metric, distances)
            yield batch.start, matrix_at(call.runtime, distances, len(queries), rows.count, dtype)
            call.finish()
