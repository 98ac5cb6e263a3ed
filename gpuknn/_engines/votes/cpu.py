"""Predictions from each query's neighbours.

`numpy.bincount` and `numpy.cumsum` add one term at a time, so sums are in the neighbours' order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core.device.cpu.backend import CpuBackend, on_host
from ..._core.device.cpu.parallel import Workers, pass_work, slices
from . import ops
from .ops import Voters

# Values per temporary, so that it stays in the cache.
_TILE_VALUES = 2**16

# A vote sorts each query's neighbours, which takes about as long as this many passes over them.
_PASSES = 8


@ops.vote.on_cpu
def vote(
    backend: CpuBackend, voters: Voters, labels: Sequence[np.ndarray], classes: Sequence[np.ndarray]
) -> np.ndarray:
    result = np.empty((len(voters.indices), len(labels)), classes[0].dtype)

    def fill(tile: slice, indices: np.ndarray, weights: np.ndarray) -> None:
        for output, (column, table) in enumerate(zip(labels, classes, strict=True)):
            result[tile, output] = table.take(_heaviest(column.take(indices), weights, len(table)))

    _map_tiles(fill, voters, 1, backend.n_threads)
    return result


@ops.class_shares.on_cpu
def class_shares(
    backend: CpuBackend, voters: Voters, labels: np.ndarray, n_classes: int
) -> np.ndarray:
    result = np.empty((len(voters.indices), n_classes))

    def fill(tile: slice, indices: np.ndarray, weights: np.ndarray) -> None:
        cells = labels.take(indices) + n_classes * np.arange(len(indices))[:, None]
        sums = np.bincount(cells.ravel(), weights.ravel(), result[tile].size)
        totals = _sum_in_order(weights)[:, None]
        np.divide(sums.reshape(-1, n_classes), np.where(totals == 0, 1, totals), out=result[tile])

    _map_tiles(fill, voters, -(-n_classes // voters.indices.shape[1]), backend.n_threads)
    return result


@ops.average_targets.on_cpu
def average_targets(backend: CpuBackend, voters: Voters, targets: np.ndarray) -> np.ndarray:
    result = np.empty((len(voters.indices), targets.shape[1]), targets.dtype)

    def fill(tile: slice, indices: np.ndarray, weights: np.ndarray) -> None:
        terms = targets.take(indices, axis=0) * weights[:, :, None]
        result[tile] = _sum_in_order(terms) / _sum_in_order(weights)[:, None]

    _map_tiles(fill, voters, targets.shape[1], backend.n_threads)
    return result


def _map_tiles(
    fill: Callable[[slice, np.ndarray, np.ndarray], None],
    voters: Voters,
    values_per_neighbor: int,
    n_threads: int | None,
) -> None:
    """Call ``fill`` with each range of queries, their neighbours, and the weights of those."""
    n_queries, k = voters.indices.shape
    Workers(n_threads).map(
        lambda tile: fill(tile, voters.indices[tile], _weights(voters, tile)),
        slices(n_queries, max(1, _TILE_VALUES // (k * values_per_neighbor))),
        pass_work(n_queries, k * (values_per_neighbor + _PASSES)),
    )


def _weights(voters: Voters, tile: slice) -> np.ndarray:
    if voters.weighting == "uniform":
        return np.ones(voters.indices[tile].shape)
    assert voters.values is not None
    values: np.ndarray = voters.values[tile].astype(np.float64, copy=False)
    if voters.weighting == "given":
        return values
    weights = 1 / values
    infinite = np.isinf(weights)
    return np.where(infinite.any(axis=1, keepdims=True), infinite, weights)


def _heaviest(labels: np.ndarray, weights: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the class whose weights in each row sum to the most, or the lowest of several."""
    n_queries, k = labels.shape
    order = np.argsort(labels, axis=1, kind="stable") + k * np.arange(n_queries)[:, None]
    labels = labels.take(order)
    begins_run = np.ones(labels.shape, bool)
    begins_run[:, 1:] = labels[:, 1:] != labels[:, :-1]
    runs = np.cumsum(begins_run).reshape(labels.shape) - 1
    sums = np.bincount(runs.ravel(), weights.take(order).ravel())
    best = np.arange(n_queries), sums.take(runs).argmax(axis=1)
    winners, maximum = labels[best], sums[runs[best]]

    # A class with no voters weighs 0. The labels below the first such are their runs' ranks.
    absent = np.count_nonzero(begins_run & (labels == runs - runs[:, :1]), axis=1)
    absent_wins = (absent < n_classes) & ((maximum < 0) | ((maximum == 0) & (absent < winners)))
    return np.where(absent_wins, absent, winners)


def _sum_in_order(terms: np.ndarray) -> np.ndarray:
    return np.cumsum(terms, axis=1)[:, -1]


@ops.distinct_labels.on_cpu
def distinct_labels(backend: CpuBackend, column: Any) -> tuple[np.ndarray, np.ndarray]:
    values, places = np.unique(on_host(column), return_inverse=True)
    return values, places.astype(np.int32)


@ops.any_weightless.on_cpu
def any_weightless(backend: CpuBackend, weights: np.ndarray) -> bool:
    return not weights.any(axis=1).all()
