"""The methods that search within a radius."""

from __future__ import annotations

import math
from abc import abstractmethod
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._core.base.parameters import NONE, NOT_NEGATIVE, Rule
from .._core.base.types import BadValueError
from .._core.device.backend import Backend
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import HOST, Origin, on_host
from .._core.rows.validation import reworded
from .._engines.exact import ExactIndex, Within, join, radius_neighbors
from ._base import SearchMixin, check_mode, csr_graph, spread_starts
from ._drop_in import DropIn
from ._fitted import Fitted
from ._ragged import RaggedArray, object_array
from ._selections import Wanted
from ._within import within_filtered


class RadiusMixin(SearchMixin):
    """``radius_neighbors`` and ``radius_neighbors_graph``, over a subclass's ``_within``."""

    effective_metric_: str

    @abstractmethod
    def _within(
        self,
        X: Any | None,
        radius: Any,
        origin: Origin,
        sort: bool,
        with_distances: bool,
        wanted: Wanted,
    ) -> Within:
        """Return the flat answers, delivered to ``origin``."""

    def radius_neighbors(
        self,
        X: Any | None = None,
        radius: Any | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
        *,
        filter: Any | None = None,
        labels: Any | None = None,
        include: Any | None = None,
        exclude: Any | None = None,
    ) -> Any:
        """Find the fitted rows within a radius of each query, the boundary included.

        The search is exact, at any ``precision`` and in an approximate index too, which must keep
        its vectors. A result that cannot fit in memory raises ``MemoryError``, usually before the
        search starts.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), default=None
            The queries, on the host or on a GPU. By default each fitted row is a query, and is not
            its own neighbour.
        radius : float or array-like of shape (n_queries,), default=None
            The greatest distance; by default, the constructor's, which an approximate index does
            not have. It may be negative only under ``"inner_product"``.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether each query's rows are in order of (distance, row), or just of their numbers.
        filter, labels, include, exclude : default=None
            The rows that may be returned, as for `kneighbors`.

        Returns
        -------
        distances : ndarray of shape (n_queries,) of arrays, or RaggedArray
            Only if ``return_distance``. Their type is as from `kneighbors`.
        indices : ndarray of shape (n_queries,) of int64 arrays, or RaggedArray
            Ids. CuPy and torch queries get a `RaggedArray` of their own kind of array.
        """
        if not hasattr(self, "n_samples_fit_"):
            check_is_fitted(self)
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        origin, wanted = self._origin_for(X), Wanted(filter, labels, include, exclude)
        starts, *arrays = self._within(X, radius, origin, sort_results, return_distance, wanted)
        cut = object_array if origin == HOST else RaggedArray
        results = [cut(values, starts) for values in (arrays if return_distance else arrays[1:])]
        return tuple(results) if return_distance else results[0]

    def radius_neighbors_graph(
        self,
        X: Any | None = None,
        radius: Any | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
        *,
        filter: Any | None = None,
        labels: Any | None = None,
        include: Any | None = None,
        exclude: Any | None = None,
    ) -> Any:
        """Compute the graph from each query to the fitted rows within a radius.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features), default=None
            The queries, as for `radius_neighbors`.
        radius : float or array-like of shape (n_queries,), default=None
            The greatest distance; by default, the constructor's.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether an edge holds 1 or its distance.
        sort_results : bool, default=False
            Whether each row's entries must be in order of distance, under ``mode="distance"``.
        filter, labels, include, exclude : default=None
            The rows that may be returned, as for `kneighbors`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, `n_samples_fit_`)
            On the host. Its columns are row numbers, whatever the ids.
        """
        check_is_fitted(self)
        check_mode(mode)
        has_distances = mode == "distance"
        wanted = Wanted(filter, labels, include, exclude, by_number=True)
        found = self._within(X, radius, HOST, sort_results and has_distances, has_distances, wanted)
        values = found.distances if has_distances else np.ones(len(found.indices))
        starts = spread_starts(found.starts, self._changes() if X is None else None)
        return csr_graph(values, found.indices, starts, self.n_samples_fit_)

    def _checked_radius(self, radius: Any) -> float | np.ndarray:
        """Return one float, or a float64 array of them."""
        minimum = -math.inf if self.effective_metric_ == "inner_product" else 0
        if isinstance(radius, float | Real) and float(radius) >= minimum:
            return float(radius)
        radii = np.asarray(on_host(radius))
        if radii.dtype.kind not in "iuf" or radii.ndim > 1 or not (radii >= minimum).all():
            raise ValueError(
                f"radius must be a float in the range [{minimum}, inf], or one for each query. "
                f"Got {radius!r} instead."
            )
        return radii.astype(np.float64) if radii.ndim else float(radii)

    def _search_within(
        self,
        backend: Backend,
        fitted: Fitted[Any],
        index: ExactIndex | None,
        X: Any | None,
        dtype: np.dtype,
        radius: float | np.ndarray,
        origin: Origin,
        sort: bool,
        with_distances: bool,
        wanted: Wanted,
    ) -> Within:
        """Answer checked queries: from an ``index`` of just the rows to find, if there is one."""
        changes = fitted.all_changes()
        if X is None and not changes.n_live:
            raise ValueError("Every row has been removed, so there are no queries.")
        _check_radius_count(radius, changes.n_live if X is None else len(X))
        try:
            if index is None:
                found = within_filtered(backend, fitted, X, dtype, radius, wanted, by_row=not sort)
            else:
                found = radius_neighbors(
                    backend,
                    index,
                    X,
                    dtype,
                    radius,
                    changes.main.naming(backend, wanted.by_number).table,
                    by_row=not sort,
                    to_host=origin.gpu is None or isinstance(radius, np.ndarray),
                    with_distances=with_distances,
                )
        except BadValueError as error:
            raise reworded(error, type(self).__name__, dtype, fitted.metric, X=X) from None
        return found.converted(origin.deliver)


class BaseRadius(DropIn, RadiusMixin):
    """An exact estimator with those methods."""

    radius: float | None

    def _within(
        self,
        X: Any | None,
        radius: Any,
        origin: Origin,
        sort: bool,
        with_distances: bool,
        wanted: Wanted,
    ) -> Within:
        radius = self._checked_radius(self.radius if radius is None else radius)
        self._check_offered(wanted)
        if self._delegate is not None:
            return self._delegate.within(self, X, radius, sort=sort).converted(origin.deliver)
        if is_sparse(X):
            return self._within_sparse(X, radius, sort, with_distances, wanted)
        given = wanted.given()
        backend, fitted = DropIn._settled(self) if given else self._settled()
        with backend.scope(X):
            fitted, X, dtype = self._queries(backend, fitted, X, self._origin_for(X))
            index = fitted.index if fitted.is_settled and not given else None
            return self._search_within(
                backend, fitted, index, X, dtype, radius, origin, sort, with_distances, wanted
            )

    def _within_sparse(
        self, X: Any, radius: float | np.ndarray, sort: bool, with_distances: bool, wanted: Wanted
    ) -> Within:
        _check_radius_count(radius, X.shape[0])
        parts, first, wanted = [], 0, wanted.checked(X.shape[0], self.n_samples_fit_)
        for batch in self._dense_batches(X):
            which = slice(first, first + len(batch))
            reach = radius[which] if isinstance(radius, np.ndarray) else radius
            own = wanted.of_queries(which)
            parts.append(self._within(batch, reach, HOST, sort, with_distances, own))
            first += len(batch)
        return join(parts)


def _check_radius_count(radius: float | np.ndarray, n_queries: int) -> None:
    if isinstance(radius, np.ndarray) and len(radius) != n_queries:
        raise ValueError(f"radius has {len(radius)} values, but there are {n_queries} queries.")


def rules_by_radius(by_count: dict[str, tuple[Rule, ...]]) -> dict[str, tuple[Rule, ...]]:
    """Return the rules of an estimator that has only a radius, and so is always exact."""
    kept = {
        name: each for name, each in by_count.items() if name not in ("n_neighbors", "precision")
    }
    return kept | {"radius": (NOT_NEGATIVE, NONE)}
