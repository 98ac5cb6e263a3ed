"""Searching hand-made graphs: metrics, types and compression."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import BadValueError
from tests.helpers.graph_model import (
    ALGOS,
    connected_edges,
    each_with_each_kind,
    every_algo,
    every_kind,
    every_metric,
    ring,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.oracle import METRICS

small = pytest.mark.small


@small
@every_kind
@every_metric
@every_algo
def test_recall(build, rng, kind, metric, algo):
    X, Q = rows_and_queries(rng, metric=metric)
    assert build(X, kind, metric).recall(Q, 5, strict_beam(40, 16, algo=algo)) >= 0.95


@every_kind
@every_metric
@pytest.mark.parametrize("algo", [*ALGOS, "auto"])
@pytest.mark.spread
def test_recall_in_a_larger_graph(build, rng, kind, metric, algo):
    X, Q = rows_and_queries(rng, 1200, 24, metric, n_queries=70)
    searcher = build(X, kind, metric, degree=32, entries=np.arange(0, 1200, 9))
    assert searcher.recall(Q, 10, strict_beam(64, 32, algo=algo)) >= 0.98
    assert searcher.recall(Q[:5], 100, strict_beam(200, 160, algo=algo)) >= 0.98


@small
@every_kind
@every_metric
def test_traversal_of_every_row_is_exact(build, rng, kind, metric):
    X, Q = rows_and_queries(rng, 150, 11, metric, n_queries=4)
    searcher = build(X, kind, metric, degree=5)
    for k in (1, 7, len(X)):
        searcher.check_exact(Q, k, strict_beam(len(X)))


@pytest.mark.parametrize("width, kind", each_with_each_kind([1, 3, 17, 96, 130, 1000]))
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_widths(build, rng, width, kind, metric):
    X, Q = rows_and_queries(rng, 120, width, metric, n_queries=5)
    searcher = build(X, kind, metric)
    for algo in ALGOS:
        assert searcher.recall(Q, 5, strict_beam(40, 15, algo=algo)) >= 0.95


@pytest.mark.parametrize("width, kind", each_with_each_kind([3, 17, 96, 130]))
def test_every_feature_is_scored(build, rng, width, kind):
    """A row differs from the others in one feature alone, so it is lost if that is."""
    X = np.vstack([-np.eye(width), np.eye(width)]).astype(np.float32)
    wanted = width + np.unique(np.linspace(0, width - 1, 10, dtype=int))
    searcher = build(X, kind, edges=ring(len(X), 4), parts=width)
    indices = searcher.search(X[wanted], 1, strict_beam(len(X), 3))[1]
    assert_array_equal(indices[:, 0], wanted)


@pytest.mark.parametrize(
    "width, parts",
    [
        pytest.param(13, 13, marks=small),
        pytest.param(21, 11, marks=small),
        pytest.param(19, 5, marks=small),
        pytest.param(35, 9, marks=small),
        (96, 48),
        (128, 64),
        (768, 192),
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_code_layouts(build, rng, width, parts, metric):
    X, Q = rows_and_queries(rng, 250, width, metric, n_queries=6)
    searcher = build(X, "pq", metric, parts=parts)
    assert searcher.recall(Q, 5, strict_beam(60, 12)) >= 0.9


@small
@pytest.mark.parametrize("n_queries", [3, 40])
def test_codes_tell_apart_the_rows_of_tight_and_loose_clusters(build, rng, n_queries):
    """Many queries meet the centres in a product. Each row needs a scale of its own."""
    spreads = np.resize([0.003, 0.3], (200 + n_queries, 1))
    middles = np.resize(rng.normal(size=(2, 16)), (len(spreads), 16))
    X, Q = np.split((middles + spreads * rng.normal(size=middles.shape)).astype(np.float32), [200])
    assert build(X, "pq").recall(Q, 5, strict_beam(len(X), 12)) >= 0.9


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
def test_rotated_space(build, rng, metric, kind):
    X, Q = rows_and_queries(rng, 300, 19, metric)
    assert build(X, kind, metric, rotate=True).recall(Q, 5, strict_beam(40, 16)) >= 0.95


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float64_queries(build, rng, metric, kind, dtype):
    X, Q = rows_and_queries(rng, 200, 17, metric, "float64", n_queries=6)
    assert build(X.astype(dtype), kind, metric).recall(Q, 5, strict_beam(40, 16)) >= 0.95


@pytest.mark.parametrize("case, kind", each_with_each_kind([("f4", 1e5), ("f8", 1e12)]))
def test_rows_far_from_the_origin(build, rng, case, kind):
    dtype, offset = case
    X, Q = (A + offset for A in rows_and_queries(rng, 200, dtype=dtype))
    assert build(X, kind).recall(Q, 5, strict_beam(40, 16)) >= 0.95


@every_kind
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype, power", [("f4", -90), ("f4", 90), ("f8", -700), ("f8", 700)])
def test_rows_whose_squares_are_out_of_range(build, rng, kind, metric, dtype, power):
    X, Q = rows_and_queries(rng, 200, metric=metric, dtype=dtype)
    searcher = build(np.ldexp(X, power), kind, metric, edges=connected_edges(X, 16, metric))
    assert searcher.recall(np.ldexp(Q, power), 5, strict_beam(40, 16)) >= 0.95


@pytest.mark.parametrize("factor, kind", each_with_each_kind([1e-20, 1e20]))
def test_length_of_a_query_does_not_matter_to_inner_product(build, rng, factor, kind):
    X, Q = rows_and_queries(rng, 200, metric="inner_product")
    assert build(X, kind, "inner_product").recall(factor * Q, 5, strict_beam(40, 16)) >= 0.95


@small
@every_kind
def test_zero_rows_are_at_cosine_distance_one(build, rng, kind):
    """They are nearer to a unit query than any unit row is, yet must not crowd those out."""
    X, Q = np.split(rng.normal(size=(206, 64)).astype(np.float32), [200])
    X[::2] = 0
    searcher = build(X, kind, "cosine")
    assert searcher.recall(Q, 3, strict_beam(len(X), 20)) == 1
    searcher.check_exact(Q[:2], len(X), strict_beam(len(X)))


@small
@every_kind
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_zero_query_ties_with_every_row(build, rng, kind, metric):
    X, Q = rows_and_queries(rng, 100, metric=metric, n_queries=3)
    Q[1] = 0
    searcher = build(X, kind, metric)
    for algo in ALGOS:
        assert searcher.recall(Q, 5, strict_beam(40, 16, algo=algo)) == 1


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
@every_algo
def test_queries_must_be_finite(build, rng, metric, kind, algo):
    X, Q = rows_and_queries(rng, 60, 37, metric, n_queries=3)
    searcher, beam = build(X, kind, metric), strict_beam(30, algo=algo)
    for value, name in [(np.nan, "nan"), (-np.inf, "infinity")]:
        bad = Q.copy()
        bad[2, -1] = value
        with pytest.raises(BadValueError, match=name):
            searcher.search(bad, 3, beam)
    assert searcher.recall(Q, 3, beam) == 1
