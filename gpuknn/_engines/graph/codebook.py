"""Trains the product codes that a graph search traverses.

Their parts share one codebook. A search can then keep it on the chip, where it has no room for a
codebook for each part, nor time to build a table for each query.
"""

from __future__ import annotations

import numpy as np

from ..._core.base.progress import Stage
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size
from ..._core.rows.sampling import RowSampler
from ..codes import (
    Layout,
    ProductCodec,
    Quantiser,
    project_rows,
    train_quantiser,
    usual_lists,
    usual_parts,
)
from ..kmeans import Dataset, nearest_centres, run_lloyd
from .ops import CODED_LENGTH

_EUCLIDEAN = Metric("euclidean")
_MAX_CENTRES = 4096
"""Every query is measured against them all."""
_TRAINING_PARTS = 32768
_MIN_TRAINING_ROWS = 512
_TRAINING_STEPS = 10


def train_codes(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> Quantiser:
    """Learn from a sample of the rows. Raises `BadValueError` if that is not finite."""
    n_rows, width = vectors.shape
    layout = Layout(min(usual_lists(n_rows), _MAX_CENTRES), usual_parts(width), 8)
    quantiser = train_quantiser(
        backend, vectors, vectors.dtype, metric, layout, sampler, random_state
    )
    return with_one_codebook(backend, vectors, quantiser)


def with_one_codebook(backend: Backend, vectors: Array, quantiser: Quantiser) -> Quantiser:
    """Return a quantiser whose parts share a codebook. If theirs differ, they seed that."""
    space, codebooks = quantiser.space, quantiser.codebooks
    assert codebooks is not None
    if (codebooks == codebooks[0]).all():
        return quantiser
    count = min(max(_TRAINING_PARTS // space.parts, _MIN_TRAINING_ROWS), len(vectors))
    count = batch_size(count, 12 * space.columns + 64 * space.parts)
    numbers = RowSampler(len(vectors), np.random.RandomState(0)).draw(count)
    residuals = _residuals(backend, quantiser, backend.take(vectors, numbers))
    lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
    parts = space.split(residuals * (CODED_LENGTH / np.where(lengths > 0, lengths, 1)))

    places, parts = np.arange(codebooks.shape[1]), parts.reshape(-1, space.part_width)
    if len(parts) <= len(places):  # Each can have a codeword of its own.
        codebook = parts[places % len(parts)]
    else:
        data = Dataset(backend, backend.asarray(parts, np.float32), None, _EUCLIDEAN, "exact")
        seeds = codebooks[places % space.parts, places].astype(np.float32)
        with Stage("training the codebook"):
            run_lloyd(data, seeds, _TRAINING_STEPS, 0.0)
        codebook = data.partition.centres().clip(-CODED_LENGTH, CODED_LENGTH)
    shared = np.tile(codebook.astype(np.float16), (space.parts, 1, 1))
    return quantiser._replace(codec=ProductCodec(shared))


def _residuals(backend: Backend, quantiser: Quantiser, rows: Array) -> np.ndarray:
    points = project_rows(backend, quantiser.space, rows)
    centres = backend.asarray(quantiser.centres, np.float32)
    labels = nearest_centres(backend, points, centres, _EUCLIDEAN, "exact")[1]
    return backend.to_numpy(points).astype(np.float64) - quantiser.centres[backend.to_numpy(labels)]
