"""Exact search, and the predictions that are made from it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.testing import assert_allclose

from .._core.base.config import config_context
from .._core.device.card import override
from ..metrics import pairwise_distances, pairwise_distances_argmin_min
from ..neighbors import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    LocalOutlierFactor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from .common import BOTH_LOOPS, Rng, cases, check_neighbors, dataset, on_both, on_gpu


@cases(
    (20, 3, "f8", "inner_product"),
    (128, 130, "f4", "euclidean"),
    (301, 130, "f4", "cosine"),
    under=BOTH_LOOPS,
)
def screened_search(rng: Rng, width: int, n_queries: int, dtype: str, metric: str) -> None:
    rows = rng.normal(size=(1100 + n_queries, width)).astype(dtype)
    check_neighbors(rows[:1100], rows[1100:], 5, metric)


@cases(
    (70, "f2", "euclidean"),
    (144, "u1", "cosine"),
    (1040, "i1", "euclidean"),
    (35, "i1", "inner_product"),
    (96, "u1", "bitwise_hamming"),
    (13, "u1", "bitwise_jaccard"),
    under=BOTH_LOOPS,
)
def integer_screens(rng: Rng, width: int, dtype: str, metric: str) -> None:
    X, Q = np.split((rng.random((730, width)) * 127).astype(dtype), [600])
    with override(operand="int8"):
        check_neighbors(X, Q, 5, metric)
        for function in pairwise_distances, pairwise_distances_argmin_min:
            assert_allclose(*on_both(partial(function, Q, X, metric=metric)), rtol=1e-5)


@cases(under=BOTH_LOOPS)
def bytes_for_many_queries(rng: Rng) -> None:
    rows = rng.integers(0, 256, (1400, 16), np.uint8)
    check_neighbors(rows[:300], rows[300:], 2)


@cases(("f4",), ("f8",), under=BOTH_LOOPS)
def regions(rng: Rng, dtype: str) -> None:
    rows = (rng.normal(size=(8470, 8)) + 1e4 * (np.arange(8470) % 2)[:, None]).astype(dtype)
    check_neighbors(rows[:8400], rows[8400:], 3)


@cases()
def tree_and_direct_search(rng: Rng) -> None:
    X = rng.normal(size=(2100, 3)).astype("f4")
    check_neighbors(X, X[:9], 40)
    check_neighbors(X, X[:2], 1500, "chebyshev")
    check_neighbors(X[:70].astype("f8"), None, 2)


@cases((3, "f8", "l2"), (40, "f4", "manhattan"))
@cases((3, "f4", "l2"), (40, "f8", "cosine"), under=[{}, {"search": "screen"}])
def radius_and_filter(rng: Rng, width: int, dtype: str, metric: str) -> None:
    X, Q = dataset(rng, 1500, width, 5, dtype=dtype)
    allowed = rng.random(len(X)) < 0.5

    def answers() -> tuple[np.ndarray, ...]:
        model = NearestNeighbors(metric=metric).fit(X).add(X[:9] + 1).remove([3, 1501])
        near = model.kneighbors(Q, filter=np.append(allowed, [True] * 9))[1]
        radius = 1.001 * model.kneighbors(Q[:1], 1100)[0].max()
        found = (model.radius_neighbors(Q, radius, sort_results=sort)[0] for sort in (False, True))
        return near, model.kneighbors()[1][:9], *map(np.concatenate, found)

    for ours, theirs in zip(*on_both(answers), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)


@cases(("f4", "euclidean"), ("f8", "cosine"), under=BOTH_LOOPS)
def ids_labels_and_exclusions(rng: Rng, dtype: str, metric: str) -> None:
    """Of the labels, two are screened, one is measured whole, and one has too few rows."""
    X, Q = (rows.astype(dtype) for rows in dataset(rng, 1300, 20, 140))
    ids, labels = rng.permutation(1300) * 3, np.repeat(range(4), [1000, 200, 98, 2])

    def answers() -> Any:
        model = NearestNeighbors(metric=metric).fit(X, ids=ids, labels=labels)
        model.add(Q[:9], ids=ids[:9], labels=labels[:9])
        seen = model.kneighbors(Q, 40)[1]
        return model.kneighbors(Q, include=ids[5:], labels=np.arange(140) % 5, exclude=seen)

    for ours, theirs in zip(*on_both(answers), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)


@cases()
def streamed_search(rng: Rng) -> None:
    X, Q = dataset(rng, 3000, 30, 5)
    with config_context(memory_limit=1 << 20):
        check_neighbors(X, Q, 5)


@cases(("distance", "f4"), ("function", "f8"))
def predictions(rng: Rng, weighting: str, dtype: str) -> None:
    X, Q = dataset(rng, 200, 5, 9)
    y = rng.integers(0, 6, (len(X), 2))
    weights: Any = (lambda distances: distances + 1) if weighting == "function" else weighting

    def answers() -> tuple[np.ndarray, ...]:
        classifier = KNeighborsClassifier(40, weights=weights).fit(X, on_gpu(y))
        regressor = KNeighborsRegressor(40, weights=weights).fit(X, y.astype(dtype))
        return classifier.predict(Q), *classifier.predict_proba(Q), regressor.predict(Q)

    for ours, theirs in zip(*on_both(answers), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)


@cases(("f4",), ("f8",))
def outliers(rng: Rng, dtype: str) -> None:
    """Each row has a copy, so that its last neighbour ties with the next."""
    X, Q = dataset(rng, 100, 5, 9, dtype=dtype)

    def scores() -> np.ndarray:
        detector = LocalOutlierFactor(8, novelty=True).fit(X.repeat(2, axis=0))
        return np.append(detector.negative_outlier_factor_, detector.score_samples(Q))

    assert_allclose(*on_both(scores), rtol=1e-5)


@cases()
def votes_within_a_radius(rng: Rng) -> None:
    X, Q, y = rng.normal(size=(200, 5)), 2 * rng.normal(size=(9, 5)), rng.integers(0, 6, 200)

    def answers() -> tuple[np.ndarray, ...]:
        voter = RadiusNeighborsClassifier(2.0, weights="distance", outlier_label=1).fit(X, y)
        means = RadiusNeighborsRegressor(2.0).fit(X, y).predict(X[:9])
        return voter.predict(Q), voter.predict_proba(Q), means

    for ours, theirs in zip(*on_both(answers), strict=True):
        assert_allclose(ours, theirs)


@cases(("f4",), ("f8",), under=BOTH_LOOPS)
def graph_by_symmetry(rng: Rng, dtype: str) -> None:
    with override(symmetry=True, operand="float16"):
        check_neighbors(dataset(rng, 700, 20, dtype=dtype)[0], None, 5)
