"""Makes queries to calibrate a graph with from its own rows."""

from __future__ import annotations

import numpy as np

from .._backends.protocol import Array, Backend

_HOPS = 10
"""After this many edges, a blend is about as hard to answer as a new row is."""


@np.errstate(over="ignore", under="ignore")
def stand_in_queries(
    backend: Backend, vectors: Array, edges: Array, numbers: np.ndarray, dtype: np.dtype
) -> Array:
    """Return these rows, but a blend with two others of its region for each that has a copy.

    A walk can be kept from the query's own row, but the edges of a copy give the answer away too.
    """

    def fetch(array: Array, rows: np.ndarray) -> np.ndarray:
        return backend.to_numpy(backend.take(array, rows))

    def wander(rows: np.ndarray) -> np.ndarray:
        for places in random_state.randint(edges.shape[1], size=(_HOPS, len(rows))):
            rows = fetch(edges, rows)[np.arange(len(rows)), places]
        return fetch(vectors, rows)

    random_state, queries = np.random.RandomState(0), fetch(vectors, numbers)
    nearest = fetch(vectors, fetch(edges, numbers)[:, 0])
    if (has_copy := (queries == nearest).all(axis=1)).any():
        # The weights sum to 1, and so do their squares, which keeps the mean and the spread.
        own, first, second = queries[has_copy], wander(numbers[has_copy]), wander(numbers[has_copy])
        blends, largest = own * (2 / 3) + first * (2 / 3) - second / 3, np.finfo(own.dtype).max
        queries[has_copy] = blends.clip(-largest, largest)
    return backend.asarray(queries, dtype)
