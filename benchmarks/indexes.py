"""The approximate indexes at their defaults, their memory, and how a graph's build scales.

usage: indexes.py [defaults] [memory] [compression] [scaling]
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import cupy
import torch

import gpuknn
import workloads as w
from libraries import array
from measure import once, timed, truth

MIB = 2**20


class Peak(cupy.cuda.MemoryHook):
    """The most bytes that were in use at once."""

    def __init__(self) -> None:
        self.now = self.maximum = 0

    def malloc_postprocess(self, **call: Any) -> None:
        self.now += call["mem_size"]
        self.maximum = max(self.maximum, self.now)

    def free_postprocess(self, **call: Any) -> None:
        self.now -= call["mem_size"]


def search_line(index: Any, name: str, k: int = 10) -> str:
    base, queries = w.load(name)
    ms, (_, found) = timed(lambda: index.kneighbors(array(queries), k), budget_ms=30)
    recall = w.recall(base, queries, torch.from_dlpack(found), truth(name, k))
    return f"k={k}: recall {recall:.4f} in {ms:.2f} ms"


def singly(index: Any, name: str, k: int) -> str:
    """The recall of 1,000 queries, each in a call of its own."""
    base, queries = w.load(name)
    found = [index.kneighbors(array(query), k)[1] for query in queries[:1000].split(1)]
    ids = torch.cat([torch.from_dlpack(part) for part in found])
    return f"{w.recall(base, queries[:1000], ids, truth(name, k)[:1000]):.4f}"


def defaults() -> None:
    """The target is a recall of 0.95, on queries that the index has never seen."""
    for name in ("sift", "embed", "deep"):
        for kind in (gpuknn.IVFFlatIndex, gpuknn.IVFPQIndex, gpuknn.CAGRAIndex):
            index = kind(10, random_state=0)
            ms = once(partial(index.fit, array(w.load(name)[0])))[0]
            searches = "; ".join(search_line(index, name, k) for k in (10, 100))
            if kind is gpuknn.CAGRAIndex:
                searches += (
                    f"; one at a time, {singly(index, name, 10)} and {singly(index, name, 100)}"
                )
            print(
                f"{name} {kind.__name__}: fit {ms:.0f} ms, recall_ {index.recall_:.4f}; {searches}"
            )


def memory() -> None:
    x = array(w.load("sift")[0])
    index = gpuknn.IVFPQIndex(10, pq_dim=64, n_probes=64, store_vectors=None, random_state=0)
    with Peak() as built:
        index.fit(x)
    print(f"IVF-PQ with 64-byte codes and no vectors: {built.now / len(x):.1f} bytes a row in all")
    with Peak() as searched:
        answers = index.kneighbors(x)
    workspace = searched.maximum - sum(part.nbytes for part in answers)
    print(f"workspace of {len(x):,} queries: {workspace / MIB:.0f} MiB")


def compression() -> None:
    for name in ("sift", "embed"):
        for kind in ("int8", "fp16", "pq", None):
            index = gpuknn.CAGRAIndex(itopk_size=32, compression=kind, random_state=0)
            index.fit(array(w.load(name)[0]))
            print(f"{name} {kind}, itopk_size=32: {search_line(index, name)}")


def scaling() -> None:
    for name, share in (("sift", 1), ("embed", 1), ("deep", 10), ("deep", 1)):
        x = array(w.load(name)[0])
        x = x[: len(x) // share]
        with Peak() as used:
            ms = once(partial(gpuknn.CAGRAIndex(itopk_size=64, random_state=0).fit, x))[0]
        limit = 1.6 * x.nbytes + 3 * 4 * 128 * len(x) + 1024 * MIB
        held = f"{used.maximum / MIB:,.0f} MiB of {limit / MIB:,.0f} allowed"
        print(f"graph of {len(x):,} rows of {name}: {ms:.0f} ms, {held}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (defaults, memory, compression, scaling)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
