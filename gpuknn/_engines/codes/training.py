"""Trains the lists and the codebooks of an inverted-file index on a sample of its rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import Stage, track
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import row_batches
from ..._core.rows.sampling import RowSampler, gather
from ..kmeans import Dataset, balanced_kmeans, make_partition
from .ops import project_rows, split_residuals
from .space import choose_space, even_rotation, is_worth_rotating, power_of_two_for
from .types import Quantiser, Space

_EUCLIDEAN = Metric("euclidean")

_ROWS_FOR_SPACE = 512
_ROWS_FOR_ROTATION = 4096
_ROWS_FOR_GAIN = 1024
_ROWS_FOR_CODEBOOKS = 32768
_ROWS_PER_LIST = 256
_MIN_ROWS_PER_CENTRE = 16
_SAMPLE_BYTES = 512 << 20
_POOL_PER_CODEWORD = 4
_CODEBOOK_SHARE = 7 / 8
"""Of what is left of a memory limit. Their training needs next to no workspace."""

_LIST_STEPS = 8
_CODEBOOK_STEPS = 10

_USUAL_RESIDUAL = 64.0
_MIN_RESIDUAL = 1 / 64
"""However tight the lists are, a row as far out as the data's spread must still fit in fp16."""


class Layout(NamedTuple):
    """The sizes of an inverted-file index. Flat lists have one part of no bits."""

    n_lists: int
    parts: int = 1
    bits: int = 0


def usual_lists(n_rows: int) -> int:
    """Return the number of lists at which finding a list costs as much as scanning it."""
    return round(math.sqrt(n_rows))


def usual_parts(width: int) -> int:
    """Return a number of parts that needs little padding: wide rows bear more compression."""
    return -(-width // (1 if width < 8 else 2 if width <= 128 else 4))


def train_quantiser(
    backend: Backend,
    X: Any,
    dtype: np.dtype,
    metric: Metric,
    layout: Layout,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> Quantiser:
    """Learn from a sample of ``X`` as ``dtype``. Raises `BadValueError` if it is not finite."""
    space = _train_space(backend, X, dtype, metric, layout, sampler)
    numbers = sampler.training(_sample_size(layout, space), minimum=layout.n_lists)
    points = _project(backend, X, dtype, space, numbers)

    data = Dataset(backend, points, None, _EUCLIDEAN, "exact")
    # Two levels save products but add waits, which is a gain only on the CPU.
    on_cpu = backend.name == "cpu"
    with Stage("training lists"):
        balanced_kmeans(
            data, layout.n_lists, random_state, hierarchical=on_cpu, max_iter=_LIST_STEPS
        )
    quantiser = Quantiser(space, data.partition.centres(), _choose_gain(data), None)
    if not layout.bits:
        return quantiser
    labels = data.partition.labels()
    del data
    count = _codebook_rows(layout, space)
    sample = points[:count], labels[:count]
    return quantiser._replace(codebooks=_train_codebooks(backend, quantiser, *sample, layout.bits))


def _train_space(
    backend: Backend, X: Any, dtype: np.dtype, metric: Metric, layout: Layout, sampler: RowSampler
) -> Space:
    def from_rows(count: int) -> tuple[Space, np.ndarray]:
        rows = backend.to_numpy(gather(backend, X, sampler.training(count), dtype))
        return choose_space(rows, metric, layout.parts)

    space, features = from_rows(_ROWS_FOR_SPACE)
    if not is_worth_rotating(space, features, layout.bits):
        return space
    space, features = from_rows(_ROWS_FOR_ROTATION)
    return space._replace(rotation=even_rotation(space, features, layout.bits))


def _sample_size(layout: Layout, space: Space) -> int:
    wanted = max(_ROWS_PER_LIST * layout.n_lists, _ROWS_FOR_CODEBOOKS if layout.bits else 0)
    room = share_of_limit(BATCH_SHARE, _SAMPLE_BYTES)
    minimum = _MIN_ROWS_PER_CENTRE * max(layout.n_lists, 2**layout.bits)
    return max(minimum, min(wanted, room // (4 * space.columns)))


def _codebook_rows(layout: Layout, space: Space) -> int:
    """Each part of a row takes its residual, and a label, a distance and a nearest codeword."""
    each = 4 * space.columns + 16 * layout.parts
    fitting = share_of_limit(_CODEBOOK_SHARE, _ROWS_FOR_CODEBOOKS * each) // each
    return max(fitting, _POOL_PER_CODEWORD * 2**layout.bits)


def _project(backend: Backend, X: Any, dtype: np.dtype, space: Space, numbers: np.ndarray) -> Array:
    batches = list(row_batches((len(numbers), X.shape[1]), dtype))
    if len(batches) == 1:
        return project_rows(backend, space, gather(backend, X, numbers, dtype))
    points = backend.empty((len(numbers), space.columns), np.float32)
    for batch in batches:
        points[batch] = project_rows(backend, space, gather(backend, X, numbers[batch], dtype))
    return points


def _choose_gain(data: Dataset) -> float:
    lengths = np.sort(data.backend.to_numpy(data.partition.distances()[:_ROWS_FOR_GAIN]))
    usual = max(float(lengths[len(lengths) * 3 // 4]), _MIN_RESIDUAL)
    return power_of_two_for(usual, _USUAL_RESIDUAL)


def _train_codebooks(
    backend: Backend, quantiser: Quantiser, points: Array, labels: Array, bits: int
) -> np.ndarray:
    """Run k-means on every part of the points' residuals at once."""
    size, parts, width = 2**bits, quantiser.space.parts, quantiser.space.part_width
    pool = slice(_POOL_PER_CODEWORD * size)
    residuals = split_residuals(backend, quantiser, points[pool], labels[pool])
    candidates = backend.to_numpy(residuals).reshape(parts, -1, width)
    if len(points) <= size:  # Each row can have a codeword of its own.
        return candidates[:, np.arange(size) % len(points)].astype(np.float16, order="C")

    residuals = split_residuals(backend, quantiser, points, labels)
    partition = make_partition(backend, residuals, None, _EUCLIDEAN, "exact", groups=parts)
    partition.place(seed_codewords(candidates, size))
    for _ in track(range(_CODEBOOK_STEPS), "training codebooks"):
        if partition.step().changed == 0:
            break
    return partition.centres().reshape(parts, size, width).astype(np.float16)


def seed_codewords(candidates: np.ndarray, size: int) -> np.ndarray:
    """Return ``size`` seeds for each part, from float32 ones of shape (parts, count, width).

    The best codewords lie farther out than the rows do, the more so the narrower the part, and
    k-means is slow to move them there. So this takes all the longest candidates, and ever fewer of
    the shorter ones. It does nearly as well as k-means++, with no work for the backend.
    """
    parts, count, width = candidates.shape
    lengths = np.square(candidates).reshape(-1, width) @ np.ones(width, np.float32)
    # Positive floats sort as their bits do, whose lowest can carry a place faster than argsort.
    mask = (1 << count.bit_length()) - 1
    keys = lengths.view(np.int32).reshape(parts, count) & ~mask | np.arange(count, dtype=np.int32)
    keys.sort(axis=1)
    steps = np.arange(size)
    ranks = steps + ((count - size) * (steps / size) ** (1 + 3 / width)).astype(np.int64)
    chosen = (keys[:, count - 1 - ranks] & mask) + count * np.arange(parts)[:, None]
    return candidates.reshape(-1, width).take(chosen.ravel(), axis=0) * (1 + 0.2 / width)
