"""A check of the answers of each snippet in the manual, against SciPy or scikit-learn.

A check gets the page's names as they are after its snippet, and as ``shown`` the values of the
snippet's bare expressions.
"""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster, neighbors

import gpuknn


def assert_neighbours(found, true, min_recall=1.0):
    """``true`` has every distance, and infinity for the rows that may not be found."""
    distances, rows = found
    actual, kth = np.take_along_axis(true, rows, 1), np.sort(true)[:, [rows.shape[1] - 1]]
    assert (np.diff(np.sort(rows)) > 0).all()
    assert_allclose(distances, actual, rtol=1e-5, atol=1e-7)
    assert (actual <= kth * (1 + 1e-5) + 1e-7).mean() >= min_recall


def without_own(true):
    return np.where(np.eye(len(true), dtype=bool), np.inf, true)


def assert_labelled(X, model, labels):
    true = cdist(X, model.cluster_centers_)
    assert_allclose(true[np.arange(len(X)), labels], true.min(axis=1), rtol=1e-5)
    assert_allclose(model.inertia_, np.square(true.min(axis=1)).sum(), rtol=1e-5)


def assert_clustered(X, labels, count):
    """Their inertia is about that of scikit-learn's clusters."""
    parts = (X[labels == label] for label in range(count))
    inertia = sum(np.square(part - part.mean(axis=0)).sum() for part in parts)
    assert inertia < 1.15 * cluster.KMeans(count, random_state=0).fit(X).inertia_


def readme(s):
    assert_clustered(s.X, s.labels, 10)
    theirs = neighbors.KNeighborsClassifier().fit(s.X[:1500], s.y[:1500])
    assert abs(s.accuracy - theirs.score(s.X[1500:], s.y[1500:])) < 0.01  # Some distances tie.
    true = np.where(s.y == 7, cdist(s.X[:100], s.X), np.inf)
    assert_neighbours((s.distances, s.rows), true, 0.93)


def source(s):
    X = s.Waves()[0:5000]
    assert_neighbours(s.model.kneighbors(X[:100]), cdist(X[:100], X), 0.999)
    assert_clustered(X, s.labels, 8)


def settings(s):
    assert gpuknn.get_config()["progress"] is False
    assert gpuknn.get_config()["precision"] == "exact"


def loaded(s):
    assert s.index.device == "cpu"
    assert_neighbours(s.index.kneighbors(s.X[:100]), cdist(s.X[:100], s.X), 0.93)


def approximate(s):
    assert s.shown[-1] >= 0.95
    assert_neighbours((s.distances, s.rows), cdist(s.X[:100], s.X), 0.93)


def small_calls(s):
    found = map(np.concatenate, zip(*s.answers, strict=True))
    assert_neighbours(found, cdist(s.X[:20], s.X), 0.93)


def outliers(s):
    true = neighbors.LocalOutlierFactor(20).fit(s.X).negative_outlier_factor_
    assert np.abs(s.pipeline[-1].negative_outlier_factor_ - true).mean() < 0.005
    assert s.is_outlier[true < -1.55].all() and not s.is_outlier[true > -1.45].any()


def k_means(s):
    assert_labelled(s.X, s.model, s.model.labels_)
    assert_clustered(s.X, s.model.labels_, 10)
    assert_array_equal(s.shown[1], s.model.labels_[:100])
    assert_allclose(s.shown[2], cdist(s.X[:100], s.model.cluster_centers_))


def metrics(s):
    assert_allclose(s.shown[0], cdist(s.X, s.X, "minkowski", p=3))
    assert_neighbours(s.shown[1], without_own(cdist(s.X, s.X, "jensenshannon")))


def nearest(s):
    true = cdist(s.Q, s.X, "cosine")
    others, graph, first = s.shown
    assert_neighbours((s.distances, s.rows), true)
    assert_neighbours(others, without_own(cdist(s.X, s.X, "cosine")))
    assert_neighbours((graph.data.reshape(100, 10), graph.indices.reshape(100, 10)), true)
    assert_array_equal(first, true.argmin(axis=1))


def within(s):
    for distances, rows, true in zip(s.distances, s.rows, cdist(s.Q, s.X, "cosine"), strict=True):
        assert_array_equal(rows, np.flatnonzero(true <= 0.05))
        assert_allclose(distances, true[rows])
    true = without_own(cdist(s.X, s.X, "cosine"))
    assert_allclose(s.shown[0].toarray(), np.where(true <= 0.05, true, 0), atol=1e-12)


def dbscan(s):
    true = cluster.DBSCAN(eps=20, min_samples=12).fit_predict(s.X)
    assert true.max() > 1
    assert_array_equal(s.labels, true)


def votes(s):
    """scikit-learn breaks ties between distances in another way, which moves a few votes."""
    (labels, shares), accuracy, means = s.shown
    theirs = neighbors.KNeighborsClassifier(15, weights="distance").fit(s.X, s.y)
    assert_array_equal(labels, theirs.predict(s.Q))
    assert np.abs(shares - theirs.predict_proba(s.Q)).mean() < 1e-3
    assert abs(accuracy - theirs.score(None, s.y)) < 0.002
    assert_allclose(
        means, s.y[np.argsort(cdist(s.Q, s.X, "sqeuclidean"), kind="stable")[:, :5]].mean(1)
    )


def density(s):
    assert_array_equal(s.labels >= 0, cluster.HDBSCAN(50, copy=True).fit_predict(s.X) >= 0)


def patched(s):
    assert isinstance(s.isomap.nbrs_, gpuknn.NearestNeighbors)
    assert neighbors.NearestNeighbors is not gpuknn.NearestNeighbors
    assert_neighbours(s.isomap.nbrs_.kneighbors(), without_own(cdist(s.X[:300], s.X[:300])))


def outlier_factors(s):
    """As in `votes`, ties move a few scores."""
    true = neighbors.LocalOutlierFactor().fit(s.X).negative_outlier_factor_
    assert s.is_outlier[true < -1.52].all() and not s.is_outlier[true > -1.48].any()
    theirs = neighbors.LocalOutlierFactor(novelty=True).fit(s.X[s.y != 7])
    assert_allclose(s.scores, theirs.score_samples(s.X[s.y == 7]), rtol=0.02)


def radius_votes(s):
    distances, y = cdist(s.X[1500:], s.X[:1500]), s.y[:1500]
    counts = (distances <= 25) @ np.eye(10)[y]
    assert_array_equal(s.labels, np.where(counts.any(1), counts.argmax(1), np.bincount(y).argmax()))
    assert_allclose(s.means, (distances <= 40) @ y / (distances <= 40).sum(axis=1))


def graphs(s):
    true, nearest = cdist(s.X, s.X), s.nearest
    assert_allclose(s.step.toarray(), np.where(true <= 20, true, 0))
    assert_array_equal(s.within.toarray(), true <= 20)
    found = nearest.data.reshape(-1, 10), nearest.indices.reshape(-1, 10)
    assert_neighbours(found, without_own(true))


def planned(s):
    X, model = np.random.default_rng(0).random((1000, 16)), s.shown[-1]
    assert_labelled(X, model, model.labels_)


def tf32(s):
    for distances in s.shown:
        assert_allclose(distances, cdist(s.X, s.X), atol=0.02)


def streamed(s):
    assert_neighbours((s.distances, s.rows), cdist(s.X[:100], s.X))
    assert_labelled(s.X, s.model, s.model.labels_)


def on_dask(s):
    X, labels = s.X[:2000], s.model.labels_.compute()
    assert_labelled(X, s.model, labels)
    true = cdist(X[:100], X)
    assert_neighbours((s.distances, s.rows), np.where(labels == 3, true, np.inf), 0.93)
    assert_neighbours(s.index.kneighbors(X[:100]), true, 0.93)


def tuned(s):
    assert s.shown[0][0] >= 0.9
    assert_neighbours(s.index.kneighbors(s.Q), cdist(s.Q, s.X), 0.97)


def updated(s):
    true = np.where(s.digit == 7, cdist(s.X[:100], s.X), np.inf)
    true[:, [3, 17]] = np.inf
    assert_neighbours((s.distances, s.rows), true, 0.93)


def narrow(s):
    assert_neighbours((s.distances, s.rows), cdist(s.X[:10], s.X.astype("bfloat16").astype(float)))
    assert s.distances.dtype == np.float32 and s.model._fitted.vectors.nbytes == s.X.nbytes // 2


def bits(s):
    assert_neighbours((s.distances, s.rows), 64 * cdist(s.X[:10] > 0, s.X > 0, "hamming"))


def served(page):
    for query, label, *found in zip(page.X[:2], [4, 9], page.first, page.second, strict=True):
        rows = np.flatnonzero(page.digit == label)
        nearest = rows[np.linalg.norm(page.X[rows] - query, axis=1).argsort(kind="stable")]
        assert np.array_equal(np.concatenate(found), page.keys[nearest[:6]])
    assert page.index.n_samples_live_ == len(page.X) - 4


CHECKS = {
    "README.md": [readme],
    "doc/density.md": [density],
    "doc/devices.md": [source, settings],
    "doc/files.md": [loaded],
    "doc/indexes.md": [approximate, small_calls, outliers],
    "doc/jobs.md": [patched],
    "doc/kmeans.md": [k_means],
    "doc/metrics.md": [metrics],
    "doc/neighbors.md": [
        nearest,
        within,
        dbscan,
        votes,
        radius_votes,
        outlier_factors,
        graphs,
        outliers,
    ],
    "doc/planner.md": [planned],
    "doc/precision.md": [tf32],
    "doc/scaling.md": [streamed, on_dask],
    "doc/tuning.md": [tuned],
    "doc/types.md": [narrow, bits],
    "doc/updates.md": [updated, served],
}
GPU_CHECKS = {
    "cupy": lambda s: assert_neighbours((s.distances, s.rows), cdist(s.X, s.X)),
    "torch": lambda s: assert_clustered(s.X, s.labels, 10),
}
"""By the library that a snippet imports. These get copies of its arrays on the host."""
