"""k-means whose clusters have about the same weight, as the lists of an index should.

Between Lloyd steps, the centres of the lightest clusters move into the heaviest and split them.
Rows are never forced into a cluster: each belongs to its nearest centre.
"""

from __future__ import annotations

import heapq
import math

import numpy as np

from ..._core.base.progress import track
from .dataset import Dataset
from .lloyd import advance
from .seeding import Seeder, random_centres

_HIERARCHY_FROM = 256
"""With fewer clusters, a step on all of them costs too little to be worth avoiding."""
_LEVEL_STEPS = 16
_FINAL_STEPS = 8

_SETTLING_STEPS = 2
"""Steps between rounds of moves: a split cluster's halves need them to find their weights."""
_PATIENCE = 5
"""Rounds that may fail to make the weights more even before the search ends."""
_SAMPLES_PER_CLUSTER = 16
_SPLIT_WIDTH = 1 / 8


def balanced_kmeans(
    data: Dataset,
    n_clusters: int,
    random_state: np.random.RandomState,
    *,
    seeder: Seeder = random_centres,
    hierarchical: bool = True,
    max_iter: int = 20,
    tolerance: float = 0.0,
    verbose: bool = False,
) -> int:
    """Cluster evenly, and return the number of steps on all the centres.

    The partition holds the result. If ``hierarchical``, many clusters are first found within about
    ``sqrt(n_clusters)`` coarse ones, and ``seeder`` is called for each of those smaller problems.
    """
    if hierarchical and n_clusters >= _HIERARCHY_FROM:
        centres = _two_level_centres(data, n_clusters, random_state, seeder)
        max_iter = min(max_iter, _FINAL_STEPS)
    else:
        centres = seeder(data, n_clusters, random_state)
    return _balance(data, centres, random_state, max_iter, tolerance, verbose)


def _balance(
    data: Dataset,
    centres: np.ndarray,
    random_state: np.random.RandomState,
    max_iter: int,
    tolerance: float = 0.0,
    verbose: bool = False,
) -> int:
    """Alternate steps and moves, and leave the partition at the most even round."""
    partition = data.partition
    partition.place(centres)
    if verbose:
        print("Initialization complete")
    best, minimum, failures = centres, (math.inf, math.inf), 0
    for n_iter in track(range(1, max_iter + 1), "balancing", may_end_early=True):
        if verbose:
            print(f"Iteration {n_iter - 1}, inertia {partition.inertia()}.")
        has_settled = advance(data).shift <= tolerance
        if n_iter % _SETTLING_STEPS and n_iter < max_iter and not has_settled:
            continue
        centres, weights = partition.centres(), partition.weights()
        loads = weights / weights.mean()
        imbalance = _imbalance(loads)
        failures = 0 if imbalance < minimum else failures + 1
        if imbalance <= minimum:
            best, minimum = centres, imbalance
        if n_iter == max_iter or failures == _PATIENCE:
            break
        light, heavy = _pair_off(loads)
        if len(light):
            partition.place(_split(data, centres, light, heavy, random_state))
        elif has_settled:
            break
    if best is not centres:
        partition.place(best)
    return n_iter


def _imbalance(loads: np.ndarray) -> tuple[float, float]:
    """The empty clusters first, and then the load of the cluster that the average row is in."""
    return float((loads == 0).sum()), float(np.square(loads).mean())


def _pair_off(loads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match the lightest clusters with the heaviest, as far as a move evens out the loads.

    The loads average 1. Halving a load h takes ``h**2 / 2`` off the sum of their squares, and
    handing a load l to an average neighbour adds ``2 * l``.
    """
    order = np.argsort(loads, kind="stable")
    light, heavy = order[: len(order) // 2], order[::-1][: len(order) // 2]
    gains = (loads[heavy] ** 2 > 4 * loads[light]) & (loads[heavy] > 1)
    return light[gains], heavy[gains]


def _split(
    data: Dataset,
    centres: np.ndarray,
    light: np.ndarray,
    heavy: np.ndarray,
    random_state: np.random.RandomState,
) -> np.ndarray:
    """Put each pair's centres on either side of the heavy one, in line with one of its rows."""
    sample = data.draw(_SAMPLES_PER_CLUSTER * len(centres), random_state)
    members = np.full(len(centres), -1)
    members[data.labels_at(sample)] = sample
    sampled = members[heavy] >= 0
    light, heavy = light[sampled], heavy[sampled]
    centres = centres.copy()
    if len(heavy):
        # In place, since the pages of a new array cost more than its arithmetic.
        offsets, middles = data.as_centres(data.fetch(members[heavy])), centres[heavy]
        offsets *= _SPLIT_WIDTH
        offsets -= _SPLIT_WIDTH * middles
        if not (divisible := offsets.any(axis=1)).all():  # Copies of one row are not.
            light, heavy, offsets, middles = (
                a[divisible] for a in (light, heavy, offsets, middles)
            )
        centres[heavy] = middles - offsets
        centres[light] = np.add(middles, offsets, out=middles)
    return data.as_centres(centres)


def _two_level_centres(
    data: Dataset, n_clusters: int, random_state: np.random.RandomState, seeder: Seeder
) -> np.ndarray:
    """Find coarse clusters, and in each of them fine ones in proportion to its weight."""

    def cluster(part: Dataset, count: int) -> np.ndarray:
        _balance(part, seeder(part, count, random_state), random_state, _LEVEL_STEPS)
        return part.partition.centres()

    n_coarse = round(math.sqrt(n_clusters))
    cluster(data, n_coarse)
    numbers = np.arange(len(data)) if data.weights is None else np.flatnonzero(data.weights)
    if len(numbers) < n_clusters:
        return seeder(data, n_clusters, random_state)
    labels = data.host_labels()[numbers].astype(np.min_scalar_type(n_coarse))  # sorts by radix
    sizes = np.bincount(labels, minlength=n_coarse)
    groups = np.split(numbers[np.argsort(labels, kind="stable")], sizes.cumsum()[:-1])
    counts = _share_out(n_clusters, data.partition.weights(), sizes)
    shares = [share for share in zip(groups, counts, strict=True) if share[1]]
    return np.vstack([cluster(data.subset(group), n) for group, n in track(shares, "region")])


def _share_out(total: int, weights: np.ndarray, limits: np.ndarray) -> list[int]:
    """Divide ``total`` in proportion to ``weights`` by Sainte-Laguë's rule, within ``limits``."""
    counts = [0] * len(weights)
    claims = [(-2 * float(weights[group]), int(group)) for group in np.flatnonzero(limits)]
    heapq.heapify(claims)
    for _ in range(total):
        _, group = heapq.heappop(claims)
        counts[group] += 1
        if counts[group] < limits[group]:
            heapq.heappush(claims, (-float(weights[group]) / (counts[group] + 0.5), group))
    return counts
