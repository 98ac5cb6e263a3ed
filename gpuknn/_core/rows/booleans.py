"""Boolean rows under the hamming and jaccard metrics, which are packed and measured as bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..base.types import Metric
from ..device.backend import Backend
from .batches import row_batches
from .narrowing import host_batches
from .sources import Source


def packing(metric: Metric, *arrays: Any) -> Metric:
    """Return the metric for these arrays, which has ``n_booleans`` if they are to be packed."""
    if metric.name in ("hamming", "jaccard") and all(each.dtype.kind == "b" for each in arrays):
        return metric._replace(n_booleans=arrays[0].shape[1])
    return metric


def pack_booleans(backend: Backend, X: Any) -> Any:
    """As `Backend.pack_bits`, and a `Source` a slice at a time."""
    if not isinstance(X, Source):
        return backend.pack_bits(X)
    bits = (np.empty if X.is_on_host else backend.empty)((len(X), -(-X.shape[1] // 8)), np.uint8)
    for batch in row_batches(X.shape, X.dtype, "reading"):
        bits[batch] = backend.pack_bits(X[batch])
    return bits


def packed(backend: Backend, X: Any, metric: Metric) -> Any | None:
    """Return the bits that stand for ``X`` under the metric, or None if its values have none."""
    if X.dtype.kind == "b":
        return pack_booleans(backend, X)
    parts = []
    for _, rows in host_batches(backend, X):
        is_set = rows != 0
        if not (np.isfinite(rows) if metric.name == "jaccard" else rows == is_set).all():
            return None
        parts.append(np.packbits(is_set, axis=1))
    return np.concatenate(parts)


def unpacked(bits: np.ndarray, metric: Metric) -> np.ndarray:
    """Undo `packed` on the host."""
    return np.unpackbits(bits, axis=1, count=metric.n_booleans).view(bool)
