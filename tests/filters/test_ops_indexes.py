"""Searching some of the rows of hand-made lists and graphs."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import BadValueError
from gpuknn._engines.codes.ops import make_coder
from gpuknn._engines.filters.ops import make_subset
from gpuknn._engines.graph.ops import Beam
from gpuknn._engines.ivf.ops import arrange_lists
from tests.helpers.graph_model import (
    ALGOS,
    beam_search,
    distance_table,
    each_with_each_kind,
    every_algo,
    make_rows,
    random_edges,
    ring,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.list_model import Index, make_case, to_host
from tests.helpers.ops import backend_of, download, mask_of, some_small, upload
from tests.helpers.oracle import METRICS, assert_same_bits

small = pytest.mark.small

flat_and_coded = pytest.mark.parametrize("bits", [0, 8], ids=["flat", "coded"])


@pytest.fixture
def backend(list_route):
    with backend_of(list_route) as backend:
        yield backend


def check_both_ways(index, Q, k, n_probes, mask, min_allowed=0):
    """With the estimates as the answer, and with candidates to re-rank."""
    index.check(Q, k, n_probes, None, mask, min_allowed)
    return index.check(Q, k, n_probes, min(3 * k, len(index.X)), mask, min_allowed)


@pytest.mark.parametrize("metric, bits", some_small(itertools.product(METRICS, [0, 5, 8]), 2))
def test_lists_under_every_metric(backend, rng, metric, bits):
    case = make_case(rng, metric=metric, bits=bits)
    check_both_ways(Index(backend, case), case.queries(rng, 10), 5, 2, mask_of(rng, 400, 200))


@flat_and_coded
@pytest.mark.parametrize(
    "count, k",
    some_small([(7, 7), (1372, 5), (1, 1), (1371, 5), (130, 40), (600, 300), (20, 5)], 2),
)
def test_lists_down_to_one_row(backend, rng, count, k, bits):
    """There may be fewer allowed rows than candidates."""
    case = make_case(rng, [1, 0, 3, 255, 256, 0, 257, 600], bits=bits)
    mask = mask_of(rng, len(case.X), count)
    check_both_ways(Index(backend, case), case.queries(rng, 6), k, 1, mask)


@flat_and_coded
@pytest.mark.parametrize("n_queries", [1, 150])
def test_long_lists(backend, rng, n_queries, bits):
    """Of a list's first tiles, which may set a threshold, no row or every row is allowed."""
    case = make_case(rng, [3000, 1500, 40], bits=bits)
    index, Q = Index(backend, case), case.queries(rng, n_queries)
    early = np.arange(len(case.X)) < 3500
    for mask in early, ~early:
        answer = index.search(Q, 10, 2, 30, mask)
        assert mask[answer[1]].all()
        some = np.s_[::25]
        assert_same_bits([a[some] for a in answer], index.check(Q[some], 10, 2, 30, mask))


@small
@flat_and_coded
def test_nearest_rows_of_a_list_are_masked(backend, rng, bits):
    case = make_case(rng, [900, 300], bits=bits)
    Q = case.queries(rng, 1, label=0) + rng.normal(size=(5, 16)).astype("f4") / 10
    gaps = np.linalg.norm(case.X - Q[0], axis=1)
    check_both_ways(Index(backend, case), Q, 5, 1, gaps > np.median(gaps))


@small
@flat_and_coded
@pytest.mark.parametrize("n_left", [0, 4])
def test_probes_double_past_masked_lists(backend, rng, n_left, bits):
    case = make_case(rng, [40] * 12, bits=bits)
    mask = case.labels >= 9
    mask[np.flatnonzero(case.labels == 0)[:n_left]] = True
    Q = np.vstack([case.queries(rng, 4, label=0), case.queries(rng, 6)])
    check_both_ways(Index(backend, case), Q, 5, 1, mask)


@flat_and_coded
@pytest.mark.parametrize("min_allowed", some_small([11, 10, 41, 40, 10**6], 2))
def test_probes_double_for_min_allowed(backend, rng, min_allowed, bits):
    """Each list has 10 allowed rows, and the lists overlap, so that every probe shows."""
    case = make_case(rng, [30] * 11, width=2, parts=2, bits=bits)
    mask = np.zeros(len(case.X), bool)
    mask[np.argsort(case.labels, kind="stable")[::3]] = True
    index, Q = Index(backend, case), case.queries(rng, 8)
    answer = check_both_ways(index, Q, 8, 1, mask, min_allowed)
    n_probes = {10: 1, 11: 2, 40: 4, 41: 8, 10**6: 11}[min_allowed]
    assert_same_bits(answer, index.search(Q, 8, n_probes, 24, mask))


@small
@pytest.mark.parametrize("dtype, vectors", [("f4", "host"), ("f8", "device")])
def test_lists_with_float64_queries(backend, rng, dtype, vectors):
    case = make_case(rng, dtype=dtype)
    Q = case.queries(rng, 5) + rng.normal(size=(5, 16)) / 100
    Index(backend, case, vectors).check(Q, 5, 2, 20, mask_of(rng, 400, 90))


@small
@flat_and_coded
def test_lists_with_every_row_allowed(backend, rng, bits):
    case = make_case(rng, bits=bits)
    index, Q, mask = Index(backend, case), case.queries(rng, 6), np.ones(400, bool)
    assert_same_bits(index.search(Q, 5, 2, 15, mask), index.search(Q, 5, 2, 15))
    Q[2, 0] = np.nan
    with pytest.raises(BadValueError, match="nan"):
        index.search(Q, 5, 2, 15, mask)


@small
@pytest.mark.parametrize("bits, width, parts", [(0, 19, 1), (8, 16, 8), (5, 21, 11), (4, 45, 2)])
def test_encoded_rows_can_be_arranged_again(device, rng, bits, width, parts):
    case = make_case(rng, [1, 0, 257, 90], width, parts, bits)
    Q, n = case.queries(rng, 5), len(case.X)
    with backend_of(device) as backend:
        index, coder = Index(backend, case), make_coder(backend, case.quantiser)
        for rows in None, np.flatnonzero(mask_of(rng, n, 100)), np.array([n - 1]):
            kept = np.arange(n) if rows is None else rows
            codes = index.lists.encoded(rows)
            for found, whole in zip(
                to_host(backend, case.quantiser, codes), index.codes, strict=True
            ):
                assert_array_equal(found, whole[kept], strict=True)

            vectors, k = upload(backend, case.X[kept]), min(5, len(kept))
            afresh = coder.encode(vectors, case.labels[kept])
            answers = (
                arrange_lists(backend, coder, [batch], vectors).search(
                    upload(backend, Q), k, 2, None
                )
                for batch in (codes, afresh)
            )
            assert_same_bits(*(download(backend, answer) for answer in answers))


def search(searcher, Q, k, beam, mask, hidden=None):
    backend = searcher.backend
    hidden = None if hidden is None else upload(backend, np.asarray(hidden, np.int32))
    answer = searcher.graph.search(upload(backend, Q), k, beam, hidden, make_subset(backend, mask))
    return download(backend, answer)


def exact(searcher, Q, k, mask, hidden=None):
    distances, indices = searcher.exact(Q, hidden)
    first = np.argsort(~mask[indices], axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, first, 1), np.take_along_axis(indices, first, 1)


def check_exact(searcher, Q, k, beam, mask, hidden=None):
    assert_same_bits(
        search(searcher, Q, k, beam, mask, hidden), exact(searcher, Q, k, mask, hidden)
    )


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
@every_algo
def test_graph_under_every_metric(build, rng, metric, kind, algo):
    X, Q = rows_and_queries(rng, 300, 12, metric, n_queries=8)
    searcher, mask = build(X, kind, metric), mask_of(rng, len(X), 150)
    distances, indices = search(searcher, Q, 5, strict_beam(64, 20, algo=algo), mask)
    assert (np.lexsort((indices, distances)) == np.arange(5)).all(), "not by (distance, row)"
    ordered, rows = exact(searcher, Q, 150, mask)
    for i in range(len(Q)):
        found = np.isin(rows[i], indices[i])
        assert_same_bits((distances[i], indices[i]), (ordered[i, found], rows[i, found]))
    assert np.mean(distances <= ordered[:, 4:5]) >= 0.9


@every_algo
@pytest.mark.parametrize("count, k", some_small([(6, 6), (130, 5), (1, 1), (129, 40), (40, 33)], 2))
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_traversal_that_holds_every_row_is_exact(build, rng, dtype, count, k, algo):
    X, Q = rows_and_queries(rng, 130, 7, dtype=dtype, n_queries=3)
    beam, mask = strict_beam(len(X), algo=algo), mask_of(rng, len(X), count)
    check_exact(build(X), Q.astype("f8"), k, beam, mask)


@small
@pytest.mark.parametrize("degree, itopk_size", [(3, 20), (4, 33), (33, 70)])
def test_mask_does_not_change_the_course(build, rng, degree, itopk_size):
    """The candidates are the first allowed rows in hand, not the allowed among the first."""
    (X, Q), edges = rows_and_queries(rng, 500, 9, n_queries=6), random_edges(rng, 500, degree)
    mask, beam = mask_of(rng, 500, 250), strict_beam(itopk_size, 4, search_width=1)
    indices = search(build(X, edges=edges, entries=[7]), Q, 4, beam, mask)[1]
    held = [
        beam_search(scores, edges, 7, itopk_size) for scores in distance_table(Q, X, "euclidean")
    ]
    assert_array_equal(indices, [[row for row in rows if mask[row]][:4] for rows in held])


@pytest.fixture
def line(build):
    """Rows at 0 to 199 on a line, each with edges to the next few. The first is the entry."""
    return build(np.arange(200, dtype="f4")[:, None], edges=ring(200, 4), entries=[0])


@small
@every_algo
def test_traversal_passes_through_masked_rows(line, algo):
    check_exact(line, line.X[[180]] + 0.25, 4, strict_beam(32, algo=algo), np.arange(200) > 170)


@small
@every_algo
def test_too_few_allowed_rows_in_hand(line, algo):
    """The first query's whole neighbourhood is masked."""
    Q, mask = line.X[[20, 180]] + 0.25, np.arange(200) > 170
    with pytest.raises(RuntimeError):
        search(line, Q, 3, strict_beam(16, algo=algo), mask)
    check_exact(line, Q, 3, Beam(16, 16, algo=algo), mask)
    check_exact(line, Q, 3, Beam(16, 16, algo=algo), mask, hidden=[171, 180])


@small
def test_min_allowed(line):
    """The traversal ends with rows 0 to 31 in hand, of which 8 are allowed."""
    Q, mask, beam = line.X[:1], np.arange(200) % 4 == 1, strict_beam(32, 3)
    check_exact(line, Q, 3, beam._replace(min_allowed=8), mask)
    with pytest.raises(RuntimeError):
        search(line, Q, 3, beam._replace(min_allowed=9), mask)
    check_exact(line, Q, 3, beam._replace(min_allowed=9, falls_back=True), mask)
    line.check_exact(Q, 3, beam._replace(min_allowed=33))  # It counts only with a subset.


@small
@every_algo
def test_min_allowed_spares_a_traversal_with_room_in_hand(build, rng, algo):
    X = make_rows(rng, 60, 6)
    searcher = build(X, edges=np.vstack([ring(6, 3), 6 + ring(54, 3)]), entries=[1])
    beam = strict_beam(20, algo=algo)._replace(min_allowed=10)
    indices = search(searcher, X[[40]], 3, beam, np.arange(60) % 2 == 0)[1]
    assert sorted(indices[0]) == [0, 2, 4]


@small
def test_hidden_rows_with_exactly_k_others_allowed(build, rng):
    X = make_rows(rng, 120, 6)
    searcher, mask = build(X), np.isin(np.arange(120), [3, 50, 51, 90, 119])
    for algo, (k, hidden) in itertools.product(ALGOS, [(5, [7, 52]), (4, [50, 7, 119])]):
        for beam in strict_beam(120, algo=algo), Beam(8, 8, algo=algo):
            check_exact(searcher, X[hidden], k, beam, mask, hidden)
