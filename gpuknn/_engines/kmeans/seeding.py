"""Starting centres for k-means: greedy k-means++, and random rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..._core.base.progress import Stage
from ..distances import pairwise
from .dataset import Dataset
from .ops import Rounds

Seeder: TypeAlias = Callable[[Dataset, int, np.random.RandomState], np.ndarray]
"""Returns that many starting centres, as `Dataset.as_centres` makes them."""

_MAX_ROUND = 1024
_MAX_CANDIDATES = 1 << 16
_SAMPLE_PER_CENTRE = 24, 96
"""At least, and as far as a sample is cheap."""
_CHEAP_SAMPLE = 4096, 1 << 17
_MAX_SAMPLED_VALUES = 1 << 26
_MAX_IN_TURN = 128
_VALUES_PER_REPORT = 1 << 24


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

    Each is the best of ``trials`` candidates, which are drawn by weight times cost. Where they are
    chosen one by one, a random state picks the rows that it picks in scikit-learn.
    """
    trials = 2 + int(math.log(count)) if trials is None else trials
    chosen = [int(data.draw(1, random_state)[0])]
    if count == 1:
        return np.array(chosen, np.int64)
    with Stage("seeding", count) as stage:
        seeding = data.partition.seeding(chosen[0])
        rounds = seeding.rounds(count)
        in_turn = max(1, min(_VALUES_PER_REPORT // math.prod(data.rows.shape), _MAX_IN_TURN))
        while left := count - len(chosen):
            if rounds is None:
                rows = seeding.choose_each(random_state.random_sample((min(left, in_turn), trials)))
            else:
                rows = _choose_round(data, rounds, len(chosen), left, trials, random_state)
            chosen.extend(rows.tolist())
            stage.advance(len(chosen) - stage.done)
    return np.array(chosen, np.int64)


def _choose_round(
    data: Dataset,
    rounds: Rounds,
    done: int,
    left: int,
    trials: int,
    random_state: np.random.RandomState,
) -> np.ndarray:
    """Make from 1 to ``left`` choices from the same costs.

    A choice is dropped if an earlier one would have lowered its cost, and so changed its chances.
    """
    size = max(1, min(done, 2 * left, _MAX_ROUND, _MAX_CANDIDATES // trials))
    least, ample = (each * done for each in _SAMPLE_PER_CENTRE)
    n_sample = max(least, int(np.clip(ample, *_CHEAP_SAMPLE)))
    n_sample = min(n_sample, len(data), max(256, _MAX_SAMPLED_VALUES // data.rows.shape[1]))
    drawn = rounds.draw(random_state.random_sample(size * trials + 1), n_sample)
    best = trials * np.arange(size) + drawn.gains.reshape(size, trials).argmax(axis=1)
    points = data.take(drawn.numbers[best])
    gaps = data.backend.to_numpy(pairwise(data.backend, points, points, data.metric, "exact", 0))
    is_closer = gaps < drawn.distances[best, None]
    is_crowded = is_closer.any(axis=1) & (is_closer.argmax(axis=1) < np.arange(size))
    kept = np.flatnonzero(~is_crowded)[:left]
    if len(kept) < left:
        rounds.add(data.backend.to_numpy(points)[kept])
    return drawn.numbers[best[kept]]
