"""Fills the lists of an inverted-file index, and reads its rows back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from ..._core.base.types import Array
from ..._core.device.backend import Backend
from ..._core.rows.batches import row_batches, stream_batches
from ..._core.rows.joined import JoinedRows
from ..._core.rows.ownership import check_host_room
from ..._core.rows.residence import check_limit, fits
from ..._core.rows.sources import Source
from ..codes import Codes, Quantiser, make_coder, rows_of
from .ops import Lists, arrange_lists

Store: TypeAlias = Literal["device", "host"] | None
"""Where an index keeps the rows themselves."""


def min_candidates(k: int) -> int:
    """Return enough candidates to make up for a ranking in fp16, which swaps a few rows."""
    return k + max(8, k // 4)


def listed_bytes(quantiser: Quantiser, dtype: np.dtype) -> int:
    """Return what a row takes in the lists. A flat list's code is a float, or else the residual."""
    if quantiser.reads_in_place(dtype):
        return 12
    return -(-(quantiser.code_bytes or 2 * quantiser.space.columns) // 4) * 4 + 8


def _check_limit(
    backend: Backend,
    quantiser: Quantiser,
    shape: tuple[int, ...],
    dtype: np.dtype,
    store: Store,
    n_copies: int = 1,
) -> None:
    """Raise MemoryError if ``memory_limit`` has no room for the vectors and the listed codes."""
    count, width = shape
    each = n_copies * listed_bytes(quantiser, dtype) + (store == "device") * width * dtype.itemsize
    if not quantiser.bits:
        what, remedy = "vectors and lists", "fit an IVFPQIndex, whose vectors can stay on the host"
    elif store == "device":
        what, remedy = "vectors and codes", "fit with store_vectors='host'"
    else:
        size = "pq_dim or pq_bits" if quantiser.codebooks is not None else "number of bits"
        what, remedy = "codes", f"fit with a lower {size}"
    check_limit(backend, count * each, f"The {what} of {count:,} rows", remedy)


def choose_store(
    backend: Backend, quantiser: Quantiser, X: Any, dtype: np.dtype, store: Store
) -> Store:
    """Return ``"host"`` for rows that come from there and do not fit beside their codes."""
    if store != "device" or not quantiser.bits or not isinstance(X, np.ndarray | Source):
        return store
    size = len(X) * (X.shape[1] * dtype.itemsize + 2 * listed_bytes(quantiser, dtype))
    return store if fits(backend, size) else "host"


def fill_lists(
    backend: Backend,
    quantiser: Quantiser,
    X: Any,
    dtype: np.dtype,
    store: Store,
    labels: np.ndarray | None = None,
) -> tuple[Lists, Array | None]:
    """Encode ``X``, into these lists if any are given, and return the lists and the vectors.

    Only a batch of ``X`` is in the backend's memory at a time, unless it is stored there. Raises
    `BadValueError` if it is not finite.
    """
    _check_limit(backend, quantiser, X.shape, dtype, store)
    coder = make_coder(backend, quantiser)
    vectors = None if store is None else _allocate(backend, X.shape, dtype, store)

    def read(stage: str) -> Iterator[tuple[slice, Array]]:
        for batch, rows in stream_batches(backend, X, dtype, stage):
            if vectors is not None:
                _keep(backend, rows, vectors, batch, store)
            yield batch, rows

    parts = read("encoding")
    # Lists need their sizes first. With no room to keep the codes until then, read the rows twice.
    if labels is None and not fits(backend, 3 * len(X) * listed_bytes(quantiser, dtype)):
        labels = np.empty(len(X), np.int32)
        for batch, rows in read("finding lists"):
            backend.to_numpy(coder.label(rows), out=labels[batch])
        del rows
        parts = stream_batches(backend, X if vectors is None else vectors, dtype, "encoding")
    encoded = (coder.encode(rows, None if labels is None else labels[at]) for at, rows in parts)
    return arrange_lists(backend, coder, encoded, vectors, labels), vectors


def extend_lists(
    backend: Backend,
    quantiser: Quantiser,
    lists: Lists,
    rows: JoinedRows,
    kept: np.ndarray | None,
    n_new: int,
    store: Store,
) -> tuple[Lists, Array | None]:
    """As `fill_lists`, for the ``kept`` rows of other lists, or all, and then ``n_new`` more.

    Only the new rows are encoded.
    """
    _check_limit(backend, quantiser, rows.shape, rows.dtype, store, n_copies=2)
    vectors = None
    if store == "device":
        vectors = rows.copy()
    elif store == "host":
        vectors = rows.copy_to_host(backend.host_empty(rows.shape, rows.dtype))
    coder, n_kept = make_coder(backend, quantiser), len(rows) - n_new
    encoded = [lists.encoded(kept)] if n_kept else []
    if n_new:
        new = rows.last(n_new) if vectors is None else vectors[n_kept:]
        for batch in row_batches(new.shape, rows.dtype, "encoding"):
            encoded.append(coder.encode(backend.asarray(new[batch], rows.dtype)))
    return arrange_lists(backend, coder, encoded, vectors), vectors


def lists_over(backend: Backend, quantiser: Quantiser, vectors: Array) -> Lists:
    """As `fill_lists`, for rows that are in the backend's memory already and are not copied."""
    coder = make_coder(backend, quantiser)
    batches = row_batches(vectors.shape, vectors.dtype, "encoding")
    encoded = [coder.encode(vectors[batch]) for batch in batches]
    return arrange_lists(backend, coder, encoded, vectors)


def restore_lists(
    backend: Backend, quantiser: Quantiser, codes: Codes, rows: np.ndarray | None, store: Store
) -> tuple[Lists, Array | None]:
    """As `fill_lists`, from the codes and vectors that an index has left on the host."""
    shape = len(codes.labels), len(quantiser.space.mean)
    _check_limit(backend, quantiser, shape, np.dtype("f4") if rows is None else rows.dtype, store)
    if rows is None:
        return arrange_lists(
            backend, make_coder(backend, quantiser), [codes], None, codes.labels
        ), None
    if quantiser.codec is None:
        return fill_lists(backend, quantiser, rows, rows.dtype, store, codes.labels)
    if store == "device":
        vectors = backend.asarray(rows, rows.dtype)
    else:
        vectors = backend.host_empty(rows.shape, rows.dtype)
        vectors[...] = rows
    return arrange_lists(
        backend, make_coder(backend, quantiser), [codes], vectors, codes.labels
    ), vectors


def _allocate(backend: Backend, shape: tuple[int, int], dtype: np.dtype, store: Store) -> Array:
    if store == "device":
        return backend.empty(shape, dtype)
    check_host_room(math.prod(shape) * dtype.itemsize, "Fit with store_vectors=None.")
    return backend.host_empty(shape, dtype)


def _keep(backend: Backend, rows: Array, vectors: Array, batch: slice, store: Store) -> None:
    if store == "device":
        backend.write(vectors, batch.start, rows)
    else:
        backend.to_numpy(rows, out=vectors[batch])


class DecodedRows:
    """The rows that codes stand for, decoded on the host as they are indexed."""

    def __init__(
        self, quantiser: Quantiser, fetch: Callable[[], Codes], n_rows: int, dtype: np.dtype
    ) -> None:
        self._quantiser, self._fetch, self.dtype = quantiser, functools.cache(fetch), dtype
        self.shape = n_rows, len(quantiser.space.mean)

    def __len__(self) -> int:
        return self.shape[0]

    @np.errstate(over="ignore", under="ignore")
    def __getitem__(self, batch: slice | np.ndarray) -> np.ndarray:
        space, centres, gain, codec = self._quantiser
        assert codec is not None
        labels, codes, norms = (array[batch] for array in self._fetch())
        residuals = codec.decode(space, codes).astype(np.float32)
        rows = rows_of(space, centres[labels] + residuals / np.float32(gain))
        if space.metric.name == "cosine":  # The error in a zero row would give it a direction.
            excess = norms - np.einsum("ij,ij->i", residuals, residuals)
            rows[excess > (gain * space.scale) ** 2 / 8] = 0
        largest = np.finfo(self.dtype).max
        return rows.clip(-largest, largest, out=rows).astype(self.dtype, copy=False)
