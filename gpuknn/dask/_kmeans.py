"""k-means on a Dask array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .. import cluster
from .._core.base import parameters as rules
from .._core.base.config import get_setting, resolve_precision
from .._core.base.progress import Stage
from .._core.base.types import Metric
from .._core.files import StrPath
from .._core.files.schema import Derived
from .._core.files.streams import Writable
from .._core.rows.validation import forget, unchanged_on_failure, working_dtype
from .._engines.kmeans import absolute_tolerance, best_of, count_occupied, run_lloyd
from ..cluster._inputs import check_centres, check_enough_rows, check_start
from ..cluster._weights import exponent_for, scaled
from ._arrays import heaviest, is_lazy, row_blocks, weighted_blocks
from ._chunk import Chunk, Problem, Summary, score_block
from ._cluster import Residents, Task, current_client, explaining_losses
from ._dataset import SpreadDataset
from ._seeding import parallel_centres, random_centres

_SEEDERS = {"k-means++": parallel_centres, "k-means||": parallel_centres, "random": random_centres}


class KMeans(cluster.KMeans):
    """k-means on the chunks of a Dask array, each of which stays on its worker's device.

    It runs the iteration of `gpuknn.KMeans` on the current ``dask.distributed.Client``. Only the
    centres and their sums travel.

    Parameters
    ----------
    n_clusters, n_init, max_iter, tol, verbose, copy_x, algorithm, metric, precision
        As for `gpuknn.KMeans`.
    init : {"k-means++", "k-means||", "random"} or array-like, default="k-means++"
        The first two both mean k-means||, which needs 6 passes over the rows.
    random_state : int, RandomState instance or None, default=None
        The same seed, chunks and kind of device give the same bits, on any number of workers.
    balanced : False
        Balanced clusters need one machine.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        What each worker uses. ``"auto"`` takes the one from the client's `set_config`.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        On the client.
    labels_ : lazy int32 Dask array of shape (n_samples,)
        What `predict` returns for the fitted rows. A pickle leaves it out.
    inertia_, n_iter_, n_features_in_, feature_names_in_
        As for `gpuknn.KMeans`.
    device_ : str
        What the workers used. If they differ, their devices are joined by commas.
    """

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        **cluster.KMeans._rules,
        "init": (rules.one_of(_SEEDERS), rules.ARRAY_LIKE),
        "balanced": (rules.Rule("False on Dask", lambda v: rules.BOOL.accepts(v) and not v),),
    }
    _schema = cluster.KMeans._schema | {"labels_": Derived(None)}  # They refer to all the rows.

    def fit(self, X: Any, y: object = None, sample_weight: Any | None = None) -> Self:
        """Find the centres.

        Parameters
        ----------
        X : Dask array of shape (n_samples, n_features)
            Of NumPy or CuPy chunks, which may be uneven, empty or of unknown size. An array in the
            client's memory is sent to the workers in equal parts.
        y : None
            Ignored.
        sample_weight : Dask array or array-like of shape (n_samples,), default=None
            How much each row counts. It may be chunked in any way.

        Returns
        -------
        self : KMeans
        """
        rules.check_parameters(self, self._rules)
        with unchanged_on_failure(self), Stage("KMeans.fit", quiet=bool(self.verbose)):
            X = self._check_blocks(X, reset=True)
            self._fitted_metric = self.metric
            forget(self, "_fitted_device")
            pairs, exponent = (
                weighted_blocks(X, sample_weight),
                exponent_for(heaviest(sample_weight)),
            )
            problem = self._problem(X, working_dtype(X))._replace(exponent=exponent)
            load = dask.delayed(Task(Chunk, problem=problem), pure=False)
            chunks = Residents([load(*pair) for pair in pairs], "chunk")
            try:
                summaries = chunks.call(Chunk.summary)
                sizes = [summary.n_rows for summary in summaries]
                check_enough_rows(sum(sizes), self.n_clusters)
                _check_some_weight(summaries)
                kept = {at: part for at, part in enumerate(summaries) if part.n_weighted}
                chunks.keep(list(kept))
                is_weighted = sample_weight is not None
                self._cluster(SpreadDataset(chunks, list(kept.values()), problem, is_weighted))
            finally:
                chunks.release()
            self.inertia_ = float(scaled(self.inertia_, exponent))
            self.device_ = ",".join(sorted({summary.device for summary in summaries} - {""}))
            self.labels_ = self._lazily("predict", X, (tuple(sizes),), np.dtype(np.int32))
        return self

    def _cluster(self, data: SpreadDataset) -> None:
        count, random_state = int(self.n_clusters), check_random_state(self.random_state)
        tolerance = absolute_tolerance(data, self.tol)

        def run() -> int:
            if isinstance(self.init, str):
                start = _SEEDERS[self.init](data, count, random_state)
            else:
                start = check_start(self.init, data, count)
            return run_lloyd(data, start, self.max_iter, tolerance, bool(self.verbose))

        is_parallel = isinstance(self.init, str) and _SEEDERS[self.init] is parallel_centres
        best = best_of(data, self._count_runs(if_random=1 if is_parallel else 10), run)
        self._warn_of_empty_clusters(count_occupied(data, best))
        self.cluster_centers_, self.inertia_, self.n_iter_ = best.centres, best.inertia, best.n_iter

    def predict(self, X: Any) -> Any:
        """Return the number of each row's nearest centre; at equal distances, the lowest.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_samples, n_features)
            An array in the client's memory is answered there, as by `gpuknn.KMeans`.

        Returns
        -------
        labels : int32 array of shape (n_samples,)
            Lazy, if ``X`` is.
        """
        if not is_lazy(X):
            return self.to_local().predict(X)
        X = self._check_blocks(X, reset=False)
        return self._lazily("predict", X, X.chunks[:1], np.dtype(np.int32))

    def transform(self, X: Any) -> Any:
        """Return the distance from each row to each centre.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_samples, n_features)
            As for `predict`.

        Returns
        -------
        distances : array of shape (n_samples, n_clusters)
            Lazy, if ``X`` is.
        """
        if not is_lazy(X):
            return self.to_local().set_output(transform="default").transform(X)
        X = self._check_blocks(X, reset=False)
        centres = check_centres(self.cluster_centers_, "cluster_centers_")
        chunks = X.chunks[0], (len(centres),)
        return self._lazily("transform", X, chunks, working_dtype(X, centres))

    def score(self, X: Any, y: object = None, sample_weight: Any | None = None) -> float:
        """Return minus the inertia of the rows, so that higher is better.

        Parameters
        ----------
        X : Dask array or array-like of shape (n_samples, n_features)
            As for `predict`. A Dask array is computed now.
        y : None
            Ignored.
        sample_weight : Dask array or array-like of shape (n_samples,), default=None
            How much each row counts.

        Returns
        -------
        score : float
        """
        if not is_lazy(X):
            return self.to_local().score(X, sample_weight=sample_weight)
        X = self._check_blocks(X, reset=False)
        centres = check_centres(self.cluster_centers_, "cluster_centers_")
        problem = self._problem(X, working_dtype(X, centres))
        task = Task(score_block, problem=problem, centres=centres.astype(problem.dtype))
        tasks = [dask.delayed(task, pure=False)(*p) for p in weighted_blocks(X, sample_weight)]
        with explaining_losses("chunk"):
            summaries, inertias = zip(*current_client().compute(tasks, sync=True), strict=True)
        _check_some_weight(summaries)
        return -float(sum(inertias))

    def to_local(self) -> cluster.KMeans:
        """Return the fitted model as a `gpuknn.KMeans`, which needs no Dask.

        Returns
        -------
        model : gpuknn.KMeans
            It shares ``cluster_centers_``, and has no ``labels_``.
        """
        check_is_fitted(self, "cluster_centers_")
        model: Any = cluster.KMeans()
        vars(model).update(dict(vars(self)))
        forget(model, "labels_")
        if isinstance(model.init, str) and model.init == "k-means||":
            model.init = "k-means++"
        return model

    def save(self, path: StrPath | Writable) -> None:
        """Write `to_local` to one file, which `gpuknn.load` opens on any machine.

        Parameters
        ----------
        path : str, path-like or binary file object
            The file, on the client.
        """
        self.to_local().save(path)

    def _check_blocks(self, X: Any, *, reset: bool) -> Any:
        if not reset:
            check_is_fitted(self, "cluster_centers_")
            rules.check_parameters(self, self._rules)
        return row_blocks(X, self, reset=reset)

    def _problem(self, X: Any, dtype: np.dtype) -> Problem:
        device = get_setting("device") if self.device == "auto" else self.device
        metric = Metric(self._fitted_metric or self.metric)
        return Problem(X.shape[1], dtype, metric, resolve_precision(self.precision), device)

    def _lazily(self, method: str, X: Any, chunks: tuple[Any, ...], dtype: np.dtype) -> Any:
        """Apply a method of a copy of the model, which later changes leave alone, to each chunk."""
        model = cluster.KMeans(metric=self._fitted_metric or self.metric, device=self.device)
        model.precision = self.precision
        model.cluster_centers_ = check_centres(self.cluster_centers_, "cluster_centers_").copy()
        task = Task(_answer, model=model, method=method, dtype=dtype)
        return da.map_blocks(
            task,
            X,
            chunks=chunks,
            drop_axis=[1] if len(chunks) == 1 else [],
            meta=meta_from_array(X, len(chunks), dtype),
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


def _check_some_weight(summaries: Sequence[Summary]) -> None:
    if not any(summary.n_rows for summary in summaries):
        raise ValueError("Found array with 0 sample(s) while a minimum of 1 is required by KMeans.")
    if not any(summary.n_weighted for summary in summaries):
        raise ValueError("Sample weights must contain at least one non-zero number.")


def _answer(block: Any, model: cluster.KMeans, method: str, dtype: np.dtype) -> Any:
    if len(block):
        return getattr(model, method)(block)
    shape = (0,) if method == "predict" else (0, len(model.cluster_centers_))
    return np.empty_like(block, dtype, shape=shape)
