"""Clusters of rows that are dense at one scale."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.cluster import DBSCAN as ScikitDBSCAN

from .._core.base import parameters as rules
from .._core.base.metrics import warn_if_p_is_ignored
from .._core.files.schema import Array, Field
from .._core.rows.columns import is_sparse
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.validation import for_scikit_learn, naming_rows
from .._engines.density import dbscan
from ._density import BaseDensity, Job
from ._inputs import deliver
from ._weights import check_weights


class DBSCAN(BaseDensity, ScikitDBSCAN):
    """Density-based clustering, with scikit-learn's labels and core samples.

    On a GPU, memory grows with the rows and not with the pairs within ``eps``, and distances are
    computed in float64. On the CPU, scikit-learn does the work.

    Parameters
    ----------
    eps : float, default=0.5
        Rows at most this far apart are neighbours.
    min_samples : int, default=5
        A row is a core row if its neighbours, with itself, number or weigh at least this much.
    metric : str or callable, default="euclidean"
        One of scikit-learn's. Those that `pairwise_distances` has no kernel for are left to it.
    metric_params : dict, default=None
        Any but ``p`` leave the work to scikit-learn.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        For scikit-learn.
    leaf_size : int, default=30
        For scikit-learn.
    p : float, default=None
        The power of ``"minkowski"``; by default, 2.
    n_jobs : int, default=None
        For scikit-learn.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.

    Attributes
    ----------
    labels_ : array of shape (n_samples,)
        Each row's cluster, or -1 for noise. Like the next two, it is of the same library, and on
        the same device, as the fitted rows.
    core_sample_indices_ : array of shape (n_core_samples,)
        The numbers of the core rows, in order.
    components_ : array of shape (n_core_samples, n_features)
        A copy of those rows.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.

    Examples
    --------
    >>> from gpuknn import DBSCAN
    >>> DBSCAN(eps=1.5, min_samples=2).fit_predict([[0, 0], [9, 9], [0, 1], [9, 8], [5, 0]])
    array([ 0,  1,  0,  1, -1])
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "eps": (rules.FINITE_POSITIVE,),
        "min_samples": (rules.int_from(1),),
        "p": (rules.NONE, rules.FINITE_NOT_NEGATIVE),
        **BaseDensity._rules,
    }
    _schema = BaseDensity._schema | {
        "labels_": Array([np.int64], (None,), -1),
        "core_sample_indices_": Array([np.int64], (None,), below=lambda s: len(s.labels_)),
        "components_": Field(),
    }

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU. Sparse rows and precomputed distances are left to
            scikit-learn.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts towards ``min_samples``. It may be negative.

        Returns
        -------
        self : DBSCAN
        """
        with self._fitting(X, self.p) as job:
            if job is None:
                self._fit_in_scikit_learn(X, sample_weight)
            else:
                warn_if_p_is_ignored(self.p, self.metric_params, 3)
                self._fit_on_gpu(job, check_weights(sample_weight, len(job.X), any_sign=True))
        return self

    def _fit_in_scikit_learn(self, X: Any, sample_weight: Any) -> None:
        with naming_rows(X=(rows := for_scikit_learn(X, self.metric))):
            ScikitDBSCAN.fit(self, rows, sample_weight=on_host(sample_weight))
        if not is_sparse(X):
            origin = origin_of(X)
            for name in ("labels_", "core_sample_indices_", "components_"):
                setattr(self, name, origin.deliver(getattr(self, name)))

    def _fit_on_gpu(self, job: Job, weights: np.ndarray | None) -> None:
        backend, origin, X, rows, metric = job
        eps = float(self.eps)
        if metric.name == "haversine":
            job, eps = job.on_sphere(), 2 * math.sin(eps / 2) if eps < math.pi else eps
        labels, cores = dbscan(backend, job.rows, job.metric, eps, int(self.min_samples), weights)
        self.labels_ = deliver(backend, labels, origin)
        self.core_sample_indices_ = origin.deliver(cores)
        if isinstance(X, np.ndarray):
            self.components_ = origin.deliver(X.take(cores, axis=0))
        else:
            self.components_ = deliver(backend, backend.take(rows, cores), origin)
