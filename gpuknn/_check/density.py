"""Density clustering and silhouettes, for which the CPU's answers are scikit-learn's."""

from __future__ import annotations

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ..cluster import DBSCAN, HDBSCAN
from ..metrics import silhouette_samples
from .common import BOTH_LOOPS, Rng, cases, on_both


def _blobs(rng: Rng, width: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Clusters of unit width, too far apart for a row's nearest to lead out, and their labels."""
    labels = np.arange(300) % 4
    X = 20 * rng.normal(size=(4, width))[labels] + rng.normal(size=(len(labels), width))
    return (X / np.sqrt(width)).astype(dtype), labels


@cases((3, 1.0), (20, 1.0), (20, -0.5))
def dbscan(rng: Rng, width: int, lightest: float) -> None:
    X = _blobs(rng, width, "f4")[0]
    model, weights = DBSCAN(0.5 if width == 3 else 1.0), rng.uniform(lightest, 1, len(X))
    assert_array_equal(*on_both(lambda: model.fit_predict(X, sample_weight=weights)))


@cases((3, "f4"), (3, "f8"))
@cases((20, "f4"), (20, "f8"), under=BOTH_LOOPS)
def hdbscan(rng: Rng, width: int, dtype: str) -> None:
    """With no core distances, no two edges tie."""
    X, model = _blobs(rng, width, dtype)[0], HDBSCAN(20, 1, store_centers="medoid")
    ours, theirs = on_both(lambda: (model.fit(X).probabilities_, model.medoids_))
    assert_allclose(ours[0], theirs[0], rtol=1e-5)
    assert_array_equal(np.sort(ours[1], axis=0), np.sort(theirs[1], axis=0))


@cases(("f4", "manhattan"), ("f8", "manhattan"))
@cases(("f4", "euclidean"), under=BOTH_LOOPS)
@cases(("f4", "euclidean"), ("f8", "cosine"), under=[{"prunes": True} | it for it in BOTH_LOOPS])
def silhouettes(rng: Rng, dtype: str, metric: str) -> None:
    X, labels = _blobs(rng, 20, dtype)
    assert_allclose(*on_both(lambda: silhouette_samples(X, labels, metric=metric)), atol=1e-4)
