"""Makes, from a few rows, the kinds of query that an index must be calibrated for.

A row alone is too easy a query wherever it has copies or close relatives, and says nothing of
queries that lie between the rows or away from them.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse

from ..._core.base.types import Metric
from ..._core.device.backend import Backend
from ..._core.rows.residence import admit
from ..distances.cpu import unit_vectors
from ..exact import kneighbors, prepare_index

_REGION_ROWS = 12
_MEAN_SIZES = 2, 4, 12, 32


def distinct_places(rows: np.ndarray) -> np.ndarray:
    """Return the place of each row's first copy, ascending."""
    whole = np.ascontiguousarray(rows).view(np.uint8).view((np.void, rows[0].nbytes))
    return np.sort(np.unique(whole.ravel(), return_index=True)[1])


@np.errstate(all="ignore")
def make_stand_ins(
    backend: Backend, rows: np.ndarray, metric: Metric, count: int
) -> list[np.ndarray]:
    """Return ``count`` queries of each kind, from a sample of rows on the host. They are:

    1. new rows, drawn with the mean and the covariance of a row's region in the sample;
    2. means of 2 to 32 rows, which lie where rows are sparse or crowd towards their centre;
    3. new rows, moved halfway to that centre;
    4. rows that have been moved as far as the rows spread, in any direction;
    5. under inner product, where a query is just a direction: rows less their mean, that mean
       moved likewise, any direction at all, and the opposite of a row.

    Bits are taken for the numbers 0 and 1, and the results are rounded. One more kind is any bits
    at all.
    """
    random = np.random.default_rng(0)
    if metric.takes_bits:
        numbers = np.unpackbits(rows, axis=1).astype(np.float32)
        kinds = make_stand_ins(backend, numbers, Metric("euclidean"), count)
        halves = random.uniform(0.4, 0.6, kinds[0].shape)  # A near tie goes either way.
        any_bits = random.integers(256, size=(count, rows.shape[1]), dtype=np.uint8)
        return [*(np.packbits(each > halves, axis=1) for each in kinds), any_bits]
    if metric.name == "cosine":
        rows = unit_vectors(rows).astype(rows.dtype)
    largest, own = np.finfo(rows.dtype).max, np.arange(count) % len(rows)

    def blends(places: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
        values = np.broadcast_to(weights, places.shape).astype(rows.dtype).ravel()
        starts = np.arange(0, places.size + 1, places.shape[1])
        return scipy.sparse.csr_array((values, places.ravel(), starts), (count, len(rows))) @ rows

    def means(size: int) -> np.ndarray:
        return blends(random.integers(len(rows), size=(count, size)), 1 / size)

    size, sample = min(_REGION_ROWS, len(rows)), admit(backend, rows, rows.dtype)
    index = prepare_index(backend, sample, Metric("euclidean"))
    _, regions = kneighbors(backend, index, rows[:count], rows.dtype, size, "exact", to_host=True)
    # These weights sum to 1, and so do their squares, which keeps the mean and the spread.
    weights = random.standard_normal((count, size))
    weights -= weights.mean(axis=1, keepdims=True)
    weights *= np.sqrt((1 - 1 / size) / np.square(weights).sum(axis=1, keepdims=True))
    new = blends(regions[own], np.nan_to_num(weights) + 1 / size)

    *few, many = map(means, _MEAN_SIZES)
    step = np.median(np.abs(rows[own] - many).mean(axis=1))
    noise = step * (4 * random.random(many.shape, np.float32) - 2)
    kinds = [new, *few, many, new / 2 + many / 2, rows[own] + noise]
    if metric.name == "inner_product":
        kinds += [rows[own] - many, many + noise, noise, -rows[own]]
    return [np.nan_to_num(each, copy=False, posinf=largest, neginf=-largest) for each in kinds]
