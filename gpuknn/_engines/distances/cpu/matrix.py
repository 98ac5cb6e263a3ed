"""Distance matrices, tile by tile on threads."""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import widened
from ...._core.base.pulse import pulse
from ...._core.base.types import Metric, Precision
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_values
from ...._core.device.cpu.parallel import count_workers, map_tasks, pair_work, slices
from .. import ops
from .direct import fill_directly
from .products import PANEL, fill_by_product
from .screens import choose_frame

# A tile converts its rows of both operands to float64, so it has many of each, but not too many.
_TILE_SIDE = 1024
_TILE_VALUES = 2**22


@ops.pairwise.on_cpu
def pairwise(
    backend: CpuBackend,
    X: np.ndarray,
    Y: np.ndarray,
    metric: Metric,
    precision: Precision,
    first: int | None = None,
) -> np.ndarray:
    """Measure exactly, whatever the ``precision``."""
    check_values(Y, metric, backend.n_threads)
    if first is None:
        check_values(X, metric, backend.n_threads)
    distances = np.empty((len(X), len(Y)), metric.distance_dtype(X.dtype))
    frame = choose_frame(Y, metric)

    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        with np.errstate(all="ignore"):
            if metric.has_product_form:
                fill_by_product(distances[tile], X[rows], widened(Y[columns]), metric, frame)
            else:
                fill_directly(distances[tile], X[rows], Y[columns], metric)

    work = max(len(X), PANEL) * len(Y) * pair_work(X.shape[1], metric)
    # Even a small matrix takes a worker, since only there is BLAS held to one thread.
    n_workers = max(1, count_workers(work, backend.n_threads))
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
