"""How gpuknn.dask lives on a cluster: settings, memory, spills and dead workers."""

import gc
import subprocess
import sys
import time

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn.dask import KMeans, ShardedIndex
from gpuknn.dask._cluster import Residents
from tests.helpers.dask_cluster import (
    SIZES,
    assert_same_answers,
    assert_same_fit,
    chunked,
    dying,
    on_gpu,
    scattered,
)


def test_dask_is_optional():
    code = (
        "import sys, gpuknn\n"
        "assert not {'dask', 'distributed'} & set(sys.modules)\n"
        "sys.modules['distributed'] = None\n"
        "import gpuknn.dask\n"
    )
    child = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120
    )
    assert "pip install 'gpuknn[dask]'" in child.stderr.splitlines()[-1]


def test_a_client_is_needed(monkeypatch):
    def no_client():
        raise ValueError("No global client found and no address provided")

    monkeypatch.setattr("distributed.get_client", no_client)
    for model in (KMeans(2), ShardedIndex(gpuknn.NearestNeighbors())):
        with pytest.raises(RuntimeError, match=r"needs a running dask\.distributed\.Client"):
            model.fit(da.ones((9, 2)))


def test_settings_reach_the_workers(X):
    for model in (KMeans(2), ShardedIndex(gpuknn.NearestNeighbors())):
        with gpuknn.config_context(device="cuda:99"), pytest.raises(RuntimeError, match="cuda:99"):
            model.fit(chunked(X, SIZES))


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


# Dead workers. Their nannies start new ones.


def test_a_fit_survives_a_dead_worker(X, client, monkeypatch, tmp_path):
    options = {"init": X[:4], "max_iter": 5, "tol": 0}
    with dying(monkeypatch, client, "gpuknn-sums", 7, tmp_path / "died"):
        model = KMeans(4, **options).fit(chunked(X, SIZES))
    assert_same_fit(model, gpuknn.KMeans(4, **options).fit(X))


def test_a_query_survives_a_dead_worker(X, client, monkeypatch, tmp_path):
    """The lost shards are fitted again with the same seed and updated again, or read again."""
    client.wait_for_workers(2, timeout=60)
    index = ShardedIndex(gpuknn.IVFFlatIndex(n_lists=8, n_probes=1)).fit(chunked(X, (100,) * 6))
    index.remove(np.arange(0, 600, 50)).add(X[:200] + 0.5)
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
