"""k-means, and the nearest centre."""

from __future__ import annotations

from itertools import product

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from .._core.base.config import config_context
from .._core.device.card import override
from ..cluster import KMeans, MiniBatchKMeans
from ..metrics import pairwise_distances, pairwise_distances_argmin
from .common import BOTH_LOOPS, Rng, cases, check_kmeans, dataset, on_both


@cases(under=BOTH_LOOPS)
def wide_close_calls(rng: Rng) -> None:
    X = rng.normal(size=(150, 260)).astype("f4")
    assert_array_equal(pairwise_distances_argmin(X, np.vstack([X + 0.5, X + 0.5])), np.arange(150))


@cases(under=BOTH_LOOPS)
def kmeans_on_tensor_cores(rng: Rng) -> None:
    X = rng.normal(size=(700, 70))
    check_kmeans(X, 4)
    assert_array_equal(*on_both(lambda: pairwise_distances_argmin(X, np.vstack([X, X[:99]]))))


@cases(
    (21, "f4", "cosine"),
    (24, "f4", "euclidean"),
    (21, "f8", "euclidean"),
    (21, "f2", "cosine"),
    under=BOTH_LOOPS,
)
def kmeans_in_rounds_with_bounds_and_in_batches(
    rng: Rng, width: int, dtype: str, metric: str
) -> None:
    X = (rng.normal(size=(701, 3)) @ rng.normal(size=(3, width))).astype(dtype)
    with override(seeding="rounds", prunes=True):
        _check_labels(KMeans(70, max_iter=4, metric=metric, random_state=0).fit(X), X)
    model = MiniBatchKMeans(5, batch_size=99, max_iter=1, metric=metric, random_state=0)
    with override(nearest=None):
        assert_allclose(*on_both(lambda: model.fit(X).partial_fit(X).inertia_), rtol=1e-3)


@cases(("f4", 90), ("f8", 21), ("f2", 140), under=BOTH_LOOPS)
def kmeans_in_zones(rng: Rng, dtype: str, width: int) -> None:
    X = (rng.normal(size=(701, 3)) @ rng.normal(size=(3, width))).astype(dtype)
    with override(prunes="zones"):
        _check_labels(KMeans(270, init=X[:270], max_iter=2, tol=0).fit(X), X)


@cases(under=BOTH_LOOPS)
def kmeans_in_regions(rng: Rng) -> None:
    X = (rng.normal(size=(900, 8)) + 3000 * rng.choice([-1, 1], (900, 1))).astype("f4")
    _check_labels(KMeans(200, init=X[:200], max_iter=2, tol=0).fit(X), X)


def _check_labels(model: KMeans, X: np.ndarray) -> None:
    """Each row has its nearest centre, by a pass with no bounds, and by the CPU's distances."""
    assert_array_equal(model.labels_, model.predict(X))
    gaps = pairwise_distances(X, model.cluster_centers_, model.metric, device="cpu")
    assert_allclose(gaps[np.arange(len(X)), model.labels_], gaps.min(axis=1), rtol=1e-5, atol=1e-6)


@cases(under=[{"nearest": "tensor"}])
def points_too_many_for_the_cache(rng: Rng) -> None:
    X = rng.standard_normal((62_000, 256), np.float32)
    assert_array_equal(*on_both(lambda: pairwise_distances_argmin(X, 3 * X[:5])))


@cases(under=[{"nearest": "direct"}, {"nearest": "unfused"}])
def kmeans_by_subtraction(rng: Rng) -> None:
    check_kmeans(rng.normal(size=(700, 3)).astype("f4"), 5)


@cases(*product([2, 3, 7, 13], ["f4", "f8"]), under=[{"nearest": "direct"}])
def nearest_centre_of_few_features(rng: Rng, width: int, dtype: str) -> None:
    X, Y = np.split(rng.normal(size=(330, width)).astype(dtype), [300])
    assert_array_equal(*on_both(lambda: pairwise_distances_argmin(X, Y)))


@cases((128, "u1"), (21, "i1"), (40, "f2"), (40, "bfloat16"))
def kmeans_of_narrow_rows(rng: Rng, width: int, dtype: str) -> None:
    check_kmeans((rng.random((300, width)) * 127).astype(dtype), 4)


@cases()
def streamed_kmeans(rng: Rng) -> None:
    X, model = dataset(rng, 3000, 30, 5)[0], KMeans(3, max_iter=2, random_state=0)
    with config_context(memory_limit=1 << 20):
        assert_allclose(*on_both(lambda: model.fit(X).inertia_), rtol=1e-4)
