"""Times one library on the named suites and appends a JSON line per measurement.

usage: measure.py LIBRARY OUT.jsonl SUITE[:DATA,DATA] ...
"""

from __future__ import annotations

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TextIO, TypeVar

import torch

import workloads as w
from libraries import LIBRARIES, Array, Indexes, Search

T = TypeVar("T")

SUITES = ("knn", "pairwise", "argmin", "kmeans", "ivfpq", "ivfflat", "batches", "cagra")
# (clusters, whether the starting centres are given)
KMEANS_SHAPES = {"sift": [(64, True), (1024, True), (1024, False)], "embed": [(4096, True)]}
# (lists, codes per row)
PQ_SHAPES = {"sift": (1024, 64), "deep": (4096, 48)}


def tensor(result: Array) -> torch.Tensor:
    """Any library's answer as a tensor that its next call cannot overwrite."""
    if hasattr(result, "__cuda_array_interface__") and not isinstance(result, torch.Tensor):
        import cupy

        result = cupy.asarray(result)
        result = result.astype("int64") if result.dtype.kind == "u" else result.copy()
        return torch.from_dlpack(result)
    return torch.as_tensor(result).to(w.DEVICE)


def once(call: Callable[[], T]) -> tuple[float, T]:
    """Wall time in ms of one synchronised call, and its result."""
    sync = torch.cuda.synchronize if w.DEVICE == "cuda" else lambda: None
    sync()
    start = time.perf_counter()
    result = call()
    sync()
    return 1000 * (time.perf_counter() - start), result


def timed(call: Callable[[], Any], budget_ms: float = 100) -> tuple[float, Any]:
    """Median wall time in ms, after one warm-up call, and the last result."""
    once(call)
    times: list[float] = []
    while len(times) < 25 and sum(times) < budget_ms:
        result = None  # Frees the previous result before the next is made.
        elapsed, result = once(call)
        times.append(elapsed)
    return statistics.median(times), result


def search_each(search: Search, batches: Sequence[Array], k: int) -> list[Array]:
    return [search(batch, k) for batch in batches]


@cache
def truth(name: str, k: int) -> torch.Tensor:
    kth = w.kth_distance(*w.load(name), k)
    torch.cuda.empty_cache()
    return kth


class Run:
    """One library's measurements. Each suite is a method that takes the names of data sets."""

    def __init__(self, library: str, out: TextIO) -> None:
        self.name, self.lib, self.out = library, LIBRARIES[library](), out
        card = torch.cuda.get_device_name() if w.DEVICE == "cuda" else "cpu"
        self.stamp = {"card": card, "scale": w.SCALE, "run": time.time_ns()}

    def record(self, case: str, variant: str, ms: float, **quality: float) -> None:
        row = {"library": self.name, "case": case, "variant": variant, "ms": float(f"{ms:.4g}")}
        row |= {key: float(f"{value:.6g}") for key, value in quality.items()}
        print(json.dumps(row | self.stamp), file=self.out, flush=True)

    @contextlib.contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        """A failing case is reported and left unrecorded; the others still run."""
        try:
            yield
        except Exception as error:
            print(f"FAILED {self.name} {case}: {error!r:.300}", flush=True)

    def search(
        self, case: str, variant: str, search: Search, name: str, batch: int, k: int
    ) -> None:
        """Records the median time of a call over distinct batches, after a warm-up pass."""
        base, queries = w.load(name)
        queries = queries[: batch * 200]
        calls = [partial(search, self.lib.convert(part), k) for part in queries.split(batch)]
        ids = torch.cat([tensor(once(call)[1]) for call in calls])
        if ids.shape != (len(queries), k):
            raise ValueError(f"answer has shape {tuple(ids.shape)}, not {(len(queries), k)}")
        if len(calls) == 1:
            ms = timed(calls[0], budget_ms=30)[0]
        else:
            ms = statistics.median(once(call)[0] for call in calls)
        found = w.recall(base, queries, ids, truth(name, k)[: len(queries)])
        self.record(case, variant, ms, recall=found)

    def curves(self, kind: str, name: str, indexes: Indexes) -> None:
        """Records each index's build time, then its time and recall at every search setting."""
        for variant, build, searches in indexes:
            with self.attempt(f"{kind} {name} {variant}"):
                ms, index = timed(build)
                self.record(f"{kind} {name} build", variant, ms)
                for setting, search in searches(index):
                    for batch in (10_000, 1):
                        case = f"{kind} {name} batch={batch} k=10"
                        with self.attempt(f"{case} {setting}"):
                            self.search(case, f"{variant}; {setting}", search, name, batch, 10)

    def pairwise(self, _data: Sequence[str]) -> None:
        for metric, m, n, d in [
            ("sqeuclidean", 1024, 1024, 1024),
            ("sqeuclidean", 1024, 16384, 8192),
            ("sqeuclidean", 16384, 16384, 128),
            ("cityblock", 8192, 8192, 128),
        ]:
            case = f"pairwise {metric} {m}x{n}x{d}"
            x, y = w.normal(w.scaled(m, 64), d, seed=1), w.normal(w.scaled(n, 64), d, seed=2)
            p = 2 if metric == "sqeuclidean" else 1
            exact = torch.cdist(x[-64:].double(), y.double(), p=p) ** p
            with self.attempt(case):
                for variant, call in self.lib.pairwise(*map(self.lib.convert, (x, y)), metric):
                    ms, out = timed(call)
                    error = ((tensor(out)[-64:] - exact).abs() / exact).max().item()
                    self.record(case, variant, ms, error=error)

    def argmin(self, _data: Sequence[str]) -> None:
        for d, n in [(4, 256), (8, 1024), (16, 4096), (32, 1024), (128, 1024), (512, 4096)]:
            case = f"argmin 1Mx{d} to {n}"
            x, centres = w.normal(w.scaled(1_000_000), d, seed=1), w.normal(n, d, seed=2)
            sample = x[-200_000:]
            kth = w.kth_distance(centres, sample, 1)
            with self.attempt(case):
                for variant, call in self.lib.argmin(*map(self.lib.convert, (x, centres))):
                    ms, labels = timed(call)
                    ids = tensor(labels)[-len(sample) :, None]
                    self.record(case, variant, ms, recall=w.recall(centres, sample, ids, kth))

    def kmeans(self, data: Sequence[str]) -> None:
        for name in data or ("sift", "embed", "deep"):
            x = w.load(name)[0]
            for clusters, seeded in KMEANS_SHAPES.get(name, [(1024, True)]):
                work = "20 iterations" if seeded else "k-means++ and 20 iterations"
                case = f"kmeans {name} k={clusters} {work}"
                k = w.scaled(clusters, 8)
                init = self.lib.convert(x[:k].clone()) if seeded else None
                with self.attempt(case):
                    for variant, call in self.lib.kmeans(self.lib.convert(x), k, init, 20):
                        ms, (centres, n_iter) = timed(call)
                        inertia = w.inertia(x, tensor(centres))
                        self.record(case, variant, ms, inertia=inertia, n_iter=n_iter)

    def knn(self, data: Sequence[str]) -> None:
        for name in data or ("sift", "embed", "points", "blobs"):
            shapes = [(10_000, 10), (1, 10), (10_000, 100), (10_000, 1000)]
            shapes = shapes[: {"sift": 4, "blobs": 1}.get(name, 3)]
            with self.attempt(f"knn {name}"):
                for variant, search in self.lib.knn(self.lib.convert(w.load(name)[0])):
                    for batch, k in shapes:
                        case = f"knn {name} batch={batch} k={k}"
                        if self.name == "flashlib" and (k > 100 or (k > 10 and name != "sift")):
                            continue  # its kernels take minutes to compile at large k
                        with self.attempt(case):
                            self.search(case, variant, search, name, batch, k)

    def ivfpq(self, data: Sequence[str]) -> None:
        for name in data or ("sift", "embed", "deep"):
            x = w.load(name)[0]
            n_lists, pq_dim = PQ_SHAPES.get(name, (1024, x.shape[1] // 4))
            indexes = self.lib.ivfpq(self.lib.convert(x), w.scaled(n_lists, 16), pq_dim)
            self.curves("ivfpq", name, indexes)

    def ivfflat(self, data: Sequence[str]) -> None:
        for name in data or ("sift", "embed", "deep"):
            x, n_lists = w.load(name)[0], PQ_SHAPES.get(name, (1024,))[0]
            indexes = self.lib.ivfflat(self.lib.convert(x), w.scaled(n_lists, 16))
            self.curves("ivfflat", name, indexes)

    def cagra(self, data: Sequence[str]) -> None:
        for name in data or ("sift", "embed", "deep"):
            self.curves("cagra", name, self.lib.cagra(self.lib.convert(w.load(name)[0])))

    def batches(self, _data: Sequence[str]) -> None:
        """The search that builds a graph: 100,000 base rows as queries, k=129, in batches."""
        x = w.load("blobs")[0]
        queries = x[: w.scaled(100_000)]
        kth = w.kth_distance(x, queries[:1000], 129)
        with self.attempt("batches"):
            indexes = self.lib.ivfpq(self.lib.convert(x), w.scaled(1000, 16), 240, (10,), (1,))
            for _, build, searches in indexes:
                index = build()
                for setting, search in searches(index):
                    for batch in (1042, 2084, 4168, 8334, 16668, 33334):
                        parts = [self.lib.convert(part) for part in queries.split(batch)]
                        ms = timed(partial(search_each, search, parts, 129))[0]
                        ids = tensor(once(partial(search, parts[0], 129))[1])[:1000]
                        found = w.recall(x, queries[:1000], ids, kth)
                        self.record(f"batches blobs batch={batch} k=129", setting, ms, recall=found)


def main(library: str, path: str, *arguments: str) -> None:
    if library not in LIBRARIES or any(a.partition(":")[0] not in SUITES for a in arguments):
        sys.exit(f"{__doc__}libraries: {', '.join(LIBRARIES)}\nsuites: {', '.join(SUITES)}")
    with open(path, "a") as out:
        run = Run(library, out)
        for argument in arguments:
            suite, _, names = argument.partition(":")
            if not hasattr(run.lib, "ivfpq" if suite == "batches" else suite):
                continue
            with run.attempt(argument):
                ms = once(partial(getattr(run, suite), names.split(",") if names else []))[0]
                print(f"{run.name} {argument}: {ms / 1000:.0f} s", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
