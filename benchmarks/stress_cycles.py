"""stress.py's `cycles`: models come and go with the collector off, and memory stays flat."""

from __future__ import annotations

import ctypes
import gc
import io
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import gpuknn
import workloads as w
from checks import Cases, require
from indexes import MIB
from subjects import JOBS, SEARCHERS, Searcher, answers, keys, make_job, make_rows

WIDTH = 48
N_ROWS = w.scaled(6000, 600)
INDEX_CYCLES, OTHER_CYCLES, WARM_UP = w.scaled(40, 2), w.scaled(80, 2), 4
"""Of each subject. They come to 1,000."""
MAX_GROWTH = {"in use": 0.1, "card": 4, "host": 16}
"""In MiB, for one subject and for all together."""

Life = Callable[[np.ndarray, Any, bool], None]
Growths = list[tuple[int, np.ndarray]]
"""Each subject's cycles, and what they added to `memory_in_use`."""


def memory_in_use() -> np.ndarray:
    """In MiB: the pool's live blocks, all that the card has given out, and the resident pages."""
    cupy.cuda.runtime.deviceSynchronize()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    ctypes.CDLL(None).malloc_trim(0)
    free, total = cupy.cuda.runtime.memGetInfo()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([pool.used_bytes(), total - free, pages * resource.getpagesize()]) / MIB


def serve(searcher: Searcher, X: np.ndarray, xp: Any, is_long: bool) -> None:
    """A long life also has an update that replaces the structure, and a file."""
    index, queries = searcher.fitted(X, xp, 16), xp.asarray(X[:100])
    for _ in range(5):  # enough to be prepared
        index.kneighbors(X[:1])
    count = len(X) // 10 if is_long else 20
    index.add(searcher.given(X[-count:], xp), **keys(np.arange(count)))
    index.remove(keys(np.arange(count, 2 * count))["ids"])
    index.kneighbors(queries, labels=3, exclude=index.kneighbors(queries)[1])
    if is_long:
        index.save(file := io.BytesIO())
        index = gpuknn.load(io.BytesIO(file.getvalue()))
        index.kneighbors(queries)
    require(index.n_samples_live_ == len(X) - count, "rows were lost")


def fit_job(name: str, X: np.ndarray, xp: Any, _: bool) -> None:
    answers(make_job(name, WIDTH).fit(xp.asarray(X)), X[:100])


def silhouette(X: np.ndarray, xp: Any, _: bool) -> None:
    gpuknn.silhouette_samples(xp.asarray(X), np.arange(len(X)) % 7)


def graph(X: np.ndarray, xp: Any, _: bool) -> None:
    gpuknn.NearestNeighbors().fit(xp.asarray(X)).kneighbors()


def require_flat(growths: Growths) -> str:
    require(growths, "no cycle ran")
    counts, sizes = zip(*growths, strict=True)
    grown = dict(zip(MAX_GROWTH, np.sum(sizes, axis=0), strict=True))
    line = ", ".join(f"{name} {size:+.2f} MiB" for name, size in grown.items())
    require(all(grown[name] <= most for name, most in MAX_GROWTH.items()), line)
    return f"{sum(counts):,} cycles: {line}"


def repeat(life: Life, count: int, growths: Growths) -> str:
    """The rows are on the GPU and on the host by turns."""
    X = make_rows(N_ROWS, WIDTH)
    gc.disable()
    try:
        for cycle in range(-WARM_UP, count):
            if cycle == 0:
                before = memory_in_use()
            life(X, np if cycle % 2 else cupy, cycle % 10 >= 8)
        growths.append((count, memory_in_use() - before))
    finally:
        gc.enable()
    return require_flat(growths[-1:])


def cycles() -> Cases:
    lives: dict[str, Life] = {
        **{name: partial(serve, searcher) for name, searcher in SEARCHERS.items()},
        **{name: partial(fit_job, name) for name in JOBS},
        "silhouette": silhouette,
        "graph": graph,
    }
    growths: Growths = []
    for name, life in lives.items():
        is_index = name in SEARCHERS and not SEARCHERS[name].is_exact
        yield name, partial(repeat, life, INDEX_CYCLES if is_index else OTHER_CYCLES, growths)
    yield "in all", partial(require_flat, growths)
