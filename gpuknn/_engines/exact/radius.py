"""Exact search within a radius, for any number of queries and within the memory that there is."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.base.host_memory import available_bytes
from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import Stage
from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.pacing import FEW_QUERIES
from .ops import ExactIndex, Within, count_within, look_up, rows_within
from .search import max_queries_of

_SAFE_BYTES = 256 << 20
"""A result that cannot be larger is neither estimated nor checked."""
_QUICK_WORK = 1e11
"""A GPU compares so many values too quickly for an estimate to be worth its own time."""
_MAX_SAMPLED = 32
_MAX_SAMPLED_PAIRS = 1 << 28
_ADVICE = "Use a smaller radius, pass fewer queries at a time, or use kneighbors."


def radius_neighbors(
    backend: Backend,
    index: ExactIndex,
    queries: Any | None,
    dtype: np.dtype,
    radius: float | np.ndarray,
    numbers: Array | None,
    *,
    by_row: bool,
    to_host: bool,
    with_distances: bool,
) -> Within:
    """Return the rows within ``radius`` of each query, by their ``numbers`` if there are any.

    Without ``queries``, each row is one, and does not find itself. The result is in NumPy arrays
    if ``to_host``, as it must be for an array of radii, and otherwise in the backend's. Unless
    ``with_distances``, it may lack them.
    """
    source = index.rows if queries is None else queries
    (count, width), entry_bytes = source.shape, index.metric.distance_dtype(dtype).itemsize + 8
    radii = radius if isinstance(radius, np.ndarray) else None
    widest = float(radius if radii is None else radii.max())

    def size_by_sample() -> int:
        counts = count_within(
            backend, index, backend.asarray(_sample(source, index), dtype), widest
        )
        if radii is None:  # One crowded query in the sample proves nothing about the others.
            at_least = (int(counts.sum()) - int(counts.max())) * count // len(counts)
            _check_room(backend, at_least + int(counts.max()), 0, entry_bytes, to_host)
        return batch_size(count, query_bytes(width, dtype, int(counts.mean()) + 1))

    size, maximum = batch_size(count, query_bytes(width, dtype, 0)), None
    if (n_pairs := count * len(index.rows)) * entry_bytes > _SAFE_BYTES:
        if backend.name != "cpu" and size == count and n_pairs * max(width, 4) <= _QUICK_WORK:
            maximum = share_of_limit(BATCH_SHARE, _SAFE_BYTES) // entry_bytes
        else:
            size = size_by_sample()
    if size > FEW_QUERIES:  # A GPU counts the rows, and then lists them.
        size = min(size, max_queries_of(backend, index) // 2)

    parts: list[Within] = []
    first = held = 0
    with Stage("searching", count) as stage:
        while first < count:
            batch = backend.asarray(
                source if size >= count else source[first : first + size], dtype
            )
            reach = widest if radii is None else float(radii[first : first + size].max())
            try:
                part = rows_within(
                    backend,
                    index,
                    batch,
                    reach,
                    first if queries is None else None,
                    by_row,
                    maximum,
                )
            except MemoryError as error:
                if maximum is not None:  # The result is large after all.
                    size, maximum = min(size, size_by_sample()), None
                    continue
                if len(batch) == 1 or not to_host:
                    raise MemoryError(f"The result does not fit. {_ADVICE} {error}") from None
                size = len(batch) // 2  # These queries find more than the sample did.
                continue
            if numbers is not None and len(part.indices):
                part = part._replace(indices=look_up(backend, numbers, part.indices))
            if not with_distances and radii is None:
                part = part._replace(distances=None)
            if to_host:
                part = _to_host(backend, part)
            if radii is not None:
                part = _cut(part, radii[first : first + size])
            parts.append(part)
            stage.advance(len(batch))
            first, held = first + size, held + len(part.indices)
            if first < count and to_host:
                _check_room(backend, held + len(part.indices), held, entry_bytes, to_host)
    return join(parts, np.empty if to_host else backend.empty)


def join(parts: list[Within], empty: Any = np.empty) -> Within:
    """Put the answers to several batches end to end, and empty the list to free them."""
    if len(parts) == 1:
        return parts.pop()
    starts = np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)]))
    end = int(starts[-1])
    whole = parts[0].converted(lambda array: empty((end,), array.dtype))
    while parts:
        part = parts.pop()
        if size := len(part.indices):
            for target, source in zip(whole[1:], part[1:], strict=True):
                if source is not None:
                    target[end - size : end] = source
            end -= size
    return whole._replace(starts=starts)


def _sample(queries: Any, index: ExactIndex) -> Any:
    """Return a view of evenly spaced queries, too few to take long."""
    maximum = min(_MAX_SAMPLED, max(4, _MAX_SAMPLED_PAIRS // len(index.rows)))
    step = max(4, -(-len(queries) // maximum))
    return queries[min(step, len(queries)) // 2 :: step]


def _check_room(backend: Backend, entries: int, held: int, entry_bytes: int, to_host: bool) -> None:
    """Raise MemoryError unless a result can grow to so many entries from those ``held``."""
    size = entries * entry_bytes
    if size <= _SAFE_BYTES:
        return
    # The system may grant host arrays, and kill the process only as they fill.
    on_host = to_host or backend.name == "cpu"
    free = available_bytes() if on_host else backend.free_bytes()
    if free is None or size <= (room := free + held * entry_bytes):
        return
    limit = f"{'this process' if on_host else backend.name} has {room / 2**30:,.1f} GiB available"
    if not on_host:
        limit += " (with NumPy queries they go to the host)"
    raise MemoryError(
        f"This radius holds about {entries:,} neighbours or more, which take "
        f"{size / 2**30:,.1f} GiB, and {limit}. {_ADVICE}"
    )


def _to_host(backend: Backend, found: Within) -> Within:
    return found.converted(lambda a: backend.to_numpy(a) if len(a) else np.empty(0, a.dtype))


def _queries_of(found: Within) -> np.ndarray:
    return np.repeat(np.arange(len(found.starts) - 1), np.diff(found.starts))


def _cut(found: Within, radii: np.ndarray) -> Within:
    """Keep, on the host, what is within each query's own radius."""
    with np.errstate(over="ignore"):
        kept = found.distances <= radii.astype(found.distances.dtype)[_queries_of(found)]
    starts = np.flatnonzero(kept).searchsorted(found.starts)
    return Within(starts, found.distances[kept], found.indices[kept])
