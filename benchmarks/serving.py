"""The cases of wider.py's `serving` suite: single queries, threads, ids, labels and exclusions."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch

import gpuknn
import workloads as w
from libraries import array
from measure import once, tensor, timed

K = 10
ASKED_SINGLY, GRADED_AMONG = 2000, 200
Case: TypeAlias = Callable[[str], AbstractContextManager[dict[str, Any]]]


class Service:
    """Rows and queries, with a label for each, a filter, and each query's nearest rows."""

    def __init__(self, name: str) -> None:
        self.x, self.q = x, q = w.load(name)
        self.kth = w.kth_distance(x, q[:ASKED_SINGLY], K)
        rng, share = np.random.default_rng(0), 1 / np.arange(1, w.scaled(1000, 8) + 1)
        self.labels, self.wanted = (
            tensor(rng.choice(len(share), len(a), p=share / share.sum())) for a in (x, q)
        )
        self.mask = tensor(rng.random(len(x)) < 0.9)
        self.seen = tensor(gpuknn.NearestNeighbors().fit(array(x)).kneighbors(array(q), 100)[1])
        self.few = min(GRADED_AMONG, len(q))

    def fitted(self, index: str, params: dict[str, Any] | None = None, **keys: Any) -> Any:
        model = getattr(gpuknn, index)(n_neighbors=K, random_state=0, **params or {})
        return model.fit(array(self.x), **{name: array(value) for name, value in keys.items()})

    def singly(self, model: Any, threads: int) -> dict[str, float]:
        """One NumPy query a call. The time is the wall's, for each query."""
        graded = self.q[:ASKED_SINGLY]
        host = np.split(graded.cpu().numpy(), count := len(graded))

        def ask(part: list[np.ndarray]) -> list[np.ndarray]:
            return [model.kneighbors(one)[1] for one in part]

        ask(host[:50])
        parts = [host[i * count // threads : (i + 1) * count // threads] for i in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            ids = list(chain.from_iterable(pool.map(ask, parts)))
            ms = 1000 * (time.perf_counter() - start) / count
        return {"ms": ms, "recall": w.recall(self.x, graded, tensor(np.concatenate(ids)), self.kth)}

    def among(self, model: Any, allowed: torch.Tensor, **wanted: torch.Tensor) -> dict[str, float]:
        """The recall is that of the first queries, each among what its row of ``allowed`` has."""
        ms, found = timed(
            lambda: model.kneighbors(array(self.q), **{k: array(v) for k, v in wanted.items()})[1]
        )
        gaps = torch.cdist(self.q[: self.few].double(), self.x.double())
        gaps.masked_fill_(~allowed, torch.inf)
        ids = tensor(found)[: self.few].sort(1).values
        is_fresh = (ids >= 0) & (ids.diff(prepend=ids[:, :1] - 1) > 0)
        kth = gaps.topk(K, largest=False).values[:, -1:]
        is_near = gaps.gather(1, ids.clamp(min=0)) <= kth * (1 + 1e-6)
        return {"ms": ms, "recall": (is_fresh & is_near).double().mean().item()}

    def filtered(self, model: Any) -> dict[str, float]:
        return self.among(model, self.mask.expand(self.few, -1), filter=self.mask)

    def unseen(self, model: Any) -> dict[str, float]:
        allowed = self.mask.new_ones(self.few, len(self.x))
        allowed.scatter_(1, self.seen[: self.few], False)
        return self.among(model, allowed, exclude=self.seen)

    def labelled(self, index: str) -> dict[str, float]:
        allowed = self.labels == self.wanted[: self.few, None]
        return self.among(self.fitted(index, labels=self.labels), allowed, labels=self.wanted)

    def replaced(self, index: str) -> dict[str, float]:
        """The queries replace rows, a tenth at a time, and must then find themselves."""
        q, keys = self.q, torch.arange(len(self.x), device=w.DEVICE) * 1_000_003 + 7
        model = self.fitted(index, ids=keys)

        def replace(rows: torch.Tensor, ids: torch.Tensor) -> None:
            model.add(array(rows), ids=array(ids))

        pairs = zip(q.split(len(q) // 10), keys[: len(q)].split(len(q) // 10), strict=True)
        ms = statistics.median(once(partial(replace, *pair))[0] for pair in pairs)
        gaps, ids = map(tensor, model.kneighbors(array(q)))
        is_found = ((ids == keys[: len(q), None]) & (gaps == 0)).any(1)
        return {"ms": ms, "recall": is_found.double().mean().item()}


def serving(case: Case, data: Sequence[str]) -> None:
    for name in data or ("sift",):
        service = Service(name)
        for index in ("IVFPQIndex", "CAGRAIndex"):
            model = service.fitted(index)
            with case(f"serving {name} one query {index}") as out:
                out |= service.singly(model, 1)
            with case(f"serving {name} 16 threads {index}") as out:
                out |= service.singly(model, 16)
            with case(f"serving {name} 90% allowed {index}") as out:
                out |= service.filtered(model)
            with case(f"serving {name} exclude {index}") as out:
                out |= service.unseen(model)
            with case(f"serving {name} labels {index}") as out:
                out |= service.labelled(index)
            with case(f"serving {name} replace {index}") as out:
                out |= service.replaced(index)
        with case(f"serving {name} 16 threads persistent") as out:
            out |= service.singly(service.fitted("CAGRAIndex", {"search_algo": "persistent"}), 16)
