"""The search within a radius of any fitted rows that have changed, or of only some of them.

The allowed rows are gathered and searched a part at a time, so the others take no time and no room
in the result. The parts' answers are put together on the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.device.backend import Backend
from .._core.rows.batches import row_batches
from .._core.rows.interchange import on_host
from .._core.rows.joined import JoinedRows
from .._core.rows.sampling import gather
from .._engines.exact import Within, prepare_index, radius_neighbors
from .._engines.groups import by_group
from .._engines.updates import NO_INTEGERS, Changes, Exclusions, Slots, check_values
from ._fitted import Fitted
from ._selections import Wanted


def within_filtered(
    backend: Backend,
    fitted: Fitted[Any],
    queries: Any | None,
    dtype: np.dtype,
    radius: float | np.ndarray,
    wanted: Wanted,
    *,
    by_row: bool,
) -> Within:
    """Return, on the host, the live rows that are within a radius and ``wanted``.

    Without ``queries``, each live row is one, and does not find itself.
    """
    changes, metric, stored = fitted.all_changes(), fitted.metric, fitted.stored_dtype
    own = None
    if queries is None:
        own = np.flatnonzero(np.append(changes.main.live_mask(), changes.recent.live_mask()))
        joined = JoinedRows(backend, fitted.pieces(live=True), stored)
        is_resident = fitted.store == "device"
        queries = (
            joined.copy() if is_resident else joined.copy_to_host(np.empty(joined.shape, stored))
        )
    count, width = queries.shape
    wanted = wanted.checked(count, changes.n_numbers)
    for batch in row_batches(queries.shape, dtype):  # Some may have no row to be searched in.
        check_values(backend, backend.asarray(queries[batch], dtype), metric)

    pairs = [(NO_INTEGERS, NO_INTEGERS, np.empty(0, metric.distance_dtype(dtype)))]
    parts = (changes.main, 0), (changes.recent, changes.main.count)
    for piece, (slots, first) in zip(fitted.pieces(live=False), parts, strict=False):
        for asking, allowed in _searches(slots, wanted, count):
            some = queries if len(asking) == count else gather(backend, queries, asking, dtype)
            reach = radius[asking] if isinstance(radius, np.ndarray) else radius
            for batch in row_batches((len(allowed), width), stored):
                rows = gather(backend, piece.source, allowed[batch], stored)
                index = prepare_index(backend, rows, metric, len(rows))
                options = {"by_row": True, "to_host": True, "with_distances": True}
                found = radius_neighbors(backend, index, some, dtype, reach, None, **options)
                places = first + allowed[batch][found.indices]
                pairs.append((asking.repeat(np.diff(found.starts)), places, found.distances))
    asked, places, distances = map(np.concatenate, zip(*pairs, strict=True))

    stays = np.ones(len(asked), bool) if own is None else places != own[asked]
    if wanted.exclude is not None:
        stays &= ~np.isin(asked * changes.n_slots + places, _excluded(changes, wanted.exclude))
    kept = np.flatnonzero(stays)
    keys = (places, asked) if by_row else (places, distances, asked)
    kept = kept[np.lexsort([key[kept] for key in keys])]
    starts = asked[kept].searchsorted(np.arange(count + 1))
    return Within(starts, distances[kept], changes.names_at(places[kept], wanted.by_number))


def _searches(slots: Slots, wanted: Wanted, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some of the queries, and the slots that they may find, unless there are none."""
    is_allowed = slots.live_mask()
    if wanted.filter is not None:
        is_allowed = is_allowed & on_host(wanted.filter)[slots.numbers_at()]
    if wanted.include is not None:
        is_included = np.zeros(slots.count + 1, bool)
        is_included[slots.find(wanted.include)] = True
        is_allowed = is_allowed & is_included[:-1]
    if wanted.labels is None:
        if is_allowed.any():
            yield np.arange(count), np.flatnonzero(is_allowed)
        return
    for group, asking in by_group(slots.groups_of(wanted.labels)):
        members = slots.grouping.members.of(group)
        if len(members := members[is_allowed[members]]):
            yield asking, members


def _excluded(changes: Changes, exclusions: Exclusions) -> np.ndarray:
    """Return each pair of a query and a place that it excludes, as one number."""
    ids, queries = exclusions.pairs()
    places = changes.find(ids)
    return (queries * changes.n_slots + places)[places >= 0]
