"""Approximate neighbours from a beam search over a graph of fixed degree."""

from __future__ import annotations

import copy
import math
import operator
import os
from typing import Any, ClassVar, Literal

import numpy as np

from .._core.base import parameters as rules
from .._core.base.memory_limit import holding
from .._core.base.progress import Stage
from .._core.base.types import Array, Metric
from .._core.device.backend import Backend
from .._core.files.atomic import replacing
from .._core.files.schema import Choice, Integer
from .._core.rows.interchange import Origin
from .._core.rows.joined import JoinedRows
from .._core.rows.sampling import RowSampler
from .._core.rows.validation import query_dtype
from .._engines.filters import Subset
from .._engines.graph import (
    MAX_DEGREE,
    Beam,
    BuildAlgo,
    Graph,
    Recipe,
    build_graph,
    candidates_for,
    choose_build_algo,
    first_room,
    graph_tier,
    insert_rows,
    max_beam_width,
    min_beam_width,
    own_rows_search,
    widened_beam,
    write_hnswlib,
)
from .._engines.index import (
    MARGIN,
    MARGIN_UNIT,
    SURE,
    USUAL,
    Answered,
    Margin,
    Setting,
    Tier,
    Tunable,
    setting_at,
    tunable_margin,
)
from .._engines.ivf import Store
from .._engines.updates import Effort, Search, exact_is_cheaper
from ._fitted_graph import FittedGraph
from ._graph_memory import choose_footprint, is_on_gpu, own_copy
from ._growing import GrowingIndex
from ._index import BaseIndex, Rules
from ._schemas import INDEX_METRICS, index_schema

_METRICS = ("bitwise_hamming", *INDEX_METRICS)
_FOR_BITS = {"build_algo": ("auto", "brute_force", "nn_descent"), "compression": ("auto", None)}


class CAGRAIndex(GrowingIndex):
    """Approximate nearest neighbours, from a graph in which every row has as many edges.

    `fit` finds each row's nearest rows, drops the edges that have the most detours, and adds
    reverse ones. A query starts at the nearest of a sample of the rows, follows edges for as long
    as they lead nearer, and measures the best rows that it has seen exactly.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours `kneighbors` finds by default, and recall is measured for.
    metric : str, default="euclidean"
        ``"euclidean"``, ``"sqeuclidean"``, ``"cosine"``, ``"inner_product"``, which is minus the
        dot product so that smaller is nearer, or ``"bitwise_hamming"``, the number of bits that
        differ between uint8 rows such as `numpy.packbits` makes.
    graph_degree : int, default=64
        The edges of a row, up to ``intermediate_graph_degree``.
    intermediate_graph_degree : int, default=128
        The nearest rows that a row's edges are chosen from, up to 1,024.
    build_algo : {"auto", "brute_force", "ivf_pq", "nn_descent"}, default="auto"
        How those are found: exactly; by a search of product codes with re-ranking; or within
        overlapping partitions, followed by rounds that try the neighbours' neighbours. ``"auto"``
        is the first for few rows, and otherwise the last.
    itopk_size : int or "auto", default="auto"
        The width of the beam: the rows that a query keeps and expands. Below k, it means k.
        ``"auto"`` gives each query as many as ``target_recall`` needs, or an exact search.
        Changing it needs no refit.
    search_width : int or "auto", default="auto"
        How many rows' edges a query follows at once. Changing it needs no refit.
    search_algo : {"auto", "single_cta", "multi_cta", "persistent"}, default="auto"
        Whether one block of a GPU's threads takes a query, which suits large batches, or several
        do. ``"persistent"`` gives the answers of ``"single_cta"``, and takes small calls with NumPy
        queries to a kernel that keeps running while they keep coming. Changing it needs no refit.
    compression : {"auto", "fp16", "int8", "pq"} or None, default="auto"
        The copy of the rows that a GPU traverses. None is the rows themselves; ``"pq"`` a coarse
        quantiser with product codes of the residuals. ``"auto"`` is the smallest of ``"int8"``,
        ``"fp16"`` and None that keeps a sample's neighbours in order. Distances are true with any.
        Rows of int8 or uint8 need no copy under ``"auto"`` or ``"int8"``, and bits take none.
    store_vectors : {"device", "host"}, default="device"
        Where the rows themselves are kept. With ``"host"`` a GPU holds only the edges and the
        compressed copy, and reads the rows that it measures from pinned memory. Rows from the host
        that do not fit on the GPU stay there too. Rows that need no copy stay on the device.
    target_recall : float, default=0.95
        The share of the true neighbours that ``itopk_size="auto"`` finds. Queries unlike the rows
        get at most 0.02 less. Changing it needs no refit.
    mode : {"distance", "connectivity"}, default="distance"
        What an edge of the graph from `transform` holds.
    random_state : int, RandomState instance or None, default=None
        Draws the entry points, and the rows that train and calibrate the index.
    n_jobs : int, default=None
        Threads for the CPU backend; all cores unless it is positive.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        ``"auto"`` takes the one from `set_config`, which by default is a usable GPU or else the
        CPU. The index stays where ``fit`` put it.

    Attributes
    ----------
    graph_ : int64 array of shape (`n_samples_fit_`, `graph_degree_`)
        The distinct other rows that each row has an edge to, or -1 for a row that is not in the
        graph: not yet, after `add`, or no longer, after `remove`. Every access makes a copy.
    entry_points_ : int64 array of shape (n_entry_points,)
        The rows that a query may start from, ascending. Paths from them lead to all the graph.
    graph_degree_ : int
        The edges of a row, which are fewer than the rows.
    intermediate_graph_degree_ : int
        The nearest rows that they were chosen from, likewise.
    build_algo_ : str
        How those were found.
    compression_ : str or None
        The copy of the rows that a GPU traverses.
    store_vectors_ : str
        Where the rows themselves are kept.
    itopk_size_ : int
        The width of the beam in a usual query for ``n_neighbors``.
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

    References
    ----------
    H. Ootomo et al., "CAGRA: Highly Parallel Graph Construction and Approximate Nearest Neighbor
    Search for GPUs", 2023.

    Examples
    --------
    >>> from gpuknn import CAGRAIndex
    >>> index = CAGRAIndex(n_neighbors=2, random_state=0).fit([[0, 0], [3, 4], [9, 9]])
    >>> index.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    _effort_parameter = "itopk_size"
    _recall_parameters = operator.attrgetter("target_recall", "itopk_size", "search_width")
    _hides_own_row = True  # Its edges would lead straight to its neighbours.
    _outgrown_at = 1.5  # A thin graph that doubles by insertion loses about 0.01 of recall.
    _rules: ClassVar[Rules] = BaseIndex._rules | {
        "metric": (rules.one_of(sorted([*_METRICS, "l2"])),),
        "graph_degree": (rules.int_between(1, MAX_DEGREE),),
        "intermediate_graph_degree": (rules.int_between(1, MAX_DEGREE),),
        "build_algo": (rules.one_of(["auto", "brute_force", "ivf_pq", "nn_descent"]),),
        "compression": (rules.one_of(["auto", "fp16", "int8", "pq"]), rules.NONE),
        "store_vectors": (rules.one_of(["device", "host"]),),
    }
    _search_rules: ClassVar[Rules] = {
        "itopk_size": (rules.int_from(1), rules.AUTO),
        "search_width": (rules.AUTO, rules.int_from(1)),
        "search_algo": (rules.one_of(["auto", "single_cta", "multi_cta", "persistent"]),),
    }
    _schema = index_schema(
        FittedGraph,
        ["itopk_size"],
        effective_metric_=Choice(_METRICS),
        graph_degree_=Integer(0, MAX_DEGREE),
        intermediate_graph_degree_=Integer("graph_degree_", MAX_DEGREE),
        build_algo_=Choice(["brute_force", "ivf_pq", "nn_descent"]),
    )
    _falls_back: ClassVar[bool] = True
    """See `Beam.falls_back`."""

    _fitted: FittedGraph

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        graph_degree: int = 64,
        intermediate_graph_degree: int = 128,
        build_algo: BuildAlgo | Literal["auto"] = "auto",
        itopk_size: int | str = "auto",
        search_width: int | str = "auto",
        search_algo: Literal["auto", "single_cta", "multi_cta", "persistent"] = "auto",
        compression: Literal["auto", "fp16", "int8", "pq"] | None = "auto",
        store_vectors: Literal["device", "host"] = "device",
        target_recall: float = 0.95,
        mode: str = "distance",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.graph_degree = graph_degree
        self.intermediate_graph_degree = intermediate_graph_degree
        self.build_algo = build_algo
        self.itopk_size = itopk_size
        self.search_width = search_width
        self.search_algo = search_algo
        self.compression = compression
        self.store_vectors = store_vectors
        self.target_recall = target_recall
        self.mode = mode
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        """A parameter that a pickle is too old to have takes its default."""
        super().__setstate__({"store_vectors": "device"} | pickled)

    @property
    def graph_(self) -> Any:
        """The rows that each row has an edge to."""
        return self._fitted.origin.deliver(self._fitted.edge_numbers())

    @property
    def entry_points_(self) -> Any:
        """The rows that a query may start from."""
        fitted = self._fitted
        return fitted.origin.deliver(fitted.all_changes().main.numbers_at(fitted.entries))

    @property
    def compression_(self) -> str | None:
        """The copy of the rows that a GPU traverses."""
        return self._fitted.compression.kind

    @property
    def store_vectors_(self) -> Store:
        """Where the rows themselves are kept."""
        return self._fitted.store

    @property
    def itopk_size_(self) -> int | None:
        """The rows that a usual query for ``n_neighbors`` keeps, or None until calibrated."""
        k = min(self.n_neighbors, self._fitted.n_slots)
        usual = self._usual_effort(setting_at(self._schedule, k))
        return usual and self._beam(self._fitted, k, usual).itopk_size

    def to_hnswlib(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, its rows and their ids to a file for ``hnswlib.Index.load_index``.

        Make that index with ``dim=n_features_in_``, and ``space="l2"`` for the Euclidean metrics,
        ``"cosine"``, or ``"ip"`` for the inner product. Its ``ef`` is about ``itopk_size``. Rows
        become float32, removed ones are left out, and this index is not changed.

        Parameters
        ----------
        path : str or path-like
            The file's name. An older file is replaced only once the new one is complete.

        Raises
        ------
        ValueError
            If the rows are bits, have all been removed, or are too large for float32.
        """
        backend, fitted = self._backend_for("to_hnswlib"), self._fitted
        changes, settled = fitted.all_changes(), copy.copy(self)
        if fitted.metric.takes_bits:
            raise ValueError("hnswlib has no space for metric='bitwise_hamming'.")
        if not changes.n_live:
            raise ValueError("to_hnswlib has nothing to write, since every row has been removed.")
        with (
            backend.scope(None),
            holding(fitted.device_bytes),
            Stage(f"{type(self).__name__}.to_hnswlib"),
            replacing(os.fspath(path)) as file,
        ):
            if not fitted.is_settled:
                settled._absorb(backend, reclaim=changes.n_live < changes.n_slots)
            fitted = settled._fitted
            write_hnswlib(file, backend, fitted.parts(), fitted.all_changes().main.ids_at())

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.graph_degree > self.intermediate_graph_degree:
            raise ValueError(
                f"graph_degree={self.graph_degree} must be at most intermediate_graph_degree="
                f"{self.intermediate_graph_degree}, the number of rows that the edges are chosen "
                "from. About twice graph_degree is usual."
            )
        if self.store_vectors == "host" and self.compression is None:
            raise ValueError(
                "store_vectors='host' needs a compressed copy of the rows for a search to "
                "traverse, and compression=None makes none. Set compression='auto'."
            )
        if self.metric == "bitwise_hamming":
            for name, values in _FOR_BITS.items():
                if getattr(self, name) not in values:
                    raise ValueError(
                        f"{name}={getattr(self, name)!r} is for rows of numbers. With "
                        f"metric='bitwise_hamming', it must be one of {values}."
                    )

    def _wanted_store(self) -> Store:
        return self.store_vectors

    def _build(
        self,
        backend: Backend,
        X: Any,
        metric: Metric,
        origin: Origin,
        store: Store,
        sampler: RowSampler,
        random_state: np.random.RandomState,
    ) -> None:
        n_rows, width = X.shape
        self.graph_degree_ = min(int(self.graph_degree), n_rows - 1)
        self.intermediate_graph_degree_ = min(int(self.intermediate_graph_degree), n_rows - 1)
        self.build_algo_ = (
            choose_build_algo(backend, n_rows, width, metric)
            if self.build_algo == "auto"
            else self.build_algo
        )
        degrees = self.graph_degree_, self.intermediate_graph_degree_
        recipe = Recipe(*degrees, self.build_algo_, self.compression)
        footprint = choose_footprint(backend, X, recipe, store)
        size, store = (
            footprint.part_size(backend, n_rows),
            "host" if footprint.on_host else "device",
        )
        vectors = own_copy(backend, X, store)
        built = build_graph(backend, vectors, metric, footprint, size, sampler, random_state)
        self._fitted = FittedGraph(backend, *built, store, query_dtype(metric, X), origin)

    def _finish_fit(self, X: Any, sampler: RowSampler, random_state: np.random.RandomState) -> None:
        """Vectors on the host are quicker to read than anything but an array on the GPU."""
        super()._finish_fit(X if is_on_gpu(X) else self._fitted.vectors, sampler, random_state)

    def _can_extend(self, n_rows: int, drops_rows: bool) -> bool:
        return not drops_rows and self.graph_degree_ == min(int(self.graph_degree), n_rows - 1)

    def _extend(
        self,
        backend: Backend,
        rows: JoinedRows,
        kept: np.ndarray | None,
        n_new: int,
        random_state: np.random.RandomState,
    ) -> None:
        old, vectors = self._fitted, own_copy(backend, rows, self._fitted.store)
        backend.check_finite(vectors[old.n_slots :])
        _, graph = old.placed(self._backend_after_pickle)
        grown = insert_rows(backend, graph, old.parts(), vectors, random_state, self.compression)
        self._fitted = FittedGraph(backend, *grown, old.store, old.dtype, old.origin)

    def _fit_as_queries(self, slots: np.ndarray) -> np.ndarray:
        """Hiding a cluster's only entry would lose a query that no ``itopk_size`` wins back."""
        is_entry = np.isin(slots, self._fitted.entries)
        return slots if is_entry.all() else slots[~is_entry]

    def _tunables(self, k: int) -> dict[str, Tunable]:
        """A query that is a row has an empty margin, and needs the minimum ``itopk_size``."""
        if not self._is_automatic():
            return {}
        fitted = self._fitted
        width = min_beam_width(fitted.edges.shape, k, fitted.group_size)
        minimum = Tunable(width, fitted.n_slots, 1.0, for_kinds=(1,))
        return {MARGIN: tunable_margin(1.0), "itopk_size": minimum}

    def _completed(self, found: Setting, efforts: np.ndarray) -> Setting:
        return found | {USUAL: max(math.ceil(efforts.mean()), found["itopk_size"])}

    def _beam(self, fitted: FittedGraph, k: int, wanted: int | None) -> Beam:
        assert wanted is not None
        size = min(max(wanted, k), fitted.n_slots)
        n_candidates = candidates_for(fitted.compression.kind, k, size)
        width = None if self.search_width == "auto" else min(int(self.search_width), size)
        return Beam(size, n_candidates, width, self.search_algo, self._falls_back)

    def _first_tier(
        self,
        fitted: FittedGraph,
        structure: Graph,
        k: int,
        tuned: Setting,
        spare: int,
        allowed: Subset | None,
    ) -> tuple[Tier, Effort]:
        k, shape, minimum, usual = k + spare, fitted.edges.shape, tuned["itopk_size"], tuned[USUAL]
        n_rows, degree = shape
        n_allowed = n_rows if allowed is None else allowed.count
        if n_allowed < n_rows:
            minimum, usual = (min(size * n_rows // n_allowed, n_rows) for size in (minimum, usual))
        beam = self._beam(fitted, k, minimum)
        longest = max_beam_width(shape, k, beam.itopk_size)
        room = first_room(longest, max(usual, beam.itopk_size))
        margin = Margin(tuned[MARGIN] * MARGIN_UNIT, room, min(usual, room))
        rows = fitted.vectors.shape
        where = {"on_gpu": self.device_ != "cpu", "from_host": fitted.store == "host"}

        def is_dearer(effort: Effort, n_queries: int) -> bool:
            return exact_is_cheaper(effort, rows, n_allowed, n_queries, **where)

        tier = graph_tier(structure, shape, k, beam, margin, allowed, is_dearer)
        return tier, Effort("graph", usual * degree, usual)

    def _trial(
        self, queries: Array, k: int, spare: int, tuned: Setting, hidden: np.ndarray | None
    ) -> Answered:
        fitted, k, passed_on, efforts = self._fitted, k + spare, None, None
        backend, graph = fitted.placed(self._backend_after_pickle)
        own = None if hidden is None else backend.asarray(hidden[:, None], np.int32).reshape(-1)
        minimum = tuned["itopk_size"] if MARGIN in tuned else self._usual_effort(tuned)
        # Hiding a row can cut a small graph in two, which says nothing about real queries.
        beam = self._beam(fitted, k, minimum)._replace(falls_back=True)
        if MARGIN in tuned:
            maximum = max_beam_width(fitted.edges.shape, k, beam.itopk_size)
            margin = Margin(tuned[MARGIN] * MARGIN_UNIT, maximum, min(4 * k, maximum), counts=True)
            # However few queries a trial has, they stand for a large batch, of the lowest recall.
            beam = beam._replace(algo="single_cta")
            distances, indices, verdicts, efforts = graph.attempt(queries, k, beam, margin, own)
            passed_on = None if verdicts is None else verdicts > SURE
        else:
            distances, indices = graph.search(queries, k, beam, own)
        return Answered(backend.to_numpy(distances), backend.to_numpy(indices), passed_on, efforts)

    def _searcher(
        self, fitted: FittedGraph, structure: Graph, k: int, tuned: Setting, spare: int
    ) -> Search:
        beam = self._beam(fitted, k + spare, self._usual_effort(tuned))
        return lambda queries: structure.search(queries, k + spare, beam)

    def _effort(self, fitted: FittedGraph, k: int, tuned: Setting) -> Effort:
        size = self._beam(fitted, k, self._usual_effort(tuned)).itopk_size
        return Effort("graph", size * fitted.edges.shape[1], size)

    def _searcher_among(
        self, fitted: FittedGraph, structure: Graph, k: int, tuned: Setting, allowed: Subset
    ) -> tuple[Search, Effort]:
        usual = self._beam(fitted, k, self._usual_effort(tuned))
        size, minimum = widened_beam(usual.itopk_size, fitted.n_slots, allowed.count)
        beam = usual._replace(itopk_size=size, min_allowed=minimum)
        return (
            lambda queries: structure.search(queries, k, beam, allowed=allowed),
            Effort("graph", size * fitted.edges.shape[1], size),
        )

    def _own_rows_search(
        self, backend: Backend, fitted: FittedGraph, structure: Graph, k: int, tuned: Setting
    ) -> Search | None:
        if not self._has_margin(tuned):
            return None
        target, usual = fitted.history.target or self.target_recall, max(tuned[USUAL], k)
        return own_rows_search(backend, structure, fitted.parts(), fitted.dtype, k, target, usual)

    def _other_rows(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        k = self._checked_k(X, self.n_neighbors + (self.mode == "distance")) - 1
        return self._search_for_numbers(None, k) if k else super()._other_rows(X)
