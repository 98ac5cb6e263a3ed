"""A worker's share of k-means: one chunk of rows in its backend's memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Number
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .._core.base.config import config_context, get_config
from .._core.base.types import Array, BadValueError, HostRows, Metric, Precision
from .._core.device.backend import Backend
from .._core.device.card import current_overrides, override
from .._core.device.select import select_backend
from .._core.rows.integers import find_rounded, refuse_rounded
from .._core.rows.interchange import on_host, origin_of
from .._core.rows.validation import reworded
from .._engines.kmeans import (
    Dataset,
    Outliers,
    absolute_tolerance,
    make_partition,
    plusplus_centres,
    run_lloyd,
)
from ..cluster._inputs import admit_weighted
from ..cluster._weights import Weighing, check_weights
from ._arrays import check_block, checksum

P = ParamSpec("P")
R = TypeVar("R")


class Problem(NamedTuple):
    """What all the chunks have in common."""

    width: int
    dtype: np.dtype
    metric: Metric
    precision: Precision
    device: str
    exponent: int = 0
    """Weights are counted in units of ``2**exponent``."""


class Summary(NamedTuple):
    """What the client needs to know of a chunk."""

    n_rows: int
    n_weighted: int
    device: str
    checksum: int = 0


class _Card:
    """The one thread on which a GPU's chunks work, since a `Partition` belongs to one."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "gpuknn-chunks")
        self.prepared: weakref.WeakKeyDictionary[Chunk, Dataset] = weakref.WeakKeyDictionary()
        self.crowded: weakref.WeakSet[Chunk] = weakref.WeakSet()
        """The chunks that took part in running out of memory, and now keep nothing."""


_cards: dict[str, _Card] = {}


def _on_device(method: Callable[Concatenate[Chunk, P], R]) -> Callable[Concatenate[Chunk, P], R]:
    """Run a method in its backend's scope. If memory runs out, drop what is kept and try again."""

    @functools.wraps(method)
    def call(chunk: Chunk, /, *args: P.args, **kwargs: P.kwargs) -> R:
        backend, settings, choices = chunk.backend, get_config(), current_overrides()

        def attempt() -> R:
            with config_context(**settings), override(**choices._asdict()), backend.scope(None):
                return method(chunk, *args, **kwargs)

        def run() -> R:
            try:
                return attempt()
            except BaseException as error:
                card.prepared.pop(chunk, None)
                if not isinstance(error, MemoryError) or (
                    chunk in card.crowded and not card.prepared
                ):
                    raise
            card.crowded.update([chunk, *card.prepared])
            card.prepared.clear()
            return attempt()

        if backend.name == "cpu":
            return attempt()
        card = _cards.setdefault(backend.name, _Card())
        return card.thread.submit(run).result()

    return call


class Chunk:
    """The checked rows that have weight. They never change, so any thread may call any method.

    No result depends on an earlier call, since no task graph could restore such state. But a GPU
    keeps the chunk's `Dataset` between calls, if it has room: its packed rows, its weights, and the
    bounds that let a step skip rows.
    """

    def __init__(self, block: Any, weights: Any, problem: Problem) -> None:
        self._problem = problem
        self._placed: tuple[Backend, Array] | None = None
        self._weights: np.ndarray | None = None
        self._summary = Summary(0, 0, "")
        if (rows := check_block(block, problem.width, "KMeans")) is None:
            return
        refuse_rounded(find_rounded(block, rows), problem.metric.name)
        if isinstance(weights, Number):
            weights = np.full(len(rows), weights)
        if weights is not None:
            # Only the weights of all the chunks together must not be zero.
            weights = on_host(weights)
            is_zero = weights.shape == (len(rows),) and not weights.any()
            weights = np.zeros(len(rows)) if is_zero else check_weights(weights, len(rows))
        weighing = Weighing.of(weights, minimum=0, exponent=problem.exponent)
        backend = select_backend(problem.device, origin_of(rows).gpu)
        with backend.scope(rows):
            try:
                if (kept := admit_weighted(backend, rows, weighing, problem.dtype)) is not None:
                    # This waits for the rows, as it must before other threads read them.
                    make_partition(backend, kept, None, problem.metric, problem.precision)
                    self._placed, self._weights = (backend, kept), weighing.weights
            except BadValueError as error:
                raise reworded(error, "KMeans", problem.dtype, problem.metric) from None
            n_weighted = 0 if kept is None else len(kept)
            self._summary = Summary(len(rows), n_weighted, backend.name, checksum(rows))

    def __sizeof__(self) -> int:
        """The bytes on the host, which are what Dask manages."""
        arrays = self._weights, self._placed and self._placed[1]
        return sum(array.nbytes for array in arrays if isinstance(array, np.ndarray | HostRows))

    def __reduce__(self) -> tuple[type[Chunk], tuple[Any, ...], dict[str, Any]]:
        """For when Dask spills it to disk, or retires its worker."""
        backend, rows = self._placed or (None, np.empty((0, self._problem.width)))
        if isinstance(rows, HostRows):
            rows = rows.array
        elif backend is not None:
            with backend.scope(None):
                rows = backend.to_numpy(rows)
        arguments = rows, self._weights, self._problem._replace(exponent=0)
        return Chunk, arguments, {"_summary": self._summary}

    @property
    def backend(self) -> Backend:
        assert self._placed is not None
        return self._placed[0]

    def _data(self, centres: np.ndarray | None = None, *, weighted: bool = True) -> Dataset:
        assert self._placed is not None
        (backend, rows), problem = self._placed, self._problem
        weights, card = self._weights if weighted else None, _cards.get(backend.name)
        is_kept = card is not None and weights is self._weights and self not in card.crowded
        kept = card.prepared if card and is_kept else {}
        if (data := kept.get(self)) is None:
            data = kept[self] = Dataset(backend, rows, weights, problem.metric, problem.precision)
        if centres is not None:
            data.partition.place(centres)
        return data

    def summary(self) -> Summary:
        return self._summary

    @_on_device
    def moments(self) -> tuple[np.ndarray, float]:
        """Return the unweighted mean, and `Partition.variance`."""
        data = self._data(np.ones((1, self._problem.width)), weighted=False)
        return data.partition.sums()[0] / len(data), data.partition.variance

    @_on_device
    def sums(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Return each cluster's weighted sum and weight, and the rows' number and checksum."""
        data = self._data(centres)
        source = len(data), self._summary.checksum
        return data.partition.sums(), data.partition.weights(), source

    @_on_device
    def weights(self, centres: np.ndarray, weighted: bool) -> np.ndarray:
        """Return each cluster's weight, or else its number of rows."""
        data = self._data(centres, weighted=weighted)
        return data.partition.weights()

    @_on_device
    def inertia(self, centres: np.ndarray) -> float:
        data = self._data(centres)
        return data.partition.inertia()

    @_on_device
    def outliers(self, centres: np.ndarray, count: int) -> Outliers:
        data = self._data(centres)
        return data.outliers(count, len(centres))

    @_on_device
    def label_pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the distinct values of ``k * label + other label`` under two sets of k centres.

        More than k show that the two divide the rows differently, so at most k + 1 are returned.
        """
        data = self._data(first)
        pairs = data.host_labels().astype(np.int64) * len(first)
        data.partition.place(second)
        return np.unique(pairs + data.host_labels())[: len(first) + 1]

    @_on_device
    def draw(
        self, seed: int, count: int, centres: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ``count`` lowest keys, and their rows, in a race of weight times cost.

        A key is the logarithm of an exponential variate of that rate. The lowest keys of all the
        chunks are then a sample without replacement (Efraimidis and Spirakis), in one pass. With no
        centres, all costs are 1.
        """
        data = self._data(centres)
        with np.errstate(divide="ignore", invalid="ignore"):
            keys = np.log(np.random.default_rng(seed).standard_exponential(len(data)))
            if data.weights is not None:
                keys -= np.log(data.weights)
            if centres is not None:
                power = 1 if data.is_spherical else 2
                keys -= power * np.log(data.reducible_distances())
            drawn = np.argpartition(keys, min(count, len(keys)) - 1)[:count]
            drawn = np.sort(drawn[keys[drawn] < np.inf])
            if not len(drawn):
                return keys[:0], np.empty((0, self._problem.width), self._problem.dtype)
            return keys[drawn], data.fetch(drawn)

    @_on_device
    def condense(
        self, points: np.ndarray, weights: np.ndarray, count: int, seed: int
    ) -> np.ndarray:
        """Return ``count`` centres for other, weighted points, on this chunk's backend."""
        backend, problem = self.backend, self._problem
        rows = backend.asarray(points, problem.dtype)
        data = Dataset(backend, rows, weights, problem.metric, problem.precision)
        start = plusplus_centres(data, count, np.random.RandomState(seed))
        run_lloyd(data, start, max_iter=30, tolerance=absolute_tolerance(data, 1e-4))
        return data.partition.centres()


def score_block(
    block: Any, weights: Any, problem: Problem, centres: np.ndarray
) -> tuple[Summary, float]:
    """Return the inertia of a chunk that does not stay on the device."""
    chunk = Chunk(block, weights, problem)
    summary = chunk.summary()
    return summary, chunk.inertia(centres) if summary.n_weighted else 0.0
