"""What the exact neighbour estimators share: fitting rows, and searching them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.neighbors import VALID_METRICS, BallTree, KDTree

from .._core.base import parameters as rules
from .._core.base.config import resolve_precision
from .._core.base.memory_limit import holding
from .._core.base.metrics import METRIC_RULES, check_width, resolve_metric, warn_if_p_is_ignored
from .._core.base.types import BadValueError, HostRows, Metric, Precision
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files.schema import Let
from .._core.rows.booleans import pack_booleans, packing, unpacked
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.interchange import Origin, origin_of
from .._core.rows.residence import admit, fits_search
from .._core.rows.sources import as_source
from .._core.rows.validation import (
    check_rows,
    dense,
    dense_batches,
    forget,
    query_dtype,
    reworded,
    storage_dtype,
)
from .._engines.exact import (
    ExactIndex,
    is_one_batch,
    kneighbors,
    knn,
    knn_of_rows,
    max_queries_of,
    prepare_index,
)
from .._engines.filters import Subset
from .._engines.updates import Effort, Search
from ._base import BaseNeighbors
from ._delegate import DELEGATE, Delegate, why_delegated
from ._filtered import search_filtered
from ._fitted import FittedRows
from ._ready import are_ready, search_ready
from ._schemas import FittedField
from ._selections import Wanted
from ._updates import IndexMixin


class BaseExact(BaseNeighbors, MultiOutputMixin, BaseEstimator):
    """Once fitted, it has either ``_fitted`` or, if there is no kernel for it, a ``_delegate``."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "n_neighbors": (rules.int_from(1), rules.NONE),
        "algorithm": (rules.one_of(["auto", "ball_tree", "kd_tree", "brute"]),),
        "leaf_size": (rules.int_from(1),),
        "metric": METRIC_RULES,
        "p": (rules.POSITIVE, rules.NONE),
        "metric_params": (rules.instance_of(dict), rules.NONE),
        "n_jobs": (rules.INT, rules.NONE),
        "precision": (rules.PRECISION, rules.NONE),
        "device": (rules.DEVICE,),
    }
    _schema = BaseNeighbors._schema | {
        "can_change": Let(False),
        "delegate": DELEGATE,
        "structure": FittedField(FittedRows, when=lambda s: s.delegate is None),
    }

    algorithm: str
    metric: Any
    p: float | None
    metric_params: dict[str, Any] | None
    n_jobs: int | None
    precision: str | None
    device: str

    _delegate: Delegate | None = None

    def _fit_rows(self, X: Any) -> None:
        """Check the parameters and fit. The caller undoes this if it raises."""
        rules.check_parameters(self, self._rules)
        X = as_source(as_rows(_rows_of(X)))
        if self.metric == "inner_product" and is_sparse(X):
            X = dense(X, self)
        forget(self, "_fitted", "_delegate")
        if reason := why_delegated(self, X):
            self._delegate = Delegate(self, X, reason)
            return
        metric, origin = self._resolve_metric(), origin_of(X)
        backend = select_backend(self.device, origin.gpu, self.n_jobs)
        with backend.scope(X):
            X = check_rows(self, X, origin, reset=True)
            check_width(metric, X.shape[1])
            if (metric := packing(metric, X)).n_booleans:
                X = pack_booleans(backend, X)
            dtype = query_dtype(metric, X)
            try:
                rows = admit(backend, X, storage_dtype(X), copy=True, fit=fits_search)
                index = prepare_index(backend, rows, metric)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, metric, X=X) from None
        self._fitted = FittedRows(backend, index, origin, dtype)
        self.device_ = backend.name
        self.effective_metric_ = metric.name
        self.effective_metric_params_ = {"p": metric.p} if metric.name == "minkowski" else {}
        self.n_samples_fit_ = X.shape[0]

    def _resolve_metric(self) -> Metric:
        """Reject, and warn of, what scikit-learn does."""
        is_tree = self.algorithm.endswith("_tree")
        if is_tree and self.metric not in VALID_METRICS[self.algorithm]:
            raise ValueError(
                f"Metric {self.metric!r} not valid. Use "
                f"sorted(sklearn.neighbors.VALID_METRICS[{self.algorithm!r}]) to get valid options."
            )
        params = self.metric_params or {}
        warn_if_p_is_ignored(self.p, params, 5)
        metric = resolve_metric(self.metric, params.get("p", self.p))
        if metric.p < 1 and is_tree:
            raise ValueError(
                f'algorithm="{self.algorithm}" does not support 0 < p < 1 for the Minkowski '
                'metric. To resolve this problem either set p >= 1 or algorithm="brute".'
            )
        return metric

    def _backend_after_pickle(self) -> Backend:
        rules.check_parameters(self, self._rules)
        backend = select_backend(self.device, None, self.n_jobs)
        self.device_ = backend.name
        return backend

    def _settled(self) -> tuple[Backend, FittedRows]:
        """Return all the live rows in one index."""
        fitted = self._fitted
        return fitted.placed(self._backend_after_pickle)[0], fitted

    def _queries(
        self, backend: Backend, fitted: FittedRows, X: Any | None, origin: Origin
    ) -> tuple[FittedRows, Any | None, np.dtype]:
        """Check any queries. Returns the rows to search, the queries, and their `query_dtype`."""
        if X is None:
            return fitted, None, fitted.dtype
        fitted, X = fitted.meeting(backend, check_rows(self, X, origin, reset=False))
        return fitted, X, query_dtype(fitted.metric, X, fitted)

    def _resolve_precision(self) -> Precision:
        if self.precision is not None:
            rules.check_parameters(self, {"precision": BaseExact._rules["precision"]})
        return resolve_precision(self.precision)

    def _origin_for(self, X: Any | None) -> Origin:
        return (self._delegate or self._fitted).origin if X is None else origin_of(X)

    def _dense_batches(self, X: Any) -> Iterator[Any]:
        if self.algorithm.endswith("_tree"):
            raise ValueError(
                f"{self.algorithm} does not work with sparse matrices. Densify the data, or set "
                "algorithm='brute'"
            )
        return dense_batches(X, self)

    def _check_offered(self, wanted: Wanted) -> None:
        """Raise ValueError if this model cannot pick rows in one of the ways that are wanted."""
        if self._delegate is not None and (names := wanted.given()):
            raise self._delegate.refuse(names[0])
        if wanted.labels is not None and not isinstance(self, IndexMixin):
            raise ValueError(
                f"The rows of a {type(self).__name__} have no labels. To search the rows of one "
                "class, pass filter=(y == label)."
            )

    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, wanted: Wanted | None = None
    ) -> tuple[Any, Any]:
        if wanted is not None:
            self._check_offered(wanted)
        if self._delegate is not None:
            return self._delegate.search(self, X, k, as_numpy=as_numpy)
        fitted = self._fitted
        origin = fitted.origin if X is None else origin_of(X)
        if origin.gpu is None and is_sparse(X):
            return self._search_sparse(X, k, wanted)
        precision = self._resolve_precision()
        backend, index = fitted.placed(self._backend_after_pickle)
        is_usual = wanted is None and not as_numpy and are_ready(self, backend, fitted, X)
        if is_usual and is_one_batch(backend, index, X, k):
            return search_ready(
                self, backend, fitted, X, lambda X: knn(backend, index, X, k, precision)
            )
        with backend.scope(X), holding(fitted.device_bytes):
            fitted, X, dtype = self._queries(backend, fitted, X, origin)
            index, to_host = fitted.index, as_numpy or origin.gpu is None
            try:
                if wanted is None and fitted.changes is None:
                    found = kneighbors(backend, index, X, dtype, k, precision, to_host=to_host)
                else:
                    plan = partial(_plan, backend, index, precision)
                    maximum = partial(max_queries_of, backend, index)
                    found = search_filtered(
                        backend, fitted, plan, maximum, X, dtype, k, wanted, to_host=to_host
                    )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, index.metric, X=X) from None
            return found if as_numpy else (origin.deliver(found[0]), origin.deliver(found[1]))

    def _graph_by_symmetry(self, k: int, mode: str) -> Any | None:
        """Return ``kneighbors_graph`` of the rows just fitted, if `knn_of_rows` gives it."""
        if self._delegate is not None or self._resolve_precision() == "tf32":
            return None
        backend, fitted = self._settled()
        with backend.scope(None), holding(fitted.device_bytes):
            if k > fitted.n_slots or not (
                found := knn_of_rows(backend, fitted.index, k, fitted.dtype)
            ):
                return None
            return self._graph(backend.to_numpy(found[0]), backend.to_numpy(found[1]), mode)

    def _search_sparse(self, X: Any, k: int, wanted: Wanted | None) -> tuple[Any, Any]:
        batches, parts, first = self._dense_batches(X), [], 0
        wanted = wanted and wanted.checked(X.shape[0], self.n_samples_fit_)
        for batch in batches:
            own = wanted and wanted.of_queries(slice(first, first + len(batch)))
            parts.append(self._search(batch, k, as_numpy=True, wanted=own))
            first += len(batch)
        distances, indices = map(np.concatenate, zip(*parts, strict=True))
        return distances, indices

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags


def _plan(
    backend: Backend,
    index: ExactIndex,
    precision: Precision,
    k: int,
    allowed: Subset | None,
    _: bool,
) -> tuple[Search, Effort | None]:
    effort = None if isinstance(index.rows, HostRows) else Effort("rows", len(index.rows))
    return lambda queries: knn(backend, index, queries, k, precision, allowed), effort


def _rows_of(X: Any) -> Any:
    """Return the rows inside a fitted estimator or a tree, and anything else as it is."""
    if isinstance(X, KDTree | BallTree):
        return np.asarray(X.data)
    if not isinstance(X, BaseEstimator):
        return X
    if isinstance(X, BaseExact) and X._delegate is not None:
        X = X._delegate.model
    if isinstance(X, BaseExact) and hasattr(X, "_fitted"):
        X = copy.copy(X)  # Another thread may be updating the estimator itself.
        if X._changes() is not None:
            X._settled()  # which leaves just the live rows, or a removed one if there are none
        fitted = X._fitted
        is_on_host = fitted.origin.gpu is None or fitted.store == "host"
        rows = fitted.to_numpy() if is_on_host else fitted.vectors
        if fitted.metric.n_booleans:
            rows = origin_of(rows).deliver(unpacked(fitted.to_numpy(), fitted.metric))
        elif query_dtype(fitted.metric, rows) != fitted.dtype:  # They were integers.
            rows = origin_of(rows).deliver(fitted.to_numpy().astype(fitted.dtype))
        return rows[: fitted.all_changes().n_live]
    if hasattr(X, "_fit_X"):  # scikit-learn's estimators have no public way to their rows
        return X._fit_X
    raise ValueError(f"X is a {type(X).__name__} with no fitted rows to take.")
