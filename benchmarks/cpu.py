"""Time the CPU backend against scikit-learn's brute force, for ``fit`` plus ``kneighbors``.

    python benchmarks/cpu.py [--scale 8] [--repeats 5]

The two libraries take turns, and the table shows the best time of each, so that a busy machine
does not favour either. Both use every core. If ``OPENBLAS_CORETYPE`` is set, unset it (together
with ``OPENBLAS_L2_SIZE``): it can force a slower matrix product on both.
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import joblib
import numpy as np
import sklearn
import sklearn.neighbors
from threadpoolctl import threadpool_info

import gpuknn

ROWS_BY_WIDTH = {3: 30_000, 32: 30_000, 128: 20_000, 768: 6_000}
NEIGHBORS = (1, 10, 100)
BATCHES = (1, 50, 2000)

# Idle BLAS and OpenMP threads spin for a while, and would slow whichever library runs next.
SETTLE_SECONDS = 0.03


class Case(NamedTuple):
    rows: np.ndarray
    queries: np.ndarray
    k: int


def cases(scale: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for (width, n_rows), dtype in itertools.product(ROWS_BY_WIDTH.items(), ("float32", "float64")):
        rows = rng.standard_normal((scale * n_rows, width), dtype)
        for n_queries, k in itertools.product(BATCHES, NEIGHBORS):
            yield Case(rows, rng.standard_normal((n_queries, width), dtype), k)


def best_seconds(case: Case, repeats: int) -> tuple[float, float]:
    """Return gpuknn's time and scikit-learn's, having checked that they agree."""
    models = (
        gpuknn.NearestNeighbors(n_neighbors=case.k, device="cpu"),
        sklearn.neighbors.NearestNeighbors(n_neighbors=case.k, algorithm="brute"),
    )
    seconds = np.empty((repeats, 2))
    distances = {}
    for repeat, (side, model) in itertools.product(range(repeats), enumerate(models)):
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        distances[side], _ = model.fit(case.rows).kneighbors(case.queries)
        seconds[repeat, side] = time.perf_counter() - start
    np.testing.assert_allclose(distances[0], distances[1], rtol=1e-4)
    return tuple(seconds.min(axis=0))


def describe_machine() -> str:
    blas = {
        f"{library['internal_api']} ({library.get('architecture')})"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    return f"{joblib.cpu_count()} cores, {', '.join(blas)}, scikit-learn {sklearn.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1, help="multiplies the row counts")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(describe_machine(), end="\n\n")
    print("|    Rows | Width | Type    | Queries |   k | gpuknn ms | scikit-learn ms | Ratio |")
    print("|--------:|------:|---------|--------:|----:|----------:|----------------:|------:|")
    ratios = []
    for case in cases(args.scale):
        ours, theirs = best_seconds(case, args.repeats)
        ratios.append(ours / theirs)
        n_rows, width = case.rows.shape
        print(
            f"| {n_rows:7,} | {width:5} | {case.rows.dtype} | {len(case.queries):7,} | {case.k:3} "
            f"| {ours * 1e3:9.1f} | {theirs * 1e3:15.1f} | {ratios[-1]:5.2f} |",
            flush=True,
        )
    print(f"\ngpuknn's time over scikit-learn's: median {np.median(ratios):.2f}", end=", ")
    print(f"worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
