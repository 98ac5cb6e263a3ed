"""Searching hand-made graphs within a margin, against a model."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._engines.graph.ops import CONTRASTS
from gpuknn._engines.index.margins import DOUBTFUL, SURE, Margin
from tests.helpers.graph_model import (
    distance_table,
    each_with_each_kind,
    every_algo,
    random_edges,
    rows_and_queries,
    strict_beam,
)
from tests.helpers.margin_model import attempt, beam_search, in_hand, units_of
from tests.helpers.oracle import METRICS

small = pytest.mark.small


@small
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("share_allowed", [1, 0.3])
def test_traversal_takes_the_plain_course(build, rng, metric, share_allowed):
    """Random edges lead a traversal astray, so where it ends depends on every step."""
    (X, Q), edges = rows_and_queries(rng, 300, 9, metric, n_queries=6), random_edges(rng, 300, 4)
    mask, share = rng.random(len(X)) < share_allowed, 1.0 if metric == "inner_product" else 2.5
    searcher = build(X, metric=metric, edges=edges, entries=[7])
    beam, margin = strict_beam(6, search_width=1), Margin(share, 300, 10)
    _, indices, verdicts, efforts = attempt(
        searcher, Q, 4, beam, margin, mask=None if mask.all() else mask
    )
    for unit, scores, rows, effort in zip(
        units_of(rng, X, Q, metric), distance_table(Q, X, metric), indices, efforts, strict=True
    ):
        held = np.array(beam_search(scores, edges, 7, 4, 6, share, mask, unit))
        assert effort == len(held)
        assert_array_equal(rows, held[mask[held]][:4])
    assert efforts.max() > 6 and (verdicts == SURE).all()


@pytest.mark.parametrize("metric, kind", each_with_each_kind(METRICS))
def test_every_copy_has_about_the_same_margin(build, rng, metric, kind):
    X, Q = rows_and_queries(rng, metric=metric, n_queries=8)
    share, everything = 0.8 if metric == "inner_product" else 2.0, np.ones(len(X), bool)
    searcher, units = build(X, kind, metric), units_of(rng, X, Q, metric)
    efforts = attempt(searcher, Q, 5, strict_beam(5), Margin(share, 400, 10))[3]
    expected = [
        len(in_hand(scores, range(len(X)), 5, 5, share, everything, unit))
        for scores, unit in zip(distance_table(Q, X, metric), units, strict=True)
    ]
    assert np.mean(expected) > 8
    assert efforts.mean() == pytest.approx(np.mean(expected), rel=0.25 if kind == "pq" else 0.1)


@small
@pytest.mark.parametrize(
    "metric, kind", [("euclidean", None), ("euclidean", "int8"), ("cosine", "fp16")]
)
def test_a_margin_goes_by_the_contrast(build, rng, metric, kind):
    X, Q = rows_and_queries(rng, 1000, metric=metric, n_queries=4)
    entries, everything = np.arange(0, len(X), 7), np.ones(len(X), bool)
    searcher = build(X, kind, metric, degree=48, entries=entries)
    away = 30 * np.linalg.svd(X, full_matrices=False)[2][-4:]
    for queries, share in (Q, 8.0), (Q + away, 0.07):
        efforts = attempt(searcher, queries, 5, strict_beam(5), Margin(share, len(X), 10))[3]
        table = distance_table(queries, X, metric)
        contrasts = (np.sort(table)[:, 4] / np.sort(table[:, entries])[:, 21]).clip(*CONTRASTS)
        expected = [
            len(
                in_hand(
                    scores, range(len(X)), 5, 5, share * (contrast / CONTRASTS[1]) ** 3, everything
                )
            )
            for scores, contrast in zip(table, contrasts, strict=True)
        ]
        assert np.mean(expected) > 8
        assert efforts.mean() == pytest.approx(np.mean(expected), rel=0.1)


@small
@every_algo
def test_a_margin_that_outgrows_its_room_is_doubtful(build, rng, algo):
    X, Q = rows_and_queries(rng, n_queries=3)
    searcher, beam = build(X, "int8"), strict_beam(5, algo=algo)
    Q = np.vstack([X[:3], 50 * Q])
    _, indices, verdicts, _ = attempt(searcher, Q, 5, beam, Margin(0.5, 40, 10))
    assert_array_equal(verdicts, [SURE] * 3 + [DOUBTFUL] * 3)
    assert (np.diff(np.sort(indices), axis=1) > 0).all() and indices.min() >= 0
    _, indices, verdicts, _ = attempt(searcher, Q, 5, beam, Margin(0.5, len(X), 10))
    assert_array_equal(verdicts, SURE)
    assert_array_equal(indices[3:], searcher.exact(Q)[1][3:, :5])


@small
def test_only_some_queries_hide_a_row(build, rng):
    X, _ = rows_and_queries(rng)
    hidden = np.array([0, -1, 2, -1])
    indices = attempt(build(X), X[:4], 3, strict_beam(20), Margin(0.5, 80, 20), hidden)[1]
    assert_array_equal((indices == np.arange(4)[:, None]).any(axis=1), hidden < 0)
