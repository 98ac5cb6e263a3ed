"""Unusual types, views, allocators and drivers, through every estimator and function."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device import select as _devices
from gpuknn._core.device.gpu import runtime
from gpuknn._core.rows import interchange as _interchange
from tests.helpers.calls import (
    CALLS,
    check_call,
    every_call,
    from_cupy,
    from_numpy,
)
from tests.helpers.libraries import OnlyArrayInterface, OnlyDLPack, Torch

pytestmark = pytest.mark.usefixtures("calibrates_briefly")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ml_dtypes():
    return pytest.importorskip("ml_dtypes")


def negated_view(torch, tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@every_call
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_narrow_floats_on_the_host(device, ml_dtypes, call, dtype):
    check_call(call, lambda array: array.astype(getattr(ml_dtypes, dtype)), from_numpy)


@every_call
def test_negated_views_on_the_host(device, torch, call):
    check_call(call, lambda array: negated_view(torch, torch.from_numpy(array)), torch.Tensor.numpy)


@every_call
def test_bare_dlpack_on_the_host(device, call):
    check_call(call, OnlyDLPack, from_numpy)


def test_tensors_that_cannot_be_used_say_why(torch):
    with pytest.raises(ValueError, match="Complex data not supported"):
        gpuknn.pairwise_distances(torch.ones(3, 2, dtype=torch.complex64).conj())
    with pytest.raises(TypeError, match=r"sparse_coo.*to_dense"):
        gpuknn.pairwise_distances(torch.eye(3).to_sparse())


@pytest.mark.gpu
class TestOnTheGpu:
    @every_call
    @pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack, OnlyArrayInterface])
    def test_bfloat16(self, gpu_device, ml_dtypes, call, wrap):
        import cupy

        if wrap is OnlyDLPack and cupy.__version__.startswith("13."):
            pytest.skip("CuPy 13 has no DLPack for bfloat16")

        def put(array):
            bits = cupy.asarray(array.astype(ml_dtypes.bfloat16).view(np.uint16))
            return wrap(cupy.ndarray(array.shape, ml_dtypes.bfloat16, bits.data))

        check_call(call, put, from_cupy)

    @every_call
    def test_negated_views(self, device, call):
        library = Torch()
        check_call(call, lambda array: negated_view(library.torch, library.put(array)), library.get)

    @every_call
    @pytest.mark.parametrize("pooled", [False, True])
    def test_managed_memory(self, gpu_device, call, pooled):
        import cupy

        library, allocate = Torch(), cupy.cuda.malloc_managed
        with cupy.cuda.using_allocator(
            cupy.cuda.MemoryPool(allocate).malloc if pooled else allocate
        ):
            check_call(call, library.put, library.get)
            check_call(call, lambda array: OnlyDLPack(cupy.asarray(array)), from_cupy)

    def test_tensor_on_a_card_that_is_not_current_in_torch(self, gpu_device, monkeypatch):
        library = Torch()
        rows = library.put(np.eye(3, dtype=np.float32))
        monkeypatch.setattr(library.torch.cuda, "current_device", lambda: 1)
        assert_array_equal(library.get(gpuknn.pairwise_distances_argmin(rows, rows)), range(3))

    @every_call
    @pytest.mark.parametrize("backend", ["cuda", "cuda:0"])
    def test_tensors_on_a_second_card(self, call, backend):
        torch = Torch().torch
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")

        def get(tensor):
            assert tensor.get_device() == 1
            return tensor.cpu().numpy()

        with gpuknn.config_context(device=backend):
            check_call(call, lambda array: torch.from_numpy(array).cuda(1), get)


class TestDriverThatOnlyOthersCanUse:
    @pytest.fixture(autouse=True)
    def old_driver(self, monkeypatch):
        def count():
            raise RuntimeError("cudaErrorInsufficientDriver")

        def open_runtime(ordinal):
            raise runtime.UnusableGpuError("CUDA 13 needs driver 580 or later")

        cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count)))
        monkeypatch.setattr(_interchange, "_cupy", lambda: cupy)
        monkeypatch.setattr(_interchange, "_why_no_cupy", _interchange._why_no_cupy.__wrapped__)
        monkeypatch.setattr(runtime, "open_runtime", open_runtime)
        monkeypatch.setattr(_devices, "_warned", set())

    @pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
    def library(self, request, torch, monkeypatch):
        if request.param == "real":
            return Torch()

        class OnCard(torch.Tensor):
            is_cuda = True

            def get_device(self):
                return 1

        def to_card(tensor, ordinal):
            assert ordinal == 1
            return tensor.as_subclass(OnCard)

        def get(tensor):
            assert tensor.is_cuda
            return tensor.numpy()

        monkeypatch.setattr(torch.Tensor, "cuda", to_card)
        return SimpleNamespace(put=lambda array: torch.from_numpy(array).cuda(1), get=get)

    @every_call
    def test_the_cpu_answers_in_kind(self, library, call):
        with gpuknn.config_context(device="cpu"):
            check_call(call, library.put, library.get)

    def test_auto_warns_and_cuda_raises(self, library):
        rows = library.put(np.eye(3))
        with pytest.warns(RuntimeWarning, match="runs on the CPU: CUDA 13 needs driver"):
            model = gpuknn.KMeans(3, init=rows).fit(rows)
        assert_array_equal(library.get(model.labels_), range(3))
        assert_array_equal(pickle.loads(pickle.dumps(model)).cluster_centers_, np.eye(3))
        with pytest.raises(RuntimeError, match="cannot be used: CUDA 13 needs driver"):
            gpuknn.KMeans(3, device="cuda").fit(rows)

    def test_other_arrays_are_asked_for_a_copy_on_the_host(self):
        class ByDLPack(OnlyDLPack):
            def __dlpack__(self, *, dl_device, **options):
                assert dl_device == (1, 0)
                return super().__dlpack__(**options)

            def __dlpack_device__(self):
                return 2, 0

        with gpuknn.config_context(device="cpu"):
            check_call(CALLS["exact"], ByDLPack, from_numpy)
            with pytest.raises(RuntimeError, match=r"InsufficientDriver\). Copy it to the host"):
                gpuknn.pairwise_distances(SimpleNamespace(__cuda_array_interface__={}))
