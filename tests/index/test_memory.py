"""Where the approximate indexes take their arrays from, and how much memory they use."""

import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone

import gpuknn
from tests.helpers.approximate import check_answer, dataset, degrees, effort, every_index, make
from tests.helpers.libraries import OnlyArrayInterface, OnlyDLPack, from_cupy, from_torch
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("calibrates_small_k")

MIB = 2**20


@pytest.fixture
def data(rng):
    return dataset(rng, 600, 9, 40)


@pytest.mark.parametrize("pq_dim, bits", [(8, 4), (5, 5)])
def test_codes_alone_take_their_size_and_16_bytes_a_row(device, rng, pq_dim, bits):
    X = dataset(rng, 12_000, 32)[0].copy()
    params = {"n_lists": 16, "n_probes": 2, "pq_dim": pq_dim, "pq_bits": bits}
    index = make("IVFPQIndex", store_vectors=None, **params).fit(X)
    allowed = len(X) * (-(-pq_dim * bits // 8) + 16)
    assert index._fitted.lists.nbytes <= allowed
    assert len(pickle.dumps(index)) <= allowed
    rows = weakref.ref(X)
    del X
    assert rows() is None


@pytest.mark.parametrize(
    "name, width, params",
    [
        ("IVFFlatIndex", 32, {"n_lists": 8, "n_probes": "auto", "target_recall": 0.7}),
        ("IVFPQIndex", 8, {"pq_bits": 4, "store_vectors": "host"}),
        ("IVFPQIndex", 8, {"pq_dim": 4, "pq_bits": 5, "store_vectors": None}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("calibrates_briefly")
def test_streaming_under_a_memory_limit_changes_no_answer(
    device, rng, tmp_path, name, width, params
):
    X, Q = dataset(rng, 15_000, width, 600, dtype="float64")
    np.save(tmp_path / "rows.npy", X)
    index = make(name, **{"n_lists": 40, "n_probes": 2} | params)
    expected = index.fit(X).kneighbors(Q, 60)
    with gpuknn.config_context(memory_limit=2 * MIB):
        assert_same_bits(index.kneighbors(Q, 60), expected)
    # On a GPU, flat lists and their vectors take 4.7 MiB.
    limit = 8 * MIB if (name, device) == ("IVFFlatIndex", "cuda") else 2 * MIB
    with gpuknn.config_context(memory_limit=limit):
        index.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"))
        assert_same_bits(index.kneighbors(Q, 60), expected)


@pytest.mark.parametrize(
    "name, params, limit",
    [
        ("IVFPQIndex", {"n_lists": 40, "pq_bits": 4}, MIB),
        ("CAGRAIndex", {"build_algo": "nn_descent"} | degrees(16), 12 * MIB),
    ],
    ids=["IVFPQIndex", "CAGRAIndex"],
)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_a_memory_limit_that_cuts_the_training_sample_keeps_the_recall(
    device, rng, tmp_path, name, params, limit
):
    X, Q = dataset(rng, 4000 if device == "cpu" else 15_000, 32, 600, dtype="float64")
    np.save(tmp_path / "rows.npy", X)
    # A GPU refuses a graph that does not fit under the limit.
    with gpuknn.config_context(memory_limit=MIB if device == "cpu" else limit):
        index = make(name, **params).fit(np.load(tmp_path / "rows.npy", mmap_mode="r"))
        result = index.kneighbors(Q)
    check_answer(result, Q, X, 10, min_recall=0.94)


def test_search_on_the_cpu_decodes_no_copy_of_the_index(rng):
    X, Q = dataset(rng, 30_000, 128, 20)
    params = {"n_lists": 2, "n_probes": 2, "pq_dim": 4, "pq_bits": 4, "store_vectors": None}
    index = make("IVFPQIndex", device="cpu", n_jobs=1, **params).fit(X)
    tracemalloc.start()
    try:
        index.kneighbors(Q)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 3


@every_index
def test_lists_frames_and_cpu_tensors(device, data, name):
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    X, Q = (A.astype(np.float64) for A in data)
    index = make(name, **effort(name, 4, 16))
    expected = clone(index).fit(X).kneighbors(Q)
    for convert in (np.ndarray.tolist, pandas.DataFrame, OnlyDLPack):
        assert_same_bits(clone(index).fit(convert(X)).kneighbors(convert(Q)), expected)
    queries = torch.from_numpy(Q)
    result = clone(index).fit(torch.from_numpy(X)).kneighbors(queries)
    assert_same_bits(from_torch(torch, result, queries.device), expected)


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.fixture
    def cp(self):
        return pytest.importorskip("cupy")

    @every_index
    @pytest.mark.parametrize("backend", ["cpu", "cuda"])
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
    def test_cupy_in_and_out(self, cp, data, name, backend, dtype):
        X, Q = ((A * 50).astype(dtype) for A in data)
        on_host = make(name, device=backend).fit(X)
        index = make(name, device=backend).fit(cp.asarray(X))
        result = from_cupy(cp, index.kneighbors(cp.asarray(Q)))
        check_answer(result, Q, X, 10)
        assert_same_bits(result, on_host.kneighbors(Q))
        assert_same_bits(index.kneighbors(Q), result)
        assert_same_bits(from_cupy(cp, index.kneighbors()), on_host.kneighbors())
        assert_array_equal(*from_cupy(cp, [index.predict(cp.asarray(Q))]), on_host.predict(Q))
        assert sparse.issparse(index.tune(cp.asarray(Q)).transform(cp.asarray(Q)))

    @pytest.mark.parametrize("store_vectors", ["device", "host"])
    @pytest.mark.parametrize("wrap", [OnlyArrayInterface, OnlyDLPack])
    def test_strided_views_behind_bare_protocols(self, cp, data, wrap, store_vectors):
        X, Q = (A[:, 1::2] for A in data)
        rows, queries = (wrap(cp.asarray(A)[:, 1::2]) for A in data)
        index = make("IVFPQIndex", store_vectors=store_vectors, device="cuda").fit(rows)
        check_answer(from_cupy(cp, index.kneighbors(queries)), Q, X, 10)

    @every_index
    def test_bad_values_are_found_on_the_device(self, cp, data, name):
        X, Q = map(cp.asarray, data)
        index = make(name, device="cuda").fit(X)
        for call, bad in [(index.fit, X.copy()), (index.kneighbors, Q.copy())]:
            bad[-1, -1] = np.nan
            with pytest.raises(ValueError, match="Input X contains NaN"):
                call(bad)

    @every_index
    def test_torch_in_and_out(self, data, name):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")
        X, Q = data
        rows, queries = (torch.from_numpy(A).cuda() for A in data)
        index = make(name, device="cuda").fit(rows)
        check_answer(from_torch(torch, index.kneighbors(queries), rows.device), Q, X, 10)
        check_answer(from_torch(torch, index.kneighbors(), rows.device), None, X, 10)

    @pytest.mark.parametrize("store_vectors", ["host", None])
    def test_rows_need_not_fit(self, cp, rng, store_vectors):
        X, Q = dataset(rng, 400_000, 128)
        params = {"n_lists": 100, "pq_dim": 16, "target_recall": 0.5, "device": "cuda"}
        pool = cp.cuda.MemoryPool()
        pool.set_limit(size=X.nbytes // 2)
        with cp.cuda.using_allocator(pool.malloc), gpuknn.config_context(memory_limit=16 * MIB):
            index = make("IVFPQIndex", store_vectors=store_vectors, **params).fit(X)
            assert_array_equal(index.predict(X[:50]), np.arange(50))
            assert index.kneighbors(Q)[1].shape == (len(Q), 10)
