"""Answers are right, and memory stays flat, whichever streams and threads a program uses."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.gpu.backend import GpuBackend
from gpuknn._engines.votes.ops import average_targets
from tests.helpers.calls import check_call, every_call, from_cupy, from_numpy
from tests.helpers.libraries import CuPy, OnlyArrayInterface, OnlyDLPack, Torch
from tests.helpers.memory import MIB, own_pool
from tests.helpers.processes import in_new_thread, run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return CuPy().cupy


def manhattan(X, Y=None):
    return gpuknn.pairwise_distances(X, Y, "manhattan", device="cuda")


@pytest.fixture(scope="module")
def slow():
    """Rows that cross on several threads, and their distances, which take milliseconds."""
    X = np.random.default_rng(0).random((4000, 2048), np.float32)
    return X, manhattan(X)


class TestPerThreadStream:
    def test_large_download(self, cupy, slow):
        with cupy.cuda.Stream.ptds:
            for _ in range(2):  # The first time, pinning the buffers waits for the kernel.
                assert np.array_equal(manhattan(slow[0]), slow[1])

    def test_large_upload_into_memory_that_is_still_being_written(self, cupy, slow):
        X, library = slow[0], CuPy()
        with own_pool(cupy), cupy.cuda.Stream.ptds:
            zeros = cupy.zeros(X.shape, X.dtype)
            for _ in range(2):
                library.late_copy(zeros)
                assert np.array_equal(manhattan(X), slow[1])

    def test_streamed_rows(self, cupy, slow):
        X = slow[0]
        with cupy.cuda.Stream.ptds, gpuknn.config_context(memory_limit=32 * MIB):
            nearest = gpuknn.NearestNeighbors(device="cuda").fit(X).predict(X[::40])
        assert_array_equal(nearest, np.arange(0, len(X), 40))

    @every_call
    def test_tensors(self, device, cupy, call):
        library = Torch()
        with cupy.cuda.Stream.ptds:
            check_call(call, library.put, library.get)

    def test_as_the_default(self, monkeypatch):
        Torch()
        monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
        printed = run_python(
            "import torch\n"
            "from scipy.spatial.distance import cdist\n"
            "X = np.random.default_rng(0).random((4000, 2048), np.float32)\n"
            "expected, tensor = cdist(X[::400], X, 'cityblock'), torch.from_numpy(X).cuda()\n"
            "for rows in X, X, tensor:\n"
            "    found = gpuknn.pairwise_distances(rows, tensor, 'manhattan', device='cuda')\n"
            "    print(np.allclose(found[::400].tolist(), expected, rtol=1e-4))\n"
            "found = gpuknn.pairwise_distances(X, metric='manhattan', device='cuda')\n"
            "print(np.allclose(found[::400], expected, rtol=1e-4))"
        )
        assert printed.split() == ["True"] * 4


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyArrayInterface])
def test_an_unknown_owner_may_reuse_its_array_at_once(cupy, slow, wrap):
    rows, owner = cupy.asarray(slow[0]), cupy.cuda.Stream(non_blocking=True)
    result = manhattan(wrap(rows))
    rows.data.memset_async(0, rows.nbytes, owner)
    owner.synchronize()
    assert np.array_equal(result.get(), slow[1])


@pytest.mark.parametrize("kinds", [(CuPy, Torch), (Torch, CuPy)], ids=["cupy-torch", "torch-cupy"])
def test_operands_from_two_libraries_each_on_its_own_stream(slow, kinds):
    first, second = (kind() for kind in kinds)
    X, Y = first.put(slow[0]), second.put(slow[0])
    with first.side_stream(), second.side_stream():
        for _ in range(2):  # The first time, loading kernels waits for the card.
            late = second.late_copy(Y)
            result = manhattan(X, late)
            late[...] = 0
            assert np.array_equal(first.get(result), slow[1])


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_a_tensor_may_be_dropped_while_its_stream_has_yet_to_read_it(cupy, rng, backend):
    """With no queries, the work does not run on torch's stream."""
    library, X = Torch(), rng.random((500, 8), np.float32)
    model = gpuknn.NearestNeighbors(device=backend).fit(library.put(X))
    expected = library.get(model.kneighbors()[0])
    with own_pool(cupy), library.side_stream():
        for _ in range(2):
            copy = library.late_copy(model.kneighbors()[0])
            reused = [cupy.zeros(expected.shape, expected.dtype) for _ in range(50)]
            assert_array_equal(library.get(copy), expected)
            del reused


@every_call
def test_each_library_on_a_side_stream(gpu_device, cupy, call):
    library = Torch()
    with library.side_stream(), cupy.cuda.Stream(non_blocking=True):
        check_call(call, library.put, library.get)
        check_call(call, cupy.asarray, from_cupy)
        check_call(call, np.asarray, from_numpy)


def test_a_model_may_be_freed_after_a_call_on_another_stream(cupy, rng, monkeypatch):
    def late_average(*arguments):
        CuPy().late_copy(X)
        return average(*arguments)

    X, y = cupy.asarray(rng.random((500, 8))), rng.random(500)
    average, builder = (
        average_targets.implementations[GpuBackend],
        cupy.cuda.Stream(non_blocking=True),
    )
    monkeypatch.setitem(average_targets.implementations, GpuBackend, late_average)
    with own_pool(cupy), CuPy().side_stream():
        for _ in range(2):  # The first time, loading kernels waits for the card.
            with builder:
                model = gpuknn.KNeighborsRegressor(1, device="cuda").fit(X, y)
            predicted = model.predict(X)
            del model
            with builder:
                reused = [cupy.zeros(y.shape) for _ in range(50)]
            assert_array_equal(predicted.get(), y)
            del reused


def test_a_stream_that_was_made_current_by_use_stays_current(cupy):
    library, stream = Torch(), cupy.cuda.Stream()
    with cupy.cuda.Stream.null, library.side_stream():
        stream.use()
        manhattan(library.put(np.eye(3)))
        assert cupy.cuda.get_current_stream() is stream


class TestMemory:
    @pytest.fixture
    def search(self, rng):
        X = rng.standard_normal((20_000, 32), np.float32)
        model = gpuknn.NearestNeighbors(10, device="cuda").fit(X)
        return lambda put: model.kneighbors(put(X[:2000]))

    @pytest.mark.parametrize("kind", ["dropped", "kept", "torch", "threads", "per-thread"])
    def test_short_lived_streams_and_threads(self, cupy, search, kind):
        library = Torch() if kind == "torch" else CuPy()
        pool, pinned, kept = cupy.cuda.MemoryPool(), cupy.get_default_pinned_memory_pool(), []

        def call():
            stream = cupy.cuda.Stream.ptds if kind == "per-thread" else library.side_stream()
            if kind != "dropped":
                kept.append(stream)
            with cupy.cuda.using_allocator(pool.malloc), stream:
                search(library.put)

        run = in_new_thread if "thread" in kind else lambda function: function()
        run(call)
        each, n_pinned = pool.total_bytes(), pinned.n_free_blocks()
        assert each > MIB
        for _ in range(200):
            run(call)
            assert pool.total_bytes() <= 16 * MIB + 5 * each
        assert pinned.n_free_blocks() <= n_pinned + 4

    def test_steady_streams_allocate_nothing(self, cupy, search):
        sizes = []

        def allocate(size):
            sizes.append(size)
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

        streams = nullcontext(), cupy.cuda.Stream(), cupy.cuda.Stream()
        with cupy.cuda.using_allocator(cupy.cuda.MemoryPool(allocate).malloc):
            for turn in range(10):
                sizes.clear()
                for stream in streams:
                    with stream:
                        search(cupy.asarray)
                assert turn < 3 or not sizes
