"""The parts of `HDBSCAN` that measure rows: on a GPU, or in scikit-learn."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import issparse
from sklearn.cluster import HDBSCAN as ScikitHDBSCAN
from sklearn.metrics import pairwise_distances_chunked
from sklearn.neighbors import VALID_METRICS
from sklearn.utils.validation import validate_data

from .._core.base.types import BadValueError
from .._core.rows.validation import for_scikit_learn
from .._engines.density import medoid, single_linkage, spanning_tree
from ._density import Job


def _sums_of(rows: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(rows.sum(axis=1, dtype=np.float64)).ravel()


class GpuLinker(NamedTuple):
    """An estimator's rows on a GPU."""

    model: Any
    job: Job

    @property
    def size(self) -> int:
        return len(self.job.rows)

    def on_host(self) -> np.ndarray:
        return self.job.backend.to_numpy(self.job.rows)

    def sums_unless_finite(self) -> np.ndarray | None:
        """Return each row's sum, if a row holds NaN or infinity."""
        try:
            self.job.backend.check_finite(self.job.rows)
        except BadValueError:
            return _sums_of(self.on_host())
        return None

    def only(self, numbers: np.ndarray) -> GpuLinker:
        job = self.job
        return self._replace(job=job._replace(rows=job.backend.take(job.rows, numbers)))

    def link(self, min_samples: int) -> np.ndarray:
        """Return the merges. The tree's weights are ``alpha`` times the mutual reachabilities."""
        model, job = self
        is_brute = model.algorithm == "brute" or model.metric not in VALID_METRICS["ball_tree"]
        factor = 1.0 if is_brute else float(model.alpha)
        if by_chords := job.metric.name == "haversine" and factor == 1:
            job = job.on_sphere()
        edges = spanning_tree(job.backend, job.rows, job.metric, min_samples, factor)
        weights = 2 * np.arcsin(edges["weight"].clip(max=2) / 2) if by_chords else edges["weight"]
        return single_linkage(edges["from"], edges["to"], weights / model.alpha)

    def medoid(self, members: np.ndarray, weights: np.ndarray) -> int:
        return medoid(self.job.backend, self.job.rows, self.job.metric, members, weights)


class HostLinker(NamedTuple):
    """The same for rows, or precomputed distances, that scikit-learn measures."""

    model: Any
    rows: Any

    @classmethod
    def of(cls, model: Any, X: Any) -> HostLinker:
        if model.metric == "precomputed" and model.store_centers is not None:
            raise ValueError("Cannot store centers when using a precomputed distance matrix.")
        options = {"accept_sparse": "csr", "ensure_all_finite": False, "dtype": np.float64}
        return cls(model, validate_data(model, for_scikit_learn(X, model.metric), **options))

    @property
    def size(self) -> int:
        return int(self.rows.shape[0])

    def on_host(self) -> Any:
        return self.rows

    def sums_unless_finite(self) -> np.ndarray | None:
        values = self.rows.data if issparse(self.rows) else self.rows
        is_clean = self.model.metric == "precomputed" or np.isfinite(values).all()
        return None if is_clean else _sums_of(self.rows)

    def only(self, numbers: np.ndarray) -> HostLinker:
        return self._replace(rows=self.rows[numbers])

    def link(self, min_samples: int) -> np.ndarray:
        """Its clusters are of no use here, so it is told that none is large enough."""
        names = "metric", "metric_params", "alpha", "algorithm", "leaf_size", "n_jobs", "copy"
        given = {name: getattr(self.model, name) for name in names}
        fitted = ScikitHDBSCAN(self.size, min_samples, **given).fit(self.rows)
        return np.asarray(fitted._single_linkage_tree_)

    def medoid(self, members: np.ndarray, weights: np.ndarray) -> int:
        sums = pairwise_distances_chunked(
            self.rows[members],
            reduce_func=lambda distances, _: distances @ weights,
            metric=self.model.metric,
            **self.model.metric_params or {},
        )
        return int(members[np.concatenate(list(sums)).argmin()])


Linker: TypeAlias = GpuLinker | HostLinker
