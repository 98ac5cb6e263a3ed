"""Lloyd's iteration for k-means, and the best of several runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..._core.base.progress import Stage, track
from ..._core.base.types import Array
from ..distances.cpu import unit_vectors
from .dataset import Outliers
from .ops import Step


class Clusters(Protocol):
    """The part of `Partition` that is used here. Only `Clusterable` reads the labels."""

    @property
    def variance(self) -> float: ...
    def place(self, centres: np.ndarray) -> None: ...
    def step(self) -> Step: ...
    def centres(self) -> np.ndarray: ...
    def weights(self) -> np.ndarray: ...
    def sums(self) -> np.ndarray: ...
    def labels(self) -> Array: ...
    def inertia(self) -> float: ...


class Clusterable(Protocol):
    """The part of `Dataset` that is used here, which rows on many machines can offer too."""

    @property
    def rows(self) -> Array:
        """Only their width is read."""

    @property
    def dtype(self) -> np.dtype:
        """That of the centres."""

    @property
    def partition(self) -> Clusters: ...
    @property
    def is_spherical(self) -> bool: ...
    @property
    def is_weighted(self) -> bool: ...
    def as_centres(self, points: np.ndarray) -> np.ndarray: ...
    def outliers(self, count: int, n_clusters: int) -> Outliers: ...
    def are_renumbered(self, first: Array, second: Array, n_clusters: int) -> bool: ...
    def count_labels(self, labels: Array, weights: np.ndarray) -> int: ...


class Clustering(NamedTuple):
    """The end of a run. Only the labels are in the backend's memory."""

    centres: np.ndarray
    labels: Array
    weights: np.ndarray
    inertia: float
    n_iter: int


def absolute_tolerance(data: Clusterable, tol: float) -> float:
    """Return the squared shift of the centres that a relative ``tol`` allows.

    As in scikit-learn it goes by the plain variance, unless light rows make most of that.
    """
    if not tol:
        return 0.0
    variance = data.partition.variance
    if data.is_weighted and 2 * (weighted := _weighted_variance(data)) < variance:
        variance = weighted
    return tol * variance


def _weighted_variance(data: Clusterable) -> float:
    """As `Partition.variance`, from the mean cost of one cluster that holds all the rows."""
    partition, width = data.partition, data.rows.shape[1]
    partition.place(data.as_centres(np.ones((1, width))))
    partition.step()
    total = float(partition.weights()[0])
    cost = partition.inertia() / total
    # The cosine cost is 1 less the length of the mean unit vector.
    return (cost * (2 - cost) if data.is_spherical else cost) / width


def run_lloyd(
    data: Clusterable, centres: np.ndarray, max_iter: int, tolerance: float, verbose: bool = False
) -> int:
    """Iterate from ``centres``, and return the number of steps. The partition holds the result."""
    report = print if verbose else lambda message: None
    data.partition.place(centres)
    report("Initialization complete")
    for iteration in track(range(max_iter), "iterating", may_end_early=True, quiet=verbose):
        if verbose:
            print(f"Iteration {iteration}, inertia {data.partition.inertia()}.")
        step = advance(data)
        if iteration > 0 and step.changed == 0:
            report(f"Converged at iteration {iteration}: strict convergence.")
            break
        if step.shift <= tolerance:
            report(
                f"Converged at iteration {iteration}: center shift {step.shift} within tolerance "
                f"{tolerance}."
            )
            break
    return iteration + 1


def advance(data: Clusterable) -> Step:
    """Take one step, which moves the centres even if some clusters are empty."""
    step = data.partition.step()
    if step.n_empty == 0:
        return step
    before = data.partition.centres()
    after = _means_with_relocation(data, before)
    data.partition.place(after)
    with np.errstate(over="ignore"):
        return step._replace(shift=float(np.square(after.astype(np.float64) - before).sum()))


def _means_with_relocation(data: Clusterable, centres: np.ndarray) -> np.ndarray:
    """Hand each empty cluster one of the rows farthest from their centres, and return the means."""
    sums, totals = data.partition.sums().copy(), data.partition.weights().copy()
    empty = np.flatnonzero(totals == 0)
    far = data.outliers(len(empty), len(centres))

    # A centre that all its rows lie on stays there. Its mean may be off by a rounding error, which
    # an empty cluster would chase for ever if there are too few distinct rows.
    moving = far.is_spread
    centres = centres.copy()
    if len(far.points):
        centres[empty[: len(far.points)]] = data.as_centres(far.points)
        terms = unit_vectors(far.points) if data.is_spherical else far.points
        np.subtract.at(sums, far.labels, terms * far.weights[:, None])
        remainders = totals - np.bincount(far.labels, far.weights, len(centres))
        moving &= remainders > totals * 1e-12
        totals = remainders
    moving &= np.isfinite(sums).all(axis=1)
    if data.is_spherical:
        moving &= sums.any(axis=1)
    centres[moving] = data.as_centres(sums[moving] / totals[moving, None])
    return centres


def best_of(data: Clusterable, n_runs: int, run: Callable[[], int]) -> Clustering:
    """Keep the lowest inertia that ``run``, which returns its number of steps, leaves behind.

    Of runs that divide the rows alike, the first is kept.
    """
    partition = data.partition

    def finish() -> Clustering:
        n_iter = run()
        weights = partition.weights()  # First, since on a GPU it spares the others a wait.
        return Clustering(
            partition.centres(), partition.labels(), weights, partition.inertia(), n_iter
        )

    if n_runs == 1:
        return finish()
    with Stage("run", n_runs) as stage:
        best = finish()
        for _ in range(n_runs - 1):
            stage.advance()
            result = finish()
            if result.inertia < best.inertia and not _divide_alike(data, result, best):
                best = result
    return best


def _divide_alike(data: Clusterable, first: Clustering, second: Clustering) -> bool:
    """Whether two results differ only in the numbering of their clusters."""
    if not np.allclose(np.sort(first.weights), np.sort(second.weights), rtol=1e-9, atol=0):
        return False
    return data.are_renumbered(first.labels, second.labels, len(first.centres))


def count_occupied(data: Clusterable, result: Clustering) -> int:
    """Return the number of clusters that hold a row, of any weight."""
    if np.count_nonzero(result.weights) == len(result.centres):
        return len(result.centres)
    return data.count_labels(result.labels, result.weights)
