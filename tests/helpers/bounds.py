"""Holds k-means with bounds against k-means without."""

from numpy.testing import assert_array_equal

from gpuknn import KMeans, planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.card import Card
from gpuknn._core.device.select import select_backend
from gpuknn._engines.kmeans import Dataset

H100 = Card("H100", (9, 0), 132, 232_448, True)


def rows(rng, kind, count, width):
    X = rng.normal(size=(count, 3)) @ rng.normal(size=(3, width))
    if kind == "ties":  # and copies, which leave clusters empty
        return rng.integers(0, 4, (count, 4)).repeat(width // 4, axis=1).astype("u1")
    if kind == "outliers":
        X[::97] *= 1e7
        X[5::89] = 0
    if kind == "tight":
        X += 300 * rng.choice([-1, 1], (count, 1))
    if kind == "doubles":
        return X * 1e100 + 1e103
    return (X * {"subnormal": 1e-42, "huge": 1e37}.get(kind, 1)).astype("f4")


def assert_same_fits(X, n_clusters, weights=None, bounds=True, nearest="tensor", **params):
    models = []
    for prunes in (False, bounds):
        with planning.override(nearest=nearest, prunes=prunes):
            model = KMeans(n_clusters, init=X[:n_clusters], tol=0, random_state=0, **params)
            models.append(model.fit(X, sample_weight=weights))
    for name in ("n_iter_", "labels_", "cluster_centers_", "inertia_"):
        assert_array_equal(*(getattr(model, name) for model in models))


def assert_any_moves_are_followed(rng, kind, metric, bounds, count, k):
    """Centres creep, jump, land on each other and on rows, and vanish."""
    X, backend = rows(rng, kind, count, 8), select_backend("cuda")
    with backend.scope(None):
        sets = [Dataset(backend, backend.asarray(X, X.dtype), None, Metric(metric), "exact")]
        sets.append(Dataset(backend, sets[0].rows, None, Metric(metric), "exact"))
        centres = X[1 : k + 1].astype(sets[0].dtype)
        for turn in range(6):
            for data, forced in zip(sets, ("tensor", "unfused"), strict=True):
                with planning.override(nearest=forced, prunes=bounds):
                    data.partition.place(centres)
                    if turn == 0:
                        data.partition.step()
            assert_array_equal(*(data.host_labels() for data in sets))
            shares = rng.choice([0, 0.01, 0.05], (k, 1)).astype(centres.dtype)
            centres = centres + shares * (rng.permutation(centres) - centres)
            centres[rng.choice(k, 3)] = centres[turn], X[rng.integers(count)], 0 * X[0]
