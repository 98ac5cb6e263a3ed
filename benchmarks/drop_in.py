"""What a changed import gains: NumPy in and out, beside scikit-learn on the same machine.

usage: drop_in.py [MAX_ROWS]

Each library has its defaults and every core. A figure is the best of up to five calls.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import sklearn.cluster
import sklearn.neighbors

import gpuknn

SIZES = (1000, 3000, 10_000, 100_000, 1_000_000)
N_QUERIES = 1000
SETTLE_SECONDS = 0.05
"""Idle BLAS and OpenMP threads spin for a while, and would slow whichever library runs next."""


def make_rows(count: int, width: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    rank = min(width, 16)
    return rng.standard_normal((count, rank), np.float32) @ rng.random((rank, width), np.float32)


def search(library: Any, X: np.ndarray) -> None:
    library.neighbors.NearestNeighbors(n_neighbors=10).fit(X).kneighbors(X[:N_QUERIES])


def classify(library: Any, X: np.ndarray) -> None:
    y = np.arange(len(X)) % 10
    library.neighbors.KNeighborsClassifier().fit(X, y).predict(X[:N_QUERIES])


def cluster(library: Any, X: np.ndarray) -> None:
    library.cluster.KMeans(16, max_iter=20, tol=0, random_state=0).fit(X)


def best_ms(call: Callable[[], None]) -> float:
    time.sleep(SETTLE_SECONDS)
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.4:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def main(max_rows: int) -> None:
    sizes = [size for size in SIZES if size <= max_rows]
    print("| gpuknn / scikit-learn, ms |", " | ".join(f"{size:,} rows" for size in sizes), "|")
    for width in 3, 128:
        X = make_rows(sizes[-1], width)
        for task in search, classify, cluster:
            task(gpuknn, X)  # The first call loads kernels, and fills the memory pools.
            times = (
                [best_ms(partial(task, library, X[:size])) for library in (gpuknn, sklearn)]
                for size in sizes
            )
            cells = (f"{ours:,.1f} / {theirs:,.1f}" for ours, theirs in times)
            print(f"| {task.__name__}, width {width} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(int(sys.argv[1]) if sys.argv[1:] else SIZES[-1])
