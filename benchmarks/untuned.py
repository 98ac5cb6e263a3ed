"""The cases of wider.py's `untuned` and `wide` suites: data that no kernel was tuned on.

Speed may vary with such data, but answers and recall may not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

import gpuknn
import workloads as w
from libraries import array
from measure import once, tensor
from searching import GRADED, grader, make, search
from serving import Case
from subjects import DEFAULTS

N_ROWS = w.scaled(1_000_000)
WIDTHS = ("1536", "3072")

Data = Callable[[], tuple[Tensor, Tensor]]


def embeddings(width: int, latent: int = 20) -> tuple[Tensor, Tensor]:
    rows = w.manifold(N_ROWS + w.N_QUERIES, width, latent)
    return rows[:N_ROWS], rows[N_ROWS:]


def sorted_rows() -> tuple[Tensor, Tensor]:
    """By topic, and within one by the first feature, so that no run of rows is a fair sample."""
    x, q = embeddings(200)
    x = x[x[:, 0].argsort()]
    return x[(x @ q[:64].T).argmax(1).argsort(stable=True)], q


def heavy_tails() -> tuple[Tensor, Tensor]:
    """Student's t with 2 degrees of freedom, which has no variance, along each latent direction."""
    count = N_ROWS + w.N_QUERIES
    latent = w.normal(count, 16, seed=1) / w.normal(count, 16, 2, seed=2).square().mean(2).sqrt()
    rows = latent @ w.normal(16, 100, seed=3) + 0.1 * w.normal(count, 100, seed=4)
    return rows[:N_ROWS], rows[N_ROWS:]


def duplicates() -> tuple[Tensor, Tensor]:
    """Copies by Zipf's law, the commonest a twentieth of all. Every other query is a row."""
    x, q = embeddings(160)
    x = x[(N_ROWS ** torch.special.ndtr(w.normal(N_ROWS, seed=5))).long() - 1]
    q[::2] = x[: len(q) : 2]
    return x, q


KINDS: dict[str, Data] = {
    "sentences": partial(w.load, "sentences"),
    "sorted": sorted_rows,
    "tails": heavy_tails,
    "duplicates": duplicates,
}


def searches(case: Case, name: str, data: Data) -> None:
    """The data is made within the first case, so that a failure to make it is recorded too."""

    @cache
    def grade() -> Callable[[Tensor], float]:
        graded = grader(*data())
        torch.cuda.empty_cache()  # gpuknn cannot draw on torch's cache.
        return graded

    for index in DEFAULTS:
        with case(f"{name} {index}") as out:
            x, q = data()
            out |= search(make(index), array(x), array(q), grade())


def kmeans(x: Tensor) -> dict[str, float]:
    model = gpuknn.KMeans(w.scaled(1024, 8), max_iter=20, random_state=0)
    ms = once(partial(model.fit, array(x)))[0]
    step = max(1, len(x) // (10 * GRADED))
    centres, labels, sample = tensor(model.cluster_centers_), tensor(model.labels_), x[::step]
    nearest = w.kth_distance(centres, sample, 1)
    return {"ms": ms, "agreement": w.recall(centres, sample, labels[::step, None], nearest)}


def untuned(case: Case, names: Sequence[str]) -> None:
    for name in names or KINDS:
        searches(case, f"untuned {name}", data := cache(KINDS[name]))
        with case(f"untuned {name} KMeans") as out:
            out |= kmeans(data()[0])


def wide(case: Case, widths: Sequence[str]) -> None:
    w.load.cache_clear()
    for width in widths or WIDTHS:
        searches(case, f"wide {width}", cache(partial(embeddings, int(width), 32)))
