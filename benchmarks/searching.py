"""Fits, times and grades one search, for wider.py's suites."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import gpuknn
import workloads as w
from measure import once, tensor, timed

K = 10
GRADED = 2000
"""The queries whose true neighbours are computed, since all would take too long."""


def grader(x: Tensor, q: Tensor) -> Callable[[Tensor], float]:
    """Return what gives the recall of the first queries' answers, against float64."""
    x, q = x.float(), q[:GRADED].float()
    kth = w.kth_distance(x, q, K)
    return lambda ids: w.recall(x, q, ids[: len(q)], kth)


def make(name: str, **params: Any) -> Any:
    seed = {} if name == "NearestNeighbors" else {"random_state": 0}
    return getattr(gpuknn, name)(n_neighbors=K, **seed, **params)


def search(model: Any, x: Any, q: Any, grade: Callable[[Tensor], float]) -> dict[str, float]:
    fit_ms = once(partial(model.fit, x))[0]
    ms, ids = timed(lambda: model.kneighbors(q)[1])
    size = model.memory_usage() / x.shape[0]
    return {"fit_ms": fit_ms, "ms": ms, "bytes_a_row": size, "recall": grade(tensor(ids))}
