"""Chooses the copy of the rows that a graph search walks, from a few of them on the host."""

from __future__ import annotations

from typing import Literal

import numpy as np

from .._backends.protocol import Array, Backend, Compression, Metric, Space
from .quantiser import Layout, train_quantiser, usual_lists, usual_parts
from .sampling import Split
from .space import choose_space, features_of

_LARGEST = {"int8": 127.0, "fp16": 65504.0}

_ROWS_FOR_SPACE = 512
_VALUES_FOR_RANGE = 1 << 19
_MOST_ROWS_FOR_RANGE = 8192
_UNCLIPPED_SHARE = 0.998
_MOST_CLIPPING = 2.0
"""Rows this far beyond a type's range could not be told apart in it."""

_JUDGED_ROWS = 64
_JUDGED_NEIGHBORS = 16
_JUDGED_PLACES = 64
"""The judged neighbours are spread over this much of a line, to see past a row's copies."""
_LEAST_JUDGED_NEIGHBORS = 4
_MOST_ERROR = 0.4
"""In the distances to a row's neighbours, against their spread. Re-ranking makes up for less."""
_MOST_BLURRED_SHARE = 0.05


def candidates_for(kind: str | None, k: int, itopk_size: int) -> int:
    """Return how many of a walk's rows to measure exactly, to make up for their rounding."""
    if kind == "pq":
        return itopk_size
    return min(itopk_size, 2 * k + 8 if kind == "int8" else k + max(8, k // 2))


@np.errstate(all="ignore")
def choose_compression(
    backend: Backend,
    vectors: Array,
    metric: Metric,
    kind: Literal["auto", "fp16", "int8", "pq"] | None,
    neighbors: Array,
    split: Split,
    random_state: np.random.RandomState,
) -> Compression:
    """Fit a kind of compression to the rows. Raises `BadValueError` if its sample is not finite.

    ``"auto"`` is the smallest rounding that keeps the order of a k-NN graph's ``neighbors``.
    """
    n_rows, width = vectors.shape
    if kind == "pq":
        layout = Layout(usual_lists(n_rows), usual_parts(width), 8)
        codes = train_quantiser(
            backend, vectors, vectors.dtype, metric, layout, split, random_state
        )
        return Compression(kind, codes.space, quantiser=codes)

    count = min(max(_VALUES_FOR_RANGE // width, _ROWS_FOR_SPACE), _MOST_ROWS_FOR_RANGE, n_rows)
    numbers = split.walk(count)
    rows = backend.to_numpy(backend.take(vectors, numbers))
    space, _ = choose_space(rows[:_ROWS_FOR_SPACE], metric, 1)
    reaches = np.abs(features_of(space, rows)).max(axis=1)
    usual = float(np.quantile(reaches, _UNCLIPPED_SHARE, method="higher"))
    choices = {
        "int8": Compression("int8", space, _LARGEST["int8"] / (min(usual, 2.0**40) or 1)),
        "fp16": Compression("fp16", space),
        None: Compression(None, space),
    }
    if kind != "auto":
        return choices[kind]

    if neighbors.shape[1] >= _LEAST_JUDGED_NEIGHBORS:
        queries, near = _neighborhoods(backend, vectors, neighbors, space, numbers[:_JUDGED_ROWS])
        for name, largest in _LARGEST.items():
            fits = reaches.max() * choices[name].gain <= _MOST_CLIPPING * largest
            if fits and _keeps_order(choices[name], queries, near):
                return choices[name]
    return choices[None]


def _neighborhoods(
    backend: Backend, vectors: Array, neighbors: Array, space: Space, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows as queries and their neighbours as points, each (rows, 1 or n, width)."""
    lines = backend.to_numpy(backend.take(neighbors, numbers))[:, :_JUDGED_PLACES]
    lines = np.column_stack([numbers, lines[:, :: -(-lines.shape[1] // _JUDGED_NEIGHBORS)]])
    rows = backend.to_numpy(backend.take(vectors, lines.ravel()))
    points = features_of(space, rows).reshape(*lines.shape, -1)
    queries = points[:, :1]
    if space.metric.name == "inner_product":  # Moving a query would change its ranking.
        queries = queries + space.mean * space.scale
    return queries, points[:, 1:]


def _keeps_order(compression: Compression, queries: np.ndarray, near: np.ndarray) -> bool:
    """Whether rounding moves the distances to nearly every query's neighbours but little."""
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
    is_sharp = errors.std(axis=1) <= _MOST_ERROR * true.std(axis=1)
    return bool(is_sharp.mean() >= 1 - _MOST_BLURRED_SHARE)


def _scores(metric: Metric, queries: np.ndarray, near: np.ndarray) -> np.ndarray:
    """Return what a walk ranks by, less each query's first score, so that ties are exactly 0."""
    if metric.name == "inner_product":
        scores = -(queries * near).sum(axis=2)
    else:
        differences = near - queries
        scores = np.square(differences, out=differences).sum(axis=2)
    return scores - scores[:, :1]
