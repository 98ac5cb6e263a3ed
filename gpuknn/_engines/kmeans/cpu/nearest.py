"""Each row's nearest centre, for one set of centres."""

from __future__ import annotations

import numpy as np

from ...._core.base.elements import KEPT
from ...._core.base.types import Metric, Precision
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.checks import check_finite
from ...._core.rows.batches import row_batches
from ...exact import knn, prepare_index
from .. import ops
from .labels import LABELLED_METRICS, MAX_CENTRES, frame_rows, label_rows, labelled_distances


@ops.nearest_centres.on_cpu
def nearest_centres(
    backend: CpuBackend, X: np.ndarray, Y: np.ndarray, metric: Metric, precision: Precision
) -> tuple[np.ndarray, np.ndarray]:
    """Search exactly, whatever the ``precision``."""
    if metric.name not in LABELLED_METRICS or len(Y) > MAX_CENTRES:
        index, real = prepare_index(backend, Y, metric), KEPT[X.dtype].real
        batches = [slice(None)] if X.dtype == real else row_batches(X.shape, real)
        found = [
            knn(backend, index, X[batch].astype(real, copy=False), 1, precision)
            for batch in batches
        ]
        distances, indices = map(np.concatenate, zip(*found, strict=True))
        return distances[:, 0], indices[:, 0]
    check_finite(Y, backend.n_threads)
    framed = frame_rows(X, metric, backend.n_threads)
    Y = Y.astype(framed.real, copy=False)
    labels = label_rows(framed, Y)
    return labelled_distances(framed, Y, labels, metric, framed.real), labels.astype(np.int64)
