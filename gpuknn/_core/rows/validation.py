"""Checks of input data, by scikit-learn itself wherever that needs no trip through the host."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.validation import validate_data

from ..base.elements import BFLOAT16, ELEMENTS, FLOAT32, FLOAT64, UINT8
from ..base.types import BadValueError, Metric
from .batches import row_batches
from .columns import RaggedError, as_rows, in_own_type, is_sparse
from .integers import NO_CODES, encode, find_rounded, refuse_rounded
from .interchange import Origin, on_host, view_of
from .ownership import check_host_room
from .sources import Source, as_source, read_whole

# The first is what anything else becomes. The backends convert the rest as they copy them.
_DTYPES = [FLOAT64, *ELEMENTS]
_IF_TOO_SPARSE = (
    "Keep fewer features, as with TruncatedSVD or max_features. Rows stay sparse under Euclidean "
    "k-means and cosine neighbours."
)


def check_matrix(X: Any, origin: Origin, owner: Any, name: str = "X") -> Any:
    """Return ``X`` as a non-empty 2-D NumPy or CuPy array of real numbers.

    Its values are left for the backend to check: see `reworded`.
    """
    X = view_of(X, origin)
    is_array = origin.gpu is not None or type(X) is np.ndarray
    if is_array and X.ndim == 2 and X.size > 0 and X.dtype in ELEMENTS:
        return X
    if origin.gpu is not None:
        _refuse_device_array(X, owner, name)
    X = in_own_type(read_whole(as_rows(X, name)))
    if isinstance(X, np.ndarray) and not X.dtype.isnative:
        X = X.astype(X.dtype.newbyteorder())
    return check_array(X, dtype=_DTYPES, ensure_all_finite=False, estimator=owner, input_name=name)


def check_rows(estimator: Any, X: Any, origin: Origin, *, reset: bool) -> Any:
    """As `check_columns`, and see that no integer is rounded to a wrong answer.

    Under the hamming metric, those that float64 does not hold become the estimator's codes.
    A `Source` checks its values as they are read.
    """
    if origin.gpu is None:
        X = as_rows(X)
    rows = _check_columns(estimator, X, origin, reset)
    if X is rows and rows.itemsize < 8:
        return rows
    if type(rows) is Source:
        rows.metric = _metric_of(estimator, reset)
        if rows.metric != "hamming" or not rows.has_long_integers:
            return rows
        X = rows = read_whole(rows)  # Codes are given to all the values at once.
    if (rounded := find_rounded(X, rows)) is None:
        return rows
    if (metric := _metric_of(estimator, reset)) != "hamming":
        refuse_rounded(rounded, metric)
        return rows
    if reset:
        estimator._integer_codes = rounded.added_to(NO_CODES)
    return encode(rows, rounded, vars(estimator).get("_integer_codes", NO_CODES))


def _metric_of(estimator: Any, reset: bool) -> Any:
    fitted = vars(estimator).get("effective_metric_") or vars(estimator).get("_fitted_metric")
    return estimator.metric if reset else fitted


def check_columns(estimator: Any, X: Any, origin: Origin, *, reset: bool) -> Any:
    """As `check_matrix`, and record or check the estimator's width and feature names.

    A source is returned as a `Source`, and is not read whole.
    """
    return _check_columns(estimator, as_rows(X), origin, reset)


def _check_columns(estimator: Any, X: Any, origin: Origin, reset: bool) -> Any:
    # validate_data takes as long as a small search, so it runs only with something to say.
    if origin.gpu is None and hasattr(X, "columns"):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return check_matrix(X, origin, estimator)
    if origin.gpu is None and type(X) is not np.ndarray:
        X = as_source(X)
    rows = X if type(X) is Source else check_matrix(X, origin, estimator)
    has_names = "feature_names_in_" in vars(estimator)
    if reset and not has_names:
        estimator.n_features_in_ = rows.shape[1]
    elif has_names or rows.shape[1] != estimator.n_features_in_:
        validate_data(estimator, rows, reset=reset, skip_check_array=True)
    return rows


def has_no_rows(X: Any) -> bool:
    """Whether an array, a table, a source or a list is empty."""
    if hasattr(X, "shape"):
        return tuple(X.shape)[:1] == (0,)
    return isinstance(X, Sized) and not isinstance(X, str) and not len(X)


def dense_batches(X: Any, owner: Any) -> Iterator[Any]:
    """Make sparse queries dense a batch at a time, for a model that was fitted on dense rows."""
    rows = check_sparse(X, owner)
    return (_named_like(X, rows[batch].toarray()) for batch in row_batches(X.shape, FLOAT64))


def dense(X: Any, owner: Any) -> Any:
    """Make sparse rows dense, for what scikit-learn cannot do with them either."""
    rows = check_sparse(X, owner)
    size, advice = math.prod(rows.shape) * rows.dtype.itemsize, _IF_TOO_SPARSE
    check_host_room(size, advice, "the sparse rows, made dense")
    return _named_like(X, rows.toarray())


def _named_like(X: Any, rows: np.ndarray) -> Any:
    return (
        rows if issparse(X) else sys.modules["pandas"].DataFrame(rows, None, X.columns, copy=False)
    )


def check_sparse(X: Any, owner: Any) -> Any:
    """Return a sparse matrix as `canonical` CSR, once its shape and values are checked."""
    with naming_rows(X=X):
        return check_array(canonical(X), accept_sparse="csr", estimator=owner, input_name="X")


def as_matrix(X: Any) -> Any:
    """Return what `is_sparse` as SciPy's matrix."""
    return X if issparse(X) else X.sparse.to_coo().tocsr()


def canonical(X: Any, *, is_graph: bool = False) -> Any:
    """Return a sparse matrix with its entries in order, and each stored once, and else ``X``.

    scikit-learn's loops assume that, and some of its steps and SciPy's bring it about in place.
    This copies instead. A graph keeps its order, which is by distance, unless an entry is repeated.
    """
    if not issparse(X) or not hasattr(X, "sum_duplicates"):
        return X
    if X.format != "coo":  # A new header, since the matrix's own note of its order may be stale.
        X = type(X)((X.data, X.indices, X.indptr), shape=X.shape)
    if X.has_canonical_format:
        return X
    summed = X.copy()
    summed.sum_duplicates()
    return X.copy() if is_graph and summed.nnz == X.nnz else summed


def for_scikit_learn(X: Any, metric: Any) -> Any:
    """Return input on the host, in a form that scikit-learn measures rightly."""
    try:
        X = canonical(on_host(read_whole(as_rows(X))), is_graph=metric == "precomputed")
    except RaggedError:
        if not callable(metric):  # A function may measure sequences of any length.
            raise
    if X is not None and not callable(metric):  # A function gets the values as they are.
        values = as_matrix(X).tocsr().data if is_sparse(X) else X
        refuse_rounded(find_rounded(values, np.asarray(values)), metric)
    return X


def _refuse_device_array(X: Any, owner: Any, name: str) -> None:
    """Raise the error that scikit-learn has for an array of this shape and type."""
    if X.dtype.kind in "biufc" or X.dtype == BFLOAT16:
        zeros = np.broadcast_to(X.dtype.type(0), X.shape)
        check_array(zeros, dtype=None, estimator=owner, input_name=name)
    raise ValueError(f"Arrays of {X.dtype} are not supported on a GPU; convert them to float32.")


def working_dtype(*arrays: Any) -> np.dtype:
    """Return float32 if that holds all the arrays' floats exactly, and otherwise float64."""
    for array in arrays:
        if (dtype := array.dtype).itemsize > 4 or (dtype.kind != "f" and dtype != BFLOAT16):
            return FLOAT64
    return FLOAT32


def query_dtype(metric: Metric, *arrays: Any) -> np.dtype:
    """Return the type in which queries reach an operation: the `working_dtype` or, for bits, uint8.

    Raises ValueError if the metric takes bits, and an array has another type.
    """
    if not metric.takes_bits:
        return working_dtype(*arrays)
    for array in arrays:
        if array.dtype != UINT8:
            raise ValueError(
                f"The {metric.name} metric takes uint8 rows of packed bits, as "
                f"numpy.packbits(X, axis=1) makes them. Got {array.dtype} instead."
            )
    return UINT8


def storage_dtype(X: Any) -> np.dtype:
    """Return the type that such rows are kept in, which holds their values."""
    return ELEMENTS[X.dtype].stored


def reworded(
    error: BadValueError,
    owner: str | None,
    dtype: np.dtype,
    metric: Metric,
    name: str = "X",
    **inputs: Any,
) -> ValueError:
    """Return scikit-learn's error for the value that a backend refused.

    It names the first such row of the ``inputs``, if they are on the host.
    """
    if error.kind == "negative":
        return ValueError(f"Negative values in data passed to the {metric.name} metric.")
    try:
        value = np.array([np.nan if error.kind == "nan" else np.inf], dtype)
        assert_all_finite(value, estimator_name=owner, input_name=name)
    except ValueError as worded:
        return _with_row(worded, inputs).with_traceback(None)
    # scikit-learn is configured to assume that input is finite.
    what = "NaN" if error.kind == "nan" else "infinity"
    return _with_row(ValueError(f"Input contains {what}."), inputs)


@contextmanager
def naming_rows(**inputs: Any) -> Iterator[None]:
    """Add the row to scikit-learn's error, if that refuses NaN or infinity in the ``inputs``."""
    try:
        yield
    except ValueError as error:
        _with_row(error, inputs)
        raise


def _with_row(error: ValueError, inputs: dict[str, Any]) -> ValueError:
    first, *rest = str(error).split("\n")
    if refused := re.match(r"Input (?:\w+ )?contains (NaN|infinity).*(?<!of [XY])\.$", first):
        for name, X in inputs.items():
            if (row := _first_row(X, np.isnan if refused[1] == "NaN" else np.isinf)) is not None:
                error.args = ("\n".join([f"{first} The first is in row {row} of {name}.", *rest]),)
                break
    return error


def _first_row(X: Any, is_bad: np.ufunc) -> int | None:
    if is_sparse(X):
        entries = as_matrix(X).tocoo()
        rows = entries.row[is_bad(entries.data)]
        return int(rows.min()) if len(rows) else None
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype in ELEMENTS:
        for batch in row_batches(X.shape, X.dtype):
            if (found := is_bad(X[batch]).any(axis=1)).any():
                return int(batch.start + found.argmax())
    return None


@contextmanager
def unchanged_on_failure(estimator: object) -> Iterator[None]:
    """Put the estimator's attributes back if the block raises."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


def forget(estimator: object, *names: str) -> None:
    """Delete those of these attributes that an earlier fit left."""
    for name in vars(estimator).keys() & names:
        delattr(estimator, name)
