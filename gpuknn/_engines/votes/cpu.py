"""Predictions from each query's neighbours.

`numpy.bincount` and `numpy.cumsum` add one term at a time, so sums are in the neighbours' order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._core.device.cpu.backend import CpuBackend, on_host
from ..._core.device.cpu.parallel import Workers, pass_work, slices
from . import ops
from .ops import Voters

_Tile: TypeAlias = slice | np.ndarray

# Values per temporary, so that it stays in the cache.
_TILE_VALUES = 2**16

# A vote sorts each query's neighbours, which takes about as long as this many passes over them.
_PASSES = 8


@ops.vote.on_cpu
def vote(
    backend: CpuBackend, voters: Voters, labels: Sequence[np.ndarray], classes: Sequence[np.ndarray]
) -> np.ndarray:
    result = np.empty((voters.n_queries, len(labels)), classes[0].dtype)

    def fill(tile: _Tile, indices: np.ndarray, weights: np.ndarray) -> None:
        for output, (column, table) in enumerate(zip(labels, classes, strict=True)):
            result[tile, output] = table.take(_heaviest(column.take(indices), weights, len(table)))

    _map_tiles(fill, voters, 1, 0, backend.n_threads)
    return result


@ops.class_shares.on_cpu
def class_shares(
    backend: CpuBackend, voters: Voters, labels: np.ndarray, n_classes: int
) -> np.ndarray:
    result = np.empty((voters.n_queries, n_classes))

    def fill(tile: _Tile, indices: np.ndarray, weights: np.ndarray) -> None:
        cells = labels.take(indices) + n_classes * np.arange(len(indices))[:, None]
        sums = np.bincount(cells.ravel(), weights.ravel(), len(indices) * n_classes)
        totals = _sum_in_order(weights)[:, None]
        result[tile] = sums.reshape(-1, n_classes) / np.where(totals == 0, 1, totals)

    _map_tiles(fill, voters, 1, n_classes, backend.n_threads)
    return result


@ops.average_targets.on_cpu
def average_targets(backend: CpuBackend, voters: Voters, targets: np.ndarray) -> np.ndarray:
    result = np.empty((voters.n_queries, targets.shape[1]), targets.dtype)

    def fill(tile: _Tile, indices: np.ndarray, weights: np.ndarray) -> None:
        terms = targets.take(indices, axis=0) * weights[:, :, None]
        result[tile] = _sum_in_order(terms) / _sum_in_order(weights)[:, None]

    _map_tiles(fill, voters, targets.shape[1], 0, backend.n_threads)
    return result


@ops.measure_localities.on_cpu
def measure_localities(backend: CpuBackend, voters: Voters) -> np.ndarray:
    assert voters.values is not None
    result = np.empty((voters.n_queries, 2))
    reaches = result[:, 0] = voters.values[:, -1].astype(np.float64)

    def fill(tile: _Tile, indices: np.ndarray, distances: np.ndarray) -> None:
        result[tile, 1] = _densities(distances, reaches[indices])

    _map_tiles(fill, voters._replace(weighting="given"), 1, 0, backend.n_threads)
    return result


@ops.score_outliers.on_cpu
def score_outliers(backend: CpuBackend, voters: Voters, localities: np.ndarray) -> np.ndarray:
    result = np.empty((voters.n_queries, 1))

    def fill(tile: _Tile, indices: np.ndarray, distances: np.ndarray) -> None:
        reaches, densities = localities.take(indices, axis=0).transpose(2, 0, 1)
        result[tile, 0] = -densities.mean(axis=1) / _densities(distances, reaches)

    _map_tiles(fill, voters._replace(weighting="given"), 2, 0, backend.n_threads)
    return result


def _densities(distances: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    return 1 / (np.maximum(distances, reaches).mean(axis=1) + 1e-10)


def _map_tiles(
    fill: Callable[[_Tile, np.ndarray, np.ndarray], None],
    voters: Voters,
    per_neighbor: int,
    per_query: int,
    n_threads: int | None,
) -> None:
    """Call ``fill``, which makes so many values, with some queries, their neighbours and weights.

    Queries with about as many neighbours go together, padded with voters that weigh nothing.
    """

    def size_for(k: int) -> int:
        return max(1, _TILE_VALUES // max(k * per_neighbor, per_query))

    tiles: list[_Tile] = []
    if voters.starts is None:
        tiles += slices(voters.n_queries, size_for(voters.indices.shape[1]))
    else:
        powers = np.frexp(np.diff(voters.starts))[1]
        for power in np.unique(powers).tolist():
            alike = np.flatnonzero(powers == power)
            tiles += [alike[part] for part in slices(len(alike), size_for(2**power))]
    k = voters.indices.size // voters.n_queries + 1
    work = pass_work(voters.n_queries, k * (per_neighbor + _PASSES) + per_query)
    Workers(n_threads).map(lambda tile: fill(tile, *_ballots(voters, tile)), tiles, work)


def _ballots(voters: Voters, tile: _Tile) -> tuple[np.ndarray, np.ndarray]:
    indices, weighting, values, starts = voters
    if starts is None:
        indices = indices[tile]
        return indices, np.ones(indices.shape) if values is None else _weights(
            values[tile], weighting
        )
    first, ends = starts[:-1][tile, None], starts[1:][tile, None]
    if not (k := (ends - first).max()):
        return np.zeros(first.shape, np.int64), np.zeros(first.shape)
    places = first + np.arange(k)
    is_voter, places = places < ends, np.minimum(places, ends - 1)
    weights = 1.0 if values is None else _weights(values[places], weighting)
    return indices[places], np.where(is_voter, weights, 0)


def _weights(values: np.ndarray, weighting: str) -> np.ndarray:
    values = values.astype(np.float64, copy=False)
    if weighting == "given":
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
