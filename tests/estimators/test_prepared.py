"""A small call that replays a recorded search has the answers and the errors of any other."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuknn
from gpuknn import planning
from gpuknn._core.device.select import select_backend
from gpuknn.neighbors import _prepared
from tests.helpers.approximate import dataset, degrees, make
from tests.helpers.libraries import CuPy, Torch
from tests.helpers.prepared import check_replays, check_same, lanes, only_replays, ordinary, warmed
from tests.helpers.processes import run_python

small = pytest.mark.small

GRAPH = {"itopk_size": 8, "build_algo": "brute_force", "compression": "int8", **degrees(4)}
PARAMS = {
    "NearestNeighbors": {},
    "IVFFlatIndex": {"n_lists": 2, "n_probes": 1},
    "IVFPQIndex": {"n_lists": 2, "n_probes": 1, "pq_bits": 4, "refine_ratio": 2},
    "IVFRaBitQIndex": {"n_lists": 2, "n_probes": 1, "bits": 4, "refine_ratio": 2},
    "CAGRAIndex": GRAPH,
    "persistent": GRAPH | {"search_algo": "persistent"},
}
some_models = pytest.mark.parametrize("name", ["NearestNeighbors", "IVFFlatIndex", "persistent"])


@pytest.fixture
def data(gpu_device, rng):
    return dataset(rng, 60, 6, 6)


def fit(name, X, ids=None, **params):
    kind = getattr(gpuknn, name, gpuknn.CAGRAIndex)
    seed = {} if name == "NearestNeighbors" else {"random_state": 0}
    return kind(3, **seed | PARAMS[name] | params).fit(X, ids=ids)


@small
@pytest.mark.parametrize("name", PARAMS)
@pytest.mark.parametrize("count, metric", [(1, "euclidean"), (2, "cosine")])
def test_answers(data, name, count, metric):
    X, Q = data
    model = fit(name, X, metric=metric)
    check_replays(model, np.split(Q[: 3 * count], 3))
    assert {lane.is_resident for lane in lanes(model)} == {name == "persistent"}


@small
@pytest.mark.parametrize("name", ["NearestNeighbors", "persistent"])
@pytest.mark.parametrize("dtype", ["f2", "f8", "i1"])
def test_queries_of_another_type_and_layout(data, name, dtype):
    X, Q = data
    check_replays(fit(name, X), np.split(np.asfortranarray(Q[:4] * 3, dtype), 2))


@small
@pytest.mark.parametrize(
    "dtype, params",
    [
        ("f4", {"compression": None, "metric": "inner_product"}),
        ("f8", {"compression": None}),
        ("f2", {"compression": "fp16"}),
        ("f4", {"compression": "pq"}),
        ("u1", {"metric": "cosine"}),
        ("u1", {"compression": None, "metric": "bitwise_hamming"}),
    ],
)
def test_a_resident_kernel_walks_every_kind_of_copy(data, dtype, params):
    X, Q = ((20 * part + 100).clip(0, 255).astype(dtype)[:, :5] for part in data)
    model = fit("persistent", X, **params)
    check_replays(model, np.split(Q[:2], 2))
    assert lanes(model)[0].is_resident


@small
def test_tiles_and_queries_on_the_card(data):
    (X, Q), backend = data, select_backend("cuda")
    with planning.override(lists="tiles"):
        model, batches = fit("IVFFlatIndex", X), np.split(Q[:2], 2)
        check_replays(model, batches, lambda q: backend.asarray(q, q.dtype), backend.to_numpy)
    with only_replays(model), pytest.raises(AssertionError):
        model.kneighbors(backend.asarray(Q[:1], Q.dtype))


@small
@some_models
def test_errors(data, name):
    X, Q = data
    model = warmed(fit(name, X), Q[:1])
    for bad, problem in (np.nan, "NaN.*in row 0 of X"), (np.inf, "infinity"):
        with pytest.raises(ValueError, match=problem):
            model.kneighbors(Q[:1] * np.float32(bad))
    for _ in range(_prepared.CALLS_BEFORE_RECORDING + 2):
        with pytest.raises(ValueError, match="X has 5 features"):
            model.kneighbors(Q[:1, :5])
    check_replays(model, np.split(Q[:2], 2))


@small
@some_models
def test_ids_and_updates(data, name):
    X, Q = data
    ids, batches = 7 + 1000 * np.arange(len(X)), np.split(Q[:2], 2)
    model = fit(name, X, ids)
    check_replays(model, batches)
    check_replays(model.remove(model.kneighbors(Q[1:2])[1][0, :2]), batches)
    check_replays(model.add(Q[1:2], ids=[5]), batches)
    assert model.kneighbors(Q[1:2])[1][0, 0] == 5
    with pytest.raises(ValueError, match="NaN"):
        model.kneighbors(Q[:1] * np.float32(np.nan))


@small
def test_parameters_take_effect_however_they_are_set(data):
    X, Q = data
    model = warmed(fit("IVFFlatIndex", X), Q[:1])
    model.n_probes = 0
    with pytest.raises(ValueError, match="n_probes"):
        model.kneighbors(Q[:1])
    exact = gpuknn.NearestNeighbors(3).fit(X)
    warmed(model.set_params(n_probes=1), Q[:1]).set_params(n_probes=2)
    for query in np.split(Q, len(Q)):
        check_same(model.kneighbors(query), exact.kneighbors(query))
    check_same(model.kneighbors(Q[:1], 4), exact.kneighbors(Q[:1], 4))


@small
@pytest.mark.parametrize("name", ["IVFFlatIndex", "CAGRAIndex", "persistent"])
def test_a_query_in_doubt_still_gets_more_effort(gpu_device, rng, name):
    """From far enough away, every list or row is within the margin."""
    X = np.float32(rng.normal(size=(200, 3)))
    model = fit(name, X, **{"n_lists": 64} if name == "IVFFlatIndex" else {})
    effort, easy, hard = model._effort_parameter, X[:1], np.full((1, 3), 1e3, np.float32)
    setattr(model, effort, "auto")
    model._adopt({3: {"margin": 100, effort: 3, "usual": 4}}, None, model._fitted.history)
    warmed(model, easy)
    assert lanes(model)
    with only_replays(model), pytest.raises(AssertionError):
        model.kneighbors(hard)
    check_same(model.kneighbors(hard), ordinary(model, hard))
    with only_replays(model):
        model.kneighbors(easy)


@small
def test_memory_is_bounded_and_goes_with_the_model(data, monkeypatch):
    X, Q = data
    monkeypatch.setattr(_prepared, "MAX_BYTES", 2 * _prepared._MIN_CHARGE)
    monkeypatch.setattr(_prepared, "_PATIENCE", 3)
    model = fit("NearestNeighbors", X)
    for k in 1, 2, 3:
        warmed(model, Q[:1], n_neighbors=k)
    old = [weakref.ref(lane) for lane in lanes(model)]
    assert len(old) == 2
    warmed(warmed(model, Q[:1]), Q[:1])  # The calls that are being made take the others' place.
    (new,) = map(weakref.ref, lanes(model))
    with gpuknn.config_context(memory_limit=1 << 30):
        assert not lanes(warmed(fit("NearestNeighbors", X), Q[:1]))
    gc.disable()
    try:
        del model
        assert not any(lane() for lane in (*old, new))
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def large():
    return dataset(np.random.default_rng(0), 30_000, 40, 400, rank=20)


@pytest.mark.gpu
@pytest.mark.parametrize("library", [CuPy, Torch])
@pytest.mark.parametrize("name", ["NearestNeighbors", "IVFPQIndex", "persistent"])
def test_arrays_that_are_still_being_written(data, library, name):
    (X, Q), library = data, library()
    model, late = fit(name, X), library.put(Q[5:])
    check_replays(model, np.split(Q[:3], 3), library.put, library.get)
    with library.side_stream(), only_replays(model):
        found = [*map(library.get, model.kneighbors(library.late_copy(late)))]
    check_same(found, ordinary(model, Q[5:]))
    warmed(model, library.put(Q[:2]))
    check_same(map(library.get, model.kneighbors(library.put(Q)[::3])), ordinary(model, Q[::3]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["NearestNeighbors", "IVFPQIndex", "CAGRAIndex", "persistent"])
def test_many_threads_beside_other_work(gpu_device, large, name):
    """Synchronising, allocating and freeing all wait for a resident kernel."""
    cupy, (X, Q) = CuPy().cupy, large
    if name == "NearestNeighbors":
        model = gpuknn.NearestNeighbors(10).fit(X)
    else:
        algo = {"search_algo": name} if name == "persistent" else {}
        model = make("CAGRAIndex" if algo else name, **algo).fit(X)
    queries = np.split(Q, len(Q))
    expected = [ordinary(model, query) for query in queries]
    for _ in range(2):
        with ThreadPoolExecutor(12) as pool:
            answers = [pool.submit(model.kneighbors, query) for query in 3 * queries]
            while not answers[-1].done():
                cupy.cuda.Memory(1 << 20)
                cupy.cuda.runtime.deviceSynchronize()
        for answer, theirs in zip(answers, 3 * expected, strict=True):
            check_same(answer.result(), theirs)
    assert 0 < len(lanes(model)) <= (64 if name == "persistent" else 12)


@pytest.mark.gpu
def test_a_resident_kernel_holds_up_neither_a_wait_nor_a_fork_nor_the_exit():
    printed = run_python(
        "import cupy, threading, time\n"
        "X = np.random.default_rng(0).random((2000, 8), np.float32)\n"
        "index = gpuknn.CAGRAIndex(itopk_size=16, search_algo='persistent', device='cuda').fit(X)\n"
        "def ask():\n"
        "    while True: index.kneighbors(X[:1])\n"
        "for _ in range(9): index.kneighbors(X[:1])\n"
        "if not os.fork():\n"
        "    try: index.kneighbors(X[:1])\n"
        "    except RuntimeError: del index; os._exit(7)\n"
        "    os._exit(0)\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))\n"
        "for _ in range(4): threading.Thread(target=ask, daemon=True).start()\n"
        "time.sleep(0.05)\n"
        "start = time.perf_counter()\n"
        "for _ in range(20): cupy.cuda.Memory(1 << 20), cupy.cuda.runtime.deviceSynchronize()\n"
        "print(time.perf_counter() - start < 2)\n"
        "print(index.add(X[:1] + 9).kneighbors(X[:1] + 9)[1][0, 0])"
    )
    assert printed.split() == ["7", "True", "2000"]
