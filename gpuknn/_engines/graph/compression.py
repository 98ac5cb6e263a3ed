"""Chooses the copy of the rows that a graph search traverses, from a few of them on the host."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import row_batches
from ..._core.rows.sampling import RowSampler
from ..codes import (
    Quantiser,
    Space,
    choose_space,
    features_of,
    project_rows,
)
from ..kmeans import nearest_centres
from .codebook import train_codes
from .ops import Compression

WantedKind: TypeAlias = Literal["auto", "fp16", "int8", "pq"] | None

_LARGEST = {"int8": 127.0, "fp16": 65504.0}

_ROWS_FOR_SPACE = 512
_VALUES_FOR_RANGE = 1 << 19
_MAX_ROWS_FOR_RANGE = 8192
_UNCLIPPED_SHARE = 0.998
_MAX_CLIPPING = 2.0
"""Rows this far beyond a type's range could not be told apart in it."""

_JUDGED_ROWS = 64
_JUDGED_NEIGHBORS = 16
_JUDGED_PLACES = 64
"""The judged neighbours are spread over this many of a row's edges, to see past a row's copies."""
_MIN_JUDGED_NEIGHBORS = 4
_MAX_ERROR = 0.4
"""In the distances to a row's neighbours, against their spread. Re-ranking makes up for less."""
_MAX_BLURRED_SHARE = 0.05

_VALUES_FOR_NEW_RANGE = 1 << 15
_MIN_ROWS_FOR_NEW_RANGE = 128
_JUDGED_NEW_ROWS = 16
# New rows get more slack than a build gives, so that chance does not have every batch choose again.
_MAX_CLIPPED_NEW_SHARE = 0.03
_MAX_BLURRED_NEW_SHARE = 0.25
_FAR_FROM_CENTRES = 2.0
"""Times the old rows' residuals, beyond which codewords do not reach."""


def candidates_for(kind: str | None, k: int, itopk_size: int) -> int:
    """Return how many of a beam's rows to measure exactly, to make up for their rounding."""
    if kind == "pq":
        return itopk_size
    return min(itopk_size, 2 * k + 8 if kind == "int8" else k + max(8, k // 2))


@np.errstate(all="ignore")
def choose_compression(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    kind: WantedKind,
    neighbors: Array,
    sampler: RowSampler,
    random_state: np.random.RandomState,
    new: np.ndarray | None = None,
) -> Compression:
    """Fit a kind of compression to the rows. Raises `BadValueError` if its sample is not finite.

    ``"auto"`` is the smallest rounding that keeps the order of a k-NN graph's ``neighbors``, or
    none for rows of bytes. A rounding must also suit the rows numbered ``new``, however small a
    share they stand for.
    """
    n_rows, width = vectors.shape
    if metric.takes_bits:
        return Compression(None, Space(metric, np.zeros(width), 1.0, None, 1))
    if kind == "pq":
        codes = train_codes(backend, vectors, metric, sampler, random_state)
        return Compression(kind, codes.space, quantiser=codes)

    count = min(max(_VALUES_FOR_RANGE // width, _ROWS_FOR_SPACE), _MAX_ROWS_FOR_RANGE, n_rows)
    samples = [sampler.draw(count)] if new is None else [sampler.draw(count), new]
    rows = [_fetch(backend, vectors, numbers) for numbers in samples]
    space, _ = choose_space(rows[0][:_ROWS_FOR_SPACE], metric, 1)
    reaches = [_reaches(space, sample) for sample in rows]
    usual = max(float(np.quantile(each, _UNCLIPPED_SHARE, method="higher")) for each in reaches)
    choices = {
        "int8": Compression("int8", space, _LARGEST["int8"] / (min(usual, 2.0**40) or 1)),
        "fp16": Compression("fp16", space),
        None: Compression(None, space),
    }
    if kind != "auto":
        return choices[kind]

    if neighbors.shape[1] >= _MIN_JUDGED_NEIGHBORS and vectors.itemsize > 1:
        farthest = np.concatenate(reaches).max()
        judged = [
            _neighborhoods(backend, vectors, neighbors, space, numbers[:_JUDGED_ROWS])
            for numbers in samples
        ]
        for name, largest in _LARGEST.items():
            if farthest * choices[name].gain <= _MAX_CLIPPING * largest and all(
                _blurred_share(choices[name], *each) <= _MAX_BLURRED_SHARE for each in judged
            ):
                return choices[name]
    return choices[None]


@np.errstate(all="ignore")
def compression_for_new_rows(
    backend: Backend,
    vectors: Array,
    edges: Array,
    first: int,
    compression: Compression,
    kind: WantedKind,
    random_state: np.random.RandomState,
) -> Compression:
    """Keep a compression if it suits a sample of the rows from ``first`` on, or choose again."""
    if vectors.itemsize == 1 and compression.kind in (None, "int8"):  # There is no copy.
        return compression
    n_rows, width = vectors.shape
    count = min(max(_VALUES_FOR_NEW_RANGE // width, _MIN_ROWS_FOR_NEW_RANGE), n_rows - first)
    new = first + RowSampler(n_rows - first, random_state).draw(count)
    rows, space = backend.take(vectors, new), compression.space
    if compression.quantiser is not None:
        old = backend.take(vectors, RowSampler(first, random_state).draw(min(count, first)))
        usual, recent = (_residual(backend, compression.quantiser, each) for each in (old, rows))
        kind, suits = "pq", recent <= _FAR_FROM_CENTRES * usual
    else:
        # A sample might miss the few rows for which a larger kind was chosen.
        kind = None if compression.kind is None else kind
        suits = _are_in_range(compression, backend.to_numpy(rows))
        if suits and kind == "auto" and edges.shape[1] >= _MIN_JUDGED_NEIGHBORS:
            judged = _neighborhoods(backend, vectors, edges, space, new[:_JUDGED_NEW_ROWS])
            suits = _blurred_share(compression, *judged) <= _MAX_BLURRED_NEW_SHARE
    if suits:
        return compression
    sampler = RowSampler(n_rows, random_state)
    return choose_compression(
        backend, vectors, space.metric, kind, edges, sampler, random_state, new
    )


def _fetch(backend: Backend, vectors: Array, numbers: np.ndarray) -> np.ndarray:
    """Bring some rows to the host, within any memory limit."""
    batches = row_batches((len(numbers), vectors.shape[1]), vectors.dtype)
    return np.vstack([backend.to_numpy(backend.take(vectors, numbers[each])) for each in batches])


def _reaches(space: Space, rows: np.ndarray) -> np.ndarray:
    return np.abs(features_of(space, rows)).max(axis=1)


def _are_in_range(compression: Compression, rows: np.ndarray) -> bool:
    """Whether few rows would be clipped, and none by much. With no copy, the space must be fair."""
    kind, space, gain, _ = compression
    excess = _reaches(space, rows) * gain / _LARGEST[kind or "fp16"]
    return bool(excess.max() <= _MAX_CLIPPING and (excess > 1).mean() <= _MAX_CLIPPED_NEW_SHARE)


def _residual(backend: Backend, quantiser: Quantiser, rows: Array) -> float:
    """Return the distance from a centre that most of these rows are within."""
    centres = backend.asarray(quantiser.centres, np.float32)
    points = project_rows(backend, quantiser.space, rows)
    lengths = backend.to_numpy(
        nearest_centres(backend, points, centres, Metric("euclidean"), "exact")[0]
    )
    return float(np.quantile(lengths, 0.75))


def _neighborhoods(
    backend: Backend, vectors: Array, neighbors: Array, space: Space, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows as queries and their neighbours as points, each (rows, 1 or n, width)."""
    near = backend.to_numpy(backend.take(neighbors, numbers))[:, :_JUDGED_PLACES]
    near = np.column_stack([numbers, near[:, :: -(-near.shape[1] // _JUDGED_NEIGHBORS)]])
    rows = _fetch(backend, vectors, near.ravel())
    points = features_of(space, rows).reshape(*near.shape, -1)
    queries = points[:, :1]
    if space.metric.name == "inner_product":  # Moving a query would change its ranking.
        queries = queries + space.mean * space.scale
    return queries, points[:, 1:]


def _blurred_share(compression: Compression, queries: np.ndarray, near: np.ndarray) -> float:
    """Return the share of the queries for which rounding moves the neighbours' distances much."""
    kind, space, gain, _ = compression
    assert kind is not None
    largest, metric = _LARGEST[kind], space.metric
    queries, near = queries * gain, near * gain
    true = _scores(metric, queries, near)
    near.clip(-largest, largest, out=near)
    if kind == "int8":
        steps = np.abs(queries).max(axis=2, keepdims=True) / largest
        queries = np.rint(queries / np.where(steps > 0, steps, 1)) * steps
        near = np.rint(near, out=near)
    else:
        near = near.astype(np.float16)
    errors = _scores(metric, queries, near) - true
    is_sharp = errors.std(axis=1) <= _MAX_ERROR * true.std(axis=1)
    return float((~is_sharp).mean())


def _scores(metric: Metric, queries: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Return what a search ranks by, less each query's first score, so that ties are exactly 0."""
    if metric.name == "inner_product":
        scores = -(queries * near).sum(axis=2)
    else:
        differences = near - queries
        scores = np.square(differences, out=differences).sum(axis=2)
    return scores - scores[:, :1]
