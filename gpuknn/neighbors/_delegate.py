"""Searches that have no kernel, which scikit-learn's ``NearestNeighbors`` does on the host."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix, issparse
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._core.base.metrics import why_no_kernel
from .._core.device.select import allow_delegation
from .._core.files.errors import CorruptedError
from .._core.files.schema import REALS, Array, Depends, Field, Instance, Record, Schema, Scope
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.interchange import HOST, Origin, origin_of
from .._core.rows.ownership import MappedFile, own
from .._core.rows.sources import Source
from .._core.rows.validation import as_matrix, canonical, for_scikit_learn, naming_rows
from .._engines.distances import sparse_euclidean
from .._engines.exact import Within

_SHARED = ("n_neighbors", "algorithm", "leaf_size", "metric", "p", "metric_params", "n_jobs")


def why_delegated(estimator: Any, X: Any) -> str | None:
    """Name what keeps an exact estimator from fitting these rows itself."""
    options = {k: v for k, v in (estimator.metric_params or {}).items() if k != "p"}
    if reason := why_no_kernel(estimator.metric, options, csr_matrix if is_sparse(X) else type(X)):
        return reason
    # Under "brute", scikit-learn takes such rows, and refuses only the queries.
    if (estimator.metric, estimator.algorithm) == ("haversine", "brute") and np.shape(X)[1:] != (
        2,
    ):
        return "the haversine metric on rows that are not two wide"
    return None


class Delegate:
    """Stands in for the backend of ``owner``, and sets its fitted attributes."""

    _file: MappedFile | None

    def __init__(self, owner: Any, X: Any, reason: str) -> None:
        allow_delegation(owner.device, reason)
        self.reason = reason
        self.origin = origin_of(X)
        self.model = NearestNeighbors(**{name: getattr(owner, name) for name in _SHARED})
        if options := owner.metric_params:  # scikit-learn would keep the caller's arrays.
            self.model.metric_params = {
                name: value.copy() if isinstance(value, np.ndarray) else value
                for name, value in options.items()
            }
        rows = _checked(owner, X, reset=True)
        if isinstance(X, Source):  # It has been read into an array of its own.
            self._file = None
        else:
            rows, self._file = (rows.copy(), None) if issparse(rows) else own(rows)
        with naming_rows(X=rows):
            self.model.fit(rows)
        owner.device_ = "cpu"
        for name in ("effective_metric_", "effective_metric_params_", "n_samples_fit_"):
            setattr(owner, name, getattr(self.model, name))

    def refuse(self, feature: str) -> ValueError:
        """Return the error for a feature that scikit-learn lacks."""
        return ValueError(
            f"{feature} is not available with {self.reason}, which scikit-learn searches."
        )

    def origin_for(self, X: Any | None) -> Origin:
        return self.origin if X is None else origin_of(X)

    def search(self, owner: Any, X: Any | None, k: int, *, as_numpy: bool) -> tuple[Any, Any]:
        """As an estimator's ``_search``."""
        self._begin_query()
        with naming_rows(X=(queries := _checked(owner, X))):
            distances, indices = self.model.kneighbors(queries, k)
        for query, exact, numbers in self._measured_again(queries, distances[:, -1]):
            near = np.flatnonzero(exact <= np.partition(exact, k - 1)[k - 1])
            nearest = near[exact[near].argsort(kind="stable")[:k]]
            distances[query], indices[query] = exact[nearest], numbers[nearest]
        origin = HOST if as_numpy else self.origin_for(X)
        return origin.deliver(distances), origin.deliver(indices.astype(np.int64, copy=False))

    def within(self, owner: Any, X: Any | None, radius: Any, *, sort: bool) -> Within:
        """Return the rows within a radius, on the host."""
        self._begin_query()
        queries = _checked(owner, X)
        with naming_rows(X=queries):
            distances, indices = self.model.radius_neighbors(queries, radius, sort_results=sort)
        for query, exact, numbers in self._measured_again(queries, radius):
            found = np.flatnonzero(exact <= radius)
            found = found[exact[found].argsort(kind="stable")] if sort else found
            distances[query], indices[query] = exact[found], numbers[found]
        starts = np.cumsum([0, *map(len, indices)])
        return Within(starts, np.concatenate(distances), np.concatenate(indices, dtype=np.int64))

    def _begin_query(self) -> None:
        allow_delegation("cpu", self.reason)
        self._check_file()

    def _check_file(self) -> None:
        if self._file is not None:
            self._file.check()

    def _measured_again(
        self, queries: Any | None, reach: Any
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each query that may be misjudged at this reach, its distances, and their rows."""
        rows = self.model._fit_X
        if not sparse_euclidean.applies(self.model.effective_metric_, rows):
            return
        X = rows if queries is None else queries.tocsr() if issparse(queries) else queries
        if len(doubtful := np.flatnonzero(sparse_euclidean.is_doubtful(reach, X))):
            measured = chain.from_iterable(sparse_euclidean.distance_batches(X[doubtful], rows))
            for query, exact in zip(doubtful.tolist(), measured, strict=True):
                numbers = np.delete(np.arange(len(exact)), query if queries is None else [])
                yield query, exact[numbers], numbers

    @classmethod
    def restored(cls, reason: str, parameters: dict[str, Any], rows: Any) -> Self:
        """Fit scikit-learn's estimator again."""
        delegate = object.__new__(cls)
        delegate.reason, delegate.origin = reason, HOST
        delegate.model = model = NearestNeighbors(**parameters)
        try:
            rows = canonical(rows, is_graph=model.metric == "precomputed")
            with warnings.catch_warnings(action="ignore"):  # The first fit gave them.
                model.fit(rows)
        except (ValueError, TypeError, OverflowError) as error:
            raise CorruptedError(f"scikit-learn cannot fit its rows ({error})") from None
        values = rows.data if issparse(rows) else rows
        delegate._file = MappedFile.behind(values) if isinstance(values, np.ndarray) else None
        return delegate

    def _rows(self) -> Any:
        self._check_file()
        return self.model._fit_X  # It has no public way to them.


def _rows_field(rows: Any, s: Scope) -> Field:
    shape = s.n_samples_fit_, s.n_features_in_
    if issparse(rows):
        return Field(must={f"have shape {shape}": lambda rows, _: rows.shape == shape})
    return Array(REALS, shape, finite=False)


_SCHEMA: Schema = {
    "reason": Instance(str),
    "parameters": Record(dict, dict.fromkeys(_SHARED, Field()), get="model"),
    "rows": Depends(_rows_field, get=Delegate._rows),
}
DELEGATE = Record(Delegate.restored, _SCHEMA, attr="_delegate", optional=True)
"""It holds none of scikit-learn's estimators, which change with its version. Those check the
values, as they fit them."""


def _checked(owner: Any, X: Any | None, *, reset: bool = False) -> Any:
    """Check what concerns the owner, so that errors name it.

    Sparse formats stay as they are.
    """
    if X is None and not reset:
        return None
    metric = owner.metric if reset else owner.effective_metric_
    X = for_scikit_learn(as_rows(X), metric)
    if callable(metric) and owner.algorithm != "brute":  # A tree would hand it floats.
        for_scikit_learn(X, None)
    if metric == "precomputed" and not reset:
        X = as_matrix(X) if is_sparse(X) else check_array(X, input_name="X")
        if X.shape[1:] == (owner.n_features_in_,):
            return X  # Its columns are rows, whose names need not match.
    return validate_data(owner, X, reset=reset, accept_sparse=True, ensure_all_finite=False)
