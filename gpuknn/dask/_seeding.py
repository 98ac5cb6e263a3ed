"""Starting centres from rows on many workers, in a fixed number of passes."""

from __future__ import annotations

import numpy as np

from ._chunk import Chunk
from ._dataset import SpreadDataset

_ROUNDS = 4
_OVERSAMPLING = 2
_SEEDS = 2**31 - 1


def random_centres(
    data: SpreadDataset, count: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Return distinct rows, drawn by weight."""
    centres = _draw(data, count, None, random_state)
    if len(centres) < count:
        raise ValueError(
            f"init='random' needs n_clusters={count} rows with a positive sample_weight, but "
            f"there are {len(centres)}."
        )
    return centres


def parallel_centres(
    data: SpreadDataset, count: int, random_state: np.random.RandomState
) -> np.ndarray:
    """k-means|| (Bahmani et al., 2012), with a fixed number of draws in each round.

    A round draws candidates by weight times cost to those so far. Each then takes the weight of
    the rows nearest to it, and one worker clusters them.
    """
    candidates = _draw(data, 1, None, random_state)
    for _ in range(_ROUNDS if count > 1 else 0):
        drawn = _draw(data, _OVERSAMPLING * count, candidates, random_state)
        if not len(drawn):
            break
        candidates = np.concatenate([candidates, drawn])
    data.place(candidates)
    weights = data.weights()
    candidates, weights = candidates[weights > 0], weights[weights > 0]
    if len(candidates) <= count:  # There are no more distinct rows, so some are repeated.
        return np.resize(candidates, (count, candidates.shape[1]))
    seed = random_state.randint(_SEEDS)
    centres: np.ndarray = data.chunks.call_one(
        0, Chunk.condense, points=candidates, weights=weights, count=count, seed=seed
    )
    return centres


def _draw(
    data: SpreadDataset, count: int, centres: np.ndarray | None, random_state: np.random.RandomState
) -> np.ndarray:
    """Return at most ``count`` rows as centres: see `Chunk.draw`."""
    seeds = random_state.randint(_SEEDS, size=len(data.chunks)).tolist()
    parts = data.chunks.call(Chunk.draw, seeds, count=count, centres=centres)
    keys, points = map(np.concatenate, zip(*parts, strict=True))
    return data.as_centres(points[np.argsort(keys, kind="stable")[:count]])
