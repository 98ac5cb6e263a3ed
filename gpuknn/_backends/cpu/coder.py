"""Encoding rows for an inverted-file index."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..protocol import Backend, Codes, Metric, Quantiser
from .codewords import Codewords
from .lists import CpuLists
from .parallel import Workers, balanced_slices
from .points import residuals, split_parts

# Rows are encoded in batches of this many values, which bounds the temporaries.
_BATCH_VALUES = 2**22


class CpuCoder:
    """See `Coder`. Flat lists have no codes, since a search can read the vectors."""

    def __init__(self, backend: Backend, quantiser: Quantiser, n_threads: int | None) -> None:
        self._backend, self._quantiser, self._n_threads = backend, quantiser, n_threads
        space, _, _, codebooks = quantiser
        self._codewords = None if codebooks is None else Codewords(codebooks, space.columns)

    def encode(self, rows: np.ndarray, labels: np.ndarray | None = None) -> Codes:
        step = max(1, _BATCH_VALUES // self._quantiser.space.columns)
        batches = [
            self._encode(rows[batch], None if labels is None else labels[batch])
            for batch in balanced_slices(len(rows), step)
        ]
        return _concatenate(batches)

    def arrange(self, batches: Sequence[Codes], vectors: np.ndarray | None) -> CpuLists:
        codes = _concatenate(batches)
        return CpuLists(
            self._backend, self._quantiser, self._codewords, codes, vectors, self._n_threads
        )

    @np.errstate(all="ignore")
    def _encode(self, rows: np.ndarray, labels: np.ndarray | None) -> Codes:
        space, centres, gain, _ = self._quantiser
        points = self._backend.project(space, rows)
        if labels is None:
            _, labels = self._backend.nearest(points, centres, Metric("sqeuclidean"), "exact")
        decoded = residuals(self._quantiser, points, labels)
        codes = np.empty((len(rows), 0), np.uint8)
        if self._codewords is not None:
            codes = self._codewords.encode(split_parts(space, decoded), Workers(self._n_threads))
            decoded = self._codewords.decode(codes)
        norms = np.zeros(len(rows))
        if space.metric.name != "inner_product":
            norms += np.square(decoded, dtype=np.float64).sum(axis=1)
        if space.metric.name == "cosine":
            norms[~rows.any(axis=1)] += (gain * space.scale) ** 2
        return Codes(labels.astype(np.int32), codes, norms.astype(np.float32))


def _concatenate(batches: Sequence[Codes]) -> Codes:
    return Codes(*(np.concatenate(columns) for columns in zip(*batches, strict=True)))
