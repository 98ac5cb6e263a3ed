"""The cases of wider.py's `clusters` suite: k-means at its defaults, at large k, on hard data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import gpuknn
import workloads as w
from libraries import array
from measure import once, tensor

JOBS = {
    "sift": [(1024, "defaults"), (16384, "defaults"), (1024, "mini-batch")],
    "deep": [(16384, "20 iterations"), (65536, "20 iterations")],
    "blobs": [(1024, "20 iterations")],
}
OTHER_JOBS = [(1024, "defaults"), (16384, "20 iterations")]


def clusters(
    case: Callable[[str], AbstractContextManager[dict[str, Any]]], data: Sequence[str]
) -> None:
    for name in data or JOBS:
        x = w.load(name)[0]
        gpuknn.KMeans(8, max_iter=2).fit(array(x))
        for count, how in JOBS.get(name, OTHER_JOBS):
            with case(f"clusters {name} k={count} {how}") as out:
                k, params = w.scaled(count, 8), {}
                if how == "20 iterations":
                    params = {"init": array(x[:k].clone()), "max_iter": 20, "tol": 0}
                kind = gpuknn.MiniBatchKMeans if how == "mini-batch" else gpuknn.KMeans
                out["ms"], model = once(partial(kind(k, random_state=0, **params).fit, array(x)))
                out["inertia"] = w.inertia(x, tensor(model.cluster_centers_))
