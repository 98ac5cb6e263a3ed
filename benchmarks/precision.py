"""The speed and the error of squared Euclidean distance matrices under each precision.

usage: precision.py
"""

from __future__ import annotations

import functools
import itertools

import cupy
import torch

import gpuknn
import workloads as w
from measure import timed

PRECISIONS = ("exact", "3xtf32", "tf32")


def measure(x: torch.Tensor, y: torch.Tensor, precision: str) -> tuple[float, float]:
    """The time in ms, and the largest relative error in the last 64 rows."""
    arrays = cupy.from_dlpack(x), cupy.from_dlpack(y)
    call = functools.partial(gpuknn.pairwise_distances, *arrays, "sqeuclidean", precision=precision)
    ms, result = timed(call, 30)
    wide = y.double()
    truth = torch.stack([(wide - row).square().sum(1) for row in x[-64:].double()])
    return ms, ((torch.from_dlpack(result)[-64:] - truth).abs() / truth).max().item()


def header(*columns: str) -> None:
    print("\n| " + " | ".join([*columns, *PRECISIONS]) + " |")
    print("|---" * (len(columns) + len(PRECISIONS)) + "|")


def sweep() -> None:
    """Gaussian rows. Each cell: 10^12 multiply-adds a second, and the error."""
    header("Rows of Y", "Width")
    for n, width in itertools.product((1024, 16384), (1024, 2048, 4096, 8192)):
        x, y = w.normal(1024, width, seed=1), w.normal(n, width, seed=2)
        cells = (measure(x, y, precision) for precision in PRECISIONS)
        line = " | ".join(f"{1024 * n * width / ms / 1e9:.0f}, {error:.0e}" for ms, error in cells)
        print(f"| {n:,} | {width:,} | {line} |")


def hard_data() -> None:
    """1,024 x 16,384 x 8,192. Each cell: the time, and the error."""
    noise = w.normal(1024 + 16384, 8192, seed=3)
    levels = w.normal(len(noise), 1, seed=4)
    near = noise.clone()
    near[:1024] = noise[-1024:] + 1e-4 * noise[:1024]
    centres = 10 * w.normal(5, 8192, seed=5)
    header("Data")
    for name, rows in {
        "Gaussian, offset by 10,000": noise + 1e4,
        "positive, correlated": noise.abs() * (1 + levels.abs()),
        "a near copy of each row of X": near,
        "five tight clusters": centres[torch.arange(len(noise), device=w.DEVICE) % 5] + noise,
        "constant rows": levels.expand_as(noise).contiguous(),
    }.items():
        cells = (measure(rows[:1024], rows[1024:], precision) for precision in PRECISIONS)
        print(f"| {name} | " + " | ".join(f"{ms:.2f} ms, {e:.0e}" for ms, e in cells) + " |")


if __name__ == "__main__":
    sweep()
    hard_data()
