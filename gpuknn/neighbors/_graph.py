"""The exact neighbour graphs of some rows, in one call."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator

from .._core.base import parameters as rules
from ._exact import BaseExact, _rows_of
from ._unsupervised import NearestNeighbors

_MODE = rules.one_of(["connectivity", "distance"])


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    precision: str | None = None,
    device: str = "auto",
) -> Any:
    """Compute the graph from each row to its exact nearest neighbours.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features), or NearestNeighbors
        The rows, on the host or on a GPU, or an estimator that has fitted them with this metric.
        One of gpuknn's searches them itself, on its own device.
    n_neighbors : int
        The edges of a row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether an edge holds 1 or its distance.
    include_self : bool or "auto", default=False
        Whether a row is one of its own neighbours. With ``"auto"`` it is under ``"connectivity"``.
    metric, p, metric_params, n_jobs, precision, device
        As for `NearestNeighbors`.

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)
        On the host, with each row's entries in order of distance.

    Examples
    --------
    >>> from gpuknn import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [3]], 1, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """
    owner = "kneighbors_graph"
    rules.check_parameter(owner, "n_neighbors", n_neighbors, rules.int_from(1))
    model = NearestNeighbors(n_neighbors, n_jobs=n_jobs, precision=precision, device=device)
    measure = {"metric": metric, "p": p, "metric_params": metric_params}
    model, queries = _fitted(owner, model, X, measure, mode, include_self)
    if queries is not None and model is not X:
        graph = model._graph_by_symmetry(int(n_neighbors), mode)
        if graph is not None:
            return graph
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    device: str = "auto",
) -> Any:
    """Compute the graph from each row to exactly those within a radius.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features), or NearestNeighbors
        The rows, as for `kneighbors_graph`.
    radius : float
        The greatest distance of an edge.
    mode, include_self
        As for `kneighbors_graph`.
    metric, p, metric_params, n_jobs, device
        As for `NearestNeighbors`.

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)
        On the host.

    Examples
    --------
    >>> from gpuknn import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [3]], 1.5).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 0., 0.]])
    """
    owner = "radius_neighbors_graph"
    rules.check_parameter(owner, "radius", radius, rules.NOT_NEGATIVE)
    model = NearestNeighbors(radius=radius, n_jobs=n_jobs, device=device)
    measure = {"metric": metric, "p": p, "metric_params": metric_params}
    model, queries = _fitted(owner, model, X, measure, mode, include_self)
    return model.radius_neighbors_graph(queries, radius, mode)


def _fitted(
    owner: str, blank: NearestNeighbors, X: Any, measure: dict[str, Any], mode: str, with_self: Any
) -> tuple[Any, Any]:
    """Return an estimator that has fitted the rows, and the queries that give their graph."""
    rules.check_parameter(owner, "mode", mode, _MODE)
    rules.check_parameter(owner, "include_self", with_self, rules.BOOL, rules.AUTO)
    for name, value in measure.items():
        rules.check_parameter(owner, name, value, *blank._rules[name])
        own = getattr(X, name, value) if isinstance(X, BaseEstimator) else value
        if own is not value and own != value:
            raise ValueError(
                f"Got {value} for {name}, while the estimator has {own} for the same parameter."
            )
    is_ours = isinstance(X, BaseExact) and hasattr(X, owner) and hasattr(X, "n_samples_fit_")
    model = X if is_ours else blank.set_params(**measure).fit(X)
    if not (mode == "connectivity" if with_self == "auto" else with_self):
        return model, None
    return model, _rows_of(X)
