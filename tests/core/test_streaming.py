"""Rows that are too large for the GPU, or for ``memory_limit``, and so pass through it."""

import os
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuknn
from gpuknn import KMeans, NearestNeighbors
from gpuknn._core.base.types import HostRows, Metric
from gpuknn._core.device.gpu import runtime, staging
from gpuknn._core.device.select import select_backend
from gpuknn._engines.exact.plan.stream import plan_stream
from gpuknn._engines.kmeans import make_partition
from tests.helpers.approximate import check_answer, dataset, make
from tests.helpers.memory import MIB, limited, mapped, peak_memory
from tests.helpers.oracle import assert_same_bits

small = pytest.mark.small


@pytest.fixture
def passes(gpu_device, monkeypatch):
    """The number of parts in each pass over rows on the host."""
    card, counts = runtime.open_runtime(None), []
    feed = card.feed

    def counted(X, dtype, size):
        counts.append(-(-len(X) // size))
        return feed(X, dtype, size)

    monkeypatch.setattr(card, "feed", counted)
    return counts


def assert_same_clusters(streamed, resident):
    assert_array_equal(streamed.cluster_centers_, resident.cluster_centers_, strict=True)
    assert_array_equal(streamed.labels_, resident.labels_, strict=True)
    assert (streamed.inertia_, streamed.n_iter_) == (resident.inertia_, resident.n_iter_)


@pytest.mark.parametrize("room", [MIB, 100 * MIB, 60 << 30])
@pytest.mark.parametrize("width, itemsize", [(1, 4), (3, 8), (128, 4)])
def test_two_parts_and_the_workspace_fit_the_room(room, width, itemsize):
    size, workspace = plan_stream(10**9, width, itemsize, room)
    assert size >= 256 and workspace > room // 3
    assert 2 * size * width * itemsize + workspace <= room


@small
@pytest.mark.parametrize(
    "metric, dtype", [("euclidean", "f4"), ("cosine", "f8"), ("manhattan", "i2")]
)
def test_exact_search_has_the_same_bits(passes, rng, tmp_path, metric, dtype):
    X = (rng.random((3000, 30)) * 4).astype(dtype)
    X[2000:2100] = X[:100]
    Q, model = X[40:52] + np.ones(1, dtype), NearestNeighbors(7, metric=metric)
    allowed = (np.arange(len(X)) < 3) | (np.arange(len(X)) > 2500)
    radius = float(model.fit(X).kneighbors(Q)[0].mean())

    def answers():
        within = map(np.concatenate, model.radius_neighbors(Q, radius))
        return *model.kneighbors(Q), *model.kneighbors(Q, filter=allowed), *within

    expected = answers()
    with limited():
        model.fit(mapped(tmp_path, X))
        for ours, theirs in zip(answers(), expected, strict=True):
            assert_array_equal(ours, theirs, strict=True)
    assert len(passes) == 5 and min(passes) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("width, k", [(2, 5), (40, 3000), (300, 20)])
def test_rows_as_queries_and_long_answers(gpu_route, rng, width, k):
    X = np.asfortranarray(rng.integers(0, 30, (9000, width)).astype("f2"))
    resident = NearestNeighbors(k).fit(X)
    with limited():
        streamed = NearestNeighbors(k).fit(X)
        assert isinstance(streamed._fitted.vectors, HostRows)
        assert_same_bits(streamed.kneighbors(X[:40]), resident.kneighbors(X[:40]))
    assert_same_bits(streamed.kneighbors(n_neighbors=3), resident.kneighbors(n_neighbors=3))
    graphs = (model.radius_neighbors_graph(radius=1.5) for model in (streamed, resident))
    assert_array_equal(*(graph.indices for graph in graphs))


@small
def test_streamed_rows_come_and_go_and_are_saved(gpu_device, rng, tmp_path):
    X = rng.random((3600, 40), np.float32)

    def changed():
        model = NearestNeighbors().fit(X[:3000]).add(X[3000:3010]).remove(np.arange(0, 3005, 50))
        return model.add(X[3010:]).remove([3599])

    expected = changed().kneighbors(X[::400])
    with limited():
        model = changed()
        model.save(tmp_path / "model")
        for copy in model, pickle.loads(pickle.dumps(model)), gpuknn.load(tmp_path / "model"):
            assert_same_bits(copy.kneighbors(X[::400]), expected)
            assert isinstance(copy._fitted.vectors, HostRows)


@small
@pytest.mark.parametrize(
    "params, dtype, weighted",
    [
        ({}, "f4", False),
        ({"init": "random", "n_init": 2}, "f8", True),
        ({"metric": "cosine"}, "f4", True),
        ({"balanced": True}, "i2", False),
    ],
    ids=str,
)
def test_kmeans_has_the_same_bits(passes, rng, params, dtype, weighted):
    X = (rng.normal(size=(5000, 12)) * 50 + 20).astype(dtype)
    X[:3000, 0] = 0  # A part that says nothing of this feature's scale.
    X[:, 0] //= 40 if dtype == "i2" else 1
    weights = rng.choice([0, 0.5, 3], len(X), p=[0.02, 0.49, 0.49]) if weighted else None
    model = KMeans(4, max_iter=3, random_state=0, **params)
    resident = clone(model).fit(X, sample_weight=weights)
    with limited():
        assert_same_clusters(model.fit(X, sample_weight=weights), resident)
        assert_array_equal(model.predict(X), resident.labels_)
        assert_allclose(model.score(X, sample_weight=weights), -resident.inertia_)
    assert len(passes) > 4 and min(passes) > 1


@small
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_kmeans_refills_an_empty_cluster(passes, rng, metric):
    X = rng.random((5000, 12), np.float32) * 1e-3
    model = KMeans(3, init=np.vstack([X[:2], -X[:1] * 1e3]), max_iter=3, metric=metric)
    resident = clone(model).fit(X)
    with limited():
        assert_same_clusters(model.fit(X), resident)
    assert len(np.unique(model.labels_)) == 3 and passes


@pytest.mark.gpu
def test_kmeans_converges_alike_from_rounds_of_seeding(passes, rng):
    X = dataset(rng, 140_000, 128)[0]
    model = KMeans(40, tol=1e-3, random_state=0)
    resident = clone(model).fit(X)
    with limited(X.nbytes // 4):
        assert_same_clusters(model.fit(X), resident)
    assert 3 < model.n_iter_ < 300 and 6 < len(passes) - model.n_iter_ < 20


@small
@pytest.mark.parametrize("make_model", [NearestNeighbors, KMeans])
def test_a_bad_value_in_the_last_part_changes_nothing(gpu_device, rng, make_model):
    X = rng.random((4000, 30), np.float32)
    model = make_model().fit(X[:20])
    expected, X[-1, -1] = model.predict(X[:9]), np.nan
    with limited(), pytest.raises(ValueError, match="contains NaN"):
        model.fit(X)
    assert_array_equal(model.predict(X[:9]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["KMeans", "NearestNeighbors", "IVFPQIndex"])
@pytest.mark.parametrize("shape", [(400_000, 128), (60_000, 768)], ids=str)
def test_memory_stays_under_a_quarter_of_the_data(gpu_device, rng, tmp_path, name, shape):
    X, Q = dataset(rng, *shape, 3000)
    rows, limit = mapped(tmp_path, X), X.nbytes // 4
    with limited(limit), peak_memory() as peak:
        if name == "KMeans":
            model = KMeans(64, max_iter=3, random_state=0).fit(rows)
            assert_array_equal(model.predict(rows), model.labels_)
        else:
            model = NearestNeighbors(10) if name == "NearestNeighbors" else make(name)
            distances, indices = model.fit(rows).kneighbors(Q)
            check_answer((distances[:200], indices[:200]), Q[:200], X, 10)
    assert limit // 4 < peak[0] <= limit
    assert getattr(model, "store_vectors_", "host") == "host"


@pytest.mark.gpu
def test_rows_larger_than_the_free_memory_need_no_limit(passes, rng):
    cupy = pytest.importorskip("cupy")
    X, Q = dataset(rng, 200_000, 128)
    expected = NearestNeighbors().fit(X).kneighbors(Q)
    resident = KMeans(8, max_iter=3, random_state=0).fit(X)
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=X.nbytes // 2)
    with cupy.cuda.using_allocator(pool.malloc):
        assert_same_bits(NearestNeighbors().fit(X).kneighbors(Q), expected)
        assert_same_clusters(clone(resident).fit(X), resident)
        with pytest.raises(MemoryError, match="CAGRAIndex needs"):
            make("CAGRAIndex").fit(X)
    assert passes


@small
@pytest.mark.parametrize("size", [1, 7, 100, 400])
@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", ">f4", "i8"])
def test_parts_arrive_whole_and_in_order(gpu_device, rng, monkeypatch, size, dtype):
    monkeypatch.setattr(staging, "_PIECE_BYTES", 500)
    monkeypatch.setattr(staging.os, "sched_getaffinity", lambda _: range(5))
    X, backend = rng.integers(-3, 3, (301, 26)).astype(dtype), select_backend("cuda")
    for view in X, X[::-1, 1:], X[::2, ::-3], np.asfortranarray(X), X[:, 3:4]:
        parts = [backend.to_numpy(part) for part in backend.stream(view, np.float32, size)]
        assert_array_equal(np.vstack(parts), view.astype(np.float32), strict=True)


@small
def test_a_pass_that_is_left_stops_its_threads(gpu_device, rng):
    X, backend = rng.random((3000, 20)), select_backend("cuda")
    list(backend.stream(X, X.dtype, 10))
    before = len(os.listdir("/proc/self/task"))
    parts = backend.stream(X, X.dtype, 10)
    assert_array_equal(backend.to_numpy(next(parts)), X[:10])
    assert len(os.listdir("/proc/self/task")) > before
    rows = weakref.ref(X)
    del parts, X
    assert rows() is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, target", [("u1", "f4"), ("f4", "f4"), ("f4", "f8"), ("i8", "i4")])
def test_large_arrays_go_there_and_back(gpu_device, rng, dtype, target):
    X, backend = rng.integers(0, 200, (60_001, 301)).astype(dtype), select_backend("cuda")
    for view in X, np.asfortranarray(X), X[:, 1:], X.reshape(1, -1):
        back = backend.to_numpy(backend.asarray(view, target))
        assert back.dtype == target and np.array_equal(back, view)


@small
def test_streamed_labels_are_read_only_once_their_kernels_have_ended(gpu_device, monkeypatch, rng):
    backend, X, calls = select_backend(gpu_device), rng.random((300, 8), np.float32), []
    native = backend.runtime.native

    def record(name):
        function = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *a, **k: calls.append(name) or function(*a, **k))

    for name in ("update_sums", "copy_bytes", "wait_for"):
        record(name)
    with backend.scope(None):
        partition = make_partition(
            backend, HostRows(X, X.dtype), None, Metric("euclidean"), "exact"
        )
        partition.place(X[:3])
        assert_array_equal(partition.labels()[:3], [0, 1, 2])
    assert "update_sums" in calls and calls[-1] == "wait_for"
