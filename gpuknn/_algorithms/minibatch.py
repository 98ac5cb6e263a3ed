"""Mini-batch k-means: each centre is the running mean of the rows that batches have given it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._progress import track
from .dataset import Dataset
from .seeding import Seeder

_ROWS_PER_REASSIGNMENT = 10
"""How many rows for each cluster go by between two looks for centres that attract too little."""


class RunningMeans(NamedTuple):
    """All that one batch leaves for the next, on the host. It is never changed in place."""

    centres: np.ndarray
    weights: np.ndarray
    rows_since_reassignment: int

    @classmethod
    def starting_at(cls, centres: np.ndarray) -> RunningMeans:
        return cls(centres, np.zeros(len(centres)), 0)


@dataclass(frozen=True)
class Learner:
    """The settings that apply to every batch."""

    batch_size: int
    reassignment_ratio: float
    random_state: np.random.RandomState
    verbose: bool

    def learn(self, means: RunningMeans, batch: Dataset) -> RunningMeans:
        """Take in one batch. Its partition is left at the centres from before."""
        batch.partition.place(means.centres)
        gained, sums = batch.partition.weights(), batch.partition.sums()
        centres, weights = means.centres.copy(), means.weights + gained
        moving = gained > 0
        kept = (means.weights[moving] / weights[moving])[:, None]
        centres[moving] = batch.as_centres(
            kept * centres[moving] + sums[moving] / weights[moving, None]
        )
        waited = means.rows_since_reassignment + self.batch_size
        if means.weights.all() and waited < _ROWS_PER_REASSIGNMENT * len(centres):
            return RunningMeans(centres, weights, waited)
        self._reassign(centres, weights, batch)
        return RunningMeans(centres, weights, 0)

    def _reassign(self, centres: np.ndarray, weights: np.ndarray, batch: Dataset) -> None:
        """Move the centres that have attracted little weight to random rows of the batch."""
        starved = weights < min(self.reassignment_ratio, 1) * weights.max()
        if starved.sum() > len(batch) // 2:
            starved[np.argsort(weights)[len(batch) // 2 :]] = False
        if not (count := int(starved.sum())):
            return
        if self.verbose:
            print(f"[MiniBatchKMeans] Reassigning {count} cluster centers.")
        numbers = self.random_state.choice(len(batch), count, replace=False)
        centres[starved] = batch.as_centres(batch.fetch(numbers))
        # Any less, and they would move again before they had a chance to attract rows.
        weights[starved] = weights[~starved].min()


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
    """
    report = print if learner.verbose else lambda message: None
    means, size = RunningMeans.starting_at(centres), learner.batch_size
    rate = min(1, 2 * size / (len(data) + 1))
    smoothed, lowest, stalled = math.nan, math.inf, 0
    for step in track(range(1, max_steps + 1), "mini-batches", may_end_early=True):
        batch = data.subset(data.draw(size, learner.random_state), weighted=False)
        before, means = means.centres, learner.learn(means, batch)
        cost, where = batch.partition.inertia() / size, f"step {step}/{max_steps}"
        # The first cost is that of the start, and would swamp the average.
        smoothed = cost if step <= 2 else (1 - rate) * smoothed + rate * cost
        if step == 1:
            report(f"Minibatch {where}: mean batch inertia: {cost}")
            continue
        report(f"Minibatch {where}: mean batch inertia: {cost}, ewa inertia: {smoothed}")
        if tolerance and np.square(means.centres - before, dtype=np.float64).sum() <= tolerance:
            report(f"Converged (small centers change) at {where}")
            break
        lowest, stalled = (smoothed, 0) if smoothed < lowest else (lowest, stalled + 1)
        if patience is not None and stalled >= patience:
            report(f"Converged (lack of improvement in inertia) at {where}")
            break
    return means, step, smoothed
