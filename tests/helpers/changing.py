"""A float64 model of an index whose rows come and go, and the indexes that are held to it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn.neighbors import _filtered
from tests.helpers.approximate import degrees, effort, make
from tests.helpers.oracle import oracle

KINDS = {
    "exact": ("NearestNeighbors", {}),
    "flat": ("IVFFlatIndex", {}),
    "pq": ("IVFPQIndex", {"pq_bits": 5}),
    "pq-host": ("IVFPQIndex", {"pq_bits": 5, "store_vectors": "host"}),
    "graph": ("CAGRAIndex", degrees(12)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
all_four = pytest.mark.parametrize("kind", ["exact", "flat", "pq", "graph"])
approximate_kinds = pytest.mark.parametrize("kind", ["flat", "pq", "graph"])


def index_of(kind, n_neighbors=10, **params):
    name, usual = KINDS[kind]
    if kind == "exact":
        return gpuknn.NearestNeighbors(n_neighbors, **params)
    return make(name, n_neighbors, **usual | params)


def uncalibrated(kind, n_neighbors=10, **params):
    """With an effort that is ample for a thousand rows."""
    tunable = {} if kind == "exact" else effort(KINDS[kind][0], 12, 32)
    return index_of(kind, n_neighbors, **tunable | params)


def codes_only(**params):
    params = {"pq_dim": 8, "pq_bits": 6, "target_recall": 0.7} | params
    return make("IVFPQIndex", store_vectors=None, **params)


def force_route(monkeypatch, *, exact):
    """Small data would nearly always be searched exactly under a filter."""
    monkeypatch.setattr(_filtered, "exact_is_cheaper", lambda *_, **__: exact)


class Model:
    """Mirrors each call on an index, and checks its answers against all the distances."""

    def __init__(self, index, X):
        self.index, self.rows, self.alive = index.fit(X), np.array(X, float), np.ones(len(X), bool)

    def add(self, X):
        assert self.index.add(X) is self.index
        self.rows = np.vstack([self.rows, X])
        self.alive = np.append(self.alive, np.ones(len(X), bool))
        return self

    def remove(self, rows):
        assert self.index.remove(rows) is self.index
        self.alive[rows] = False
        return self

    def live(self):
        return np.flatnonzero(self.alive)

    def distances(self, Q, mask=None):
        """From each query, or else each live row, to the rows that it may find."""
        queries = self.rows[self.alive] if Q is None else Q
        allowed = self.alive if mask is None else self.alive & mask
        full = oracle(queries, self.rows, self.index.effective_metric_, allowed)
        if Q is None:
            full[np.arange(len(full)), self.live()] = np.inf
        return full

    def recall(self, Q, k=10, mask=None, *, estimates=False):
        """Search, assert all that holds for any answer, and return the share of true neighbours."""
        assert self.index.n_samples_fit_ == len(self.rows)
        assert self.index.n_samples_live_ == self.alive.sum()
        distances, indices = self.index.kneighbors(Q, k, filter=mask)
        full = self.distances(Q, mask)
        assert distances.shape == indices.shape == (len(full), k)
        assert indices.dtype == np.int64
        assert (np.lexsort((indices, distances)) == np.arange(k)).all(), "not by (distance, row)"

        is_row = np.arange(k) < np.isfinite(full).sum(axis=1, keepdims=True)
        assert_array_equal(indices[~is_row], -1)
        assert_array_equal(distances[~is_row], np.inf)
        if not is_row.any():
            return 1.0
        assert indices[is_row].min() >= 0, "padded, though more rows are allowed"
        ordered = np.sort(indices, axis=1)
        assert ((np.diff(ordered, axis=1) > 0) | (ordered[:, 1:] < 0)).all(), "row returned twice"
        true = np.take_along_axis(full, indices, axis=1)
        assert np.isfinite(true[is_row]).all(), "excluded row returned"
        if not estimates:
            assert_allclose(distances[is_row], true[is_row], rtol=1e-4, atol=1e-5)
        kth = np.partition(full, k - 1, axis=1)[:, k - 1, None]
        return (true <= kth + 1e-6 * (1 + np.abs(kth)))[is_row].mean()

    def check(self, Q, k=10, mask=None, minimum=0.9):
        """As `recall`, which must be perfect for exact search."""
        found = self.recall(Q, k, mask)
        minimum = 1 if isinstance(self.index, gpuknn.NearestNeighbors) else minimum
        assert found >= minimum, f"recall {found:.3f}, not {minimum:.3f}"
