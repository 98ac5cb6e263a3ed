"""What `DBSCAN` and `HDBSCAN` share: the choice between a GPU and scikit-learn, and their rows."""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.neighbors import VALID_METRICS

from .._core.base import parameters as rules
from .._core.base.elements import FLOAT64
from .._core.base.metrics import (
    SCIKIT_LEARN_METRIC_RULES,
    check_width,
    resolve_metric,
    why_no_kernel,
)
from .._core.base.progress import Stage
from .._core.base.report import note_delegation
from .._core.base.types import Array, BadValueError, Metric
from .._core.device.backend import Backend
from .._core.device.select import allow_delegation, select_backend
from .._core.files import SaveMixin
from .._core.files.schema import Field
from .._core.rows.columns import as_rows, is_sparse
from .._core.rows.interchange import Origin, origin_of
from .._core.rows.residence import check_limit, exact_bytes
from .._core.rows.sources import as_source
from .._core.rows.validation import (
    as_matrix,
    check_rows,
    forget,
    reworded,
    storage_dtype,
    unchanged_on_failure,
)

_FOREST_BYTES = 300
"""For each row: its known edges, and its place in the forest."""


class Job(NamedTuple):
    """Checked rows, as they were given and on a GPU."""

    backend: Backend
    origin: Origin
    X: Any
    rows: Array
    metric: Metric

    def on_sphere(self) -> Job:
        """Under haversine: the rows as unit vectors, whose chords the spatial tree can search."""
        angles = self.backend.to_numpy(self.rows).astype(np.float64)
        self.backend.check_finite(self.rows)
        (sin_north, sin_east), (cos_north, cos_east) = np.sin(angles.T), np.cos(angles.T)
        points = np.column_stack([cos_north * cos_east, cos_north * sin_east, sin_north])
        return self._replace(rows=self.backend.asarray(points, FLOAT64), metric=Metric("euclidean"))


class BaseDensity(SaveMixin, ABC):
    """Comes before scikit-learn's class, which does what a GPU does not."""

    _rules: ClassVar[dict[str, tuple[rules.Rule, ...]]] = {
        "metric": SCIKIT_LEARN_METRIC_RULES,
        "metric_params": (rules.NONE, rules.instance_of(dict)),
        "algorithm": (rules.one_of(["auto", "ball_tree", "kd_tree", "brute"]),),
        "leaf_size": (rules.int_from(1),),
        "n_jobs": (rules.NONE, rules.INT),
        "device": (rules.DEVICE,),
    }
    _schema = SaveMixin._schema | {"device_": Field()}

    metric: Any
    metric_params: dict[str, Any] | None
    algorithm: str
    device: str

    def _metric_with_kernel(self, X: Any, p: float | None) -> Metric | None:
        options = dict(self.metric_params or {})
        p = options.pop("p", p) if self.metric == "minkowski" else None
        kind = type(as_matrix(X) if is_sparse(X) else X)
        if reason := why_no_kernel(self.metric, options, kind):
            allow_delegation(self.device, reason)
            return None
        is_too_low = p is not None and p < 1 and self.algorithm.endswith("_tree")
        if is_too_low or self.metric not in VALID_METRICS.get(self.algorithm, [self.metric]):
            return None  # scikit-learn has the error for that.
        return resolve_metric(self.metric, 2 if p is None else p)

    @contextmanager
    def _fitting(self, X: Any, p: float | None = None) -> Iterator[Job | None]:
        """Yield None if scikit-learn is to do the work. The fit is undone if the block raises."""
        rules.check_parameters(self, self._rules)
        owner = type(self).__name__
        with unchanged_on_failure(self):
            if metric := self._metric_with_kernel(X, p):
                origin = origin_of(X := as_source(as_rows(X)))
                backend = select_backend(self.device, origin.gpu)
            if metric is None or backend.name == "cpu":
                note_delegation(f"gpuknn's {owner} needs a GPU" if metric else "")
                self.device_ = "cpu"
                yield None
                return
            with backend.scope(X), Stage(f"{owner}.fit"):
                X, self.device_ = check_rows(self, X, origin, reset=True), backend.name
                forget(self, "_integer_codes")
                check_width(metric, X.shape[1])
                size = exact_bytes(X.shape, storage_dtype(X)) + 2 * X.shape[0] * X.shape[1]
                check_limit(backend, size + _FOREST_BYTES * len(X), owner, "cluster fewer rows")
                try:
                    yield Job(backend, origin, X, backend.asarray(X, storage_dtype(X)), metric)
                except BadValueError as error:
                    raise reworded(error, owner, FLOAT64, metric, X=X) from None
