"""A neighbour estimator for each chunk of a Dask array, searched as one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self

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
from .._core.rows.validation import check_columns, unchanged_on_failure
from .._engines.exact import drop_own_rows, merge_found
from ..neighbors import NearestNeighbors
from ..neighbors._base import KNeighborsMixin
from ..neighbors._delegate import why_delegated
from ..neighbors._selections import check_filter
from ..neighbors._updates import IndexMixin
from ._arrays import as_array, blocks_of, cut_like, is_lazy, row_blocks, with_sizes
from ._cluster import Residents, Task, explaining_losses
from ._folder import load_shard, read_manifest, save_shards
from ._shard import Shard, Summary, fit_shard, pack

_QUERY_BYTES = 8 << 20
"""Of a batch of queries, which passes through the scheduler. Dask warns of 10 MB."""
_ANSWER_BYTES = 1 << 30
"""Of all the shards' answers to a batch, which the client holds at once."""


class ShardedIndex(KNeighborsMixin, AtomicMixin, MetaEstimatorMixin, BaseEstimator):
    """A neighbour search over the workers of a Dask cluster, with a shard for each chunk of rows.

    Every query goes to every shard, and their answers are merged by (distance, row). Over
    `NearestNeighbors`, the result is the one that a single machine gives. Queries may be of any
    kind that the estimator takes, or a Dask array, which is answered at once with NumPy arrays.
    So may a ``filter``.

    Parameters
    ----------
    estimator : NearestNeighbors, IVFFlatIndex, IVFPQIndex, IVFRaBitQIndex or CAGRAIndex
        Each shard is a clone of it. Its ``n_neighbors`` and its search parameters take effect with
        no refit, as through ``set_params(estimator__n_probes=32)``.

    Attributes
    ----------
    n_samples_fit_ : int
        The rows of all the shards. They are numbered as in the fitted array.
    shard_sizes_ : tuple of int
        The rows of each shard. An empty chunk makes no shard.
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

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit a shard to each chunk, on the current ``dask.distributed.Client``.

        Parameters
        ----------
        X : Dask array of shape (n_samples, n_features)
            Of NumPy or CuPy chunks, which may be uneven, empty or of unknown size. An array in the
            client's memory is sent to the workers in equal parts.
        y : None
            Ignored.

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
            fit = dask.delayed(Task(fit_shard, estimator=estimator, width=X.shape[1]), pure=False)
            self._adopt(Residents([fit(block) for block in blocks_of(X)], "shard"))
            self._kind = type(estimator)
            self._warn_of_low_recall()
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

    def _adopt(self, shards: Residents) -> None:
        try:
            summaries: list[Summary] = shards.call(Shard.summary)
            shards.keep([place for place, summary in enumerate(summaries) if summary.n_rows])
            if not len(shards):
                raise ValueError(
                    "Found array with 0 sample(s) while a minimum of 1 is required by ShardedIndex."
                )
        except BaseException:
            shards.release()
            raise
        kept = (summary for summary in summaries if summary.n_rows)
        sizes, widths, devices, recalls, sources = zip(*kept, strict=True)
        self._shards, self._sources = shards, sources
        self.shard_sizes_, self.shard_recalls_ = sizes, recalls
        self.n_samples_fit_, self.n_features_in_ = sum(sizes), widths[0]
        self.device_ = ",".join(sorted(set(devices)))

    def _warn_of_low_recall(self) -> None:
        """A worker's own warning reaches only its log."""
        recalls = [recall for recall in self.shard_recalls_ if recall is not None]
        if recalls and min(recalls) < (target := self.estimator.target_recall):
            warnings.warn(
                f"Some shards cannot reach target_recall={target}: the lowest of shard_recalls_ is "
                f"{min(recalls):.3f}. The workers' logs say what would raise it.",
                UserWarning,
                stacklevel=4,
            )

    def predict(self, X: Any) -> Any:
        """Return the row number of each query's nearest neighbour.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        rows : int64 array of shape (n_queries,)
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
        save_shards(path, self._shards, sizes, self._sources, names, self._search_parameters())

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
        index._adopt(Residents([dask.delayed(task, pure=False)() for task in tasks], "shard"))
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

    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, filter: Any | None = None
    ) -> tuple[Any, Any]:
        parameters, backend = self._search_parameters(), self._backend_after_pickle()
        origin = HOST if X is None or is_lazy(X) or as_numpy else origin_of(X)
        answers, n_done, wanted = [], 0, k + (X is None)
        bits = self._cut_filter(filter)
        own = self._own_numbers(filter) if X is None else None
        for queries in self._batches(X, wanted):
            parts = self._shards.call(
                Shard.search,
                self._sources,
                bits,
                queries=queries,
                k=wanted,
                parameters=parameters,
            )
            with backend.scope(None):
                found = _merge(backend, parts, self.shard_sizes_, wanted)
                if own is not None:
                    found = drop_own_rows(backend, *found, own[n_done : n_done + len(queries)])
            answers.append(found)
            n_done += len(queries)
        if not answers:
            raise ValueError(
                "Found array with 0 sample(s) while a minimum of 1 is required by ShardedIndex."
            )
        distances, indices = map(np.concatenate, zip(*answers, strict=True))
        return origin.deliver(distances), origin.deliver(indices)

    def _own_numbers(self, mask: Any | None) -> np.ndarray:
        """Return each row's number, or -1 if a checked filter keeps it from finding itself."""
        own = np.arange(self.n_samples_fit_)
        if is_lazy(mask):
            with explaining_losses("chunk"):
                mask = self._shards.client.compute(as_array(mask), sync=True)
        if mask is not None:
            own[~np.asarray(on_host(mask))] = -1
        return own

    def _cut_filter(self, mask: Any | None) -> list[Any]:
        """Return each shard's part of a filter, or a future of it, as `Shard.search` takes it."""
        if mask is None:
            return [None] * len(self.shard_sizes_)
        if is_lazy(mask):
            mask = with_sizes(as_array(mask))
            check_filter(np.broadcast_to(np.zeros((), mask.dtype), mask.shape), self.n_samples_fit_)
            parts = [dask.delayed(pack)(part) for part in cut_like(mask, self.shard_sizes_)]
            return list(self._shards.client.compute(parts))
        mask = on_host(check_filter(mask, self.n_samples_fit_))
        return [pack(mask[a:b]) for a, b in pairwise(np.cumsum([0, *self.shard_sizes_]))]

    def _batches(self, X: Any | None, k: int) -> Iterator[np.ndarray]:
        """Bring the queries, or for None the fitted rows, to the client a batch at a time."""
        max_answered = _ANSWER_BYTES // (16 * sum(min(k, size) for size in self.shard_sizes_))

        def cut(count: int, itemsize: int) -> list[slice]:
            size = max(1, min(_QUERY_BYTES // (itemsize * self.n_features_in_), max_answered))
            return [slice(first, first + size) for first in range(0, count, size)]

        if X is None:
            for place, count in enumerate(self.shard_sizes_):
                for batch in cut(count, 8):
                    yield self._shards.call_one(place, Shard.rows, batch=batch)
        elif is_lazy(X):
            for block in blocks_of(row_blocks(X, self, reset=False)):
                with explaining_losses("chunk"):
                    rows = rows_on_host(self._shards.client.compute(block, sync=True))
                yield from (rows[batch] for batch in cut(len(rows), rows.itemsize))
        else:
            rows = check_columns(self, X, origin_of(X), reset=False)
            yield from (rows_on_host(rows[batch]) for batch in cut(len(rows), rows.itemsize))

    def __getstate__(self) -> dict[str, Any]:
        if hasattr(self, "_shards"):
            raise TypeError(
                "A fitted ShardedIndex cannot be pickled, because its shards are on the workers. "
                "Use its save method, and ShardedIndex.load."
            )
        return dict(super().__getstate__())


def _search_rules(estimator: Any) -> dict[str, tuple[rules.Rule, ...]]:
    return dict(getattr(estimator, "_search_rules", {}))


def _merge(backend: Backend, parts: list[Found], sizes: tuple[int, ...], k: int) -> Found:
    """Return the first ``k`` of all the shards' answers, in global row numbers, and padded."""
    nothing = found = parts[0][0][:, :0], parts[0][1][:, :0]
    offset = 0
    for part, size in zip(parts, sizes, strict=True):
        found = merge_found(
            backend, found, part, offset, min(k, found[1].shape[1] + part[1].shape[1])
        )
        offset += size
    return found if found[1].shape[1] == k else merge_found(backend, found, nothing, 0, k)
