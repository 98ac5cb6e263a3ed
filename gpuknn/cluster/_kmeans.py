"""k-means on all the rows at once."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.cluster import KMeans as ScikitKMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from .._core.base import parameters as rules
from .._core.rows.interchange import on_host
from .._engines.kmeans import (
    absolute_tolerance,
    balanced_kmeans,
    best_of,
    count_occupied,
    run_lloyd,
)
from ._base import BaseKMeans


class KMeans(BaseKMeans, ScikitKMeans):
    """k-means clustering by Lloyd's algorithm, with exact labels.

    Each row's label is the centre that direct subtraction in the input's precision finds nearest,
    whatever the offset or scale of the data.

    Parameters
    ----------
    n_clusters : int, default=8
        How many clusters to form. There must be at least as many rows.
    init : {"k-means++", "random"}, callable or array-like, default="k-means++"
        The start: greedy k-means++, distinct rows drawn by weight, an array of shape
        (n_clusters, n_features) on the host or on a GPU, or a function
        ``init(X, n_clusters, random_state)`` that returns one.
    n_init : "auto" or int, default="auto"
        How many runs to make; the lowest inertia wins. ``"auto"`` is 10 for a random or callable
        ``init``, and otherwise 1.
    max_iter : int, default=300
        The maximum number of steps in a run.
    tol : float, default=1e-4
        A run ends when no label changes, or when the squared moves of the centres sum to at most
        ``tol`` times the mean variance of a feature: the weighted one, if that is under half.
    verbose : int, default=0
        Whether to print each step's inertia, which takes an extra pass over the rows.
    random_state : int, RandomState instance or None, default=None
        The source of the draws. The same seed, input and device give the same bits.
    copy_x : bool, default=True
        Changes nothing: the input is never modified.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Changes nothing.
    balanced : bool, default=False
        Whether to even out the clusters' weights, at some cost in inertia, by moving the centres
        of light clusters into heavy ones. Each row still belongs to its nearest centre.
    metric : {"euclidean", "cosine"}, default="euclidean"
        ``"cosine"`` is spherical k-means: only a row's direction counts, and centres have length 1.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        By default, the one from `set_config`, which starts as ``"exact"``.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where ``fit`` put it.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        Of the same library, and on the same device, as the fitted rows. It may be replaced.
    labels_ : int32 array of shape (n_samples,)
        What `predict` returns for the fitted rows.
    inertia_ : float
        The weighted sum of the squared Euclidean distances, or of the cosine distances, from the
        rows to their centres.
    n_iter_ : int
        The number of steps in the best run.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.

    Examples
    --------
    >>> from gpuknn import KMeans
    >>> model = KMeans(2, random_state=0).fit([[0, 0], [0, 1], [9, 9], [9, 8]])
    >>> model.cluster_centers_
    array([[9. , 8.5],
           [0. , 0.5]])
    >>> model.predict([[1, 1], [7, 7]])
    array([1, 0], dtype=int32)
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **BaseKMeans._rules,
        "copy_x": (rules.BOOL,),
        "algorithm": (rules.one_of(["lloyd", "elkan"]),),
        "balanced": (rules.BOOL,),
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        balanced: bool = False,
        metric: str = "euclidean",
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.balanced = balanced
        self.metric = metric
        self.precision = precision
        self.device = device

    def fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Find the centres.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Rows on the host or on a GPU, or a source of them. C-ordered float32 or float64 rows
            that are already on the device are not copied. Sparse rows are left to scikit-learn, on
            the CPU, or made dense under ``metric="cosine"``.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts. No weight may be negative, and a row of weight 0 only gets a
            label.

        Returns
        -------
        self : KMeans
        """
        if self._is_delegated(X):
            self._fit_sparse(ScikitKMeans, "fit", X, sample_weight)
            return self
        with self._fitting(X, sample_weight, at_once=not self.balanced) as (rows, seeder, origin):
            data = rows.data
            self._warn_of_lone_elkan()
            count, verbose = int(self.n_clusters), bool(self.verbose)
            is_drawn = isinstance(self.init, str)
            # Seeding a generator takes as long as a step on a GPU, so an unused one is not seeded.
            uses_seed = is_drawn or callable(self.init) or self.balanced
            random_state = check_random_state(self.random_state if uses_seed else None)
            tolerance = absolute_tolerance(data, self.tol)

            def run() -> int:
                if self.balanced:
                    return balanced_kmeans(
                        data,
                        count,
                        random_state,
                        seeder=seeder,
                        hierarchical=is_drawn,
                        max_iter=self.max_iter,
                        tolerance=tolerance,
                        verbose=verbose,
                    )
                start = seeder(data, count, random_state)
                return run_lloyd(data, start, self.max_iter, tolerance, verbose)

            best = best_of(data, self._count_runs(if_random=10), run)
            self.cluster_centers_ = origin.deliver(best.centres)
            self.labels_ = rows.labels(best.centres, best.labels, origin)
            n_occupied = count_occupied(data, best)
            if n_occupied < count and rows.weighing.numbers is not None:
                n_occupied = len(np.unique(on_host(self.labels_)))
            self._warn_of_empty_clusters(n_occupied)
            self.inertia_ = rows.weighing.total(best.inertia)
            self.n_iter_ = best.n_iter
        return self

    def _warn_of_lone_elkan(self) -> None:
        if self.algorithm == "elkan" and self.n_clusters == 1:
            warnings.warn(
                "algorithm='elkan' doesn't make sense for a single cluster. Using 'lloyd' instead.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _warn_of_empty_clusters(self, n_occupied: int) -> None:
        if n_occupied < self.n_clusters:
            warnings.warn(
                f"Number of distinct clusters ({n_occupied}) found smaller than n_clusters "
                f"({self.n_clusters}). Possibly due to duplicate points in X.",
                ConvergenceWarning,
                stacklevel=4,
            )
