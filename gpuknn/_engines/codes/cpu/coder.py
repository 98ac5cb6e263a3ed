"""Encoding rows for an inverted-file index."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...._core.base.types import Metric
from ...._core.device.backend import Backend
from ...._core.device.cpu.backend import CpuBackend
from ...._core.device.cpu.parallel import Workers, balanced_slices
from ...kmeans import nearest_centres
from .. import ops
from ..ops import project_rows
from ..types import Codes, Quantiser
from .points import residuals

# Rows are encoded in batches of this many values, which bounds the temporaries.
_BATCH_VALUES = 2**22


class CpuCoder:
    """See `Coder`. Flat lists have no codes, since a search can read the vectors."""

    def __init__(self, backend: Backend, quantiser: Quantiser, n_threads: int | None) -> None:
        self._backend, self.quantiser, self._n_threads = backend, quantiser, n_threads

    def encode(self, rows: np.ndarray, labels: np.ndarray | None = None) -> Codes:
        step = max(1, _BATCH_VALUES // self.quantiser.space.columns)
        batches = [
            self._encode(rows[batch], None if labels is None else labels[batch])
            for batch in balanced_slices(len(rows), step)
        ]
        return joined_codes(batches)

    def label(self, rows: np.ndarray) -> np.ndarray:
        return self._label(project_rows(self._backend, self.quantiser.space, rows))

    def _label(self, points: np.ndarray) -> np.ndarray:
        centres, metric = self.quantiser.centres, Metric("sqeuclidean")
        return nearest_centres(self._backend, points, centres, metric, "exact")[1].astype(np.int32)

    @np.errstate(all="ignore")
    def _encode(self, rows: np.ndarray, labels: np.ndarray | None) -> Codes:
        space, centres, gain, codec = self.quantiser
        points = project_rows(self._backend, space, rows)
        labels = self._label(points) if labels is None else labels
        gaps = residuals(self.quantiser, points, labels)
        codes, norms = np.empty((len(rows), 0), np.uint8), np.zeros(len(rows))
        if codec is not None:
            codes = codec.encode(space, gaps, centres[labels], Workers(self._n_threads))
        if space.metric.name != "inner_product":
            norms += (
                np.square(gaps, dtype=float).sum(axis=1)
                if codec is None
                else codec.norms(space, gaps, codes)
            )
        if space.metric.name == "cosine":
            norms[~rows.any(axis=1)] += (gain * space.scale) ** 2
        return Codes(labels.astype(np.int32), codes, norms.astype(np.float32))


def joined_codes(batches: Sequence[Codes]) -> Codes:
    return Codes(*(np.concatenate(columns) for columns in zip(*batches, strict=True)))


@ops.make_coder.on_cpu
def make_coder(backend: CpuBackend, quantiser: Quantiser) -> CpuCoder:
    return CpuCoder(backend, quantiser, backend.n_threads)
