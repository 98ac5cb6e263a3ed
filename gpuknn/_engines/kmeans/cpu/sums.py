"""Each cluster's weighted sum of rows, kept up to date by visiting only the rows that move."""

from __future__ import annotations

import math

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.device.cpu.parallel import Workers, balanced_slices, pass_work, slices
from ...distances.cpu import sample_rows, unit_vectors
from .extension import native

# Rows are added up in chunks that do not depend on the threads, and so neither do the bits.
_CHUNK_VALUES = 2**17
_CHUNK_ROWS = 2**13

# A round's partial sums wait in memory, so it has only this many chunks, and values in them.
_ROUND_CHUNKS = 512
_ROUND_VALUES = 2**22

# A cluster is added up afresh once the rows that have left it outweigh its own by this much.
_MAX_TURNOVER = 16


class ClusterSums:
    """Sums in float64, of the rows or, if ``unit``, of the rows as unit vectors.

    A row that leaves a cluster leaves its rounding error behind, which would swamp the sum if it
    was an outlier. Each feature therefore also has the sum of the sizes of its terms, for the rows
    that are in the cluster and for those that have left.
    """

    def __init__(
        self, rows: np.ndarray, weights: np.ndarray | None, unit: bool, workers: Workers
    ) -> None:
        self._rows, self._weights, self._unit, self._workers = rows, weights, unit, workers
        has_spare_bits = unit or KEPT[rows.dtype].real == np.float32
        self._origin = None if has_spare_bits else _common_offset(rows, workers)
        # Weights are scaled to add up to less than 1, so that no sum overflows.
        heaviest = 1.0 if weights is None else float(np.abs(weights).max())
        self._exponent = math.frexp(heaviest)[1] + len(rows).bit_length()
        self._labels = np.empty(0, np.int32)
        self._present = self._departed = np.empty((0, 2, rows.shape[1]))
        self.weights = np.empty(0)

    def update(self, labels: np.ndarray, n_clusters: int) -> None:
        """Follow the rows to these labels, which the caller must not change afterwards."""
        if labels is self._labels:
            return
        if n_clusters != len(self.weights):
            self._present = self._add_up(np.arange(len(labels)), labels[:, None], n_clusters)
            self._departed = np.zeros((n_clusters, self._rows.shape[1]))
        else:
            self._move(labels, n_clusters)
        if self._weights is not None or n_clusters != len(self.weights):
            self.weights = np.bincount(labels, self._weights, n_clusters).astype(np.float64)
        self._labels = labels

    def sums(self) -> np.ndarray:
        sums = np.ldexp(self._present[:, 0], self._exponent)
        return sums if self._origin is None else sums + np.outer(self.weights, self._origin)

    def means(self) -> np.ndarray:
        means = self._present[:, 0] / np.ldexp(self.weights, -self._exponent)[:, None]
        return means if self._origin is None else means + self._origin

    def _move(self, labels: np.ndarray, n_clusters: int) -> None:
        moved = np.flatnonzero(labels != self._labels)
        # One pass serves both ends of the moves: arrivals count as a second set of clusters.
        groups = np.stack([self._labels.take(moved), labels.take(moved) + n_clusters], axis=1)
        totals = self._add_up(moved, groups, 2 * n_clusters)
        leaving, arriving = totals[:n_clusters], totals[n_clusters:]
        self._present -= leaving
        self._present += arriving
        self._departed += leaving[:, 1]
        if self._weights is None:  # Counts, unlike weights, leave no rounding error behind.
            counts = np.bincount(groups.ravel(), minlength=2 * n_clusters)
            self.weights += counts[n_clusters:] - counts[:n_clusters]
        stale = np.asarray((self._departed > _MAX_TURNOVER * self._present[:, 1]).any(axis=1))
        if stale.any():
            members = np.flatnonzero(stale[labels])
            self._present[stale] = self._add_up(members, labels[members, None], n_clusters)[stale]
            self._departed[stale] = 0

    def _add_up(self, ids: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
        """Return each group's sum of rows at ``[:, 0]``, and of their sizes at ``[:, 1]``.

        Row ``ids[i]`` belongs to each of ``groups[i]``.
        """
        width = self._rows.shape[1]
        totals = np.zeros((n_groups, 2, width))
        step = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // width))
        if n_groups > step:  # In order, a chunk meets fewer groups. Short keys sort by radix.
            order = np.argsort(groups[:, -1].astype(np.min_scalar_type(n_groups)), kind="stable")
            ids, groups = ids[order], groups[order]
        chunks = balanced_slices(len(ids), step)
        partial_values = min(n_groups, step * groups.shape[1]) * 2 * width

        def add_up(chunk: slice) -> tuple[np.ndarray | slice, np.ndarray]:
            if n_groups <= groups[chunk].size:
                return slice(None), self._add_up_chunk(ids[chunk], groups[chunk], n_groups)
            found, ranks = np.unique(groups[chunk], return_inverse=True)
            return found, self._add_up_chunk(ids[chunk], ranks, len(found))

        round_chunks = max(1, min(_ROUND_CHUNKS, _ROUND_VALUES // partial_values))
        for part in slices(len(chunks), round_chunks):
            work = 3 * pass_work(len(ids), width) * len(chunks[part]) // len(chunks)
            for found, sums in self._workers.map(add_up, chunks[part], work):
                totals[found] += sums
        return totals

    def _add_up_chunk(self, ids: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
        rows, width = self._rows, self._rows.shape[1]
        weights = np.ones(len(ids)) if self._weights is None else self._weights.take(ids)
        if self._unit or rows.itemsize < 4 or not rows.flags.c_contiguous:
            rows, ids = as_points(rows.take(ids, axis=0), self._unit), np.arange(len(ids))
        totals = np.zeros((n_groups, 2, width))
        native.add_up_rows(
            rows,
            ids.astype(np.int64, copy=False),
            np.zeros(width) if self._origin is None else self._origin,
            np.ldexp(weights, -self._exponent),
            groups.astype(np.int64).reshape(len(ids), -1),
            totals,
        )
        return totals


def as_points(rows: np.ndarray, unit: bool) -> np.ndarray:
    """Return what is averaged, in float64. It may be ``rows`` itself."""
    return unit_vectors(rows) if unit else rows.astype(np.float64, copy=False)


def mean_variance(rows: np.ndarray, unit: bool, workers: Workers) -> float:
    """Return the variance of a feature, averaged over the features."""
    n_rows, width = rows.shape

    def moments(chunk: slice) -> tuple[int, np.ndarray, float]:
        points = unit_vectors(rows[chunk]) if unit else rows[chunk]
        deviations = np.subtract(points, origin, dtype=np.float64)
        mean = np.einsum("ij->j", deviations) / len(points)
        deviations -= mean
        return len(points), mean, np.einsum("ij,ij->", deviations, deviations)

    chunks = slices(n_rows, max(_CHUNK_VALUES // width, 64))
    with np.errstate(all="ignore"):
        origin = as_points(rows[:1], unit)
        parts = workers.map(moments, chunks, 2 * pass_work(n_rows, width))
        counts, means, within = map(np.array, zip(*parts, strict=True))
        between = counts[:, None] * np.square(means - np.average(means, axis=0, weights=counts))
        return float((within.sum() + between.sum()) / rows.size)


def _common_offset(rows: np.ndarray, workers: Workers) -> np.ndarray | None:
    """The point of the rows' bounding box that is nearest to zero, or None if that is zero.

    Unlike a mean, subtracting it makes no value larger, so it costs no cluster any precision.
    """
    sample = sample_rows(rows)
    if ((sample.min(axis=0) <= 0) & (sample.max(axis=0) >= 0)).all():
        return None

    def extremes(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        return rows[chunk].min(axis=0), rows[chunk].max(axis=0)

    chunks = slices(len(rows), _CHUNK_ROWS)
    lows, highs = zip(*workers.map(extremes, chunks, pass_work(*rows.shape)), strict=True)
    return np.clip(0, np.min(lows, axis=0), np.max(highs, axis=0), dtype=np.float64)
