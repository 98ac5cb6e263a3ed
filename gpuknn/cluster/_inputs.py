"""The arguments that the k-means estimators and functions share, and their way back out."""

from __future__ import annotations

import math
import tempfile
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from .._core.base import parameters as rules
from .._core.base.config import resolve_precision
from .._core.base.host_memory import available_bytes
from .._core.base.types import Array, BadValueError, HostRows, Metric
from .._core.device.backend import Backend
from .._core.rows.batches import row_batches, stream_batches
from .._core.rows.columns import as_rows
from .._core.rows.interchange import Origin, on_host
from .._core.rows.residence import admit
from .._core.rows.sampling import gather
from .._core.rows.sources import Source
from .._core.rows.validation import reworded, working_dtype
from .._engines.kmeans import Clusterable, Dataset, kept_dtype, labels_of
from ._weights import Weighing

METRIC = rules.one_of(["euclidean", "cosine"])


def deliver(backend: Backend, array: Array, origin: Origin) -> Any:
    """Convert one of the backend's arrays to the kind that the caller gave."""
    return origin.deliver(backend.to_numpy(array) if origin.gpu is None else array)


def deliver_rows(data: Dataset, origin: Origin) -> Any:
    """Give the rows to a caller's function, in the centres' type unless they are streamed."""
    backend, rows = data.backend, data.rows
    if isinstance(data.source, Source):
        return data.source.given
    if isinstance(rows, HostRows) or rows.dtype == data.dtype:
        return deliver(backend, data.source, origin)
    if origin.gpu is None:
        return origin.deliver(backend.to_numpy(rows).astype(data.dtype))
    return origin.deliver(backend.asarray(rows, data.dtype))


class Loaded(NamedTuple):
    """A checked matrix, and those of its rows that have weight as a `Dataset`."""

    X: Any
    data: Dataset
    weighing: Weighing

    def labels(self, centres: np.ndarray, found: Array, origin: Origin) -> Any:
        """Return every row's label to the caller, given those ``found`` for the data set."""
        data = self.data
        if self.weighing.numbers is None:
            return deliver(data.backend, found, origin)
        job = data.backend, self.X, centres, data.metric, data.precision
        return origin.deliver(labels_of(*job, to_host=origin.gpu is None))


def load_dataset(
    backend: Backend,
    X: Any,
    weighing: Weighing,
    dtype: np.dtype,
    metric: Metric,
    precision: str | None,
    owner: str | None,
    n_centres: int | None = None,
    *,
    lazy: bool = False,
) -> Loaded:
    """Bring a matrix to the backend, unless it is there or too large, and check its values.

    ``n_centres`` and ``lazy`` are as for `Dataset`.
    """
    try:
        rows = admit_weighted(backend, X, weighing, dtype)
        arguments = weighing.weights, metric, resolve_precision(precision), n_centres
        return Loaded(X, Dataset(backend, rows, *arguments, lazy=lazy), weighing)
    except BadValueError as error:
        raise reworded(error, owner, dtype, metric, X=X) from None


def admit_weighted(backend: Backend, X: Any, weighing: Weighing, dtype: np.dtype) -> Array:
    """As `admit`, for the rows that have weight, or None if there are none.

    They will be computed in ``dtype``. Raises `BadValueError` if the others are not finite.
    """
    dtype = kept_dtype(X, dtype)
    if (numbers := weighing.numbers) is None:
        return admit(backend, X, dtype)
    for _, rows in stream_batches(backend, X, dtype, "checking"):
        backend.check_finite(rows)
    if not len(numbers):
        return None
    if isinstance(X, Source):
        return admit(backend, X.only(backend, numbers), dtype)
    if not isinstance(X, np.ndarray):
        return gather(backend, X, numbers, dtype)
    shape, room = (len(numbers), X.shape[1]), available_bytes()
    if room is None or 2 * math.prod(shape) * X.itemsize <= room:
        return admit(backend, X[numbers], dtype)
    with tempfile.TemporaryFile() as file:  # The rows may be a mapped file, larger than memory.
        for batch in row_batches(shape, X.dtype):
            X[numbers[batch]].tofile(file)
        return admit(backend, np.asarray(np.memmap(file, X.dtype, "c", shape=shape)), dtype)


def check_enough_rows(n_samples: int, n_clusters: int) -> None:
    if n_samples < n_clusters:
        raise ValueError(f"n_samples={n_samples} should be >= n_clusters={n_clusters}.")


def check_centres(centres: Any, name: str) -> np.ndarray:
    """Return a matrix of finite float32 or float64 values on the host, perhaps the one given."""
    centres = on_host(centres)
    # check_array takes as long as a step of a small fit, so it runs only with something to do.
    is_plain = type(centres) is np.ndarray and centres.ndim == 2 and centres.size > 0
    if not (is_plain and centres.dtype.kind == "f" and np.isfinite(centres).all()):
        centres = check_array(as_rows(centres, name), input_name=name)
    return np.ascontiguousarray(centres, working_dtype(centres))


def check_start(centres: Any, data: Clusterable, n_clusters: int) -> np.ndarray:
    """Return the caller's starting centres as an array that suits the rows, perhaps the same."""
    start = check_centres(centres, "init")
    sizes = {"clusters": n_clusters, "features of the data": data.rows.shape[1]}
    for (name, expected), size in zip(sizes.items(), start.shape, strict=True):
        if size != expected:
            raise ValueError(
                f"The shape of the initial centers {start.shape} does not match the number of "
                f"{name} {expected}."
            )
    if start.dtype == data.dtype:
        return data.as_centres(start)
    with np.errstate(over="ignore"):  # Narrowing may leave a value infinite.
        return check_centres(data.as_centres(start), "init")
