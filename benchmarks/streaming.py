"""Passes over rows on the host, with memory_limit at a quarter of their bytes.

usage: streaming.py [DATA ...]

"copy" is the same pass with no work on its parts. "compute" is the same work on parts that are all
on the GPU already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import cupy
import numpy as np

import gpuknn
import workloads as w
from gpuknn._core.base.types import Metric
from gpuknn._core.device.gpu.runtime import open_runtime
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.residence import admit
from gpuknn._engines.ivf.filling import fill_lists
from gpuknn._engines.kmeans.dataset import Dataset
from indexes import MIB, Peak
from measure import once, timed


def compare(title: str, X: np.ndarray, one_pass: Callable[[], object]) -> None:
    card, resident = open_runtime(None), cupy.asarray(X)
    sizes = []

    def already_there(_: Any, dtype: Any, size: int) -> Iterator[Any]:
        sizes.append(size)
        return (resident[first : first + size] for first in range(0, len(X), size))

    both = timed(one_pass)[0]
    with mock.patch.object(card, "feed", already_there):
        compute = timed(one_pass)[0]
    copy = timed(lambda: sum(1 for _ in card.feed(X, X.dtype, sizes[-1])))[0]
    print(
        f"  {title}: pass {both:.1f} ms, copy {copy:.1f} ({X.nbytes / copy / 1e6:.0f} GB/s), "
        f"compute {compute:.1f}: {both / max(copy, compute):.2f} times the longer"
    )


def peak_of(title: str, limit: int, call: Callable[[], Any]) -> Any:
    with Peak() as used:
        ms, result = once(call)
    print(f"  {title}: {ms:,.0f} ms, peak {used.maximum / MIB:,.0f} of {limit / MIB:,.0f} MiB")
    return result


def measure(X: np.ndarray, Q: np.ndarray, limit: int) -> None:
    backend = select_backend("cuda")

    def fit_and_search(model: Any) -> Any:
        model.fit(X).kneighbors(Q)
        return model

    exact = peak_of("NearestNeighbors", limit, lambda: fit_and_search(gpuknn.NearestNeighbors(10)))
    for count in 1, len(Q):
        compare(f"{count:,} queries", X, functools.partial(exact.kneighbors, Q[:count]))

    model = gpuknn.KMeans(1024, init=X[:: len(X) // 1024][:1024], max_iter=10, tol=0)
    centres = peak_of("KMeans, 10 steps", limit, lambda: model.fit(X)).cluster_centers_
    data = Dataset(backend, admit(backend, X, X.dtype), None, Metric("euclidean"), "exact")
    data.partition.place(centres)
    compare("a step of 1,024 centres", X, data.partition.step)

    quantiser = peak_of(
        "IVFPQIndex", limit, lambda: fit_and_search(gpuknn.IVFPQIndex(10, random_state=0))
    )._fitted.quantiser
    with mock.patch("gpuknn._engines.ivf.filling.arrange_lists"):
        compare("encoding", X, lambda: fill_lists(backend, quantiser, X, X.dtype, None))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["sift", "embed"]:
        rows, queries = (tensor.cpu().numpy() for tensor in w.load(name))
        print(f"{name}, {rows.nbytes / MIB:,.0f} MiB")
        with gpuknn.config_context(memory_limit=rows.nbytes // 4):
            measure(rows, queries, rows.nbytes // 4)
