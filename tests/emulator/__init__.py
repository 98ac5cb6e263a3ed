"""Runs the GPU backend, its Cython wrapper and its kernels on the CPU.

The kernels are compiled by g++ against the stand-in headers in include/, and scheduler.cpp runs
them. `emulated_gpu` gives the backend that build, and NumPy's memory, in place of a card.
``python -m tests.emulator`` runs a script or some tests that way, under the sanitizers.
"""

import ctypes
import functools
import importlib.util
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np

from gpuknn._core.base.elements import BFLOAT16
from gpuknn._core.base.memory_limit import within_limit
from gpuknn._core.device.gpu import staging
from gpuknn._core.device.gpu.recording import keep, spoil, this_thread

from .toolchain import build


class DeviceArray(np.ndarray):
    """An array in the emulated card's memory."""

    def __setitem__(self, key, value):
        caller = sys._getframe(1).f_globals["__name__"]
        if self.dtype == BFLOAT16 and caller.startswith("gpuknn."):
            raise TypeError("CuPy 13 cannot assign a row of bfloat16: use Backend.write.")
        super().__setitem__(key, value)


def _is_all_of_a_device_array(X):
    return type(X.base) is DeviceArray and (X.shape, X.dtype) == (X.base.shape, X.base.dtype)


class EmulatedRuntime:
    """Stands in for `gpuknn._core.device.gpu.runtime.Runtime`."""

    ordinal = 0

    def __init__(self, native, card):
        self.native = native
        self.card = card
        self._of_thread = threading.local()

    def scope(self, X, used):
        return nullcontext()

    def stream(self):
        return 0

    def status(self):
        garbage = np.ones(self.native.Status._nbytes, np.uint8)
        flags = vars(self._of_thread).setdefault("flags", garbage)
        return self.pointer(flags), flags.data, bytes(len(flags))

    def empty(self, shape, dtype=np.uint8):
        array = within_limit(DeviceArray, shape, dtype)
        reverse = os.environ.get("GPUKNN_EMULATOR_ORDER") == "reverse"
        ctypes.memset(self.pointer(array), 0xFF if reverse else 0xF5, array.nbytes)  # garbage
        return keep(array)

    def reserve(self, size):
        array = self.empty(size)
        return SimpleNamespace(ptr=self.pointer(array), array=array)

    host_empty = staticmethod(np.empty)

    @staticmethod
    def pointer(array):
        return array.ctypes.data

    def readable_pointer(self, array):
        return self.pointer(array)

    def is_resident(self, X):
        return isinstance(X, DeviceArray)

    def is_plain(self, X):
        return type(X) is DeviceArray and X.flags.c_contiguous and X.flags.aligned

    def upload(self, X, dtype):
        # The estimators take a `DeviceArray` for the host's. While recording, it stays where it is.
        if this_thread.recording and _is_all_of_a_device_array(X) and X.dtype == dtype:
            return X.base
        spoil()
        array = self.empty(X.shape, dtype)
        array[...] = X
        return array

    def feed(self, X, dtype, size):
        spoil()
        return staging.feed(self, X, np.dtype(dtype), size, 0)

    def pinned_buffer(self, size):
        return np.empty(size, np.uint8)

    def free_bytes(self, enough=None):
        return 16 << 30

    def download(self, array, out=None):
        if this_thread.recording and out is None:  # See `upload`.
            return array
        spoil()
        out = np.empty(array.shape, array.dtype) if out is None else out
        np.copyto(out, array, casting="no")
        return out


@functools.cache
def _load_native():
    """The wrapper, with the sanitizers if this process was started with their library."""
    path = build("_native.so", sanitize=hasattr(ctypes.CDLL(None), "__asan_init"))
    spec = importlib.util.spec_from_file_location("emulator._native", path)
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    return native


@contextmanager
def emulated_gpu():
    """Make ``device="cuda"`` run on the emulator, in every thread. Input stays on the host."""
    from gpuknn._core.device.gpu import runtime

    native = _load_native()
    emulated = EmulatedRuntime(native, runtime.current_card(native))

    def open_runtime(ordinal):
        if ordinal:
            raise runtime.UnusableGpuError(f"there is no cuda:{ordinal}; 1 GPU(s) are visible")
        return emulated

    with mock.patch.multiple(runtime, open_runtime=open_runtime, import_native=lambda: native):
        yield
