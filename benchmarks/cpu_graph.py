"""Time CAGRAIndex's search on one CPU thread against hnswlib, at equal recall.

    YARDSTICK_SCALE=0.1 python benchmarks/cpu_graph.py [sift] [embed] [--rows 50000]

Both indexes have 64 edges a row (``M=32`` for hnswlib), and find 10 neighbours. Each library's time
is interpolated along its own curve of recall. The two take turns, and the clock is the process's,
so that a busy machine does not favour either. It exits 1 if gpuknn takes over five times as long.
"""

import argparse
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import hnswlib
import numpy as np
import torch

import gpuknn
import workloads
from compare import Row, at_recall
from cpu import print_row

K = 10
DEGREE = 64
EFFORTS = (10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
TARGETS = (0.95, 0.99)
MAX_QUERIES = 1000
REPEATS = 3
MAX_RATIO = 5

Search = Callable[[np.ndarray], np.ndarray]


def build_gpuknn(rows: np.ndarray) -> Callable[[int], Search]:
    index = gpuknn.CAGRAIndex(K, graph_degree=DEGREE, itopk_size=K, random_state=0, device="cpu")
    # It is built on every core, and takes up the new n_jobs when it is loaded.
    index = pickle.loads(pickle.dumps(index.fit(rows).set_params(n_jobs=1)))

    def with_effort(effort: int) -> Search:
        index.set_params(itopk_size=effort)
        return lambda queries: index.kneighbors(queries)[1]

    return with_effort


def build_hnswlib(rows: np.ndarray) -> Callable[[int], Search]:
    index = hnswlib.Index("l2", rows.shape[1])
    index.init_index(len(rows), M=DEGREE // 2, ef_construction=200)
    index.add_items(rows)

    def with_effort(effort: int) -> Search:
        index.set_ef(effort)
        return lambda queries: index.knn_query(queries, K, num_threads=1)[0]

    return with_effort


def timed(search: Search, batches: list[np.ndarray]) -> tuple[float, np.ndarray]:
    """Return the best time of a few passes, in milliseconds, and the rows that were found."""
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        found = [search(batch) for batch in batches]
        seconds.append(time.process_time() - start)
    return 1e3 * min(seconds), np.vstack(found).astype(np.int64)


def sweep(base: torch.Tensor, queries: torch.Tensor) -> dict[int, dict[str, list[Row]]]:
    """Return each library's curve for each batch size, up to the highest target."""
    rows, kth = base.cpu().numpy(), workloads.kth_distance(base, queries, K)
    libraries = {"gpuknn": build_gpuknn(rows), "hnswlib": build_hnswlib(rows)}
    curves = {size: defaultdict(list) for size in (len(queries), 1)}
    for effort in EFFORTS:
        for name, with_effort in list(libraries.items()):
            for size, curve in curves.items():
                batches = np.split(queries.cpu().numpy(), len(queries) // size)
                ms, found = timed(with_effort(effort), batches)
                recall = workloads.recall(base, queries, torch.tensor(found).to(base.device), kth)
                curve[name].append({"ms": ms / len(queries), "recall": recall})
            print(f"{name} at {effort}: recall {recall:.4f}", file=sys.stderr)
            if recall >= max(TARGETS):
                del libraries[name]
    return curves


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="*", default=["sift", "embed"])
    parser.add_argument("--rows", type=int, help="index only this many of the rows")
    args = parser.parse_args()

    torch.set_num_threads(1)  # Idle threads would spin on the process's clock.
    ratios = []
    for data in args.data:
        base, queries = workloads.load(data)
        base = base[: args.rows]
        for size, curves in sweep(base, queries[:MAX_QUERIES]).items():
            for target in TARGETS:
                ours, theirs = (at_recall(curve, target) or np.nan for curve in curves.values())
                cells = {
                    "Data": data,
                    "Rows": f"{len(base):,}",
                    "Batch": f"{size:,}",
                    "Recall": str(target),
                    "gpuknn us a query": f"{ours * 1e3:.0f}",
                    "hnswlib us a query": f"{theirs * 1e3:.0f}",
                    "Ratio": f"{ours / theirs:.2f}",
                }
                print_row(cells, with_heading=not ratios)
                ratios.append(ours / theirs)
    return 0 if all(ratio <= MAX_RATIO for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
