"""Limits on memory, and measures of it."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

import gpuknn
from gpuknn._core.device.gpu import runtime

MIB = 2**20
_pools = []


def limited(size=MIB):
    return gpuknn.config_context(memory_limit=size)


@contextmanager
def peak_memory():
    """Gives a list whose one item follows the most bytes that the GPU backend has held."""
    card, held, peak = runtime.open_runtime(None), [0], [0]
    empty = card.empty

    def release(size):
        held[0] -= size

    def counted(*args):
        array = empty(*args)
        held[0] += array.nbytes
        peak[0] = max(peak[0], held[0])
        weakref.finalize(array, release, array.nbytes)
        return array

    def reserve(size):
        array = counted(size)
        return SimpleNamespace(ptr=card.pointer(array), array=array)

    card.empty, card.reserve = counted, reserve
    try:
        yield peak
    finally:
        del card.empty, card.reserve


def mapped(tmp_path, X):
    np.save(tmp_path / "rows.npy", X)
    return np.load(tmp_path / "rows.npy", mmap_mode="r")


@contextmanager
def own_pool(cupy, limit=None):
    """Under CuPy 13 a dropped pool frees its arrays, so it is kept while any of them lives."""
    _pools[:] = [*(each for each in _pools if each.used_bytes()), pool := cupy.cuda.MemoryPool()]
    pool.set_limit(limit)
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool
