"""Searching hand-made graphs whose rows are narrow numbers or packed bits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.elements import BFLOAT16
from gpuknn._engines.index.margins import Margin
from tests.helpers.graph_model import (
    ALGOS,
    distance_table,
    make_bits,
    random_edges,
    ring,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.margin_model import attempt, beam_search, in_hand, units_of
from tests.helpers.oracle import METRICS

small = pytest.mark.small

BITS = "bitwise_hamming"
THREE_METRICS = ["euclidean", "cosine", "inner_product"]
both_bytes = pytest.mark.parametrize("dtype", ["int8", "uint8"])


def bytes_and_queries(rng, dtype, n, width, n_queries=4):
    """The float64 queries have fractions, and some are beyond the type's range."""
    limits = np.iinfo(dtype)
    X, Q = (30 * A + limits.min + 128 for A in rows_and_queries(rng, n, width, n_queries=n_queries))
    return X.round().clip(limits.min, limits.max).astype(dtype), Q.astype(np.float64)


@small
@both_bytes
@pytest.mark.parametrize(
    "metric, width",
    [*zip(METRICS, [32, 7, 21, 18], strict=True), ("cosine", 16), ("euclidean", 147)],
)
def test_bytes_are_ranked_as_by_their_distances(build, rng, dtype, metric, width):
    """With no spare candidate, the traversal's own order is the answer."""
    X, Q = bytes_and_queries(rng, dtype, 101, width)
    Q = np.vstack([Q.clip(X.min(), X.max()), X[-1:]])
    build(X, None, metric, degree=5).check_exact(Q, 4, strict_beam(len(X), 4))


@both_bytes
@pytest.mark.parametrize("metric", THREE_METRICS)
@pytest.mark.parametrize("factor", [1e-30, -1, pytest.param(3, marks=small), 1e3])
def test_queries_beyond_the_range_of_bytes(build, rng, dtype, metric, factor):
    X, Q = bytes_and_queries(rng, dtype, 100, 20)
    assert build(X, None, metric).recall(factor * Q, 5, strict_beam(len(X), 8)) == 1


@small
@pytest.mark.parametrize("metric", THREE_METRICS)
@pytest.mark.parametrize("low", [0, 254])
def test_bytes_that_hardly_differ(build, rng, metric, low):
    """The rows take two values at an end of the range, and the queries lie between those."""
    X, Q = (rng.random((80, 400)) < 0.3).astype(np.uint8) + low, rng.random((3, 400)) + low
    assert build(X, None, metric).recall(Q, 5, strict_beam(len(X), 7)) == 1


@small
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_zero_bytes(build, rng, metric):
    X, Q = bytes_and_queries(rng, "int8", 60, 9)
    X[::2], Q[0] = 0, 0
    assert build(X, None, metric).recall(Q, 35, strict_beam(len(X), 35)) == 1


@pytest.mark.parametrize("metric", ["euclidean", BITS])
@pytest.mark.parametrize("width", [1, 2, pytest.param(3, marks=small), 16, 17, 96, 130])
def test_every_byte_is_scored(build, metric, width):
    """A row differs from the first in one byte alone. The last ends the array, within a word."""
    X = np.vstack([np.zeros((3, width)), np.diag(1 << np.arange(width) % 8)]).astype(np.uint8)
    wanted = 3 + np.unique(np.linspace(0, width - 1, 10, dtype=int))
    Q = X[wanted] if metric == BITS else X[wanted].astype(np.float64)
    searcher = build(X, None, metric, edges=ring(len(X), 2))
    assert_array_equal(searcher.search(Q, 1, strict_beam(len(X), 1))[1][:, 0], wanted)


@small
@pytest.mark.parametrize("metric", THREE_METRICS)
def test_bytes_have_the_same_margin(build, rng, metric):
    X, Q = bytes_and_queries(rng, "uint8", 200, 20)
    share, everything = 0.8 if metric == "inner_product" else 2.0, np.ones(len(X), bool)
    efforts = attempt(build(X, None, metric), Q, 5, strict_beam(5), Margin(share, 200, 10))[3]
    scores, units = distance_table(Q, X, metric), units_of(rng, X, Q, metric)
    expected = [
        len(in_hand(each, range(len(X)), 5, 5, share, everything, unit))
        for each, unit in zip(scores, units, strict=True)
    ]
    assert np.mean(expected) > 8
    assert efforts == pytest.approx(expected, abs=1)


@small
@pytest.mark.parametrize("width", [1, 5, 16, 147])
def test_bits_tie_by_row(build, rng, width):
    X, Q = np.split(make_bits(rng, 104, width), [101])
    searcher, table = build(X, None, BITS, degree=5), distance_table(Q, X, BITS)
    for algo in ALGOS:
        distances, indices = searcher.search(Q, 6, strict_beam(len(X), 6, algo=algo))
        assert_array_equal(indices, table.argsort(axis=1, kind="stable")[:, :6])
        assert_array_equal(distances, np.sort(table)[:, :6].astype(np.float32), strict=True)


@small
def test_bits_take_the_plain_course(build, rng):
    (X, Q), edges = np.split(make_bits(rng, 204, 12), [200]), random_edges(rng, 200, 4)
    searcher, mask = build(X, None, BITS, edges=edges, entries=[7]), rng.random(len(X)) < 0.7
    beam, margin = strict_beam(6, search_width=1), Margin(0.75, 200, 10)
    _, indices, _, efforts = attempt(searcher, Q, 4, beam, margin, mask=mask)
    for scores, rows, effort in zip(distance_table(Q, X, BITS), indices, efforts, strict=True):
        held = np.array(beam_search(scores, edges, 7, 4, 6, 0.75, mask))
        assert effort == len(held)
        assert_array_equal(rows, held[mask[held]][:4])
    assert efforts.max() > 6


@small
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("kind, size", [(None, 1e-5), (None, 1e3), ("int8", 1)])
def test_rows_of_16_bits(build, rng, dtype, kind, size):
    """The smallest are subnormal in float16."""
    X, Q = (size * A for A in rows_and_queries(rng, 100, 19, n_queries=3))
    beam = strict_beam(len(X), 12 if kind else 4)
    build(X.astype(dtype), kind).check_exact(Q, 4, beam)


@small
@pytest.mark.parametrize("kind", [None, "int8"])
def test_bytes_take_no_copy(build, rng, kind):
    X, _ = bytes_and_queries(rng, "int8", 200, 32)
    assert build(X, kind, entries=[0]).graph.nbytes < X.nbytes / 8
