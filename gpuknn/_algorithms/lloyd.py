"""Lloyd's iteration for k-means, and the best of several runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backends.protocol import Array, Metric, Step
from .dataset import Dataset, unit_vectors


class Clustering(NamedTuple):
    """The end of a run. Only the labels are in the backend's memory."""

    centres: np.ndarray
    labels: Array
    weights: np.ndarray
    inertia: float
    n_iter: int


def absolute_tolerance(data: Dataset, tol: float) -> float:
    """Return the squared shift of the centres that a relative ``tol`` allows."""
    return tol * data.partition.variance if tol else 0.0


def lloyd(
    data: Dataset, centres: np.ndarray, max_iter: int, tolerance: float, verbose: bool = False
) -> int:
    """Iterate from ``centres``, and return the number of steps. The partition holds the result."""
    report = print if verbose else lambda message: None
    data.partition.place(centres)
    report("Initialization complete")
    for iteration in range(max_iter):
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


def advance(data: Dataset) -> Step:
    """Take one step, which moves the centres even if some clusters are empty."""
    step = data.partition.step()
    if step.n_empty == 0:
        return step
    before = data.partition.centres()
    after = _means_with_relocation(data, before)
    data.partition.place(after)
    with np.errstate(over="ignore"):
        return step._replace(shift=float(np.square(after.astype(np.float64) - before).sum()))


def _means_with_relocation(data: Dataset, centres: np.ndarray) -> np.ndarray:
    """Hand each empty cluster one of the rows farthest from their centres, and return the means."""
    sums, totals = data.partition.sums().copy(), data.partition.weights().copy()
    labels, distances = data.host_labels(), _reducible_distances(data)
    empty = np.flatnonzero(totals == 0)
    far = np.argpartition(distances, -len(empty))[::-1][: len(empty)]
    far = far[distances[far] > 0]

    # A centre that all its rows lie on stays there. Its mean may be off by a rounding error, which
    # an empty cluster would chase for ever if there are too few distinct rows.
    moving = np.bincount(labels[distances > 0], minlength=len(centres)) > 0
    centres = centres.copy()
    if len(far):
        points = data.fetch(far)
        centres[empty[: len(far)]] = data.as_centres(points)
        weights = np.ones(len(far)) if data.weights is None else data.weights[far]
        terms = unit_vectors(points) if data.is_spherical else points
        np.subtract.at(sums, labels[far], terms * weights[:, None])
        remainders = totals - np.bincount(labels[far], weights, len(centres))
        moving &= remainders > totals * 1e-12
        totals = remainders
    moving &= np.isfinite(sums).all(axis=1)
    if data.is_spherical:
        moving &= sums.any(axis=1)
    centres[moving] = data.as_centres(sums[moving] / totals[moving, None])
    return centres


def _reducible_distances(data: Dataset) -> np.ndarray:
    """Return each row's distance to its centre, or 0 if a centre of its own would gain nothing."""
    backend, rows = data.backend, data.rows
    distances = backend.to_numpy(data.partition.distances())
    if data.weights is not None:
        distances[data.weights == 0] = 0
    if data.is_spherical:
        origin = backend.asarray(np.zeros((1, rows.shape[1])), rows.dtype)
        lengths = backend.to_numpy(backend.nearest(rows, origin, Metric("euclidean"), "exact")[0])
        distances[(lengths == 0) | (distances <= 4 * np.finfo(rows.dtype).eps)] = 0
    return distances


def best_of(data: Dataset, n_runs: int, run: Callable[[], int]) -> Clustering:
    """Keep the lowest inertia that ``run``, which returns its number of steps, leaves behind.

    Of runs that divide the rows alike, the first is kept.
    """
    partition = data.partition

    def finish() -> Clustering:
        n_iter = run()
        labels, inertia = partition.labels(), partition.inertia()
        return Clustering(partition.centres(), labels, partition.weights(), inertia, n_iter)

    best = finish()
    for _ in range(n_runs - 1):
        result = finish()
        if result.inertia < best.inertia and not _divide_alike(data, result, best):
            best = result
    return best


def _divide_alike(data: Dataset, first: Clustering, second: Clustering) -> bool:
    """Whether two results differ only in the numbering of their clusters."""
    if not np.allclose(np.sort(first.weights), np.sort(second.weights), rtol=1e-9, atol=0):
        return False
    ours, theirs = data.backend.to_numpy(first.labels), data.backend.to_numpy(second.labels)
    renumbered = np.empty(len(first.centres), theirs.dtype)
    renumbered[ours] = theirs
    return np.array_equal(renumbered[ours], theirs)


def count_occupied(data: Dataset, result: Clustering) -> int:
    """Return the number of clusters that hold a row, of any weight."""
    count = np.count_nonzero(result.weights)
    if count < len(result.centres) and data.weights is not None:
        count = np.count_nonzero(np.bincount(data.backend.to_numpy(result.labels)))
    return int(count)
