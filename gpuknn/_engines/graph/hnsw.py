"""Writes a graph in the file format of hnswlib, as the lowest of three layers.

A search here starts from the nearest entry, and may have no path from any other. hnswlib walks
greedily down from one row, so the two upper layers are made to end at that entry. The top one has
some of the entries, the leaders, all linked to each other. The middle one has them all: a leader
links to the entries that it is among the nearest leaders of, and any other to its nearest entries.
"""

from __future__ import annotations

import math
import struct
from typing import BinaryIO

import numpy as np

from ..._core.base.progress import track_rows
from ..._core.base.types import Array, Metric
from ..._core.device.backend import Backend
from ..._core.rows.batches import batch_size
from ..._core.rows.sampling import gather
from ..._core.rows.validation import query_dtype
from ..distances.cpu import unit_vectors
from ..exact import knn_among
from .entries import GraphParts

_HEADER = struct.Struct("=6QiI3QdQ")
_EF_CONSTRUCTION = 200
"""hnswlib's default, for the rows that are added later."""
_LEADERS_OF_AN_ENTRY = 8


def write_hnswlib(file: BinaryIO, backend: Backend, graph: GraphParts, ids: np.ndarray) -> None:
    """Write rows of numbers, and their ids. Raises ValueError if float32 cannot hold a value."""
    (n_rows, width), degree = graph.vectors.shape, graph.edges.shape[1]
    metric, m = graph.compression.space.metric, max(2, degree // 2)
    entries = np.random.default_rng(0).permutation(graph.entries)
    upper_degree = max(m, 2 * math.isqrt(len(entries)))
    row = np.dtype(
        [
            ("count", np.uint32),
            ("edges", np.uint32, (max(degree, 2 * m),)),
            ("values", np.float32, (width,)),
            ("id", np.uint64),
        ]
    )
    places = row.itemsize, row.itemsize - 8, row.itemsize - 8 - 4 * width
    degrees = upper_degree, max(degree, 2 * m), m
    top = 2, int(entries[0])
    file.write(
        _HEADER.pack(0, n_rows, n_rows, *places, *top, *degrees, 1 / math.log(m), _EF_CONSTRUCTION)
    )
    for batch in track_rows(n_rows, batch_size(n_rows, 3 * row.itemsize), "writing"):
        rows = np.zeros(len(ids[batch]), row)
        rows["count"], rows["id"] = degree, ids[batch]
        rows["values"] = _values(backend.to_numpy(graph.vectors[batch]), metric)
        if degree:
            rows["edges"][:, :degree] = backend.to_numpy(graph.edges[batch])
        file.write(rows.view(np.uint8).data)

    points = gather(backend, graph.vectors, entries, query_dtype(metric, graph.vectors))
    middle = _middle_layer(backend, points, metric, upper_degree)
    leaders, written = np.arange(min(upper_degree, len(entries))), 0
    for place in np.argsort(entries):
        lists = [middle[place], leaders[leaders != place]][: 1 + (place < len(leaders))]
        layers = np.zeros((len(lists), 1 + upper_degree), np.uint32)
        for layer, links in zip(layers, lists, strict=True):
            layer[: 1 + len(links)] = len(links), *entries[links]
        file.write(bytes(4 * (entries[place] - written)))  # The rows between have no such layers.
        file.write(np.uint32(layers.nbytes).tobytes() + layers.tobytes())
        written = entries[place] + 1
    file.write(bytes(4 * (n_rows - written)))


def _values(rows: np.ndarray, metric: Metric) -> np.ndarray:
    """Under cosine, hnswlib keeps unit vectors."""
    with np.errstate(all="ignore"):
        values = (unit_vectors(rows) if metric.name == "cosine" else rows).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("hnswlib keeps float32, and the rows have values too large for that.")
    return values


def _middle_layer(backend: Backend, points: Array, metric: Metric, degree: int) -> list[np.ndarray]:
    """Return up to ``degree`` other points for each. The first ``degree`` are the leaders."""

    def nearest(rows: Array, k: int) -> np.ndarray:
        found = knn_among(backend, rows, metric, points, min(k, len(rows)), None)
        return backend.to_numpy(found[1])

    links = list(nearest(points, degree + 1))
    by_rank = nearest(points[:degree], _LEADERS_OF_AN_ENTRY).T
    for leader in range(min(degree, len(points))):
        followers = np.concatenate([np.nonzero(by_rank == leader)[1], links[leader]])
        links[leader] = followers[np.sort(np.unique(followers, return_index=True)[1])]
    return [others[others != own][:degree] for own, others in enumerate(links)]
