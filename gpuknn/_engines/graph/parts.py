"""Cuts the rows into overlapping parts, for a graph that is too large to build at once.

A row belongs to the part of its nearest centre, and takes its edges from that part's graph. So that
those can cross a border, it is also a guest in the other parts whose centres are nearly as near.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._core.base.progress import Stage, track_rows
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size, query_bytes
from ..._core.rows.sampling import RowSampler, gather
from ..._core.rows.validation import query_dtype
from ..codes import Layout, rows_of, train_quantiser
from ..exact import knn, prepare_index

_VISITS = 1.0
"""As a guest, for the average row."""
_MAX_VISITS = 3
_SLACK = 1.25
"""Room for parts that are larger than the average."""
_SAMPLE_ROWS = 4096


class Part(NamedTuple):
    """The numbers of some distinct rows: first those that belong here, and then the guests."""

    members: np.ndarray
    n_own: int


class _Cell(NamedTuple):
    """What a batch of rows gives a centre."""

    own: np.ndarray
    guests: np.ndarray
    gaps: np.ndarray
    """How much farther this centre is from each guest than its own."""


def overlapping_parts(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    size: int,
    min_size: int,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> Iterator[Part]:
    """Yield parts of ``min_size`` to ``size`` rows, which is less than all and several times that.

    ``vectors`` may be on the host. Raises `BadValueError` if they are not finite.
    """
    n_centres = math.ceil(_SLACK * (1 + _VISITS) * len(vectors) / size)
    nearness = metric if metric.name == "cosine" or metric.takes_bits else Metric("euclidean")
    centres = _centres(backend, vectors, nearness, n_centres, sampler, random_state)
    cells = _fill_cells(backend, vectors, nearness, centres, sampler)
    spare = sampler.draw(min_size)
    with Stage("part", len(cells)) as stage:
        while cells:
            own, guests, gaps = map(np.concatenate, zip(*cells.pop(), strict=True))
            yield from _fitted(own, guests, gaps, size, spare)
            stage.advance()


def _centres(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    count: int,
    sampler: RowSampler,
    random_state: np.random.RandomState,
) -> Array:
    """Return centres with about as many rows each. Bits are taken for the numbers 0 and 1."""
    rows, dtype = vectors, query_dtype(metric, vectors)
    if metric.takes_bits:
        numbers = sampler.draw(min(_SAMPLE_ROWS, len(vectors)))
        rows = np.unpackbits(backend.to_numpy(backend.take(vectors, numbers)), axis=1)
        sampler = RowSampler(len(rows), random_state)
    means = Metric("euclidean") if metric.takes_bits else metric
    space, points, *_ = train_quantiser(
        backend, rows, rows.dtype, means, Layout(count), sampler, random_state
    )
    centres = rows_of(space, points)
    if metric.takes_bits:
        return backend.asarray(np.packbits(centres > 0.5, axis=1), dtype)
    return backend.asarray(centres.clip(-np.finfo(dtype).max, np.finfo(dtype).max), dtype)


@np.errstate(all="ignore")
def _fill_cells(
    backend: Backend, vectors: Array, metric: Metric, centres: Array, sampler: RowSampler
) -> list[list[_Cell]]:
    """Give each centre its rows and its guests, in one pass."""
    (n_rows, width), dtype = vectors.shape, centres.dtype
    index, k = prepare_index(backend, centres, metric), min(1 + _MAX_VISITS, len(centres))

    def nearest(rows: Array) -> tuple[np.ndarray, np.ndarray]:
        distances, labels = map(backend.to_numpy, knn(backend, index, rows, k, "exact"))
        gaps = np.subtract(distances[:, 1:], distances[:, :1])
        gaps /= distances[:, 1:]
        return labels.astype(np.min_scalar_type(len(centres))), gaps.astype(np.float32, copy=False)

    size = batch_size(n_rows, query_bytes(width, dtype, k) + width * vectors.dtype.itemsize)
    _, gaps = nearest(gather(backend, vectors, sampler.draw(min(_SAMPLE_ROWS, size)), dtype))
    max_gap = np.quantile(np.nan_to_num(gaps), _VISITS / (k - 1))
    cells: list[list[_Cell]] = [[] for _ in range(len(centres))]
    for batch in track_rows(n_rows, size, "finding parts"):
        labels, gaps = nearest(backend.asarray(vectors[batch], dtype))
        places = np.flatnonzero(gaps <= max_gap).astype(np.int32)
        numbers = np.arange(batch.start, batch.start + len(labels), dtype=np.int32)
        (own,) = _grouped(labels[:, 0], len(cells), numbers)
        visits = labels[:, 1:].take(places), len(cells), places // (k - 1) + batch.start
        for cell, *found in zip(cells, own, *_grouped(*visits, gaps.take(places)), strict=True):
            cell.append(_Cell(*found))
    return cells


def _grouped(labels: np.ndarray, count: int, *arrays: np.ndarray) -> list[list[np.ndarray]]:
    """Split each array by the labels, which are narrow enough to sort by radix."""
    order, ends = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=count).cumsum()
    return [np.split(array.take(order), ends[:-1]) for array in arrays]


def _fitted(
    own: np.ndarray, guests: np.ndarray, gaps: np.ndarray, size: int, spare: np.ndarray
) -> Iterator[Part]:
    """Yield a centre's rows with its nearest guests, and at least as many rows as are ``spare``.

    Rows that no centres can tell apart, such as copies, may be too many. They are dealt out, and
    each share has some of the next for guests.
    """
    n_shares = math.ceil(len(own) * _SLACK / size)
    for share in range(n_shares):
        members = own[share::n_shares]
        n_own = len(members)
        if n_shares > 1:
            others = own[(share + 1) % n_shares :: n_shares][: (size - n_own) // 2]
            members = np.concatenate([members, others])
        room = size - len(members)
        near = (
            guests if len(guests) <= room else np.sort(guests[np.argpartition(gaps, room)[:room]])
        )
        members = np.concatenate([members, near])
        if len(members) < len(spare):
            members = np.concatenate([members, np.setdiff1d(spare, members)])
        yield Part(members, n_own)
