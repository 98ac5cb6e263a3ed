"""`NearestNeighbors` finds the right rows, for every metric, shape and k."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

from gpuknn import NearestNeighbors
from tests.helpers.data import normal
from tests.helpers.ops import small
from tests.helpers.oracle import METRICS, assert_same_bits, check_neighbors


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
def test_metrics(route, rng, metric, dtype):
    X, Q = normal(rng, 700, 19, dtype), normal(rng, 21, 19, dtype)
    check_neighbors(NearestNeighbors(metric=metric).fit(X).kneighbors(Q), Q, X, 5, metric)


@pytest.mark.small
@pytest.mark.parametrize("width", [1, 3, 5, 12, 124, 300])
def test_widths(route, rng, width):
    X, Q = normal(rng, 300, width), normal(rng, 17, width)
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 11, 12, 97, 123, 124, 128, 300, 1025])
def test_widths_under_each_metric(route, rng, width, metric, dtype):
    X, Q = normal(rng, 600, width, dtype), normal(rng, 70, width, dtype)
    check_neighbors(NearestNeighbors(metric=metric).fit(X).kneighbors(Q), Q, X, 5, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("n_rows", [*small(1, 129), 2, 3, 31, 127, 128, 255, 256, 257, 513, 4097])
def test_row_counts(route, rng, n_rows, metric):
    X, Q = normal(rng, n_rows, 10) + 2, normal(rng, 9, 10) - 2  # A padding row of zeros would win.
    model = NearestNeighbors(metric=metric).fit(X)
    for k in sorted({1, min(n_rows, 6), n_rows}):
        check_neighbors(model.kneighbors(Q, k), Q, X, k, metric)


@pytest.mark.parametrize("n_queries", [*small(1, 2, 33), 63, 64, 65, 127, 128, 129, 257, 2500])
def test_query_counts(route, rng, n_queries):
    X, Q = normal(rng, 1500, 24), normal(rng, n_queries, 24)
    check_neighbors(NearestNeighbors().fit(X).kneighbors(Q), Q, X, 5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("k", [*small(1, 33, 1025), 2, 32, 100, 256, 257, 1024, 1999, 2000])
def test_any_k(route, rng, k, dtype):
    X, Q = normal(rng, 2000, 16, dtype), normal(rng, 5, 16, dtype)
    check_neighbors(NearestNeighbors(n_neighbors=k).fit(X).kneighbors(Q), Q, X, k)


@pytest.mark.parametrize("k", [5000, 20_000])
def test_k_in_the_tens_of_thousands(route, rng, k):
    X, Q = normal(rng, 20_000, 6), normal(rng, 11, 6)
    check_neighbors(NearestNeighbors(n_neighbors=k).fit(X).kneighbors(Q), Q, X, k)


def test_more_queries_than_sixteen_bits_count(route, rng):
    X, Q = normal(rng, 40, 6), normal(rng, 70_000, 6)
    check_neighbors(NearestNeighbors(n_neighbors=2).fit(X).kneighbors(Q), Q, X, 2)


@pytest.mark.parametrize("metric", METRICS)
def test_very_wide_rows(route, rng, metric):
    X, Q = normal(rng, 40, 33_000, np.float64), normal(rng, 3, 33_000, np.float64)
    model = NearestNeighbors(metric=metric).fit(X)
    distances, indices = model.kneighbors(Q)
    check_neighbors((distances, indices), Q, X, 5, metric)
    assert_same_bits(model.kneighbors(Q[1:2], 1), (distances[1:2, :1], indices[1:2, :1]))


@pytest.mark.parametrize("n_jobs", [1, 3, 16, -1])
@pytest.mark.parametrize("n_rows, n_queries", [(400_000, 2), (50_000, 300)])
def test_n_jobs_changes_no_bit(rng, n_rows, n_queries, n_jobs):
    """Few queries split the rows among the threads, and ties then span the parts."""
    X, Q = (rng.integers(2, size=(n, 16)).astype(np.float32) for n in (n_rows, n_queries))
    distances, indices = NearestNeighbors(device="cpu", n_jobs=n_jobs).fit(X).kneighbors(Q, 30)
    for query in (0, -1):
        squares = np.square(X - Q[query]).sum(axis=1)
        assert_array_equal(indices[query], np.argsort(squares, kind="stable")[:30])
        assert_array_equal(distances[query], np.sqrt(squares[indices[query]]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("n_rows, k", [pytest.param(40, 4, marks=pytest.mark.small), (900, 12)])
def test_no_queries_means_the_rows_without_self(route, rng, n_rows, k, metric):
    """Under inner product a row need not be among its own k + 1 nearest: the last must go then."""
    X = normal(rng, n_rows, 7)
    result = NearestNeighbors(n_neighbors=k, metric=metric).fit(X).kneighbors()
    check_neighbors(result, None, X, k, metric)


@pytest.mark.small
def test_no_queries_drops_self_or_else_the_first_copy(device, rng):
    X = rng.permutation(np.repeat(normal(rng, 8, 5), np.arange(1, 9), axis=0))
    model = NearestNeighbors(n_neighbors=3).fit(X)
    wide_distances, wide_indices = model.kneighbors(X, 4)
    for row, (distances, indices) in enumerate(zip(*model.kneighbors(), strict=True)):
        dropped = np.argmax(wide_indices[row] == row)
        assert_array_equal(indices, np.delete(wide_indices[row], dropped))
        assert_array_equal(distances, np.delete(wide_distances[row], dropped))


def test_no_queries_with_every_other_row(route, rng):
    X = normal(rng, 130, 4)
    check_neighbors(NearestNeighbors(n_neighbors=129).fit(X).kneighbors(), None, X, 129)


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cosine_distance_to_a_zero_vector_is_one(route, rng, dtype):
    X, Q = np.abs(normal(rng, 300, 6, dtype)), -np.abs(normal(rng, 4, 6, dtype))
    X[[7, 200]] = 0
    Q[1] = 0
    distances, indices = NearestNeighbors(n_neighbors=2, metric="cosine").fit(X).kneighbors(Q)
    assert_array_equal(distances, 1)
    assert_array_equal(indices, [[7, 200], [0, 1], [7, 200], [7, 200]])


def test_repeated_calls_give_the_same_bits(route, rng):
    X, Q = normal(rng, 6000, 40), normal(rng, 300, 40)
    model = NearestNeighbors(n_neighbors=20).fit(X)
    first = model.kneighbors(Q)
    assert_same_bits(model.kneighbors(Q), first)
    assert_same_bits(NearestNeighbors(n_neighbors=20).fit(X).kneighbors(Q), first)


@pytest.mark.parametrize("precision", ["3xtf32", "tf32"])
def test_lower_precision_finds_nearly_all_neighbours(route, rng, precision):
    X, Q = normal(rng, 3000, 32), normal(rng, 100, 32)
    exact = NearestNeighbors(n_neighbors=10).fit(X).kneighbors(Q)
    distances, indices = NearestNeighbors(n_neighbors=10, precision=precision).fit(X).kneighbors(Q)
    assert (indices[:, :, None] == exact[1][:, None, :]).any(axis=2).mean() > 0.98
    assert_allclose(distances, exact[0], rtol=3e-3)


@pytest.mark.small
def test_indices_alone_and_predict(device, rng):
    X, Q = normal(rng, 200, 6), normal(rng, 15, 6)
    model = NearestNeighbors().fit(X)
    _, indices = model.kneighbors(Q)
    assert_array_equal(model.kneighbors(Q, return_distance=False), indices, strict=True)
    assert_array_equal(model.predict(Q), indices[:, 0], strict=True)


def test_predict_needs_only_one_row(device):
    assert_array_equal(NearestNeighbors().fit([[1.0, 2.0]]).predict([[0, 0], [5, 5]]), [0, 0])


@pytest.mark.parametrize("n_neighbors", [None, 2])
@pytest.mark.parametrize("with_queries", [False, True])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_graph_equals_scikit_learns(device, rng, metric, mode, with_queries, n_neighbors):
    X = normal(rng, 150, 5, np.float64)
    Q = normal(rng, 20, 5, np.float64) if with_queries else None
    graph, expected = (
        estimator(metric=metric).fit(X).kneighbors_graph(Q, n_neighbors, mode)
        for estimator in (NearestNeighbors, neighbors.NearestNeighbors)
    )
    assert type(graph) is type(expected)
    assert (graph.shape, graph.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(graph.indptr, expected.indptr)
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data, rtol=1e-9)


def test_graph_stores_zero_distances(device, rng):
    X = normal(rng, 30, 3)
    graph = NearestNeighbors(n_neighbors=4).fit(X).kneighbors_graph(X, mode="distance")
    assert graph.nnz == 30 * 4
    assert_array_equal(graph.indices[::4], np.arange(30))
    assert_array_equal(graph.data[::4], 0)
