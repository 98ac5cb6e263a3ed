"""Costs besides the usual times: start-up, uploads, memory and hostile data.

usage: costs.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import cupy
import numpy as np
import torch

import gpuknn
import workloads as w
from gpuknn import planning
from gpuknn._core.device.gpu.backend import GpuBackend
from measure import timed

FIRST_CALL = """
import time, numpy as np, gpuknn
X = np.random.default_rng(0).standard_normal((100_000, 128), np.float32)
start = time.perf_counter()
gpuknn.NearestNeighbors(device="cuda").fit(X).kneighbors(X[:1000])
print(f"first fit and query after import, 100,000 x 128: {time.perf_counter() - start:.2f} s")
"""


def first_call() -> None:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"CUPY_CACHE_DIR": empty, "CUDA_CACHE_PATH": empty}
        subprocess.run([sys.executable, "-c", FIRST_CALL], env=environment, check=True)


def upload() -> None:
    X, backend = np.ones((1_000_000, 256), np.float32), GpuBackend()
    target = cupy.empty_like(X)
    for name, copy in [
        ("pageable", lambda: target.set(X)),
        ("staged", lambda: backend.asarray(X, X.dtype)),
    ]:
        print(f"upload of 1 GB, {name}: {X.nbytes / timed(copy, 300)[0] / 1e6:.1f} GB/s")


def memory() -> None:
    X = cupy.from_dlpack(w.normal(1_000_000, 128, seed=1))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        model = gpuknn.NearestNeighbors(10).fit(X)
        held = pool.used_bytes()
        answers = model.kneighbors(X)
        peak = pool.total_bytes() - held - sum(part.nbytes for part in answers)
    print(f"fitted model, 1M x 128: {held / X.nbytes:.2f} times the data")
    print(f"workspace of 1M queries: {peak / 2**20:.0f} MiB")
    print(f"fit, 1M x 128 on the GPU: {timed(lambda: model.fit(X))[0]:.1f} ms")


def routes() -> None:
    """10,000 queries on a million rows of width 128, k=10."""
    noise = w.normal(1_010_000, 128, seed=1)

    def clusters(count: int, spread: float) -> torch.Tensor:
        centres = 6 * w.normal(count, 128, seed=2)
        return centres[torch.arange(len(noise), device=w.DEVICE) % count] + spread * noise

    def report(name: str, rows: torch.Tensor) -> None:
        X, Q = cupy.from_dlpack(rows[:-10_000]), cupy.from_dlpack(rows[-10_000:])
        model = gpuknn.NearestNeighbors(10).fit(X)
        print(f"{name}: {timed(lambda: model.kneighbors(Q), 30)[0]:.1f} ms")

    report("Gaussian", noise)
    with planning.override(tile_loop="mma"):
        report("Gaussian, portable tile loop", noise)
    report("Gaussian, float64", noise.double())
    report("Gaussian, offset by 10,000", noise + 1e4)
    report("10 clusters of spread 1", clusters(10, 1))
    report("10 clusters of spread 0.01", clusters(10, 0.01))
    report("100 clusters of spread 0.01", clusters(100, 0.01))
    report("1,000 clusters of spread 0.01", clusters(1000, 0.01))
    report("10 distinct rows", clusters(10, 0))
    report("all rows equal", clusters(1, 0))


def hard_kmeans() -> None:
    X = cupy.from_dlpack(w.load("blobs")[0])
    model = gpuknn.KMeans(1024, init=X[:1024], max_iter=5, tol=0)
    print(f"k-means on blobs, k=1024, 5 iterations: {timed(lambda: model.fit(X))[0]:.0f} ms")


if __name__ == "__main__":
    for measure in (first_call, upload, memory, routes, hard_kmeans):
        measure()
