"""Distance matrices, tile by tile on threads."""

from __future__ import annotations

import numpy as np

from ..protocol import Metric
from ..protocol.pulse import pulse
from .direct import fill_directly
from .distances import PRODUCT_METRICS
from .parallel import count_workers, map_tasks, pair_work, slices
from .products import PANEL, fill_by_product
from .screens import choose_frame

# A tile converts its rows of both operands to float64, so it has many of each, but not too many.
_TILE_SIDE = 1024
_TILE_VALUES = 2**22


def distance_matrix(
    X: np.ndarray, Y: np.ndarray, metric: Metric, n_threads: int | None
) -> np.ndarray:
    """Return the distance from each row of ``X`` to each row of ``Y``."""
    distances = np.empty((len(X), len(Y)), X.dtype)
    frame = choose_frame(Y, metric)

    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        with np.errstate(all="ignore"):
            if metric.name in PRODUCT_METRICS:
                fill_by_product(distances[tile], X[rows], Y[columns], metric, frame)
            else:
                fill_directly(distances[tile], X[rows], Y[columns], metric)

    work = max(len(X), PANEL) * len(Y) * pair_work(X.shape[1], metric)
    # Even a small matrix takes a worker, since only there is BLAS held to one thread.
    n_workers = max(1, count_workers(work, n_threads))
    tiles = _tiles(len(X), len(Y), X.shape[1], n_workers)
    with map_tasks(fill, tiles, n_workers) as results:
        for done, _ in enumerate(results, 1):
            pulse(done / len(tiles))
    return distances


def _tiles(n_rows: int, n_columns: int, width: int, n_workers: int) -> list[tuple[slice, slice]]:
    """Cut up the matrix. The columns are cut alike whatever the rows and the workers."""
    side = max(1, min(_TILE_SIDE, _TILE_VALUES // width))
    columns = slices(n_columns, side)
    share = n_rows * len(columns) // n_workers
    panels = max(1, min(side // PANEL, -(-share // PANEL)))
    return [(rows, part) for rows in slices(n_rows, panels * PANEL) for part in columns]
