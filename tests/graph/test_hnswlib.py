"""hnswlib opens an exported graph, finds the neighbours in it, and goes on adding to it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers.approximate import dataset, degrees, make, recall

hnswlib = pytest.importorskip("hnswlib")

SPACES = {"euclidean": "l2", "sqeuclidean": "l2", "cosine": "cosine", "inner_product": "ip"}


def fit(X, ids=None, degree=16, **params):
    return make("CAGRAIndex", 1, itopk_size=32, **degrees(degree), **params).fit(X, ids=ids)


@pytest.fixture
def export(device, tmp_path):
    def export(index, **options):
        index.to_hnswlib(tmp_path / "graph.bin")
        theirs = hnswlib.Index(SPACES[index.metric], index.n_features_in_)
        theirs.load_index(str(tmp_path / "graph.bin"), **options)
        theirs.set_ef(64)
        theirs.set_num_threads(1)
        return theirs

    return export


def nearest(theirs, Q, k=10):
    return theirs.knn_query(Q, k)[0].astype(np.int64)


@pytest.mark.parametrize(
    "metric, dtype", [("euclidean", "f8"), ("cosine", "f2"), ("inner_product", "f4")]
)
def test_recall_before_and_after_more_rows(export, rng, metric, dtype):
    X, Q = dataset(rng, 2000, 12, dtype=dtype)
    theirs = export(fit(X[:1000], metric=metric), max_elements=len(X))
    assert recall(nearest(theirs, Q), Q, X[:1000], metric) >= 0.97
    theirs.add_items(X[1000:], np.arange(1000, len(X)))
    assert recall(nearest(theirs, Q), Q, X, metric) >= 0.97


def test_clusters_far_apart(export, rng):
    centres = 20 * rng.normal(size=(150, 32))
    X, Q = (centres.repeat(n, axis=0) + rng.normal(size=(150 * n, 32)) for n in (20, 2))
    assert recall(nearest(export(fit(X, degree=8)), Q), Q, X) >= 0.97


def test_ids_and_updates(export, rng):
    X, new = dataset(rng, 300, 8, 20)
    ids = 2**40 + 3 * rng.permutation(320)
    index = fit(X, ids[:300]).remove(ids[:10]).add(new[:10], ids=ids[300:310])
    index.add(new[10:], ids=ids[10:20])
    before, theirs = index.graph_, export(index)
    assert_array_equal(index.graph_, before)
    live, rows = ids[10:310], np.concatenate([new[10:], X[20:], new[:10]])
    assert sorted(theirs.get_ids_list()) == sorted(live)
    assert_array_equal(theirs.get_items(live), rows)
    assert_array_equal(nearest(theirs, rows, 1)[:, 0], live)


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_few_rows(export, rng, n_rows):
    X = rng.integers(0, 256, (40, 3), np.uint8)
    theirs = export(fit(X[:n_rows]), max_elements=len(X))
    theirs.add_items(X[n_rows:], np.arange(n_rows, len(X)))
    found, distances = theirs.knn_query(X, 1)
    assert_array_equal(found[:, 0], np.arange(len(X)))
    assert_allclose(distances, 0)


def test_what_cannot_be_written_leaves_the_older_file(device, rng, tmp_path):
    (path := tmp_path / "graph.bin").write_bytes(b"older")
    X = rng.random((9, 4))
    for index, problem in [
        (make("CAGRAIndex"), "not fitted"),
        (fit(X * 1e60), "too large"),
        (fit(X).remove(np.arange(9)), "every row has been removed"),
        (fit((X * 255).astype(np.uint8), metric="bitwise_hamming"), "no space"),
    ]:
        with pytest.raises(ValueError, match=problem):
            index.to_hnswlib(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"older"
