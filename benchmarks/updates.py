"""The time and recall of adding rows, removing them, and searching under a filter.

usage: updates.py [add] [double] [remove] [filter]

YARDSTICK_SCALE=0.005 tries it on a CPU. UPDATES_DATA names the data set, which is sift by default.
"""

from __future__ import annotations

import copy
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import gpuknn
import workloads as w
from libraries import array
from measure import once, timed, truth

DATA = os.environ.get("UPDATES_DATA", "sift")
K = 10
SHARES = (1, 0.9, 0.5, 0.2, 0.1, 0.01, 0.001, 0.0001)
N_JUDGED = 2000
N_SINGLE = w.scaled(200, floor=10)

# Each index, and an explicit effort, with which `fit` only builds.
EFFORT_PARAMETERS: dict[Any, dict[str, int]] = {
    gpuknn.NearestNeighbors: {},
    gpuknn.IVFFlatIndex: {"n_probes": 32},
    gpuknn.IVFPQIndex: {"n_probes": 32},
    gpuknn.CAGRAIndex: {"itopk_size": 32},
}


def make(kind: Any, **tunables: int) -> Any:
    return kind(K, random_state=0, **tunables) if EFFORT_PARAMETERS[kind] else kind(K)


@cache
def fitted(kind: Any) -> Any:
    """At its defaults. Update only a shallow copy, which leaves this one as it is."""
    return make(kind).fit(array(w.load(DATA)[0]))


def update_ms(index: Any, method: str, argument: Tensor) -> float:
    return timed(lambda: getattr(copy.copy(index), method)(array(argument)), budget_ms=200)[0]


def recall(found: Any, kth: Tensor, allowed: Tensor | None = None) -> float:
    """Of the first answers. Padding is left out, and a row that is not allowed is a miss."""
    base, queries = w.load(DATA)
    ids = torch.from_dlpack(found)[: len(kth)]
    if allowed is not None:
        ids = ids[:, : int(allowed.sum())]
        ids = torch.where(allowed[ids], ids, -1)
    return w.recall(base, queries[: len(ids)], ids, kth[: len(ids)])


def kth_among(allowed: Tensor) -> Tensor:
    base, queries = w.load(DATA)
    return w.kth_distance(base[allowed], queries[:N_JUDGED], min(K, int(allowed.sum())))


def search_line(index: Any, kth: Tensor, allowed: Tensor | None = None, **only: Any) -> str:
    search = partial(index.kneighbors, return_distance=False, **only)
    queries = w.load(DATA)[1]
    ms, found = timed(partial(search, array(queries)), budget_ms=20)
    singles = [once(partial(search, array(query))) for query in queries[:N_SINGLE].split(1)]
    ids = torch.cat([torch.from_dlpack(answer) for _, answer in singles])
    return (
        f"{len(queries):,} queries {ms:.2f} ms, recall {recall(found, kth, allowed):.4f}; "
        f"one {statistics.median(ms for ms, _ in singles):.3f} ms, "
        f"recall {recall(ids, kth, allowed):.4f}"
    )


def add() -> None:
    """The last quarter of the rows comes 1% at a time, so that some calls also take a tail in."""
    base = w.load(DATA)[0]
    step = len(base) // 100
    for kind, tunables in EFFORT_PARAMETERS.items():
        build_ms = timed(partial(make(kind, **tunables).fit, array(base)))[0]
        index = make(kind, **tunables).fit(array(base[: -25 * step]))
        parts = [array(part) for part in base[-25 * step :].split(step)]
        for grown in copy.copy(index), index:  # The first run fills the memory pool.
            times = [once(partial(grown.add, part))[0] for part in parts]
        shares = (times[0], statistics.mean(times), max(times))
        print(
            f"{kind.__name__}: build {build_ms:.1f} ms; add {step:,} rows: first, mean, longest",
            ", ".join(f"{ms:.2f} ms ({ms / build_ms:.1%})" for ms in shares),
        )
        index, new = make(kind, **tunables).fit(array(base[: -4 * step])), base[-4 * step :]
        times = [once(partial(index.add, array(part)))[0] for part in new.split(10)]
        print(
            f"  in {len(times):,} calls: {sum(times):.1f} ms in all, "
            f"median {statistics.median(times):.3f} ms, longest {max(times):.2f} ms"
        )
        print(f"  then {search_line(index, truth(DATA, K))}")


def double() -> None:
    """Half the rows are fitted, and the others added in 20 parts."""
    base, queries = w.load(DATA)
    first, second = base.tensor_split(2)
    for kind, explicit in list(EFFORT_PARAMETERS.items())[1:]:
        for tunables in ({}, explicit):
            grown = make(kind, **tunables).fit(array(first))
            ms = sum(once(partial(grown.add, array(part)))[0] for part in second.tensor_split(20))
            fresh = make(kind, **tunables).fit(array(base)) if tunables else fitted(kind)
            print(f"{kind.__name__} {tunables or 'auto'}: doubled in {ms:.0f} ms")
            for name, index in (("grown", grown), ("fresh", fresh)):
                ms, (_, found) = timed(partial(index.kneighbors, array(queries)), budget_ms=20)
                print(f"  {name}: recall {recall(found, truth(DATA, K)):.4f} in {ms:.2f} ms")


def remove() -> None:
    """Space is reclaimed at a quarter."""
    order = w.normal(len(w.load(DATA)[0]), seed=20).argsort()
    for share in (1e-6, 0.01, 0.2, 0.3):
        gone = order[: max(1, round(share * len(order)))]
        alive = torch.ones_like(order, dtype=torch.bool).index_fill(0, gone, False)
        kth = kth_among(alive)
        for kind in EFFORT_PARAMETERS:
            ms = update_ms(fitted(kind), "remove", gone)
            index = copy.copy(fitted(kind)).remove(array(gone))
            print(
                f"{kind.__name__}: remove {len(gone):,} rows {ms:.2f} ms, leaving "
                f"{index.memory_usage() / 2**20:,.0f} MiB; {search_line(index, kth, alive)}"
            )


def masks() -> Iterator[tuple[str, Tensor]]:
    """Rows at random, and those on one side of a plane, which are far from most queries."""
    base = w.load(DATA)[0]
    orders = {
        "random": w.normal(len(base), seed=21),
        "plane": base @ w.normal(base.shape[1], seed=22),
    }
    for name, order in orders.items():
        ranks = order.argsort().argsort()
        for share in SHARES:
            yield f"{name} {share:.2%}", ranks < share * len(base)


def filters() -> None:
    lines = {
        kind: [f"no filter: {search_line(fitted(kind), truth(DATA, K))}"]
        for kind in EFFORT_PARAMETERS
    }
    for name, mask in masks():
        kth = kth_among(mask)
        for kind in EFFORT_PARAMETERS:
            lines[kind].append(
                f"{name}: {search_line(fitted(kind), kth, mask, filter=array(mask))}"
            )
    for kind in EFFORT_PARAMETERS:
        print(kind.__name__, *lines[kind], sep="\n  ")


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {
        "add": add,
        "double": double,
        "remove": remove,
        "filter": filters,
    }
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
