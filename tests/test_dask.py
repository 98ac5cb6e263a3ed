"""gpuknn.dask on a real cluster. Starting one is slow, so this whole module shares it."""

import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpuknn

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

from dask_cluster import (  # noqa: E402
    chunked,
    dying,
    holders,
    on_gpu,
    scattered,
    traffic,
    two_workers,
    wait_until,
)
from gpuknn.dask import KMeans, ShardedIndex  # noqa: E402
from gpuknn.dask._cluster import Residents  # noqa: E402

SIZES = (250, 0, 3, 347)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with two_workers(tmp_path_factory.mktemp("dask")) as client:
        yield client


@pytest.fixture
def X(client, device, rng):
    """Overlapping clusters, so that k-means takes several steps."""
    return (rng.normal(size=(600, 6)) + rng.integers(3, size=(600, 1)) * 3).astype(np.float32)


@pytest.fixture
def grid(client, device, rng):
    """Rows with many copies and ties."""
    return rng.integers(4, size=(600, 4)).astype(np.float32)


def assert_same_fit(model, expected):
    assert model.n_iter_ == expected.n_iter_
    assert model.cluster_centers_.dtype == expected.cluster_centers_.dtype
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-6, atol=1e-6)
    assert_array_equal(model.labels_.compute(), expected.labels_, strict=True)
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-6)


def assert_same_answers(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_dask_is_optional():
    code = (
        "import sys, gpuknn\n"
        "assert not {'dask', 'distributed'} & set(sys.modules)\n"
        "sys.modules['distributed'] = None\n"
        "import gpuknn.dask\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert "pip install 'gpuknn[dask]'" in child.stderr.splitlines()[-1]


def test_a_client_is_needed(monkeypatch):
    def no_client():
        raise ValueError("No global client found and no address provided")

    monkeypatch.setattr("distributed.get_client", no_client)
    for model in (KMeans(2), ShardedIndex(gpuknn.NearestNeighbors())):
        with pytest.raises(RuntimeError, match=r"needs a running dask\.distributed\.Client"):
            model.fit(da.ones((9, 2)))


# k-means


@pytest.mark.parametrize(
    ("metric", "dtype", "tol", "weighted"),
    [
        ("euclidean", np.float32, 0, False),
        ("euclidean", np.float64, 3e-3, True),
        ("cosine", np.float32, 1e-2, True),
        ("euclidean", np.int16, 1e-2, False),
    ],
)
def test_kmeans_matches_one_machine(X, rng, device, metric, dtype, tol, weighted):
    X = (X[np.argsort(X[:, 0])] * 10).astype(dtype)  # so that the chunks' means differ
    weights = rng.random(600) * (np.arange(600) // 50 != 5) if weighted else None
    lazy_weights = chunked(weights, (100, 500)) if weighted else None
    options = {"init": X[::150], "tol": tol, "metric": metric}
    expected = gpuknn.KMeans(4, **options).fit(X, sample_weight=weights)
    lazy = chunked(X, SIZES, n_columns=4)
    model = KMeans(4, **options).fit(lazy, sample_weight=lazy_weights)
    assert expected.n_iter_ > 2
    assert_same_fit(model, expected)
    assert model.device_ == expected.device_

    distances = model.transform(lazy)
    assert isinstance(distances, da.Array)
    assert distances.shape == (600, 4)
    assert_array_equal(distances.compute(), model.transform(X), strict=True)
    assert distances.dtype == model.transform(X).dtype
    assert model.score(lazy, sample_weight=weights) == pytest.approx(-model.inertia_)


def test_kmeans_takes_chunks_of_unknown_size(X, rng):
    weights, is_kept = rng.random(600), X[:, 0] > 0
    lazy = chunked(X, SIZES, n_columns=4)
    lazy = lazy[lazy[:, 0] > 0]
    options = {"init": X[:3], "max_iter": 3}
    model = KMeans(3, **options).fit(lazy)
    assert_same_fit(model, gpuknn.KMeans(3, **options).fit(X[is_kept]))
    assert model.labels_.shape == (is_kept.sum(),)
    assert_array_equal(model.predict(lazy).compute(), model.predict(X[is_kept]))
    model.fit(lazy, sample_weight=weights[is_kept])
    assert_same_fit(model, gpuknn.KMeans(3, **options).fit(X[is_kept], None, weights[is_kept]))
    assert np.isnan(lazy.shape[0])


@pytest.mark.parametrize(("n_empty", "max_iter"), [(1, 1), (2, 6), (5, 3)])
def test_kmeans_relocates_empty_clusters(X, rng, n_empty, max_iter):
    weights, start = rng.random(600), np.vstack([X[:2], np.full((n_empty, 6), 1e3)])
    options = {"n_clusters": len(start), "init": start, "max_iter": max_iter}
    expected = gpuknn.KMeans(**options).fit(X, sample_weight=weights)
    model = KMeans(**options).fit(chunked(X, SIZES), sample_weight=weights)
    if n_empty > 2:  # One machine hands out the same rows, in the order of numpy.argpartition.
        model.cluster_centers_ = model.cluster_centers_[model.predict(expected.cluster_centers_)]
        model.labels_ = model.predict(chunked(X, SIZES))
    assert_same_fit(model, expected)


def test_kmeans_with_too_few_distinct_rows(X):
    lazy = chunked(X[np.arange(600) % 3], SIZES)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(5, random_state=0).fit(lazy)
    assert model.inertia_ == 0
    assert model.n_iter_ == 1


def test_seeding_finds_tiny_clusters_and_ignores_weightless_rows(X):
    X[[7, 251, 599]] += np.array([[1e3], [-1e3], [2e3]], np.float32)
    X[300:310], weights = 1e5, np.arange(600) // 10 != 30
    model = KMeans(6, random_state=0, max_iter=2)
    centres = model.fit(chunked(X, SIZES), sample_weight=weights).cluster_centers_
    assert_allclose(centres[model.predict(X[[7, 251, 599]])], X[[7, 251, 599]])
    assert centres.max() < 1e4
    best = gpuknn.KMeans(6, random_state=0, n_init=3).fit(X, sample_weight=weights)
    assert model.inertia_ < 1.05 * best.inertia_
    model.set_params(init="k-means||").fit(chunked(X, SIZES), sample_weight=weights)
    assert_array_equal(model.cluster_centers_, centres)


def test_the_best_of_several_random_starts_is_kept(X):
    options = {"n_clusters": 5, "init": "random", "max_iter": 1, "tol": 0}
    state = np.random.RandomState(0)
    runs = [KMeans(**options, n_init=1, random_state=state).fit(X).inertia_ for _ in range(3)]
    assert min(runs) < runs[0]
    assert KMeans(**options, n_init=3, random_state=0).fit(X).inertia_ == min(runs)


def test_fitted_kmeans_needs_no_cluster(X, client, tmp_path):
    model = KMeans(3, init=X[:3], max_iter=1).fit(chunked(X, SIZES))
    wait_until(lambda: not holders(client, "gpuknn-Chunk"))
    model.save(tmp_path / "model")
    for other in (pickle.loads(pickle.dumps(model)), gpuknn.load(tmp_path / "model")):
        assert_array_equal(other.predict(X), model.labels_.compute())
    assert type(model.to_local()) is gpuknn.KMeans
    assert not hasattr(clone(model), "cluster_centers_")


def test_kmeans_refuses_bad_input_and_stays_as_it_was(X):
    lazy = chunked(X, SIZES)
    with pytest.raises(NotFittedError):
        KMeans().predict(lazy)
    model = KMeans(3, init=X[:3], max_iter=1).fit(lazy)
    before, bad = dict(vars(model)), X.copy()
    bad[251, 1] = np.nan
    for rows, weights, message in [
        (chunked(bad, SIZES), None, "contains NaN"),
        (lazy[:, 0], None, "Expected 2D array"),
        (lazy[:0], None, "0 sample"),
        (lazy[:2], None, "n_samples=2 should be >= n_clusters=3"),
        (lazy[:, :5], None, "does not match the number of features"),
        (lazy, da.zeros(600), "at least one non-zero"),
        (lazy, -da.ones(600), "Negative values"),
        (lazy, da.ones(599), r"sample_weight.shape == \(599,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(rows, sample_weight=weights)
        assert all(value is before[name] for name, value in vars(model).items())
    with pytest.raises(ValueError, match="X has 5 features"):
        model.predict(lazy[:, :5])
    for name, value in [("balanced", True), ("init", np.copy)]:
        with pytest.raises(ValueError, match=f"The '{name}' parameter"):
            KMeans(**{name: value}).fit(lazy)


def test_settings_reach_the_workers(X):
    for model in (KMeans(2), ShardedIndex(gpuknn.NearestNeighbors())):
        with gpuknn.config_context(device="cuda:99"), pytest.raises(RuntimeError, match="cuda:99"):
            model.fit(chunked(X, SIZES))


def test_bytes_of_an_iteration_do_not_grow_with_the_rows(client, device, monkeypatch):
    def measure(n_rows):
        lazy = da.random.default_rng(0).normal(size=(n_rows, 16), chunks=(n_rows // 4, 16))
        start = np.vstack([np.eye(15, 16), np.full(16, 1e3)])  # with a cluster that empties
        with traffic(monkeypatch, client) as rounds:
            KMeans(16, init=start, max_iter=3, tol=0).fit(lazy)
        return rounds

    few, many = measure(2000), measure(100_000)
    assert [name for name, *_ in many].count("gpuknn-sums") == 3
    assert "gpuknn-outliers" in [name for name, *_ in many]
    for (name, *small), (other, *large) in zip(few, many, strict=True):
        assert name == other
        assert_allclose(large, small, atol=16)
        assert max(large) < 4 * (8 * 16 * 17 + 1000)


# Sharded search


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
def test_exact_shards_equal_one_machine(grid, rng, metric):
    estimator = gpuknn.NearestNeighbors(7, metric=metric)
    index = ShardedIndex(estimator).fit(chunked(grid, SIZES, n_columns=3))
    expected = clone(estimator).fit(grid)
    assert index.shard_sizes_ == (250, 3, 347)
    assert index.device_ == expected.device_
    queries = np.vstack([grid[:20], rng.normal(size=(20, 4))])
    for rows, k in [(queries.astype(np.float32), None), (queries, 600), (None, None)]:
        assert_same_answers(index.kneighbors(rows, k), expected.kneighbors(rows, k))


def test_queries_of_every_kind(X, monkeypatch):
    lazy = chunked(X, SIZES)
    index = ShardedIndex(gpuknn.NearestNeighbors(4)).fit(lazy[lazy[:, 0] > 0])
    expected = gpuknn.NearestNeighbors(4).fit(X[X[:, 0] > 0])
    monkeypatch.setattr("gpuknn.dask._sharded._QUERY_BYTES", 200 * 6 * 4)
    assert_same_answers(index.kneighbors(lazy), expected.kneighbors(X))
    assert_array_equal(index.predict(X.tolist()), expected.predict(X.tolist()), strict=True)
    ours, theirs = (model.kneighbors_graph(mode="distance") for model in (index, expected))
    assert ours.shape == theirs.shape
    assert_same_answers((ours.data, ours.indices), (theirs.data, theirs.indices))
    with ThreadPoolExecutor(3) as threads:
        for k, found in enumerate(threads.map(index.kneighbors, [X[:9]] * 3, [1, 2, 3]), 1):
            assert_same_answers(found, expected.kneighbors(X[:9], k))


def test_filters(grid, rng):
    index = ShardedIndex(gpuknn.NearestNeighbors(5)).fit(chunked(grid, SIZES))
    expected, numbers = gpuknn.NearestNeighbors(5).fit(grid), np.arange(600)
    half, few = rng.random(600) < 0.5, np.isin(numbers, [0, 251, 599])
    for mask in (half, few, numbers > 400, numbers < 0):
        found = expected.kneighbors(grid[:30], filter=mask)
        assert_same_answers(index.kneighbors(grid[:30], filter=mask), found)
    for mask, given in [(half, chunked(half, (100, 0, 500))), (few, few)]:
        assert_same_answers(index.kneighbors(filter=given), expected.kneighbors(filter=mask))
    assert index.kneighbors_graph(grid[:30], filter=few).nnz == 90
    for mask in (half[1:], da.ones(599, dtype=bool), numbers, da.ones(600)):
        with pytest.raises(ValueError, match="filter must"):
            index.kneighbors(grid, filter=mask)
    with pytest.raises(ValueError, match="contains NaN"):
        index.kneighbors(np.full((1, 4), np.nan), filter=numbers < 0)


@pytest.mark.parametrize("kind", [gpuknn.IVFFlatIndex, gpuknn.IVFPQIndex, gpuknn.CAGRAIndex])
def test_approximate_shards(X, rng, tmp_path, kind):
    index = ShardedIndex(kind(n_neighbors=5, random_state=0)).fit(chunked(X, SIZES))
    exact = gpuknn.NearestNeighbors(5).fit(X)
    queries = X[:100] + rng.normal(size=(100, 6)).astype(np.float32) / 4
    for rows, mask in [(queries, None), (queries, rng.random(600) < 0.3), (None, None)]:
        distances, indices = index.kneighbors(rows, filter=mask)
        sources = X if rows is None else rows
        assert_allclose(distances, np.linalg.norm(X[indices] - sources[:, None], axis=2), rtol=1e-5)
        assert np.mean(distances <= exact.kneighbors(rows, filter=mask)[0][:, -1:] * 1.00001) > 0.9
        assert mask is None or mask[indices].all()
    index.save(tmp_path)
    loaded = ShardedIndex.load(tmp_path)
    assert loaded.estimator.get_params() == index.estimator.get_params()
    assert loaded.shard_recalls_ == index.shard_recalls_
    assert_same_answers(loaded.kneighbors(queries), index.kneighbors(queries))


def test_search_parameters_need_no_refit(X, tmp_path):
    index = ShardedIndex(gpuknn.IVFFlatIndex(n_lists=16, n_probes=1)).fit(X)
    expected = gpuknn.NearestNeighbors(6).fit(X).kneighbors(X)[1]
    assert (index.kneighbors(X, 6)[1] != expected).mean() > 0.05
    index.set_params(estimator__n_probes=16, estimator__n_neighbors=6).save(tmp_path)
    for model in (index, ShardedIndex.load(tmp_path)):
        assert_array_equal(model.kneighbors(X)[1], expected)
    with pytest.raises(ValueError, match="n_probes"):
        index.set_params(estimator__n_probes=0).kneighbors(X)


def test_a_missed_recall_warns_on_the_client(X):
    estimator = gpuknn.IVFPQIndex(pq_dim=1, pq_bits=4, refine_ratio=None, random_state=0)
    with pytest.warns(UserWarning, match="Some shards cannot reach target_recall"):
        ShardedIndex(estimator).fit(X)


def test_index_refuses_bad_input_and_stays_as_it_was(X):
    lazy, index = chunked(X, SIZES), ShardedIndex(gpuknn.NearestNeighbors())
    with pytest.raises(NotFittedError):
        index.kneighbors(X)
    expected = index.fit(lazy).kneighbors(X)
    for rows, message in [(lazy[:, :2] / 0, "infinity"), (lazy[lazy[:, 0] > 99], "0 sample")]:
        with pytest.raises(ValueError, match=message):
            index.fit(rows)
    assert_same_answers(index.kneighbors(X), expected)
    with pytest.raises(ValueError, match="X has 5 features"):
        index.kneighbors(X[:, :5])
    with pytest.raises(ValueError, match="n_neighbors = 601"):
        index.kneighbors(X, 601)
    with pytest.raises(TypeError, match="Use its save method"):
        pickle.dumps(index)
    with pytest.raises(ValueError, match="must be one of gpuknn's NearestNeighbors"):
        ShardedIndex(gpuknn.KMeans()).fit(lazy)
    with pytest.raises(ValueError, match="no kernel"):
        ShardedIndex(gpuknn.NearestNeighbors(metric="precomputed")).fit(lazy)


def test_only_queries_and_answers_travel(client, device, monkeypatch):
    lazy = da.random.default_rng(0).normal(size=(64_000, 16), chunks=(16_000, 16))
    with traffic(monkeypatch, client) as rounds:
        index = ShardedIndex(gpuknn.NearestNeighbors(10)).fit(lazy)
        index.kneighbors(np.eye(16))
        index.kneighbors(np.eye(16), filter=np.ones(64_000, bool))
    _, (_, sent, received), (_, sent_with_filter, _) = rounds
    assert sent < 4 * (16 * 16 * 8 + 1000)
    assert received < 4 * (16 * 10 * 16 + 500)
    assert sent_with_filter - sent < 64_000 / 8 + 4 * 200
    del index
    gc.collect()
    wait_until(lambda: not holders(client, "gpuknn-fit_shard"))


def test_chunks_and_shards_survive_a_spill(X, client, monkeypatch):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()
        return len(dask_worker.data.slow)

    def submit_after_spill(*arguments, submit=client.submit, **options):
        assert sum(client.run(spill).values()) >= 2
        return submit(*arguments, **options)

    monkeypatch.setattr(client, "submit", submit_after_spill)
    options, lazy = {"init": X[:3], "max_iter": 1, "tol": 0}, chunked(X, (200, 400))
    assert_same_fit(KMeans(3, **options).fit(lazy), gpuknn.KMeans(3, **options).fit(X))
    found = ShardedIndex(gpuknn.NearestNeighbors()).fit(lazy).kneighbors(X)
    assert_same_answers(found, gpuknn.NearestNeighbors().fit(X).kneighbors(X))


def test_an_idle_worker_steals_no_call(client):
    """Slow calls on what looks small are those that Dask is keenest to move."""

    def whereabouts(resident):
        time.sleep(0.2)
        return distributed.get_worker().address

    worker = min(client.nthreads())
    with dask.annotate(workers=[worker]), dask.config.set({"optimization.fuse.active": False}):
        residents = Residents([dask.delayed(str)(number) for number in range(8)], "shard")
    assert residents.call(whereabouts) == [worker] * 8


@pytest.mark.gpu
def test_chunks_and_shards_beyond_the_memory_limit(client, rng):
    X = rng.normal(size=(80_000, 32)).astype(np.float32)
    lazy, options = chunked(X, (30_000, 50_000)), {"init": X[:3], "max_iter": 2}
    with gpuknn.config_context(device="cuda"):
        expected = gpuknn.KMeans(3, **options).fit(X)
        nearest = gpuknn.NearestNeighbors().fit(X).kneighbors(X[:50])
        with gpuknn.config_context(memory_limit=4 << 20):
            assert_same_fit(KMeans(3, **options).fit(lazy), expected)
            found = ShardedIndex(gpuknn.NearestNeighbors()).fit(lazy).kneighbors(X[:50])
    assert_same_answers(found, nearest)


@pytest.mark.gpu
def test_cupy_chunks(client, rng):
    cupy = pytest.importorskip("cupy")
    X = rng.normal(size=(600, 6)).astype(np.float32)
    lazy, options = on_gpu(chunked(X, SIZES)), {"init": X[:3], "max_iter": 3, "device": "cuda"}
    model, expected = KMeans(3, **options).fit(lazy), gpuknn.KMeans(3, **options).fit(X)
    labels = client.gather(client.compute(list(model.labels_.to_delayed())))
    assert_array_equal(np.concatenate([part.get() for part in labels]), expected.labels_)
    estimator = gpuknn.NearestNeighbors(device="cuda")
    found = ShardedIndex(estimator).fit(lazy).kneighbors(cupy.asarray(X))
    assert_same_answers([part.get() for part in found], estimator.fit(X).kneighbors(X))


# Folders


def test_a_save_replaces_the_old_index_only_if_it_succeeds(X, tmp_path, monkeypatch):
    old = ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(X, SIZES))
    new = ShardedIndex(gpuknn.NearestNeighbors()).fit(X[::-1])
    old.save(tmp_path)
    (tmp_path / "notes.txt").touch()
    names = set(os.listdir(tmp_path))

    def full_disk(path):
        assert len(os.listdir(tmp_path)) == len(names) + len(new.shard_sizes_)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("gpuknn.dask._folder.replacing", full_disk)
        with pytest.raises(OSError, match="No space"):
            new.save(tmp_path)
    assert set(os.listdir(tmp_path)) == names
    assert_same_answers(ShardedIndex.load(tmp_path).kneighbors(X), old.kneighbors(X))
    new.save(tmp_path)
    assert set(os.listdir(tmp_path)) & names == {"manifest.json", "notes.txt"}
    loaded = ShardedIndex.load(tmp_path, device="cpu")
    assert loaded.device_ == "cpu"
    assert_array_equal(loaded.predict(X), np.arange(600)[::-1])


def test_a_damaged_folder_is_refused(X, tmp_path):
    good = tmp_path / "good"
    ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(X, (200,) * 3)).save(good)

    def swap(manifest, first, second, _):
        data = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(data)

    def drop_last(manifest, *_):
        fields = json.loads(manifest.read_text())
        del fields["sizes"][-1], fields["digests"][-1]
        manifest.write_text(json.dumps(fields))

    cases = [
        (swap, ValueError, "Shard 0 does not match its checksum"),
        (lambda *files: os.truncate(files[2], 999), ValueError, "Shard 1 does not match"),
        (lambda *files: files[3].unlink(), FileNotFoundError, "Shard 2 is missing"),
        (lambda *files: files[0].unlink(), FileNotFoundError, "has no manifest.json"),
        (lambda *files: files[0].write_text("[1"), ValueError, "is corrupted"),
        (lambda *files: files[0].write_text('{"format": 2}'), ValueError, "newer gpuknn"),
        (drop_last, ValueError, "is corrupted"),
    ]
    for number, (damage, error, message) in enumerate(cases):
        folder = shutil.copytree(good, tmp_path / str(number))
        damage(*sorted(folder.iterdir()))
        with pytest.raises(error, match=message):
            ShardedIndex.load(folder)


# Dead workers. Their nannies start new ones.


def test_a_fit_survives_a_dead_worker(X, client, monkeypatch, tmp_path):
    options = {"init": X[:4], "max_iter": 5, "tol": 0}
    with dying(monkeypatch, client, "gpuknn-sums", 7, tmp_path / "died"):
        model = KMeans(4, **options).fit(chunked(X, SIZES))
    assert_same_fit(model, gpuknn.KMeans(4, **options).fit(X))


def test_a_query_survives_a_dead_worker(X, client, monkeypatch, tmp_path):
    """The lost shards are fitted again with the same seed, or read again."""
    client.wait_for_workers(2, timeout=60)
    index = ShardedIndex(gpuknn.IVFFlatIndex(n_lists=8, n_probes=1)).fit(chunked(X, (100,) * 6))
    index.save(tmp_path / "index")
    loaded, expected = ShardedIndex.load(tmp_path / "index"), index.kneighbors(X)
    with dying(monkeypatch, client, "gpuknn-search", 1, tmp_path / "died"):
        assert_same_answers(index.kneighbors(X), expected)
    assert_same_answers(loaded.kneighbors(X), expected)


def test_losing_scattered_rows_is_an_error(X, client, monkeypatch, tmp_path):
    lazy = scattered(client, X)
    index = ShardedIndex(gpuknn.NearestNeighbors()).fit(lazy)
    other = ShardedIndex(gpuknn.NearestNeighbors()).fit(scattered(client, X))  # which is let go
    gc.collect()
    with (
        pytest.raises(RuntimeError, match="A chunk was lost, and Dask cannot compute it again"),
        dying(monkeypatch, client, "gpuknn-sums", 3, tmp_path / "died"),
    ):
        KMeans(4, init=X[:4], tol=0).fit(lazy)
    for model in (index, other):
        with pytest.raises(RuntimeError, match="A shard was lost"):
            model.kneighbors(X)
