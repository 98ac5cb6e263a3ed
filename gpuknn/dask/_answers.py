"""What a `ShardedIndex` asks its shards about a batch, and what it makes of their answers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.base.types import Found
from .._core.device.select import select_backend
from .._core.rows.interchange import on_host
from .._engines.exact import drop_own_rows
from .._engines.filters import drop_excluded
from .._engines.updates import Exclusions
from ..neighbors._selections import Wanted
from ._shard import Rows


def for_shards(wanted: Wanted) -> dict[str, Any]:
    """Return the arguments that a batch has, with no other queries' exclusions."""
    if wanted.exclude is not None:
        ids, queries = wanted.exclude.pairs()
        starts = queries.searchsorted(np.arange(len(wanted.exclude.ranges) + 1))
        wanted = wanted._replace(exclude=Exclusions.of(ids, starts) if len(ids) else None)
    names = [*wanted.given(), *["target_recall"] * (wanted.target_recall is not None)]
    return {name: getattr(wanted, name) for name in names}


def merge(parts: list[tuple[np.ndarray, ...] | None], k: int, by_number: bool) -> Found:
    """Return the first ``k`` of all the shards' answers, which have at least as many entries."""
    distances, numbers, *ids = map(np.hstack, zip(*filter(None, parts), strict=True))
    order = np.lexsort((numbers.view(np.uint64), distances))[:, :k]  # Padding comes last.
    names = numbers if by_number or not ids else ids[0]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(names, order, 1)


def without_own(found: Found, own: Rows, wanted: Wanted, mask: Any | None) -> Found:
    """Take a column out of the answers for the index's own rows, as one estimator does."""
    backend, names = select_backend("cpu"), own.numbers if wanted.by_number else own.ids
    if wanted.labels is not None or wanted.exclude is not None:
        itself = Exclusions.of(names, np.arange(len(names) + 1))
        return drop_excluded(backend, found, *itself, found[1].shape[1] - 1)[0]
    is_allowed: Any = wanted.include is None or np.isin(own.ids, wanted.include)
    is_allowed &= mask is None or np.asarray(on_host(mask))[own.numbers]
    return drop_own_rows(backend, *found, np.where(is_allowed, names, -1))
