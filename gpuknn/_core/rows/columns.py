"""Makes a matrix of a column of vectors, and finds the element type of a table of features.

The library that holds the values converts them. None is imported unless the input is its own.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..base.elements import ELEMENTS, FLOAT64

_EXACT_UP_TO = 2**53


class RaggedError(ValueError):
    """Some vector is null, or not as long as the others."""


def as_rows(X: Any, name: str = "X") -> Any:
    """Return a column of vectors, or a table of just that, as a NumPy array, and else ``X``.

    The array has the elements' type, and may be a view. A null element becomes NaN. A table of
    features stays one, since it has their names.
    """
    kind: type = type(X)
    if (convert := _converter_of(kind)) is None:
        return X
    rows = convert(X, name)
    return X if rows is None else rows


def is_sparse(X: Any) -> bool:
    """Whether this is SciPy's sparse matrix, or a frame that scikit-learn takes for one."""
    kind: type = type(X)
    if (convert := _converter_of(kind)) is _from_frame:
        return all(_omits_zeros(dtype) for dtype in X.dtypes) and X.shape[1] > 0
    return convert is None and bool(issparse(X))


def in_own_type(X: Any) -> Any:
    """Return a table of features as an array, if scikit-learn would widen it, and else ``X``."""
    kind: type = type(X)
    convert = _converter_of(kind)
    if convert is _from_polars_frame or convert is _from_arrow_table:
        return rows if 0 not in X.shape and (rows := np.asarray(X)).dtype in ELEMENTS else X
    if convert is _from_frame and X.shape[1]:
        given = set(X.dtypes)
        dtypes = {getattr(dtype, "numpy_dtype", dtype) for dtype in given}
        if dtypes != given and all(each in ELEMENTS and each.kind == "f" for each in dtypes):
            return X.to_numpy(np.result_type(*dtypes), na_value=np.nan)
    return X


@functools.cache
def _converter_of(kind: type) -> Callable[[Any, str], Any] | None:
    """A converter returns None for input that holds no vectors."""
    for path, convert in _CONVERTERS.items():
        library, name = path.split(".")
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return convert
    return None


def _omits_zeros(dtype: Any) -> bool:
    """Some versions of pandas write NaN for what a SciPy matrix omits."""
    if not isinstance(dtype, sys.modules["pandas"].SparseDtype):
        return False
    return bool(sys.modules["pandas"].isna(dtype.fill_value) or dtype.fill_value == 0)


def _width_of(lengths: np.ndarray, name: str) -> int:
    """Return the one length of all the vectors. That of a null is -1."""
    if not len(lengths):
        return 0
    if (is_null := lengths < 0).any():
        raise RaggedError(
            f"Input {name} has a null, or another value that is no vector, in row "
            f"{is_null.argmax()}. Drop or fill such rows: there are {is_null.sum()}."
        )
    if (lengths != lengths[0]).any():
        distinct, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
        usual = distinct[np.lexsort((firsts, -counts))[0]]
        row = (lengths != usual).argmax()
        raise RaggedError(
            f"Input {name} has vectors of different lengths: {lengths[row]} in row {row}, where "
            f"the usual length is {usual}."
        )
    return int(lengths[0])


def _is_vector(kind: type) -> bool:
    return issubclass(kind, Sized) and not issubclass(kind, str | bytes | dict | set)


def _length_of(value: Any) -> int:
    return len(value) if _is_vector(type(value)) and getattr(value, "ndim", None) != 0 else -1


def _from_sequence(X: Sequence[Any], name: str) -> Any:
    try:
        rows = np.asarray(X)
    except ValueError:
        _width_of(np.array([_length_of(value) for value in X]), name)
        return None
    if rows.ndim < 2:
        return None
    # Python's integers may have been rounded, which only the objects themselves can tell.
    is_doubtful = rows.dtype == FLOAT64 and rows.size and _reach(rows) >= _EXACT_UP_TO
    return rows if rows.dtype in ELEMENTS and not is_doubtful else X


def _reach(rows: np.ndarray) -> float:
    return float(max(-np.fmin.reduce(rows, axis=None), np.fmax.reduce(rows, axis=None)))


def _from_array(X: np.ndarray, name: str) -> Any:
    if X.dtype.kind != "O" or X.shape[1:] not in ((), (1,)):
        return None
    values = np.asarray(X).ravel().tolist()
    return _from_sequence(values, name) if any(map(_is_vector, set(map(type, values)))) else None


def _from_series(X: Any, name: str) -> Any:
    if hasattr(X.dtype, "pyarrow_dtype"):
        return _from_arrow(sys.modules["pyarrow"].array(X.array), name)
    return _from_array(X.to_numpy(), name) if X.dtype == object else None


def _from_frame(X: Any, name: str) -> Any:
    nested = [place for place, dtype in enumerate(X.dtypes) if dtype.kind == "O"]
    columns = {X.columns[place]: X.iloc[:, place] for place in nested}
    if (rows := _from_table(columns, X.shape[1], name)) is not None:
        return rows
    # scikit-learn would read any other fill value as zero.
    is_filled = hasattr(X, "sparse") and X.shape[1] and not is_sparse(X)
    return X.sparse.to_dense() if is_filled else None


def _from_table(columns: dict[Any, Any], n_columns: int, name: str) -> Any:
    """Look among those columns that may hold vectors."""
    for label, column in columns.items():
        if (rows := as_rows(column, name)) is column:
            continue
        if n_columns > 1:
            raise ValueError(
                f"Column {label!r} of {name} holds vectors, and there are other columns. Pass it "
                f"alone, as {name}[{label!r}]."
            )
        return rows
    return None


def _from_arrow(X: Any, name: str) -> Any:
    arrow, compute = sys.modules["pyarrow"], importlib.import_module("pyarrow.compute")
    X, shape = X if isinstance(X, arrow.ChunkedArray) else arrow.chunked_array([X]), ()
    if isinstance(X.type, arrow.BaseExtensionType):
        shape = getattr(X.type, "shape", ())
        X = arrow.chunked_array([chunk.storage for chunk in X.chunks], X.type.storage_type)
    if not hasattr(X.type, "value_field"):  # as every kind of list has
        return None
    if arrow.types.is_nested(element := X.type.value_type):
        raise ValueError(f"Input {name} must hold vectors of numbers, and not of {element}.")
    width = _width_of(compute.list_value_length(X).fill_null(-1).to_numpy(), name)
    values = compute.list_flatten(X).to_numpy()
    return values.reshape(len(X), *(shape if len(shape) > 1 else [width]))


def _from_arrow_table(X: Any, name: str) -> Any:
    is_primitive = sys.modules["pyarrow"].types.is_primitive
    columns = {
        field.name: X.column(place)
        for place, field in enumerate(X.schema)
        if not is_primitive(field.type)
    }
    return _from_table(columns, X.num_columns, name)


def _from_polars(X: Any, name: str) -> Any:
    polars = sys.modules["polars"]
    if X.dtype == polars.Object:
        return _from_sequence(X.to_list(), name)
    if X.dtype not in (polars.List, polars.Array):
        return None
    if (element := X.dtype.inner).is_nested():
        raise ValueError(f"Input {name} must hold vectors of numbers, and not of {element}.")
    lengths = (X.list if X.dtype == polars.List else X.arr).len()
    if not (width := _width_of(lengths.cast(polars.Int64).fill_null(-1).to_numpy(), name)):
        return np.empty((len(X), 0))
    return (X.list.to_array(width) if X.dtype == polars.List else X).to_numpy()


def _from_polars_frame(X: Any, name: str) -> Any:
    columns = {label: X[label] for label, dtype in X.schema.items() if not dtype.is_numeric()}
    return _from_table(columns, X.width, name)


def _from_dataset(X: Any, name: str) -> Any:
    if X.format["type"] == "custom":
        batch = X[:]
        return _from_table(batch, len(batch), name)
    return as_rows(X.with_format("arrow", X.format["columns"])[:], name)


def _from_dataset_column(X: Any, name: str) -> Any:
    """Its own items would be Python's floats, made a row at a time."""
    dataset, path = X, list[str]()
    while isinstance(dataset, type(X)):
        dataset, path = dataset.source, [dataset.column_name, *path]
    if dataset.format["type"] == "custom":  # A function makes the values.
        return _from_sequence(list(X), name)
    column = dataset.with_format("arrow").select_columns(path[0])[:].column(0)
    for field in path[1:]:
        column = importlib.import_module("pyarrow.compute").struct_field(column, field)
    return _from_arrow(column, name)


_CONVERTERS: dict[str, Callable[[Any, str], Any]] = {
    "numpy.ndarray": _from_array,
    "builtins.list": _from_sequence,
    "builtins.tuple": _from_sequence,
    "pandas.Series": _from_series,
    "pandas.DataFrame": _from_frame,
    "pyarrow.Array": _from_arrow,
    "pyarrow.ChunkedArray": _from_arrow,
    "pyarrow.Table": _from_arrow_table,
    "pyarrow.RecordBatch": _from_arrow_table,
    "polars.Series": _from_polars,
    "polars.DataFrame": _from_polars_frame,
    "datasets.Dataset": _from_dataset,
    "datasets.Column": _from_dataset_column,
}
