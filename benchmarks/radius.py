"""Radius search against the search for 100 neighbours, and predictions against their search.

usage: radius.py
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import numpy as np
import torch

import gpuknn
import workloads as w
from libraries import array
from measure import timed

RESULTS = 100
N_CLASSES = 1000


def radius_for(model: Any, queries: Any) -> float:
    """The radius that holds `RESULTS` rows of the average query."""
    low, high = 0.0, float(np.median(model.kneighbors(queries, 2 * RESULTS)[0][:, -1]))
    for _ in range(14):
        middle = (low + high) / 2
        is_wide = model.radius_neighbors_graph(queries, middle).nnz > RESULTS * len(queries)
        low, high = (low, middle) if is_wide else (middle, high)
    return high


def radius(name: str) -> None:
    base, queries = w.load(name)
    model, on_host = gpuknn.NearestNeighbors(RESULTS).fit(array(base)), queries.cpu().numpy()
    reach = radius_for(model, on_host)
    counts = np.diff(model.radius_neighbors_graph(on_host, reach).indptr)
    print(
        f"{name}: {counts.mean():.0f} results, median {np.median(counts):.0f}, max {counts.max()}"
    )
    for where, given in ("GPU", array(queries)), ("NumPy", on_host):
        nearest = timed(partial(model.kneighbors, given))[0]
        within = timed(partial(model.radius_neighbors, given, reach))[0]
        many = array(base) if where == "GPU" else base.cpu().numpy()
        start = time.perf_counter()
        try:
            model.radius_neighbors(many, np.inf)
            refusal = "fits"
        except MemoryError:
            refusal = f"is refused in {1e3 * (time.perf_counter() - start):.1f} ms"
        print(
            f"  {where}: k={RESULTS} {nearest:.2f} ms, radius {within:.2f} ms, "
            f"{within / nearest:.2f} times; an infinite one for every row {refusal}"
        )


def predictions() -> None:
    base, queries = w.load("sift")
    x, q = array(base), array(queries)
    y = array(torch.arange(len(base), device=base.device) % N_CLASSES)
    for k in 10, 100:
        classifier = gpuknn.KNeighborsClassifier(k, weights="distance").fit(x, y)
        regressor = gpuknn.KNeighborsRegressor(k, weights="distance").fit(x, y)
        calls = (
            classifier.kneighbors,
            classifier.predict,
            classifier.predict_proba,
            regressor.predict,
        )
        times = (f"{call.__qualname__} {timed(partial(call, q))[0]:.2f} ms" for call in calls)
        print(f"k={k}:", ", ".join(times))


if __name__ == "__main__":
    for data in "sift", "embed", "points":
        radius(data)
    predictions()
