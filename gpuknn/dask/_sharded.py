"""A neighbour estimator for each chunk of a Dask array, searched as one."""

from __future__ import annotations

import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import dask
import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.threads import AtomicMixin
from .._core.base.types import Found
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files import StrPath
from .._core.rows.interchange import HOST, on_host, origin_of, rows_on_host
from .._core.rows.validation import check_columns, has_no_rows, unchanged_on_failure
from .._engines.exact import drop_own_rows
from .._engines.filters import drop_excluded
from .._engines.updates import NO_INTEGERS, Exclusions
from ..neighbors import NearestNeighbors
from ..neighbors._base import KNeighborsMixin, LiveRows
from ..neighbors._delegate import why_delegated
from ..neighbors._selections import (
    Wanted,
    as_ids,
    check_distinct,
    check_filter,
    check_keys,
    check_known,
    check_mixing,
    check_target,
)
from ..neighbors._updates import IndexMixin
from ._arrays import as_array, blocks_of, cut_like, is_lazy, row_blocks, with_sizes
from ._cluster import Residents, Task, explaining_losses
from ._folder import load_shard, read_manifest, save_shards
from ._keys import checked_ids, cut_keys, on_client
from ._numbering import Spans, joined, local_ranges, numberings, share_out
from ._shard import Rows, Shard, Summary, fit_shard, pack

_QUERY_BYTES = 8 << 20
"""Of a batch of queries, which passes through the scheduler. Dask warns of 10 MB."""
_ANSWER_BYTES = 1 << 30
"""Of all the shards' answers to a batch, which the client holds at once."""
_MAX_TUNING_QUERIES = 10_000
_MIN_LOGGED_ROWS, _ROWS_PER_TASK = 100_000, 1000
"""Dask keeps a shard's updates, to make it again, until they outweigh it and have so many rows.
A smaller one counts as the second number."""


class _Live(NamedTuple):
    """See `LiveRows`."""

    n_numbers: int
    n_live: int
    has_ids: bool
    find_numbers: Callable[[], np.ndarray]

    def live_numbers(self) -> np.ndarray:
        return self.find_numbers()


class ShardedIndex(KNeighborsMixin, AtomicMixin, MetaEstimatorMixin, BaseEstimator):
    """A neighbour search over the workers of a Dask cluster, with a shard for each chunk of rows.

    Every query goes to every shard, and their answers are merged by (distance, row). Over
    `NearestNeighbors`, the result is the one that a single machine gives. Queries may be of any
    kind that the estimator takes, or a Dask array, which is answered at once with NumPy arrays.
    So may ``filter``, ``labels`` and ``include``.

    Parameters
    ----------
    estimator : NearestNeighbors, IVFFlatIndex, IVFPQIndex, IVFRaBitQIndex or CAGRAIndex
        Each shard is a clone of it. Its ``n_neighbors`` and its search parameters take effect with
        no refit, as through ``set_params(estimator__n_probes=32)``.

    Attributes
    ----------
    n_samples_fit_ : int
        The row numbers that `fit` and `add` have handed out. They count through the fitted array.
    n_samples_live_ : int
        How many of those rows have not been removed.
    ids_ : ndarray of shape (`n_samples_fit_`,)
        The id of each row number, or -1 for a removed row. Every access asks the workers.
    shard_sizes_ : tuple of int
        The live rows of each shard. An empty chunk makes no shard.
    shard_recalls_ : tuple of float or None
        Each shard's ``recall_``, if it has one.
    device_ : str
        What the workers used. If they differ, their devices are joined by commas.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @property
    def n_neighbors(self) -> int | None:  # type: ignore[override]
        """The estimator's."""
        n_neighbors: int | None = self.estimator.n_neighbors
        return n_neighbors

    def fit(
        self, X: Any, y: object = None, *, ids: Any | None = None, labels: Any | None = None
    ) -> Self:
        """Fit a shard to each chunk, on the current ``dask.distributed.Client``.

        Parameters
        ----------
        X : Dask array of shape (n_samples, n_features)
            Of NumPy or CuPy chunks, which may be uneven, empty or of unknown size. An array in the
            client's memory is sent to the workers in equal parts.
        y : None
            Ignored.
        ids, labels : Dask array or array-like of shape (n_samples,), default=None
            As for the estimator. The client holds all the ids for a moment, to check them.

        Returns
        -------
        self : ShardedIndex
        """
        estimator = self._template()
        with unchanged_on_failure(self):
            X = row_blocks(X, self, reset=True)
            if isinstance(estimator, NearestNeighbors) and (
                reason := why_delegated(estimator, np.empty((1, X.shape[1])))
            ):
                raise ValueError(f"ShardedIndex cannot be used: there is no kernel for {reason}.")
            if ids is not None or labels is not None:
                X = with_sizes(X)
                checked_ids(ids, len(X))
            keys = cut_keys(ids, "ids", X.chunks[0]), cut_keys(labels, "labels", X.chunks[0])
            fit = dask.delayed(Task(fit_shard, estimator=estimator, width=X.shape[1]), pure=False)
            self._adopt(Residents(list(map(fit, blocks_of(X), *keys)), "shard"))
            self._kind = type(estimator)
            self._warn_of_low_recall(getattr(estimator, "target_recall", 0))
        return self

    def _template(self) -> Any:
        """Return a checked clone of the estimator, which fits a lost shard as it did before."""
        if not isinstance(self.estimator, IndexMixin):
            raise rules.InvalidParameterError(
                "The 'estimator' parameter of ShardedIndex must be one of gpuknn's "
                f"NearestNeighbors and approximate indexes. Got {self.estimator!r} instead."
            )
        estimator = clone(self.estimator)
        rules.check_parameters(estimator, estimator._rules | _search_rules(estimator))
        if not isinstance(getattr(estimator, "random_state", 0), rules.INTEGERS):
            seed = check_random_state(estimator.random_state).randint(2**31 - 1)
            estimator.random_state = int(seed)
        return estimator

    def _adopt(self, shards: Residents, spans: Spans | None = None) -> None:
        try:
            summaries: list[Summary] = shards.call(Shard.summary)
            shards.keep([place for place, summary in enumerate(summaries) if summary.n_numbers])
            if not len(shards):
                raise ValueError(
                    "Found array with 0 sample(s) while a minimum of 1 is required by ShardedIndex."
                )
        except BaseException:
            shards.release()
            raise
        kept = [summary for summary in summaries if summary.n_numbers]
        self._record(shards, kept, spans or list(enumerate(each.n_numbers for each in kept)))
        self._n_logged = (0,) * len(kept)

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
        if has_no_rows(
            X := with_sizes(as_array(X)) if is_lazy(X) and not hasattr(X, "columns") else X
        ):
            check_keys(on_client(ids), on_client(labels), 0)
            return self
        check_mixing(self, self._keyed, ids)
        X = with_sizes(row_blocks(X, self, reset=False))
        own = checked_ids(ids, len(X))
        gone = [NO_INTEGERS if own is None else own[places] for places in self._find(own)]
        sizes = [size - len(each) for size, each in zip(self.shard_sizes_, gone, strict=True)]
        spans = share_out(len(X), sizes, self._spans[-1][0])
        counts = tuple(count for _, count in spans)
        blocks = blocks_of(X.rechunk((counts, -1))) if counts else []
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
        origin, ids = HOST if is_lazy(ids) else origin_of(ids), as_ids(on_client(ids), "ids")
        found, parts = zip(*self._ask(Shard.vectors, ids=ids.ravel()), strict=True)
        self._check_found(ids.ravel(), found)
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

    def predict(self, X: Any) -> Any:
        """Return the id of each query's nearest neighbour.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        ids : int64 array of shape (n_queries,)
        """
        return self.kneighbors(X, 1, return_distance=False).reshape(-1)

    def save(self, folder: StrPath) -> None:
        """Have each worker write its shards to a folder, which `load` opens on any cluster.

        An index that is already there stays loadable until the new one is complete.

        Parameters
        ----------
        folder : str or path-like
            It is made if need be. The client and all the workers must see it at this path. Saves
            to one folder take turns.
        """
        check_is_fitted(self)
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        path, sizes = os.path.abspath(os.fsdecode(folder)), list(self.shard_sizes_)
        parameters = self._search_parameters()
        save_shards(path, self._shards, sizes, self._spans, self._sources, names, parameters)

    @classmethod
    def load(cls, folder: StrPath, *, device: str | None = None) -> Self:
        """Have the workers of the current client read the shards that `save` wrote.

        Nothing is rebuilt. A shard that is lost later is read from the folder again.

        Parameters
        ----------
        folder : str or path-like
            The client and all the workers must see it at this path.
        device : {"auto", "cpu", "cuda", "cuda:N"}, default=None
            Replaces the estimator's ``device`` parameter.

        Returns
        -------
        index : ShardedIndex

        Raises
        ------
        FileNotFoundError
            If the manifest or a shard is missing.
        ValueError
            If one of them is corrupted, or a shard has been swapped for another.
        """
        rules.check_parameter("load", "device", device, rules.DEVICE, rules.NONE)
        path = os.path.abspath(os.fsdecode(folder))
        manifest = read_manifest(path)
        tasks = [
            Task(load_shard, folder=path, place=place, digest=digest, device=device)
            for place, digest in enumerate(manifest.digests)
        ]
        index = cls(None)
        shards = Residents([dask.delayed(task, pure=False)() for task in tasks], "shard")
        index._adopt(shards, manifest.spans)
        index.estimator = index._shards.call_one(0, Shard.unfitted)
        index._kind = type(index.estimator)
        if manifest.feature_names is not None:
            index.feature_names_in_ = np.array(manifest.feature_names, object)
        return index

    def _search_parameters(self) -> dict[str, Any]:
        if type(estimator := self.estimator) is not self._kind:
            raise ValueError(
                f"The shards are of {self._kind.__name__}, but the estimator is now "
                f"{estimator!r}. Fit again."
            )
        names = {"n_neighbors", "precision"} & estimator._rules.keys()
        checks = {name: estimator._rules[name] for name in names} | _search_rules(estimator)
        rules.check_parameters(estimator, checks)
        return {name: getattr(estimator, name) for name in checks}

    def _backend_after_pickle(self) -> Backend:
        """The client's own, which merges the answers."""
        return select_backend("cpu")

    def _changes(self) -> LiveRows | None:
        if not self._keyed and self.n_samples_live_ == self.n_samples_fit_:
            return None
        counts = self.n_samples_fit_, self.n_samples_live_
        return _Live(*counts, self._keyed, lambda: np.flatnonzero(self.ids_ >= 0))

    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, wanted: Wanted | None = None
    ) -> tuple[Any, Any]:
        parameters, wanted = self._search_parameters(), wanted or Wanted()
        origin = HOST if X is None or is_lazy(X) or as_numpy else origin_of(X)
        bits, mask = (
            self._cut_filter(wanted.filter),
            on_client(wanted.filter if X is None else None),
        )
        if X is not None:
            lazy = is_lazy(X)
            X = (
                row_blocks(X, self, reset=False)
                if lazy
                else check_columns(self, X, origin_of(X), reset=False)
            )
        wanted = Wanted(None, *map(on_client, wanted[1:4]), *wanted[4:])
        if wanted.given():
            X = with_sizes(X) if is_lazy(X) else X
            wanted = wanted.checked(self.n_samples_live_ if X is None else len(X), 0)
        answers, n_done, n_found = [], 0, k + (X is None)
        for queries, own in self._batches(X, n_found):
            some = _for_shards(wanted.of_queries(slice(n_done, n_done + len(queries))))
            parts = self._ask(
                Shard.search, bits, queries=queries, k=n_found, wanted=some, parameters=parameters
            )
            found = _merge(parts, n_found, wanted.by_number)
            answers.append(found if own is None else _without_own(found, own, wanted, mask))
            n_done += len(queries)
        if not answers:
            raise ValueError(
                "Found array with 0 sample(s) while a minimum of 1 is required by ShardedIndex."
            )
        distances, indices = map(np.concatenate, zip(*answers, strict=True))
        return origin.deliver(distances), origin.deliver(indices)

    def _cut_filter(self, mask: Any | None) -> list[Any]:
        """Return each shard's part of a filter, or a future of it, as `Shard.search` takes it."""
        if mask is None:
            return [None] * len(self.shard_sizes_)
        if is_lazy(mask):
            mask = with_sizes(as_array(mask))
            check_filter(np.broadcast_to(np.zeros((), mask.dtype), mask.shape), self.n_samples_fit_)
            pieces: list[list[Any]] = [[] for _ in self.shard_sizes_]
            places, counts = zip(*self._spans, strict=True)
            for place, piece in zip(places, cut_like(mask, counts), strict=True):
                pieces[place].append(piece)
            return list(self._shards.client.compute([dask.delayed(pack)(own) for own in pieces]))
        mask = on_host(check_filter(mask, self.n_samples_fit_))
        return [pack([mask[part] for part in own.slices()]) for own in self._numberings]

    def _batches(self, X: Any | None, k: int) -> Iterator[tuple[np.ndarray, Rows | None]]:
        """Bring checked queries, or for None the live rows, to the client a batch at a time."""
        max_answered = _ANSWER_BYTES // (24 * sum(min(k, size) for size in self.shard_sizes_))

        def cut(count: int, itemsize: int) -> list[slice]:
            size = max(1, min(_QUERY_BYTES // (itemsize * self.n_features_in_), max_answered))
            return [slice(first, first + size) for first in range(0, count, size)]

        if X is None:
            for place, numbers in local_ranges(self._spans):
                for batch in cut(len(numbers), 8):
                    rows, own = self._shards.call_one(
                        place,
                        Shard.queries,
                        numbering=self._numberings[place],
                        numbers=numbers[batch],
                    )
                    if len(rows):
                        yield rows, own
        elif is_lazy(X):
            for block in blocks_of(X):
                with explaining_losses("chunk"):
                    rows = rows_on_host(self._shards.client.compute(block, sync=True))
                yield from ((rows[batch], None) for batch in cut(len(rows), rows.itemsize))
        else:
            yield from ((rows_on_host(X[batch]), None) for batch in cut(len(X), X.itemsize))

    def __getstate__(self) -> dict[str, Any]:
        if hasattr(self, "_shards"):
            raise TypeError(
                "A fitted ShardedIndex cannot be pickled, because its shards are on the workers. "
                "Use its save method, and ShardedIndex.load."
            )
        return dict(super().__getstate__())


def _search_rules(estimator: Any) -> dict[str, tuple[rules.Rule, ...]]:
    return dict(getattr(estimator, "_search_rules", {}))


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


def _for_shards(wanted: Wanted) -> dict[str, Any]:
    """Return the arguments that a batch has, with no other queries' exclusions."""
    if wanted.exclude is not None:
        ids, queries = wanted.exclude.pairs()
        starts = queries.searchsorted(np.arange(len(wanted.exclude.ranges) + 1))
        wanted = wanted._replace(exclude=Exclusions.of(ids, starts) if len(ids) else None)
    if (tags := wanted.labels) is not None and not len(tags.strings):
        wanted = wanted._replace(labels=tags.integers[tags.codes])
    names = [*wanted.given(), *["target_recall"] * (wanted.target_recall is not None)]
    return {name: getattr(wanted, name) for name in names}


def _merge(parts: list[tuple[np.ndarray, ...] | None], k: int, by_number: bool) -> Found:
    """Return the first ``k`` of all the shards' answers, which have at least as many entries."""
    distances, numbers, *ids = map(np.hstack, zip(*filter(None, parts), strict=True))
    order = np.lexsort((numbers.view(np.uint64), distances))[:, :k]  # Padding comes last.
    names = numbers if by_number or not ids else ids[0]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(names, order, 1)


def _without_own(found: Found, own: Rows, wanted: Wanted, mask: Any | None) -> Found:
    """Take a column out of the answers for the index's own rows, as one estimator does."""
    backend, names = select_backend("cpu"), own.numbers if wanted.by_number else own.ids
    if wanted.labels is not None or wanted.exclude is not None:
        itself = Exclusions.of(names, np.arange(len(names) + 1))
        return drop_excluded(backend, found, *itself, found[1].shape[1] - 1)[0]
    is_allowed = wanted.include is None or np.isin(own.ids, wanted.include)
    is_allowed &= mask is None or np.asarray(on_host(mask))[own.numbers]
    return drop_own_rows(backend, *found, np.where(is_allowed, names, -1))
