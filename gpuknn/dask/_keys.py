"""Checks the ids and labels of rows that go to shards, and cuts them up as the rows are."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import dask
import numpy as np

from .._core.rows.interchange import on_host
from ..neighbors._selections import as_sequence, check_keys
from ._arrays import as_array, cut_like, is_lazy, with_sizes
from ._cluster import current_client, explaining_losses


def on_client(values: Any) -> Any:
    """Compute a Dask collection, and return anything else as it is."""
    if not is_lazy(values):
        return values
    with explaining_losses("chunk"):
        return on_host(current_client().compute(as_array(values), sync=True))


def checked_ids(ids: Any | None, n_rows: int) -> np.ndarray | None:
    """Return all the ids on the client, which alone can tell that they are distinct."""
    return check_keys(on_client(ids), None, n_rows).ids


def cut_keys(values: Any | None, name: str, sizes: tuple[int, ...]) -> list[Any]:
    """Return delayed pieces of these sizes, or a None for each. A shard checks the values."""
    if values is None:
        return [None] * len(sizes)
    if is_lazy(values) and (column := as_array(values)).ndim == 1:
        column = with_sizes(column)
        as_sequence(range(len(column)), name, sum(sizes), "row of X")
        return cut_like(column, sizes)
    values = as_sequence(on_client(values), name, sum(sizes), "row of X")
    values = values if isinstance(values, np.ndarray) else np.fromiter(values, object, len(values))
    ends = pairwise(np.cumsum([0, *sizes]))
    return [dask.delayed(values[a:b].copy(), traverse=False) for a, b in ends]
