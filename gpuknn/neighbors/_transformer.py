"""The exact neighbour graphs, as steps of a pipeline."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar, Self

from sklearn import neighbors
from sklearn.utils.validation import check_is_fitted

from .._core.base import parameters as rules
from .._core.rows.validation import unchanged_on_failure
from ._base import KNeighborsMixin
from ._drop_in import DropIn
from ._radius import BaseRadius, rules_by_radius


class BaseTransformer(DropIn):
    """An exact estimator whose ``transform`` gives a graph."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **DropIn._rules,
        "n_neighbors": (rules.int_from(1),),
        "mode": (rules.one_of(["distance", "connectivity"]),),
    }

    @abstractmethod
    def transform(self, X: Any) -> Any:
        """Compute the graph from each query to some fitted rows."""

    def fit(self, X: Any, y: object = None) -> Self:
        """Keep a copy of the rows, and prepare it for search.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows, as for `NearestNeighbors`.
        y : None
            Ignored.

        Returns
        -------
        self : object
        """
        if self.metric == "inner_product":
            raise ValueError(
                f"{type(self).__name__} does not take metric='inner_product': estimators that read "
                "the graph need distances that are not negative. Use a graph from "
                "NearestNeighbors, or metric='cosine'."
            )
        with unchanged_on_failure(self):
            self._fit_rows(X)
        return self

    def fit_transform(self, X: Any, y: object = None) -> Any:
        """Fit, with the same arguments as `fit`, and compute the graph of the same rows.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_samples, n_samples)
        """
        with unchanged_on_failure(self):
            return self.fit(X)._transform_fitted(X)

    def _transform_fitted(self, X: Any) -> Any:
        return self.transform(X)

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


class KNeighborsTransformer(BaseTransformer, KNeighborsMixin, neighbors.KNeighborsTransformer):
    """Turn rows into the graph of their exact nearest neighbours.

    Estimators with ``metric="precomputed"``, such as ``TSNE`` and ``Isomap``, read that graph.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds its distance or 1.
    n_neighbors : int, default=5
        How many neighbours each row gets. Under ``"distance"`` it gets one more, since a fitted
        row is its own neighbour.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Changes no result. Combinations with ``metric`` that scikit-learn rejects are rejected.
    leaf_size : int, default=30
        Changes no result.
    p : float, default=2
        The power of the Minkowski metric.
    metric : str or callable, default="minkowski"
        As for `NearestNeighbors`. The default, with ``p=2``, is Euclidean.
    metric_params : dict, default=None
        As for `NearestNeighbors`.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    precision : {"exact", "3xtf32", "tf32"}, default=None
        As for `NearestNeighbors`. By default, the one from `set_config`.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The model stays where ``fit`` put it.

    Attributes
    ----------
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    effective_metric_ : str or callable
        The metric's canonical name.
    effective_metric_params_ : dict
        Its parameters.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [3]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """

    n_neighbors: int

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        precision: str | None = None,
        device: str = "auto",
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.precision = precision
        self.device = device

    def transform(self, X: Any) -> Any:
        """Compute the graph from each query to its nearest fitted rows.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            The queries, on the host or on a GPU.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, `n_samples_fit_`)
            On the host, with each row's entries in order of distance. Zeros are stored.
        """
        check_is_fitted(self)
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def _transform_fitted(self, X: Any) -> Any:
        graph = self._graph_by_symmetry(self.n_neighbors + (self.mode == "distance"), self.mode)
        return self.transform(X) if graph is None else graph


class RadiusNeighborsTransformer(BaseTransformer, BaseRadius, neighbors.RadiusNeighborsTransformer):
    """Turn rows into the graph of exactly those within a radius.

    Estimators with ``metric="precomputed"``, such as ``DBSCAN`` and ``Isomap``, read that graph.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds its distance or 1.
    radius : float, default=1.0
        The greatest distance of an edge.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, device
        As for `NearestNeighbors`.

    Attributes
    ----------
    device_, effective_metric_, effective_metric_params_, n_features_in_, feature_names_in_
        As for `NearestNeighbors`.
    n_samples_fit_ : int
        The number of fitted rows.

    Examples
    --------
    >>> from gpuknn import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2).fit_transform([[0], [1], [3]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 2.],
           [0., 2., 0.]])
    """

    _rules = rules_by_radius(BaseTransformer._rules)
    n_neighbors = precision = None

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.mode = mode
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def transform(self, X: Any) -> Any:
        """Compute the graph from each query to the fitted rows within the radius.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            The queries, on the host or on a GPU.

        Returns
        -------
        graph : SciPy CSR matrix of shape (n_queries, `n_samples_fit_`)
            On the host. Distances are in order within each row, and zeros are stored.
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)
