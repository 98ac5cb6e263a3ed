"""`radius_neighbors` finds exactly the rows that `kneighbors` puts within the radius."""

import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

import gpuknn
from gpuknn import NearestNeighbors, RaggedArray
from gpuknn._core.base import host_memory as _host_memory
from gpuknn._core.device.select import select_backend
from gpuknn._engines.exact import radius as algorithm
from gpuknn._engines.exact.ops import rows_within
from tests.helpers.oracle import ALL_METRICS, check_within


@pytest.fixture
def X(rng):
    return rng.random((300, 7), np.float32)


@pytest.fixture
def Q(rng):
    return rng.random((20, 7), np.float32)


@pytest.fixture
def batches(monkeypatch, device):
    """The number of queries in each search that the backend makes."""
    kind, sizes = type(select_backend(device)), []
    within = rows_within.implementations[kind]

    def counted(backend, index, queries, *args):
        sizes.append(len(queries))
        return within(backend, index, queries, *args)

    monkeypatch.setitem(rows_within.implementations, kind, counted)
    return sizes


@pytest.mark.parametrize("metric", ALL_METRICS)
def test_every_metric_includes_the_boundary(device, X, Q, metric):
    X, Q = (X[:, :2], Q[:, :2]) if metric == "haversine" else (X * (X > 0.3), Q * (Q > 0.3))
    model = NearestNeighbors(metric=metric, p=3).fit(X)
    radius = float(model.kneighbors(Q[:1], 12)[0][0, -1])
    result = model.radius_neighbors(Q, radius)
    check_within(result, model, Q, radius)
    assert result[0][0].max() == radius


@pytest.mark.small
@pytest.mark.parametrize("radius", [0, 0.6, np.inf])
def test_rows_do_not_find_themselves(route, X, radius):
    X = np.concatenate([X[:70], X[:9]])
    model = NearestNeighbors(radius=radius).fit(X)
    check_within(model.radius_neighbors(), model, None, radius)


@pytest.mark.small
def test_results_are_scikit_learns(device, X, Q):
    X, Q = X.astype(np.float64), Q.astype(np.float64)
    ours, theirs = (
        kind(radius=0.6).fit(X) for kind in (NearestNeighbors, neighbors.NearestNeighbors)
    )
    result, expected = (m.radius_neighbors(Q, sort_results=True) for m in (ours, theirs))
    for part, reference in zip(result, expected, strict=True):
        assert (type(part), part.dtype, part.shape) == (np.ndarray, object, (len(Q),))
        assert_allclose(np.concatenate(part), np.concatenate(reference))
    for mode in ("connectivity", "distance"):
        graph, reference = (m.radius_neighbors_graph(Q, mode=mode) for m in (ours, theirs))
        assert type(graph) is type(reference)
        assert_allclose(graph.toarray(), reference.toarray())


@pytest.mark.parametrize("name, count", [("kd_tree", 60), ("ball_tree", 60), ("brute", 250)])
def test_unsorted_rows_come_in_scikit_learns_order(device, X, Q, name, count):
    ours = NearestNeighbors(algorithm=name).fit(X[:count])
    theirs = neighbors.NearestNeighbors(algorithm=name).fit(X[:count])
    for part, reference in zip(ours.radius_neighbors(Q), theirs.radius_neighbors(Q), strict=True):
        assert_allclose(np.concatenate(part), np.concatenate(reference), rtol=1e-5)
    check_within(ours.radius_neighbors(Q, sort_results=True), ours, Q, 1.0, by_row=False)


@pytest.mark.small
def test_nothing_within_the_radius(device, X, Q):
    model = NearestNeighbors(radius=0).fit(X)
    check_within(model.radius_neighbors(Q), model, Q, 0)
    graph = model.radius_neighbors_graph(Q, mode="distance")
    assert (graph.shape, graph.nnz) == ((len(Q), len(X)), 0)


def test_a_radius_for_each_query(device, rng, X, Q):
    model, radii = NearestNeighbors().fit(X), rng.random(len(Q))
    radii[[0, -1]] = 0
    check_within(model.radius_neighbors(Q, radii), model, Q, radii)


def test_float64_queries_after_a_pickle(device, rng, X):
    model, Q = pickle.loads(pickle.dumps(NearestNeighbors().fit(X))), rng.random((9, 7))
    check_within(model.radius_neighbors(Q, 0.7), model, Q, 0.7)


@pytest.mark.parametrize("per_query", [False, True])
def test_batches_change_nothing(batches, monkeypatch, rng, X, per_query):
    monkeypatch.setattr(algorithm, "_SAFE_BYTES", 1000)
    model, radius = NearestNeighbors().fit(X), 1 + rng.random(len(X)) if per_query else 1.4
    with gpuknn.config_context(memory_limit=1 << 20):
        result = model.radius_neighbors(radius=radius)
    assert len(batches) > 1
    check_within(result, model, None, radius)


@pytest.mark.parametrize("per_query", [False, True])
def test_batches_of_indices_alone(batches, monkeypatch, rng, X, per_query):
    monkeypatch.setattr(algorithm, "_SAFE_BYTES", 1000)
    model, radius = NearestNeighbors().fit(X), 1 + rng.random(len(X)) if per_query else 1.4
    with gpuknn.config_context(memory_limit=1 << 20):
        indices = model.radius_neighbors(radius=radius, return_distance=False)
    assert len(batches) > 1
    check_within((model.radius_neighbors(radius=radius)[0], indices), model, None, radius)


def test_distances_that_are_not_wanted_are_not_downloaded(device, monkeypatch, X, Q):
    model, kind, kinds = NearestNeighbors().fit(X), type(select_backend(device)), set()
    to_numpy = kind.to_numpy

    def noted(backend, array, *args):
        kinds.add(array.dtype.kind)
        return to_numpy(backend, array, *args)

    monkeypatch.setattr(kind, "to_numpy", noted)
    model.radius_neighbors(Q, 0.7, return_distance=False)
    model.radius_neighbors_graph(Q, 0.7)
    assert kinds == {"i"}


def test_a_modest_result_is_one_batch(batches, rng):
    X = rng.random((5000, 3), np.float32)
    NearestNeighbors().fit(X).radius_neighbors(X, 0.1)
    assert batches == [len(X)]


@pytest.mark.small
def test_a_short_search_on_a_gpu_is_sampled_only_if_its_result_is_large(
    batches, device, monkeypatch, X
):
    monkeypatch.setattr(algorithm, "_SAFE_BYTES", 50_000)
    samples, sample = [], algorithm._sample
    monkeypatch.setattr(algorithm, "_sample", lambda *args: samples.append(1) or sample(*args))
    model = NearestNeighbors().fit(X)
    for radius, is_large in (0.4, False), (1.4, True):
        batches.clear(), samples.clear()
        check_within(model.radius_neighbors(radius=radius), model, None, radius)
        assert len(samples) == (is_large or device == "cpu")
        assert len(batches) == 1 + (is_large and device != "cpu")


def test_results_are_ordinary_views_that_keep_their_memory(X, Q):
    model = NearestNeighbors(radius=0.5).fit(X)
    distances, indices = model.radius_neighbors(np.vstack([Q, Q + 9]))
    expected = pickle.loads(pickle.dumps(indices))
    assert all(a.flags.writeable and a.flags.c_contiguous and a.flags.aligned for a in distances)
    kept, base = list(indices[1:]), weakref.ref(indices[0].base)
    indices[0][:] = -1
    del indices
    for ours, theirs in zip(kept, expected[1:], strict=True):
        assert_array_equal(ours, theirs, strict=True)
    del kept, ours
    assert base() is None


def test_a_batch_that_does_not_fit_is_halved(device, monkeypatch, X):
    kind = type(select_backend(device))
    within = rows_within.implementations[kind]

    def cramped(backend, index, queries, *args):
        if len(queries) > 100:
            raise MemoryError
        return within(backend, index, queries, *args)

    monkeypatch.setitem(rows_within.implementations, kind, cramped)
    model = NearestNeighbors().fit(X)
    check_within(model.radius_neighbors(), model, None, 1.0)


@pytest.mark.skipif(_host_memory.available_bytes() is None, reason="the memory cannot be measured")
def test_a_result_too_large_is_refused_before_the_search(batches, rng):
    model = NearestNeighbors(radius=2).fit(rng.random((20_000, 2), np.float32))
    queries = np.broadcast_to(np.float32(0.5), (500_000_000, 2))
    with pytest.raises(MemoryError, match=r"take [\d,.]+ GiB, and .* Use a smaller radius"):
        model.radius_neighbors(queries)
    assert batches == []


def test_a_result_that_outgrows_its_estimate_is_refused(batches, monkeypatch, X):
    monkeypatch.setattr(algorithm, "_SAFE_BYTES", 1000)
    monkeypatch.setattr(algorithm, "available_bytes", lambda: 100_000)
    queries = X.repeat(100, axis=0)
    model = NearestNeighbors(radius=0.8).fit(X)
    algorithm._sample(queries, model._settled()[1].index)[:] = 9
    with gpuknn.config_context(memory_limit=1 << 20), pytest.raises(MemoryError, match="GiB"):
        model.radius_neighbors(queries)
    # It stops after the first batch that fits. A GPU halves those that pass the limit.
    assert batches == [batches[0] >> halvings for halvings in range(len(batches))]


def test_available_memory_heeds_a_container(monkeypatch, tmp_path):
    monkeypatch.setattr(_host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(_host_memory, "_CGROUP", tmp_path)
    assert _host_memory.available_bytes() is None
    (tmp_path / "meminfo").write_text("MemFree: 1 kB\nMemAvailable:   8 kB\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert _host_memory.available_bytes() == 8192
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    assert _host_memory.available_bytes() == 4000


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"radius": -1}, r"radius must be a float in the range \[0, inf\]"),
        ({"radius": np.nan}, "radius must be"),
        ({"radius": "far"}, "radius must be"),
        ({"radius": [1, 2]}, "radius has 2 values, but there are 20 queries"),
        ({"sort_results": True, "return_distance": False}, "return_distance must be True"),
        ({"X": np.full((3, 7), np.nan)}, "Input X contains NaN"),
        ({"X": np.ones((3, 2))}, "X has 2 features"),
    ],
)
def test_bad_arguments(device, X, Q, arguments, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(X).radius_neighbors(**{"X": Q} | arguments)


def test_cpu_tensors_give_ragged_tensors(device, X, Q):
    torch = pytest.importorskip("torch")
    model = NearestNeighbors(radius=0.6).fit(X)
    result = model.radius_neighbors(torch.from_numpy(Q))
    assert all(isinstance(part, RaggedArray) and torch.is_tensor(part[0]) for part in result)
    check_within([[row.numpy() for row in part] for part in result], model, Q, 0.6)


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[1:3], np.s_[-2:], np.s_[3:1], np.s_[9:], np.s_[::-2]], ids=str
)
def test_ragged_array_is_a_sequence(key):
    rows = [[0, 1], [], [2], [3, 4, 5]]
    ragged = RaggedArray(np.arange(6), np.array([0, 2, 2, 3, 6]))
    assert ragged.shape == (4,)
    assert [ragged[place].tolist() for place in range(-4, 4)] == rows * 2
    assert len(ragged[key]) == len(rows[key])
    assert [row.tolist() for row in ragged[key]] == rows[key]
    with pytest.raises(IndexError):
        ragged[4]
