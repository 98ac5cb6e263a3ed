"""The CPU backend's tiles, shards and workspace, which data of a test's size would not strain."""

import itertools
import threading
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from gpuknn import NearestNeighbors
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.distances.cpu.paired import paired_distances
from gpuknn._engines.exact.cpu import block as search
from gpuknn._engines.exact.cpu import scans
from gpuknn._engines.kmeans.cpu import labels, sums
from gpuknn._engines.kmeans.cpu.seeding import CpuSeeding
from gpuknn._engines.kmeans.ops import make_partition
from tests.helpers.data import options, sample
from tests.helpers.hostile import CASES, DTYPES, N_QUERIES, make_data
from tests.helpers.oracle import ALL_METRICS, PRODUCT_METRICS, assert_same_bits, check_neighbors

EUCLIDEAN = Metric("euclidean")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", PRODUCT_METRICS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.spread
def test_cutting_up_the_work_changes_no_bit(monkeypatch, case, metric, dtype):
    Q, X = make_data(case, 900, 5, dtype)
    model = NearestNeighbors(n_neighbors=3, metric=metric, device="cpu", n_jobs=2).fit(X)
    distances, indices = model.kneighbors(Q, len(X))
    monkeypatch.setattr(scans, "_TILE_SCORES", N_QUERIES * 97)
    monkeypatch.setattr(search, "_WAITING_PAIRS", 500)
    monkeypatch.setattr(scans, "_PASSING_PAIRS", 200)
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    assert_same_bits(model.kneighbors(Q), (distances[:, :3], indices[:, :3]))
    assert_same_bits(model.kneighbors(Q[:6]), (distances[:6, :3], indices[:6, :3]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_one_query_has_the_bits_that_it_has_in_a_batch(metric):
    for case, dtype in itertools.product(CASES, DTYPES):
        Q, X = make_data(case, 300, 20, dtype)
        model = NearestNeighbors(n_neighbors=3, metric=metric, device="cpu").fit(X)
        distances, indices = model.kneighbors(Q)
        assert_same_bits(model.kneighbors(Q[:1]), (distances[:1], indices[:1]))


@pytest.mark.parametrize("k", [1, 4, 150])
@pytest.mark.parametrize("metric", ALL_METRICS)
def test_every_metric_selects_from_tiles_and_shards_alike(monkeypatch, rng, metric, k):
    Q, X = (np.round(sample(rng, n, 5, metric)) for n in (9, 900))  # Rounded, so that many tie.
    model = NearestNeighbors(metric=metric, device="cpu", n_jobs=3, **options(metric)).fit(X)
    distances, indices = model.kneighbors(Q, len(X))
    monkeypatch.setattr(scans, "_TILE_DISTANCES", len(Q) * 97)
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    assert_same_bits(model.kneighbors(Q, k), (distances[:, :k], indices[:, :k]))


@pytest.mark.parametrize("n_threads", [1, 2, 7, 64])
@pytest.mark.parametrize("n_queries", [1, 5, 129, 100_000])
@pytest.mark.parametrize("n_rows, k", [(1, 1), (3000, 3000), (10**6, 10), (10**6, 10**6)])
def test_split_covers_everything_once(n_rows, k, n_queries, n_threads):
    blocks, shards, n_workers = parallel.split_search(
        n_queries, n_rows, 128, k, EUCLIDEAN, n_threads
    )
    for parts, length, shortest in ((blocks, n_queries, 1), (shards, n_rows, k)):
        assert [0] + [part.stop for part in parts] == [part.start for part in parts] + [length]
        assert min(part.stop - part.start for part in parts) >= shortest
    assert n_workers <= n_threads


@pytest.mark.parametrize("row", [0, 99])
def test_threads_copy_and_check_every_row(monkeypatch, rng, row):
    monkeypatch.setattr(parallel, "_MIN_WORK_PER_THREAD", 1)
    X = np.asfortranarray(rng.normal(size=(100, 4)))
    model = NearestNeighbors(device="cpu", n_jobs=3).fit(X)
    check_neighbors(model.kneighbors(X), X, X, 5)
    X[row, 2] = np.nan
    with pytest.raises(ValueError, match="Input X contains NaN"):
        model.fit(X)


def test_small_search_starts_no_thread():
    assert parallel.split_search(10, 1000, 16, 5, EUCLIDEAN, None).n_workers == 0


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_workspace_is_bounded_when_every_row_ties(rng, metric):
    """From so far away, all 12 million distances round to the same number."""
    X = rng.normal(size=(100_000, 2)).astype(np.float32)
    Q = np.full((120, 2), 1e20, np.float32)
    model = NearestNeighbors(metric=metric, device="cpu", n_jobs=1).fit(X)
    tracemalloc.start()
    try:
        indices = model.kneighbors(Q, return_distance=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (indices == np.arange(5)).all()
    assert peak < 128 * 2**20


def cluster(X, weights, metric, n_threads, n_clusters=6):
    """Seed and take a few steps, and return all that can be seen of it."""
    rng = np.random.default_rng(0)
    partition = make_partition(CpuBackend(n_threads), X, weights, Metric(metric), "exact")
    seeding, chosen = partition.seeding(0), [0]
    chosen.extend(seeding.choose_each(rng.random((n_clusters - 1, 4))))
    del seeding
    partition.place(X[chosen])
    steps = [partition.step() for _ in range(4)]
    totals = partition.variance, partition.inertia()
    return chosen, steps, totals, partition.sums(), partition.centres(), partition.labels()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.spread
def test_threads_change_no_bit_of_kmeans(monkeypatch, rng, case, metric, dtype):
    _, X = make_data(case, 700, 5, dtype)
    weights = rng.random(len(X))
    monkeypatch.setattr(labels, "_TILE_ROWS", 150)
    monkeypatch.setattr(sums, "_CHUNK_ROWS", 90)
    monkeypatch.setattr(sums, "_ROUND_CHUNKS", 5)
    expected = cluster(X, weights, metric, n_threads=1)
    monkeypatch.setattr(parallel, "_WORK_TO_WAKE_A_THREAD", 1)
    np.testing.assert_equal(cluster(X, weights, metric, n_threads=3), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("case", CASES)
def test_seeding_bounds_hide_no_saving(case, metric, dtype):
    """With unknown norms, every candidate is measured on every row."""
    _, X = make_data(case, 400, 5, dtype)
    bounded, unbounded = (labels.FramedRows(X, Metric(metric), 1) for _ in range(2))
    unbounded.norms[:] = np.nan
    first, second = (CpuSeeding(framed, None, 0) for framed in (bounded, unbounded))
    for fractions in np.random.default_rng(0).random((10, 4)):
        np.testing.assert_equal(first.draw(fractions), second.draw(fractions))
        assert first.choose(np.arange(4)) == second.choose(np.arange(4))


@pytest.mark.parametrize("n_rows, width", [(1_000_000, 2), (60_000, 256)])
def test_kmeans_keeps_no_copy_of_the_rows(rng, n_rows, width):
    X = rng.random((n_rows, width), np.float32) + 100
    tracemalloc.start()
    try:
        cluster(X, None, "euclidean", n_threads=1, n_clusters=3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * X.nbytes + 32 * n_rows + 4 * 2**20


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
@pytest.mark.parametrize("width", [3, 37, 4096, 4097, 20_000])
def test_distance_does_not_depend_on_the_other_pairs(rng, width, metric):
    X, ids = rng.normal(size=(8, width)), np.arange(7)
    together = paired_distances(X, X, ids, ids + 1, Metric(metric))
    alone = [paired_distances(X, X, i, i + 1, Metric(metric))[0] for i in ids[:, None]]
    assert together.tolist() == alone


@pytest.mark.parametrize("metric", PRODUCT_METRICS)
def test_distance_does_not_depend_on_how_the_rows_are_stored(rng, metric):
    X, ids = rng.integers(-99, 99, (50, 37)).astype(np.float64), rng.integers(50, size=(2, 300))
    X[3] = 0
    expected = paired_distances(X / 7, X, *ids, Metric(metric))
    for rows in (*map(X.astype, ("f4", "f2", "i1")), np.asfortranarray(X)):
        assert paired_distances(X / 7, rows, *ids, Metric(metric)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("row", [-1, 4])
def test_a_pair_out_of_range_is_refused(row):
    with pytest.raises(IndexError):
        paired_distances(np.eye(4), np.eye(4), np.array([0]), np.array([row]), EUCLIDEAN)


def test_blas_gets_its_threads_back_after_nested_spells():
    def threads():
        return {each["num_threads"] for each in parallel._blas().info()}

    with threadpool_limits(2, "blas"):
        before = threads()
        for _ in range(2):
            with parallel.single_threaded_blas:
                with parallel.single_threaded_blas:
                    pass
                assert threads() <= {1}
            assert threads() == before


def test_workers_report_an_error_from_another_thread():
    caller, both_inside = threading.current_thread(), threading.Barrier(2, timeout=60)

    def task(_):
        both_inside.wait()
        if threading.current_thread() is not caller:
            raise IndexError("from the helper")

    with pytest.raises(IndexError, match="from the helper"):
        parallel.Workers(2).map(task, range(2), work=10**12)


def test_threads_end_with_the_partition(rng):
    before = set(threading.enumerate())
    X = rng.random((100_000, 8), np.float32)
    partition = make_partition(CpuBackend(2), X, None, EUCLIDEAN, "exact")
    partition.place(X[:20])
    partition.step()
    (thread,) = set(threading.enumerate()) - before
    del partition
    thread.join(timeout=60)
    assert not thread.is_alive()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_clusters", [3, 40, 300])
def test_sums_follow_moves_among_fewer_or_more_clusters_than_a_chunk_has_rows(
    monkeypatch, rng, n_clusters, weighted
):
    monkeypatch.setattr(sums, "_CHUNK_ROWS", 50)
    monkeypatch.setattr(sums, "_ROUND_VALUES", 1000)
    X = rng.integers(-9, 10, (600, 4)).astype(np.float32)  # Integers add up exactly.
    weights = rng.integers(0, 4, len(X)).astype(float) if weighted else np.ones(len(X))
    clusters = sums.ClusterSums(X, weights if weighted else None, False, parallel.Workers(2))
    current = np.zeros(len(X), np.int32)
    for share in (1, 0.5, 0, 0.01, 1):
        fresh = rng.integers(n_clusters, size=len(X), dtype=np.int32)
        current = np.where(rng.random(len(X)) < share, fresh, current)
        clusters.update(current, n_clusters)
        members = (current == np.arange(n_clusters)[:, None]) * weights
        np.testing.assert_array_equal(clusters.sums(), members @ X)
        np.testing.assert_array_equal(clusters.weights, members.sum(axis=1))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_centres", [3, 8, 16, 37, 128])
def test_each_kind_of_product_labels_rows_as_a_search_does(n_centres, metric):
    """There are rows for whole panels and a part of one."""
    for case in CASES:
        _, X = make_data(case, 2100 if n_centres == 16 else 901, 33, "float32")
        centres = X[:: len(X) // n_centres][:n_centres].copy()
        model = NearestNeighbors(n_neighbors=1, metric=metric, device="cpu").fit(centres)
        found = labels.label_rows(labels.frame_rows(X, Metric(metric), 1), centres)
        np.testing.assert_array_equal(found, model.kneighbors(X)[1][:, 0])
