"""Approximate neighbours from lists of uncompressed rows."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._core.files.schema import Integer, Let
from .._engines.codes import Layout
from .._engines.index import MARGIN, Exam, Measure, Setting, affordable_queries
from .._engines.ivf import Store, min_candidates
from .._engines.ivf.cpu import CpuLists
from ._fitted_lists import FittedLists
from ._ivf import BaseIVF
from ._schemas import index_schema


class IVFFlatIndex(BaseIVF):
    """Approximate nearest neighbours, from an inverted file of the rows themselves.

    Balanced k-means divides the rows among lists, and a query scans only the nearest lists. It can
    miss the neighbours in the others; the distances that it returns are true.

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
    >>> from gpuknn import IVFFlatIndex
    >>> index = IVFFlatIndex(n_neighbors=2, random_state=0).fit([[0, 0], [3, 4], [9, 9]])
    >>> index.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _schema = index_schema(FittedLists, ["n_probes"], n_lists_=Integer(1), has_codes=Let(False))

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        n_lists: int | str = "auto",
        n_probes: int | str = "auto",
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
        self.target_recall = target_recall
        self.mode = mode
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    def _layout(self, n_lists: int, width: int, store: Store) -> Layout:
        return Layout(n_lists)

    def _candidates(self, k: int, tuned: Setting) -> int:
        return min_candidates(k)

    def _exact_lists(self) -> CpuLists | None:
        """The CPU ranks a list's rows exactly, so a neighbour is found if its list is probed."""
        lists = self._fitted.placed(self._backend_after_pickle)[1]
        return lists if self._is_automatic() and isinstance(lists, CpuLists) else None

    def _exam_limit(self) -> int | None:
        return None if self._exact_lists() is None else affordable_queries(self._fitted.n_slots)

    def _measure(self, exam: Exam) -> Measure:
        if (lists := self._exact_lists()) is None:
            return super()._measure(exam)
        labels, maximum = lists.encoded().labels, self._margin(self._fitted, {MARGIN: 1}).maximum
        return partial(
            exam.reached, lambda queries, rows, k: lists.reach(queries, labels[rows], k, maximum)
        )

    def _efforts(self, exam: Exam, k: int, setting: Setting) -> np.ndarray:
        if (lists := self._exact_lists()) is None:
            return super()._efforts(exam, k, setting)
        return lists.efforts(exam.usual_queries(k), k + 1, 1, self._margin(self._fitted, setting))
