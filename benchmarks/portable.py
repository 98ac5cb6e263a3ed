"""The cases of wider.py's `portable` suite: the tile loop of every card but Hopper."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import gpuknn
import workloads as w
from libraries import array
from measure import timed
from searching import grader, make, search

SHARED_MEMORY = 99 * 1024
"""Of a block on sm_86, sm_89 and sm_120."""


def portable(
    case: Callable[[str], AbstractContextManager[dict[str, Any]]], data: Sequence[str]
) -> None:
    for name in data or ("sift", "embed"):
        x, q = w.load(name)
        grade = grader(x, q)
        with gpuknn.planning.override(tile_loop="mma", shared_memory=SHARED_MEMORY):
            for index in ("NearestNeighbors", "IVFPQIndex"):
                with case(f"portable {name} {index}") as out:
                    out |= search(make(index), array(x), array(q), grade)
            with case(f"portable {name} KMeans") as out:
                k = w.scaled(1024, 8)
                model = gpuknn.KMeans(k, init=array(x[:k].clone()), max_iter=20, tol=0)
                out["ms"] = timed(partial(model.fit, array(x)))[0]
