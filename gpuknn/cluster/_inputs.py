"""The arguments that the k-means estimators and functions share, and their way back out."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np
from sklearn.utils import check_array

from .. import _parameters as rules
from .._algorithms.dataset import Dataset
from .._algorithms.lloyd import Clusterable
from .._algorithms.residence import admit
from .._backends.protocol import Array, Backend, BadValueError, Metric
from .._config import resolve_precision
from .._interchange import Origin, on_host
from .._validation import reworded, working_dtype

METRIC = rules.one_of(["euclidean", "cosine"])


def deliver(backend: Backend, array: Array, origin: Origin) -> Any:
    """Convert one of the backend's arrays to the kind that the caller gave."""
    return origin.deliver(backend.to_numpy(array) if origin.gpu is None else array)


def load_dataset(
    backend: Backend,
    X: Any,
    sample_weight: Any,
    dtype: np.dtype,
    metric: Metric,
    precision: str | None,
    owner: str | None,
    n_centres: int | None = None,
) -> Dataset:
    """Bring a matrix to the backend, unless it is there or too large, and check its values."""
    weights = check_weights(sample_weight, len(X))
    rows = admit(backend, X, dtype)
    try:
        return Dataset(backend, rows, weights, metric, resolve_precision(precision), n_centres)
    except BadValueError as error:
        raise reworded(error, owner, dtype, metric) from None


def check_enough_rows(n_samples: int, n_clusters: int) -> None:
    if n_samples < n_clusters:
        raise ValueError(f"n_samples={n_samples} should be >= n_clusters={n_clusters}.")


def check_weights(sample_weight: Any, n_samples: int) -> np.ndarray | None:
    """Return one float64 weight for each row, on the host, or None for no weights."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Number):
        sample_weight = np.full(n_samples, sample_weight)
    weights: np.ndarray = check_array(
        on_host(sample_weight),
        ensure_2d=False,
        allow_nd=True,
        dtype=np.float64,
        order="C",
        input_name="sample_weight",
    )
    if weights.ndim != 1:
        raise ValueError(f"Sample weights must be 1D array or scalar, got {weights.ndim}D array.")
    if len(weights) != n_samples:
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(n_samples,)}!")
    if weights.min() < 0:
        raise ValueError("Negative values in data passed to `sample_weight`.")
    if not 0 < weights.max() < np.inf:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def check_centres(centres: Any, name: str) -> np.ndarray:
    """Return a matrix of finite float32 or float64 values on the host, perhaps the one given."""
    centres = on_host(centres)
    # check_array takes as long as a step of a small fit, so it runs only with something to do.
    is_plain = type(centres) is np.ndarray and centres.ndim == 2 and centres.size > 0
    if not (is_plain and centres.dtype.kind == "f" and np.isfinite(centres).all()):
        centres = check_array(centres, input_name=name)
    return np.ascontiguousarray(centres, working_dtype(centres))


def check_start(centres: Any, data: Clusterable, n_clusters: int) -> np.ndarray:
    """Return the caller's starting centres as a new array that suits the rows."""
    start = check_centres(centres, "init")
    sizes = {"clusters": n_clusters, "features of the data": data.rows.shape[1]}
    for (name, expected), size in zip(sizes.items(), start.shape, strict=True):
        if size != expected:
            raise ValueError(
                f"The shape of the initial centers {start.shape} does not match the number of "
                f"{name} {expected}."
            )
    if start.dtype == data.rows.dtype:
        return data.as_centres(start.copy())
    with np.errstate(over="ignore"):  # Narrowing may leave a value infinite.
        return check_centres(data.as_centres(start), "init")
