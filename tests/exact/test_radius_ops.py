"""Radius search.

An answer must be the beginning of the one from `knn`, bit for bit, and the oracle judges that one.
On integer grids, where nothing is rounded, integer arithmetic judges it instead.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpuknn._core.base.types import BadValueError, Metric
from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.exact.cpu import radius, scans
from gpuknn._engines.exact.ops import count_within, knn, prepare_index, rows_within
from tests.helpers import hostile
from tests.helpers.data import options, sample, sample_with_special_rows
from tests.helpers.hostile import CASES, DTYPES, make_data
from tests.helpers.ops import backend_of, download, metric_named, some_small, upload
from tests.helpers.oracle import (
    ALL_METRICS,
    METRICS,
    PRODUCT_METRICS,
    assert_same_bits,
    check_neighbors,
)

small = pytest.mark.small

# The GPU searches narrow rows with a tree, and wide ones with a screen.
narrow_and_wide = pytest.mark.parametrize("width", [2, 19])


@pytest.fixture
def backend(route):
    with backend_of(route) as backend:
        yield backend


class Rows:
    """Prepared rows, with answers on the host."""

    def __init__(self, backend, X, metric="euclidean"):
        self.backend, self.X, self.metric = backend, X, metric
        self.index = prepare_index(backend, upload(backend, X), metric_named(metric))

    def knn(self, Q, k):
        answer = knn(self.backend, self.index, upload(self.backend, Q), k, "exact")
        return download(self.backend, answer)

    def within(self, Q, radius, first=None):
        starts, *found = rows_within(
            self.backend, self.index, upload(self.backend, Q), radius, first
        )
        distances, indices = download(self.backend, found)
        assert type(starts) is np.ndarray
        assert (starts.shape, starts.dtype, starts[0]) == ((len(Q) + 1,), np.int64, 0)
        assert distances.shape == indices.shape == (starts[-1],)
        assert (distances.dtype, indices.dtype) == (Q.dtype, np.int64)
        return np.diff(starts), distances, indices

    def count(self, Q, radius):
        counts = count_within(self.backend, self.index, upload(self.backend, Q), radius)
        assert type(counts) is np.ndarray
        return counts

    def radius_for(self, Q, k):
        """A distance that occurs, and within which a usual query has ``k`` rows."""
        return float(np.sort(self.knn(Q, k)[0][:, -1])[len(Q) // 2])

    def check(self, Q, radius, first=None):
        """Assert that both operations are right, and return how many rows each query finds."""
        counts, *found = self.within(Q, radius, first)
        k = min(len(self.X), int(counts.max()) + 2)
        distances, indices = self.knn(Q, k)
        check_neighbors((distances, indices), Q, self.X, k, self.metric, **options(self.metric))
        with np.errstate(over="ignore"):
            inside = distances <= Q.dtype.type(radius)
        if first is None:
            assert_array_equal(self.count(Q, radius), inside.sum(axis=1), "count_within")
        else:
            inside &= indices != first + np.arange(len(Q))[:, None]
        assert_array_equal(counts, inside.sum(axis=1), "within")
        assert_same_bits(found, (distances[inside], indices[inside]))
        return counts

    def check_on_grid(self, Q, square):
        """As `check`, for integer coordinates and the euclidean radius ``sqrt(square)``."""
        squares = cdist(Q, self.X, "sqeuclidean")
        queries, rows = np.nonzero(squares <= square)
        order = np.lexsort((rows, squares[queries, rows], queries))
        counts, distances, indices = self.within(Q, square**0.5)
        assert_array_equal(counts, np.bincount(queries, minlength=len(Q)))
        assert_array_equal(self.count(Q, square**0.5), counts)
        assert_array_equal(indices, rows[order])
        assert_allclose(distances, np.sqrt(squares[queries, rows][order]), rtol=1e-6)
        return counts


@pytest.mark.parametrize("metric, dtype", some_small(itertools.product(ALL_METRICS, DTYPES), 3))
@pytest.mark.parametrize("width", [3, 21])
def test_every_metric(backend, rng, metric, dtype, width):
    Q, X = (sample_with_special_rows(rng, n, width, metric, dtype) for n in (11, 400))
    rows = Rows(backend, X, metric)
    assert rows.check(Q, rows.radius_for(Q, 9)).sum() > 50


@pytest.mark.parametrize(
    "width, dtype", some_small(itertools.product([1, 2, 3, 4, 5, 33, 67], DTYPES), 1)
)
def test_widths(backend, rng, width, dtype):
    Q, X = (rng.normal(size=(n, width)).astype(dtype) for n in (21, 700))
    rows = Rows(backend, X)
    rows.check(Q, rows.radius_for(Q, 12))


@pytest.mark.parametrize("width", [1, 4, 129, 771])
@pytest.mark.parametrize("metric", [*METRICS, "manhattan", "chebyshev"])
@pytest.mark.spread
def test_several_blocks_of_queries(backend, rng, metric, width):
    Q, X = (rng.normal(size=(n, width)).astype("f4") for n in (530 if width < 9 else 140, 600))
    rows = Rows(backend, X, metric)
    rows.check(Q, rows.radius_for(Q, 20))


@small
@narrow_and_wide
@pytest.mark.parametrize("n_rows, n_queries", [(1, 1), (1, 5), (2, 1), (33, 130), (257, 1)])
def test_tiny_shapes(backend, rng, n_rows, n_queries, width):
    Q, X = (rng.normal(size=(n, width)).astype("f4") for n in (n_queries, n_rows))
    rows = Rows(backend, X)
    rows.check(Q, rows.radius_for(Q, -(-n_rows // 2)))


@narrow_and_wide
@pytest.mark.parametrize("metric", some_small([*METRICS, "manhattan"], 2))
def test_float64_queries_on_float32_rows(backend, rng, metric, width):
    """Rounding the queries to float32 would move them by a thousandth of a usual distance."""
    X, Q = (1e4 + rng.normal(size=(n, width)) for n in (500, 12))
    rows = Rows(backend, X.astype("f4"), metric)
    rows.check(Q, rows.radius_for(Q, 10))


def hostile_combinations():
    """Each case under euclidean, narrow and wide, and under two other metrics in turn."""
    others = [*PRODUCT_METRICS[1:], "manhattan"]
    for i, case in enumerate(CASES):
        for j, dtype in enumerate(DTYPES):
            yield case, "euclidean", dtype, 1 + (i + 2 * j) % 4
            yield case, "euclidean", dtype, 20
            yield case, others[(i + j) % len(others)], dtype, 3
            yield case, others[(i + j + 2) % len(others)], dtype, 20


@pytest.mark.parametrize("case, metric, dtype, width", some_small(hostile_combinations(), 13))
def test_hostile_data(backend, case, metric, dtype, width):
    Q, X = make_data(case, 600, width, dtype)
    rows = Rows(backend, X, metric)
    rows.check(Q, rows.radius_for(Q, 10))


@pytest.mark.parametrize(
    "case", [hostile.tight_distant_clusters, hostile.thin_shell, hostile.lattice]
)
@pytest.mark.parametrize("width", [3, 20])
def test_hostile_data_in_many_tiles(backend, case, width):
    Q, X = make_data(case, 20_000, width, "float32")
    rows = Rows(backend, X)
    rows.check(Q, rows.radius_for(Q, 30))


@pytest.mark.parametrize(
    "width, offset, dtype", some_small(itertools.product([2, 3, 4, 7], [0, 10**6], DTYPES), 3)
)
def test_boundary_is_included(backend, rng, width, offset, dtype):
    reach = 12 // width
    X, Q = (offset + rng.integers(-reach, reach + 1, (n, width)).astype(dtype) for n in (600, 14))
    rows = Rows(backend, X)
    counts = rows.check_on_grid(Q, 5)
    just_inside = float(np.nextafter(X.dtype.type(5**0.5), 0))
    assert_array_equal(rows.check(Q, just_inside), rows.check_on_grid(Q, 4))
    assert (counts > rows.count(Q, just_inside)).any()


@small
@narrow_and_wide
def test_radius_is_rounded_to_the_type_of_the_queries(backend, width):
    X = np.zeros((40, width), "f4")
    X[:, 0] = np.arange(40) * np.float32(0.1)  # Which is more than 0.1.
    rows = Rows(backend, X)
    assert rows.check(X[:1], 0.1) == 2
    assert rows.check(X[:1].astype("f8"), 0.1) == 1


@narrow_and_wide
@pytest.mark.parametrize("metric", some_small([*PRODUCT_METRICS, "manhattan", "canberra"], 5))
@pytest.mark.parametrize("radius", [0.0, -0.0, -1e-30, -2.5, -np.inf, 1e300, np.inf])
def test_extreme_radii(backend, rng, radius, metric, width):
    X = sample(rng, 270, width, metric)
    Q = np.vstack([X[[5, 269]], sample(rng, 3, width, metric)])
    counts = Rows(backend, X, metric).check(Q, radius)
    if radius > 1:
        assert (counts == len(X)).all()
    elif metric != "inner_product":
        assert counts[:2].all() if radius == 0 else not counts.any()


@small
@narrow_and_wide
@pytest.mark.parametrize("metric", ["sqeuclidean", "inner_product"])
def test_distances_that_overflow(backend, metric, width):
    Q, X = make_data(hostile.huge_scale, 150, width, "float32")
    rows = Rows(backend, X, metric)
    for limit in (-np.inf, 3e38):
        rows.check(Q[:4], limit)
    assert (rows.check(Q[:4], np.inf) == len(X)).all()


@small
@narrow_and_wide
def test_queries_that_find_nothing(backend, rng, width):
    X = rng.normal(size=(300, width)).astype("f4")
    Q, rows = X[:9].copy(), Rows(backend, X)
    Q[[0, 3, 4, 8]] += 100
    assert_array_equal(np.flatnonzero(rows.check(Q, 0.5) == 0), [0, 3, 4, 8])
    assert not rows.check(Q[[0, 3]], 0.5).any()


@small
@narrow_and_wide
def test_zero_vectors_under_cosine(backend, width):
    Q, X = make_data(hostile.mostly_zero, 200, width, "float32")
    Q = Q[np.argsort(Q.any(axis=1), kind="stable")[[0, -1, 1, -2, -3]]]
    rows, aimless = Rows(backend, X, "cosine"), ~Q.any(axis=1)
    assert 0 < aimless.sum() < len(Q)
    assert not rows.check(Q, 0.999)[aimless].any()
    assert (rows.check(Q, 1.0)[aimless] == len(X)).all()


@narrow_and_wide
@pytest.mark.parametrize("metric", some_small([*METRICS, "manhattan"], 3))
@pytest.mark.parametrize("first, stop", [(0, 20), (283, 300)])
def test_no_row_finds_itself(backend, rng, first, stop, metric, width):
    """It still finds its copies. Under inner product, it may not be within the radius anyway."""
    X = rng.normal(size=(150, width)).astype("f4")[rng.integers(150, size=300)]
    rows, Q = Rows(backend, X, metric), X[first:stop]
    for limit in (rows.radius_for(Q, 8), 0.0, -1.0):
        rows.check(Q, limit, first)
    assert (rows.check(Q[:2], np.inf, first) == len(X) - 1).all()


@narrow_and_wide
def test_all_rows_as_queries(backend, rng, width):
    X = rng.normal(size=(1100, width)).astype("f4")
    rows = Rows(backend, X)
    rows.check(X, rows.radius_for(X[:20], 5), first=0)


def crowded_grid(rng, n_rows, n_crowded, width, n_queries):
    """Rows spread thinly but for one crowd, and queries of which every seventh is in the crowd."""
    X = rng.integers(-60, 61, (n_rows, width))
    X[:n_crowded] = 0
    X[:n_crowded, :2] = rng.integers(-1, 2, (n_crowded, min(2, width)))
    Q = X[rng.integers(n_crowded, n_rows, n_queries)] + (rng.random((n_queries, width)) < 0.1)
    Q[::7] = X[: len(Q[::7])]
    return Q.astype("f4"), rng.permutation(X).astype("f4")


@narrow_and_wide
@pytest.mark.parametrize(
    "n_rows, n_crowded, n_queries",
    [pytest.param(3000, 2200, 9, marks=small), (9000, 5500, 150)],
)
def test_skewed_counts(backend, rng, n_rows, n_crowded, n_queries, width):
    Q, X = crowded_grid(rng, n_rows, n_crowded, width, n_queries)
    counts = Rows(backend, X).check_on_grid(Q, 8)
    assert counts.max() >= n_crowded and np.median(counts) < 20


@pytest.mark.parametrize("width", [1, 3, 24])
def test_skewed_counts_among_many_rows(gpu_route, rng, width):
    Q, X = crowded_grid(rng, 300_000, 25_000, width, 60)
    with backend_of(gpu_route) as backend:
        assert Rows(backend, X).check_on_grid(Q, 8).max() >= 25_000


@small
@narrow_and_wide
@pytest.mark.parametrize(
    "metric, value, kind",
    [("euclidean", np.nan, "nan"), ("cosine", -np.inf, "infinity"), ("hellinger", -1, "negative")],
)
def test_bad_queries(backend, rng, metric, value, kind, width):
    X = sample(rng, 200, width, metric)
    rows, Q = Rows(backend, X, metric), X[:7].copy()
    Q[5, -1] = value
    for search in rows.within, rows.count:
        with pytest.raises(BadValueError, match=kind):
            search(Q, 0.1)
    rows.check(Q[:5], 0.1)


@small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (700, 33)])
def test_check_finite(device, shape, dtype):
    X = np.full(shape, np.finfo(dtype).max, dtype)
    with backend_of(device) as backend:
        backend.check_finite(upload(backend, X))
        for place, value, kind in (
            (-1, np.inf, "infinity"),
            (0, -np.inf, "infinity"),
            (-1, np.nan, "nan"),
        ):
            bad = X.copy()
            bad.flat[place] = value
            with pytest.raises(BadValueError, match=kind):
                backend.check_finite(upload(backend, bad))


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, "manhattan"])
@pytest.mark.parametrize("case", [hostile.lattice, hostile.tight_distant_clusters])
@pytest.mark.spread
def test_cpu_tiles_and_shards(monkeypatch, case, metric):
    monkeypatch.setattr(scans, "_TILE_SCORES", 3000)
    monkeypatch.setattr(scans, "_TILE_DISTANCES", 3000)
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    Q, X = make_data(case, 900, 5, "float32")
    rows = Rows(CpuBackend(3), X, metric)
    limit = rows.radius_for(Q, 10)
    rows.check(Q, limit)
    rows.check(X[500:], limit, first=500)


def test_cpu_screen_is_tightened_for_tight_clusters(monkeypatch):
    """The fastest screen lets a whole cluster through, which is a quarter of all the pairs."""
    measured, measure = [], radius.paired_distances
    monkeypatch.setattr(scans, "_TILE_SCORES", 3000)
    monkeypatch.setattr(
        radius, "paired_distances", lambda *args: measured.append(len(args[2])) or measure(*args)
    )
    Q, X = make_data(hostile.tight_distant_clusters, 4000, 5, "float32")
    assert Rows(CpuBackend(1), X).count(Q, 1.0).sum() <= sum(measured) < len(Q) * len(X) / 50


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("radius", [0.3, 1.2])
def test_by_row_has_the_same_pairs(route, rng, dtype, radius):
    X = rng.random((1500, 5)).astype(dtype)
    with backend_of(route) as backend:
        rows = backend.asarray(X, dtype)
        index = prepare_index(backend, rows, Metric("euclidean"))
        nearest_first, by_row = (
            rows_within(backend, index, rows[:3], radius, 0, order) for order in (False, True)
        )
        assert_array_equal(by_row.starts, nearest_first.starts)
        queries = np.repeat(np.arange(3), np.diff(by_row.starts))
        order = np.lexsort((backend.to_numpy(nearest_first.indices), queries))
        for ours, theirs in zip(by_row[1:], nearest_first[1:], strict=True):
            assert_array_equal(backend.to_numpy(ours), backend.to_numpy(theirs)[order], strict=True)
