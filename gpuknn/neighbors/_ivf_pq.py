"""Approximate neighbours from lists of product codes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from .._core.base import parameters as rules
from .._core.files.schema import Integer, Let
from .._engines.codes import Layout, usual_parts
from .._engines.ivf import Store
from ._fitted_lists import FittedLists
from ._index import Rules
from ._ivf_coded import CodedIVF
from ._schemas import index_schema


class IVFPQIndex(CodedIVF):
    """Approximate nearest neighbours, from an inverted file of product codes.

    Balanced k-means divides the rows among lists, and each row's offset from its list's centre is
    compressed to ``pq_dim`` short codes. A query estimates its distances to the rows of the nearest
    lists from their codes, and measures the best candidates against the rows themselves.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours `kneighbors` finds by default, and recall is measured for.
    metric : {"euclidean", "sqeuclidean", "cosine", "inner_product"}, default="euclidean"
        ``"inner_product"`` is minus the dot product, so that smaller is nearer.
    n_lists : int or "auto", default="auto"
        How many lists the rows are divided among; by default, the square root of their number.
    n_probes : int or "auto", default="auto"
        How many lists a query scans; more if those hold too few rows. ``"auto"`` gives each query
        as many as ``target_recall`` needs, or an exact search. Changing it needs no refit.
    pq_dim : int or "auto", default="auto"
        How many codes a row has. It need not divide the width. By default a code stands for two
        features, or for four if there are more than 128, or for one if there are fewer than 8.
        With no stored vectors, it stands for fewer if ``target_recall`` needs that.
    pq_bits : int, default=8
        The bits of a code, from 4 to 8.
    refine_ratio : float, "auto" or None, default="auto"
        How many candidates are measured exactly for each neighbour, from 1. None returns the
        estimated distances. ``"auto"`` is calibrated with ``n_probes``; if that is explicit, it is
        at least 4 and 32 candidates; and with no stored vectors it is None. Changing it needs no
        refit.
    store_vectors : {"device", "host"} or None, default="device"
        Where the copy of the rows that candidates are measured against is kept. With ``"host"`` or
        None, the rows need not fit on the GPU.
    target_recall : float, default=0.95
        The share of the true neighbours that ``n_probes="auto"`` finds. Queries unlike the rows get
        at most 0.02 less. Changing it needs no refit.
    mode : {"distance", "connectivity"}, default="distance"
        What an edge of the graph from `transform` holds.
    random_state : int, RandomState instance or None, default=None
        Draws the rows that train and calibrate the index.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The index stays where ``fit`` put it.

    Attributes
    ----------
    n_lists_ : int
        The number of lists, which is at most the number of rows.
    list_sizes_ : array of shape (`n_lists_`,)
        The number of live rows in each list.
    n_probes_ : int
        The lists that a usual query for ``n_neighbors`` probes.
    store_vectors_ : str or None
        Where the rows are kept: ``"host"`` too if they came from there and do not fit on the GPU.
    pq_dim_ : int
        The codes of a row, which are at most as many as its features.
    refine_ratio_ : float or None
        The candidates for each neighbour in a query for ``n_neighbors``.
    recall_ : float or None
        The recall that was measured for the present rows and parameters, if any.
    device_ : str
        ``"cpu"`` or ``"cuda:N"``.
    effective_metric_ : str
        The metric's canonical name.
    effective_metric_params_ : dict
        Empty, as these metrics have no parameters.
    n_features_in_ : int
        The width of the fitted rows.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        The column names, if ``X`` had names that are all strings.
    n_samples_fit_ : int
        The row numbers that `fit` and `add` have handed out.
    n_samples_live_ : int
        How many of those rows have not been removed.
    ids_ : int64 array of shape (`n_samples_fit_`,)
        The id of each row number, or -1 for a removed row. Every access makes a copy.

    Examples
    --------
    >>> from gpuknn import IVFPQIndex
    >>> index = IVFPQIndex(n_neighbors=2, random_state=0).fit([[0, 0], [3, 4], [9, 9]])
    >>> index.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _size_parameters = "pq_dim or pq_bits"
    _rules: ClassVar[Rules] = CodedIVF._rules | {
        "pq_dim": (rules.int_from(1), rules.AUTO),
        "pq_bits": (rules.int_between(4, 8),),
    }
    _schema = index_schema(
        FittedLists, ["n_probes", "n_candidates"], n_lists_=Integer(1), has_codes=Let(True)
    )

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        n_lists: int | str = "auto",
        n_probes: int | str = "auto",
        pq_dim: int | str = "auto",
        pq_bits: int = 8,
        refine_ratio: float | str | None = "auto",
        store_vectors: Store = "device",
        target_recall: float = 0.95,
        mode: str = "distance",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.n_lists = n_lists
        self.n_probes = n_probes
        self.pq_dim = pq_dim
        self.pq_bits = pq_bits
        self.refine_ratio = refine_ratio
        self.store_vectors = store_vectors
        self.target_recall = target_recall
        self.mode = mode
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    @property
    def pq_dim_(self) -> int:
        """The codes of a row."""
        return self._fitted.quantiser.space.parts

    def _layout(self, n_lists: int, width: int, store: Store) -> Layout:
        parts = usual_parts(width) if self.pq_dim == "auto" else min(int(self.pq_dim), width)
        return Layout(n_lists, parts, int(self.pq_bits))

    def _sizes_codes(self) -> bool:
        return self.pq_dim == "auto" and self.pq_dim_ < self.n_features_in_

    def _resized_layout(self, losses: Mapping[int, float]) -> Layout | None:
        """Parts of two features or of one need no padding."""
        if losses[self.pq_dim_] <= 1:
            return None
        half = -(-self.n_features_in_ // 2)
        parts = half if self.pq_dim_ < half else self.n_features_in_
        return Layout(self.n_lists_, parts, int(self.pq_bits))

    def _code_size(self) -> int:
        return self.pq_dim_
