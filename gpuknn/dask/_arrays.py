"""Checks of Dask arrays, and their cutting into blocks of whole rows."""

from __future__ import annotations

import math
import zlib
from numbers import Number
from typing import Any

import dask
import dask.array as da
import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._core.base.elements import BFLOAT16
from .._core.rows.batches import row_batches
from .._core.rows.interchange import on_host, origin_of, rows_on_host
from .._core.rows.validation import check_columns, check_matrix
from ..cluster._weights import check_weights
from ._cluster import current_client, explaining_losses


def is_lazy(X: Any) -> bool:
    return bool(dask.is_dask_collection(X))


def as_array(X: Any) -> Any:
    """Return a Dask array, DataFrame or Series as a Dask array."""
    return X.to_dask_array() if hasattr(X, "to_dask_array") else X


def row_blocks(X: Any, owner: Any, *, reset: bool) -> Any:
    """Return a matrix as a Dask array whose chunks are whole rows, perhaps of unknown number.

    One in the client's memory is cut into a chunk for each worker. As `check_columns` does, this
    records or checks the owner's width and feature names.
    """
    if not is_lazy(X):
        X = rows_on_host(check_columns(owner, X, origin_of(X), reset=reset))
        n_workers = max(1, len(current_client().nthreads()))
        return da.from_array(X, chunks=(-(-len(X) // n_workers), -1), name=False)
    named, X = X._meta_nonempty if hasattr(X, "columns") else None, as_array(X)
    if X.ndim == 2 and math.isnan(X.shape[1]):
        X = with_sizes(X)
    if X.ndim != 2 or 0 in X.shape or X.dtype.kind == "c":
        shape = [min(size, 2) if size >= 0 else 2 for size in X.shape]
        check_array(np.zeros(shape, X.dtype), estimator=owner, input_name="X")
    if X.dtype.kind not in "biuf" and X.dtype != BFLOAT16:
        raise ValueError(f"X must hold real numbers. Got a Dask array of {X.dtype} instead.")
    header = np.empty((1, X.shape[1])) if named is None else named
    validate_data(owner, header, reset=reset, skip_check_array=True)
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def with_sizes(array: Any) -> Any:
    """Return an array whose chunks' sizes are known. If they were not, this computes it."""
    if not any(map(math.isnan, array.shape)):
        return array
    with explaining_losses("chunk"):
        return array.copy().compute_chunk_sizes()


def blocks_of(array: Any) -> list[Any]:
    """Return a delayed value for each chunk."""
    return list(array.to_delayed().ravel())


def cut_like(column: Any, sizes: tuple[int, ...]) -> list[Any]:
    """Cut a 1-D Dask array of known size into delayed pieces of these sizes, which may be 0."""
    pieces = iter(blocks_of(column.rechunk((tuple(filter(None, sizes)),))))
    return [next(pieces) if size else None for size in sizes]


def heaviest(sample_weight: Any) -> float:
    """Return the largest of some weights. Each chunk checks its own."""
    if not is_lazy(sample_weight):
        return 1.0 if sample_weight is None else float(np.max(on_host(sample_weight)))
    with explaining_losses("chunk"):
        return float(current_client().compute(with_sizes(as_array(sample_weight)).max(), sync=True))


def weighted_blocks(X: Any, sample_weight: Any) -> list[tuple[Any, Any]]:
    """Pair each chunk of `row_blocks` with its weights, or with None."""
    if sample_weight is None:
        return [(block, None) for block in blocks_of(X)]
    if isinstance(sample_weight, Number):
        check_weights(sample_weight, 1)
        return [(block, sample_weight) for block in blocks_of(X)]
    X = with_sizes(X)
    if is_lazy(sample_weight):
        weights = with_sizes(as_array(sample_weight))
        if weights.shape != X.shape[:1]:
            raise ValueError(f"sample_weight.shape == {weights.shape}, expected {X.shape[:1]}!")
    else:
        weights = da.from_array(check_weights(sample_weight, len(X)), X.chunks[:1], name=False)
    return list(zip(blocks_of(X), cut_like(weights, X.chunks[0]), strict=True))


def check_block(block: Any, width: int, owner: str) -> Any:
    """Return a chunk as a NumPy or CuPy array, or None if it has no rows."""
    if block.shape[0] == 0:
        return None
    rows = check_matrix(block, origin_of(block), owner)
    if rows.shape[1] != width:
        raise ValueError(f"A chunk has {rows.shape[1]} features, but its Dask array has {width}.")
    return rows


def checksum(rows: Any) -> int:
    """Return the CRC-32 of a NumPy or CuPy matrix's values."""
    value = 0
    for batch in row_batches(rows.shape, rows.dtype):
        value = zlib.crc32(
            np.ascontiguousarray(rows_on_host(rows[batch])).view(np.uint8).data, value
        )
    return value


def check_unchanged(found: object, expected: object) -> None:
    """Refuse a chunk that was computed again, and came out with another size or checksum."""
    if found != expected:
        raise RuntimeError(
            "A chunk was computed again and now has other rows. Its source has changed, or is "
            "random without a seed. Fit again."
        )
