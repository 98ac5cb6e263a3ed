"""What the approximate indexes share: fitting, tuning to a recall, and the transformer methods."""

from __future__ import annotations

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .. import _parameters as rules
from .._algorithms.batches import batch_size, needs_no_copy, query_bytes, search_in_batches
from .._algorithms.calibration import Knob, Schedule, Setting, calibrate, plan_queries, setting_at
from .._algorithms.filtering import Effort, Search
from .._algorithms.ivf import Store
from .._algorithms.pacing import FEW_QUERIES, most_index_queries
from .._algorithms.recall import find_truths, without_own
from .._algorithms.sampling import Split, gather
from .._backends.protocol import Array, Backend, BadValueError, Metric, Subset
from .._devices import select_backend
from .._interchange import Origin, origin_of
from .._memory_limit import holding
from .._metrics import resolve_metric
from .._persistence import SaveMixin
from .._progress import Stage
from .._validation import (
    check_rows,
    reworded,
    storage_dtype,
    unchanged_on_failure,
    working_dtype,
)
from ._filtered import search_filtered
from ._fitted import Fitted
from ._updates import IndexMixin

Rules: TypeAlias = dict[str, tuple[rules.Rule, ...]]

_METRICS = ("cosine", "euclidean", "inner_product", "l2", "sqeuclidean")


def warn(message: str) -> None:
    """Warn from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gpuknn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


class BaseIndex(
    ClassNamePrefixFeaturesOutMixin, IndexMixin, TransformerMixin, SaveMixin, BaseEstimator
):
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

    @abstractmethod
    def _build(
        self,
        backend: Backend,
        X: Any,
        metric: Metric,
        origin: Origin,
        store: Store,
        split: Split,
        random_state: np.random.RandomState,
    ) -> None:
        """Set ``_fitted``, and the fitted attributes that are the subclass's own."""

    @abstractmethod
    def _knobs(self, k: int) -> dict[str, Knob]:
        """Return the knobs that the parameters leave to calibration."""

    @abstractmethod
    def _searcher(self, fitted: Any, structure: Any, k: int, tuned: Setting, spare: int) -> Search:
        """Return the search for ``k`` rows, and ``spare`` more that make room for the query's own.

        Explicit parameters win over the ``tuned`` values.
        """

    @abstractmethod
    def _searcher_among(
        self, fitted: Any, structure: Any, k: int, tuned: Setting, allowed: Subset
    ) -> tuple[Search, Effort]:
        """Likewise for some slots, widened to keep the recall, with what that takes."""

    @abstractmethod
    def _effort(self, fitted: Any, k: int, tuned: Setting) -> Effort:
        """Return what a search of all the slots takes."""

    def _wanted_store(self) -> Store:
        """Return where `fit` keeps the rows themselves."""
        return "device"

    def _fit_as_queries(self, slots: np.ndarray) -> np.ndarray:
        """Return those of some slots, and at least one, whose rows can measure recall."""
        return slots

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
        with unchanged_on_failure(self), backend.scope(X), Stage(f"{type(self).__name__}.fit"):
            X = check_rows(self, X, origin, reset=True)
            split = Split(len(X), random_state)
            self.device_ = backend.name
            self.effective_metric_ = metric.name
            self.effective_metric_params_: dict[str, Any] = {}
            self._count_numbers(len(X))
            self.recall_ = None
            self._schedule: Schedule = {}
            try:
                self._build(backend, X, metric, origin, self._wanted_store(), split, random_state)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, working_dtype(X), metric) from None
            self._held_out = self._fit_as_queries(split.held_out())
            if self._awaits_calibration():
                with holding(self._fitted.device_bytes):
                    self._calibrate_on_rows(X, self._held_out)
        return self

    def tune(self, queries: Any, target_recall: float | None = None) -> Self:
        """Calibrate the search parameters that are ``"auto"`` again, on real queries.

        Explicit parameters are left as they are. This sets ``recall_``, and warns if the target is
        out of reach. It needs the stored vectors. When `add` or `remove` calibrates again, it keeps
        this target, and goes no lower than these settings.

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
        backend, origin = self._backend_for("tune"), origin_of(queries)
        with (
            backend.scope(queries),
            holding(self._fitted.device_bytes),
            self._draft("tune") as draft,
        ):
            fitted, vectors = self._fitted, self._vectors_for("tune")
            queries = check_rows(self, queries, origin, reset=False)
            dtype = working_dtype(queries, fitted)
            # The queries may be sorted, and some measurements take only the first few.
            order = Split(len(queries), np.random.RandomState(0)).walk(len(queries))
            try:
                draft._calibrate(vectors, queries, order, dtype, target, are_rows=False)
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, fitted.metric) from None
            history = fitted.history._replace(
                target=float(target), floor=draft._schedule, n_floor=fitted.n_slots
            )
            draft._fitted = fitted.replaced(history=history)
        return self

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
        with unchanged_on_failure(self), Stage("fit_transform"):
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
        with backend.scope(X), holding(fitted.device_bytes):
            if drop_self:
                dtype = fitted.dtype
            else:
                X = check_rows(self, X, origin, reset=False)
                dtype = working_dtype(X, fitted)
            if self._awaits_calibration():
                self._calibrate_late()
            tuned, to_host = setting_at(self._schedule, k), as_numpy or origin.gpu is None
            try:
                if filter is None and fitted.changes is None:
                    search = self._searcher(fitted, structure, k, tuned, drop_self)
                    queries: Any = fitted.source() if drop_self else X
                    size, width = queries.shape
                    # A GPU is fastest when it sees all the queries, and bounds its own workspace.
                    if size > 1 and (to_host or not needs_no_copy(queries, dtype)):
                        size = batch_size(size, query_bytes(width, dtype, k))
                    if size > FEW_QUERIES:
                        size = min(size, self._most_queries(backend, fitted, k, tuned))
                    found = search_in_batches(
                        backend,
                        search,
                        queries,
                        dtype,
                        k,
                        size,
                        drop_self=drop_self,
                        to_host=to_host,
                    )
                else:
                    plan = partial(self._plan, fitted, structure, tuned)
                    most = partial(self._most_queries, backend, fitted, k, tuned)
                    found = search_filtered(
                        backend, fitted, plan, most, X, dtype, k, filter, to_host=to_host
                    )
            except BadValueError as error:
                raise reworded(error, type(self).__name__, dtype, fitted.metric) from None
            return found if as_numpy else (origin.deliver(found[0]), origin.deliver(found[1]))

    def _most_queries(self, backend: Backend, fitted: Fitted[Any], k: int, tuned: Setting) -> int:
        effort = self._effort(fitted, k, tuned)
        return most_index_queries(backend, effort.kind, effort.n_scored, self.n_features_in_)

    def _plan(
        self, fitted: Fitted[Any], structure: Any, tuned: Setting, k: int, allowed: Subset | None
    ) -> tuple[Search, Effort | None]:
        if allowed is None:
            return self._searcher(fitted, structure, k, tuned, 0), None
        return self._searcher_among(fitted, structure, k, tuned, allowed)

    def _count_numbers(self, count: int) -> None:
        self.n_samples_fit_ = self._n_features_out = count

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

    def _calibrate_late(self) -> None:
        self._check_parameters()
        with self._fitted.updating, Stage(type(self).__name__):
            vectors = self._vectors_for(f"{self._recall_knob}='auto'")
            if self._awaits_calibration():
                self._calibrate_on_rows(vectors, self._held_out)

    def _calibrate_on_rows(self, X: Any, slots: np.ndarray, target: float | None = None) -> None:
        dtype, target = self._fitted.dtype, target or self.target_recall
        self._calibrate(X, X, slots, dtype, target, are_rows=len(X) > 1)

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
        most_k = len(X) - are_rows
        k = min(int(self.n_neighbors), most_k)
        counts = plan_queries(k, most_k, len(numbers))
        measure = self._measurer(X, source, numbers, dtype, counts, are_rows=are_rows)
        schedule, recall = calibrate(counts, self._knobs, measure, float(target))
        if recall < target:
            warn(
                f"{type(self).__name__} cannot reach target_recall={target}: it finds "
                f"{recall:.3f} of the {k} nearest neighbours. {self._advice()}"
            )
        self._schedule, self.recall_ = schedule, recall

    def _measurer(
        self,
        X: Any,
        source: Any,
        numbers: np.ndarray,
        dtype: np.dtype,
        counts: dict[int, int],
        *,
        are_rows: bool,
    ) -> Callable[[int, Setting], np.ndarray]:
        """Return what gives the recalls of the first ``counts[k]`` queries, at a setting for k."""
        backend, _ = self._fitted.placed(self._backend_after_pickle)
        take = self._rows_as_queries if are_rows else gather
        queries = take(backend, source, numbers[: max(counts.values())], dtype)
        own, metric = numbers if are_rows else None, self._fitted.metric
        truths = find_truths(backend, X, storage_dtype(X), metric, queries, own, counts)

        def measure(k: int, setting: Setting) -> np.ndarray:
            rows = numbers[: counts[k]] if are_rows else None
            distances, indices = self._trial(queries[: counts[k]], rows, k, setting)
            return truths[k].recalls(None if self._returns_estimates() else distances, indices)

        return measure

    def _rows_as_queries(self, backend: Backend, X: Any, own: np.ndarray, dtype: np.dtype) -> Array:
        """Return a query to calibrate with for each of the fitted rows ``own``."""
        return gather(backend, X, own, dtype)

    def _trial(
        self, queries: Array, own: np.ndarray | None, k: int, tuned: Setting
    ) -> tuple[np.ndarray, np.ndarray]:
        """Answer on the host. If the queries are the rows ``own``, they do not find themselves."""
        backend, structure = self._fitted.placed(self._backend_after_pickle)
        found = self._searcher(self._fitted, structure, k, tuned, own is not None)(queries)
        distances, indices = map(backend.to_numpy, found)
        return (distances, indices) if own is None else without_own(distances, indices, own)

    def _advice(self) -> str:
        """Say what would raise a recall that calibration cannot."""
        if getattr(self, self._recall_knob) == "auto":
            return "Lower the target."
        return f"Raise {self._recall_knob}, or set it to 'auto' and tune again."
