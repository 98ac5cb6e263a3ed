"""A neighbour estimator for each chunk of a Dask array, searched as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.threads import AtomicMixin
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files import StrPath
from .._core.rows.interchange import HOST, on_host, origin_of, rows_on_host
from .._core.rows.validation import check_columns, unchanged_on_failure
from ..neighbors import NearestNeighbors
from ..neighbors._base import KNeighborsMixin, LiveRows
from ..neighbors._delegate import why_delegated
from ..neighbors._selections import Wanted, check_filter, warn_if_ids
from ..neighbors._updates import IndexMixin
from ._answers import for_shards, merge, without_own
from ._arrays import as_array, blocks_of, cut_like, is_lazy, row_blocks, with_sizes
from ._cluster import Residents, Task, explaining_losses
from ._folder import load_shard, read_manifest, save_shards
from ._keys import checked_ids, cut_keys, on_client
from ._numbering import Spans, local_ranges
from ._shard import Rows, Shard, Summary, fit_shard, pack
from ._updates import ShardUpdatesMixin

_QUERY_BYTES = 8 << 20
"""Of a batch of queries, which passes through the scheduler. Dask warns of 10 MB."""
_ANSWER_BYTES = 1 << 30
"""Of all the shards' answers to a batch, which the client holds at once."""


class _Live(NamedTuple):
    """See `LiveRows`."""

    n_numbers: int
    n_live: int
    has_ids: bool
    find_numbers: Callable[[], np.ndarray]

    def live_numbers(self) -> np.ndarray:
        return self.find_numbers()


class ShardedIndex(
    ShardUpdatesMixin, KNeighborsMixin, AtomicMixin, MetaEstimatorMixin, BaseEstimator
):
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
        if not is_lazy(y) or (isinstance(y, da.Array) and y.dtype.kind in "iu"):
            warn_if_ids(y, ids)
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
        wanted = wanted._replace(
            filter=None,
            labels=on_client(wanted.labels),
            include=on_client(wanted.include),
            exclude=on_client(wanted.exclude),
        )
        if wanted.given():
            X = with_sizes(X) if is_lazy(X) else X
            wanted = wanted.checked(self.n_samples_live_ if X is None else len(X), 0)
        answers, n_done, n_found = [], 0, k + (X is None)
        for queries, own in self._batches(X, n_found):
            some = for_shards(wanted.of_queries(slice(n_done, n_done + len(queries))))
            parts = self._ask(
                Shard.search, bits, queries=queries, k=n_found, wanted=some, parameters=parameters
            )
            found = merge(parts, n_found, wanted.by_number)
            answers.append(found if own is None else without_own(found, own, wanted, mask))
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
