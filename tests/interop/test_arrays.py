"""Arrays from other libraries go in as they are, and answers come out where the query lives."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gpuknn import NearestNeighbors, pairwise_distances
from tests.helpers.libraries import (
    STALL_CYCLES,
    OnlyArrayInterface,
    OnlyDLPack,
    from_cupy,
    from_torch,
)
from tests.helpers.oracle import METRICS, check_matrix, check_neighbors


@pytest.fixture
def X(rng):
    return rng.normal(size=(1500, 13)).astype(np.float32)


@pytest.fixture
def Q(rng):
    return rng.normal(size=(40, 13)).astype(np.float32)


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cuda_torch(torch):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return torch


def on_gpu(**params):
    return NearestNeighbors(device="cuda", **params)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_cpu_tensors_give_cpu_tensors(device, torch, X, Q, dtype):
    X, Q = X.astype(dtype), Q.astype(dtype)
    model = NearestNeighbors().fit(torch.from_numpy(X))
    cpu = torch.device("cpu")
    check_neighbors(from_torch(torch, model.kneighbors(torch.from_numpy(Q)), cpu), Q, X, 5)
    check_neighbors(from_torch(torch, model.kneighbors(), cpu), None, X, 5)
    check_neighbors(model.kneighbors(Q), Q, X, 5)


def test_cpu_tensors_that_are_strided_or_require_grad(device, torch, X, Q):
    rows = torch.from_numpy(X.T.copy()).T
    queries = torch.from_numpy(Q).requires_grad_()
    result = NearestNeighbors().fit(rows).kneighbors(queries)
    check_neighbors(from_torch(torch, result, queries.device), Q, X, 5)


def test_bare_dlpack_on_the_host(device, X, Q):
    check_neighbors(NearestNeighbors().fit(OnlyDLPack(X)).kneighbors(OnlyDLPack(Q)), Q, X, 5)


def test_matrix_of_cpu_tensors_is_a_cpu_tensor(device, torch, X, Q):
    queries = torch.from_numpy(Q)
    result = pairwise_distances(queries, torch.from_numpy(X))
    check_matrix(*from_torch(torch, [result], queries.device), Q, X)
    check_matrix(pairwise_distances(Q, torch.from_numpy(X)), Q, X)


@pytest.mark.gpu
class TestCuPyMatrices:
    @pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "bool"])
    def test_types(self, cp, X, Q, dtype, metric):
        X, Q = (np.floor(np.abs(A) * 2).astype(dtype) for A in (X, Q))
        result = pairwise_distances(cp.asarray(Q), cp.asarray(X), metric, device="cuda")
        check_matrix(*from_cupy(cp, [result]), Q, X, metric)

    @pytest.mark.parametrize("backend", ["cpu", "cuda"])
    def test_output_lives_where_x_lives(self, cp, X, Q, backend):
        check_matrix(pairwise_distances(Q, cp.asarray(X), device=backend), Q, X)
        check_matrix(*from_cupy(cp, [pairwise_distances(cp.asarray(Q), X, device=backend)]), Q, X)
        check_matrix(*from_cupy(cp, [pairwise_distances(cp.asarray(Q), device=backend)]), Q, Q)

    @pytest.mark.parametrize("view", [np.s_[1:], np.s_[:, 1:9], np.s_[::-1, ::-3]], ids=str)
    def test_views(self, gpu_route, cp, X, Q, view):
        result = pairwise_distances(cp.asarray(Q)[view], cp.asarray(X)[view])
        check_matrix(*from_cupy(cp, [result]), Q[view], X[view])

    @pytest.mark.parametrize(
        "metric, value, message",
        [
            ("euclidean", np.nan, "NaN"),
            ("manhattan", np.inf, "infinity"),
            ("hellinger", -1, "Negative values"),
        ],
    )
    def test_bad_values(self, cp, X, Q, metric, value, message):
        good, bad = cp.asarray(np.abs(Q)), cp.asarray(np.abs(X))
        bad[-1, -1] = value
        for pair in ((good, bad), (bad, good)):
            with pytest.raises(ValueError, match=message):
                pairwise_distances(*pair, metric, device="cuda")

    def test_output_that_fits_no_gpu(self, cp, Q):
        with pytest.raises(MemoryError, match=r"[\d,.]+ [GT]iB"):
            pairwise_distances(cp.ones((2_000_000, 2), np.float32), device="cuda")
        check_matrix(*from_cupy(cp, [pairwise_distances(cp.asarray(Q), device="cuda")]), Q, Q)

    def test_more_entries_than_32_bits_count(self, cp, rng):
        X = rng.normal(size=(46_403, 24)).astype(np.float32)
        cp.get_default_memory_pool().free_all_blocks()
        if cp.cuda.runtime.memGetInfo()[0] < 5 * len(X) ** 2:
            pytest.skip("needs 10 GiB of free GPU memory")
        crossing = 2**31 // len(X)
        rows = [0, crossing // 4, crossing // 2, crossing, crossing + 1, len(X) - 1]
        for metric in ("euclidean", "manhattan"):
            sampled = pairwise_distances(cp.asarray(X), metric=metric, device="cuda")[rows].get()
            cp.get_default_memory_pool().free_all_blocks()
            check_matrix(sampled, X[rows], X, metric)


@pytest.mark.gpu
class TestCuPy:
    @pytest.mark.parametrize("metric", METRICS)
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "uint8", "bool"])
    def test_types(self, cp, X, Q, dtype, metric):
        X, Q = (np.floor(np.abs(A) * 2).astype(dtype) for A in (X, Q))
        result = on_gpu(metric=metric).fit(cp.asarray(X)).kneighbors(cp.asarray(Q))
        check_neighbors(from_cupy(cp, result), Q, X, 5, metric)

    @pytest.mark.parametrize("fit_on_device", [False, True])
    @pytest.mark.parametrize("backend", ["cpu", "cuda"])
    def test_output_lives_where_the_query_lives(self, cp, X, Q, backend, fit_on_device):
        model = NearestNeighbors(device=backend).fit(cp.asarray(X) if fit_on_device else X)
        assert model.device_.partition(":")[0] == backend
        on_host = model.kneighbors(Q)
        assert [type(part) for part in on_host] == [np.ndarray, np.ndarray]
        check_neighbors(on_host, Q, X, 5)
        check_neighbors(from_cupy(cp, model.kneighbors(cp.asarray(Q))), Q, X, 5)
        assert_array_equal(from_cupy(cp, [model.predict(cp.asarray(Q))])[0], on_host[1][:, 0])

    def test_without_queries_output_follows_the_rows(self, cp, X):
        check_neighbors(from_cupy(cp, on_gpu().fit(cp.asarray(X)).kneighbors()), None, X, 5)

    @pytest.mark.parametrize("mode", ["connectivity", "distance"])
    def test_graph_is_on_the_host(self, cp, X, Q, mode):
        model = on_gpu().fit(cp.asarray(X))
        graph = model.kneighbors_graph(cp.asarray(Q), mode=mode)
        assert sparse.issparse(graph) and graph.format == "csr"
        assert_array_equal(graph.toarray(), model.kneighbors_graph(Q, mode=mode).toarray())

    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    @pytest.mark.parametrize("view", [np.s_[::2], np.s_[:, 1:9], np.s_[::-1, ::-3]], ids=str)
    def test_strided_views(self, cp, X, Q, view, dtype):
        X, Q = X.astype(dtype), Q.astype(dtype)
        result = on_gpu().fit(cp.asarray(X)[view]).kneighbors(cp.asarray(Q)[view])
        check_neighbors(from_cupy(cp, result), Q[view], X[view], 5)

    def test_fortran_order(self, cp, X, Q):
        rows, queries = (cp.asarray(A.T.copy()).T for A in (X, Q))
        check_neighbors(from_cupy(cp, on_gpu().fit(rows).kneighbors(queries)), Q, X, 5)

    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    def test_contiguous_but_misaligned(self, gpu_route, cp, rng, dtype):
        """The width invites 16-byte loads, which the address does not allow."""
        flat = rng.normal(size=1 + 1540 * 32).astype(dtype)
        host, shifted = flat[1:].reshape(-1, 32), cp.asarray(flat)[1:].reshape(-1, 32)
        result = on_gpu().fit(shifted[40:]).kneighbors(shifted[:40])
        check_neighbors(from_cupy(cp, result), host[:40], host[40:], 5)

    def test_float64_queries_on_float32_rows(self, cp, rng, X):
        Q = rng.normal(size=(40, 13))
        result = on_gpu().fit(cp.asarray(X)).kneighbors(cp.asarray(Q))
        check_neighbors(from_cupy(cp, result), Q, X, 5)

    @pytest.mark.parametrize("wrap", [OnlyArrayInterface, OnlyDLPack])
    @pytest.mark.parametrize("view", [np.s_[:], np.s_[::2, 1:]], ids=str)
    def test_bare_protocols(self, cp, X, Q, wrap, view):
        rows, queries = (wrap(cp.asarray(A)[view]) for A in (X, Q))
        result = on_gpu().fit(rows).kneighbors(queries)
        check_neighbors(from_cupy(cp, result), Q[view], X[view], 5)

    @pytest.mark.parametrize("value, message", [(np.nan, "NaN"), (-np.inf, "infinity")])
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    def test_non_finite_values(self, gpu_route, cp, X, Q, dtype, value, message):
        model = on_gpu().fit(cp.asarray(X))
        bad = X.astype(dtype)
        bad[-1, -1] = value
        for call in (model.fit, model.kneighbors):
            with pytest.raises(ValueError, match=f"Input X contains {message}"):
                call(cp.asarray(bad))
        check_neighbors(from_cupy(cp, model.kneighbors(cp.asarray(Q))), Q, X, 5)

    @pytest.mark.parametrize(
        "shape, dtype, message",
        [
            ((13,), "float32", "Expected 2D array"),
            ((4, 13, 2), "float32", "Found array with dim 3"),
            ((0, 13), "float32", r"Found array with 0 sample\(s\)"),
            ((4, 12), "float32", "X has 12 features, but NearestNeighbors is expecting 13"),
            ((4, 13), "complex64", "Complex data not supported"),
        ],
    )
    def test_bad_queries(self, cp, X, shape, dtype, message):
        with pytest.raises(ValueError, match=message):
            on_gpu().fit(X).kneighbors(cp.zeros(shape, dtype))

    def test_model_outlives_its_input_and_pickles(self, cp, X, Q):
        model = on_gpu().fit(cp.asarray(X))
        cp.zeros(X.shape, X.dtype)  # Reuses the rows' memory if the model has let go of it.
        check_neighbors(model.kneighbors(Q), Q, X, 5)
        check_neighbors(pickle.loads(pickle.dumps(model)).kneighbors(Q), Q, X, 5)

    @pytest.fixture
    def late_copy(self, cp):
        """Copy an array on the current stream, but only after a long wait."""
        stall = cp.RawKernel(
            'extern "C" __global__ void stall(long long cycles) {'
            " long long start = clock64(); while (clock64() - start < cycles) {} }",
            "stall",
        )

        def copy(source):
            result = cp.zeros_like(source)
            stall((1,), (1,), (np.int64(STALL_CYCLES),))
            result[...] = source
            return result

        return copy

    def test_side_stream(self, cp, late_copy, X, Q):
        rows, queries = cp.asarray(X), cp.asarray(Q)
        cp.cuda.runtime.deviceSynchronize()
        with cp.cuda.Stream(non_blocking=True):
            model = on_gpu().fit(late_copy(rows))
            result = from_cupy(cp, model.kneighbors(late_copy(queries)))
        check_neighbors(result, Q, X, 5)

    def test_fit_on_one_stream_and_query_on_another(self, cp, late_copy, X, Q):
        rows, queries = cp.asarray(X), cp.asarray(Q)
        first, second = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
        cp.cuda.runtime.deviceSynchronize()
        with first:
            model = on_gpu().fit(late_copy(rows))
        with second:
            result = from_cupy(cp, model.kneighbors(queries))
        check_neighbors(result, Q, X, 5)

    def test_array_interface_names_the_stream_to_wait_for(self, cp, late_copy, X, Q):
        model, queries = on_gpu().fit(X), cp.asarray(Q)
        producer = cp.cuda.Stream(non_blocking=True)
        cp.cuda.runtime.deviceSynchronize()
        with producer:
            pending = OnlyArrayInterface(late_copy(queries))
        assert pending.__cuda_array_interface__["stream"] == producer.ptr
        check_neighbors(from_cupy(cp, model.kneighbors(pending)), Q, X, 5)


@pytest.mark.gpu
class TestTorch:
    @pytest.mark.parametrize("backend", ["cpu", "cuda"])
    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
    def test_tensors_give_tensors(self, cuda_torch, X, Q, dtype, backend):
        X, Q = (X * 9).astype(dtype), (Q * 9).astype(dtype)
        rows, queries = (cuda_torch.from_numpy(A).cuda() for A in (X, Q))
        model = NearestNeighbors(device=backend).fit(rows)
        check_neighbors(from_torch(cuda_torch, model.kneighbors(queries), rows.device), Q, X, 5)
        check_neighbors(from_torch(cuda_torch, model.kneighbors(), rows.device), None, X, 5)

    def test_strided_tensors_that_require_grad(self, cuda_torch, X, Q):
        rows, queries = (cuda_torch.from_numpy(A).cuda().requires_grad_() for A in (X, Q))
        result = on_gpu().fit(rows[::2, 1:]).kneighbors(queries[:, 1:])
        check_neighbors(from_torch(cuda_torch, result, rows.device), Q[:, 1:], X[::2, 1:], 5)

    def test_each_query_gets_its_own_kind(self, cuda_torch, cp, X, Q):
        model = on_gpu().fit(cuda_torch.from_numpy(X).cuda())
        check_neighbors(from_cupy(cp, model.kneighbors(cp.asarray(Q))), Q, X, 5)
        queries = cuda_torch.from_numpy(Q)
        check_neighbors(from_torch(cuda_torch, model.kneighbors(queries), queries.device), Q, X, 5)

    @pytest.mark.parametrize("backend", ["cpu", "cuda"])
    def test_matrix_lives_where_x_lives(self, cuda_torch, cp, X, Q, backend):
        rows, queries = (cuda_torch.from_numpy(A).cuda() for A in (X, Q))
        for other in (rows, cp.asarray(X), X):
            result = pairwise_distances(queries, other, device=backend)
            check_matrix(*from_torch(cuda_torch, [result], queries.device), Q, X)
        check_matrix(pairwise_distances(Q, rows, device=backend), Q, X)

    def test_nan(self, cuda_torch, X, Q):
        Q[-1, -1] = np.nan
        with pytest.raises(ValueError, match="Input X contains NaN"):
            on_gpu().fit(X).kneighbors(cuda_torch.from_numpy(Q).cuda())

    def test_side_stream(self, cuda_torch, X, Q):
        def late_copy(source):
            result = cuda_torch.zeros_like(source)
            cuda_torch.cuda._sleep(STALL_CYCLES)
            return result.copy_(source)

        rows, queries = (cuda_torch.from_numpy(A).cuda() for A in (X, Q))
        cuda_torch.cuda.synchronize()
        with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
            model = on_gpu().fit(late_copy(rows))
            result = from_torch(cuda_torch, model.kneighbors(late_copy(queries)), rows.device)
            matrix = pairwise_distances(late_copy(queries), late_copy(rows), device="cuda")
            matrix = matrix.cpu().numpy()
        check_neighbors(result, Q, X, 5)
        check_matrix(matrix, Q, X)
