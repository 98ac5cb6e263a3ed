"""Times gpuknn on work that users have and the peers' benchmarks leave out.

usage: wider.py OUT.jsonl SUITE[:DATA,DATA] ...
Then hold OUT.jsonl against targets.json with check.py.
"""

from __future__ import annotations

import contextlib
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

import workloads as w
from clusters import clusters
from generated import Generated
from jobs import jobs
from libraries import array
from measure import once, tensor, timed
from portable import portable
from searching import GRADED, K, grader, make, search
from serving import serving
from untuned import untuned, wide

GRADED_AT_SCALE = 500
INDEXES = ("IVFFlatIndex", "IVFPQIndex", "CAGRAIndex")
STAMP = {
    "card": torch.cuda.get_device_name() if w.DEVICE == "cuda" else "cpu",
    "scale": w.SCALE,
    "run": time.time_ns(),
}


@contextlib.contextmanager
def case(name: str) -> Iterator[dict[str, Any]]:
    """Yield a dict for the case's figures. A case that fails is recorded with its error."""
    figures: dict[str, Any] = {}
    try:
        yield figures
        figures = {key: float(f"{value:.6g}") for key, value in figures.items()}
    except Exception as error:
        figures = {"error": f"{error!r:.160}"}
    print(name, figures, flush=True)
    with open(sys.argv[1], "a") as out:
        print(json.dumps({"case": name, **figures, **STAMP}), file=out)
    gc.collect()
    if w.DEVICE == "cuda":
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()


def unlike_kinds(x: Tensor, q: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the name, the rows and the queries of each way to differ from a sample of the rows."""
    spread, fifth = (x[:1000] - x.mean(0)).norm(dim=1).mean(), x[: len(x) // 5]

    def noise(count: int, seed: int) -> Tensor:
        return spread * normalize(w.normal(count, x.shape[1], seed=seed))

    yield "ordinary", x, q
    yield "copies", fifth.repeat(5, 1), q
    yield "near copies", fifth.repeat(5, 1) + 0.04 * noise(5 * len(fifth), 3), q
    yield "mean of 3", x, (q + q.roll(1, 0) + q.roll(2, 0)) / 3
    yield "shifted", x, q + noise(1, 7) + 0.7 * noise(len(q), 9)


def unlike(data: Sequence[str]) -> None:
    """Default indexes, on rows and queries that differ from a sample of the rows."""
    for name in data or ("sift", "embed"):
        for kind, x, q in unlike_kinds(*w.load(name)):
            grade = grader(x, q)
            for index in INDEXES:
                with case(f"unlike {name} {kind} {index}") as out:
                    model = make(index)
                    out |= search(model, array(x), array(q), grade)
                    singly = (model.kneighbors(array(one))[1] for one in q[:GRADED].split(1))
                    out["recall_singly"] = grade(torch.cat(list(map(tensor, singly))))


def casts_of(name: str, x: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
    """The types that such rows come in."""
    if name == "sift":
        return {"float32": Tensor.float, "uint8": Tensor.byte}
    step = x.abs().max() / 127
    return {
        "float32": Tensor.float,
        "float16": Tensor.half,
        "bfloat16": Tensor.bfloat16,
        "int8": lambda rows: (rows / step).round().clamp(-127, 127).char(),
    }


def pack_bits(bits: Tensor) -> Tensor:
    weights = 2 ** torch.arange(7, -1, -1, device=w.DEVICE, dtype=torch.uint8)
    return (bits.reshape(len(bits), -1, 8) * weights).sum(2, dtype=torch.uint8)


def types(data: Sequence[str]) -> None:
    """Narrow element types, packed bits, and float32 screened on int8."""
    for name in data or ("embed", "sift"):
        x, q = w.load(name)
        for kind, cast in casts_of(name, x).items():
            rows, queries = cast(x), cast(q)
            grade = grader(rows, queries)
            indexes = () if kind == "float32" else ("IVFFlatIndex", "CAGRAIndex")
            for index in ("NearestNeighbors", *indexes):
                with case(f"types {name} {kind} {index}") as out:
                    model = make(index)
                    out |= search(model, rows, queries, grade)
                    out["one_query_ms"] = timed(partial(model.kneighbors, queries[:1]))[0]
        if name != "sift":
            bits, asked = x > x.mean(0), q > x.mean(0)
            packed, grade = [array(pack_bits(each)) for each in (bits, asked)], grader(bits, asked)
            for index in ("NearestNeighbors", "CAGRAIndex"):
                with case(f"types {name} bits {index}") as out:
                    out |= search(
                        make(index, metric="bitwise_hamming"), packed[0], packed[1], grade
                    )
    if not data:
        w.load.cache_clear()
        source = Generated(20_000_000, 768, 32, torch.float16)
        with case("types 20Mx768 float16 NearestNeighbors") as out:
            grade = source.grader(GRADED, K)
            queries = array(source.queries[:1000])
            out |= search(make("NearestNeighbors"), array(source[:]), queries, grade)


def codes(data: Sequence[str]) -> None:
    """Indexes that search short codes, with and without their vectors."""
    models: dict[str, tuple[str, dict[str, Any]]] = {
        "IVFRaBitQIndex": ("IVFRaBitQIndex", {}),
        "IVFRaBitQIndex codes only": ("IVFRaBitQIndex", {"store_vectors": None}),
        "IVFPQIndex codes only": ("IVFPQIndex", {"store_vectors": None}),
        "CAGRAIndex pq": ("CAGRAIndex", {"compression": "pq"}),
    }
    for name in data or ("embed", "sift"):
        x, q = w.load(name)
        grade = grader(x, q)
        for label, (index, params) in models.items():
            with case(f"codes {name} {label}") as out:
                out |= search(make(index, **params), array(x), array(q), grade)


def at_scale(name: str, source: Generated, index: str, **params: Any) -> None:
    w.load.cache_clear()
    with case(f"{name} {index}") as out:
        model, queries = make(index, **params), array(source.queries)
        out |= search(model, source, queries, source.grader(GRADED_AT_SCALE, K))
        out["one_query_ms"] = timed(lambda: model.kneighbors(queries[:1]))[0]


def hundred(indexes: Sequence[str]) -> None:
    """100 million rows from a source."""
    if not indexes or "IVFRaBitQIndex" in indexes:
        source = Generated(10**8, 96, 20, torch.float32)
        at_scale("hundred", source, "IVFRaBitQIndex", store_vectors=None)
    if not indexes or "CAGRAIndex" in indexes:
        source = Generated(10**8, 96, 20, torch.float16)
        at_scale("hundred", source, "CAGRAIndex", graph_degree=32, intermediate_graph_degree=64)


def billion(_: Sequence[str]) -> None:
    """A billion rows from a source, as codes alone."""
    source = Generated(10**9, 96, 20, torch.float32)
    at_scale("billion", source, "IVFRaBitQIndex", bits=4, store_vectors=None, target_recall=0.87)


SUITES: dict[str, Callable[[Sequence[str]], None]] = {
    **{suite.__name__: suite for suite in (unlike, types, codes, hundred, billion)},
    "clusters": partial(clusters, case),
    "portable": partial(portable, case),
    "serving": partial(serving, case),
    "jobs": partial(jobs, case),
    "untuned": partial(untuned, case),
    "wide": partial(wide, case),
}

if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for argument in sys.argv[2:]:
        suite, _, names = argument.partition(":")
        seconds = once(partial(SUITES[suite], names.split(",") if names else []))[0] / 1000
        print(f"{argument}: {seconds:.0f} s", flush=True)
