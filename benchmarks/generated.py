"""Rows that are too many to keep beside their ground truth, made a block at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

import workloads as w


class Generated:
    """A source of rows shaped like learned embeddings, as `workloads.manifold` makes them."""

    BLOCK = w.scaled(500_000)

    def __init__(self, n_rows: int, width: int, latent: int, dtype: torch.dtype) -> None:
        self.shape, self.dtype = (w.scaled(n_rows), width), dtype
        self._topics = w.normal(2000, latent, seed=1)
        self._fold = w.normal(latent, 256, seed=2) / latent**0.5
        lift = w.normal(256, width, seed=3) * torch.arange(1, 257, device=w.DEVICE)[:, None] ** -0.3
        self._lift = lift / lift.norm(dim=0).mean()
        self._block = functools.lru_cache(maxsize=1)(self._make_block)
        self.queries = self._block(-1)[: w.N_QUERIES].clone()

    def _make_block(self, number: int) -> Tensor:
        seed, n = 20 + 3 * number, self.BLOCK
        draw = torch.special.ndtr(w.normal(n, seed=seed))
        z = self._topics[(draw**2 * 1999).long()] + w.normal(n, len(self._fold), seed=seed + 1)
        x = torch.tanh(z @ self._fold) @ self._lift + 0.1 * w.normal(
            n, self.shape[1], seed=seed + 2
        )
        return normalize(x + 0.25).to(self.dtype)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        out = self.queries.new_empty(stop - start, self.shape[1])
        for first in range(start - start % self.BLOCK, stop, self.BLOCK):
            low, high = max(start, first), min(stop, first + self.BLOCK)
            block = self._block(first // self.BLOCK)
            out[low - start : high - start] = block[low - first : high - first]
        return out

    def grader(self, n_queries: int, k: int) -> Callable[[Tensor], float]:
        """Keep each block's best by a float32 product, and rank those by subtraction in float64."""
        q, gaps, ids = self.queries[:n_queries].float(), [], []
        for number in range(self.shape[0] // self.BLOCK):
            x = self._block(number).float()
            best = (
                torch.addmm(x.square().sum(1), q, x.T, alpha=-2).topk(k + 2, largest=False).indices
            )
            gaps.append(w.distances_to(x, q, best))
            ids.append(best + number * self.BLOCK)
        true = torch.cat(ids, 1).gather(1, torch.cat(gaps, 1).topk(k, largest=False).indices)

        def grade(found: Tensor) -> float:
            count = min(len(found), len(true))
            return float((true[:count, :, None] == found[:count, None]).any(2).double().mean())

        return grade
