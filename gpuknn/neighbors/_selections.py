"""Checks of the arguments that name rows or pick them: ids, labels, filters and exclusions."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, KeysView, Mapping, Set, ValuesView
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from .._core.base import parameters as rules
from .._core.rows.batches import needs_no_copy
from .._core.rows.interchange import is_array, on_host, origin_of, unwrap
from .._engines.updates import NO_INTEGERS, NO_STRINGS, Exclusions, Labels, Run, Tags
from ._warnings import warn

_INT64 = np.dtype(np.int64)
_MAX_ID = 2**63 - 1
_MIN_TELLING, _MAX_TELLING = 10, 1000
"""The first values of ``y`` that show whether it looks like ids."""


class Wanted(NamedTuple):
    """What a call asks of a search, besides its queries and how far to look."""

    filter: Any | None = None
    labels: Any | None = None
    include: Any | None = None
    exclude: Any | None = None
    target_recall: float | None = None
    by_number: bool = False
    """Whether the answer is to have row numbers in place of ids."""

    def given(self) -> list[str]:
        """Return the names of the arguments that pick rows, and are not None."""
        return [
            name for name, value in zip(self._fields[:4], self, strict=False) if value is not None
        ]

    def checked(self, n_queries: int, n_numbers: int) -> Wanted:
        """Return a mask, `Tags`, int64 ids and `Exclusions`. Those may be checked again."""
        mask, labels, include, exclude = self[:4]
        return self._replace(
            filter=None if mask is None else check_filter(mask, n_numbers),
            labels=None if labels is None else _query_labels(labels, n_queries),
            include=None if include is None else _included(include),
            exclude=None if exclude is None else _exclusions(exclude, n_queries),
        )

    def of_queries(self, which: slice | np.ndarray) -> Wanted:
        """Return what is wanted for some of the queries, once checked."""
        labels, exclude = self.labels, self.exclude
        return self._replace(
            labels=labels and labels.at(which),
            exclude=exclude and exclude._replace(ranges=exclude.ranges[which]),
        )


def check_target(method: str, target_recall: Any) -> float | None:
    """Return the target that a call names, if any."""
    rules.check_parameter(method, "target_recall", target_recall, rules.SHARE, rules.NONE)
    return None if target_recall is None else float(target_recall)


def check_filter(mask: Any, n_numbers: int) -> Any:
    """Return a 1-D bool array, NumPy's or CuPy's, with a place for each row number."""
    origin = origin_of(mask)
    mask = unwrap(mask, origin)
    if origin.gpu is None:
        mask = np.asarray(mask)
    if mask.dtype != np.bool_:
        raise ValueError(
            f"filter must be a boolean mask, in which True allows a row. Got {mask.dtype} instead."
        )
    if mask.shape != (n_numbers,):
        raise ValueError(
            f"filter must have shape ({n_numbers},): a place for each of the n_samples_fit_ row "
            f"numbers, removed ones included. Got shape {mask.shape} instead."
        )
    return mask


def as_ids(values: Any, name: str) -> np.ndarray:
    """Return integers of any shape as int64 on the host, in what may be the caller's memory."""
    if _is_masked(values):
        raise ValueError(f"{name} must not have masked values.")
    values = list(values) if isinstance(values, Set | ValuesView) else on_host(values)
    try:
        ids = np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{name} must be one array of ids, not lists of unequal length."
        ) from error
    if not ids.size:
        return np.empty(ids.shape, np.int64)
    if ids.dtype.kind in "Of" and not is_array(values):  # NumPy has no one type for some integers.
        ids = np.asarray(values, object)
    is_integer = ids.dtype.kind in "iu" or (ids.dtype == object and all(map(_is_int, ids.flat)))
    if not is_integer:
        hint = " For a mask, pass numpy.flatnonzero(mask)." if ids.dtype == np.bool_ else ""
        hint = (
            " Some are missing."
            if ids.dtype.kind in "Of" and any(map(_is_missing, ids.flat))
            else hint
        )
        kind = np.asarray(values).dtype
        raise ValueError(f"{name} must be integer row numbers or ids. Got {kind} instead.{hint}")
    return _as_int64(ids, name)


def ordered_ids(values: Any) -> np.ndarray:
    """As `as_ids`, for ids that are paired with rows by their order."""
    if isinstance(values, Set) and not isinstance(values, KeysView):
        raise ValueError("ids must be in the order of the rows, and a set has none. Pass a list.")
    return as_ids(values, "ids")


def check_distinct(ids: np.ndarray, has_ids: bool) -> None:
    """Raise ValueError if an id is given twice."""
    ids = np.sort(ids)
    if (is_repeated := ids[1:] == ids[:-1]).any():
        noun = "The id" if has_ids else "Row"
        raise ValueError(f"{noun} {ids[1:][is_repeated][0]} is given more than once.")


def check_known(unknown: np.ndarray, has_ids: bool, n_numbers: int) -> None:
    """Raise ValueError if a call has named some ids that no live row has."""
    if not len(unknown):
        return
    if has_ids:
        raise ValueError(f"No row has the id {unknown[0]}: it is unknown, or has been removed.")
    for number in int(unknown.min()), int(unknown.max()):
        if not 0 <= number < n_numbers:
            raise ValueError(f"There is no row {number}: the numbers are 0 to {n_numbers - 1}.")
    raise ValueError(f"Row {unknown.min()} has already been removed.")


def check_mixing(estimator: object, has_ids: bool, ids: Any | None) -> None:
    """Raise ValueError unless new rows have ids just if the fitted ones do."""
    if has_ids == (ids is None):
        fitted, need = ("with", "needs") if has_ids else ("without", "cannot take")
        raise ValueError(
            f"This {type(estimator).__name__} was fitted {fitted} ids, so add {need} them: rows "
            "with and without ids cannot be mixed."
        )


def warn_if_ids(y: Any, ids: Any | None) -> None:
    """Warn if ids seem to be in the place of ``y``. It may be a pipeline's, so it is no error."""
    if y is None or ids is not None:
        return
    try:
        first = check_keys(head := y[:_MAX_TELLING], None, len(head)).ids
    except Exception:  # An ignored argument may be anything.
        return
    if first is not None and len(first) >= _MIN_TELLING and (first != np.arange(len(first))).any():
        warn(
            "The second argument of fit is y, which is ignored, but it looks like ids. For "
            "searches to return them in place of row numbers, call fit(X, ids=ids)."
        )


def check_keys(ids: Any | None, labels: Any | None, n_rows: int) -> Run:
    """Return copies of the ids and labels of new rows."""
    if ids is not None:
        ids = ordered_ids(ids).copy()
        if ids.shape != (n_rows,):
            raise ValueError(
                f"ids must have shape ({n_rows},): one for each row of X. Got shape {ids.shape} "
                "instead."
            )
        if ids.min(initial=0) < 0:
            raise ValueError(f"ids must not be negative. Got {ids.min()}.")
    run = Run(n_rows, ids, None if labels is None else _row_labels(labels, n_rows))
    if ids is not None and len(run.in_order[0]) < n_rows:
        check_distinct(ids, has_ids=True)
    return run


def _is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _as_int64(values: np.ndarray, name: str) -> np.ndarray:
    if values.size and not np.can_cast(values.dtype, _INT64):
        for value in int(values.min()), int(values.max()):
            if not -_MAX_ID - 1 <= value <= _MAX_ID:
                raise ValueError(f"{name} must fit in int64. Got {value}.")
    return values.astype(_INT64, copy=False)


def _is_array_like(value: Any) -> bool:
    return is_array(value) or hasattr(value, "__array__")


def _is_masked(values: Any) -> bool:
    return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)


def _is_missing(value: Any) -> bool:
    """Whether it is None, or what a table holds in place of that."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def _as_array(values: Any) -> np.ndarray:
    """Return it on the host. A column with gaps becomes objects, so its integers stay integers."""
    array = np.asarray(on_host(values))
    if _is_masked(values) or (array.dtype.kind == "f" and np.isnan(array).any()):
        for name in "to_pylist", "to_list", "tolist":
            if array.ndim and hasattr(values, name):
                return np.fromiter(getattr(values, name)(), object, len(array))
    return array


def as_sequence(values: Any, name: str, count: int, each: str) -> Any:
    """Return an array on the host or a list, after checking that it has an item for ``each``."""
    if _is_array_like(values):
        values = _as_array(values)
    is_scalar = isinstance(values, np.ndarray) and not values.ndim
    if (
        is_scalar
        or not isinstance(values, Collection)
        or isinstance(values, str | bytes | Set | Mapping)
    ):
        raise ValueError(
            f"{name} must be a sequence, with an item for each {each}. Got {values!r}."
        )
    _check_length(len(values), name, count, each)
    return values


def _check_length(length: int, name: str, count: int, each: str) -> None:
    if length != count:
        raise ValueError(f"{name} must have {count} items: one for each {each}. Got {length}.")


def _tags(labels: Any) -> Tags:
    """Take a 1-D array or a list of integers and strings."""
    if isinstance(labels, np.ndarray):
        if labels.dtype.kind in "iu":
            return Tags(_as_int64(labels, "labels"), NO_STRINGS)
        labels = list(labels) if labels.dtype.kind in "Mm" else labels.tolist()
    for kind in set(map(type, labels)):
        if issubclass(kind, bool | np.timedelta64) or not issubclass(kind, int | np.integer | str):
            wrong = next(label for label in labels if type(label) is kind)
            raise ValueError(f"A label must be an integer or a string. Got {wrong!r} instead.")
    distinct = dict.fromkeys(labels)
    integers = [label for label in distinct if not isinstance(label, str)]
    strings = [label for label in distinct if isinstance(label, str)]
    places = {label: place for place, label in enumerate(integers + strings)}
    return Tags(
        _as_int64(np.array([int(label) for label in integers], object), "labels"),
        np.array([str.__str__(label) for label in strings], object),
        np.fromiter(map(places.__getitem__, labels), np.int64, len(labels)),
    )


def _as_list(item: Any) -> Iterable[Any]:
    if isinstance(item, int | str):
        return (item,)
    if _is_missing(item):
        return ()
    if not isinstance(item, list | tuple | Set | range):
        if isinstance(item, np.generic) or not _is_array_like(item):
            return (item,)
        item = _as_array(item).ravel().tolist()
    return [each for each in item if isinstance(each, int | str) or not _is_missing(each)]


def _flattened(items: Iterable[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the values of some lists, and how many each has. One value stands for a list."""
    lists: list[Any] = [_as_list(item) for item in items]
    return list(chain.from_iterable(lists)), np.fromiter(map(len, lists), np.int64, len(lists))


def _row_labels(labels: Any, n_rows: int) -> Labels | None:
    labels = as_sequence(labels, "labels", n_rows, "row of X")
    flat: Any
    counts: Any
    if isinstance(labels, np.ndarray) and labels.dtype.kind not in "OT":
        if labels.ndim > 2:
            raise ValueError(f"labels must have one or two dimensions. Got shape {labels.shape}.")
        flat, counts = labels.ravel(), labels[:1].size
    else:
        flat, counts = _flattened(labels)
    return Labels.of(_tags(flat), np.arange(n_rows).repeat(counts)) if len(flat) else None


def _query_labels(labels: Any, n_queries: int) -> Tags:
    if isinstance(labels, Tags):
        return labels
    if getattr(labels, "ndim", None) == 0:  # as one item of a tensor is
        labels = np.asarray(on_host(labels))[()]
    if isinstance(labels, int | np.integer | str):
        return _tags([labels])._replace(codes=np.zeros(n_queries, np.int64))
    labels = as_sequence(labels, "labels", n_queries, "query")
    if isinstance(labels, np.ndarray) and labels.ndim > 1:
        raise ValueError(f"labels must be one label for each query. Got shape {labels.shape}.")
    return _tags(labels)


def _included(include: Any) -> np.ndarray:
    ids = as_ids(include, "include")
    if ids.ndim > 1 and len(ids) > 1:  # Joined, they would let each query find the others' rows.
        raise ValueError(
            f"include must be one list of ids, which all the queries share. Got shape {ids.shape}. "
            "To give each query rows of its own, use labels or exclude."
        )
    return ids.ravel()


def _exclusions(exclude: Any, n_queries: int) -> Exclusions | None:
    if isinstance(exclude, Exclusions):
        return exclude
    if (origin := origin_of(exclude)).gpu is not None:
        exclude = unwrap(exclude, origin)
    if scipy.sparse.issparse(exclude):
        if exclude.ndim != 2:
            raise ValueError(f"exclude must have a row for each query. Got shape {exclude.shape}.")
        _check_length(exclude.shape[0], "exclude", n_queries, "query")
        matrix = exclude.tocsr()
        is_set = matrix.data[: matrix.indptr[-1]] != 0
        ids = matrix.indices[: len(is_set)][is_set].astype(np.int64)
        starts = np.append(0, is_set.cumsum())[matrix.indptr]
    elif needs_no_copy(exclude, _INT64) and exclude.ndim == 2 and not _is_masked(exclude):
        _check_length(len(exclude), "exclude", n_queries, "query")
        ids, starts = exclude, np.arange(n_queries + 1) * exclude.shape[1]
    else:
        ids, starts = _listed(as_sequence(exclude, "exclude", n_queries, "query"))
    return Exclusions.of(ids, starts) if ids.size else None


def _listed(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of a matrix or of lists, and where those of each query start."""
    if isinstance(lists, np.ndarray) and lists.dtype != object:
        if lists.ndim == 2:
            return as_ids(lists, "exclude"), np.arange(len(lists) + 1) * lists.shape[1]
        parts = [np.asarray(lists[0])]
    else:
        parts = [NO_INTEGERS if _is_missing(own) else as_ids(own, "exclude") for own in lists]
    if any(part.ndim != 1 for part in parts):
        raise ValueError(
            "exclude must have a list of ids for each query: a list of lists, a matrix padded with "
            "-1, or a SciPy sparse matrix."
        )
    return np.concatenate(parts), np.cumsum([0, *map(len, parts)])
