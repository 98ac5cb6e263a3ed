"""Mini-batch k-means: each centre is the running mean of the rows that batches have given it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.base.progress import track
from ..distances.cpu import unit_vectors
from .dataset import Dataset
from .seeding import Seeder

_ROWS_PER_REASSIGNMENT = 10
"""How many rows for each cluster go by between two looks for centres that attract too little."""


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
        is_same = (made == centres).all(axis=1) | (made.astype(np.float32) == centres).all(axis=1)
    return np.where(is_same[:, None], means, centres).astype(np.float64, copy=False)


@dataclass(frozen=True)
class Learner:
    """The settings that apply to every batch."""

    batch_size: int
    reassignment_ratio: float
    random_state: np.random.RandomState
    verbose: bool

    def learn(self, means: RunningMeans, batch: Dataset, exponent: int = 0) -> RunningMeans:
        """Take in one batch, whose weights are in units of ``2**exponent``.

        Its partition is left at the centres from before.
        """
        batch.partition.place(batch.as_centres(means.points))
        unit = max(means.exponent, exponent)
        with np.errstate(under="ignore"):
            held = np.ldexp(means.weights, means.exponent - unit)
            gained = np.ldexp(batch.partition.weights(), exponent - unit)
            sums = np.ldexp(batch.partition.sums(), exponent - unit)
        points, weights, moving = means.points.copy(), held + gained, gained > 0
        kept = (held[moving] / weights[moving])[:, None]
        points[moving] = kept * points[moving] + sums[moving] / weights[moving, None]
        waited = means.rows_since_reassignment + self.batch_size
        if held.all() and waited < _ROWS_PER_REASSIGNMENT * len(points):
            return RunningMeans(points, weights, unit, waited)
        self._reassign(points, weights, batch)
        return RunningMeans(points, weights, unit, 0)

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
    batches = data.batches(size, max_steps, learner.random_state)
    for step in track(range(1, max_steps + 1), "mini-batches", may_end_early=True):
        batch = next(batches)
        before, means = means.points, learner.learn(means, batch)
        cost, where = batch.partition.inertia() / size, f"step {step}/{max_steps}"
        # The first cost is that of the start, and would swamp the average.
        smoothed = cost if step <= 2 else (1 - rate) * smoothed + rate * cost
        if step == 1:
            report(f"Minibatch {where}: mean batch inertia: {cost}")
            continue
        report(f"Minibatch {where}: mean batch inertia: {cost}, ewa inertia: {smoothed}")
        if tolerance and np.square(means.points - before).sum() <= tolerance:
            report(f"Converged (small centers change) at {where}")
            break
        lowest, stalled = (smoothed, 0) if smoothed < lowest else (lowest, stalled + 1)
        if patience is not None and stalled >= patience:
            report(f"Converged (lack of improvement in inertia) at {where}")
            break
    return means, step, smoothed
