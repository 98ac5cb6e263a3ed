"""The operations that build a graph, against plain references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.graph.gpu import edges as gpu_edges
from gpuknn._engines.graph.ops import (
    descend,
    extend_graph,
    keep_neighbors,
    splice,
    unreachable,
)
from tests.helpers.graph_model import (
    descent_candidates,
    distance_table,
    extended,
    make_rows,
    nearest_edges,
    prune_graph,
    pruned,
    random_edges,
    ring,
)
from tests.helpers.list_model import Index, make_case
from tests.helpers.oracle import METRICS

small = pytest.mark.small


@pytest.fixture
def backend(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


def knn_graph(X, width):
    return nearest_edges(distance_table(X, X, "euclidean"), width)


def with_hubs(rng, n, width, n_hubs):
    """Random lists that all begin with the same few rows, in any order."""
    table = rng.random((n, n))
    table[:, rng.choice(n, n_hubs, replace=False)] -= 1
    return nearest_edges(table, width)


def check_prune(backend, neighbors, degree):
    given = backend.asarray(neighbors, np.int32, copy=True)
    edges = backend.to_numpy(prune_graph(backend, given, degree))
    assert_array_equal(edges, pruned(neighbors, degree), strict=True)
    assert_array_equal(backend.to_numpy(given), neighbors)


@pytest.mark.parametrize(
    "n, width, degree",
    [
        pytest.param(2, 1, 1, marks=small),
        pytest.param(50, 3, 1, marks=small),
        pytest.param(50, 3, 2, marks=small),
        pytest.param(4, 3, 3, marks=small),
        pytest.param(130, 33, 1, marks=small),
        pytest.param(130, 33, 15, marks=small),
        pytest.param(70, 33, 33, marks=small),
        pytest.param(120, 100, 67, marks=small),
        (300, 32, 16),
        (101, 100, 100),
        (250, 100, 37),
        (300, 128, 64),
        (280, 260, 131),
        (2500, 12, 7),
    ],
)
def test_prune(backend, rng, n, width, degree):
    check_prune(backend, knn_graph(make_rows(rng, n, 6), width), degree)


@small
def test_prune_lists_with_few_detours(backend, rng):
    check_prune(backend, random_edges(rng, 300, 10), 6)


@pytest.mark.parametrize(
    "n, width, degree, n_hubs",
    [pytest.param(400, 9, 8, 1, marks=small), (2200, 12, 9, 3), (600, 80, 70, 50)],
)
def test_prune_hubs(backend, rng, n, width, degree, n_hubs):
    """More rows arrive at one place than there are hashes, or than a hub has room for."""
    check_prune(backend, with_hubs(rng, n, width, n_hubs), degree)


@small
@pytest.mark.parametrize("n_distinct", [1, 4, 30])
def test_prune_copies(backend, rng, n_distinct):
    X = make_rows(rng, n_distinct, 4)[rng.integers(n_distinct, size=200)]
    check_prune(backend, knn_graph(X, 16), 9)


def check_extend(backend, X, n_old, width, degree, adjacency=None, metric="euclidean"):
    edges = pruned(knn_graph(X[:n_old], min(width, n_old - 1)), degree)
    neighbors = (knn_graph(X, width) if adjacency is None else adjacency)[n_old:]
    given = backend.asarray(edges, np.int32, copy=True), backend.asarray(neighbors, np.int64)
    result = backend.to_numpy(
        extend_graph(backend, backend.asarray(X, X.dtype), Metric(metric), *given)
    )
    assert_array_equal(
        result, extended(distance_table(X, X, metric), edges, neighbors), strict=True
    )
    assert_array_equal(backend.to_numpy(given[0]), edges)


def lattice(rng, n):
    """Rows whose distances are exact in any arithmetic, and often equal."""
    return rng.integers(-4, 5, (n, 6)).astype(np.float32)


@pytest.mark.parametrize(
    "n_old, n_new, width, degree",
    [
        pytest.param(2, 1, 2, 1, marks=small),
        pytest.param(40, 10, 3, 2, marks=small),
        pytest.param(4, 60, 6, 3, marks=small),
        pytest.param(100, 1, 9, 9, marks=small),
        pytest.param(80, 40, 50, 33, marks=small),
        (300, 3, 32, 16),
        (200, 200, 128, 64),
        (140, 160, 260, 131),
        (2200, 2200, 12, 7),
    ],
)
def test_extend(backend, rng, n_old, n_new, width, degree):
    check_extend(backend, lattice(rng, n_old + n_new), n_old, width, degree)


@pytest.mark.parametrize(
    "n, width, degree, n_hubs", [pytest.param(400, 9, 8, 6, marks=small), (600, 80, 70, 50)]
)
def test_extend_hubs(backend, rng, n, width, degree, n_hubs):
    check_extend(backend, lattice(rng, n), n // 2, width, degree, with_hubs(rng, n, width, n_hubs))


@small
@pytest.mark.parametrize("n_distinct", [1, 30])
def test_extend_copies(backend, rng, n_distinct):
    check_extend(backend, lattice(rng, n_distinct)[rng.integers(n_distinct, size=200)], 120, 16, 9)


@small
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extend_by_the_metric(backend, rng, metric, dtype):
    X = make_rows(rng, 60, 6, metric)
    check_extend(backend, X.astype(dtype), 40, 8, 5, metric=metric)


def descended(backend, X, metric, neighbors):
    given = backend.asarray(neighbors, np.int32, copy=True)
    adjacency = backend.to_numpy(
        descend(backend, backend.asarray(X, X.dtype), Metric(metric), given)
    )
    assert (adjacency.shape, adjacency.dtype) == (neighbors.shape, np.int32)
    return adjacency


def check_descend(backend, X, metric, neighbors, table=None):
    """Rows may swap places only if rounding could make them tie."""
    table = distance_table(X, X, metric) if table is None else table
    adjacency = descended(backend, X, metric, neighbors)
    for targets, candidates, distances in zip(
        adjacency, descent_candidates(neighbors), table, strict=True
    ):
        assert len(set(targets)) == len(targets) and set(targets) <= set(candidates)
        slack = 16 * np.finfo(X.dtype).eps * np.abs(distances).max()
        assert_allclose(
            distances[targets], np.sort(distances[candidates])[: len(targets)], 0, slack
        )


@small
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_descend(backend, rng, metric, dtype):
    X = make_rows(rng, 120, 7, metric, dtype)
    X[::17] = 0
    check_descend(backend, X, metric, random_edges(rng, len(X), 5))


@pytest.mark.parametrize(
    "n, features, width",
    [
        pytest.param(2, 3, 1, marks=small),
        pytest.param(40, 1, 1, marks=small),
        pytest.param(34, 17, 33, marks=small),
        pytest.param(200, 3, 19, marks=small),
        (900, 96, 16),
        (900, 130, 33),
        (700, 8, 128),
        (600, 5, 400),
        (150, 1000, 9),
        (2200, 4, 10),
    ],
)
def test_descend_sizes(backend, rng, n, features, width):
    check_descend(backend, make_rows(rng, n, features), "euclidean", random_edges(rng, n, width))


@pytest.mark.parametrize("n, width", [pytest.param(150, 4, marks=small), (800, 24)])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_descend_breaks_ties_by_row(backend, rng, n, width, metric):
    X = rng.integers(3, size=(n, 4)).astype(np.float32)
    neighbors, table = with_hubs(rng, n, width, 2), distance_table(X, X, metric)
    expected = [
        candidates[np.argsort(distances[candidates], kind="stable")[:width]]
        for candidates, distances in zip(descent_candidates(neighbors), table, strict=True)
    ]
    assert_array_equal(descended(backend, X, metric, neighbors), expected)


@pytest.mark.parametrize("dtype, power", [("f4", -50), ("f4", 50), ("f8", -400), ("f8", 400)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_descend_at_any_scale(backend, rng, metric, dtype, power):
    X = make_rows(rng, 100, 9, metric, dtype)
    table = distance_table(X, X, metric)
    check_descend(backend, np.ldexp(X, power), metric, random_edges(rng, len(X), 6), table)


@small
@pytest.mark.parametrize("width", [1, 5, 32, 70])
def test_keep_neighbors(backend, rng, width):
    rows = rng.permutation(100)[:75]
    expected = np.full((100, width), -7, np.int32)
    neighbors = backend.asarray(expected, np.int32, copy=True)
    expected[rows] = random_edges(rng, 100, width)[rows]
    # The row itself comes at each place in turn, or another does at the last.
    found = []
    for i, row in enumerate(rows):
        place, other = i % (width + 2), np.setdiff1d(rows, [row, *expected[row]])[0]
        found.append(np.insert(expected[row], min(place, width), other if place > width else row))
    keep_neighbors(backend, neighbors, rows, backend.asarray(np.array(found), np.int64))
    assert_array_equal(backend.to_numpy(neighbors), expected, strict=True)


@small
def test_steps_over_ranges_of_rows_change_nothing(gpu_device, rng, monkeypatch):
    monkeypatch.setattr(gpu_edges, "_STEP_READS", 13_000)  # Some 10 to 30 rows.
    monkeypatch.setattr(gpu_edges, "pulse", (shares := []).append)
    X, neighbors = make_rows(rng, 100, 5), random_edges(rng, 100, 20)
    with (backend := select_backend(gpu_device)).scope(None):
        check_descend(backend, X, "euclidean", neighbors)
        assert len(shares) > 9 and shares == sorted(shares) and shares[-1] == 1
        check_prune(backend, neighbors, 9)


@small
@pytest.mark.parametrize("width, n_kept", [(2, 1), (9, 4), (32, 5), (70, 33), (9, 0)])
def test_splice(backend, rng, width, n_kept):
    before, members = random_edges(rng, 150, width), rng.permutation(150)[:80]
    adjacency, expected = random_edges(rng, 80, width)[:70], before.copy()
    for row, targets in zip(members[:70], members[adjacency], strict=True):
        expected[row] = list(dict.fromkeys([*before[row, :n_kept], *targets]))[:width]
    neighbors = backend.asarray(before, np.int32, copy=True)
    splice(backend, neighbors, members, backend.asarray(adjacency, np.int32), n_kept)
    assert_array_equal(backend.to_numpy(neighbors), expected, strict=True)


@small
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_put_from_another_array(backend, rng, dtype):
    expected, values = rng.integers(2**20, size=(2, 50, 7)).astype(dtype)
    array, rows = backend.asarray(expected.copy(), dtype), rng.permutation(50)[:20]
    backend.put(array, rows, backend.asarray(values[:20], dtype))
    expected[rows] = values[:20]
    assert_array_equal(backend.to_numpy(array), expected, strict=True)


@small
@pytest.mark.parametrize("width", [1, 3, 64, 70])
@pytest.mark.parametrize("count", [1, 37, 90])
def test_put_and_take(backend, rng, width, count):
    """The values span int32, so some have the bits of a NaN."""
    expected, values = rng.integers(-(2**31), 2**31, (2, 90, width), np.int32)
    array, rows = backend.asarray(expected, np.int32, copy=True), rng.permutation(90)[:count]
    backend.put(array, rows, values[:count])
    expected[rows] = values[:count]
    assert_array_equal(backend.to_numpy(array), expected, strict=True)
    rows = rng.integers(90, size=2 * count)
    assert_array_equal(backend.to_numpy(backend.take(array, rows)), expected[rows], strict=True)


def unreached(backend, edges, entries):
    rows = unreachable(backend, backend.asarray(edges, np.int32), np.array(entries))
    assert type(rows) is np.ndarray and rows.dtype.kind == "i"
    return rows.tolist()


@pytest.mark.parametrize("n", [pytest.param(70, marks=small), 3000])
def test_unreachable_along_a_chain(backend, rng, n):
    """The rows come in any order, and the last leads back by one."""
    chain, edges = rng.permutation(n), np.empty((n, 1), np.int32)
    edges[chain, 0] = [*chain[1:], chain[-2]]
    assert unreached(backend, edges, chain[:1]) == []
    assert unreached(backend, edges, chain[[40, 25]]) == sorted(chain[:25])
    assert unreached(backend, edges, chain[-1:]) == sorted(chain[:-2])


@small
def test_unreachable_cycles(backend):
    edges = np.vstack([ring(5, 2), 5 + ring(40, 2), 45 + ring(3, 2)])
    assert unreached(backend, edges, [20]) == [*range(5), 45, 46, 47]
    assert unreached(backend, edges, [47, 0]) == [*range(5, 45)]
    assert unreached(backend, edges, [47, 0, 44]) == []
    edges[46, 1] = 3
    assert unreached(backend, edges, [45]) == [*range(5, 45)]
    assert unreached(backend, edges, [3]) == [*range(5, 48)]


@pytest.mark.parametrize(
    "n, degree", [pytest.param(300, 3, marks=small), pytest.param(300, 35, marks=small), (2000, 70)]
)
def test_unreachable_in_clusters(backend, rng, n, degree):
    X = rng.normal(size=(n, 3)) + 20 * rng.integers(5, size=(n, 1))
    edges, entries = knn_graph(X, degree), rng.choice(n, 3, replace=False)
    matrix = csr_array((np.ones(edges.size), edges.ravel(), degree * np.arange(n + 1)), (n, n))
    expected = np.flatnonzero(np.isinf(dijkstra(matrix, indices=entries, min_only=True)))
    assert 0 < len(expected) < n - 3
    assert unreached(backend, edges, entries) == expected.tolist()


@small
def test_single_row_is_reachable(backend):
    assert unreached(backend, ring(1, 0), [0]) == []


@small
@pytest.mark.parametrize("bits", [0, 8], ids=["flat", "coded"])
def test_order_of_lists(backend, rng, bits):
    case = make_case(rng, [1, 0, 3, 257, 0, 70], 8, 4, bits)
    order = Index(backend, case).lists.order()
    assert type(order) is np.ndarray
    assert_array_equal(np.sort(order), np.arange(len(case.X)))
    assert_array_equal(case.labels[order], np.sort(case.labels))
