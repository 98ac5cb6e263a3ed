"""Clusters of rows that are dense at any scale."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.cluster import HDBSCAN as ScikitHDBSCAN

from .._core.base import parameters as rules
from .._core.files.schema import Array, Record, Schema
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.validation import forget
from .._engines.density import Selection, flat_clusters, linkage_of, with_outliers
from ._density import BaseDensity
from ._linkers import GpuLinker, HostLinker, Linker

_INFINITE, _MISSING = -2, -3
_CENTRES = "centroids_", "medoids_"
_RESULTS = "labels_", "probabilities_", *_CENTRES


def _column(name: str, dtype: type, **limits: Any) -> Array:
    size = (lambda s: len(s.labels_) - 1,)
    return Array([dtype], size, get=lambda merges: np.ascontiguousarray(merges[name]), **limits)


_MERGES: Schema = {
    "left": _column("left_node", np.int64, below=lambda s: 2 * len(s.labels_) - 1),
    "right": _column("right_node", np.int64, below=lambda s: 2 * len(s.labels_) - 1),
    "heights": _column("value", np.float64, finite=False),
    "sizes": _column("cluster_size", np.int64, minimum=2),
}


class HDBSCAN(BaseDensity, ScikitHDBSCAN):
    """Hierarchical density-based clustering, from the exact minimum spanning tree.

    On a GPU, distances are computed in float64. A row that joins two clusters at the same distance
    may go to either, as it may in scikit-learn. On the CPU, scikit-learn builds the hierarchy.

    Parameters
    ----------
    min_cluster_size : int, default=5
        Smaller groups are noise, or part of a larger cluster.
    min_samples : int, default=None
        A row's core distance reaches so many rows, itself included. By default,
        ``min_cluster_size``.
    cluster_selection_epsilon : float, default=0.0
        Clusters that are nearer than this stay together.
    max_cluster_size : int, default=None
        ``"eom"`` chooses no larger cluster.
    metric : str or callable, default="euclidean"
        One of scikit-learn's. Those that `pairwise_distances` has no kernel for are left to it.
    metric_params : dict, default=None
        Any but ``p`` leave the work to scikit-learn.
    alpha : float, default=1.0
        Distances are divided by this. As in scikit-learn, core distances are too under ``"brute"``,
        and under a metric that its trees lack.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        For scikit-learn.
    leaf_size : int, default=40
        For scikit-learn.
    n_jobs : int, default=None
        For scikit-learn.
    cluster_selection_method : {"eom", "leaf"}, default="eom"
        The clusters that persist longest, by excess of mass, or the finest ones.
    allow_single_cluster : bool, default=False
        Whether all the rows together may be chosen.
    store_centers : {"centroid", "medoid", "both"}, default=None
        Which centres to compute.
    copy : bool, default=True
        Without it, scikit-learn may overwrite precomputed distances.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`: by default a usable GPU, or else the CPU.

    Attributes
    ----------
    labels_ : array of shape (n_samples,)
        Each row's cluster: -1 for noise, -2 if it holds infinity, and -3 if it holds NaN. Like the
        next three, it is of the same library, and on the same device, as the fitted rows.
    probabilities_ : array of shape (n_samples,)
        How long each row stays in its cluster, as a share of that cluster's life.
    centroids_ : array of shape (n_clusters, n_features)
        If asked for, each cluster's mean, weighted by those.
    medoids_ : array of shape (n_clusters, n_features)
        If asked for, the row of each with the least weighted sum of distances to the others.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.

    Examples
    --------
    >>> from gpuknn import HDBSCAN
    >>> HDBSCAN(2).fit_predict([[0, 0], [0, 1], [0, 3], [9, 9], [9, 8], [40, 0]])
    array([ 0,  0,  0,  1,  1, -1])
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "min_cluster_size": (rules.int_from(2),),
        "min_samples": (rules.NONE, rules.int_from(1)),
        "cluster_selection_epsilon": (rules.FINITE_NOT_NEGATIVE,),
        "max_cluster_size": (rules.NONE, rules.int_from(1)),
        "alpha": (rules.FINITE_POSITIVE,),
        "cluster_selection_method": (rules.one_of(["eom", "leaf"]),),
        "allow_single_cluster": (rules.BOOL,),
        "store_centers": (rules.NONE, rules.one_of(["centroid", "medoid", "both"])),
        "copy": (rules.BOOL, rules.one_of(["warn"])),
        **BaseDensity._rules,
    }
    _schema = BaseDensity._schema | {
        "labels_": Array([np.int64], (None,), _MISSING, nonempty=True),
        "probabilities_": Array([np.float64], (lambda s: len(s.labels_),), finite=False),
        **dict.fromkeys(_CENTRES, Array([np.float64], (None, "n_features_in_"), optional=True)),
        "merges": Record(linkage_of, _MERGES, attr="_single_linkage_tree_"),
    }

    labels_: Any
    probabilities_: Any
    _single_linkage_tree_: np.ndarray

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool = True,
        *,
        device: str = "auto",
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy
        self.device = device

    def fit(self, X: Any, y: object = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU. Sparse rows and precomputed distances are left to
            scikit-learn.
        y : None
            Ignored.

        Returns
        -------
        self : HDBSCAN
        """
        with self._fitting(X) as job:
            forget(self, *_CENTRES)
            rows = HostLinker.of(self, X) if job is None else GpuLinker(self, job)
            if (sums := rows.sums_unless_finite()) is None:
                self._fit_finite(rows)
            else:
                self._fit_with_outliers(rows, sums)
            origin = origin_of(X) if job is None else job.origin
            for name in vars(self).keys() & _RESULTS:
                setattr(self, name, origin.deliver(getattr(self, name)))
        return self

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Any:
        """Cut the hierarchy at one distance, which gives DBSCAN's clusters without border rows.

        Parameters
        ----------
        cut_distance : float
            Rows are together if their mutual reachability is under this.
        min_cluster_size : int, default=5
            Smaller clusters are noise.

        Returns
        -------
        labels : array of shape (n_samples,)
            As ``labels_``.
        """
        here = copy.copy(self)
        here.labels_ = on_host(self.labels_)
        labels = ScikitHDBSCAN.dbscan_clustering(here, cut_distance, min_cluster_size)
        return origin_of(self.labels_).deliver(labels)

    def _fit_with_outliers(self, rows: Linker, sums: np.ndarray) -> None:
        is_finite = np.isfinite(sums)
        self._fit_finite(rows.only(np.flatnonzero(is_finite)))
        labels = np.where(np.isnan(sums), _MISSING, _INFINITE)
        strengths = np.where(labels == _MISSING, np.nan, 0)
        labels[is_finite], strengths[is_finite] = self.labels_, self.probabilities_
        self.labels_, self.probabilities_ = labels, strengths
        self._single_linkage_tree_ = with_outliers(self._single_linkage_tree_, is_finite)

    def _fit_finite(self, rows: Linker) -> None:
        count, min_samples = rows.size, int(self.min_samples or self.min_cluster_size)
        if count == 1:
            raise ValueError("n_samples=1 while HDBSCAN requires more than one sample")
        if min_samples > count:
            raise ValueError(
                f"min_samples ({min_samples}) must be at most the number of samples in X ({count})"
            )
        self._single_linkage_tree_ = rows.link(min_samples)
        selection = Selection(
            int(self.min_cluster_size),
            self.max_cluster_size,
            self.cluster_selection_method,
            float(self.cluster_selection_epsilon),
            bool(self.allow_single_cluster),
        )
        self.labels_, self.probabilities_ = flat_clusters(self._single_linkage_tree_, selection)
        if self.store_centers:
            self._find_centres(rows)

    def _find_centres(self, rows: Linker) -> None:
        matrix, strengths = rows.on_host(), self.probabilities_
        ends = np.bincount(self.labels_ + 1).cumsum()
        clusters = np.split(np.argsort(self.labels_, kind="stable"), ends[:-1])[1:]
        if self.store_centers != "medoid":
            self.centroids_ = np.empty((len(clusters), matrix.shape[1]))
            for centroid, at in zip(self.centroids_, clusters, strict=True):
                centroid[:] = strengths[at] @ matrix[at] / strengths[at].sum()
        if self.store_centers != "centroid":
            medoids: Any = matrix[[rows.medoid(at, strengths[at]) for at in clusters]].astype(
                np.float64
            )
            self.medoids_ = medoids.toarray() if issparse(medoids) else medoids
