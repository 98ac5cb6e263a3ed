"""Other libraries' arrays and streams."""

import numpy as np
import pytest

# About 50 ms: far longer than the host takes to queue a search behind it.
STALL_CYCLES = 100_000_000


def from_cupy(cp, result):
    assert all(isinstance(part, cp.ndarray) for part in result)
    return [part.get() for part in result]


def from_torch(torch, result, place):
    assert all(isinstance(part, torch.Tensor) and part.device == place for part in result)
    return [part.cpu().numpy() for part in result]


class OnlyArrayInterface:
    def __init__(self, array):
        self._owner = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


class OnlyDLPack:
    def __init__(self, array):
        self._owner = array

    def __dlpack__(self, **options):
        return self._owner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._owner.__dlpack_device__()


class CuPy:
    def __init__(self):
        import cupy

        self.cupy, self.kind, self.put = cupy, cupy.ndarray, cupy.asarray

    def get(self, array):
        assert isinstance(array, self.kind)
        return array.get()

    def side_stream(self):
        self.cupy.cuda.runtime.deviceSynchronize()
        return self.cupy.cuda.Stream(non_blocking=True)

    def late_copy(self, source):
        """Copy an array on the current stream, but only after a long wait."""
        stall = self.cupy.RawKernel(
            'extern "C" __global__ void stall(long long cycles) {'
            " long long start = clock64(); while (clock64() - start < cycles) {} }",
            "stall",
        )
        result = self.cupy.zeros_like(source)
        stall((1,), (1,), (np.int64(STALL_CYCLES),))
        result[...] = source
        return result


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")
        self.kind = self.torch.Tensor

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, array):
        assert array.is_cuda
        return array.cpu().numpy()

    def side_stream(self):
        self.torch.cuda.synchronize()
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def late_copy(self, source):
        result = self.torch.zeros_like(source)
        self.torch.cuda._sleep(STALL_CYCLES)
        return result.copy_(source)
