"""What the approximate indexes share: fitting, tuning to a recall, and the transformer methods."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .. import _parameters as rules
from .._algorithms.batches import batch_size, needs_no_copy, query_bytes, search_in_batches
from .._algorithms.calibration import Knob, Schedule, Setting, calibrate, plan_queries, setting_at
from .._algorithms.recall import find_truths, without_own
from .._algorithms.sampling import Split, gather
from .._backends.protocol import Array, Backend, BadValueError, Metric
from .._devices import select_backend
from .._interchange import Origin, origin_of
from .._metrics import resolve_metric
from .._validation import (
    check_rows,
    reworded,
    storage_dtype,
    unchanged_on_failure,
    working_dtype,
)
from ._updates import IndexMixin

Rules: TypeAlias = dict[str, tuple[rules.Rule, ...]]
Search: TypeAlias = Callable[[Array], tuple[Array, Array]]

_METRICS = ("cosine", "euclidean", "inner_product", "l2", "sqeuclidean")


class FittedIndex(Protocol):
    """The `Fitted` of an approximate index."""

    metric: Metric
    origin: Origin
    dtype: np.dtype
    """The `working_dtype` of the fitted rows."""
    vectors: Any | None
    """The rows themselves, if they are kept."""

    def placed(self, choose_backend: Callable[[], Backend]) -> tuple[Backend, Any]:
        """See `Fitted.placed`."""

    def rows(self) -> Any:
        """Return the vectors or, once placed, what can be sliced in their stead."""


class BaseIndex(ClassNamePrefixFeaturesOutMixin, IndexMixin, TransformerMixin, BaseEstimator):
    """An approximate index, over a subclass's structure and the knobs of its search."""

    _recall_knob: ClassVar[str]
    """The parameter whose ``"auto"`` has `fit` calibrate. Its `Knob` has the same name."""
    _search_rules: ClassVar[Rules]
    """The rules of the parameters that need no refit, which every query checks."""
    _rules: ClassVar[Rules] = {
        "n_neighbors": (rules.int_from(1),),
        "metric": (rules.one_of(_METRICS),),
        "target_recall": (rules.SHARE,),
        "mode": (rules.one_of(["distance", "connectivity"]),),
        "random_state": rules.RANDOM_STATE,
        "n_jobs": (rules.INT, rules.NONE),
        "device": (rules.DEVICE,),
    }

    n_neighbors: int
    metric: str
    target_recall: float
    mode: str
    random_state: int | np.random.RandomState | None
    n_jobs: int | None
    device: str
    recall_: float | None
    _fitted: FittedIndex

    @abstractmethod
    def _build(
        self,
        backend: Backend,
        X: Any,
        origin: Origin,
        split: Split,
        random_state: np.random.RandomState,
    ) -> None:
        """Set ``_fitted``, and the fitted attributes that are the subclass's own."""

    @abstractmethod
    def _knobs(self, k: int) -> dict[str, Knob]:
        """Return the knobs that the parameters leave to calibration."""

    @abstractmethod
    def _searcher(self, structure: Any, k: int, tuned: Setting, spare: int) -> Search:
        """Return the search for ``k`` rows, and ``spare`` more that make room for the query's own.

        Explicit parameters win over the ``tuned`` values.
        """

    def _returns_estimates(self) -> bool:
        """Whether a search's distances are not the true ones."""
        return False

    def _check_parameters(self) -> None:
        rules.check_parameters(self, self._rules | self._search_rules)

    def _check_search_parameters(self) -> None:
        rules.check_parameters(self, self._search_rules)

    def fit(self, X: Any, y: object = None) -> Self:
        """Build the index and, if its recall knob is ``"auto"``, calibrate it.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, on the host or on a GPU. They are read a batch at a time.
        y : None
            Ignored.

        Returns
        -------
        self : object
        """
        self._check_parameters()
        metric, origin = resolve_metric(self.metric), origin_of(X)
        random_state = check_random_state(self.random_state)
        backend = select_backend(self.device, origin.gpu, self.n_jobs)
        with unchanged_on_failure(self), backend.scope(X):
            X = check_rows(self, X, origin, reset=True)
            split = Split(len(X), random_state)
            self.device_ = backend.name
            self.effective_metric_ = metric.name
            self.effective_metric_params_: dict[str, Any] = {}
            self.n_samples_fit_ = self._n_features_out = len(X)
            self.recall_ = None
            self._held_out = split.held_out()
            self._schedule: Schedule = {}
            try:
                self._build(backend, X, origin, split, random_state)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, working_dtype(X), metric) from None
            if self._awaits_calibration():
                self._calibrate_on_rows(X)
        return self

    def tune(self, queries: Any, target_recall: float | None = None) -> Self:
        """Calibrate the search parameters that are ``"auto"`` again, on real queries.

        Explicit parameters are left as they are. This sets ``recall_``, and warns if the target is
        out of reach. It needs the stored vectors.

        Parameters
        ----------
        queries : array-like of shape (n_queries, n_features)
            A thousand are enough, and at most 10,000 are used. With few, the settings err towards
            more recall.
        target_recall : float, default=None
            The share of the true ``n_neighbors`` nearest to find; by default, the constructor's.

        Returns
        -------
        self : object
        """
        check_is_fitted(self)
        self._check_parameters()
        self._check_search_parameters()
        target = self.target_recall if target_recall is None else target_recall
        rules.check_parameter("tune", "target_recall", target, rules.SHARE)
        backend, _ = self._fitted.placed(self._backend_after_pickle)
        vectors, origin = self._vectors_for("tune"), origin_of(queries)
        with backend.scope(queries):
            queries = check_rows(self, queries, origin, reset=False)
            dtype = working_dtype(queries, self._fitted)
            # The queries may be sorted, and some measurements take only the first few.
            order = Split(len(queries), np.random.RandomState(0)).walk(len(queries))
            try:
                self._calibrate(vectors, queries, order, dtype, target, are_rows=False)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, self._fitted.metric) from None
        return self

    def transform(self, X: Any) -> Any:
        """Compute the graph from each query to its nearest fitted rows.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries, as for `kneighbors`.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, n_samples_fit_)
            Each row has ``n_neighbors`` entries in order of distance, and one more if ``mode`` is
            ``"distance"``, since a fitted row is its own neighbour.
        """
        check_is_fitted(self)
        self._check_transformable(self._fitted.metric.name)
        return self._graph(*self._search_for_graph(X), self.mode)

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Build the index, and compute the graph of its own rows.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, as for `fit`.
        y : None
            Ignored.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_samples, n_samples)
            As from `transform`, but each row's first entry is always itself, at distance 0.
        """
        self._check_transformable(self.metric)
        with unchanged_on_failure(self):
            distances, indices = self.fit(X)._search_for_graph(X)
        own = np.arange(len(indices))
        distances[:, 1:], indices[:, 1:] = without_own(distances, indices, own)
        distances[:, 0], indices[:, 0] = 0, own
        return self._graph(distances, indices, self.mode)

    def _check_transformable(self, metric: str) -> None:
        self._check_parameters()
        if metric == "inner_product":
            raise ValueError(
                "transform does not take metric='inner_product': estimators that read the graph "
                "need distances that are not negative. Use kneighbors_graph, or metric='cosine'."
            )

    def _search_for_graph(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        k = self._checked_k(X, self.n_neighbors + (self.mode == "distance"))
        return self._search(X, k, as_numpy=True)

    def _backend_after_pickle(self) -> Backend:
        self._check_parameters()
        backend = select_backend(self.device, None, self.n_jobs)
        self.device_ = backend.name
        return backend

    def _search(
        self, X: Any | None, k: int, *, as_numpy: bool, filter: Any | None = None
    ) -> tuple[Any, Any]:
        self._check_search_parameters()
        fitted, drop_self = self._fitted, X is None
        backend, structure = fitted.placed(self._backend_after_pickle)
        origin = fitted.origin if drop_self else origin_of(X)
        with backend.scope(X):
            X = fitted.rows() if drop_self else check_rows(self, X, origin, reset=False)
            if self._awaits_calibration():
                self._check_parameters()
                self._calibrate_on_rows(self._vectors_for(f"{self._recall_knob}='auto'"))
            dtype, to_host = working_dtype(X, fitted), as_numpy or origin.gpu is None
            size, width = X.shape
            # A GPU is fastest when it sees all the queries, and bounds its own workspace.
            if size > 1 and (to_host or not needs_no_copy(X, dtype)):
                size = batch_size(size, query_bytes(width, dtype, k))
            search = self._searcher(structure, k, setting_at(self._schedule, k), drop_self)
            try:
                found = search_in_batches(
                    backend, search, X, dtype, k, size, drop_self=drop_self, to_host=to_host
                )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, fitted.metric) from None
            return found if as_numpy else (origin.deliver(found[0]), origin.deliver(found[1]))

    def _awaits_calibration(self) -> bool:
        name = self._recall_knob
        return getattr(self, name) == "auto" and name not in self._schedule.get(1, ())

    def _vectors_for(self, purpose: str) -> Any:
        if self._fitted.vectors is None:
            raise ValueError(
                f"{purpose} needs the rows to measure recall against, and store_vectors=None kept "
                f"only their codes. Fit again with {self._recall_knob}='auto', which calibrates "
                "while the rows are at hand, or with store_vectors='host'."
            )
        return self._fitted.vectors

    def _calibrate_on_rows(self, X: Any) -> None:
        dtype, target = self._fitted.dtype, self.target_recall
        self._calibrate(X, X, self._held_out, dtype, target, are_rows=len(X) > 1)

    def _calibrate(
        self,
        X: Any,
        source: Any,
        numbers: np.ndarray,
        dtype: np.dtype,
        target: float,
        *,
        are_rows: bool,
    ) -> None:
        """Tune the index of ``X`` with some rows of ``source``, which may be ``X`` itself."""
        backend, _ = self._fitted.placed(self._backend_after_pickle)
        most_k = len(X) - are_rows
        k = min(int(self.n_neighbors), most_k)
        counts = plan_queries(k, most_k, len(numbers))
        take = self._rows_as_queries if are_rows else gather
        queries = take(backend, source, numbers[: max(counts.values())], dtype)
        own, metric = numbers if are_rows else None, self._fitted.metric
        truths = find_truths(backend, X, storage_dtype(X), metric, queries, own, counts)

        def measure(k: int, setting: Setting) -> np.ndarray:
            rows = numbers[: counts[k]] if are_rows else None
            distances, indices = self._trial(queries[: counts[k]], rows, k, setting)
            return truths[k].recalls(None if self._returns_estimates() else distances, indices)

        schedule, recall = calibrate(counts, self._knobs, measure, float(target))
        if recall < target:
            warnings.warn(
                f"{type(self).__name__} cannot reach target_recall={target}: it finds "
                f"{recall:.3f} of the {k} nearest neighbours. {self._advice()}",
                UserWarning,
                stacklevel=3 + are_rows,
            )
        self._schedule, self.recall_ = schedule, recall

    def _rows_as_queries(self, backend: Backend, X: Any, own: np.ndarray, dtype: np.dtype) -> Array:
        """Return a query to calibrate with for each of the fitted rows ``own``."""
        return gather(backend, X, own, dtype)

    def _trial(
        self, queries: Array, own: np.ndarray | None, k: int, tuned: Setting
    ) -> tuple[np.ndarray, np.ndarray]:
        """Answer on the host. If the queries are the rows ``own``, they do not find themselves."""
        backend, structure = self._fitted.placed(self._backend_after_pickle)
        found = self._searcher(structure, k, tuned, own is not None)(queries)
        distances, indices = map(backend.to_numpy, found)
        return (distances, indices) if own is None else without_own(distances, indices, own)

    def _advice(self) -> str:
        """Say what would raise a recall that calibration cannot."""
        if getattr(self, self._recall_knob) == "auto":
            return "Lower the target."
        return f"Raise {self._recall_knob}, or set it to 'auto' and tune again."
