"""Times every nearest-centre kernel over a grid of shapes, beside the planner's pick.

usage: dispatch.py [OUT.jsonl]

It runs on any card. The kernels take turns, and a figure is the median time in ms of a call to
pairwise_distances_argmin_min. Exits 1 if a pick is more than 10% slower than the best kernel.
"""

from __future__ import annotations

import itertools
import json
import statistics
import sys
from pathlib import Path

import cupy

import gpuknn
import workloads as w
from gpuknn import planning
from measure import once

KERNELS = ("direct", "tensor", "unfused", "search")
WIDTHS = (2, 4, 8, 12, 16, 20, 24, 32, 128, 512)
CENTRES = (256, 1024, 4096)
POINTS = (200_000, 1_000_000, 4_000_000)
ROUNDS = 9


def time_kernels(x: cupy.ndarray, centres: cupy.ndarray) -> dict[str, float]:
    def run(kernel: str) -> float:
        with planning.override(nearest=kernel):
            return once(lambda: gpuknn.pairwise_distances_argmin_min(x, centres))[0]

    def can_run(kernel: str) -> bool:
        with planning.override(nearest=kernel):
            return planning.nearest_centre(len(x), *centres.shape).kernel == kernel

    warm_up = {kernel: run(kernel) for kernel in KERNELS if can_run(kernel)}
    times = {kernel: [run(kernel)] for kernel in warm_up}
    best = min(ms for (ms,) in times.values())
    rivals = [kernel for kernel, (ms,) in times.items() if ms < 3 * best]  # the rest run once
    for _, kernel in itertools.product(range(ROUNDS - 1), rivals):
        times[kernel].append(run(kernel))
    return {kernel: statistics.median(ms) for kernel, ms in times.items()}


def main(path: str | None = None) -> int:
    print(planning.current_card())
    print("width centres   points" + "".join(f"{kernel:>9}" for kernel in KERNELS) + "  pick")
    cells = []
    for width, m in itertools.product(WIDTHS, POINTS):
        x = cupy.from_dlpack(w.normal(m, width, seed=1))
        for n in CENTRES:
            times = time_kernels(x, cupy.from_dlpack(w.normal(n, width, seed=2)))
            pick = planning.nearest_centre(m, n, width).kernel
            ratio = times[pick] / min(times.values())
            cells.append({"width": width, "n": n, "m": m, "pick": pick, "ratio": ratio} | times)
            shown = "".join(f"{times[k]:9.3f}" if k in times else " " * 9 for k in KERNELS)
            print(f"{width:5} {n:7} {m:8}{shown}  {pick} {ratio:.2f}", flush=True)
    if path:
        Path(path).write_text("".join(json.dumps(cell) + "\n" for cell in cells))
    worst = max(cell["ratio"] for cell in cells)
    print(f"the pick is at worst {worst:.2f} times the best kernel, over {len(cells)} shapes")
    return int(worst > 1.1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
