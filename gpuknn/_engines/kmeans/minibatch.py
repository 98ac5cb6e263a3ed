"""Mini-batch k-means: each centre is the running mean of the rows that batches have given it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.base.memory_limit import WORKSPACE_SHARE, share_of_limit
from ..._core.base.progress import Stage, track
from ..._core.base.types import Array
from ..distances.cpu import unit_vectors
from .cpu import merged_means
from .dataset import Batches, Dataset
from .ops import Batch, Partition, average_batches, small_batch
from .seeding import Seeder

_ROWS_PER_REASSIGNMENT = 10
"""How many rows for each cluster go by between two looks for centres that attract too little."""
_MAX_RUN = 40
_RUN_BYTES = 128 << 20


class RunningMeans(NamedTuple):
    """All that one batch leaves for the next, on the host. It is never changed in place."""

    points: np.ndarray
    """In float64, since a batch may move them by less than float32 can. Under cosine, they are the
    means of unit vectors, and so shorter than the centres."""
    weights: np.ndarray
    exponent: int
    """The weights are in units of ``2**exponent``."""
    rows_since_reassignment: int

    @classmethod
    def starting_at(cls, centres: np.ndarray, exponent: int = 0) -> RunningMeans:
        return cls(centres.astype(np.float64), np.zeros(len(centres)), exponent, 0)


def unrounded(centres: np.ndarray, means: np.ndarray | None, *, spherical: bool) -> np.ndarray:
    """Return in float64 the ``means`` that centres were made from, or else the centres.

    A centre that the caller has changed since is taken as it is.
    """
    if means is None or means.shape != centres.shape:
        return centres.astype(np.float64)
    made = unit_vectors(means) if spherical else means
    with np.errstate(over="ignore"):
        if np.array_equal(made.astype(centres.dtype, copy=False), centres):
            return means.astype(np.float64)
        is_same = (made == centres).all(axis=1) | (made.astype(np.float32) == centres).all(axis=1)
    return np.where(is_same[:, None], means, centres).astype(np.float64, copy=False)


class _PartitionedBatch(NamedTuple):
    """A `Batch` of any size."""

    partition: Partition

    def merge(
        self, centres: np.ndarray, points: np.ndarray, held: np.ndarray, exponent: int
    ) -> tuple[np.ndarray, np.ndarray]:
        self.partition.place(centres)
        with np.errstate(under="ignore"):
            gained = np.ldexp(self.partition.weights(), exponent)
            sums = np.ldexp(self.partition.sums(), exponent)
        return merged_means(points, held, sums, gained)

    def label(self, centres: np.ndarray) -> tuple[Array, float]:
        self.partition.place(centres)
        return self.partition.labels(), self.partition.inertia()


def as_batch(data: Dataset, n_centres: int) -> Batch:
    """Return all the rows as one batch. A small one has no need of their partition."""
    small = small_batch(data.backend, data.rows, data.weights, data.metric, n_centres)
    return small or _PartitionedBatch(data.partition)


@dataclass(frozen=True)
class Learner:
    """The settings that apply to every batch."""

    batch_size: int
    reassignment_ratio: float
    random_state: np.random.RandomState
    verbose: bool

    def learn(
        self, means: RunningMeans, data: Dataset, batch: Batch, exponent: int
    ) -> RunningMeans:
        """Take in the rows as one ``batch``, with their weights in units of ``2**exponent``."""
        unit, centres = max(means.exponent, exponent), data.as_centres(means.points)
        with np.errstate(under="ignore"):
            held = np.ldexp(means.weights, means.exponent - unit)
        points, weights = batch.merge(centres, means.points, held, exponent - unit)
        waited = self.wait(means.rows_since_reassignment, len(points), bool(held.all()))
        if not waited:
            starved, numbers = self.reassign(weights, len(data))
            if len(starved):
                points[starved] = data.as_centres(data.fetch(numbers))
        return RunningMeans(points, weights, unit, waited)

    def wait(self, waited: int, n_clusters: int, all_have_weight: bool) -> int:
        """Count one more batch since the last reassignment, or return 0 if one is due after it."""
        waited += self.batch_size
        return waited if all_have_weight and waited < _ROWS_PER_REASSIGNMENT * n_clusters else 0

    def min_weight(self, heaviest: float) -> float:
        return min(self.reassignment_ratio, 1) * heaviest

    def reassign(self, weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the centres that have attracted little, and rows of the batch to move them to.

        Their weights are raised in place.
        """
        starved = weights < self.min_weight(weights.max())
        if starved.sum() > size // 2:
            starved[np.argsort(weights)[size // 2 :]] = False
        if not len(moved := np.flatnonzero(starved)):
            return moved, moved
        if self.verbose:
            print(f"[MiniBatchKMeans] Reassigning {len(moved)} cluster centers.")
        # Any less, and they would move again before they had a chance to attract rows.
        weights[starved] = weights[~starved].min()
        return moved, self.random_state.choice(size, len(moved), replace=False)


def seed_from_sample(
    data: Dataset, n_clusters: int, size: int, seeder: Seeder, random_state: np.random.RandomState
) -> np.ndarray:
    """Return starting centres from ``size`` rows drawn with replacement, or from all if fewer."""
    if size < len(data):
        data = data.subset(random_state.randint(0, len(data), size))
    return seeder(data, n_clusters, random_state)


def best_start(
    data: Dataset,
    n_clusters: int,
    size: int,
    seeder: Seeder,
    n_starts: int,
    learner: Learner,
    method: object,
) -> np.ndarray:
    """Return the start with the lowest inertia on one more sample. ``method`` is only printed."""
    judge = data.subset(learner.random_state.randint(0, len(data), size)).partition
    starts = []
    for number in track(range(1, n_starts + 1), "start"):
        if learner.verbose:
            print(f"Init {number}/{n_starts} with method {method}")
        centres = seed_from_sample(data, n_clusters, size, seeder, learner.random_state)
        judge.place(centres)
        starts.append((judge.inertia(), centres))
        if learner.verbose:
            print(f"Inertia for init {number}/{n_starts}: {starts[-1][0]}")
    return min(starts, key=lambda start: start[0])[1]


class _Judge:
    """scikit-learn's rules for the end of a fit."""

    def __init__(
        self, learner: Learner, n_rows: int, max_steps: int, tolerance: float, patience: int | None
    ) -> None:
        self._size, self._report = learner.batch_size, print if learner.verbose else None
        self._rate = min(1, 2 * self._size / (n_rows + 1))
        self._max_steps, self._tolerance, self._patience = max_steps, tolerance, patience
        self._lowest, self._stalled = math.inf, 0
        self.step, self.smoothed = 0, math.nan

    def ends(self, total_cost: float, shift: float) -> bool:
        """Take in one more step."""
        self.step += 1
        cost, rate = total_cost / self._size, self._rate
        # The first cost is that of the start, and would swamp the average.
        self.smoothed = cost if self.step <= 2 else (1 - rate) * self.smoothed + rate * cost
        reason = self._reason(shift) if self.step > 1 else None
        if self._report:
            where = f"step {self.step}/{self._max_steps}"
            average = f", ewa inertia: {self.smoothed}" if self.step > 1 else ""
            self._report(f"Minibatch {where}: mean batch inertia: {cost}{average}")
            if reason:
                self._report(f"Converged ({reason}) at {where}")
        return reason is not None or self.step == self._max_steps

    def _reason(self, shift: float) -> str | None:
        if self._tolerance and shift <= self._tolerance:
            return "small centers change"
        is_lower = self.smoothed < self._lowest
        self._lowest = self.smoothed if is_lower else self._lowest
        self._stalled = 0 if is_lower else self._stalled + 1
        if self._patience is not None and self._stalled >= self._patience:
            return "lack of improvement in inertia"
        return None


def learn_from_batches(
    data: Dataset,
    centres: np.ndarray,
    learner: Learner,
    max_steps: int,
    tolerance: float,
    patience: int | None,
) -> tuple[RunningMeans, int, float]:
    """Return the means, the number of batches, and the smoothed cost of a row in the last ones.

    Batches are drawn by weight. They end once the centres move by at most ``tolerance``, if that is
    not 0, or once ``patience`` of them in a row have not lowered the smoothed cost.

    A GPU takes a run of batches for each wait. If the fit ends or a centre is reassigned part of
    the way through, the rest of the run is dropped.
    """
    backend, size, count = data.backend, learner.batch_size, len(centres)
    judge = _Judge(learner, len(data), max_steps, tolerance, patience)
    batches = Batches(data, size, max_steps, learner.random_state)
    points, weights = backend.asarray(centres, np.float64, copy=True), np.zeros(count)
    width = centres.shape[1]
    batch_bytes = size * (width * data.dtype.itemsize + 32) + 16 * count * (width + 2)
    room = share_of_limit(WORKSPACE_SHARE, _RUN_BYTES)
    max_run = 1 if backend.name == "cpu" else max(1, min(_MAX_RUN, room // batch_bytes))
    period = math.ceil(_ROWS_PER_REASSIGNMENT * count / size)
    waited, length, has_ended = 0, 1, False
    with Stage("mini-batches", max_steps, may_end_early=True) as stage:
        while not has_ended:
            numbers = batches.look(min(length, max_run))
            rows = backend.take(data.rows, numbers.ravel())
            run = average_batches(backend, rows, size, points, weights, data.metric)
            used, all_have_weight = 0, bool(weights.all())
            for cost, shift, lightest, heaviest in run.reports.tolist():
                used, waited = used + 1, learner.wait(waited, count, all_have_weight)
                all_have_weight = lightest > 0
                is_starved = not waited and lightest < learner.min_weight(heaviest)
                if is_starved or (has_ended := judge.ends(cost, shift)):
                    break
            batches.use(used)
            before, points = run.points[used - 2] if used > 1 else points, run.points[used - 1]
            weights = backend.to_numpy(run.weights[used - 1])
            if is_starved:
                starved, places = learner.reassign(weights, size)
                if len(starved):
                    moved = data.as_centres(data.fetch(numbers[used - 1, places]))
                    backend.put(points, starved, moved.astype(np.float64))
                if tolerance:
                    shift = np.square(backend.to_numpy(points) - backend.to_numpy(before)).sum()
                has_ended = judge.ends(cost, shift)
            # Runs end where a reassignment is due, and pass more of those the rarer they are.
            ahead = 0 if is_starved else min(2 * used, max_run) // period - 1
            due = period - math.ceil(waited / size) + max(ahead, 0) * period
            length = due if weights.all() or not is_starved else 1
            stage.advance(used)
    return RunningMeans(backend.to_numpy(points), weights, 0, waited), judge.step, judge.smoothed
