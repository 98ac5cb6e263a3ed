"""k-means on one batch of rows at a time."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.cluster import MiniBatchKMeans as ScikitMiniBatchKMeans
from sklearn.utils import check_random_state

from .._core.base import parameters as rules
from .._core.files.schema import Array, Instance, Integer
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import Origin
from .._core.rows.validation import dense, forget, unchanged_on_failure
from .._engines.kmeans import (
    Batch,
    Learner,
    RunningMeans,
    absolute_tolerance,
    as_batch,
    best_start,
    learn_from_batches,
    seed_from_sample,
    unrounded,
)
from . import _sparse
from ._base import BaseKMeans
from ._inputs import Loaded, check_start, load_dataset
from ._weights import Weighing, check_weights


class MiniBatchKMeans(BaseKMeans, ScikitMiniBatchKMeans):
    """k-means that learns from small batches of rows, which may arrive one after another.

    On a GPU, `KMeans` suits rows that fit in its memory better. `partial_fit` is for the rest.

    Parameters
    ----------
    n_clusters : int, default=8
        How many clusters to form.
    init : {"k-means++", "random"}, callable or array-like, default="k-means++"
        The start, as for `KMeans`, from a sample of ``init_size`` rows.
    max_iter : int, default=100
        The batches of `fit` hold at most this many times as many rows as the data.
    batch_size : int, default=1024
        How many rows `fit` draws for each step.
    verbose : int, default=0
        Whether to print each step's inertia.
    compute_labels : bool, default=True
        Whether to label all the rows, and measure their inertia, at the end.
    random_state : int, RandomState instance or None, default=None
        The source of the draws. The same seed, input and device give the same bits.
    tol : float, default=0.0
        Unless it is 0, `fit` ends when the squared moves of the centres in one step sum to at most
        ``tol`` times the mean variance of a feature: the weighted one, if that is under half.
    max_no_improvement : int or None, default=10
        `fit` ends when this many steps in a row have not lowered the smoothed inertia.
    init_size : int, default=None
        The size of the sample for ``init``; by default three batches, or three rows for each
        cluster if that leaves fewer rows than clusters.
    n_init : "auto" or int, default="auto"
        How many starts `fit` compares on a sample; only the best is run. ``"auto"`` is 3 for a
        random or callable ``init``, and otherwise 1.
    reassignment_ratio : float, default=0.01
        A centre that has attracted less than this share of the heaviest one's weight moves to a
        random row.
    metric : {"euclidean", "cosine"}, default="euclidean"
        ``"cosine"`` is spherical k-means: only a row's direction counts, and centres have length 1.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`, which starts as ``"exact"``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where the first fit put it.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        Of the same library, and on the same device, as the rows last fitted. It may be replaced.
    labels_ : int32 array of shape (n_samples,)
        What `predict` returns for the rows last fitted; only with ``compute_labels``.
    inertia_ : float
        Their weighted cost, as for `KMeans`. Without ``compute_labels``, `fit` estimates it from
        the last batches.
    n_iter_ : int
        How many times as many rows as the data `fit` drew, rounded up.
    n_steps_ : int
        The number of batches so far.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.

    Examples
    --------
    >>> from gpuknn import MiniBatchKMeans
    >>> model = MiniBatchKMeans(2, init=[[0, 0], [9, 9]])
    >>> model.partial_fit([[0, 1], [9, 8]]).partial_fit([[0, 2], [7, 8]]).cluster_centers_
    array([[0. , 1.5],
           [8. , 8. ]])
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **BaseKMeans._rules,
        "batch_size": (rules.int_from(1),),
        "compute_labels": (rules.BOOL,),
        "max_no_improvement": (rules.int_from(0), rules.NONE),
        "init_size": (rules.int_from(1), rules.NONE),
        "reassignment_ratio": (rules.FINITE_NOT_NEGATIVE,),
    }
    _schema = BaseKMeans._schema | {
        "n_steps_": Integer(1, when="n_features_in_", optional=True),
        "batch_size": Integer(1, attr="_batch_size", when="n_steps_"),
        "rows_since_reassignment": Integer(0, attr="_rows_since_reassignment", when="n_steps_"),
        "generator": Instance(np.random.RandomState, attr="_random_state", when="n_steps_"),
        "counts": Array([np.float64], (None,), minimum=0, attr="_counts", when="n_steps_"),
        "means": Array([np.float64], (None, None), attr="_means", optional=True),
        "weight_exponent": Integer(-1074, 1024, attr="_weight_exponent", optional=True),
        "delegate": Instance(ScikitMiniBatchKMeans, attr="_delegate", optional=True),
    }

    _delegate: Any
    """After a start on sparse rows, scikit-learn's estimator, which `partial_fit` continues."""
    _means: np.ndarray | None = None
    """What ``cluster_centers_`` is rounded from. Without it, the centres are taken as they are."""
    _weight_exponent = 0
    """The weights that the centres have attracted are in units of 2 to this power."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        metric: str = "euclidean",
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.precision = precision
        self.device = device

    def fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Find the centres from random batches of the rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU, or a source of them. They all go to the device if they
            fit. Sparse rows are left to scikit-learn, on the CPU, or made dense under
            ``metric="cosine"``.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            How likely each row is to be drawn. No weight may be negative.

        Returns
        -------
        self : MiniBatchKMeans
        """
        if self._is_delegated(X):
            self._delegate = self._fit_sparse(ScikitMiniBatchKMeans, "fit", X, sample_weight)
            return self
        with self._fitting(X, sample_weight) as (rows, seeder, origin):
            data = rows.data
            learner = self._begin(len(data))
            size, n_starts = self._sample_size(len(data)), self._count_runs(if_random=3)
            count = int(self.n_clusters)
            start = best_start(data, count, size, seeder, n_starts, learner, self.init)
            max_steps = int(self.max_iter) * len(data) // learner.batch_size
            tolerance = absolute_tolerance(data, self.tol)
            means, self.n_steps_, cost = learn_from_batches(
                data, start, learner, max_steps, tolerance, self.max_no_improvement
            )
            self.n_iter_ = math.ceil(self.n_steps_ * learner.batch_size / len(data))
            self._record(means, rows, as_batch(data, count), origin)
            if not self.compute_labels:
                total = len(data) if data.weights is None else float(data.weights.sum())
                self.inertia_ = rows.weighing.total(cost * total)
        return self

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Move the centres towards one more batch. The first also gives the start.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU. The first batch needs at least ``n_clusters``.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts. No weight may be negative, and a row of weight 0 only gets a
            label.

        Returns
        -------
        self : MiniBatchKMeans
        """
        if self._fitted_sparse:
            model = _sparse.resumed_model(self, self._delegate)
            with unchanged_on_failure(self):
                _sparse.run(self, model, "partial_fit", X, sample_weight)
            self._delegate = model
            return self
        if is_sparse(X):
            if hasattr(self, "cluster_centers_") or not self._is_delegated(X):
                return self.partial_fit(dense(X, self), None, sample_weight)
            kind = ScikitMiniBatchKMeans
            self._delegate = self._fit_sparse(kind, "partial_fit", X, sample_weight)
            return self
        if hasattr(self, "n_steps_"):
            return self._continue(X, sample_weight)
        with self._fitting(X, sample_weight) as (rows, seeder, origin):
            data, exponent = rows.data, rows.weighing.exponent
            learner, count = self._begin(len(data)), int(self.n_clusters)
            self._count_runs(if_random=1)  # only for its warning
            if hasattr(self, "cluster_centers_"):
                start = check_start(self.cluster_centers_, data, count)
            else:
                size = self._sample_size(len(data))
                start = seed_from_sample(data, count, size, seeder, learner.random_state)
            means, batch = RunningMeans.starting_at(start, exponent), as_batch(data, count)
            self._record(learner.learn(means, data, batch, exponent), rows, batch, origin)
            self.n_steps_ = 1
        return self

    def _continue(self, X: Any, sample_weight: Any | None) -> Self:
        rules.check_parameters(self, self._rules)
        with (
            unchanged_on_failure(self),
            self._querying(X) as (backend, origin, X, centres, metric, precision),
        ):
            owner, weighing = type(self).__name__, Weighing.of(check_weights(sample_weight, len(X)))
            arguments = weighing, centres.dtype, metric, precision, owner
            rows = load_dataset(backend, X, *arguments, lazy=True)
            if len(centres) != len(self._counts):
                raise ValueError(
                    f"cluster_centers_ has {len(centres)} rows, but {len(self._counts)} were "
                    "fitted. Call fit, or start a new model from them with init."
                )
            means = RunningMeans(
                unrounded(centres, self._means, spherical=rows.data.is_spherical),
                self._counts,
                self._weight_exponent,
                self._rows_since_reassignment,
            )
            batch = as_batch(rows.data, len(centres))
            means = self._learner().learn(means, rows.data, batch, weighing.exponent)
            self._record(means, rows, batch, origin)
            self.n_steps_ += 1
        return self

    def _begin(self, n_samples: int) -> Learner:
        self._batch_size = min(int(self.batch_size), n_samples)
        self._random_state: np.random.RandomState = check_random_state(self.random_state)
        return self._learner()

    def _learner(self) -> Learner:
        ratio, verbose = self.reassignment_ratio, bool(self.verbose)
        return Learner(self._batch_size, ratio, self._random_state, verbose)

    def _sample_size(self, n_samples: int) -> int:
        """Resolve ``init_size``."""
        size = 3 * self._batch_size if self.init_size is None else int(self.init_size)
        if size >= self.n_clusters:
            return min(size, n_samples)
        if self.init_size is not None:
            warnings.warn(
                f"init_size={size} should be larger than n_clusters={self.n_clusters}. Setting it "
                "to min(3*n_clusters, n_samples)",
                RuntimeWarning,
                stacklevel=4,
            )
        return min(3 * int(self.n_clusters), n_samples)

    def _record(self, means: RunningMeans, rows: Loaded, batch: Batch, origin: Origin) -> None:
        centres = rows.data.as_centres(means.points)
        if np.may_share_memory(centres, means.points):
            centres = centres.copy()
        self.cluster_centers_ = origin.deliver(centres)
        self._means, self._weight_exponent = means.points, means.exponent
        self._counts: np.ndarray = means.weights
        self._rows_since_reassignment: int = means.rows_since_reassignment
        if self.compute_labels:
            labels, inertia = batch.label(centres)
            self.labels_ = rows.labels(centres, labels, origin)
            self.inertia_ = rows.weighing.total(inertia)
        else:  # Those of earlier centres would mislead.
            forget(self, "labels_", "inertia_")
