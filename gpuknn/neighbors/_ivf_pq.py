"""Approximate neighbours from lists of product codes."""

from __future__ import annotations

import math
import operator
from typing import ClassVar

import numpy as np

from .._core.base import parameters as rules
from .._core.files.schema import Integer, Let
from .._engines.codes import Layout, usual_parts
from .._engines.index import Setting, Tunable, setting_at
from .._engines.ivf import BLUR, Store, min_candidates
from ._codes_only import CodesOnlyMixin
from ._fitted_lists import FittedLists
from ._index import Rules
from ._ivf import BaseIVF
from ._schemas import index_schema

_USUAL_RATIO = 4
_MIN_USUAL_CANDIDATES = 32
_MAX_RATIO = 64
_MAX_CANDIDATES = 4096
"""Calibration stops at the larger of these two: codes that need more are too coarse to use."""
_CANDIDATE_COST = {"device": 100.0, "host": 1000.0}
"""About how many rows can be scanned in the time that it takes to fetch and measure a vector."""


class IVFPQIndex(CodesOnlyMixin):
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

    Examples
    --------
    >>> from gpuknn import IVFPQIndex
    >>> index = IVFPQIndex(n_neighbors=2, random_state=0).fit([[0, 0], [3, 4], [9, 9]])
    >>> index.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _recall_parameters = operator.attrgetter("target_recall", "n_probes", "refine_ratio")
    _rules: ClassVar[Rules] = BaseIVF._rules | {
        "pq_dim": (rules.int_from(1), rules.AUTO),
        "pq_bits": (rules.int_between(4, 8),),
        "store_vectors": (rules.one_of(["device", "host"]), rules.NONE),
    }
    _search_rules: ClassVar[Rules] = BaseIVF._search_rules | {
        "refine_ratio": (rules.AUTO, rules.NONE, rules.float_from(1.0))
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

    @property
    def store_vectors_(self) -> Store:
        """Where the rows themselves are kept."""
        return self._fitted.store

    @property
    def refine_ratio_(self) -> float | None:
        """The candidates for each neighbour in a query for ``n_neighbors``."""
        n_rows = self._fitted.n_slots
        k = min(self.n_neighbors, n_rows)
        candidates = self._candidates(k, setting_at(self._schedule, k))
        return None if candidates is None else min(candidates, n_rows) / k

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._check_refinable(self.store_vectors)

    def _check_search_parameters(self) -> None:
        super()._check_search_parameters()
        self._check_refinable(self._fitted.store)

    def _check_refinable(self, store: Store) -> None:
        if store is None and self.refine_ratio not in ("auto", None):
            raise ValueError(
                f"refine_ratio={self.refine_ratio} needs the rows to measure candidates against, "
                "and store_vectors=None keeps only their codes. Set refine_ratio=None, or fit with "
                "store_vectors='device' or 'host'."
            )

    def _wanted_store(self) -> Store:
        return self.store_vectors

    def _layout(self, n_lists: int, width: int) -> Layout:
        parts = usual_parts(width) if self.pq_dim == "auto" else min(int(self.pq_dim), width)
        return Layout(n_lists, parts, int(self.pq_bits))

    def _larger_layout(self) -> Layout | None:
        """Parts of two features or of one need no padding."""
        parts, width = self.pq_dim_, self.n_features_in_
        if self.pq_dim != "auto" or parts == width:
            return None
        half = -(-width // 2)
        return Layout(self.n_lists_, half if parts < half else width, int(self.pq_bits))

    def _blur(self) -> float:
        return BLUR if self.refine_ratio == "auto" else 0.0

    def _tunables(self, k: int) -> dict[str, Tunable]:
        tunables, store = super()._tunables(k), self._fitted.store
        if self.refine_ratio == "auto" and store is not None:
            maximum = min(max(_MAX_RATIO * k, _MAX_CANDIDATES), self._fitted.n_slots)
            minimum = min(min_candidates(k), maximum)
            # Too few probes lose the farthest neighbours, but too few candidates lose any of them,
            # even a query's own row.
            tunables["n_candidates"] = Tunable(
                minimum, maximum, _CANDIDATE_COST[store], generous=True
            )
        return tunables

    def _candidates(self, k: int, tuned: Setting) -> int | None:
        ratio = self.refine_ratio
        if ratio is None or self._fitted.store is None:
            return None
        if not isinstance(ratio, str):
            return math.ceil(min(float(ratio), self.n_samples_fit_) * k - 1e-9)
        if self.n_probes == "auto" and "n_candidates" in tuned:
            return max(k, tuned["n_candidates"])
        return max(_USUAL_RATIO * k, _MIN_USUAL_CANDIDATES, tuned.get("n_candidates", 0))

    def _advice(self) -> str:
        if self.n_probes != "auto":
            return super()._advice()
        if self._fitted.store is None:
            return "Raise pq_dim or pq_bits, or keep the rows to re-rank with store_vectors='host'."
        if self.refine_ratio == "auto":
            return "Raise pq_dim or pq_bits, or use IVFFlatIndex."
        return "Raise refine_ratio, or set it to 'auto'."
