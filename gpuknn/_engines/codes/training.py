"""Trains the lists and the codec of an inverted-file index on a sample of its rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.base.memory_limit import BATCH_SHARE, share_of_limit
from ..._core.base.progress import Stage
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import row_batches
from ..._core.rows.sampling import RowSampler, gather
from ..kmeans import Dataset, balanced_kmeans
from .mixing import GROUP, draw_signs
from .ops import project_rows
from .product import TRAINING_ROWS, train_product_codec
from .scalar import ScalarCodec
from .space import choose_space, even_rotation, is_worth_rotating, power_of_two_for
from .types import Quantiser, Space

_EUCLIDEAN = Metric("euclidean")

_ROWS_FOR_SPACE = 512
_ROWS_FOR_ROTATION = 4096
_ROWS_FOR_GAIN = 1024
_ROWS_PER_LIST = 256
_MIN_ROWS_PER_CENTRE = 16
_SAMPLE_BYTES = 512 << 20
_ROWS_PER_SAMPLED = 400
"""An index of many more rows than that holds has room for a larger sample."""
_LIST_STEPS = 8

_USUAL_RESIDUAL = 64.0
_MIN_RESIDUAL = 1 / 64
"""However tight the lists are, a row as far out as the data's spread must still fit in fp16."""


class Layout(NamedTuple):
    """The sizes of an inverted-file index. Flat lists have one part of no bits."""

    n_lists: int
    parts: int = 1
    bits: int = 0
    is_scalar: bool = False
    """Whether each column has a code of its own, in a mixed space."""


def usual_lists(n_rows: int) -> int:
    """Return the number of lists at which finding a list costs as much as scanning it."""
    return round(math.sqrt(n_rows))


def usual_parts(width: int) -> int:
    """Return a number of parts that needs little padding: wide rows bear more compression."""
    return -(-width // (1 if width < 8 else 2 if width <= 128 else 4))


def training_rows(shape: tuple[int, ...], layout: Layout, sampler: RowSampler) -> np.ndarray:
    """Return the numbers of all the rows that `train_quantiser` may gather."""
    count = max(_sample_size(shape, layout), _ROWS_FOR_ROTATION)
    return sampler.training(count, minimum=layout.n_lists)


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
    if layout.is_scalar:
        space = space._replace(signs=draw_signs(X.shape[1], random_state))
    numbers = sampler.training(_sample_size(X.shape, layout), minimum=layout.n_lists)
    points = _project(backend, X, dtype, space, numbers)

    data = Dataset(backend, points, None, _EUCLIDEAN, "exact", layout.n_lists)
    # Two levels save products but add waits, which is a gain only on the CPU.
    on_cpu = backend.name == "cpu"
    with Stage("training lists"):
        balanced_kmeans(
            data, layout.n_lists, random_state, hierarchical=on_cpu, max_iter=_LIST_STEPS
        )
    quantiser = Quantiser(space, data.partition.centres(), _choose_gain(data), None)
    if not layout.bits:
        return quantiser
    if layout.is_scalar:
        return quantiser._replace(codec=ScalarCodec(layout.bits))
    labels = data.partition.labels()
    del data
    codec = train_product_codec(backend, quantiser, points, labels, layout.bits)
    return quantiser._replace(codec=codec)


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


def _sample_size(shape: tuple[int, ...], layout: Layout) -> int:
    n_rows, width = shape
    columns = Space(_EUCLIDEAN, np.empty(width), 1.0, None, layout.parts).columns
    columns = -(-width // GROUP) * GROUP if layout.is_scalar else columns
    n_codewords = 2**layout.bits if layout.bits and not layout.is_scalar else 0
    wanted = max(_ROWS_PER_LIST * layout.n_lists, TRAINING_ROWS if n_codewords else 0)
    size = max(_SAMPLE_BYTES, n_rows // _ROWS_PER_SAMPLED * 4 * columns)
    minimum = _MIN_ROWS_PER_CENTRE * max(layout.n_lists, n_codewords)
    return max(minimum, min(wanted, share_of_limit(BATCH_SHARE, size) // (4 * columns)))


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
