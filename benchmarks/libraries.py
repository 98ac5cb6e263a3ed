"""One adapter per library. Each method yields (variant, ...) for every way the library offers.

A yielded callable depends on its generator's state, so use it before asking for the next one.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workloads import DEVICE

Array = Any  # Whatever an adapter's `convert` returns: CuPy, NumPy or torch.
Search = Callable[[Array, int], Array]  # (queries, k) to row numbers
Calls = Iterator[tuple[str, Callable[[], Any]]]
Searches = Iterator[tuple[str, Search]]
# (variant, what builds the index, what yields that index's search at each setting)
Indexes = Iterator[tuple[str, Callable[[], Any], Callable[[Any], Searches]]]

PROBES = (16, 32, 64, 128, 256)
REFINE = (2, 4)


def array(tensor: Tensor) -> Array:
    """A zero-copy CuPy view (NumPy without a GPU)."""
    if DEVICE == "cpu":
        return tensor.numpy()
    import cupy

    return cupy.from_dlpack(tensor)


@functools.cache
def _distance_kernel() -> Any:
    import cupy

    return cupy.RawKernel(
        """extern "C" __global__ void gaps(const float4* x, const float4* q, const long long* ids,
                                           float* out, int rows, int width, int quads, int pairs) {
          int pair = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
          if (pair >= pairs) return;
          long long id = ids[pair];
          float sum = id < 0 || id >= rows ? 1e30f : 0;
          for (int j = lane; j < quads && id >= 0 && id < rows; j += 32) {
            float4 a = x[id * quads + j], b = q[(long long)(pair / width) * quads + j];
            float s = a.x - b.x, t = a.y - b.y, u = a.z - b.z, v = a.w - b.w;
            sum += s * s + t * t + u * u + v * v;
          }
          for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
          if (lane == 0) out[pair] = sum;
        }""",
        "gaps",
    )


def rerank(x: Tensor, q: Tensor, ids: Tensor, k: int) -> Tensor:
    """Exact re-ranking for the peers: flashlib has none; cuVS's takes 125 ms per 10,000 queries."""
    ids = ids.contiguous()
    gaps = torch.empty(ids.shape, device=ids.device)
    sizes = (len(x), ids.shape[1], x.shape[1] // 4, ids.numel())
    pointers = (np.uint64(t.data_ptr()) for t in (x, q, ids, gaps))
    _distance_kernel()(((ids.numel() + 7) // 8,), (256,), (*pointers, *map(np.int32, sizes)))
    return ids.gather(1, gaps.topk(k, largest=False, sorted=False).indices)


class Gpuknn:
    """The public API with default settings, except where a variant names one."""

    convert = staticmethod(array)

    def __init__(self) -> None:
        import gpuknn

        self.api = gpuknn

    def pairwise(self, x: Array, y: Array, metric: str) -> Calls:
        distances = functools.partial(self.api.pairwise_distances, x, y, metric=metric)
        for precision in ("exact", "3xtf32", "tf32") if metric == "sqeuclidean" else ("exact",):
            yield precision, functools.partial(distances, precision=precision)

    def argmin(self, x: Array, centres: Array) -> Calls:
        yield "default", lambda: self.api.pairwise_distances_argmin_min(x, centres)[0]

    def kmeans(self, x: Array, k: int, init: Array | None, iterations: int) -> Calls:
        def fit() -> tuple[Array, int]:
            start = "k-means++" if init is None else init
            model = self.api.KMeans(
                k, init=start, n_init=1, max_iter=iterations, tol=0, random_state=0
            )
            return model.fit(x).cluster_centers_, model.n_iter_

        yield "default", fit

    def knn(self, x: Array) -> Searches:
        model = self.api.NearestNeighbors().fit(x)
        yield "default", lambda q, k: model.kneighbors(q, k)[1]

    @staticmethod
    def _searches(model: Any, settings: Sequence[dict[str, Any]]) -> Searches:
        for params in settings:
            model.set_params(**params)
            yield str(params), lambda q, k: model.kneighbors(q, k)[1]

    def ivfpq(
        self,
        x: Array,
        n_lists: int,
        pq_dim: int,
        probes: Sequence[int] = PROBES,
        refine: Sequence[int] = REFINE,
    ) -> Indexes:
        settings = [
            {"n_probes": p, "refine_ratio": r if r > 1 else None} for r in refine for p in probes
        ]
        model = self.api.IVFPQIndex(n_lists=n_lists, pq_dim=pq_dim, random_state=0, **settings[0])
        yield "default", lambda: model.fit(x), lambda index: self._searches(index, settings)

    def ivfflat(self, x: Array, n_lists: int) -> Indexes:
        settings = [{"n_probes": p} for p in PROBES]
        model = self.api.IVFFlatIndex(n_lists=n_lists, random_state=0, **settings[0])
        yield "default", lambda: model.fit(x), lambda index: self._searches(index, settings)

    def cagra(self, x: Array) -> Indexes:
        settings = [{"itopk_size": size} for size in (10, 16, 24, 32, 48, 64, 96, 128, 256, 512)]
        for degree in (64, 32):
            model = self.api.CAGRAIndex(
                graph_degree=degree,
                intermediate_graph_degree=2 * degree,
                itopk_size=64,
                random_state=0,
            )
            yield f"degree {degree}", lambda: model.fit(x), lambda i: self._searches(i, settings)


class Cuvs:
    """NVIDIA cuVS with a memory pool, one reused handle and preallocated outputs."""

    convert = staticmethod(array)

    def __init__(self) -> None:
        import rmm
        from cuvs.common import Resources

        rmm.mr.set_current_device_resource(
            rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=24 << 30)
        )
        self.handle = {"resources": Resources()}

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def _out(shape: tuple[int, ...], dtype: str) -> Array:
        import cupy

        return cupy.empty(shape, dtype)

    def _search(self, search: Callable[..., Any], id_type: str, q: Array, k: int) -> Array:
        ids, values = self._out((len(q), k), id_type), self._out((len(q), k), "float32")
        search(q, k, neighbors=ids, distances=values, **self.handle)
        return ids

    def pairwise(self, x: Array, y: Array, metric: str) -> Calls:
        from cuvs.distance import pairwise_distance

        out = self._out((len(x), len(y)), "float32")
        yield "default", lambda: pairwise_distance(x, y, out, metric, **self.handle)

    def argmin(self, x: Array, centres: Array) -> Calls:
        from cuvs.cluster import kmeans

        labels = self._out((len(x),), "int32")
        for rows in (32768, len(x)):
            params = kmeans.KMeansParams(n_clusters=len(centres), batch_samples=rows)
            yield (
                f"batch {rows}",
                lambda: kmeans.predict(params, x, centres, labels=labels, **self.handle)[0],
            )

    def kmeans(self, x: Array, k: int, init: Array | None, iterations: int) -> Calls:
        from cuvs.cluster import kmeans

        def fit(params: Any) -> tuple[Array, int]:
            start = None if init is None else init.copy()
            centres, _, n_iter = kmeans.fit(params, x, start, **self.handle)
            return centres, n_iter

        for rows in (32768, 1 << 20):
            params = kmeans.KMeansParams(
                n_clusters=k, max_iter=iterations, tol=1e-20, n_init=1, batch_samples=rows,
                init_method="KMeansPlusPlus" if init is None else "Array",
            )  # fmt: skip
            yield f"batch {rows}", functools.partial(fit, params)

    def knn(self, x: Array) -> Searches:
        from cuvs.neighbors import brute_force

        for dtype in ("float32", "float16"):
            data = x.astype(dtype, copy=False)
            search = functools.partial(brute_force.search, brute_force.build(data, **self.handle))
            for minimum in (1, 65):  # above k=64 cuVS switches to a faster, unfused path
                yield (
                    f"{dtype} k>={minimum}",
                    lambda q, k: self._search(
                        search, "int64", q.astype(dtype, copy=False), max(k, minimum)
                    )[:, :k],
                )

    def ivfpq(
        self,
        x: Array,
        n_lists: int,
        pq_dim: int,
        probes: Sequence[int] = PROBES,
        refine: Sequence[int] = REFINE,
    ) -> Indexes:
        from cuvs import neighbors
        from cuvs.neighbors import ivf_pq

        def searches(index: Any) -> Searches:
            tables = ((np.float16, np.float16), (np.float16, np.float32), (np.uint8, np.float16))
            base = torch.from_dlpack(x)
            for (table, total), ratio, n_probes in itertools.product(tables, refine, probes):
                params = ivf_pq.SearchParams(
                    n_probes=n_probes, lut_dtype=table, internal_distance_dtype=total,
                    max_internal_batch_size=4096 if len(probes) == 1 else 16384,
                )  # fmt: skip
                scan = functools.partial(ivf_pq.search, params, index)

                def search(q: Array, k: int) -> Array:
                    found = self._search(scan, "int64", q, k * ratio)
                    if ratio == 1:
                        return found
                    if len(q) > 1:
                        return rerank(base, torch.from_dlpack(q), torch.from_dlpack(found), k)
                    ids, values = self._out((len(q), k), "int64"), self._out((len(q), k), "float32")
                    neighbors.refine(x, q, found, k, indices=ids, distances=values, **self.handle)
                    return ids

                yield f"{table.__name__}/{total.__name__} probes {n_probes} refine {ratio}", search

        params = ivf_pq.IndexParams(n_lists=n_lists, pq_dim=pq_dim)
        yield "default", lambda: ivf_pq.build(params, x, **self.handle), searches

    def cagra(self, x: Array) -> Indexes:
        import cupy
        from cuvs.neighbors import cagra

        def searches(index: Any) -> Searches:
            graph = cupy.asarray(index.graph)
            settings = [{"itopk_size": 32, "max_iterations": n} for n in (10, 14, 18, 24)]
            settings += [{"itopk_size": n} for n in (32, 64, 128, 256, 512)]
            settings += [{"itopk_size": n, "search_width": 4} for n in (32, 64, 128, 256)]
            for dtype in ("float32", "float16"):
                data = x.astype(dtype, copy=False)
                view = index if data is x else cagra.from_graph(graph, data, **self.handle)
                for setting in settings:
                    search = functools.partial(cagra.search, cagra.SearchParams(**setting), view)
                    yield (
                        f"{dtype} {setting}",
                        lambda q, k: self._search(search, "uint32", q.astype(dtype, copy=False), k),
                    )

        for degree, method in itertools.product((64, 32), ("ivf_pq", "nn_descent")):
            if method == "nn_descent" and len(x) > 2_000_000:
                continue
            params = cagra.IndexParams(
                graph_degree=degree, intermediate_graph_degree=2 * degree, build_algo=method
            )
            yield (
                f"degree {degree} {method}",
                lambda: cagra.build(params, x, **self.handle),
                searches,
            )


class Flashlib:
    """flashlib, with its CuTe kernels if they are installed. Its 16-bit copy is not timed."""

    convert = staticmethod(lambda tensor: tensor)

    def __init__(self) -> None:
        import flashlib

        self.api = flashlib
        self.backends = ["triton", *["cutedsl"] * bool(importlib.util.find_spec("cutlass"))]

    def kmeans(self, x: Array, k: int, init: Array | None, iterations: int) -> Calls:
        for backend in self.backends if init is not None else ():
            data, start = x.half()[None], init.half()[None]

            def fit() -> tuple[Array, int]:
                _, centres, n_iter = self.api.flash_kmeans(
                    data, k, max_iters=iterations, init_centroids=start.clone(), backend=backend
                )
                return centres[0], n_iter

            yield f"float16 {backend}", fit

    def knn(self, x: Array) -> Searches:
        data = x.bfloat16()
        for backend in self.backends:
            yield (
                f"bfloat16 {backend}",
                lambda q, k: self.api.flash_knn(q.bfloat16(), data, k, backend=backend)[1],
            )

    def ivfpq(
        self,
        x: Array,
        n_lists: int,
        pq_dim: int,
        probes: Sequence[int] = PROBES,
        refine: Sequence[int] = REFINE,
    ) -> Indexes:
        def searches(index: Any) -> Searches:
            for ratio, n_probes in itertools.product(refine, probes):

                def search(q: Array, k: int) -> Array:
                    ids = self.api.flash_ivf_pq_search(index, q, k * ratio, nprobe=n_probes)[1]
                    return ids if ratio == 1 else rerank(x, q, ids.long(), k)

                yield f"probes {n_probes} refine {ratio}", search

        yield "default", lambda: self.api.flash_ivf_pq_build(x, n_lists, m=pq_dim), searches

    def cagra(self, x: Array) -> Indexes:
        def searches(index: Any) -> Searches:
            for size, width in ((16, 1), (32, 1), (64, 1), (128, 2), (256, 4)):
                yield (
                    f"itopk {size} width {width}",
                    lambda q, k: self.api.flash_cagra_search(
                        index, q, k, itopk_size=size, search_width=width
                    )[1],
                )

        yield "degree 32", lambda: self.api.flash_cagra_build(x), searches


class Torch:
    """What a PyTorch user writes: cuBLAS products, then argmin or topk."""

    convert = staticmethod(lambda tensor: tensor)

    @staticmethod
    def _scores(x: Tensor, y: Tensor) -> Tensor:
        return torch.addmm(y.square().sum(1), x, y.T, alpha=-2)

    @staticmethod
    def _precisions() -> Iterator[str]:
        try:
            for name in ("tf32", "fp32"):
                torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
                yield name
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    def pairwise(self, x: Array, y: Array, metric: str) -> Calls:
        if metric == "cityblock":
            yield "cdist", lambda: torch.cdist(x, y, p=1)
            return
        for name in self._precisions():
            yield name, lambda: self._scores(x, y).add_(x.square().sum(1)[:, None])

    def argmin(self, x: Array, centres: Array) -> Calls:
        for name in self._precisions():
            yield name, lambda: self._scores(x, centres).argmin(1)

    def knn(self, x: Array) -> Searches:
        norms = x.square().sum(1)
        for name in self._precisions():
            yield name, lambda q, k: torch.cat([
                torch.addmm(norms, part, x.T, alpha=-2).topk(k, largest=False).indices
                for part in q.split(1024)
            ])  # fmt: skip


LIBRARIES = {"gpuknn": Gpuknn, "cuvs": Cuvs, "flashlib": Flashlib, "torch": Torch}
