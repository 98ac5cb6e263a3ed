"""Measures how closely an index's codes stand for some rows, while those are at hand."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._core.device.backend import Backend
from ..codes import Codes, Quantiser, make_coder
from ..distances.cpu import unit_vectors
from ..index import find_truths
from .filling import DecodedRows
from .ops import Lists

_NEIGHBOR = 10
_PROBES = 8
_STANDARD_ERRORS = 2.0


class CodeErrors(NamedTuple):
    """For each of some rows."""

    lengths: np.ndarray
    """Its distance from its decoded self, among the points of the `Space`."""
    blurs: np.ndarray
    """That over the distance to its tenth neighbour, up to 1. Codes lose recall in proportion."""

    def means(self) -> tuple[float, float]:
        """Return the mean of each."""
        return float(self.lengths.mean()), float(self.blurs.mean())

    def ratio_to(self, usual: tuple[float, float]) -> float:
        """Return how many times larger than other `means` they surely are, in either way."""
        tiny = float(np.finfo(np.float32).eps)
        return max(
            float(each.mean() - _STANDARD_ERRORS * each.std() / len(each) ** 0.5) / max(mean, tiny)
            for each, mean in zip(self, usual, strict=True)
        )


@np.errstate(all="ignore")
def measure_code_errors(
    backend: Backend, quantiser: Quantiser, lists: Lists, sample: np.ndarray, new: Any | None = None
) -> CodeErrors:
    """Measure rows on the host, whose neighbours are in the ``lists`` or among the ``new`` rows.

    Raises `BadValueError` if they are not finite.
    """
    metric, scale = quantiser.space.metric, quantiser.space.scale
    rows = backend.asarray(sample, sample.dtype)
    codes = Codes(*map(backend.to_numpy, make_coder(backend, quantiser).encode(rows)))
    decoded = DecodedRows(quantiser, lambda: codes, len(sample), np.dtype(np.float64))[:]
    true = unit_vectors(sample) if metric.name == "cosine" else sample
    lengths = np.linalg.norm(np.nan_to_num((decoded - true) * scale).clip(-1e12, 1e12), axis=1)
    if metric.name == "inner_product":  # Its neighbours are not near.
        return CodeErrors(lengths, lengths.clip(max=1))

    k = min(_NEIGHBOR, int(lists.sizes.sum()))
    reaches = backend.to_numpy(lists.search(rows, k, _PROBES, None)[0])[:, -1]
    if new is not None and len(new) >= k:
        truth = find_truths(backend, new, new.dtype, metric, rows, None, {k: len(sample)})[k]
        reaches = np.minimum(reaches, truth.distances[:, k - 1])
    if metric.name != "euclidean":
        reaches = np.sqrt(reaches * (2 if metric.name == "cosine" else 1))
    return CodeErrors(lengths, np.nan_to_num(lengths / (reaches * np.float64(scale))).clip(max=1))
