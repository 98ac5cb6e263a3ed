"""Checks that every kind of index shares."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ..neighbors import NearestNeighbors
from ..neighbors._prepared import CALLS_BEFORE_RECORDING


def check_index(
    index: Any, X: np.ndarray, Q: np.ndarray, metric: str = "euclidean", built_on: str = "cuda"
) -> None:
    """The index looks at everything, so it is exact, on either device."""
    expected = NearestNeighbors(5, metric=metric, device="cpu").fit(X).kneighbors(Q)[0]
    index.set_params(n_neighbors=5, metric=metric, random_state=0, device=built_on).fit(X)
    for device in ("cuda", "cpu"):
        assert_allclose(moved(index, device).kneighbors(Q)[0], expected, rtol=1e-5, atol=1e-6)


def moved(index: Any, device: str) -> Any:
    """A copy of a fitted index, for this device."""
    return pickle.loads(pickle.dumps(index)).set_params(device=device)


def warmed(model: Any, queries: Any, **options: Any) -> Any:
    """Make the calls after which others like them are replayed."""
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        model.kneighbors(queries, **options)
    return model


def ordinary(model: Any, queries: Any, k: int | None = None) -> Any:
    return model._search(queries, k or model.n_neighbors, as_numpy=True)


@contextmanager
def only_replays(model: Any) -> Iterator[None]:
    with mock.patch.object(type(model), "_search", side_effect=AssertionError("not replayed")):
        yield


def check_replays(
    model: Any,
    batches: Sequence[np.ndarray],
    put: Callable[[np.ndarray], Any] = np.asarray,
    get: Callable[[Any], np.ndarray] = np.asarray,
) -> None:
    """Record on the first batch, and see that the others get the ordinary answers without it."""
    expected = [ordinary(model, batch) for batch in batches[1:]]
    warmed(model, put(batches[0]))
    with only_replays(model):
        found = [model.kneighbors(put(batch)) for batch in batches[1:]]
    for ours, theirs in zip(found, expected, strict=True):
        check_same(map(get, ours), theirs)


def check_same(found: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)
