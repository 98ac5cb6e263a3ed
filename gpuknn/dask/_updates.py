"""How the rows of a `ShardedIndex` come and go, and are found by their ids."""

from __future__ import annotations

import pickle
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import dask
import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core.rows.interchange import HOST, origin_of, rows_on_host
from .._core.rows.validation import has_no_rows
from .._engines.updates import NO_INTEGERS
from ..neighbors._selections import (
    as_ids,
    check_distinct,
    check_keys,
    check_known,
    check_mixing,
    check_target,
    ordered_ids,
)
from ._arrays import as_array, blocks_of, is_lazy, row_blocks, with_sizes
from ._cluster import Residents, Task, explaining_losses
from ._keys import checked_ids, cut_keys, on_client
from ._numbering import Spans, joined, numberings, share_out
from ._shard import Shard, Summary

_MAX_TUNING_QUERIES = 10_000
_MIN_LOGGED_ROWS, _ROWS_PER_TASK = 100_000, 1000
"""Dask keeps a shard's updates, to make it again, until they outweigh it and have so many rows.
A smaller one counts as the second number."""


class ShardUpdatesMixin:
    """An update makes new shards from the old, and then takes them all in one step."""

    estimator: Any
    _kind: Any
    _n_logged: tuple[int, ...]

    @abstractmethod
    def _search_parameters(self) -> dict[str, Any]:
        """Return those of the estimator's parameters that need no refit, once checked."""

    def _record(self, shards: Residents, summaries: list[Summary], spans: Spans) -> None:
        sizes, widths, devices, recalls, sources, counts, have_ids = zip(*summaries, strict=True)
        self._shards, self._sources, self._keyed = shards, sources, have_ids[0]
        self._spans = joined(spans)
        self._numberings = numberings(self._spans)
        self.shard_sizes_, self.shard_recalls_ = sizes, recalls
        self.n_samples_fit_, self.n_samples_live_ = sum(counts), sum(sizes)
        self.n_features_in_, self.device_ = widths[0], ",".join(sorted(set(devices)))

    def _warn_of_low_recall(self, target: float) -> None:
        """A worker's own warning reaches only its log."""
        recalls = [recall for recall in self.shard_recalls_ if recall is not None]
        if recalls and min(recalls) < target:
            warnings.warn(
                f"Some shards cannot reach target_recall={target}: the lowest of shard_recalls_ is "
                f"{min(recalls):.3f}. The workers' logs say what would raise it.",
                UserWarning,
                stacklevel=4,
            )

    @property
    def ids_(self) -> np.ndarray:
        """The id of each row number, or -1 for a row that has been removed or replaced."""
        ids = np.full(self.n_samples_fit_, -1)
        for rows in self._ask(Shard.live):
            ids[rows.numbers] = rows.ids
        return ids

    def add(self, X: Any, ids: Any | None = None, labels: Any | None = None) -> Self:
        """Add or replace rows, which go to the smaller shards. An error changes no shard.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_new, n_features)
            The rows, which take the numbers from ``n_samples_fit_`` on.
        ids, labels : Dask array or array-like of shape (n_new,), default=None
            As for the estimator's ``add``. A row whose id is live replaces the row that has it.

        Returns
        -------
        self : ShardedIndex
        """
        check_is_fitted(self)
        if has_no_rows(with_sizes(as_array(X)) if is_lazy(X) else X):
            check_keys(on_client(ids), on_client(labels), 0)
            return self
        check_mixing(self, self._keyed, ids)
        X = with_sizes(row_blocks(X, self, reset=False))
        own = checked_ids(ids, len(X))
        gone = [NO_INTEGERS if own is None else own[places] for places in self._find(own)]
        sizes = [size - len(each) for size, each in zip(self.shard_sizes_, gone, strict=True)]
        spans = share_out(len(X), sizes, self._spans[-1][0])
        counts = tuple(count for _, count in spans)
        blocks = blocks_of(X.rechunk((counts, -1)))
        keys = cut_keys(own, "ids", counts), cut_keys(labels, "labels", counts)
        new: list[list[Any]] = [[] for _ in sizes]
        for (place, _), *chunk in zip(spans, blocks, *keys, strict=True):
            new[place].append(tuple(chunk))
        return self._update(gone, new, spans)

    def remove(self, rows: Any) -> Self:
        """Remove rows, which no later query returns. The others keep their ids and numbers.

        Parameters
        ----------
        rows : int, or Dask array, array-like or set of int
            Their ids. One that is unknown, given twice or already removed raises ``ValueError``,
            and nothing is removed.

        Returns
        -------
        self : ShardedIndex
        """
        check_is_fitted(self)
        check_distinct(ids := as_ids(on_client(rows), "rows").ravel(), self._keyed)
        self._check_found(ids, found := self._find(ids))
        return self._update([ids[places] for places in found], [[] for _ in found], [])

    def tune(self, queries: Any, target_recall: float | None = None) -> Self:
        """Calibrate each shard of an approximate index again, on real queries.

        Parameters
        ----------
        queries : Dask array or array-like of shape (n_queries, n_features)
            A thousand are enough. Each shard gets an even sample of at most 10,000.
        target_recall : float, default=None
            By default, the estimator's.

        Returns
        -------
        self : ShardedIndex
        """
        check_is_fitted(self)
        if not hasattr(self._kind, "tune"):
            raise ValueError(f"The shards are of {self._kind.__name__}, which has nothing to tune.")
        target = check_target("tune", target_recall) or self.estimator.target_recall
        queries = with_sizes(row_blocks(queries, self, reset=False))
        sample = queries[:: max(1, -(-len(queries) // _MAX_TUNING_QUERIES))]
        with explaining_losses("chunk"):
            sample = rows_on_host(self._shards.client.compute(sample, sync=True))
        task = Task(
            Shard.tuned, queries=sample, target=target, parameters=self._search_parameters()
        )
        tasks = dict.fromkeys(range(len(self._shards)), dask.delayed(task, pure=False))
        self._change(tasks, [len(sample)] * len(tasks), [])
        self._warn_of_low_recall(target)
        return self

    def get_vectors(self, ids: Any) -> Any:
        """Return the stored rows that have some ids, or the decoded ones if only codes are kept.

        Parameters
        ----------
        ids : int, Dask array or array-like of int
            One that is unknown or removed raises ``ValueError``.

        Returns
        -------
        rows : array of shape ``(*ids.shape, n_features)``
        """
        check_is_fitted(self)
        origin, ids = HOST if is_lazy(ids) else origin_of(ids), ordered_ids(on_client(ids))
        found, parts = zip(*self._ask(Shard.vectors, ids=ids.ravel()), strict=True)
        self._check_found(ids.ravel(), found)
        parts = tuple(filter(len, parts)) or parts  # An empty one could widen the others.
        rows = np.concatenate(parts)[np.concatenate(found).argsort()]
        return origin.deliver(rows.reshape(*ids.shape, rows.shape[1]))

    def _ask(self, method: Callable[..., Any], *each: Sequence[Any], **keywords: Any) -> list[Any]:
        return self._shards.call(method, self._sources, self._numberings, *each, **keywords)

    def _find(self, ids: np.ndarray | None) -> list[np.ndarray]:
        """Return, for each shard, the places of those ids that it has."""
        return [NO_INTEGERS] * len(self._shards) if ids is None else self._ask(Shard.has, ids=ids)

    def _check_found(self, ids: np.ndarray, places: Sequence[np.ndarray]) -> None:
        check_known(np.delete(ids, np.concatenate(places)), self._keyed, self.n_samples_fit_)

    def _update(self, gone: list[np.ndarray], new: list[list[Any]], spans: Spans) -> Self:
        """Take some ids from each shard, and give it some delayed chunks."""
        parameters, tasks, sizes = self._search_parameters(), {}, list(map(len, gone))
        for place, count in spans:
            sizes[place] += count
        for place in np.flatnonzero(sizes).tolist():
            numbering = self._numberings[place]
            task = Task(Shard.updated, numbering=numbering, gone=gone[place], parameters=parameters)
            tasks[place] = partial(_applied, task, new[place])
        if tasks:
            self._change(tasks, sizes, spans)
        return self

    def _change(self, tasks: Mapping[int, Any], sizes: Sequence[int], spans: Spans) -> None:
        """Replace some shards, all or none, by tasks that have so many rows to do with."""
        shards, n_logged = self._shards.changed(tasks), list(self._n_logged)
        summaries: list[Summary] = shards.call(Shard.summary)
        for place in tasks:
            n_logged[place] += max(sizes[place], _ROWS_PER_TASK)
            if n_logged[place] > max(summaries[place].n_rows, _MIN_LOGGED_ROWS):
                shards, n_logged[place] = _with_fresh_start(shards, place), 0
        self._record(shards, summaries, [*self._spans, *spans])
        self._n_logged = tuple(n_logged)


def _applied(task: Task, new: list[Any], shard: Any) -> Any:
    return dask.delayed(task, pure=False)(shard, new)


def _with_fresh_start(shards: Residents, place: int) -> Residents:
    """Have Dask keep a pickle of a shard, in place of all the tasks that it could be made from."""
    task = Task(_unpickled, data=shards.call_one(place, _pickled))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return shards.changed({place: lambda _: dask.delayed(task, pure=False)()})


def _pickled(shard: Shard) -> bytes:
    return pickle.dumps(shard)


def _unpickled(data: bytes) -> Any:
    return pickle.loads(data)
