"""stress.py's `queries`, `widths` and `scaling`: sizes far from the usual ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import workloads as w
from checks import Cases, require
from indexes import MIB, Peak
from libraries import array
from measure import once, tensor
from searching import grader
from subjects import DEFAULTS, Searcher, make_job

MAX_GROWTH = 1.5
"""Of time or memory, beyond that of the job."""


def rows(count: int, width: int, seed: int = 0) -> Tensor:
    """Rows near a subspace of up to 12 dimensions."""
    rank = min(width, 12)
    return w.normal(w.scaled(count, 300), rank, seed=seed + 1) @ w.normal(rank, width, seed=0)


def ask(model: Any, queries: Tensor) -> Any:
    if hasattr(model, "kneighbors"):
        return model.kneighbors(array(queries), return_distance=False)
    return model.predict(array(queries))


def require_recall(searcher: Searcher, share: float, least: float, line: str) -> str:
    require(share >= (1 if searcher.is_exact else least), line := f"{line}, recall {share:.3f}")
    return line


def many_queries(searcher: Searcher) -> str:
    X, Q = rows(1_000_000, 128), rows(1_000_000, 128, seed=1)
    index, step = searcher.make().fit(array(X)), w.scaled(1000)
    with Peak() as used:
        ms, found = once(partial(ask, index, Q))
    line = f"{len(Q):,} queries in {ms:.0f} ms and {used.maximum / MIB:,.0f} MiB"
    return require_recall(searcher, grader(X, Q[::step])(tensor(found)[::step]), 0.94, line)


def queries() -> Cases:
    for name, searcher in DEFAULTS.items():
        yield name, partial(many_queries, searcher)


def search_at(width: int, searcher: Searcher) -> str:
    X, Q = rows(8000, width), rows(300, width, seed=1)
    ms, index = once(partial(searcher.make().fit, array(X)))
    return require_recall(searcher, grader(X, Q)(tensor(ask(index, Q))), 0.93, f"fit {ms:.0f} ms")


def cluster_at(width: int) -> str:
    model = make_job("KMeans", width).fit(array(X := rows(8000, width)))
    gaps = torch.cdist(X.double(), tensor(model.cluster_centers_).double())
    own = gaps.gather(1, tensor(model.labels_)[:, None].long())[:, 0]
    require((own <= gaps.amin(1) * (1 + 1e-5) + 1e-7).all(), "a label is not the nearest centre")
    return "the labels are the nearest centres"


def widths() -> Cases:
    for width in 1, 4097, 16_384:
        for name, searcher in DEFAULTS.items():
            yield f"{width} {name}", partial(search_at, width, searcher)
        yield f"{width} KMeans", partial(cluster_at, width)


def grow(make: Callable[[], Any], data: Callable[[], Tensor]) -> str:
    """Ten times the rows. An index's lists grow in number too, so its job grows a little more."""
    X, Q = data(), rows(10_000, 128, seed=1)

    def cost(count: int) -> tuple[float, int]:
        with Peak() as used:
            ms = once(lambda: ask(make().fit(array(X[:count])), Q))[0]
        return ms, used.maximum

    cost(len(X))  # This fills the memory pool.
    time, memory = np.divide(cost(len(X)), min(cost(len(X) // 10) for _ in range(2)))
    line = f"{time:.1f} times the time, {memory:.1f} times the memory"
    require(max(time, memory) <= 10 * MAX_GROWTH, line)
    return line


def scaling() -> Cases:
    data = cache(partial(rows, 10_000_000, 128))
    yield "KMeans", partial(grow, partial(make_job, "KMeans", 128), data)
    for name, searcher in DEFAULTS.items():
        yield name, partial(grow, partial(searcher.make, 32), data)
