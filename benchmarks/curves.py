"""Draws recall against throughput for the approximate indexes and their peers.

usage: curves.py FOLDER FILE.jsonl ...     (peers-h100.jsonl is always read)
"""

from __future__ import annotations

import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from compare import HERE, Row, frontier_of, newest, read

N_QUERIES = 10_000
DATA = {"sift": "sift, 1M x 128", "embed": "embed, 1M x 768", "deep": "deep, 10M x 96"}
RECALLS = (0.8, 0.9, 0.95, 0.99, 0.999)
# For each figure: its title, and (suite, library, label, style) for each of its curves.
FIGURES = {
    "recall_ivf.png": (
        "Inverted files",
        [
            ("ivfpq", "gpuknn", "gpuknn IVF-PQ", "C0o-"),
            ("ivfflat", "gpuknn", "gpuknn IVF-Flat", "C0x:"),
            ("ivfpq", "cuvs", "cuVS IVF-PQ", "C2s-"),
            ("ivfpq", "flashlib", "flashlib IVF-PQ", "C1^-"),
        ],
    ),
    "recall_graph.png": (
        "Graphs",
        [
            ("cagra", "gpuknn", "gpuknn", "C0o-"),
            ("cagra", "cuvs", "cuVS", "C2s-"),
            ("cagra", "flashlib", "flashlib", "C1^-"),
        ],
    ),
}


def draw(axes: Axes, rows: list[Row], label: str, style: str) -> None:
    """The settings that no other beats in both recall and time."""
    best = frontier_of(rows)
    recalls = [min(row["recall"], 1 - 1 / N_QUERIES) for row in best]
    axes.plot(recalls, [N_QUERIES / row["ms"] / 1000 for row in best], style, label=label, ms=4)


def main(folder: Path, files: list[Path]) -> None:
    cases = read([HERE / "peers-h100.jsonl", *files])
    for name, (title, curves) in FIGURES.items():
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        panels = figure.subplots(1, len(DATA), sharey=True)
        for axes, (data, caption) in zip(panels, DATA.items(), strict=True):
            for suite, library, label, style in curves:
                rows = cases[f"{suite} {data} batch={N_QUERIES} k=10"][library]
                draw(axes, newest(rows) if library == "gpuknn" else rows, label, style)
            axes.set(title=caption, xlabel="recall", xscale="logit", yscale="log")
            axes.set_xlim(RECALLS[0], 0.9995)
            axes.set_xticks(RECALLS, map(str, RECALLS))
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
        panels[0].set_ylabel("million queries a second")
        panels[0].legend(loc="lower left")
        figure.suptitle(f"{title}: {N_QUERIES:,} queries in a call, k=10, H100")
        figure.savefig(folder / name, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
