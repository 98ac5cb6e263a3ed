"""Radius search for one block of queries: screen the rows tile by tile, then measure the survivors.

As in ``search``, a screen only discards rows that are certain to be too far. The distance that
decides is the one that is returned.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ...._core.base.types import Metric
from ...distances.cpu import Frame, Screen, fastest_screen, paired_distances, tightest_screen
from .scans import RANKING_COST, Pairs, Scan, concatenate, measured_tiles, passing, smallest


def pairs_within(
    queries: np.ndarray, scan: Scan, radius: float, metric: Metric, frame: Frame
) -> Iterator[Pairs]:
    """Yield the pairs whose distance is at most ``radius``, in batches that are sorted by query.

    The radius is rounded to the distances' type. Callers silence NumPy's warnings.
    """
    radius = float(metric.distance_dtype(queries.dtype).type(radius))
    if metric.has_product_form:
        yield from _screen_and_measure(queries, scan, radius, metric, frame)
        return
    for numbers, distances in measured_tiles(queries, scan, metric):
        yield Pairs.at(np.flatnonzero(distances <= radius), numbers, distances)


def in_order(batches: list[Pairs], by_row: bool) -> list[Pairs]:
    """Return batches that are, end to end, sorted by (query, distance, row) or by (query, row)."""
    if not by_row:
        return [smallest(batches, sys.maxsize)]
    batches = [pairs for pairs in batches if len(pairs.rows)]
    if all(a.queries[-1] <= b.queries[0] for a, b in pairwise(batches)):
        return batches
    pairs = concatenate(batches)
    return [pairs.take(pairs.queries.argsort(kind="stable"))]


def _screen_and_measure(
    queries: np.ndarray, scan: Scan, radius: float, metric: Metric, frame: Frame
) -> Iterator[Pairs]:
    """Use the fastest screen until it lets too many rows through, and the tightest from then on."""
    screen, is_tightest = fastest_screen(queries, scan.rows, metric, frame), False
    limit, step = _limit(screen, radius), scan.screening_step(len(queries))
    workspace = np.empty(len(queries) * step, screen.dtype)
    for tile in scan.tiles(step):
        scores, margin = tile.score(screen, len(queries), workspace)
        limits, n_wasted = np.nextafter((limit + margin).astype(screen.dtype), np.inf), 0
        for pairs in passing(scores, limits, tile.row_numbers()):
            distances = paired_distances(queries, scan.rows, pairs.queries, pairs.rows, metric)
            inside = pairs._replace(values=distances).within(radius)
            n_wasted += len(distances) - len(inside.rows)
            yield inside
        if not is_tightest and n_wasted * RANKING_COST > scores.size:
            screen, is_tightest = tightest_screen(queries, metric, frame), True
            limit, workspace = _limit(screen, radius), np.empty(len(workspace), screen.dtype)


def _limit(screen: Screen, radius: float) -> np.ndarray:
    """Return the largest ``score - margin`` that a row within the radius can have, in float64."""
    limit = screen.in_units(radius) * (1 + screen.relative)
    # A distance that overflows says little about its score.
    return np.where(limit < screen.ceiling, np.maximum(limit, -screen.ceiling), np.inf)
