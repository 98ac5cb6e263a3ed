"""The search of any fitted structure under a filter, or after rows were added or removed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._core.base.types import Found
from .._core.device.backend import Backend
from .._core.rows.batches import batch_size, query_bytes
from .._core.rows.interchange import on_host
from .._core.rows.joined import JoinedRows
from .._core.rows.pacing import FEW_QUERIES, max_exact_queries, max_index_queries
from .._engines.exact import knn_among, search_in_batches
from .._engines.filters import Subset
from .._engines.updates import Effort, Search, exact_is_cheaper, search_allowed
from ._fitted import Fitted
from ._selections import check_filter

Plan: TypeAlias = Callable[[int, Subset | None], tuple[Search, Effort | None]]
"""Gives a structure's search for k of all its slots, or of some with what that takes."""


def search_filtered(
    backend: Backend,
    fitted: Fitted[Any],
    plan: Plan,
    max_queries: Callable[[], int],
    queries: Any | None,
    dtype: np.dtype,
    k: int,
    filter: Any | None,
    *,
    to_host: bool,
) -> Found:
    """Return the ``k`` nearest live rows that ``filter`` allows, padded if there are fewer.

    Without ``queries``, each live row is one. The result is in NumPy arrays if ``to_host``, and
    otherwise in the backend's. ``max_queries`` bounds a batch that searches all the slots.
    """
    changes, vectors, metric = fitted.all_changes(), fitted.vectors, fitted.metric
    drop_self, own = queries is None, None
    mask = None if filter is None else check_filter(filter, changes.n_numbers)
    if k + drop_self > changes.n_live:  # Another thread has removed rows since k was checked.
        raise ValueError(f"n_neighbors = {k} is too many for the {changes.n_live} rows left.")
    if queries is None:
        queries, own = JoinedRows(backend, fitted.pieces(live=True), dtype), changes.live_numbers()
        if mask is not None:
            own[~on_host(mask)[own]] = -1
    count, width = queries.shape
    size = batch_size(count, query_bytes(width, dtype, 3 * k))
    if size > FEW_QUERIES:
        size = min(size, max_queries())

    def searcher(k: int, allowed: Subset | None) -> Search:
        nonlocal size
        search, effort = plan(k, allowed)
        if allowed is None or effort is None:
            return search
        if size > FEW_QUERIES:  # An index too may have to measure all the allowed rows.
            size = min(size, max_exact_queries(backend, (allowed.count, width), metric))
        where = {"on_gpu": backend.name != "cpu", "from_host": fitted.store == "host"}
        if vectors is not None and exact_is_cheaper(
            effort, vectors.shape, allowed.count, size, **where
        ):
            return lambda queries: knn_among(backend, vectors, metric, queries, k, allowed)
        if size > FEW_QUERIES and effort.kind != "rows":
            size = min(size, max_index_queries(backend, effort.kind, effort.n_scored, width))
        return search

    search = search_allowed(backend, changes, metric, mask, k + drop_self, searcher)
    return search_in_batches(
        backend, search, queries, dtype, k, size, drop_self=drop_self, to_host=to_host, own=own
    )
