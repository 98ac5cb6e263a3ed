"""The terms in which a model says what it stores. Saving, pickling, checking and sizing follow.

A schema maps names, which files hold and so must never change, to fields. It is read in order, and
an argument of a field may be a function of the `Scope`: the values that have been read before it.
"""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .errors import CorruptedError

T = TypeVar("T")
Lazy: TypeAlias = T | Callable[["Scope"], T]
Schema: TypeAlias = dict[str, "Field"]
ToHost: TypeAlias = Callable[[Any], Any]

FLOATS = (np.float32, np.float64)
REALS = tuple(np.dtype(code) for code in "dfe?" + np.typecodes["AllInteger"])
EITHER = None
"""As a field's ``when``: it may have a value or not."""
NOT_EMPTY = {"not be empty": lambda array, _: array.size}
ASCENDING = {"ascend": lambda array, _: (array[1:] > array[:-1]).all()}


class Scope:
    """Has an attribute for each name that has been read, in this record or in one around it."""

    def __init__(self, outer: Scope | None = None, **values: Any) -> None:
        vars(self).update(values, _outer=outer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outer, name)


CHECKED, TRUSTED = Scope(is_checked=True), Scope(is_checked=False)
"""The outermost scopes of a file and of a pickle."""


def _now(argument: Any, scope: Scope) -> Any:
    return argument(scope) if callable(argument) else argument


@dataclass(frozen=True, kw_only=True)
class Field:
    """A value of any type. None stands for no value."""

    attribute: str | None = None
    """The owner's attribute, if that differs from the name in the schema."""
    get: Callable[[Any], Any] | None = None
    """Gives the value from the owner, if the attribute does not hold it."""
    when: Lazy[bool | None] = True
    """Whether it must have a value, must have none, or `EITHER`."""
    must: Mapping[str, Callable[[Any, Scope], Any]] | None = None
    """Further tests of the restored value, each under the words that follow "must" in its error."""

    def attribute_for(self, name: str) -> str | None:
        """Return the attribute that is restored."""
        return self.attribute or name

    def dump(self, value: Any, to_host: ToHost) -> Any:
        """Return what is stored, in built-in types and NumPy arrays."""
        if type(value) is list:
            return [self.dump(item, to_host) for item in value]
        is_plain = isinstance(value, int | float | str | tuple | dict | np.generic)
        return value if is_plain else to_host(value)

    def problem(self, value: Any, scope: Scope) -> str | None:
        """Say what is wrong with a stored value, if anything."""
        return None

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        """Undo `dump`."""
        return value

    def load(self, value: Any, scope: Scope, where: str) -> Any:
        """Restore a value, which an error calls ``where``, and check it if the scope says to."""
        if not scope.is_checked:
            return None if value is None else self.restore(value, scope, where)
        if not (when := _now(self.when, scope)) and value is None:
            return None
        if problem := self.problem(value, scope) if when or when is EITHER else _not("None", value):
            raise CorruptedError(f"{where} {problem}")
        value = self.restore(value, scope, where)
        for words, test in (self.must or {}).items():
            if not test(value, scope):
                raise CorruptedError(f"{where} must {words}")
        return value


def _not(wanted: str, value: object) -> str:
    return f"must be {wanted}, but is {reprlib.repr(value)}"


@dataclass(frozen=True)
class Derived(Field):
    """A value that is not stored. It is for the later fields, and for the ``attribute`` if any."""

    value: Any

    def attribute_for(self, name: str) -> str | None:
        return self.attribute


@dataclass(frozen=True)
class Instance(Field):
    kind: type

    def problem(self, value: Any, scope: Scope) -> str | None:
        return None if isinstance(value, self.kind) else _not(f"a {self.kind.__name__}", value)


@dataclass(frozen=True)
class Choice(Field):
    options: Lazy[Collection[str | None]]

    def problem(self, value: Any, scope: Scope) -> str | None:
        options = _now(self.options, scope)
        is_valid = isinstance(value, str | None) and value in options
        return None if is_valid else _not(" or ".join(map(repr, options)), value)


class DType(Choice):
    """A NumPy type, by its name."""

    def dump(self, value: Any, to_host: ToHost) -> Any:
        return value.name

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        return np.dtype(value)


def is_integer(value: object) -> bool:
    """Whether a value is a Python or a NumPy integer, and no boolean or duration."""
    return type(value) is int or (isinstance(value, np.generic) and value.dtype.kind in "iu")


@dataclass(frozen=True)
class Integer(Field):
    minimum: Lazy[int]
    maximum: Lazy[int] = 2**63 - 1

    def problem(self, value: Any, scope: Scope) -> str | None:
        low, high = _now(self.minimum, scope), _now(self.maximum, scope)
        if is_integer(value) and low <= int(value) <= high:
            return None
        return _not(f"{low}" if low == high else f"an int in [{low}, {high}]", value)

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        return int(value)  # Sums of NumPy's could overflow.


@dataclass(frozen=True)
class Real(Field):
    minimum: Lazy[float] = -sys.float_info.max
    maximum: Lazy[float] = sys.float_info.max

    def problem(self, value: Any, scope: Scope) -> str | None:
        low, high = _now(self.minimum, scope), _now(self.maximum, scope)
        is_valid = isinstance(value, float | np.floating) and low <= float(value) <= high
        return None if is_valid else _not(f"a float in [{low:g}, {high:g}]", value)

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        return float(value)


@dataclass(frozen=True)
class Array(Field):
    dtypes: Lazy[Sequence[DTypeLike]]
    shape: Lazy[tuple[int | list[int] | None, ...]]
    """For each axis a size, a list of the sizes that will do, or None for any."""
    minimum: Lazy[float] = -math.inf
    maximum: Lazy[float] = math.inf
    finite: bool = True
    """If not, its values are not looked at."""

    def problem(self, value: Any, scope: Scope) -> str | None:
        if not isinstance(value, np.ndarray):
            return _not("a ndarray", value)
        if value.dtype not in (dtypes := [np.dtype(each) for each in _now(self.dtypes, scope)]):
            names = " or ".join(dict.fromkeys(map(str, dtypes)))
            return f"must hold {names}, but holds {value.dtype}"
        shape = _now(self.shape, scope)
        if value.ndim != len(shape) or not all(map(_fits, value.shape, shape)):
            return f"must have shape {str(shape).replace('None', 'any')}, but has {value.shape}"
        if not (self.finite and value.size and value.dtype.kind in "iuf"):
            return None
        with np.errstate(invalid="ignore"):
            ends = value.min().item(), value.max().item()  # with no copy; NaN wins both
        if not all(map(math.isfinite, ends)):
            return "holds NaN or infinity"
        low, high = _now(self.minimum, scope), _now(self.maximum, scope)
        outside = [end for end in ends if not low <= end <= high]
        return f"must be within [{low}, {high}], but holds {outside[0]}" if outside else None


def _fits(size: int, wanted: int | list[int] | None) -> bool:
    return size in wanted if isinstance(wanted, list) else wanted in (None, size)


@dataclass(frozen=True)
class Items(Field):
    """A list or a tuple of values that are stored as they are, with a field for each."""

    kind: type
    fields: Lazy[Sequence[Field]]

    def problem(self, value: Any, scope: Scope) -> str | None:
        count = len(_now(self.fields, scope))
        is_valid = isinstance(value, self.kind) and len(value) == count  # type: ignore[arg-type]
        return None if is_valid else _not(f"a {self.kind.__name__} of {count}", value)

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        for place, field in enumerate(_now(self.fields, scope) if scope.is_checked else ()):
            field.load(value[place], scope, f"{where}.{place}")
        return value


@dataclass(frozen=True)
class Depends(Field):
    """A value that is stored as it is, whose field a function of it and of the scope chooses."""

    choose: Callable[[Any, Scope], Field]

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        return self.choose(value, scope).load(value, scope, where) if scope.is_checked else value


@dataclass(frozen=True)
class Record(Field):
    """An object with a schema of its own. ``build`` makes it from its attributes, as keywords."""

    build: Callable[..., Any]
    schema: Schema

    def dump(self, value: Any, to_host: ToHost) -> Any:
        state = {}
        for name, field in stored(self.schema).items():
            item = field.get(value) if field.get else getattr(value, field.attribute or name)
            state[name] = None if item is None else field.dump(item, to_host)
        return state

    def problem(self, value: Any, scope: Scope) -> str | None:
        if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
            return "must be a dict with string keys"
        return None

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        scope, attributes = Scope(scope), {}
        for name, field in self.schema.items():
            if isinstance(field, Derived):
                item = _now(field.value, scope)
            elif name not in value and scope.is_checked and _now(field.when, scope):
                raise CorruptedError(f"{where}.{name} is missing")
            else:
                item = field.load(value.get(name), scope, f"{where}.{name}")
            vars(scope)[name] = item
            if attribute := field.attribute_for(name):
                attributes[attribute] = item
        # So nothing passes unchecked, and nothing that a later version adds is silently ignored.
        if unknown := value.keys() - stored(self.schema).keys():
            raise CorruptedError(f"{where}.{min(unknown)} is unknown to this version of gpuknn")
        return self.build(**attributes)


def stored(schema: Schema) -> Schema:
    """Return the fields that a file holds."""
    return {name: field for name, field in schema.items() if not isinstance(field, Derived)}


def held_bytes(schema: Schema, owner: object) -> int:
    """Return the bytes of the arrays in an owner's attributes, or in their records."""
    total = 0
    for name, field in schema.items():
        if isinstance(field, Array | Record) and field.get is None:
            if hasattr(value := getattr(owner, field.attribute or name), "nbytes"):
                total += int(value.nbytes)
            elif isinstance(field, Record) and value is not None:
                total += held_bytes(field.schema, value)
    return total
