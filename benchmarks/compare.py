"""Prints gpuknn's speed-up over the best peer result of comparable quality, case by case.

usage: compare.py [--only REGEX] FILE.jsonl ...     (peers-h100.jsonl is always read)
Exits 1 if a listed case is unmeasured, wrong or under its bar.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent

Row = dict[str, Any]
# The time in ms that a library's rows earn, or None if none of them is good enough.
Grader = Callable[[list[Row]], float | None]


def frontier_of(rows: list[Row]) -> list[Row]:
    """The rows that find more than all quicker ones, in order of time."""
    frontier: list[Row] = []
    for row in sorted(rows, key=lambda r: (r["ms"], -r["recall"])):
        if not frontier or row["recall"] > frontier[-1]["recall"]:
            frontier.append(row)
    return frontier


def newest(rows: list[Row]) -> list[Row]:
    """The rows of the last run."""
    last = max((row["run"] for row in rows), default=None)
    return [row for row in rows if row["run"] == last]


def at_recall(rows: list[Row], target: float) -> float | None:
    """Time at the target recall, log-interpolated along the recall/time frontier."""
    frontier = frontier_of(rows)
    for below, above in zip([None, *frontier], frontier, strict=False):
        if above["recall"] >= target:
            if below is None:
                return above["ms"]
            miss = [math.log(1.0001 - r) for r in (below["recall"], target, above["recall"])]
            share = (miss[1] - miss[0]) / (miss[2] - miss[0])
            return below["ms"] * (above["ms"] / below["ms"]) ** share
    return None


def fastest(good: Callable[[Row], bool] = lambda row: True) -> Grader:
    """A grader that takes the best time among the good rows."""
    return lambda rows: min((row["ms"] for row in rows if good(row)), default=None)


def within_error(limit: float, variant: str | None = None) -> Grader:
    return fastest(lambda row: row["error"] <= limit and variant in (None, row["variant"]))


def with_recall(minimum: float) -> Grader:
    return fastest(lambda row: row["recall"] >= minimum)


def with_inertia(limit: float) -> Grader:
    return fastest(lambda row: row["inertia"] <= limit and row["n_iter"] >= 20)


def gradings(case: str, rows: list[Row]) -> Iterator[tuple[str, Grader, Grader]]:
    """(label, grader of gpuknn's rows, grader of a peer's rows): what counts as the same work."""
    kind = case.split()[0]
    if kind == "pairwise":
        yield f"{case} float32 grade", within_error(2e-6, "exact"), within_error(2e-6)
        if "sqeuclidean" in case:
            yield f"{case} tf32 grade", within_error(2e-3, "tf32"), within_error(2e-3)
    elif kind in ("argmin", "knn"):  # gpuknn must be exact; a peer may miss 1%
        yield case, with_recall(1), with_recall(0.99)
    elif kind == "kmeans":
        best = min(row["inertia"] for row in rows)
        yield case, with_inertia(best * 1.005), with_inertia(best * 1.02)
    elif kind == "batches":
        best = max(row["recall"] for row in rows if row["library"] != "gpuknn")
        yield case, with_recall(best - 0.01), fastest()
    elif case.endswith("build"):  # graphs are compared at degree 64, or the peer's only degree
        wide = fastest(lambda row: "degree 32" not in row["variant"])
        yield case, wide, lambda peer_rows: wide(peer_rows) or fastest()(peer_rows)
    else:
        for target in (0.95, 0.99):
            both = partial(at_recall, target=target)
            yield f"{case} recall {target}", both, both


def read(paths: Iterable[Path]) -> dict[str, dict[str, list[Row]]]:
    """The full-size H100 rows, by case and then by library."""
    cases: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        for row in map(json.loads, path.read_text().splitlines()):
            if row["scale"] == 1 and "H100" in row["card"]:
                cases[row["case"]][row["library"]].append(row)
    return cases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    bars = json.loads((HERE / "bars.json").read_text())

    met = total = 0
    print(f"{'case':<56}{'best peer, ms':>20}{'bar':>6}{'gpuknn':>10}{'speed-up':>10}")
    for case, by_library in sorted(read([HERE / "peers-h100.jsonl", *args.files]).items()):
        ours = newest(by_library.pop("gpuknn", []))
        theirs = [row for rows in by_library.values() for row in rows]
        if not theirs:  # with no bar to meet
            for label, own_time, _ in gradings(case, ours):
                if re.search(args.only, label) and (ms := own_time(ours)):
                    print(f"{label:<56}{'none':>20}{ms:>16.4g}")
            continue
        for label, own_time, peer_time in gradings(case, ours + theirs):
            peers = [(ms, name) for name, rows in by_library.items() if (ms := peer_time(rows))]
            if not peers or not re.search(args.only, label):
                continue
            (peer_ms, peer), ms = min(peers), own_time(ours)
            bar = next(ratio for pattern, ratio in bars.items() if re.search(pattern, label))
            holds = ms is not None and peer_ms / ms >= bar
            met, total = met + holds, total + 1
            if ms:
                result = f"{ms:>10.4g}{peer_ms / ms:>9.2f}x"
            else:
                result = f"{'quality too low' if ours else 'unmeasured':>20}"
            verdict = "" if holds else "  short"
            print(f"{label:<56}{peer:>10}{peer_ms:>10.4g}{bar:>5g}x{result}{verdict}")
    print(f"{met} of {total} bars met")
    return 0 if total and met == total else 1


if __name__ == "__main__":
    sys.exit(main())
