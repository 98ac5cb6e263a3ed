"""The costs behind greedy k-means++.

One product bounds from above what each candidate could save on each row. Candidates are then
measured in order of promise, on the rows where they might save anything, until none that is left
could do better. Costs and choices thus come from ``distances`` alone, whatever BLAS does.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.cpu.parallel import pass_work, single_threaded_blas
from ...distances.cpu import distances_to_row, gamma, squared_norms, underflow, unit_vectors
from .extension import native
from .labels import FramedRows

# Tiles are sized for this many candidates, which is what a million clusters ask for.
_USUAL_CANDIDATES = 16

# With so few, the product is bound by reading the rows.
_WORK_PER_BYTE = 24


class _Prospects(NamedTuple):
    """What each candidate might do for one tile."""

    max_saved: np.ndarray
    rows: np.ndarray
    """For each candidate, a packed mask of the rows whose cost it might lower."""


class _Outcome(NamedTuple):
    """What choosing one candidate would leave."""

    total: float
    position: int
    costs: np.ndarray


class CpuSeeding:
    """See `Seeding`. Euclidean costs are kept in the units of the frame, where they fit a float."""

    def __init__(self, framed: FramedRows, weights: np.ndarray | None, first: int) -> None:
        self._framed, self._weights = framed, weights
        self._cosine = framed.metric.name == "cosine"
        self._exponent = 0 if self._cosine else framed.frame.exponent
        self._reading = _WORK_PER_BYTE * framed.rows.nbytes
        work = framed.work(_USUAL_CANDIDATES) + self._reading
        self._tiles = framed.tiles(_USUAL_CANDIDATES, work)
        self._candidates = np.empty(0, np.int64)
        self._costs = np.empty(len(framed.rows))

        def measure(tile: slice) -> None:
            self._costs[tile] = self._measure(np.arange(tile.start, tile.stop), first)

        framed.workers.map(measure, self._tiles, 4 * pass_work(*framed.rows.shape))

    def choose_each(self, fractions: np.ndarray) -> np.ndarray:
        slots = np.arange(fractions.shape[1])
        with single_threaded_blas:
            return np.array([self.draw(some)[self.choose(slots)] for some in fractions])

    def rounds(self, n_centres: int) -> None:
        return None

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """Replace the candidates, and return their row numbers."""
        with np.errstate(all="ignore"):
            running = np.cumsum(
                self._costs if self._weights is None else self._costs * self._weights
            )
            rows = np.searchsorted(running, fractions * running[-1])
            self._candidates = np.minimum(rows, len(running) - 1)
        return self._candidates.copy()

    @np.errstate(all="ignore")
    def choose(self, slots: np.ndarray) -> int:
        """Choose the best of these candidates, and return its slot."""
        # A row that was drawn twice counts at its first position.
        rows, positions = np.unique(self._candidates[slots], return_index=True)
        prospects = self._prospects(rows)
        max_saved = np.sum([tile.max_saved for tile in prospects], axis=0)
        rounding = 1 - 2 * gamma(len(self._costs), np.float64)
        min_totals = rounding * self._total(self._costs) - max_saved

        def outcome(i: int) -> _Outcome:
            costs = self._lowered(rows[i], [tile.rows[i] for tile in prospects])
            return _Outcome(self._total(costs), positions[i], costs)

        favourite, *others = np.argsort(min_totals)
        best = outcome(favourite)
        for i in others:
            if min_totals[i] <= best.total:
                best = min(best, outcome(i))
        self._costs = best.costs
        return int(slots[best.position])

    def _total(self, costs: np.ndarray) -> float:
        return float(
            costs.sum() if self._weights is None else np.einsum("i,i", costs, self._weights)
        )

    def _prospects(self, candidates: np.ndarray) -> list[_Prospects]:
        framed = self._framed
        bound = (_CosineBound if self._cosine else _EuclideanBound)(framed, candidates)

        def survey(tile: slice) -> _Prospects:
            savings = framed.products(bound.factors, tile)
            slack = bound.prepare(savings, framed.norms[tile], self._costs[tile])
            native.clip_savings(savings, bound.biases, slack.astype(framed.dtype, copy=False))
            max_saved = self._add_up(savings, tile).astype(float)
            max_saved *= 1 + 2 * gamma(len(slack), framed.dtype)
            max_saved[np.isnan(max_saved)] = np.inf  # NaN is unknown.
            return _Prospects(max_saved, np.packbits(savings != 0, axis=1))

        work = framed.work(len(candidates)) + pass_work(len(framed.rows), len(candidates))
        return framed.workers.map(survey, self._tiles, work + self._reading, uses_blas=True)

    def _add_up(self, savings: np.ndarray, tile: slice) -> np.ndarray:
        if self._weights is None:
            return np.einsum("ij->i", savings)
        return savings @ self._weights[tile]

    def _lowered(self, candidate: int, masks: list[np.ndarray]) -> np.ndarray:
        """Return the costs with this candidate chosen, measuring only the rows in the masks."""
        framed, lowered = self._framed, self._costs.copy()

        def lower(task: tuple[slice, np.ndarray]) -> None:
            tile, mask = task
            ids = tile.start + np.flatnonzero(np.unpackbits(mask).view(bool))
            lowered[ids] = np.minimum(self._measure(ids, candidate), lowered.take(ids))

        n_pairs = int(np.bitwise_count(np.concatenate(masks)).sum())
        tasks = list(zip(self._tiles, masks, strict=True))
        framed.workers.map(lower, tasks, 4 * pass_work(n_pairs, framed.width))
        return lowered

    def _measure(self, ids: np.ndarray, candidate: int) -> np.ndarray:
        """Return these rows' costs to a candidate, capped so that their total is finite."""
        rows = self._framed.rows
        if self._cosine:
            return distances_to_row(rows, ids, candidate, Metric("cosine"))
        if self._exponent:
            distances = distances_to_row(rows, ids, candidate, Metric("euclidean"))
            costs = np.square(np.ldexp(distances, self._exponent))
        else:
            costs = distances_to_row(rows, ids, candidate, Metric("sqeuclidean"))
        return np.minimum(costs, sys.float_info.max / (2 * len(self._costs)), out=costs)


class _EuclideanBound:
    """``|x|^2 + |c|^2 - 2 x.c`` is off by at most ``2 gamma (|x|^2 + |c|^2)``.

    A cost is at most twice that sum of norms, and is off by ``gamma`` of itself in float64.
    """

    def __init__(self, framed: FramedRows, candidates: np.ndarray) -> None:
        width, dtype = framed.width, framed.dtype
        vectors = framed.embed(framed.rows[candidates])
        self._shrink = 1 - 3 * gamma(width, dtype) - 2 * gamma(width, np.float64)
        self.factors = 2 * vectors
        self.biases = self._shrink * squared_norms(vectors) - underflow(width, dtype)

    def prepare(self, products: np.ndarray, norms: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return each row's slack. A candidate saves at most ``product - bias + slack`` on it."""
        return costs - self._shrink * norms


class _CosineBound:
    """``1 - x.c / |x|`` for a unit or zero ``c`` is off by as much as in ``screens``."""

    def __init__(self, framed: FramedRows, candidates: np.ndarray) -> None:
        self.factors = unit_vectors(framed.rows[candidates]).astype(framed.dtype)
        self.biases = np.zeros(len(candidates), framed.dtype)
        self._margin = 3 * gamma(framed.width, framed.dtype) + 6 * gamma(framed.width, np.float64)

    def prepare(self, products: np.ndarray, norms: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Likewise, having scaled the products."""
        products *= np.where(
            norms > np.sqrt(np.finfo(norms.dtype).tiny), 1 / np.sqrt(norms), np.nan
        )
        return costs - (1 - self._margin)
