"""Searching inverted lists, against a float64 model."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import BadValueError
from gpuknn._engines.exact.ops import knn, prepare_index
from tests.helpers.list_model import AWKWARD_SIZES, LAYOUTS, Index, flat_and_coded, make_case
from tests.helpers.list_model import backend as backend
from tests.helpers.oracle import METRICS, assert_same_bits

small = pytest.mark.small

every_metric = pytest.mark.parametrize("metric", METRICS)


def check_both_ways(index, Q, k=5, n_probes=2):
    """With the estimates as the answer, and with candidates to re-rank."""
    index.check(Q, k, n_probes, None)
    index.check(Q, k, n_probes, min(3 * k, len(index.X)))


@small
@every_metric
@flat_and_coded
def test_metrics(backend, rng, metric, bits):
    case = make_case(rng, metric=metric, bits=bits)
    check_both_ways(Index(backend, case), case.queries(rng, 20))


@pytest.mark.parametrize(
    "bits, part_width",
    [
        pytest.param(bits, part_width, marks=[small] if (bits + i) % 2 == 0 else [])
        for bits in range(4, 9)
        for i, part_width in enumerate(LAYOUTS)
    ],
)
def test_every_code_layout(backend, rng, bits, part_width):
    width, parts = LAYOUTS[part_width]
    case = make_case(rng, [70, 35, 130], width, parts, bits)
    assert case.quantiser.space.part_width == part_width
    Index(backend, case, vectors=None).check(case.queries(rng, 9), 12, 2, None)


@pytest.mark.parametrize(
    "width, parts, bits",
    [
        pytest.param(1, 1, 0, marks=small),
        pytest.param(1, 1, 4, marks=small),
        pytest.param(3, 1, 7, marks=small),
        pytest.param(45, 1, 0, marks=small),
        (64, 64, 8),
        (65, 1, 0),
        (100, 1, 6),
        (128, 64, 8),
        (130, 33, 5),
        (257, 257, 7),
        (768, 1, 0),
        (768, 96, 8),
        (960, 240, 8),
        (1000, 500, 4),
        (2100, 1, 0),
        (2100, 525, 8),
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_widths(backend, rng, width, parts, bits, metric):
    case = make_case(rng, [140, 20, 70], width, parts, bits, metric)
    check_both_ways(Index(backend, case), case.queries(rng, 7))


@every_metric
@pytest.mark.parametrize("bits", [0, pytest.param(6, marks=small)])
def test_rotated_space(backend, rng, metric, bits):
    case = make_case(rng, width=19, parts=5, bits=bits, metric=metric, rotate=True)
    Index(backend, case).check(case.queries(rng, 10), 5, 2, None)


@small
@flat_and_coded
def test_awkward_list_sizes(backend, rng, bits):
    case = make_case(rng, AWKWARD_SIZES, 8, 4, bits)
    Q = np.vstack([case.queries(rng, 2, label) for label in np.flatnonzero(AWKWARD_SIZES)])
    index = Index(backend, case)
    index.check(Q, 4, 1, None)
    index.check(Q, 10, len(AWKWARD_SIZES), 25)


@flat_and_coded
def test_every_row_of_every_list_is_scored(backend, rng, bits):
    case = make_case(rng, AWKWARD_SIZES, 8, 4, bits)
    Index(backend, case).check(case.queries(rng, 20), len(case.X), len(AWKWARD_SIZES), None)


@pytest.mark.parametrize(
    "n_queries",
    [pytest.param(n, marks=[small] if n in (1, 150) else []) for n in (1, 15, 17, 128, 150, 700)],
)
@flat_and_coded
def test_queries_on_one_list(backend, rng, n_queries, bits):
    case = make_case(rng, [30, 270, 20], 8, 4, bits)
    Index(backend, case).check(case.queries(rng, n_queries, label=1), 3, 1, None)


@flat_and_coded
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_many_uneven_lists(backend, rng, bits, metric):
    case = make_case(rng, rng.geometric(1 / 8, 300) - 1, bits=bits, metric=metric)
    index, Q = Index(backend, case), case.queries(rng, 40)
    for n_probes in (1, 33, 129, 300):
        check_both_ways(index, Q, 10, n_probes)


@flat_and_coded
def test_long_lists(backend, rng, bits):
    case = make_case(rng, [21_000, 5, 9_000], bits=bits)
    index, Q = Index(backend, case), case.queries(rng, 20)
    check_both_ways(index, Q, 10)
    index.check(Q[:3], 2049, 2, 9_500)


@pytest.mark.parametrize(
    "k",
    [
        pytest.param(k, marks=[small] if k in (1, 33, 400) else [])
        for k in (1, 2, 32, 33, 128, 129, 257, 399, 400)
    ],
)
@flat_and_coded
def test_any_k(backend, rng, k, bits):
    case = make_case(rng, bits=bits)
    index, Q = Index(backend, case), case.queries(rng, 6)
    check_both_ways(index, Q, k)
    index.check(Q, k, 3, k)


@small
@flat_and_coded
def test_more_candidates_than_the_probed_lists_hold(backend, rng, bits):
    case = make_case(rng, bits=bits)
    Index(backend, case).check(case.queries(rng, 10), 30, 1, len(case.X))


@small
@pytest.mark.parametrize("metric, bits", [("euclidean", 8), ("inner_product", 0)])
def test_probes_double_while_the_lists_hold_too_few(backend, rng, metric, bits):
    sizes = [2, 0, 5, 1, 40, 0, 3, 3, 0, 7, 1, 12, 0, 2]
    case = make_case(rng, sizes, bits=bits, metric=metric)
    index, Q = Index(backend, case), case.queries(rng, 25)
    index.check(Q, 12, 1, None)
    index.check(Q, 45, 3, 60)
    index.check(Q[:3], len(case.X), 1, None)


@small
@flat_and_coded
def test_one_row(backend, rng, bits):
    case = make_case(rng, [0, 1, 0], 2, 2, bits)
    check_both_ways(Index(backend, case), rng.normal(size=(4, 2)).astype(np.float32), 1, 1)


@every_metric
@pytest.mark.parametrize(
    "dtype, query_dtype, vectors",
    [
        pytest.param("float32", "float32", "host", marks=small),
        pytest.param("float64", "float64", "device", marks=small),
        ("float32", "float32", "device"),
        ("float32", "float64", "device"),
        ("float64", "float64", "host"),
    ],
)
@flat_and_coded
def test_ranking_every_row_is_an_exact_search(
    backend, rng, metric, bits, dtype, query_dtype, vectors
):
    case = make_case(rng, [50, 20, 60], 13, 4, bits, metric, dtype)
    Q = case.queries(rng, 6).astype(query_dtype)
    exact = prepare_index(backend, backend.asarray(case.X, dtype), case.quantiser.space.metric)
    expected = knn(backend, exact, backend.asarray(Q, query_dtype), 7, "exact")
    result = Index(backend, case, vectors).check(Q, 7, 3, len(case.X))
    assert_same_bits(result, [backend.to_numpy(part) for part in expected])


@pytest.mark.parametrize(
    "dtype, offset, spread",
    [
        pytest.param("float64", 1e12, 1, marks=small),
        ("float64", 1e100, 1e100),
        ("float64", 0, 1e-100),
        ("float32", 1e4, 1),
        ("float32", 0, 1e15),
        ("float32", 0, 1e-15),
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "inner_product"])
@flat_and_coded
def test_any_offset_and_scale(backend, rng, metric, bits, dtype, offset, spread):
    case = make_case(rng, bits=bits, metric=metric, dtype=dtype, offset=offset, spread=spread)
    check_both_ways(Index(backend, case), case.queries(rng, 6))


@pytest.mark.parametrize("n_copies", [pytest.param(700, marks=small), 5000])
@flat_and_coded
def test_copies_come_in_row_order(backend, rng, n_copies, bits):
    case = make_case(rng, [40, n_copies, 60], 8, 4, bits)
    copies = np.flatnonzero(case.labels == 1)
    case.X[copies] = case.X[copies[0]]
    index, Q = Index(backend, case), np.vstack([case.X[copies[:1]], case.queries(rng, 5)])
    for k, n_candidates in [(10, None), (10, 20), (300, 300)]:
        for rows in index.check(Q, k, 3, n_candidates)[1]:
            found = rows[np.isin(rows, copies)]
            assert_array_equal(found, copies[: len(found)])


@small
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
@flat_and_coded
def test_zero_vectors(backend, rng, metric, bits):
    case = make_case(rng, [30, 50, 20], bits=bits, metric=metric)
    Q = case.queries(rng, 8)
    case.X[::9], Q[::3] = 0, 0
    index = Index(backend, case)
    check_both_ways(index, Q)
    distances, _ = index.check(Q, len(case.X), 3, None)
    assert_array_equal(distances[::3], 1 if metric == "cosine" else 0)


@small
def test_estimates_stay_within_the_range_of_cosine(backend, rng):
    case = make_case(rng, [40, 40], 4, 1, 4, "cosine")
    case.quantiser.codebooks[...] *= 16
    distances, _ = Index(backend, case).check(case.queries(rng, 5), 80, 2, None)
    assert distances.max() == 2


@small
@every_metric
@flat_and_coded
def test_queries_of_any_length(backend, rng, metric, bits):
    case = make_case(rng, bits=bits, metric=metric)
    Q = case.queries(rng, 8) * np.float32([1, 30, 1e3, 1e5, 1, 1e9, 1e-9, 1e-20])[:, None]
    check_both_ways(Index(backend, case), Q)


@every_metric
@flat_and_coded
def test_queries_beyond_the_range_of_points(backend, rng, metric, bits):
    case = make_case(rng, bits=bits, metric=metric)
    Q = case.queries(rng, 3) * np.float32([1e15, 1, 1e30])[:, None]
    Index(backend, case).check(Q, 5, 2, 20)


@flat_and_coded
def test_outlying_rows_leave_the_others_alone(backend, rng, bits):
    case = make_case(rng, bits=bits)
    Q = case.queries(rng, 10)
    case.X[:4] *= np.float32([1e2, 1e5, 1e15, 1e30])[:, None]
    check_both_ways(Index(backend, case), Q)


@every_metric
@flat_and_coded
def test_an_answer_does_not_depend_on_the_batch(backend, rng, metric, bits):
    case = make_case(rng, [300, 500, 200], 40, 10, bits, metric)
    index, Q = Index(backend, case), case.queries(rng, 200)
    distances, indices = index.search(Q, 10, 2, None)
    for some in (slice(0, 1), slice(7, 12), slice(None, None, -3)):
        assert_same_bits(index.search(Q[some], 10, 2, None), (distances[some], indices[some]))


@small
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_bad_queries_are_refused(backend, rng, metric):
    case = make_case(rng, [20, 30], metric=metric)
    index, Q = Index(backend, case), case.queries(rng, 3)
    for value, kind, n_candidates in [(np.nan, "nan", None), (-np.inf, "infinity", 10)]:
        bad = Q.copy()
        bad[-1, -1] = value
        with pytest.raises(BadValueError, match=kind):
            index.search(bad, 5, 1, n_candidates)
    index.check(Q, 5, 1, None)
