"""The cases of wider.py's `jobs` suite: clustering by density, outliers, silhouettes and the graph.

"agreement" is with float64, on a sample. The tests compare whole answers with scikit-learn's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

import gpuknn
import workloads as w
from libraries import array
from measure import tensor, timed

GRADED = 200
MIN_SAMPLES = 10


def share(marks: Tensor) -> float:
    return marks.double().mean().item()


def dbscan(x: Tensor, gaps: Tensor) -> dict[str, float]:
    eps = gaps.topk(20, largest=False).values[:, -1].median().item() * (1 + 1e-4)
    ms, model = timed(lambda: gpuknn.DBSCAN(eps=eps, min_samples=MIN_SAMPLES).fit(array(x)))
    labels, core = tensor(model.labels_), torch.zeros(len(x), dtype=torch.bool, device=w.DEVICE)
    core[tensor(model.core_sample_indices_)] = True
    own, is_core, linked = labels[:GRADED], core[:GRADED], (gaps <= eps) & core
    right = (is_core == ((gaps <= eps).sum(1) >= MIN_SAMPLES)) & ((own >= 0) == linked.any(1))
    right &= ~(is_core & (linked & (labels != own[:, None])).any(1))
    return {"ms": ms, "agreement": share(right)}


def graph(x: Tensor, gaps: Tensor) -> dict[str, float]:
    ms, found = timed(lambda: gpuknn.NearestNeighbors(n_neighbors=15).fit(array(x)).kneighbors())
    true = gaps.topk(16, largest=False).values[:, 1:]
    distances = tensor(found[0])[:GRADED].double()
    return {"ms": ms, "agreement": share(torch.isclose(distances, true, 1e-5, 1e-3))}


def outliers(x: Tensor, _: Tensor) -> dict[str, float]:
    return {"ms": timed(lambda: gpuknn.LocalOutlierFactor().fit(array(x)))[0]}


def silhouette(x: Tensor, gaps: Tensor) -> dict[str, float]:
    model = gpuknn.KMeans(w.scaled(1024, 8), max_iter=10, random_state=0).fit(array(x))
    labels = tensor(model.labels_).long()
    ms, values = timed(lambda: gpuknn.silhouette_samples(array(x), array(labels)))
    sizes, own = labels.bincount(), labels[:GRADED, None]
    sums = gaps.new_zeros(GRADED, len(sizes)).index_add_(1, labels, gaps)
    inside = (sums.gather(1, own) / (sizes[own] - 1))[:, 0]
    outside = (sums / sizes).scatter(1, own, torch.inf).amin(1)
    true = ((outside - inside) / torch.maximum(inside, outside)).nan_to_num()
    return {"ms": ms, "agreement": share((tensor(values)[:GRADED] - true).abs() < 1e-4)}


def hdbscan(count: int) -> dict[str, float]:
    group = torch.arange(count, device=w.DEVICE) % 50
    x = 6 * w.normal(50, 16, seed=1)[group] + w.normal(count, 16, seed=2)
    model = gpuknn.HDBSCAN(min_cluster_size=w.scaled(1000, 10), min_samples=MIN_SAMPLES)
    ms, labels = timed(lambda: model.fit_predict(array(x)))
    return {"ms": ms, "agreement": adjusted_rand_score(group.cpu(), tensor(labels).cpu())}


JOBS = {
    "points": {"DBSCAN": dbscan},
    "sift": {
        "DBSCAN": dbscan,
        "graph": graph,
        "LocalOutlierFactor": outliers,
        "silhouette": silhouette,
    },
}


def jobs(case: Callable[[str], AbstractContextManager[dict[str, Any]]], _: Sequence[str]) -> None:
    for name, cases in JOBS.items():
        x = w.load(name)[0]
        gaps = torch.cdist(x[:GRADED].double(), x.double())
        for label, job in cases.items():
            with case(f"jobs {name} {label}") as out:
                out |= job(x, gaps)
    with case("jobs 16 features HDBSCAN") as out:
        out |= hdbscan(len(x))
