"""Subsets, exact searches among them, and edits to answers."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import BadValueError
from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.exact.cpu import scans
from gpuknn._engines.exact.ops import drop_own_rows, knn, knn_among, merge_found, prepare_index
from gpuknn._engines.filters.ops import make_subset
from tests.helpers import hostile
from tests.helpers.data import options, sample_with_special_rows
from tests.helpers.hostile import CASES, DTYPES, make_data
from tests.helpers.ops import (
    backend_of,
    device_layouts,
    download,
    layouts,
    mask_of,
    metric_named,
    some_small,
    upload,
)
from tests.helpers.oracle import (
    ALL_METRICS,
    METRICS,
    PRODUCT_METRICS,
    assert_same_bits,
    check_neighbors,
)

small = pytest.mark.small

narrow_and_wide = pytest.mark.parametrize("width", [3, 19])


@pytest.fixture
def backend(route):
    with backend_of(route) as backend:
        yield backend


@pytest.fixture
def any_backend(device):
    """For operations that have one route."""
    with backend_of(device) as backend:
        yield backend


def check_filtered(backend, Q, X, k, mask, metric="euclidean"):
    """Both searches must give the answer for the allowed rows alone, which the oracle judges."""
    measure, numbers = metric_named(metric), np.flatnonzero(mask)
    queries, rows, allowed = upload(backend, Q), upload(backend, X), make_subset(backend, mask)
    alone = prepare_index(backend, upload(backend, X[mask]), measure)
    distances, places = download(backend, knn(backend, alone, queries, k, "exact"))
    check_neighbors((distances, places), Q, X[mask], k, metric, **options(metric))

    on_host = backend.host_empty(X.shape, X.dtype)
    on_host[...] = X
    answers = {
        "knn": knn(backend, prepare_index(backend, rows, measure), queries, k, "exact", allowed),
        "knn_among": knn_among(backend, rows, measure, queries, k, allowed),
        "knn_among, on the host": knn_among(backend, on_host, measure, queries, k, allowed),
    }
    for name, answer in answers.items():
        assert_same_bits(download(backend, answer), (distances, numbers[places]), name)


def normal(rng, n_queries, n_rows, width, dtype="f4"):
    return (rng.normal(size=(n, width)).astype(dtype) for n in (n_queries, n_rows))


def check_members(backend, subset, mask):
    """A subset shows its rows only to a search for them all."""
    assert subset.count == mask.sum()
    if subset.count:
        line = upload(backend, np.arange(len(mask), dtype="f4")[:, None])
        answer = knn_among(backend, line, metric_named("euclidean"), line[:1], subset.count, subset)
        assert_array_equal(backend.to_numpy(answer[1])[0], np.flatnonzero(mask))


@pytest.mark.parametrize("n", [*some_small([1, 31, 32, 33, 1025], 1), 70_001])
def test_subset_sizes(any_backend, rng, n):
    for count in {0, 1, min(n // 2, 300), min(n, 2000)}:
        mask = mask_of(rng, n, count)
        check_members(any_backend, make_subset(any_backend, mask), mask)
    assert make_subset(any_backend, np.ones(n, bool)).count == n


@small
def test_subset_of_any_layout_keeps_no_reference(any_backend, rng):
    mask = mask_of(rng, 333, 40)
    for given in layouts(mask.copy()):
        subset = make_subset(any_backend, given)
        given[:] = True
        check_members(any_backend, subset, mask)
    assert make_subset(any_backend, np.broadcast_to(True, 77)).count == 77


@pytest.mark.gpu
def test_subset_of_a_device_mask(any_backend, rng):
    mask, numbers = mask_of(rng, 5003, 400), rng.integers(5003, size=900)
    for given in device_layouts(mask):
        check_members(any_backend, make_subset(any_backend, given), mask)
        subset = make_subset(any_backend, given, upload(any_backend, numbers))
        check_members(any_backend, subset, mask[numbers])


@small
@pytest.mark.parametrize("n_rows", [1, 70, 900])
def test_subset_by_numbers_and_among_another(any_backend, rng, n_rows):
    """The numbers repeat, and there are fewer or more of them than the mask has places."""
    backend, mask, alive = any_backend, mask_of(rng, 300, 100), rng.random(n_rows) < 0.7
    numbers, among = rng.integers(len(mask), size=n_rows), make_subset(backend, alive)
    places = upload(backend, numbers)
    check_members(backend, make_subset(backend, layouts(mask)[2], places), mask[numbers])
    check_members(backend, make_subset(backend, mask, places, among), mask[numbers] & alive)
    check_members(backend, make_subset(backend, mask[numbers], among=among), mask[numbers] & alive)
    assert make_subset(backend, ~alive, among=among).count == 0
    check_members(backend, among, alive)


@pytest.mark.parametrize("metric, dtype", some_small(itertools.product(ALL_METRICS, DTYPES), 5))
def test_every_metric(backend, rng, metric, dtype):
    Q, X = (sample_with_special_rows(rng, n, 13, metric, dtype) for n in (9, 500))
    mask = rng.random(len(X)) < 0.6
    mask[:3] = False, True, False  # A zero query ties with every row, and takes the first.
    check_filtered(backend, Q, X, 6, mask, metric)


@pytest.mark.parametrize(
    "width, dtype", some_small(itertools.product([1, 2, 3, 4, 5, 67], DTYPES), 3)
)
def test_widths(backend, rng, width, dtype):
    check_filtered(backend, *normal(rng, 7, 700, width, dtype), 5, mask_of(rng, 700, 400))


@narrow_and_wide
@pytest.mark.parametrize(
    "count, k",
    some_small(
        [(1500, 5), (1499, 1), (150, 40), (700, 300), (9, 9), (300, 300), (1, 1), (15, 5)], 2
    ),
)
def test_shares_down_to_one_row(backend, rng, count, k, width):
    check_filtered(backend, *normal(rng, 6, 1500, width), k, mask_of(rng, 1500, count))


@narrow_and_wide
@pytest.mark.parametrize("share", [0.99, 0.5, 0.02, 0.001])
@pytest.mark.parametrize("n_queries", [1, 140])
def test_many_rows(backend, rng, n_queries, share, width):
    Q, X = normal(rng, n_queries, 12_000, width)
    check_filtered(backend, Q, X, 10, mask_of(rng, len(X), int(share * len(X))))


@narrow_and_wide
@pytest.mark.parametrize("metric", some_small([*METRICS, "manhattan"], 3))
@pytest.mark.parametrize("n", [900, 2900])
def test_whole_neighbourhood_is_masked(backend, rng, n, metric, width):
    """A threshold that a masked row had a part in would let no allowed row through."""
    Q, X = normal(rng, 8, n, width)
    near = rng.random(n) < 0.7
    X[near, 0] += 30
    Q[:6, 0] += 30
    check_filtered(backend, Q, X, 7, ~near, metric)


@narrow_and_wide
@pytest.mark.parametrize(
    "places",
    some_small(
        [np.s_[-9:], np.s_[:9], np.s_[5::32], np.s_[255::256], np.s_[1000:1300], np.s_[1::2]], 2
    ),
    ids=str,
)
def test_masks_that_follow_the_row_numbers(backend, rng, places, width):
    mask = np.zeros(2100, bool)
    mask[places] = True
    check_filtered(backend, *normal(rng, 5, len(mask), width), 8, mask)


@narrow_and_wide
@pytest.mark.parametrize("metric", some_small(METRICS, 2))
def test_float64_queries_on_float32_rows(backend, rng, metric, width):
    Q, X = (1e4 + A for A in normal(rng, 8, 500, width, "f8"))
    check_filtered(backend, Q, X.astype("f4"), 5, mask_of(rng, 500, 300), metric)


def hostile_combinations():
    for i, case in enumerate(CASES):
        yield case, "euclidean", DTYPES[i % 2], 1 + i % 4
        yield case, "euclidean", "float32", 20
        yield case, PRODUCT_METRICS[1 + i % 4], DTYPES[i // 4 % 2], 20


@pytest.mark.parametrize("case, metric, dtype, width", some_small(hostile_combinations(), 8))
def test_hostile_data(backend, rng, case, metric, dtype, width):
    Q, X = make_data(case, 900, width, dtype)
    check_filtered(backend, Q, X, 10, mask_of(rng, len(X), 500), metric)


@narrow_and_wide
@pytest.mark.parametrize("n", [pytest.param(1200, marks=small), 20_000])
def test_masked_copies_do_not_crowd_out_allowed_ones(backend, n, width):
    Q, X = make_data(hostile.all_rows_equal, n, width, "float32")
    check_filtered(backend, Q[15:21], X, 4, np.arange(n) % 500 > 100)


@small
@narrow_and_wide
def test_bad_queries(backend, rng, width):
    Q, X = normal(rng, 5, 300, width)
    Q[3, -1] = np.nan
    queries, rows, metric = upload(backend, Q), upload(backend, X), metric_named("euclidean")
    allowed = make_subset(backend, mask_of(rng, len(X), 100))
    with pytest.raises(BadValueError, match="nan"):
        knn(backend, prepare_index(backend, rows, metric), queries, 3, "exact", allowed)
    with pytest.raises(BadValueError, match="nan"):
        knn_among(backend, rows, metric, queries, 3, allowed)


@small
@narrow_and_wide
def test_filter_leaves_the_index_as_it_was(backend, rng, width):
    Q, X = normal(rng, 5, 600, width)
    index, mask = prepare_index(backend, upload(backend, X), metric_named("euclidean")), X[:, 0] > 0
    subsets = make_subset(backend, mask), make_subset(backend, ~mask), None
    first, second = (
        [download(backend, knn(backend, index, upload(backend, Q), 4, "exact", s)) for s in subsets]
        for _ in range(2)
    )
    assert mask[first[0][1]].all() and not mask[first[1][1]].any()
    check_neighbors(first[2], Q, X, 4)
    np.testing.assert_equal(second, first)


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, "manhattan"])
@pytest.mark.parametrize("case", [hostile.duplicates, hostile.tight_distant_clusters])
@pytest.mark.parametrize("n_queries", [2, 36])
def test_cpu_tiles_and_shards(monkeypatch, rng, n_queries, case, metric):
    """The mask runs from full to sparse, so that tiles are read in each of the ways."""
    monkeypatch.setattr(scans, "_TILE_SCORES", n_queries * 60)
    monkeypatch.setattr(scans, "_TILE_DISTANCES", n_queries * 60)
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    Q, X = make_data(case, 1200, 12, "float32")
    mask = rng.random(len(X)) < np.linspace(1.3, 0, len(X))
    check_filtered(CpuBackend(3), Q[:n_queries], X, 3, mask, metric)


@pytest.mark.parametrize("n_queries", [1, 40])
def test_cpu_filter_copies_only_a_tile(rng, n_queries):
    backend, X = CpuBackend(1), rng.random((150_000, 64), np.float32)
    index, allowed = (
        prepare_index(backend, X, metric_named("euclidean")),
        make_subset(backend, X[:, 0] < 0.9),
    )
    tracemalloc.start()
    try:
        knn(backend, index, X[:n_queries], 5, "exact", allowed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 3


def make_answer(rng, n_queries, k, dtype, rows):
    """Sorted answers of distinct ``rows``, with many ties."""
    distances = rng.choice([-np.inf, -2.5, 0, 1, 1.5, 7, np.inf], (n_queries, k)).astype(dtype)
    indices = rng.permuted(np.tile(rows, (n_queries, 1)), axis=1)[:, :k]
    order = np.lexsort((indices, distances))
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


@small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "n_first, n_second, k",
    [(5, 5, 5), (1, 1, 1), (7, 2, 9), (3, 4, 12), (0, 6, 4), (6, 0, 8), (0, 0, 3), (70, 300, 200)],
)
@pytest.mark.parametrize("offset", [1, 2**33])
def test_merge(any_backend, rng, n_first, n_second, k, offset, dtype):
    """An offset of 1 interleaves the rows of the two, so that either may win a tie."""
    backend, rows = any_backend, 2 * np.arange(400)
    first, second = (make_answer(rng, 11, n, dtype, rows) for n in (n_first, n_second))
    expected = np.full((11, k), np.inf, dtype), np.full((11, k), -1)
    for i in range(11):
        entries = [*zip(first[0][i], first[1][i], strict=True)]
        entries += zip(second[0][i], second[1][i] + offset, strict=True)
        for j, entry in enumerate(sorted(entries)[:k]):
            expected[0][i, j], expected[1][i, j] = entry
    sides = [tuple(upload(backend, array) for array in side) for side in (first, second)]
    assert_same_bits(download(backend, merge_found(backend, *sides, offset, k)), expected)
    assert_same_bits(download(backend, sides[1]), second)


@small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [2, 5, 70])
def test_drop_self(any_backend, rng, k, dtype):
    backend, n = any_backend, 150
    distances, indices = make_answer(rng, n, k, dtype, np.arange(2 * k))
    distances[::3], indices[::3] = 0, np.sort(indices[::3])
    for own in 1, rng.integers(2 * k, size=n), np.where(rng.random(n) < 0.5, -1, indices[:, 0]):
        keep = np.ones((n, k), bool)
        for i, row in enumerate(own + np.arange(n) if np.isscalar(own) else own):
            crowded_out = row >= 0 and len(set(distances[i])) == 1
            found = indices[i].tolist()
            keep[i, found.index(row) if row in found else 0 if crowded_out else -1] = False
        answer = drop_own_rows(backend, upload(backend, distances), upload(backend, indices), own)
        expected = distances[keep].reshape(n, -1), indices[keep].reshape(n, -1)
        assert_same_bits(download(backend, answer), expected)


@small
def test_drop_self_from_padded_answers(any_backend):
    backend = any_backend
    distances = np.array([[1, np.inf, np.inf], [0, 2, np.inf]], "f4")
    indices = np.array([[4, -1, -1], [6, 3, -1]])
    answer = drop_own_rows(
        backend, upload(backend, distances), upload(backend, indices), np.array([-1, 6])
    )
    assert [a.tolist() for a in download(backend, answer)] == [
        [[1, np.inf], [2, np.inf]],
        [[4, -1], [3, -1]],
    ]
