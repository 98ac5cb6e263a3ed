"""Puts the GPU backend under strain, and exits 1 if any part fails.

usage: stress.py [cycles] [threads] [pressure] [queries] [widths] [scaling]

It needs a card of about 80 GB to itself.
"""

from __future__ import annotations

import gc
import resource
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

import gpuknn
import workloads as w
from indexes import MIB, Peak
from libraries import array
from measure import once

K = 10
SEARCHERS = ("NearestNeighbors", "IVFFlatIndex", "IVFPQIndex", "CAGRAIndex")
EFFORT_PARAMETERS = {
    "IVFFlatIndex": "n_probes",
    "IVFPQIndex": "n_probes",
    "CAGRAIndex": "itopk_size",
}
MAX_GROWTH = 1.5
"""Of time or memory, beyond that of the job."""


def make(name: str, tunable: int | str = "auto") -> Any:
    if name == "KMeans":
        return gpuknn.KMeans(64, init="random", n_init=1, max_iter=5, tol=0, random_state=0)
    tuning = (
        {EFFORT_PARAMETERS[name]: tunable, "random_state": 0} if name in EFFORT_PARAMETERS else {}
    )
    return getattr(gpuknn, name)(K, **tuning)


def ask(model: Any, queries: Any) -> Any:
    if isinstance(model, gpuknn.KMeans):
        return model.predict(queries)
    return model.kneighbors(queries, return_distance=False)


def rows(count: int, width: int, seed: int = 0) -> torch.Tensor:
    """Rows near a subspace of up to 12 dimensions."""
    rank = min(width, 12)
    return w.normal(count, rank, seed=seed + 1) @ w.normal(rank, width, seed=0)


def recall(base: torch.Tensor, queries: torch.Tensor, found: Any) -> float:
    return w.recall(base, queries, torch.from_dlpack(found), w.kth_distance(base, queries, K))


def require(holds: bool, line: str) -> None:
    print(f"  {line}", flush=True)
    if not holds:
        raise AssertionError(line)


def memory_in_use() -> np.ndarray:
    """In MiB: the card's, pool and all, and the process's resident pages."""
    free, total = cupy.cuda.runtime.memGetInfo()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([total - free, pages * resource.getpagesize()]) / MIB


def cycles() -> None:
    """Fit, query and delete, with the collector off."""
    X = rows(6000, 48)
    inputs, names = (array(X), X.cpu().numpy()), ("KMeans", *SEARCHERS)
    gc.disable()
    try:
        for cycle in range(1100):
            if cycle == 100:
                before = memory_in_use()
            given, model = inputs[cycle % 2], make(names[cycle % 5], 16)
            ask(model.fit(given), given[:300])
            del model
    finally:
        gc.enable()
    card, host = memory_in_use() - before
    require(card <= 4 and host <= 16, f"1,000 cycles: card {card:+.1f} MiB, host {host:+.1f} MiB")


def threads() -> None:
    """Each thread has its own stream and batch size, and every second one a filter."""
    X, Q = array(rows(200_000, 64)), array(rows(2048, 64, seed=1))
    allowed = array(w.normal(len(X), seed=3) > -1)

    def answer(index: Any, thread: int) -> np.ndarray:
        only = {"filter": allowed} if thread % 2 else {}
        return index.kneighbors(Q[: 3**thread], return_distance=False, **only).get()

    def agrees(index: Any, thread: int, expected: np.ndarray) -> bool:
        with cupy.cuda.Stream(non_blocking=True):
            return all(np.array_equal(answer(index, thread), expected) for _ in range(100))

    for name in SEARCHERS:
        index = make(name).fit(X).remove(np.arange(0, len(X), 100))
        expected = [answer(index, thread) for thread in range(8)]
        with ThreadPoolExecutor(8) as pool:
            same = all(pool.map(partial(agrees, index), range(8), expected))
        require(same, f"{name}: 800 calls from 8 threads {'agree' if same else 'differ'}")


def pressure() -> None:
    """Leave ever less free. A call gives its usual answer or MemoryError, and the next works."""
    X, Q = array(rows(300_000, 128)), array(rows(10_000, 128, seed=1))
    models = {name: make(name, 32).fit(X) for name in ("KMeans", *SEARCHERS)}
    expected = {name: ask(model, Q).get() for name, model in models.items()}
    torch.cuda.empty_cache()
    for left in 256, 32, 4:
        cupy.get_default_memory_pool().free_all_blocks()
        hog = cupy.cuda.Memory(cupy.cuda.runtime.memGetInfo()[0] - left * MIB)
        outcomes = []
        for name, model in models.items():
            for what, call in ("query", partial(ask, model, Q)), ("fit", partial(model.fit, X)):
                try:
                    result = call()
                    same = what == "fit" or (result.get() == expected[name]).mean() > 0.99
                    outcomes.append(f"{name} {what} {'works' if same else 'DIFFERS'}")
                except MemoryError as error:
                    is_ours = "needs" in str(error)
                    outcomes.append(f"{name} {what} {'is refused' if is_ours else 'DIFFERS'}")
                result = None
        del hog
        after = all(np.array_equal(ask(m, Q).get(), expected[name]) for name, m in models.items())
        report = ", ".join(outcomes)
        require(after and "DIFFERS" not in report, f"{left} MiB free: {report}")


def queries() -> None:
    X, Q = rows(1_000_000, 128), rows(1_000_000, 128, seed=1)
    for name in SEARCHERS:
        index = make(name).fit(array(X))
        with Peak() as used:
            ms, found = once(partial(ask, index, array(Q)))
        share = recall(X, Q[::1000], found[::1000])
        line = f"{name}: a million queries in {ms:.0f} ms and {used.maximum / MIB:,.0f} MiB"
        require(share >= (0.94 if name in EFFORT_PARAMETERS else 1), f"{line}, recall {share:.3f}")


def widths() -> None:
    for width in 1, 4097, 16_384:
        X, Q = rows(8000, width), rows(300, width, seed=1)
        for name in SEARCHERS:
            ms, index = once(partial(make(name).fit, array(X)))
            share = recall(X, Q, ask(index, array(Q)))
            line = f"width {width}, {name}: fit {ms:.0f} ms, recall {share:.3f}"
            require(share >= (0.93 if name in EFFORT_PARAMETERS else 1), line)
        model = make("KMeans").fit(array(X))
        centres, labels = map(torch.from_dlpack, (model.cluster_centers_, model.labels_))
        gaps = torch.cdist(X.double(), centres.double())
        own = gaps.gather(1, labels[:, None].long())[:, 0]
        require(bool((own <= gaps.amin(1) * (1 + 1e-5) + 1e-7).all()), f"width {width}, KMeans")


def scaling() -> None:
    """Ten times the rows. An index's lists grow in number too, so its job grows a little more."""
    X, Q = array(rows(10_000_000, 128)), array(rows(10_000, 128, seed=1))
    for name in "KMeans", *SEARCHERS:

        def cost(count: int, name: str = name) -> tuple[float, int]:
            with Peak() as used:
                ms = once(lambda: ask(make(name, 32).fit(X[:count]), Q))[0]
            return ms, used.maximum

        cost(len(X))  # This fills the memory pool.
        time, memory = np.divide(cost(len(X)), min(cost(len(X) // 10) for _ in range(2)))
        line = f"{name}: {time:.1f} times the time, {memory:.1f} times the memory"
        require(max(time, memory) <= 10 * MAX_GROWTH, line)


def main(names: list[str]) -> int:
    parts: dict[str, Callable[[], None]] = {
        part.__name__: part for part in (cycles, threads, pressure, queries, widths, scaling)
    }
    if not set(names) <= set(parts):
        sys.exit(__doc__)
    gpuknn.set_config(device="cuda", progress=False)
    failed = []
    for name in names or parts:
        print(name, flush=True)
        try:
            parts[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "all passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
