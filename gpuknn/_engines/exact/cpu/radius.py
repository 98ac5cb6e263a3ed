"""Radius search for one block of queries: screen the rows tile by tile, then measure the survivors.

As in ``search``, a screen only discards rows that are certain to be too far. The distance that
decides is the one that is returned.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...._core.base.types import Metric
from ...distances.cpu import Frame, Screen, fastest_screen, paired_distances, tightest_screen
from .scans import RANKING_COST, Pairs, Scan, concatenate, measured_tiles


def pairs_within(
    queries: np.ndarray, scan: Scan, radius: float, metric: Metric, frame: Frame
) -> Iterator[Pairs]:
    """Yield, for each tile of rows, the pairs whose distance is at most ``radius``.

    The radius is rounded to the distances' type. Callers silence NumPy's warnings.
    """
    radius = float(metric.distance_dtype(queries.dtype).type(radius))
    if metric.has_product_form:
        yield from _screen_and_measure(queries, scan, radius, metric, frame)
        return
    for numbers, distances in measured_tiles(queries, scan, metric):
        yield Pairs.at(np.flatnonzero(distances <= radius), numbers, distances)


def in_order(batches: list[Pairs]) -> Pairs:
    """Sort the pairs, which may be in any order, by (query, distance, row)."""
    pairs = concatenate(batches)
    order = pairs.values.argsort()  # Several times as fast as a stable sort.
    pairs = pairs.take(order.take(pairs.queries.take(order).argsort(kind="stable")))
    queries, rows, values = pairs
    differs = (values[1:] != values[:-1]) | (queries[1:] != queries[:-1])
    if not differs.all():  # Each run of ties gets a range of keys of its own.
        offsets = np.append(0, differs.cumsum()) * (rows.max() + 1)
        rows[:] = np.sort(offsets + rows) - offsets
    return pairs


def _screen_and_measure(
    queries: np.ndarray, scan: Scan, radius: float, metric: Metric, frame: Frame
) -> Iterator[Pairs]:
    """Use the fastest screen until it lets too many rows through, and the tightest from then on."""
    screen, is_tightest = fastest_screen(queries, scan.rows, metric, frame), False
    limit, step = _limit(screen, radius), scan.screening_step(len(queries))
    workspace = np.empty(len(queries) * step, screen.dtype)
    for tile in scan.tiles(step):
        scores, margin = tile.score(screen, len(queries), workspace)
        beyond = scores > np.nextafter((limit + margin).astype(screen.dtype), np.inf)[:, None]
        hits = np.flatnonzero(np.logical_not(beyond, out=beyond))  # NaN passes.
        pairs = Pairs.at(hits, tile.row_numbers(), scores)
        distances = paired_distances(queries, scan.rows, pairs.queries, pairs.rows, metric)
        inside = np.flatnonzero(distances <= radius)
        yield pairs._replace(values=distances).take(inside)
        if not is_tightest and (len(hits) - len(inside)) * RANKING_COST > scores.size:
            screen, is_tightest = tightest_screen(queries, metric, frame), True
            limit, workspace = _limit(screen, radius), np.empty(len(workspace), screen.dtype)


def _limit(screen: Screen, radius: float) -> np.ndarray:
    """Return the largest ``score - margin`` that a row within the radius can have, in float64."""
    limit = screen.in_units(radius) * (1 + screen.relative)
    # A distance that overflows says little about its score.
    return np.where(limit < screen.ceiling, np.maximum(limit, -screen.ceiling), np.inf)
