"""The search of any fitted structure that has ids, has changed, or may return only some rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._core.base.types import Array, Found, HostRows
from .._core.device.backend import Backend
from .._core.rows.batches import batch_size, query_bytes
from .._core.rows.interchange import on_host
from .._core.rows.joined import JoinedRows
from .._core.rows.pacing import FEW_QUERIES, max_exact_queries, max_index_queries
from .._engines.exact import knn_among, search_in_batches
from .._engines.filters import Subset
from .._engines.updates import (
    FIRST_DEPTH,
    Answer,
    Changes,
    Effort,
    Excluding,
    Exclusions,
    LiveSearch,
    Part,
    Search,
    exact_is_cheaper,
)
from ._fitted import Fitted
from ._selections import Wanted

Plan: TypeAlias = Callable[[int, Subset | None, bool], tuple[Search, Effort | None]]
"""Gives a structure's search for k of all its slots, or of some with what that takes.

The flag says that exclusions may leave only the last rows of its answers."""


def search_filtered(
    backend: Backend,
    fitted: Fitted[Any],
    plan: Plan,
    max_queries: Callable[[], int],
    queries: Any | None,
    dtype: np.dtype,
    k: int,
    wanted: Wanted | None,
    *,
    to_host: bool,
) -> Found:
    """Return the ``k`` nearest live rows that are ``wanted``, padded if there are fewer.

    Without ``queries``, each live row is one. The result is in NumPy arrays if ``to_host``, and
    otherwise in the backend's. ``max_queries`` bounds a batch that searches all the slots.
    """
    changes, vectors, metric = fitted.all_changes(), fitted.vectors, fitted.metric
    is_own = queries is None
    if queries is None:
        queries = JoinedRows(backend, fitted.pieces(live=True), dtype)
    count, width = queries.shape
    wanted = Wanted() if wanted is None else wanted.checked(count, changes.n_numbers)
    if k + is_own > changes.n_live:  # Another thread has removed rows since k was checked.
        raise ValueError(f"n_neighbors = {k} is too many for the {changes.n_live} rows left.")
    size = batch_size(count, query_bytes(width, dtype, 3 * k))
    if size > FEW_QUERIES:
        size = min(size, max_queries())

    is_deep = False

    def limit(maximum: Callable[..., int], *arguments: Any) -> None:
        nonlocal size
        if size > FEW_QUERIES:
            size = min(size, maximum(backend, *arguments))

    def searcher(k: int, allowed: Subset | None, n_queries: int | None) -> Search:
        search, effort = plan(k, allowed, is_deep)
        if allowed is None or effort is None:
            return search
        if n_queries is None:  # An index too may have to measure all the allowed rows.
            limit(max_exact_queries, (allowed.count, width), metric)
        where = {"on_gpu": backend.name != "cpu", "from_host": fitted.store == "host"}
        if vectors is not None and exact_is_cheaper(
            effort, vectors.shape, allowed.count, n_queries or size, **where
        ):
            return lambda queries: knn_among(backend, vectors, metric, queries, k, allowed)
        if n_queries is None and effort.kind != "rows":
            limit(max_index_queries, effort.kind, effort.n_scored, width)
        return search

    by_number = wanted.by_number and wanted.exclude is None
    structure = Part(changes.main, vectors, fitted.store == "device", searcher)
    live = LiveSearch(
        backend, changes, metric, structure, wanted.filter, wanted.include, wanted.labels, by_number
    )
    if wanted.labels is not None:
        limit(max_exact_queries, (changes.main.grouping.max_size + 1, width), metric)
    answer_for: Callable[[int], Answer] = live
    if wanted.exclude is not None:
        answer_for = excluding = Excluding(backend, live, wanted.exclude, live.n_allowed)
        is_deep = excluding.longest > k
        if excluding.longest > FIRST_DEPTH and not isinstance(vectors, HostRows | None):
            limit(max_exact_queries, vectors.shape, metric)  # A second search may be exact.
    own = _own_rows(changes, wanted, by_number) if is_own else None
    if own is not None and (wanted.labels is not None or wanted.exclude is not None):
        # Whether a row may find itself then depends on the row.
        itself = Exclusions.of(own, np.arange(count + 1))
        answer_for, own = Excluding(backend, answer_for, itself, live.n_allowed), None
    answer, n_done = answer_for(k + (own is not None)), 0
    size = min(size, batch_size(count, query_bytes(width, dtype, 3 * live.max_k)))

    def search(batch: Array) -> Found:
        nonlocal n_done
        n_done += len(batch)
        return answer(batch, slice(n_done - len(batch), n_done))

    source = queries[:] if is_own and size >= count else queries
    distances, indices = search_in_batches(
        backend, search, source, dtype, k, size, drop_self=own is not None, to_host=to_host, own=own
    )
    if wanted.by_number and not by_number:
        indices = changes.names_at(changes.find(indices.ravel()), True).reshape(indices.shape)
    return distances, indices


def _own_rows(changes: Changes, wanted: Wanted, by_number: bool) -> np.ndarray:
    """Return what answers call each live row, or -1 if no query may find it."""
    numbers, ids = changes.live_numbers(), changes.live_ids()
    is_allowed = np.ones(len(ids), bool) if wanted.include is None else np.isin(ids, wanted.include)
    if wanted.filter is not None:
        is_allowed &= on_host(wanted.filter)[numbers]
    return np.where(is_allowed, numbers if by_number else ids, -1)
