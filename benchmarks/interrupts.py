"""Measures how long Ctrl-C can take to stop each kind of long call.

A timer signals the process every 20 ms, and Python handles that just when it would handle Ctrl-C.
So the longest gap between two handlings covers every moment of a call. A call that is still running
after --seconds gets a real KeyboardInterrupt, and the time until it is out, and the GPU idle, is
measured too. Exits 1 if the two together pass a second.
"""

from __future__ import annotations

import argparse
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

import gpuknn as g

TICK = 0.02
LIMIT = 1.0
WIDTH = 128
BUILDS = 5
"""An index's build runs this many times longer, to reach its later stages."""

Call = Callable[[], object]


def make_rows(count: int) -> np.ndarray:
    """Rows of 16 latent dimensions, which an index can search well."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, 16), np.float32) @ rng.random((16, WIDTH), np.float32)


def cases(xp: Any, n_rows: int, folder: Path) -> Iterator[tuple[str, Callable[[], Call]]]:
    """Yield each name, with what prepares its call."""
    X = xp.asarray(make_rows(n_rows))
    few = X[: n_rows // 20]
    y, centres = np.arange(n_rows) % 10, X[: n_rows // 50]

    def bound(method: Callable[..., object], *arguments: Any, **keywords: Any) -> Call:
        return lambda: method(*arguments, **keywords)

    @cache
    def index(kind: type) -> Any:
        return kind(random_state=0).fit(few)

    def exact(**parameters: Any) -> Any:
        return g.NearestNeighbors(**parameters).fit(X)

    def with_centres() -> Any:
        model = g.KMeans(len(centres))
        model.cluster_centers_ = centres
        return model

    def saving() -> Call:
        return bound(g.NearestNeighbors().fit(X[:1_000_000]).save, folder / "model")

    def loading() -> Call:
        saving()()
        return bound(g.load, folder / "model")

    yield "KMeans.fit, seeding", lambda: bound(g.KMeans(20_000).fit, X)
    yield "KMeans.fit, Lloyd", lambda: bound(g.KMeans(4096, init="random", tol=0).fit, X)
    yield "KMeans.fit, balanced", lambda: bound(g.KMeans(4096, balanced=True, n_init=10).fit, X)
    yield "MiniBatchKMeans.fit", lambda: bound(g.MiniBatchKMeans(max_no_improvement=None).fit, X)
    yield "KMeans.predict", lambda: bound(with_centres().predict, X)
    yield "NearestNeighbors.fit", lambda: exact
    yield "kneighbors", lambda: bound(exact().kneighbors, X)
    yield "kneighbors, manhattan", lambda: bound(exact(p=1).kneighbors, X)
    yield "kneighbors, filtered", lambda: bound(exact().kneighbors, X, filter=y < 5)
    yield "radius_neighbors", lambda: bound(exact().radius_neighbors, X, 1.0)
    yield "classifier predict", lambda: bound(g.KNeighborsClassifier().fit(X, y).predict, X)
    yield "argmin", lambda: bound(g.pairwise_distances_argmin, X, X)
    yield "pairwise, canberra", lambda: bound(g.pairwise_distances, X[:1000], few, "canberra")
    for kind in g.IVFFlatIndex, g.IVFPQIndex, g.CAGRAIndex:
        name = kind.__name__
        yield f"{name}.fit", lambda kind=kind: bound(kind(random_state=0).fit, X)
        yield f"{name}.kneighbors", lambda kind=kind: bound(index(kind).kneighbors, X, 100)
        yield f"{name}.add", lambda kind=kind: bound(index(kind).add, X[-2 * len(few) :])
    yield "save", saving
    yield "load", loading


def measure(call: Call, seconds: float, finish: Call) -> tuple[float, float, str, float | None]:
    """Return the time run, the longest deaf spell and where it ended, and the time to stop."""
    start = last = time.perf_counter()
    longest, place, raised = 0.0, "", None

    def on_tick(number: int, frame: FrameType | None) -> None:
        nonlocal last, longest, place, raised
        now = time.perf_counter()
        gap, last = now - last, now
        if raised is not None:
            return
        if gap > longest:
            longest = gap
            lines = (f"{Path(f.f_code.co_filename).name}:{n}" for f, n in own_frames(frame))
            place = next(lines, "")
        if now - start > seconds:
            raised = now
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, on_tick)
    signal.setitimer(signal.ITIMER_REAL, TICK, TICK)
    try:
        call()
        seconds = np.inf
    except KeyboardInterrupt:
        if raised is None:
            raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    finish()
    end = time.perf_counter()
    if raised is None:
        return end - start, max(longest, end - last), place, None
    return raised - start, longest, place, end - raised


def own_frames(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    stack = traceback.walk_stack(frame)
    return (entry for entry in stack if entry[0].f_globals["__name__"].startswith("gpuknn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, help="by default 4 million on a GPU, or else 1 million")
    parser.add_argument("--seconds", type=float, help="for each call; by default 0.5, or else 5")
    parser.add_argument("--only", default="", help="a regular expression for the calls' names")
    options = parser.parse_args()
    if options.device == "cuda":
        import cupy as xp

        n_rows, seconds, finish = 4_000_000, 0.5, xp.cuda.runtime.deviceSynchronize
    else:
        xp, n_rows, seconds, finish = np, 1_000_000, 5.0, lambda: None
    g.set_config(device=options.device, progress=False)
    warnings.simplefilter("ignore")

    print(f"{'seconds':<26}{'ran':>7}{'deaf':>7}{'stop':>7}  deaf until")
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare in cases(xp, options.rows or n_rows, Path(folder)):
            if re.search(options.only, name):
                call = prepare()
                finish()
                allowed = (options.seconds or seconds) * (BUILDS if "Index.fit" in name else 1)
                ran, deaf, place, stop = measure(call, allowed, finish)
                stopping = "ended" if stop is None else f"{stop:.2f}"
                print(f"{name:<26}{ran:>7.2f}{deaf:>7.2f}{stopping:>7}  {place}", flush=True)
                worst = max(worst, deaf + (stop or 0))
    print(f"worst latency: {worst:.2f} s")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
