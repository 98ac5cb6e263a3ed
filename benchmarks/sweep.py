"""Looks for cliffs: an IVF-PQ search's time per query, at batch sizes from 1 to 100,000.

usage: sweep.py measure OUT.json | sweep.py plot IN.json OUT.png

The case is the `batches` suite's. Beside a geometric series, the sizes include both sides of every
point at which the plan changes. It exits 1 if time per query rises by over 10% as the batch grows,
changes by 15% from k=128 to 129, or differs by 10% after other calls.
"""

from __future__ import annotations

import bisect
import json
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

K, N_PROBES = 129, 10


def boundaries(signature: Callable[[int], object], sizes: list[int]) -> set[int]:
    """The sizes on both sides of each change of signature between those given."""
    found = set()
    for low, high in pairwise(sizes):
        while (before := signature(low)) != signature(high):
            low = bisect.bisect(range(high), False, low, key=lambda n: signature(n) != before)
            found |= {low - 1, low}
    return found


def measure(path: str) -> int:
    import gpuknn
    import workloads as w
    from libraries import array
    from measure import once

    x = array(w.load("blobs")[0])
    index = gpuknn.IVFPQIndex(
        n_lists=w.scaled(1000, 16), pq_dim=240, n_probes=N_PROBES, refine_ratio=None, random_state=0
    ).fit(x)

    def signature(n: int) -> tuple[Any, ...]:
        plan = index._fitted.lists.plan(n, N_PROBES, K)  # type: ignore[attr-defined]
        scan = plan.scan
        shape = (scan.sample, scan.tiles.span) if plan.by_tiles else (scan.block_tiles,)
        return plan.by_tiles, -(-n // plan.batch), plan.finish.select.threads, *shape

    def each(n: int, k: int = K) -> float:
        queries = x[:n]
        calls = range(40 if n < 5000 else 8)  # the host's noise only ever adds
        return 1000 * min(once(lambda: index.kneighbors(queries, k))[0] for _ in calls) / n

    sizes = sorted({round(n) for n in np.geomspace(1, w.scaled(100_000), 50)})
    sizes = sorted({*sizes, *boundaries(signature, sizes)})
    times = np.array([each(n) for n in sizes])
    rises = times / np.minimum.accumulate(times)
    again = [each(n) / time for n, time in list(zip(sizes, times, strict=True))[::-5]]
    by_k = [each(n) / each(n, K - 1) for n in sizes[::-8]]
    rows = zip(sizes, times.tolist(), (signature(n)[0] for n in sizes), strict=True)
    Path(path).write_text(json.dumps(list(rows)))

    history, step = (max(abs(ratio - 1) for ratio in ratios) for ratios in (again, by_k))
    print(f"{len(sizes)} sizes; largest rise {rises.max() - 1:.1%}, at {sizes[rises.argmax()]:,}")
    print(f"largest change from k={K - 1} to {K}: {step:.1%}; after other calls: {history:.1%}")
    return int(rises.max() > 1.1 or step > 0.15 or history > 0.1)


def plot(source: str, target: str) -> int:
    from matplotlib.figure import Figure

    sizes, times, by_tiles = map(np.array, zip(*json.loads(Path(source).read_text()), strict=True))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, chosen in (("lookup tables", ~by_tiles), ("tile loop", by_tiles)):
        axes.loglog(sizes[chosen], times[chosen], ".-", label=f"gpuknn, {name}")
    peers = map(json.loads, Path(__file__).with_name("peers-h100.jsonl").read_text().splitlines())
    best: dict[int, float] = {}
    for row in (row for row in peers if row["case"].startswith("batches")):
        size = int(row["case"].split()[2].removeprefix("batch="))
        best[size] = min(best.get(size, np.inf), row["ms"] / 100)
    axes.loglog(*zip(*sorted(best.items()), strict=True), "s-", color="grey", label="cuVS")
    axes.set(xlabel="queries in a call", ylabel="microseconds per query")
    axes.set_title("IVF-PQ on 1M x 960, 10 of 1,000 lists, k=129, H100")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(target, dpi=110, metadata={"Software": None})
    return 0


if __name__ == "__main__":
    commands: dict[tuple[str, int], Callable[..., int]] = {
        ("measure", 3): measure,
        ("plot", 4): plot,
    }
    if len(sys.argv) < 2 or (sys.argv[1], len(sys.argv)) not in commands:
        sys.exit(__doc__)
    sys.exit(commands[sys.argv[1], len(sys.argv)](*sys.argv[2:]))
