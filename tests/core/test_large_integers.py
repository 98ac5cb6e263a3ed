"""Integers that float64 does not hold are compared exactly, or refused."""

import functools
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn import NearestNeighbors, pairwise_distances

BASES = {
    "int64": (np.int64, [2**62, -(2**62) - 3, 2**53 - 1, 2**63 - 4, -(2**63), 0]),
    "uint64": (np.uint64, [2**64 - 4, 2**63 - 2, 2**53, 2**60, 2**60, 0]),
}
refused = functools.partial(pytest.raises, ValueError, match=r"integers beyond 2\*\*53")


def hashes(rng, count, kind="uint64"):
    dtype, bases = BASES[kind]
    return np.array(bases, dtype) + rng.integers(0, 4, (count, 6)).astype(dtype)


def shares_that_differ(A, B):
    return (np.array(A, object)[:, None] != np.array(B, object)[None]).mean(axis=2)


def assert_exact(model, X, Q):
    true = shares_that_differ(Q, X)
    distances, rows = model.kneighbors(Q)
    assert_array_equal(rows, np.argsort(true, axis=1, kind="stable")[:, :5])
    assert_allclose(distances, np.take_along_axis(true, rows, 1), rtol=1e-6)


@pytest.mark.parametrize("kind", BASES)
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, pd.DataFrame, np.object_])
def test_hamming_tells_all_hashes_apart(device, rng, kind, form):
    X, Q = hashes(rng, 40, kind), hashes(rng, 9, kind)
    Q[0, 3] -= 77  # which no row has
    true = shares_that_differ(Q, X)
    assert_allclose(pairwise_distances(form(Q), form(X), "hamming"), true)
    assert_allclose(pairwise_distances(form(X), metric="hamming"), shares_that_differ(X, X))
    nearest = gpuknn.pairwise_distances_argmin(form(Q), form(X), metric="hamming")
    assert_array_equal(nearest, true.argmin(axis=1))
    model = NearestNeighbors(metric="hamming").fit(form(X))
    assert_exact(model, X, form(Q))
    assert_array_equal(model.radius_neighbors_graph(form(Q), 0.6).toarray(), true < 0.6)


def test_hamming_across_types_and_signs(device):
    big = 2**63 + 1
    rows = [[big], [big - 2**64], [2**64 - big], [2**63], [0.5], [0]]
    assert_array_equal(pairwise_distances(rows, metric="hamming"), 1 - np.eye(6))
    signed, unsigned = np.array([[big - 2**64]]), np.array([[big], [2**63]], np.uint64)
    assert_array_equal(pairwise_distances(signed, unsigned, "hamming"), [[1, 1]])
    assert_array_equal(pairwise_distances([[2.0**63]], unsigned, "hamming"), [[1, 0]])
    frame = pd.DataFrame({"hash": [big, big + 1], "score": [0.5, 0.5]})
    assert pairwise_distances(frame, metric="hamming")[0, 1] == 0.5
    model = NearestNeighbors(metric="hamming").fit(rows)
    assert_exact(NearestNeighbors(metric="hamming").fit(model), rows, rows)
    with pytest.raises(ValueError, match="more than 64 bits"):
        pairwise_distances([[2**100 + 1], [2**100]], metric="hamming")


@pytest.mark.parametrize("first", [np.float32, np.uint64])
def test_hashes_can_be_added_saved_and_passed_on(device, rng, tmp_path, first):
    start = hashes(rng, 8) if first == np.uint64 else np.eye(6, dtype=first)
    parts = [start, hashes(rng, 9) - np.uint64(2), hashes(rng, 200), hashes(rng, 3) // np.uint64(3)]
    X = [row for part in parts for row in part.tolist()]
    model = NearestNeighbors(metric="hamming").fit(start)
    for part in parts[1:]:
        model.add(part)
    model.save(tmp_path / "model")
    refitted = NearestNeighbors(metric="hamming").fit(model)
    for other in (model, gpuknn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_exact(other, X, X[::3])
    assert_exact(refitted, X, X[::3])
    with refused():
        NearestNeighbors().fit(model)


def test_hashes_vote(device, rng):
    X = np.unique(hashes(rng, 30)[:, :4], axis=0)
    labels = np.uint64(2**63) + np.arange(len(X), dtype=np.uint64)
    with warnings.catch_warnings():  # Only some releases of scikit-learn warn.
        warnings.filterwarnings("ignore", ".*unique classes")
        model = gpuknn.KNeighborsClassifier(1, metric="hamming").fit(X, labels)
    assert_array_equal(model.predict(X), labels)


STAMPS = 1_700_000_000_000_000_000 + np.arange(1, 41).reshape(20, 2)
SMALL = STAMPS - STAMPS.min()
CALLS = {
    "fit": lambda X: NearestNeighbors().fit(X),
    "query": lambda X: NearestNeighbors(metric="manhattan").fit(SMALL).kneighbors(X),
    "radius": lambda X: NearestNeighbors().fit(SMALL).radius_neighbors(X),
    "add": lambda X: NearestNeighbors().fit(SMALL).add(X),
    "index": lambda X: gpuknn.IVFFlatIndex(n_probes=1).fit(X),
    "predict": lambda X: gpuknn.KNeighborsRegressor().fit(SMALL, SMALL[:, 0]).predict(X),
    "k-means": lambda X: gpuknn.KMeans(2).fit(X),
    "labels": lambda X: gpuknn.KMeans(2).fit(SMALL).predict(X),
    "dbscan": lambda X: gpuknn.DBSCAN().fit(X),
    "hdbscan": lambda X: gpuknn.HDBSCAN(2).fit(X),
    "silhouettes": lambda X: gpuknn.silhouette_score(X, np.arange(len(X)) % 2),
    "seeds": lambda X: gpuknn.kmeans_plusplus(X, 2),
    "pairwise": lambda X: pairwise_distances(SMALL, X),
    "weighted hamming": lambda X: pairwise_distances(X, metric="hamming", w=[1, 2]),
    "tree": lambda X: NearestNeighbors(metric=lambda a, b: abs(a - b).sum()).fit(X),
    "sparse": lambda X: NearestNeighbors().fit(sp.csr_matrix(X)),
    "sparse k-means": lambda X: gpuknn.KMeans(2).fit(sp.csr_matrix(X)),
}


@pytest.mark.parametrize("call", CALLS)
def test_metrics_that_subtract_refuse_what_they_would_round(call):
    for X in (STAMPS, (-STAMPS).tolist()):
        with refused():
            CALLS[call](X)
    CALLS[call](SMALL << 55)  # float64 holds these


def test_rounding_is_accepted_where_it_does_no_harm(device):
    for metric in ("cosine", "inner_product", "jaccard"):
        expected = pairwise_distances(STAMPS.astype(float), metric=metric)
        assert_array_equal(pairwise_distances(STAMPS, metric=metric), expected)


def test_a_function_gets_the_integers_themselves():
    def gap(a, b):
        return abs(a - b).sum()

    true = pairwise_distances(SMALL, metric="manhattan")
    assert_array_equal(pairwise_distances(STAMPS, metric=gap), true)
    model = NearestNeighbors(metric=gap, algorithm="brute").fit(STAMPS)
    assert_array_equal(model.kneighbors(STAMPS)[0], np.sort(true)[:, :5])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", BASES)
def test_hashes_on_a_gpu(rng, kind):
    cupy = pytest.importorskip("cupy")
    X = hashes(rng, 40, kind)
    on_gpu, true = cupy.asarray(X), shares_that_differ(X, X)
    assert_allclose(pairwise_distances(on_gpu, metric="hamming").get(), true)
    model = NearestNeighbors(metric="hamming").fit(on_gpu[:30]).add(on_gpu[30:])
    assert_allclose(model.kneighbors(on_gpu)[0].get(), np.sort(true)[:, :5])
    with refused():
        NearestNeighbors().fit(on_gpu)
