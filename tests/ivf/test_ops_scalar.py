"""Encoding and searching scalar codes, against a float64 model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuknn._engines.codes import Codes, make_coder, project_rows, rows_of
from gpuknn._engines.index import Margin
from gpuknn._engines.ivf.ops import arrange_lists
from tests.helpers.list_model import (
    AWKWARD_SIZES,
    Index,
    decoded,
    make_case,
    mixed,
    points,
    residuals,
)
from tests.helpers.list_model import backend as backend
from tests.helpers.oracle import METRICS

small = pytest.mark.small

# The best quantisers of a normal value with evenly spaced levels leave this share of its variance.
NORMAL_ERRORS = [None, 0.3634, 0.1188, 0.03744, 0.01154, 0.003495, 0.00104, 0.000304, 0.0000877]


def scalar_case(rng, bits, width=40, sizes=(90, 150, 40), **options):
    return make_case(rng, sizes, width, bits=bits, scalar=True, **options)


@pytest.mark.parametrize("width", [pytest.param(w, marks=small) for w in (1, 70)] + [768, 12_300])
def test_mixing_is_a_rotation_that_can_be_undone(backend, rng, width):
    case = scalar_case(rng, 4, width, [5, 4])
    space, X = case.quantiser.space, case.X
    found = backend.to_numpy(project_rows(backend, space, backend.asarray(X, X.dtype)))
    assert_allclose(found, points(space, X), atol=2e-5)
    lengths = np.linalg.norm((X - space.mean) * space.scale, axis=1)
    assert_allclose(np.linalg.norm(found, axis=1), lengths, rtol=1e-5, atol=1e-6)
    assert_allclose(rows_of(space, found), X, atol=1e-4)


@pytest.mark.parametrize("columns", [32, 96, 160, 480, 544, 768])
def test_mixing_spreads_any_one_feature_like_noise(rng, columns):
    images = mixed(rng.choice([-1, 1], (3, columns)), np.eye(columns)) * columns**0.5
    assert 2 < np.power(images, 4).mean() < 3.6
    assert np.square(images).reshape(columns, -1, 32).mean(axis=2).max() < 4


@small
@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_err_little_and_at_right_angles(backend, rng, bits):
    case = scalar_case(rng, bits, 96)
    index = Index(backend, case, vectors=None)
    true = residuals(case.quantiser, case.X, case.labels)
    errors = decoded(case.quantiser, case.X, index.codes) - true
    squares = np.square(true).sum(axis=1)
    assert_allclose(index.codes.norms, squares, rtol=1e-4)
    assert_allclose((errors * true).sum(axis=1) / squares, 0, atol=2e-5)
    centres = case.quantiser.centres[case.labels]
    towards = (errors * centres).sum(axis=1) / np.linalg.norm(centres, axis=1)
    assert towards.std() < errors.std() / 4
    best = NORMAL_ERRORS[bits] / (1 - NORMAL_ERRORS[bits])
    assert (np.square(errors).sum(axis=1) / squares).mean() < 1.04 * best
    codec, space = case.quantiser.codec, case.quantiser.space
    assert_allclose(codec.decode(space, index.codes.codes), errors + true, atol=1e-9)
    # The deviation that the bound takes, for a query 1 away, is about the true one.
    claimed = codec.error_bounds(space, codec.factors(index.codes.codes), 1e6, 1) / 1e6
    assert 0.75 < (errors.std(axis=1) / claimed).mean() < 1.05
    for ours, theirs in zip(index.lists.codes(), index.codes, strict=True):
        assert_array_equal(ours, theirs)


@small
def test_a_row_at_its_centre_has_no_residual(backend, rng):
    case = scalar_case(rng, 3)
    space, _, _, codec = case.quantiser
    rows = backend.asarray(case.X[:3], case.X.dtype)
    centres = backend.to_numpy(project_rows(backend, space, rows))
    codes = make_coder(backend, case.quantiser._replace(centres=centres)).encode(rows)
    assert_array_equal(codec.decode(space, backend.to_numpy(codes.codes)), 0)
    assert_array_equal(backend.to_numpy(codes.norms), 0)


@small
@pytest.mark.parametrize("metric", METRICS)
def test_metrics(backend, rng, metric):
    case = scalar_case(rng, 3, metric=metric)
    index, Q = Index(backend, case), case.queries(rng, 20)
    index.check(Q, 5, 2, None)
    index.check(Q, 5, 2, 15, mask=rng.random(len(case.X)) < 0.5)


@pytest.mark.parametrize(
    "width, bits",
    [pytest.param(20 * bits, bits, marks=small) for bits in range(1, 9)]
    + [
        (1, 8),
        (128, 6),
        (128, 8),
        (300, 2),
        (768, 5),
        (2100, 1),
        pytest.param(8300, 7, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_widths_and_bits(backend, rng, width, bits, metric):
    case = scalar_case(rng, bits, width, [70, 20, 40], metric=metric)
    Index(backend, case, vectors=None).check(case.queries(rng, 5), 12, 2, None)


def test_every_row_of_every_list_is_scored(backend, rng):
    case = scalar_case(rng, 5, 8, AWKWARD_SIZES)
    Index(backend, case).check(case.queries(rng, 20), len(case.X), len(AWKWARD_SIZES), None)


@pytest.mark.parametrize("n_queries", [1, 17, 65, pytest.param(150, marks=small), 300])
def test_queries_on_one_list(backend, rng, n_queries):
    case = scalar_case(rng, 6, 8, [30, 530, 20])
    Index(backend, case).check(case.queries(rng, n_queries, label=1), 3, 1, None)


@pytest.mark.parametrize("width", [pytest.param(40, marks=small), 300])
def test_tight_clusters_far_apart_and_queries_far_away(backend, rng, width):
    case = scalar_case(rng, 7, width)
    shifts = np.float32(3000 * rng.normal(size=(3, width)))
    space, centres = case.quantiser.space, case.quantiser.centres
    centres = np.float32(centres + points(space, shifts + space.mean))
    case = case._replace(
        X=case.X + shifts[case.labels], quantiser=case.quantiser._replace(centres=centres)
    )
    Q = np.vstack([case.queries(rng, 3, label) for label in range(3)] + [1e6 * case.X[:2]])
    Index(backend, case).check(Q, 5, 1, None)


@small
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_the_bound_measures_only_the_candidates_in_doubt(backend, rng, metric):
    """The vectors are swapped for others, in which a row with a poor estimate is the nearest."""
    case = scalar_case(rng, 4, metric=metric)
    index, query = Index(backend, case), case.queries(rng, 1)
    ranked = index.search(query, 100, 3, None)[1][0]
    queries = backend.asarray(query, query.dtype)

    def finds(rank, deviations):
        X = case.X.copy()
        X[ranked[rank]] = query * (100 if metric == "inner_product" else 1)
        coder, vectors = make_coder(backend, case.quantiser), backend.asarray(X, X.dtype)
        lists = arrange_lists(backend, coder, [index.codes], vectors)
        found = lists.attempt(queries, 3, 3, 100, Margin(0.1, 3, 3), 0.0, None, deviations)
        return backend.to_numpy(found.indices)[0, 0] == ranked[rank]

    assert finds(2, 1e-6) and not finds(20, 1e-6)
    assert finds(3, 12.0) and not finds(99, 3.0)
    assert finds(99, 0.0) and finds(99, 1e4)


@small
@pytest.mark.parametrize("bits, scalar", [(0, False), (5, False), (5, True)])
def test_lists_are_filled_a_few_batches_at_a_time(backend, rng, monkeypatch, bits, scalar):
    monkeypatch.setattr("gpuknn._core.device.gpu.call.share_of_limit", lambda *_: 4000)
    case = make_case(rng, [200, 3, 0, 300], bits=bits, scalar=scalar)
    coder, rows = make_coder(backend, case.quantiser), backend.asarray(case.X, case.X.dtype)
    labels = backend.to_numpy(coder.label(rows))
    whole = coder.encode(rows)
    assert_array_equal(labels, backend.to_numpy(whole.labels))
    batches = (coder.encode(rows[i : i + 40], labels[i : i + 40]) for i in range(0, 503, 40))
    choices = [batches, [Codes(*map(backend.to_numpy, whole))]] if bits else [batches]
    for each in choices:
        lists = arrange_lists(backend, coder, each, rows, labels)
        for ours, theirs in zip(lists.encoded(), whole, strict=True):
            assert_array_equal(backend.to_numpy(ours), backend.to_numpy(theirs))
