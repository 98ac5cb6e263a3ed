"""Ctrl-C stops long work and changes nothing. benchmarks/interrupts.py measures how soon."""

import itertools
import pickle
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn._core.base import progress
from gpuknn._core.base.types import Metric
from gpuknn._core.device.cpu import backend, parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._core.rows import pacing
from gpuknn._engines.codes import space

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

GPU, L2 = SimpleNamespace(name="cuda:0"), Metric("euclidean")

CHILD = """
import pickle, signal, sys, time
import numpy as np
import gpuknn
from gpuknn._core.base import progress

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have had it ignored.
gpuknn.set_config(device=sys.argv[1])
X = np.random.default_rng(0).standard_normal((100_000, 64), np.float32)

def interrupted(model, call, stage, lingers=False):
    def clock():
        if [stage] == [each.name for each in progress._thread.call.stages[-1:]]:
            progress._clock = time.monotonic
            print("busy", flush=True)
            time.sleep(100 * lingers)
        return time.monotonic()

    before, progress._clock = (pickle.dumps(model), model.predict(X[:3]).tolist()), clock
    try:
        call()
    except KeyboardInterrupt:
        after = pickle.dumps(model), model.predict(X[:3]).tolist()
        print("unchanged" if after == before else "changed", flush=True)
    else:
        print("finished", flush=True)

kmeans = gpuknn.KMeans(4, random_state=0).fit(X[:100]).set_params(n_init=10**9)
interrupted(kmeans, lambda: kmeans.fit(X[:5000, :32]), "iterating")
index = gpuknn.IVFFlatIndex(n_probes=4, random_state=0).fit(X[:2000])
interrupted(index, lambda: index.add(X[2000:3000]), "encoding", lingers=True)
nearest = gpuknn.NearestNeighbors(n_neighbors=1, metric="canberra", n_jobs=2).fit(X)
queries = np.broadcast_to(X[0], (20_000_000, 64))
interrupted(nearest, lambda: nearest.kneighbors(queries), "searching")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_stops_a_fit_an_add_and_a_query(device):
    command = [sys.executable, "-c", CHILD, device]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        watchdog = threading.Timer(120, child.kill)
        watchdog.start()
        try:
            for call in "fit", "add", "query":
                assert child.stdout.readline() == "busy\n", call
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "unchanged\n", call
            assert child.wait() == 0
        finally:
            watchdog.cancel()
            child.kill()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (gpuknn.KMeans(4, n_init=2), "fit_transform"),
        (gpuknn.MiniBatchKMeans(4, compute_labels=False, max_iter=3), "fit_predict"),
        (gpuknn.LocalOutlierFactor(novelty=True), "fit"),
        (gpuknn.IVFPQIndex(pq_bits=4), "fit_transform"),
        (gpuknn.IVFFlatIndex(), "add"),
        (gpuknn.IVFFlatIndex(), "tune"),
        (gpuknn.CAGRAIndex(graph_degree=8, intermediate_graph_degree=16), "add"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_an_interrupt_at_any_step_changes_nothing(device, rng, model, method, monkeypatch):
    def interrupt_at(step):
        def clock():
            if next(readings) == step:
                raise KeyboardInterrupt
            return 0.0

        readings = itertools.count()
        monkeypatch.setattr(progress, "_clock", clock)
        return readings

    old, new = rng.standard_normal((2, 300, 6), np.float32)
    seed = dict.fromkeys(model.get_params().keys() & {"random_state"}, 0)
    before = pickle.dumps(model.set_params(**seed).fit(old))
    readings = interrupt_at(None)
    getattr(pickle.loads(before), method)(new)
    n_steps = next(readings)
    stopped = 0
    for step in np.linspace(0, n_steps - 1, 8).astype(int):
        twin = pickle.loads(before)
        twin.predict(old[:1])
        state = dict(vars(twin))
        interrupt_at(step)
        try:
            getattr(twin, method)(new)
        except KeyboardInterrupt:  # With threads, a run may read the clock fewer times.
            stopped += 1
            assert vars(twin).keys() == state.keys()
            assert all(vars(twin)[name] is value for name, value in state.items())
            assert not progress._thread.call.stages
        interrupt_at(None)
    assert stopped >= 6


def test_abandoned_tasks_end_at_their_next_checkpoint():
    begun, numbers = threading.Semaphore(0), []

    def endless(number):
        numbers.append(number)
        begun.release()
        for _ in range(6000):
            parallel.checkpoint()
            threading.Event().wait(0.01)
        numbers.append("not stopped")

    with pytest.raises(KeyboardInterrupt), parallel.map_tasks(endless, range(2), 2):
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        raise KeyboardInterrupt
    assert sorted(numbers) == [0, 1]


@pytest.mark.parametrize("n_threads", [1, 2])
def test_large_passes_and_gathers_are_cut_up(rng, n_threads, monkeypatch):
    ranges = parallel.map_row_ranges(lambda rows: rows, (10**6, 100), n_threads)
    assert [part.start for part in ranges] + [10**6] == [0] + [part.stop for part in ranges]
    assert max(part.stop - part.start for part in ranges) * 100 <= 2**24
    monkeypatch.setattr(backend, "_TAKEN_VALUES", 64)
    X, rows = rng.random((100, 5)), rng.integers(100, size=203)
    assert_array_equal(CpuBackend(n_threads).take(X, rows), X[rows])


def test_usual_calls_are_one_batch_on_a_gpu():
    for shape in (10**6, 3), (10**6, 1024), (10**7, 96):
        assert pacing.max_exact_queries(GPU, shape, L2) >= 10_000
    assert pacing.max_exact_queries(GPU, (10**6, 128), Metric("manhattan")) >= 10_000
    assert pacing.max_index_queries(GPU, "lists", 64 * 2500, 960) >= 33_334
    assert pacing.max_index_queries(GPU, "graph", 256 * 64, 960) >= 33_334


@pytest.mark.parametrize("shape", [(10**4, 2), (10**6, 128), (10**6, 4096), (10**8, 96)])
def test_a_batch_is_a_fraction_of_a_second_on_a_gpu(shape):
    values = shape[0] * shape[1]
    assert pacing.max_exact_queries(GPU, shape, L2) * values <= 0.3 * 3e14
    assert pacing.max_exact_queries(GPU, shape, Metric("canberra")) * values <= 0.3 * 1e13
    assert pacing.max_exact_queries(GPU, shape, L2, by_product=False) * values <= 0.3 * 1e13


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_answers_do_not_depend_on_the_bound(device, rng, library, monkeypatch):
    X = rng.standard_normal((300, 12), np.float32)
    xp = pytest.importorskip(library)
    Q, mask = xp.asarray(X[:70] + 0.1), X[:, 0] > -1
    nearest, kmeans = gpuknn.NearestNeighbors().fit(X), gpuknn.KMeans(5, random_state=0).fit(X)
    voter = gpuknn.KNeighborsClassifier().fit(X, mask)
    index = gpuknn.IVFFlatIndex(n_lists=4, n_probes=4, random_state=0).fit(X)

    def answers():
        found = [
            *nearest.kneighbors(Q),
            *nearest.kneighbors(),
            *nearest.kneighbors(Q, filter=mask),
            nearest.radius_neighbors_graph(Q, 3.0, "distance").toarray(),
            *index.kneighbors(Q),
            *index.kneighbors(Q, filter=mask),
            voter.predict_proba(Q),
            kmeans.predict(Q),
            gpuknn.pairwise_distances(Q),
            gpuknn.pairwise_distances(Q, X, "manhattan"),
            *gpuknn.pairwise_distances_argmin_min(Q, X),
        ]
        return [part if isinstance(part, np.ndarray) else part.get() for part in found]

    whole, score = answers(), kmeans.score(Q)
    monkeypatch.setattr(pacing, "_GPU_SECONDS", 0)
    for name in "_CPU_PRODUCT_WORK", "_CPU_PRODUCT_QUERIES", "_CPU_INDEX_QUERIES":
        monkeypatch.setattr(pacing, name, 16)
    for split, expected in zip(answers(), whole, strict=True):
        assert_array_equal(split, expected, strict=True)
    assert_allclose(kmeans.score(Q), score, rtol=1e-6)


def test_a_wide_rotation_is_the_same_from_another_thread(rng, monkeypatch):
    chosen, features = space.choose_space(rng.random((50, 8)) * np.arange(1, 9), L2, 2)
    expected = space.even_rotation(chosen, features, 4)
    monkeypatch.setattr(space, "_MAX_QUICKLY_ROTATED_WIDTH", 4)
    assert_array_equal(space.even_rotation(chosen, features, 4), expected)
