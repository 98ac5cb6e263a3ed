"""What `KMeans` and `MiniBatchKMeans` share: their start, and all that follows a fit."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.base import parameters as rules
from .._core.base.config import resolve_precision
from .._core.base.progress import Stage
from .._core.base.types import BadValueError, Metric, Precision
from .._core.device.backend import Backend
from .._core.device.select import select_backend
from .._core.files import SaveMixin
from .._core.files.schema import REALS, Array, Choice, Depends, Derived, Field, Instance, Integer
from .._core.rows.batches import batch_size, stream_batches
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.integers import find_rounded, refuse_rounded
from .._core.rows.interchange import Origin, on_host, origin_of
from .._core.rows.ownership import check_host_room
from .._core.rows.sources import Source, as_source
from .._core.rows.validation import (
    check_matrix,
    check_rows,
    check_sparse,
    dense,
    dense_batches,
    for_scikit_learn,
    forget,
    reworded,
    unchanged_on_failure,
    working_dtype,
)
from .._engines.distances import distance_matrix, sparse_euclidean
from .._engines.kmeans import (
    Dataset,
    Seeder,
    inertia_of,
    labels_of,
    plusplus_centres,
    random_centres,
)
from . import _sparse
from ._inputs import (
    METRIC,
    Loaded,
    check_centres,
    check_enough_rows,
    check_start,
    deliver_rows,
    load_dataset,
)
from ._weights import Weighing, check_weights

_SEEDERS: dict[str, Seeder] = {"k-means++": plusplus_centres, "random": random_centres}


class _Query(NamedTuple):
    """Checked rows, and the centres on the host in the type to work in."""

    backend: Backend
    origin: Origin
    X: Any
    centres: np.ndarray
    metric: Metric
    precision: Precision


def _distances_of(query: _Query) -> Any:
    backend, origin, X, centres, metric, precision = query
    to_host = origin.gpu is None
    return distance_matrix(backend, X, centres, centres.dtype, metric, precision, to_host=to_host)


def _distances_of_source(query: _Query) -> Any:
    backend, origin, X, centres, *_ = query
    shape, row_bytes = (len(X), len(centres)), len(centres) * centres.itemsize
    if is_on_host := origin.gpu is None or backend.name == "cpu":
        check_host_room(len(X) * row_bytes, "Pass fewer rows, or use predict.", "the distances")
    distances = (np.empty if is_on_host else backend.empty)(shape, centres.dtype)
    maximum = batch_size(len(X), row_bytes)
    for batch, rows in stream_batches(backend, X, centres.dtype, "measuring", maximum):
        distances[batch] = _distances_of(query._replace(X=rows))
    return distances


def _centres_field(centres: Any, _: Any) -> Field:
    """They may have been replaced, or assigned with no fit. Each query checks them too."""
    is_list = isinstance(centres, list) and centres
    if is_list and all(isinstance(row, list | tuple | np.ndarray) for row in centres):
        return Field()
    return Array(REALS, (None, "n_features_in_"), nonempty=True)


class BaseKMeans(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, SaveMixin, BaseEstimator, ABC
):
    """Every query reads ``cluster_centers_`` afresh, so callers may change or replace it."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "n_clusters": (rules.int_from(1),),
        "init": (rules.one_of(_SEEDERS), rules.CALLABLE, rules.ARRAY_LIKE),
        "n_init": (rules.one_of(["auto"]), rules.int_from(1)),
        "max_iter": (rules.int_from(1),),
        "tol": (rules.FINITE_NOT_NEGATIVE,),
        "verbose": (rules.int_from(0), rules.BOOL),
        "random_state": rules.RANDOM_STATE,
        "metric": (METRIC,),
        "precision": (rules.PRECISION, rules.NONE),
        "device": (rules.DEVICE,),
    }
    _schema = SaveMixin._schema | {
        "n_features_in_": Integer(1, optional=True),
        "fitted_metric": Choice(
            ["euclidean", "cosine"], attr="_fitted_metric", when="n_features_in_"
        ),
        "fitted_sparse": Instance(bool, attr="_fitted_sparse", optional=True),
        "fitted_device": Derived(None, attr="_fitted_device"),
        "cluster_centers_": Depends(_centres_field),
        **dict.fromkeys(["labels_", "inertia_", "n_iter_", "device_"], Field(optional=True)),
    }

    n_clusters: int
    init: Any
    n_init: int | str
    verbose: int
    metric: str
    precision: str | None
    device: str
    cluster_centers_: Any
    labels_: Any

    _fitted_metric: str | None = None
    _fitted_device: str | None = None
    """Like ``device_``, but left out of a pickle, which may open on another machine."""
    _fitted_sparse = False
    """Whether scikit-learn fitted the centres, and so measures sparse queries too."""

    @abstractmethod
    def fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Find the centres."""

    def fit_predict(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Any:
        """Fit, with the same arguments as `fit`, and return each row's cluster.

        Returns
        -------
        labels : int32 array of shape (n_samples,)
        """
        with unchanged_on_failure(self):
            self.fit(X, sample_weight=sample_weight)
            return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Any:
        """Fit, with the same arguments as `fit`, and return each row's distance to each centre.

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)
        """
        with unchanged_on_failure(self), Stage("fit_transform"):
            return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """Return the number of each row's nearest centre; at equal distances, the lowest.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU, or a source of them.

        Returns
        -------
        labels : int32 array of shape (n_samples,)
            Of the same library, and on the same device, as ``X``.
        """
        if is_sparse(X):
            if self._fitted_sparse:
                return _sparse.nearest(*self._sparse_query(X))[0]
            return np.concatenate([self.predict(part) for part in dense_batches(X, self)])
        with self._querying(X) as (backend, origin, X, centres, metric, precision):
            to_host = origin.gpu is None
            labels = labels_of(backend, X, centres, metric, precision, to_host=to_host)
            return origin.deliver(labels)

    def transform(self, X: Any) -> Any:
        """Return the distance from each row to each centre.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU, or a source of them.

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)
            Of the same library, and on the same device, as ``X``.
        """
        if not is_sparse(X):
            return self._distances(X)
        if self._fitted_sparse:
            return sparse_euclidean.distance_matrix(*self._sparse_query(X))
        return np.concatenate([self._distances(part) for part in dense_batches(X, self)])

    def _distances(self, X: Any) -> Any:
        with self._querying(X) as query:
            measure = _distances_of_source if isinstance(query.X, Source) else _distances_of
            return query.origin.deliver(measure(query))

    def score(self, X: Any, y: object = None, sample_weight: Any | None = None) -> float:
        """Return minus the inertia of the rows, so that higher is better.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU, or a source of them.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts.

        Returns
        -------
        score : float
        """
        if is_sparse(X):
            return -self._sparse_inertia(X, check_weights(sample_weight, X.shape[0]))
        with self._querying(X) as (backend, _, X, centres, metric, precision):
            weights = check_weights(sample_weight, len(X))
            return -inertia_of(backend, X, weights, centres, metric, precision)

    def _sparse_inertia(self, X: Any, weights: np.ndarray | None) -> float:
        if self._fitted_sparse:
            costs = _sparse.nearest(*self._sparse_query(X))[1] ** 2
            return float(
                costs.sum() if weights is None else costs[weights > 0] @ weights[weights > 0]
            )
        inertia, first = 0.0, 0
        for part in dense_batches(X, self):
            shares = None if weights is None else weights[first : first + len(part)]
            if shares is None or shares.any():
                inertia -= self.score(part, sample_weight=shares)
            first += len(part)
        return inertia

    def _sparse_query(self, X: Any) -> tuple[Any, np.ndarray]:
        rows = check_sparse(for_scikit_learn(X, "euclidean"), self)
        validate_data(self, X, reset=False, skip_check_array=True)
        return rows, check_centres(self.cluster_centers_, "cluster_centers_")

    def _is_delegated(self, X: Any) -> bool:
        """scikit-learn has no spherical k-means, for which sparse rows are made dense."""
        return is_sparse(X) and self.metric != "cosine"

    def _fit_sparse(self, kind: type, method: str, X: Any, sample_weight: Any) -> Any:
        """Start afresh with a method of scikit-learn's estimator, and return that estimator."""
        model = _sparse.new_model(self, kind)
        with unchanged_on_failure(self):
            _sparse.run(self, model, method, X, sample_weight)
        return model

    @property
    def _n_features_out(self) -> int:
        """What `ClassNamePrefixFeaturesOutMixin` asks of its subclasses."""
        return len(self.cluster_centers_)

    @contextmanager
    def _fitting(
        self, X: Any, sample_weight: Any, *, at_once: bool = False
    ) -> Iterator[tuple[Loaded, Seeder, Origin]]:
        """Check everything for a new fit, and undo that fit if the block raises.

        With ``at_once``, all the rows will be labelled by all the centres.
        """
        rules.check_parameters(self, self._rules)
        origin = origin_of(X := as_source(dense(X, self) if is_sparse(X) else X))
        backend = select_backend(self.device, origin.gpu)
        stage = Stage(f"{type(self).__name__}.fit", quiet=bool(self.verbose))
        with unchanged_on_failure(self), backend.scope(X), stage:
            X = check_rows(self, X, origin, reset=True)
            check_enough_rows(len(X), self.n_clusters)
            self._fitted_metric = self.metric
            forget(self, "_fitted_sparse", "_delegate", "_weight_exponent")
            self._fitted_device = self.device_ = backend.name
            dtype, metric, owner = working_dtype(X), Metric(self.metric), type(self).__name__
            seeder, count = self._seeder(origin), int(self.n_clusters) if at_once else None
            weighing = Weighing.of(check_weights(sample_weight, len(X)), int(self.n_clusters))
            arguments = weighing, dtype, metric, self.precision, owner, count
            yield load_dataset(backend, X, *arguments), seeder, origin

    def _seeder(self, origin: Origin) -> Seeder:
        init = self.init
        if isinstance(init, str):
            return _SEEDERS[init]
        init = on_host(init)  # Later, this would wait for the work on the rows.

        def given(data: Dataset, count: int, random_state: np.random.RandomState) -> np.ndarray:
            if not callable(init):
                return check_start(init, data, count)
            rows = deliver_rows(data, origin)
            # The function may use its array again for the next start.
            return check_start(init(rows, count, random_state=random_state), data, count).copy()

        return given

    def _count_runs(self, if_random: int) -> int:
        """Resolve ``n_init``."""
        is_named = isinstance(self.init, str)
        is_array = not is_named and not callable(self.init)
        if self.n_init == "auto":
            return 1 if is_array or (is_named and self.init == "k-means++") else if_random
        if is_array and self.n_init != 1:
            warnings.warn(
                "Explicit initial center position passed: performing only one init in "
                f"{type(self).__name__} instead of n_init={self.n_init}.",
                RuntimeWarning,
                stacklevel=4,
            )
            return 1
        return int(self.n_init)

    @contextmanager
    def _querying(self, X: Any) -> Iterator[_Query]:
        """Check rows against the fitted model, and reword what the backend refuses in them."""
        if not hasattr(self, "cluster_centers_"):
            check_is_fitted(self, "cluster_centers_")
        if self.precision is not None:
            rules.check_parameters(self, {"precision": self._rules["precision"]})
        origin = origin_of(X := as_source(X))
        backend = self._fitted_backend(origin)
        metric = Metric(self._fitted_metric or self.metric)
        with backend.scope(X):
            centres = check_centres(self.cluster_centers_, "cluster_centers_")
            X = self._check_query(X, origin, centres.shape[1])
            centres = centres.astype(working_dtype(X, centres), copy=False)
            try:
                yield _Query(backend, origin, X, centres, metric, resolve_precision(self.precision))
            except BadValueError as error:
                raise reworded(error, type(self).__name__, centres.dtype, metric, X=X) from None

    def _fitted_backend(self, origin: Origin) -> Backend:
        if self._fitted_sparse:
            return select_backend("cpu")
        if self._fitted_device is not None:
            return select_backend(self._fitted_device)
        rules.check_parameters(self, self._rules)
        backend = select_backend(self.device, origin.gpu)
        self._fitted_device = self.device_ = backend.name
        return backend

    def _check_query(self, X: Any, origin: Origin, width: int) -> Any:
        if hasattr(self, "n_features_in_"):
            X = check_rows(self, X, origin, reset=False)
        elif isinstance(X, Source):  # The centres were assigned, and never fitted.
            X.metric = self.metric
        else:
            X = check_matrix(given := as_rows(X), origin, self)
            refuse_rounded(find_rounded(given, X), self.metric)
        if X.shape[1] != width:
            raise ValueError(f"X has {X.shape[1]} features, but cluster_centers_ has {width}.")
        return X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.metric == "cosine" or not getattr(self, "balanced", False)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"init": on_host(self.init)}
