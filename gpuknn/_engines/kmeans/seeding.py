"""Starting centres for k-means: greedy k-means++, and random rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeAlias

import numpy as np

from ..._core.base.progress import Stage
from ..distances import pairwise
from .dataset import Dataset
from .ops import Seeding

Seeder: TypeAlias = Callable[[Dataset, int, np.random.RandomState], np.ndarray]
"""Returns that many starting centres, as `Dataset.as_centres` makes them."""


def random_centres(data: Dataset, count: int, random_state: np.random.RandomState) -> np.ndarray:
    """The `Seeder` that draws distinct rows by weight."""
    return data.as_centres(data.fetch(data.draw_distinct(count, random_state)))


def plusplus_centres(data: Dataset, count: int, random_state: np.random.RandomState) -> np.ndarray:
    """The `Seeder` of greedy k-means++."""
    return data.as_centres(data.fetch(plusplus_rows(data, count, random_state)))


def plusplus_rows(
    data: Dataset, count: int, random_state: np.random.RandomState, trials: int | None = None
) -> np.ndarray:
    """Return the numbers of the ``count`` rows that greedy k-means++ chooses.

    Each is the best of ``trials`` candidates, which are drawn by weight times cost. Where a draw
    serves one choice, a random state picks the rows that it picks in scikit-learn.
    """
    trials = 2 + int(math.log(count)) if trials is None else trials
    chosen = [int(data.draw(1, random_state)[0])]
    if count == 1:
        return np.array(chosen, np.int64)
    with Stage("seeding", count) as stage:
        seeding = data.partition.seeding(chosen[0])
        max_choices = seeding.max_candidates // trials
        while len(chosen) < count:
            # Early choices change most costs, so a large pool would be mostly rejected.
            size = trials * max(1, min(len(chosen) // 2, max_choices))
            choices = _choose_from_pool(data, seeding, size, trials, random_state)
            chosen.extend(islice(choices, count - len(chosen)))
            stage.advance(len(chosen) - stage.done)
    return np.array(chosen, np.int64)


def _choose_from_pool(
    data: Dataset, seeding: Seeding, size: int, trials: int, random_state: np.random.RandomState
) -> Iterator[int]:
    """Draw ``size`` candidates, and make as many choices as they allow: at least one.

    A choice lowers costs, which leaves the rest of the pool drawn from a stale distribution.
    Accepting a candidate with probability (cost now) / (cost when drawn) corrects that exactly.
    So each gets a random limit below its cost, and is rejected once a chosen row is nearer.
    """
    numbers, costs = seeding.draw(random_state.random_sample(size))
    waiting = np.arange(size)
    if size == trials:
        yield int(numbers[seeding.choose(waiting)])
        return
    limits = costs * (1 - random_state.random_sample(size))
    spares = _distances_among(data, numbers) >= (limits if data.is_spherical else np.sqrt(limits))
    while len(waiting) >= trials:
        slot = seeding.choose(waiting[:trials])
        yield int(numbers[slot])
        waiting = waiting[trials:]
        waiting = waiting[spares[slot].take(waiting)]


def _distances_among(data: Dataset, numbers: np.ndarray) -> np.ndarray:
    pool = data.take(numbers)
    return data.backend.to_numpy(pairwise(data.backend, pool, pool, data.metric, "exact", 0))
