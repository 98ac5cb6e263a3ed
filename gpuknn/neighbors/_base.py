"""The query methods that every neighbour estimator shares."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from typing import Any, Protocol, Self

import numpy as np
import scipy.sparse
import sklearn
from sklearn.utils.validation import check_is_fitted

from .._core.base.parameters import INTEGERS
from .._core.device.backend import Backend
from .._core.files import SaveMixin
from .._core.files.schema import Instance, Integer
from .._core.rows.interchange import Origin, origin_of
from ._prepared import search_prepared
from ._selections import Wanted, check_target

_NUMBERS = Wanted(by_number=True)


class LiveRows(Protocol):
    """The part of `Changes` that queries need, which an index on a cluster has too."""

    @property
    def n_numbers(self) -> int: ...

    @property
    def n_live(self) -> int: ...

    @property
    def has_ids(self) -> bool: ...

    def live_numbers(self) -> np.ndarray: ...


def check_mode(mode: str) -> None:
    if mode not in ("connectivity", "distance"):
        raise ValueError(
            'Unsupported mode, must be one of "connectivity", or "distance" '
            f'but got "{mode}" instead'
        )


def csr_graph(values: np.ndarray, indices: np.ndarray, starts: np.ndarray, n_rows: int) -> Any:
    """Return the edges to some of ``n_rows`` rows, in the class that scikit-learn is set to."""
    as_array = sklearn.get_config().get("sparse_interface") == "sparray"
    kind = scipy.sparse.csr_array if as_array else scipy.sparse.csr_matrix
    return kind((values, indices, starts), shape=(len(starts) - 1, n_rows))


def spread_starts(starts: np.ndarray, changes: LiveRows | None) -> np.ndarray:
    """Turn CSR offsets for the live rows into ones for all row numbers, with the others empty."""
    if changes is None:
        return starts
    return starts[changes.live_numbers().searchsorted(np.arange(changes.n_numbers + 1))]


class SearchMixin(ABC):
    """What the query methods need of a subclass, and make of its ``_search``."""

    n_neighbors: int | None
    n_samples_fit_: int

    @abstractmethod
    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, wanted: Wanted | None = None
    ) -> tuple[Any, Any]:
        """Return distances and ids, where ``X`` lives unless ``as_numpy``."""

    @abstractmethod
    def _backend_after_pickle(self) -> Backend:
        """Choose the backend of an estimator that a pickle has left without one."""

    def _origin_for(self, X: Any | None) -> Origin:
        """Return where the answers to these queries go."""
        return vars(self)["_fitted"].origin if X is None else origin_of(X)

    def _changes(self) -> LiveRows | None:
        """Return what has been added and removed since `fit`, if anything."""
        return None

    def _search_for_numbers(
        self, X: Any | None, k: int, wanted: Wanted = _NUMBERS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return distances and row numbers, on the host."""
        is_plain = not (wanted.given() or wanted.target_recall or self._has_ids())
        return self._search(X, k, as_numpy=True, wanted=None if is_plain else wanted)

    def _has_ids(self) -> bool:
        return (changes := self._changes()) is not None and changes.has_ids

    def _graph(self, distances: np.ndarray, indices: np.ndarray, mode: str) -> Any:
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        return csr_graph(values, indices.ravel(), starts, self.n_samples_fit_)

    def _checked_k(self, X: Any | None, n_neighbors: Any) -> int:
        if not hasattr(self, "n_samples_fit_"):
            check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, INTEGERS):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if k <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        changes = self._changes()
        n_rows = self.n_samples_fit_ if changes is None else changes.n_live
        if int(k) + (X is None) > n_rows:
            n_queries = n_rows if X is None else operator.length_hint(X)
            n_queries = X.shape[0] if X is not None and scipy.sparse.issparse(X) else n_queries
            n_removed = self.n_samples_fit_ - n_rows
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {n_rows}, n_samples = {n_queries}"
                + (f". That leaves out the {n_removed} removed rows." if n_removed else "")
            )
        return int(k)


class KNeighborsMixin(SearchMixin):
    """``kneighbors`` and ``kneighbors_graph``."""

    def kneighbors(
        self,
        X: Any | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        filter: Any | None = None,
        labels: Any | None = None,
        include: Any | None = None,
        exclude: Any | None = None,
        target_recall: float | None = None,
    ) -> Any:
        """Find the nearest fitted rows of each query.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), default=None
            The queries, on the host or on a GPU. By default each fitted row that has not been
            removed is a query, in order, and is not its own neighbour.
        n_neighbors : int, default=None
            How many neighbours to find; by default, the constructor's.
        return_distance : bool, default=True
            Whether to return the distances too.
        filter : boolean array of shape (`n_samples_fit_`,), default=None
            Only the row numbers where it is true may be returned. It combines with the next three,
            and each may be on the host or on a GPU. If they allow too few rows, an answer is padded
            with -1 at an infinite distance.
        labels : array-like of shape (n_queries,), int or str, default=None
            A label for each query, or one for all: it finds only rows that have this label. An
            unknown label matches nothing.
        include : array-like or set of int, default=None
            The ids that all the queries may return. Unknown ones are ignored.
        exclude : list of lists of int, 2-D array or sparse matrix, default=None
            The ids that each query may not return: a list for each, a matrix padded with -1, or a
            SciPy sparse matrix whose nonzero columns are those ids. Unknown ones are ignored.
        target_recall : float, default=None
            An approximate index's target, for this call alone. The first call that names a target
            calibrates for it. An exact search meets any.

        Returns
        -------
        distances : array of shape (n_queries, n_neighbors)
            Ascending; only if ``return_distance``. They are float32 if the fitted rows and the
            queries are both floats of at most 32 bits, or packed bits, and otherwise float64.
        indices : int64 array of shape (n_queries, n_neighbors)
            Ids, which are the row numbers unless others were given. At equal distances the lowest
            row number comes first. Both arrays are of the same library, and on the same device, as
            the queries.
        """
        k = self._checked_k(X, n_neighbors)
        if filter is labels is include is exclude is target_recall is None:
            result = search_prepared(self, X, k) or self._search(X, k, as_numpy=False)
        else:
            target = check_target("kneighbors", target_recall)
            wanted = Wanted(filter, labels, include, exclude, target)
            result = self._search(X, k, as_numpy=False, wanted=wanted)
        return result if return_distance else result[1]

    def kneighbors_graph(
        self,
        X: Any | None = None,
        n_neighbors: int | None = None,
        mode: str = "connectivity",
        *,
        filter: Any | None = None,
        labels: Any | None = None,
        include: Any | None = None,
        exclude: Any | None = None,
        target_recall: float | None = None,
    ) -> Any:
        """Compute the graph from each query to its nearest fitted rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), default=None
            The queries, as for `kneighbors`.
        n_neighbors : int, default=None
            How many neighbours to find; by default, the constructor's.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its distance.
        filter, labels, include, exclude, target_recall : default=None
            As for `kneighbors`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, `n_samples_fit_`)
            On the host, with each row's entries in order of distance. Its columns are row numbers,
            whatever the ids. Without ``X`` it is square, and a removed row has no entries.
        """
        k = self._checked_k(X, n_neighbors)
        check_mode(mode)
        changes = self._changes() if X is None else None
        target = check_target("kneighbors_graph", target_recall)
        wanted = Wanted(filter, labels, include, exclude, target, by_number=True)
        distances, indices = self._search_for_numbers(X, k, wanted)
        if not wanted.given() and changes is None:
            return self._graph(distances, indices, mode)
        is_edge = indices >= 0
        starts = np.concatenate([[0], is_edge.sum(axis=1).cumsum()])
        values = distances[is_edge] if mode == "distance" else np.ones(starts[-1])
        return csr_graph(
            values, indices[is_edge], spread_starts(starts, changes), self.n_samples_fit_
        )


class BaseNeighbors(SearchMixin, SaveMixin):
    """An estimator that holds its rows in this process."""

    _schema = SaveMixin._schema | {
        "n_samples_fit_": Integer(1),
        "effective_metric_": Instance(str),
        "effective_metric_params_": Instance(dict),
        "device_": Instance(str),
    }

    def _check_files(self) -> None:
        if (fitted := vars(self).get("_fitted")) is not None:
            fitted.check_files()

    def __copy__(self) -> Self:
        """Share what has been fitted, on its device. No update changes that in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self).copy())
        return twin
