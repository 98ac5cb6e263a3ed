"""Runs the GPU backend on the objects that nvcc built, with no card, and notes its launches.

The planners, the wrapper and the launchers are the real ones, Hopper's too. No kernel runs and
no memory is touched, so a problem of any size takes a moment.
"""

import ctypes
import importlib.util
import math
import mmap
import re
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from build_cuda import find_nvcc
from gpuknn._core.device.gpu import runtime
from gpuknn._core.device.gpu.backend import GpuBackend
from tests.emulator import DeviceArray, EmulatedRuntime

ROOT = Path(__file__).resolve().parents[2]
_MAP_NORESERVE = 0x4000
_MEMORY_BYTES = 1 << 38
_LISTENER = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_size_t, ctypes.c_uint
)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared: int
    cluster: int


def built_objects():
    """Those of the last build in this clone, with the wrapper's, or none."""
    records = sorted(ROOT.glob("build/temp.*/objects.txt"), key=lambda path: path.stat().st_mtime)
    if not records:
        return []
    return [*records[-1].parent.rglob("_native.o"), *records[-1].read_text().splitlines()]


def link(objects, folder):
    """Make the extension again, with runtime.cpp in place of the CUDA runtime."""

    def run(*command):
        return subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    source, own, library = (
        Path(__file__).with_name("runtime.cpp"),
        folder / "own.o",
        folder / "dry.so",
    )
    run(find_nvcc(None).path, "-Xcompiler=-fPIC", "-c", source, "-o", own)
    wanted = set(re.findall(r" U (_*cuda\w+)", run("nm", *objects)))
    others = wanted - set(re.findall(r" T (\w+)", run("nm", own)))
    aliases = [f"-Wl,--defsym={name}=succeed" for name in others]
    run("g++", "-shared", "-Wl,-Bsymbolic", *aliases, own, *objects, "-o", library)
    return library


class DryRuntime(EmulatedRuntime):
    """All its arrays are views of the same pages of zeros, which nothing need ever map."""

    def __init__(self, native, card):
        super().__init__(native, card)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._memory = np.frombuffer(mmap.mmap(-1, _MEMORY_BYTES, flags), np.uint8)

    def empty(self, shape, dtype=np.uint8):
        shape = shape if isinstance(shape, tuple) else (shape,)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self._memory[:size].view(dtype).reshape(shape).view(DeviceArray)

    def upload(self, X, dtype):
        return self.empty(X.shape, dtype)

    def download(self, array, out=None):
        return np.zeros(array.shape, array.dtype) if out is None else out

    def free_bytes(self, enough=None):
        return _MEMORY_BYTES


class DryRun:
    """The extension from `link`, and the launches that it has made."""

    def __init__(self, library):
        spec = importlib.util.spec_from_file_location("dry._native", library)
        self._native = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._native)
        self._launches = []
        self._listener = _LISTENER(lambda *launch: self._launches.append(launch))
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "listener")
        slot.value = ctypes.cast(self._listener, ctypes.c_void_p).value

    def backend(self, card):
        with mock.patch.object(
            runtime, "open_runtime", return_value=DryRuntime(self._native, card)
        ):
            return GpuBackend()

    def take_launches(self):
        """Return the distinct ones since the last call."""
        launches, self._launches = set(self._launches), []
        return [Launch(name.decode(), *sizes) for name, *sizes in launches]
