"""Where a graph index keeps its rows, and what it says if it cannot fit."""

from __future__ import annotations

import math
from typing import Any

from .._core.base.types import Array
from .._core.device.backend import Backend
from .._core.rows.batches import stream_batches
from .._core.rows.joined import JoinedRows
from .._core.rows.ownership import check_host_room
from .._core.rows.residence import fits, resident_room
from .._core.rows.validation import storage_dtype
from .._engines.graph import MAX_ROWS, Footprint, Recipe
from .._engines.ivf import Store

_MIN_USEFUL_DEGREE = 8
_IF_THE_HOST_IS_FULL = "Use a narrower type, or an index that keeps only codes."


def is_on_gpu(X: Any) -> bool:
    """Whether checked rows are an array there, and neither a source nor on the host."""
    return hasattr(X, "__cuda_array_interface__")


def own_copy(backend: Backend, X: Any, store: Store) -> Array:
    """Return the rows in the backend's memory, or on the host where it can read them."""
    dtype, is_joined = storage_dtype(X), isinstance(X, JoinedRows)
    if store == "device":
        return X.copy() if is_joined else backend.asarray(X, dtype, copy=True)
    check_host_room(math.prod(X.shape) * dtype.itemsize, _IF_THE_HOST_IS_FULL)
    vectors = backend.host_empty(X.shape, dtype)
    if is_joined:
        return X.copy_to_host(vectors)
    for batch, rows in stream_batches(backend, X, dtype, "reading"):
        backend.to_numpy(rows, out=vectors[batch])
    return vectors


def choose_footprint(backend: Backend, X: Any, recipe: Recipe, store: Store) -> Footprint:
    """Decide where the vectors go, or raise MemoryError with what would fit.

    Rows that are their own codes stay on the device, and others that do not fit there on the host.
    """
    (n_rows, width), dtype = X.shape, storage_dtype(X)
    if backend.name != "cpu" and n_rows > MAX_ROWS:
        raise ValueError(f"A graph on the GPU has at most {MAX_ROWS:,} rows; got {n_rows:,}.")
    wanted = Footprint(width, dtype, recipe, on_host=False)
    hosted = wanted._replace(on_host=wanted.copied > 0)
    may_move = not is_on_gpu(X) and not isinstance(X, JoinedRows)
    choices = [hosted] if store == "host" else [wanted, hosted] if may_move else [wanted]
    for footprint in choices:
        if fits(backend, footprint.needed(n_rows)):
            return footprint
    room = resident_room(backend) or 0
    remedies = [f"At most {footprint.max_rows(room):,} such rows would fit"]
    changes: list[dict[str, Any]] = [{}, {"compression": "pq"}] if dtype.itemsize > 1 else [{}]
    for degree in (recipe.degree >> halvings for halvings in (1, 2, 3)):
        if degree >= _MIN_USEFUL_DEGREE:
            changes.append({"degree": degree, "intermediate_degree": 2 * degree})
    for change in changes:
        if hosted._replace(recipe=recipe._replace(**change)).needed(n_rows) <= room:
            if hosted.on_host > footprint.on_host:
                change["store_vectors"] = "host"
            settings = (
                f"{name.replace('degree', 'graph_degree')}={value!r}"
                for name, value in change.items()
            )
            remedies.append(f"or all with {' and '.join(settings)}")
            break
    raise MemoryError(
        f"CAGRAIndex needs {footprint.needed(n_rows):,} bytes on {backend.name} for a graph of "
        f"{n_rows:,} rows, and the free memory and memory_limit leave it {room:,}. "
        f"{', '.join(remedies)}. IVFPQIndex takes less for a row, and gpuknn.dask.ShardedIndex "
        "spreads a graph over several GPUs."
    )
