"""Approximate neighbours from lists of rotated scalar codes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import ClassVar

import numpy as np

from .._core.base import parameters as rules
from .._core.files.schema import Integer, Let
from .._engines.codes import Layout
from .._engines.ivf import SCALAR_BLUR, Store
from ._fitted_lists import FittedScalarLists
from ._index import Rules
from ._ivf_coded import CodedIVF
from ._schemas import index_schema

_MAX_BITS = 8
_WIDE_FROM = 256
_LOSS_AT_ONE_BIT = 4.0
"""Over the root of the width: less recall than nearly any rows lose. Each bit about halves it."""
_MAX_GAIN_OF_A_BIT = 2.3


class IVFRaBitQIndex(CodedIVF):
    """Approximate nearest neighbours, from an inverted file of rotated scalar codes (RaBitQ).

    Balanced k-means divides the rows among lists. Each row's offset from its list's centre is
    rotated at random, and each feature of that is rounded to ``bits`` bits. A query estimates its
    distances to the rows of the nearest lists from their codes, and measures the best candidates
    against the rows themselves, if those are kept.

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
    bits : int or "auto", default="auto"
        The bits of a feature's code, from 1 to 8. With stored vectors, ``"auto"`` is 2 for rows of
        256 features or more, and 4 for narrower ones. With none, it is the fewest that reach
        ``target_recall``.
    refine_ratio : float, "auto" or None, default="auto"
        How many candidates are measured exactly for each neighbour, from 1. None returns the
        estimated distances. Under ``"auto"``, a query measures those that the codes' error bound
        leaves in doubt, up to a number that is calibrated with ``n_probes``; if that is explicit,
        it is at least 4 and 32 candidates; and with no stored vectors it is None. Changing it needs
        no refit.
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
    bits_ : int
        The bits of a feature's code.
    refine_ratio_ : float or None
        The most candidates for each neighbour in a query for ``n_neighbors``.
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
    >>> from gpuknn import IVFRaBitQIndex
    >>> index = IVFRaBitQIndex(n_neighbors=2, random_state=0).fit([[0, 0], [3, 4], [9, 9]])
    >>> index.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _size_parameters = "bits"
    _rules: ClassVar[Rules] = CodedIVF._rules | {
        "bits": (rules.int_between(1, _MAX_BITS), rules.AUTO)
    }
    _structure = FittedScalarLists
    _schema = index_schema(
        FittedScalarLists, ["n_probes", "n_candidates"], n_lists_=Integer(1), has_codes=Let(True)
    )

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        n_lists: int | str = "auto",
        n_probes: int | str = "auto",
        bits: int | str = "auto",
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
        self.bits = bits
        self.refine_ratio = refine_ratio
        self.store_vectors = store_vectors
        self.target_recall = target_recall
        self.mode = mode
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    @property
    def bits_(self) -> int:
        """The bits of a feature's code."""
        return self._fitted.quantiser.bits

    def _layout(self, n_lists: int, width: int, store: Store) -> Layout:
        if self.bits != "auto":
            bits = int(self.bits)
        elif store is not None:
            bits = 2 if width >= _WIDE_FROM else 4
        else:
            loss = _LOSS_AT_ONE_BIT / math.sqrt(max(width, 32)) / self._allowed_code_loss()
            bits = min(1 + max(0, int(math.log2(loss))), _MAX_BITS)
        return Layout(n_lists, 1, bits, is_scalar=True)

    def _code_size(self) -> int:
        return self.bits_

    def _sizes_codes(self) -> bool:
        return self.bits == "auto"

    def _resized_layout(self, losses: Mapping[int, float]) -> Layout | None:
        """Go straight to the fewest bits that may do, of those that are not known to fall short."""
        low = max((bits + 1 for bits, loss in losses.items() if loss > 1), default=1)
        high = min((bits for bits, loss in losses.items() if loss <= 1), default=_MAX_BITS)
        loss = max(losses[self.bits_], 1e-3)
        bits = self.bits_ + math.ceil(math.log(loss, _MAX_GAIN_OF_A_BIT if loss > 1 else 1.9))
        bits = min(max(bits, low), high)
        return None if bits == self.bits_ else Layout(self.n_lists_, 1, bits, is_scalar=True)

    def _blur(self) -> float:
        return SCALAR_BLUR if self.refine_ratio == "auto" else 0.0

    def _deviations(self) -> float:
        """The bound is on the difference of two estimates, whose errors are independent."""
        if self.refine_ratio != "auto" or self._fitted.store is None:
            return 0.0
        target = self._fitted.history.target or float(self.target_recall)
        return math.sqrt(2) * NormalDist().inv_cdf(min(max(target, 0.9), 1 - 1e-9))
