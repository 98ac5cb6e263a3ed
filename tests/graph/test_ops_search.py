"""Searching hand-made graphs: the course that a traversal takes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._engines.graph.ops import Beam
from tests.helpers.graph_model import (
    ALGOS,
    beam_search,
    distance_table,
    each_with_each_kind,
    every_algo,
    every_kind,
    make_rows,
    random_edges,
    ring,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.oracle import METRICS, assert_same_bits

small = pytest.mark.small


@small
@pytest.mark.parametrize("degree, itopk_size", [(2, 1), (3, 5), (4, 33), (33, 2), (2, 70)])
def test_traversal_takes_the_plain_course(build, rng, degree, itopk_size):
    """Random edges lead a traversal astray, so where it ends depends on every step."""
    (X, Q), edges = rows_and_queries(rng, 500, 9, n_queries=6), random_edges(rng, 500, degree)
    beam = strict_beam(itopk_size, search_width=1)
    indices = build(X, edges=edges, entries=[7]).search(Q, itopk_size, beam)[1]
    table = distance_table(Q, X, "euclidean")
    assert_array_equal(indices, [beam_search(scores, edges, 7, itopk_size) for scores in table])


@pytest.mark.parametrize("search_width, kind", each_with_each_kind([1, 2, 7, None]))
@every_algo
def test_search_widths(build, rng, search_width, kind, algo):
    X, Q = rows_and_queries(rng)
    assert build(X, kind).recall(Q, 5, strict_beam(40, 16, search_width, algo)) >= 0.95


@pytest.mark.parametrize("degree", [1, 2, 3, 31, 32, 33, 64, 70])
@pytest.mark.parametrize(
    "search_width", [pytest.param(1, marks=small), 2, pytest.param(7, marks=small), None]
)
def test_degrees(build, rng, degree, search_width):
    X, Q = rows_and_queries(rng, 130, 6, n_queries=3)
    searcher = build(X, "fp16", degree=degree, entries=[5])
    searcher.check_exact(Q, len(X), strict_beam(len(X), search_width=search_width))
    recall = searcher.recall(Q, 5, strict_beam(40, 16, search_width, "multi_cta"))
    assert recall >= 0.9 or degree <= 3  # So few edges lead nowhere near.


@small
@pytest.mark.parametrize("place", [0, 31, 32, 69])
@every_algo
def test_edge_at_any_place_is_followed(build, rng, place, algo):
    """One edge of the entry is the only way to the last row."""
    X, edges = make_rows(rng, 81, 6), np.vstack([ring(80, 70), np.arange(70)])
    edges[3, place] = 80
    searcher = build(X, edges=edges, entries=[3])
    assert searcher.search(X[80:], 1, strict_beam(8, algo=algo))[1] == 80


@small
@every_algo
@pytest.mark.parametrize(
    "k, n_candidates, itopk_size, minimum",
    [
        (1, 1, 1, 0.5),
        (10, 10, 10, 0.8),
        (10, 11, 31, 0.95),
        (1, 1, 33, 0.95),
        (33, 65, 65, 0.95),
        (100, 100, 129, 0.95),
        (7, 257, 300, 0.95),
    ],
)
def test_itopk_sizes(build, rng, algo, k, n_candidates, itopk_size, minimum):
    X, Q = rows_and_queries(rng, 300, 8, n_queries=6)
    beam = strict_beam(itopk_size, n_candidates, algo=algo)
    assert build(X, degree=24).recall(Q, k, beam) >= minimum


@every_algo
def test_itopk_size_in_the_thousands(build, rng, algo):
    X, Q = rows_and_queries(rng, 20_000, 4, n_queries=2)
    build(X, "int8", edges=ring(len(X), 3)).check_exact(Q, 10, Beam(len(X), len(X), algo=algo))


@every_algo
def test_long_traversal(build, algo):
    """Far more rows are visited than are kept, one after another along a line."""
    X = np.arange(6000, dtype=np.float32)[:, None]
    searcher = build(X, edges=ring(len(X), 8), entries=[0])
    searcher.check_exact(X[[5000, 2500]] + 0.25, 4, strict_beam(32, algo=algo))


@every_kind
@every_algo
@pytest.mark.parametrize("n", [pytest.param(300, marks=small), 4000])
def test_identical_rows(build, rng, n, kind, algo):
    X, Q = rows_and_queries(rng, 1, 9, n_queries=2)
    searcher = build(X.repeat(n, axis=0), kind, edges=ring(n, 16))
    assert searcher.recall(np.vstack([X, Q]), 20, strict_beam(32, algo=algo)) == 1


@small
@every_kind
@every_algo
@pytest.mark.parametrize("n", [1, 2, 3])
def test_tiny_graphs(build, rng, n, kind, algo):
    X, Q = rows_and_queries(rng, n, 5, n_queries=2)
    build(X, kind, edges=ring(n, n - 1), entries=[0]).check_exact(Q, n, strict_beam(n, algo=algo))


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
def test_hidden_rows(build, rng, metric, kind):
    """Each query hides the row that it equals, and half of those are entries."""
    X, hidden = make_rows(rng, 200, 12, metric), np.arange(40, 48)
    searcher = build(X, kind, metric, entries=np.arange(36, 44))
    for algo in ALGOS:
        assert searcher.recall(X[hidden], 5, strict_beam(40, 16, algo=algo), hidden) >= 0.95
    searcher.check_exact(X[hidden[3:5]], len(X) - 1, strict_beam(len(X)), hidden[3:5])


@pytest.fixture
def islands(rng):
    """Rows, and edges that keep 0 to 5 apart from 6 to 59, which lie far away."""
    X = make_rows(rng, 60, 6)
    X[6:] += 50
    return X, np.vstack([ring(6, 3), 6 + ring(54, 3)])


@small
@every_algo
def test_traversal_does_not_pass_through_a_hidden_row(build, islands, algo):
    X, edges = islands
    edges[2, 2] = 30
    searcher = build(X, edges=edges, entries=[0, 2])
    indices = searcher.search(X[[30, 30]], 5, strict_beam(20, algo=algo), [2, 4])[1]
    assert sorted(indices[0]) == [0, 1, 3, 4, 5]
    assert indices[1, 0] == 30


@small
@every_kind
@every_algo
def test_too_few_reachable_rows(build, islands, kind, algo):
    X, edges = islands
    searcher, Q = build(X, kind, edges=edges, entries=[1]), X[[3, 40, 0]]
    assert (np.sort(searcher.search(Q, 6, strict_beam(20, algo=algo))[1]) == np.arange(6)).all()
    for k, hidden in [(7, None), (7, [3, 40, 59]), (6, [3, 2, 0]), (1, [1, 1, 1])]:
        with pytest.raises(RuntimeError):
            searcher.search(Q, k, strict_beam(20, algo=algo), hidden)
        searcher.check_exact(Q, k, Beam(20, 20, algo=algo), hidden)


@small
@every_algo
def test_only_short_traversals_fall_back(build, islands, algo):
    X, edges = islands
    searcher, Q, hidden = build(X, edges=edges, entries=[1]), X[[40, 41, 42]], [50, 3, 51]
    indices = searcher.search(Q, 6, Beam(20, 20, algo=algo), hidden)[1]
    assert (indices[[0, 2]] < 6).all()
    assert_array_equal(indices[1], searcher.exact(Q, hidden)[1][1, :6])


@every_kind
@pytest.mark.parametrize("n_entries", [pytest.param(70, marks=small), 3000])
def test_traversal_starts_from_the_nearest_entry(build, rng, n_entries, kind):
    """Each entry leads only to its own copy."""
    X = rng.normal(size=(n_entries, 32)).astype(np.float32).repeat(2, axis=0)
    edges, entries = np.arange(len(X))[:, None] ^ 1, 2 * rng.permutation(n_entries)
    searcher = build(X, kind, edges=edges, entries=entries)
    for algo in ALGOS:
        searcher.check_exact(X[entries[[0, 31, 32, 64, -1]]], 2, strict_beam(8, algo=algo))


@small
@every_kind
def test_other_entries_and_new_edges(build, islands, kind):
    X, edges = islands
    searcher = build(X, kind, edges=edges, entries=[1])
    first, Q, beam = searcher.graph, X[[30]], strict_beam(len(X))
    searcher.graph = first.with_entries(np.array([59, 7]))
    searcher.check_exact(Q, 3, beam)
    searcher.graph = first
    assert searcher.search(Q, 3, beam)[1].max() < 6
    searcher.backend.put(searcher.edges, np.array([4]), np.array([[5, 0, 17]], np.int32))
    searcher.check_exact(Q, 3, beam)


@pytest.mark.parametrize("search_width, kind", each_with_each_kind([1, 3]))
@every_algo
def test_answer_is_repeatable_in_any_batch(build, rng, search_width, kind, algo):
    """On rows this hard, with many ties, any change of course would show."""
    X, Q = np.split(rng.integers(3, size=(412, 24)).astype(np.float32), [400])
    searcher, beam = build(X, kind, degree=4), strict_beam(10, 10, search_width, algo)
    distances, indices = searcher.search(Q, 10, beam)
    assert searcher.recall(Q, 10, beam) < 1
    batches = [np.arange(12), rng.permutation(12)]
    if algo == "single_cta":  # Otherwise, the blocks to a query may depend on the batch's size.
        batches += [[7], [3, 3, 11]]
    for batch in batches:
        assert_same_bits(searcher.search(Q[batch], 10, beam), (distances[batch], indices[batch]))


def test_threads_share_a_graph(build, rng):
    X, Q = rows_and_queries(rng, n_queries=2000)
    searcher, beam = build(X, "int8"), strict_beam(16, search_width=1)
    distances, indices = searcher.search(Q, 5, beam)

    def search(batch):
        with searcher.backend.scope(None):
            assert_same_bits(searcher.search(Q[batch], 5, beam), (distances[batch], indices[batch]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(search, np.split(np.arange(len(Q)), 20)))
