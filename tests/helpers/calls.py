"""One small call to every estimator and function."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import gpuknn


def _searched(kind, **params):
    def call(X, Q, y):
        return kind(3, **params).fit(X).add(Q).kneighbors(Q)

    return call


def _clustered(kind):
    def call(X, Q, y):
        model = kind(6, init=Q, n_init=1, max_iter=2, random_state=0).fit(X, sample_weight=y)
        return model.cluster_centers_, model.labels_, model.predict(Q), model.transform(Q)

    return call


def _within(X, Q, y):
    found = gpuknn.NearestNeighbors().fit(X).radius_neighbors(Q, 3.0)
    return [np.concatenate(part) if isinstance(part, np.ndarray) else part.values for part in found]


def _outliers(X, Q, y):
    model = gpuknn.LocalOutlierFactor(novelty=True).fit(X)
    return model.negative_outlier_factor_, model.score_samples(Q), model.predict(Q)


def _fitted(model, *names):
    return lambda X, Q, y: operator.attrgetter(*names)(clone(model).fit(X))


CALLS = {
    "distances": lambda X, Q, y: [gpuknn.pairwise_distances(Q, X, "manhattan")],
    "argmin": lambda X, Q, y: gpuknn.pairwise_distances_argmin_min(Q, X),
    "seeds": lambda X, Q, y: gpuknn.kmeans_plusplus(X, 4, random_state=0),
    "k-means": _clustered(gpuknn.KMeans),
    "mini-batch": _clustered(gpuknn.MiniBatchKMeans),
    "exact": _searched(gpuknn.NearestNeighbors),
    "left out": lambda X, Q, y: gpuknn.NearestNeighbors().fit(X).kneighbors(),
    "radius": _within,
    "classifier": lambda X, Q, y: [gpuknn.KNeighborsClassifier().fit(X, y).predict(Q)],
    "regressor": lambda X, Q, y: [gpuknn.KNeighborsRegressor().fit(X, y).predict(Q)],
    "radius votes": lambda X, Q, y: [gpuknn.RadiusNeighborsRegressor(4.0).fit(X, y).predict(Q)],
    "outliers": _outliers,
    "dbscan": _fitted(gpuknn.DBSCAN(2.2), "labels_", "core_sample_indices_"),
    "hdbscan": _fitted(gpuknn.HDBSCAN(3, store_centers="medoid"), "labels_", "medoids_"),
    "silhouettes": lambda X, Q, y: [gpuknn.silhouette_samples(X, y)],
    "flat": _searched(gpuknn.IVFFlatIndex, random_state=0),
    "codes": _searched(gpuknn.IVFPQIndex, random_state=0),
    "graph": _searched(gpuknn.CAGRAIndex, random_state=0),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def check_call(call, put, get):
    """Check that arrays from ``put`` get the answers of float32 ones. Even 8 bits hold them."""
    rng = np.random.default_rng(0)
    X = rng.integers(-12, 13, (120, 8)).astype(np.float32) / 8
    arrays = X, X[:6, ::-1].copy(), rng.integers(1, 4, len(X)).astype(np.float32)
    for part, expected in zip(call(*map(put, arrays)), call(*arrays), strict=True):
        assert get(part).dtype == expected.dtype
        assert_allclose(get(part), expected, rtol=1e-5, atol=1e-6)


def from_numpy(array):
    assert type(array) is np.ndarray
    return array


def from_cupy(array):
    assert type(array).__module__ == "cupy"
    return array.get()
