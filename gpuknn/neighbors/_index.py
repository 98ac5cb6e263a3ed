"""What the approximate indexes share: fitting, searching, and the transformer methods."""

from __future__ import annotations

import operator
from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.base.memory_limit import holding
from .._core.base.metrics import resolve_metric
from .._core.base.progress import Stage
from .._core.base.types import BadValueError, Metric
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.rows.batches import batch_size, needs_no_copy, query_bytes
from .._core.rows.interchange import Origin, origin_of
from .._core.rows.pacing import max_index_queries
from .._core.rows.sampling import RowSampler
from .._core.rows.sources import as_source
from .._core.rows.validation import check_rows, query_dtype, reworded, unchanged_on_failure
from .._engines.exact import Within, prepare_index, search_in_batches
from .._engines.filters import Subset
from .._engines.index import (
    Exact,
    Setting,
    Tier,
    escalating,
    setting_at,
    without_own,
)
from .._engines.ivf import Store
from .._engines.updates import Effort, Search
from ._base import BaseNeighbors
from ._filtered import search_filtered
from ._fitted import Fitted
from ._radius import RadiusMixin
from ._ready import are_ready, search_ready
from ._retuning import RetuningMixin
from ._schemas import INDEX_METRICS
from ._selections import Wanted, check_keys, warn_if_ids

Rules: TypeAlias = dict[str, tuple[rules.Rule, ...]]


class BaseIndex(
    ClassNamePrefixFeaturesOutMixin,
    RetuningMixin,
    RadiusMixin,
    TransformerMixin,
    BaseNeighbors,
    BaseEstimator,
):
    """An approximate index, over a subclass's structure and the parameters of its search."""

    _search_rules: ClassVar[Rules]
    """The rules of the parameters that need no refit, which every query checks."""
    _rules: ClassVar[Rules] = {
        "n_neighbors": (rules.int_from(1),),
        "metric": (rules.one_of(sorted([*INDEX_METRICS, "l2"])),),
        "target_recall": (rules.SHARE,),
        "mode": (rules.one_of(["distance", "connectivity"]),),
        "random_state": rules.RANDOM_STATE,
        "n_jobs": (rules.INT, rules.NONE),
        "device": (rules.DEVICE,),
    }

    metric: str
    mode: str
    random_state: int | np.random.RandomState | None
    n_jobs: int | None
    device: str

    @abstractmethod
    def _build(
        self,
        backend: Backend,
        X: Any,
        metric: Metric,
        origin: Origin,
        store: Store,
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> None:
        """Set ``_fitted``, and the fitted attributes that are the subclass's own."""

    @abstractmethod
    def _first_tier(
        self,
        fitted: Any,
        structure: Any,
        k: int,
        tuned: Setting,
        spare: int,
        allowed: Subset | None,
    ) -> tuple[Tier, Effort]:
        """Return how a search with a margin begins, and what that takes for a usual query.

        It is for ``k`` rows, and ``spare`` more that make room for the query's own.
        """

    @abstractmethod
    def _searcher(self, fitted: Any, structure: Any, k: int, tuned: Setting, spare: int) -> Search:
        """Return the search with no margin. Explicit parameters win over the ``tuned`` values."""

    @abstractmethod
    def _searcher_among(
        self, fitted: Any, structure: Any, k: int, tuned: Setting, allowed: Subset
    ) -> tuple[Search, Effort]:
        """Likewise for some slots, widened to keep the recall, with what that takes."""

    @abstractmethod
    def _effort(self, fitted: Any, k: int, tuned: Setting) -> Effort:
        """Return what a search of all the slots takes."""

    def _own_rows_search(
        self, backend: Backend, fitted: Any, structure: Any, k: int, tuned: Setting
    ) -> Search | None:
        """Return a quicker search, if there is one, for one pass with all the rows as queries."""
        return None

    def _wanted_store(self) -> Store:
        """Return where `fit` keeps the rows themselves."""
        return "device"

    def _fit_as_queries(self, slots: np.ndarray) -> np.ndarray:
        """Return those of some slots, and at least one, whose rows can measure recall."""
        return slots

    def _check_parameters(self) -> None:
        rules.check_parameters(self, self._rules | self._search_rules)

    def _check_search_parameters(self) -> None:
        rules.check_parameters(self, self._search_rules)

    def fit(
        self, X: Any, y: object = None, *, ids: Any | None = None, labels: Any | None = None
    ) -> Self:
        """Build the index, and calibrate the search parameters that are ``"auto"``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, on the host or on a GPU, or a source of them. They are read a batch at a time.
        y : None
            Ignored.
        ids : array-like of int, of shape (n_samples,), default=None
            Distinct values from 0 up to 2**63 - 1, which searches return and `remove` takes. By
            default a row's id is its number.
        labels : array-like of shape (n_samples,), default=None
            For each row an integer or a string, a list of those, or None. A query may then ask for
            the rows that have one label.

        Returns
        -------
        self : object
        """
        self._check_parameters()
        warn_if_ids(y, ids)
        X = as_source(X)
        metric, origin = resolve_metric(self.metric), origin_of(X)
        random_state = check_random_state(self.random_state)
        backend = select_backend(self.device, origin.gpu, self.n_jobs)
        with unchanged_on_failure(self), backend.scope(X), Stage(f"{type(self).__name__}.fit"):
            X = check_rows(self, X, origin, reset=True)
            keys = check_keys(ids, labels, len(X))
            dtype, sampler = query_dtype(metric, X), RowSampler(len(X), random_state)
            self.device_ = backend.name
            self.effective_metric_ = metric.name
            self.effective_metric_params_: dict[str, Any] = {}
            self.n_samples_fit_ = len(X)
            self._schedule, self._tuned_for, self._recall = {}, None, None
            try:
                self._build(backend, X, metric, origin, self._wanted_store(), sampler, random_state)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, metric, X=X) from None
            self._held_out = self._fit_as_queries(sampler.held_out())
            with holding(self._fitted.device_bytes):
                self._finish_fit(X, sampler, random_state)
            self._take_keys(keys)
        return self

    def _finish_fit(self, X: Any, sampler: RowSampler, random_state: np.random.RandomState) -> None:
        """Measure what there is to measure, while the rows are at hand."""
        if self._is_automatic():
            fitted = self._fitted
            self._calibrate(fitted.vectors if fitted.store == "device" else X, fitted.history)

    def transform(self, X: Any) -> Any:
        """Compute the graph from each query to its nearest fitted rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries, as for `kneighbors`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, `n_samples_fit_`)
            Each row has ``n_neighbors`` entries in order of distance, and one more if ``mode`` is
            ``"distance"``, since a fitted row is its own neighbour.
        """
        check_is_fitted(self)
        self._check_transformable(self._fitted.metric.name)
        return self._graph(*self._search_for_graph(X), self.mode)

    def fit_transform(
        self, X: Any, y: object = None, *, ids: Any | None = None, labels: Any | None = None
    ) -> Any:
        """Build the index, and compute the graph of its own rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, as for `fit`.
        y : None
            Ignored.
        ids, labels : array-like of shape (n_samples,), default=None
            As for `fit`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_samples, n_samples)
            As from `transform`, but each row's first entry is always itself, at distance 0.
        """
        self._check_transformable(self.metric)
        with unchanged_on_failure(self), Stage("fit_transform"):
            X = as_source(X)
            distances, indices = self.fit(X, ids=ids, labels=labels)._other_rows(X)
        distances = np.insert(distances, 0, 0, axis=1)
        indices = np.insert(indices, 0, np.arange(len(indices)), axis=1)
        return self._graph(distances, indices, self.mode)

    def _other_rows(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of the fitted rows ``X``, but for each one's edge to itself."""
        distances, indices = self._search_for_graph(X)
        return without_own(distances, indices, np.arange(len(indices)))

    def _check_transformable(self, metric: str) -> None:
        self._check_parameters()
        if metric == "inner_product":
            raise ValueError(
                "transform does not take metric='inner_product': estimators that read the graph "
                "need distances that are not negative. Use kneighbors_graph, or metric='cosine'."
            )

    def _search_for_graph(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        k = self._checked_k(X, self.n_neighbors + (self.mode == "distance"))
        return self._search_for_numbers(X, k)

    def _backend_after_pickle(self) -> Backend:
        self._check_parameters()
        backend = select_backend(self.device, None, self.n_jobs)
        self.device_ = backend.name
        return backend

    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, wanted: Wanted | None = None
    ) -> tuple[Any, Any]:
        if wanted is not None and wanted.target_recall is not None:
            rest = wanted._replace(target_recall=None)
            others = rest if rest.given() or rest.by_number else None
            return self._aiming_at(wanted.target_recall)._search(
                X, k, as_numpy=as_numpy, wanted=others
            )
        fitted, drop_self = self._fitted, X is None
        # Checking and planning again would take a tenth of the time of one query.
        asked, (planned_for, search, max_queries) = self._asked(k, drop_self), fitted.last_search
        if search is None or not all(map(operator.is_, asked, planned_for)):
            search = None
            self._check_search_parameters()
        backend, structure = fitted.placed(self._backend_after_pickle)
        is_usual = search is not None and wanted is None and not as_numpy
        is_ready = is_usual and are_ready(self, backend, fitted, X)
        if is_ready and X is not None and len(X) <= max_queries:
            return search_ready(self, backend, fitted, X, search)
        origin = fitted.origin if drop_self else origin_of(X)
        with backend.scope(X), holding(fitted.device_bytes):
            if drop_self:
                dtype = fitted.dtype
            else:
                X = check_rows(self, X, origin, reset=False)
                dtype = query_dtype(fitted.metric, X, fitted)
            if search is None and self._awaits_calibration():
                self._calibrate_late()
                asked = self._asked(k, drop_self)
            tuned, to_host = setting_at(self._schedule, k), as_numpy or origin.gpu is None
            try:
                if wanted is None and fitted.changes is None:
                    if search is None:
                        search, _ = self._plan(
                            backend, fitted, structure, tuned, k, None, drop_self
                        )
                        max_queries = self._max_queries(backend, fitted, k, tuned)
                        fitted.last_search = asked, search, max_queries
                    queries: Any = X
                    if drop_self:
                        quicker = self._own_rows_search(backend, fitted, structure, k, tuned)
                        queries, search = fitted.source(), quicker or search
                    size, width = queries.shape
                    # A GPU is fastest when it sees all the queries, and bounds its own workspace.
                    if size > 1 and (to_host or not needs_no_copy(queries, dtype)):
                        size = batch_size(size, query_bytes(width, dtype, k))
                    found = search_in_batches(
                        backend,
                        search,
                        queries,
                        dtype,
                        k,
                        min(size, max_queries),
                        drop_self=drop_self,
                        to_host=to_host,
                    )
                else:

                    def plan(
                        n: int, allowed: Subset | None, is_deep: bool
                    ) -> tuple[Search, Effort | None]:
                        if is_deep and self._is_too_deep(k, n):
                            exact = Exact(backend, fitted.vectors, fitted.metric, n, allowed)
                            return exact.search, None
                        own = self._for_last(k) if is_deep else self
                        setting = setting_at(own._schedule, max(k, n - drop_self))
                        return own._plan(backend, fitted, structure, setting, n, allowed)

                    maximum = partial(self._max_queries, backend, fitted, k, tuned)
                    found = search_filtered(
                        backend, fitted, plan, maximum, X, dtype, k, wanted, to_host=to_host
                    )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, fitted.metric, X=X) from None
            return found if as_numpy else (origin.deliver(found[0]), origin.deliver(found[1]))

    def _within(
        self,
        X: Any | None,
        radius: Any,
        origin: Origin,
        sort: bool,
        with_distances: bool,
        wanted: Wanted,
    ) -> Within:
        backend, fitted = self._backend_for("radius_neighbors"), self._fitted
        if fitted.vectors is None:
            raise ValueError(
                "radius_neighbors needs the rows to measure, and store_vectors=None kept only "
                "their codes. Fit with store_vectors='device' or 'host'."
            )
        radius, dtype, index = self._checked_radius(radius), fitted.dtype, None
        with backend.scope(X), holding(fitted.device_bytes):
            if X is not None:
                X = check_rows(self, X, origin_of(X), reset=False)
                dtype = query_dtype(fitted.metric, X, fitted)
            if fitted.is_settled and fitted.store == "device" and not wanted.given():
                index = prepare_index(backend, fitted.vectors, fitted.metric, fitted.n_slots)
            return self._search_within(
                backend, fitted, index, X, dtype, radius, origin, sort, with_distances, wanted
            )

    def _asked(self, k: int, drop_self: bool) -> tuple[Any, ...]:
        """Return all that the search of an unchanged structure depends on."""
        parameters = map(vars(self).get, self._search_rules)
        return k, drop_self, self._schedule, self.target_recall, *parameters

    def _max_queries(self, backend: Backend, fitted: Fitted[Any], k: int, tuned: Setting) -> int:
        effort = self._effort(fitted, k, tuned)
        return max_index_queries(backend, effort.kind, effort.n_scored, self.n_features_in_)

    def _plan(
        self,
        backend: Backend,
        fitted: Fitted[Any],
        structure: Any,
        tuned: Setting,
        k: int,
        allowed: Subset | None,
        spare: int = 0,
    ) -> tuple[Search, Effort | None]:
        if self._has_margin(tuned):
            tier, effort = self._first_tier(fitted, structure, k, tuned, spare, allowed)
            exact = Exact(backend, fitted.vectors, fitted.metric, k + spare, allowed)
            return escalating(tier, exact, fitted.history.target or self.target_recall), effort
        if allowed is None:
            return self._searcher(fitted, structure, k, tuned, spare), None
        return self._searcher_among(fitted, structure, k, tuned, allowed)

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_
