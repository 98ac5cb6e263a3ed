"""Time the CPU backend against scikit-learn.

    python benchmarks/cpu.py [knn | drop-in | kmeans | kmeans++ | argmin | calibration]
                             [--scale 8] [--repeats 5] [--cpu-time]

``knn`` is ``fit`` plus ``kneighbors`` against brute force, ``kmeans`` is ``KMeans.fit`` for 20
iterations from given centres, ``kmeans++`` is ``kmeans_plusplus``, and ``argmin`` is
``pairwise_distances_argmin_min``. ``drop-in`` leaves both libraries at their defaults, so that
scikit-learn uses its trees: ``fit`` plus a search on few features, and then searches alone.
``calibration`` instead times ``IVFFlatIndex.fit`` against the same with ``n_probes`` given.

The two libraries take turns, and the table shows the best time of each, so that a busy machine
does not favour either. Both use every core. On a machine that is never quiet, run under
``taskset -c 0`` with ``--cpu-time``, which compares one thread with one thread.

If ``OPENBLAS_CORETYPE`` is set, unset it (together with ``OPENBLAS_L2_SIZE``): it can force a
slower matrix product on both.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import sklearn
import sklearn.cluster
import sklearn.metrics
import sklearn.neighbors
from threadpoolctl import threadpool_info

import gpuknn

DTYPES = ("float32", "float64")

ROWS_BY_WIDTH = {3: 30_000, 32: 30_000, 128: 20_000, 768: 6_000}
NEIGHBORS = (1, 10, 100)
BATCHES = (1, 50, 2000)

# For each width, the rows that go with each number of centres. The largest shapes have few rows,
# so that a comparison takes about a minute or less on two cores.
ROWS_BY_CENTRES = {
    3: {8: 100_000, 64: 50_000, 1024: 20_000},
    32: {8: 50_000, 64: 50_000, 1024: 10_000},
    128: {8: 30_000, 64: 20_000, 1024: 5_000},
    768: {8: 10_000, 64: 10_000, 1024: 2_000},
}
ITERATIONS = 20

DEFAULT_REPEATS = 3
SECONDS_PER_CASE = 1

# Idle BLAS and OpenMP threads spin for a while, and would slow whichever library runs next.
SETTLE_SECONDS = 0.03


class Case(NamedTuple):
    """Two calls that do the same work, and return values that agree within ``tolerance``."""

    rows: np.ndarray
    sizes: dict[str, int | str]
    ours: Callable[[], object]
    theirs: Callable[[], object]
    tolerance: float = 1e-4
    names: tuple[str, str] = ("gpuknn", "scikit-learn")


def knn_cases(scale: int) -> Iterator[Case]:
    def search(model, rows, queries):
        return model.fit(rows).kneighbors(queries)[0]

    rng = np.random.default_rng(0)
    for (width, n_rows), dtype in itertools.product(ROWS_BY_WIDTH.items(), DTYPES):
        rows = rng.standard_normal((scale * n_rows, width), dtype)
        for n_queries, k in itertools.product(BATCHES, NEIGHBORS):
            queries = rng.standard_normal((n_queries, width), dtype)
            models = (
                gpuknn.NearestNeighbors(n_neighbors=k),
                sklearn.neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute"),
            )
            calls = (partial(search, model, rows, queries) for model in models)
            yield Case(rows, {"Queries": n_queries, "k": k}, *calls)


def drop_in_cases(scale: int) -> Iterator[Case]:
    def own_neighbors(model, rows):
        return model.fit(rows).kneighbors()[0]

    def within(model, queries):
        return [len(found) for found in model.radius_neighbors(queries)[1]]

    def one_by_one(model, queries):
        return [model.kneighbors(query[None])[0] for query in queries]

    def models(**parameters):
        return (module.NearestNeighbors(**parameters) for module in (gpuknn, sklearn.neighbors))

    rng = np.random.default_rng(0)
    places = rng.uniform((-1, -np.pi), (1, np.pi), (scale * 20_000, 2))
    plane, space, wider = (rng.standard_normal((scale * 30_000, width)) for width in (2, 3, 5))
    for metric, rows, parameters in (
        ("haversine", places, {}),
        ("euclidean", plane, {}),
        ("euclidean", np.round(20 * plane), {}),  # Copies and ties.
        ("euclidean", wider.astype(np.float32), {}),
        ("manhattan", space, {}),
        ("chebyshev", space, {}),
        ("minkowski", space, {"p": 3}),
    ):
        calls = (partial(own_neighbors, m, rows) for m in models(metric=metric, **parameters))
        yield Case(rows, {"Metric": metric, "Queries": len(rows), "Call": "fit, k=5"}, *calls)
    for metric, rows, radius in (
        ("haversine", places, 0.01),
        ("haversine", places, 0.05),
        ("haversine", places, 0.25),  # Hundreds of rows for each query.
        ("euclidean", plane, 0.05),
        ("euclidean", plane, 0.25),
        ("manhattan", space, 1.0),
    ):
        fitted = (model.fit(rows) for model in models(metric=metric, radius=radius))
        calls = (partial(within, model, rows[:5000]) for model in fitted)
        yield Case(rows, {"Metric": metric, "Queries": 5000, "Call": f"r={radius}"}, *calls)
    for width, metric in itertools.product((128, 384), ("euclidean", "cosine")):
        rows, queries = (rng.standard_normal((n, width), np.float32) for n in (scale * 20_000, 10))
        calls = (partial(one_by_one, model.fit(rows), queries) for model in models(metric=metric))
        yield Case(rows, {"Metric": metric, "Queries": 10, "Call": "one by one"}, *calls)


def rows_and_centres(scale: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows with no clusters in them, on which k-means is slow to settle."""
    rng = np.random.default_rng(0)
    for (width, shapes), dtype in itertools.product(ROWS_BY_CENTRES.items(), DTYPES):
        for n_centres, n_rows in shapes.items():
            yield tuple(rng.standard_normal((n, width), dtype) for n in (scale * n_rows, n_centres))


def kmeans_cases(scale: int) -> Iterator[Case]:
    def fit(KMeans, rows, start):
        model = KMeans(len(start), init=start, n_init=1, max_iter=ITERATIONS, tol=0)
        return model.fit(rows).inertia_

    for rows, centres in rows_and_centres(scale):
        classes = gpuknn.KMeans, sklearn.cluster.KMeans
        calls = (partial(fit, KMeans, rows, rows[: len(centres)]) for KMeans in classes)
        yield Case(rows, {"Centres": len(centres)}, *calls, tolerance=1e-2)


def seeding_cases(scale: int) -> Iterator[Case]:
    def count_seeds(kmeans_plusplus, rows, n_centres):
        """The seeds themselves part ways at the first near tie."""
        return len(set(kmeans_plusplus(rows, n_centres, random_state=0)[1]))

    for rows, centres in rows_and_centres(scale):
        functions = gpuknn.kmeans_plusplus, sklearn.cluster.kmeans_plusplus
        calls = (partial(count_seeds, function, rows, len(centres)) for function in functions)
        yield Case(rows, {"Centres": len(centres)}, *calls)


def argmin_cases(scale: int) -> Iterator[Case]:
    def distances(module, rows, centres):
        return module.pairwise_distances_argmin_min(rows, centres)[1]

    for rows, centres in rows_and_centres(4 * scale):
        calls = (partial(distances, module, rows, centres) for module in (gpuknn, sklearn.metrics))
        yield Case(rows, {"Centres": len(centres)}, *calls)


def calibration_cases(scale: int) -> Iterator[Case]:
    """Rows around topics, on a surface of 32 dimensions."""

    def fit(rows, n_probes):
        return gpuknn.IVFFlatIndex(n_probes=n_probes, random_state=0).fit(rows).list_sizes_

    rng = np.random.default_rng(0)
    for width in (128, 384, 768):
        topics = rng.standard_normal((200, 32))[rng.integers(200, size=scale * 20_000)]
        rows = rng.normal(topics, 0.8) @ rng.standard_normal((32, width))
        rows = rng.normal(rows).astype(np.float32)
        calls = (partial(fit, rows, n_probes) for n_probes in ("auto", 10))
        yield Case(rows, {}, *calls, names=("calibrated", "uncalibrated"))


COMPARISONS = {
    "knn": knn_cases,
    "drop-in": drop_in_cases,
    "kmeans": kmeans_cases,
    "kmeans++": seeding_cases,
    "argmin": argmin_cases,
    "calibration": calibration_cases,
}


def timed(call: Callable[[], object], clock: Callable[[], float]) -> tuple[float, object]:
    time.sleep(SETTLE_SECONDS)
    start = clock()
    result = call()
    return clock() - start, result


def best_seconds(
    case: Case, repeats: int | None, clock: Callable[[], float]
) -> tuple[float, float]:
    """Return gpuknn's time and scikit-learn's, having checked that they agree."""
    seconds = []
    for _ in range(repeats or DEFAULT_REPEATS):
        times, results = zip(timed(case.ours, clock), timed(case.theirs, clock), strict=True)
        np.testing.assert_allclose(*results, rtol=case.tolerance)
        seconds.append(times)
        if repeats is None and np.sum(seconds) > SECONDS_PER_CASE:
            break
    return tuple(np.min(seconds, axis=0))


def describe_machine() -> str:
    blas = {
        f"{library['internal_api']} ({library.get('architecture')})"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    return f"{joblib.cpu_count()} cores, {', '.join(blas)}, scikit-learn {sklearn.__version__}"


def print_row(cells: dict[str, str], with_heading: bool) -> None:
    widths = [max(7, len(name)) for name in cells]
    heading = [list(cells), [":".rjust(width, "-") for width in widths]] if with_heading else []
    for line in (*heading, cells.values()):
        print("|", " | ".join(map(str.rjust, line, widths)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparison", nargs="?", choices=COMPARISONS, default="knn")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the row counts")
    parser.add_argument("--repeats", type=int, help="by default up to 3, fewer for slow cases")
    parser.add_argument("--cpu-time", action="store_true", help="instead of the wall clock's")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    gpuknn.set_config(device="cpu")
    print(describe_machine(), end="\n\n")
    ratios = []
    for case in COMPARISONS[args.comparison](args.scale):
        ours, theirs = best_seconds(case, args.repeats, clock)
        cells = {
            "Rows": f"{len(case.rows):,}",
            "Width": str(case.rows.shape[1]),
            "Type": str(case.rows.dtype),
            **{
                name: size if isinstance(size, str) else f"{size:,}"
                for name, size in case.sizes.items()
            },
            f"{case.names[0]} ms": f"{ours * 1e3:.1f}",
            f"{case.names[1]} ms": f"{theirs * 1e3:.1f}",
            "Ratio": f"{ours / theirs:.2f}",
        }
        print_row(cells, with_heading=not ratios)
        ratios.append(ours / theirs)
    print(f"\n{' over '.join(case.names)}: median {np.median(ratios):.2f}", end=", ")
    print(f"worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
