"""Chooses the columns of a table that hold its vectors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from ._common import BadFileError, abridged

Wanted: TypeAlias = str | tuple[str, ...] | None
"""A column of lists, a column for each feature, or no choice."""

_ID = re.compile(r"(?i:(.*[\W_])?(id|idx)|index|__index_level_\d+__|Unnamed: 0)|.*[a-z]I[Dd]")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")


class Column(NamedTuple):
    """A column, or a field within a column of structs."""

    path: tuple[str, ...]
    kind: Any
    is_number: bool
    is_vector: bool
    is_float: bool

    @property
    def name(self) -> str:
        """As ``column=`` spells it."""
        return ".".join(self.path)

    def of(self, batch: Any) -> Any:
        """Return its array in a record batch. That is null wherever a struct around it is."""
        array = batch.column(self.path[0])
        for name in self.path[1:]:
            array = array.flatten()[array.type.get_field_index(name)]
        return array


def choose_columns(arrow: Any, schema: Any, wanted: Wanted) -> list[Column]:
    """Return one column of lists, or a column of numbers for each feature."""
    columns = list(_columns_in(arrow, schema, ()))
    try:
        if wanted is None:
            chosen = _by_default(columns, _pandas_index(schema))
        elif isinstance(wanted, str):
            chosen = _lists_named(columns, wanted)
        else:
            chosen = _features_named(columns, wanted)
        names, tops = Counter(column.name for column in columns), Counter(schema.names)
        for column in chosen:
            if names[column.name] > 1 or tops[column.path[0]] > 1:
                raise BadFileError(f"several columns have the name {column.name!r}")
    except BadFileError as error:
        listed = abridged([f"{column.name!r} ({column.kind})" for column in columns])
        raise BadFileError(f"{error}. Its columns are: {listed}") from None
    return chosen


def _columns_in(arrow: Any, fields: Any, above: tuple[str, ...]) -> Iterator[Column]:
    types = arrow.types

    def is_number(kind: Any) -> bool:
        return bool(types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind))

    for field in fields:
        path = (*above, field.name)
        if types.is_struct(field.type):
            yield from _columns_in(arrow, field.type, path)
            continue
        kind = getattr(field.type, "storage_type", field.type)  # as of Arrow's tensors
        is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
        value = kind.value_type if is_list else field.type
        holds = is_number(value)
        yield Column(
            path, field.type, holds and not is_list, holds and is_list, types.is_floating(value)
        )


def _pandas_index(schema: Any) -> list[Any]:
    try:
        return list(schema.pandas_metadata["index_columns"])
    except (TypeError, KeyError, ValueError):
        return []


def _by_default(columns: list[Column], index: list[Any]) -> list[Column]:
    lists = [column for column in columns if column.is_vector]
    outer = [column for column in lists if len(column.path) == 1]
    if len(outer) == 1 and outer[0].is_float:  # Lists of integers may be tokens or tags.
        return outer
    numbers = [
        column
        for column in columns
        if column.is_number and column.name not in index and not _ID.fullmatch(column.name)
    ]
    if not lists and _are_numbered(numbers):
        return numbers
    if len(lists) == 1 and _are_numbered(floats := [each for each in numbers if each.is_float]):
        raise BadFileError(
            f"its vectors may be the lists in {lists[0].name!r}, or the columns {floats[0].name!r} "
            f"to {floats[-1].name!r}, so give column= that name, or a list of these"
        )
    if lists:
        return _only(lists)
    problem = "no column holds lists of numbers"
    if numbers:
        problem += (
            ", and the names and types do not show which are features and which are ids or labels. "
            "Name the features, as in column=[" + abridged([repr(c.name) for c in numbers]) + "]"
        )
    raise BadFileError(problem)


def _are_numbered(columns: list[Column]) -> bool:
    """Whether they are of one type and count up under one name, as do f0, f1 and f2."""
    series = set()
    for place, column in enumerate(columns):
        if not (match := _NUMBERED.fullmatch(column.name)) or _ID.fullmatch(match[1].rstrip("_")):
            return False
        series.add((match[1], int(match[2]) - place, column.kind))
    return len(columns) > 1 and len(series) == 1


def _lists_named(columns: list[Column], name: str) -> list[Column]:
    lists = [column for column in columns if column.is_vector]
    named = [column for column in lists if column.name == name]
    if chosen := named[:1] or [column for column in lists if column.name.startswith(f"{name}.")]:
        return _only(chosen)
    raise BadFileError(f"no column named {name!r} holds lists of numbers")


def _only(lists: list[Column]) -> list[Column]:
    if len(lists) > 1:
        names = [column.name for column in lists]
        raise BadFileError(
            f"several columns hold lists of numbers, so choose one of {names} with column="
        )
    return lists


def _features_named(columns: list[Column], names: tuple[str, ...]) -> list[Column]:
    usable = {c.name: c for c in columns if c.is_number or (c.is_vector and len(names) == 1)}
    for name in names:
        if name not in usable:
            raise BadFileError(f"no column named {name!r} holds one number in each row")
    return [usable[name] for name in names]
