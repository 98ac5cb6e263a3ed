"""A cluster of two worker processes on loopback, and ways to watch it and to kill its workers."""

import os
import pickle
import sys
import time
from contextlib import contextmanager

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SIZES = (250, 0, 3, 347)

CONFIG = {
    "distributed.worker.multiprocessing-method": "forkserver"
    if sys.platform == "linux"
    else "spawn",
    "distributed.worker.profile.enabled": False,
    # A scheduler that is slow to give up on a dead worker's connection would only delay the tests.
    "distributed.comm.timeouts.connect": "5s",
    # Or the cluster gives up a worker that happens to be down again 15 s after its first death.
    "distributed.deploy.lost-worker-timeout": "1h",
}


@contextmanager
def quick_workers():
    """Importing takes seconds, so the clusters of this block fork their workers after that."""
    with dask.config.set(CONFIG):
        distributed.utils.get_mp_context().set_forkserver_preload(["distributed", "gpuknn.dask"])
        yield


@contextmanager
def two_workers(folder):
    with (
        quick_workers(),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(folder),
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def assert_same_fit(model, expected):
    assert model.n_iter_ == expected.n_iter_
    assert model.cluster_centers_.dtype == expected.cluster_centers_.dtype
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-6, atol=1e-6)
    assert_array_equal(model.labels_.compute(), expected.labels_, strict=True)
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-6)


def assert_same_answers(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def chunked(X, sizes, n_columns=-1):
    return da.from_array(X, chunks=(tuple(sizes), n_columns)[: X.ndim], name=False)


def on_gpu(array):
    cupy = pytest.importorskip("cupy")
    return array.map_blocks(cupy.asarray, meta=cupy.empty((0,) * array.ndim, array.dtype))


def scattered(client, X):
    """Half of the rows on each worker, where nothing can compute them again."""
    client.wait_for_workers(2, timeout=60)
    parts, workers = np.array_split(X, 2), sorted(client.nthreads())
    futures = [
        client.scatter(part, workers=[worker], hash=False)
        for part, worker in zip(parts, workers, strict=True)
    ]
    return da.concatenate(
        [da.from_delayed(f, p.shape, p.dtype) for f, p in zip(futures, parts, strict=True)]
    )


def holders(client, name):
    """Where each result of the tasks of this name is."""
    return {key: sorted(places) for key, places in client.who_has().items() if name in str(key)}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def dying(monkeypatch, client, name, after, marker):
    """Have one worker exit in the middle of a task of this name, once ``after`` have been sent."""
    submit, sent = client.submit, []

    def die_once(task, *arguments):
        try:
            os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return task(*arguments)
        os._exit(1)

    def submit_deadly(task, *arguments, **options):
        if task.__name__ == name:
            sent.append(task)
            if len(sent) == after + 1:
                return submit(die_once, task, *arguments, **options)
        return submit(task, *arguments, **options)

    client.wait_for_workers(2, timeout=60)
    before = set(client.nthreads())
    with monkeypatch.context() as patch:
        patch.setattr(client, "submit", submit_deadly)
        try:
            yield
        finally:
            assert marker.exists()
            wait_until(lambda: before - set(client.nthreads()))


@contextmanager
def traffic(monkeypatch, client):
    """Give a list of each round's (name, bytes sent, bytes received) for the client.

    No worker may fetch anything from another once the first round, which waits for the chunks to
    be loaded, is over.
    """
    submit, gather, rounds, sent, fetched = client.submit, client.gather, [], [], []

    def count_fetched():
        return client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total)

    def counted_submit(task, resident, *arguments, **options):
        if rounds and not fetched:
            fetched.append(count_fetched())
        sent.append((task.__name__, len(pickle.dumps((task, arguments)))))
        return submit(task, resident, *arguments, **options)

    async def counted_gather(futures, **options):
        results = await gather(futures, **options)
        rounds.append((sent[0][0], sum(size for _, size in sent), len(pickle.dumps(results))))
        sent.clear()
        return results

    with monkeypatch.context() as patch:
        patch.setattr(client, "submit", counted_submit)
        patch.setattr(client, "gather", counted_gather)
        yield rounds
    assert fetched == [count_fetched()]
