"""The terms in which a model says what it stores. Saving, pickling, checking and sizing follow.

A schema maps names, which files hold and so must never change, to fields. It is read in order. A
size, bound or condition may be the name of a field that came before, as in ``"space.parts"``, or a
function of the `Scope` of those.
"""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..base.elements import BFLOAT16
from .errors import CorruptedError

T = TypeVar("T")
Lazy: TypeAlias = T | str | Callable[["Scope"], T]
Schema: TypeAlias = dict[str, "Field"]

FLOATS = (np.float32, np.float64)
REALS = tuple(np.dtype(code) for code in "dfe?" + np.typecodes["AllInteger"])


class Scope:
    """Has an attribute for each name that has been read, in this record or in one around it."""

    def __init__(self, outer: Scope | None = None, **values: Any) -> None:
        vars(self).update(values, _outer=outer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outer, name)

    def __call__(self, lazy: Any) -> Any:
        """Return the present value of a field's argument."""
        return _at(self, lazy) if isinstance(lazy, str) else lazy(self) if callable(lazy) else lazy


CHECKED, TRUSTED = Scope(is_checked=True), Scope(is_checked=False)
"""The outermost scopes of a file and of a pickle."""


def _at(owner: Any, path: str) -> Any:
    return reduce(lambda at, name: at if at is None else getattr(at, name), path.split("."), owner)


def _unless(is_valid: object, wanted: str, value: object) -> str | None:
    return None if is_valid else f"must be {wanted}, but is {reprlib.repr(value)}"


@dataclass(kw_only=True)
class Field:
    """A value of any type. None stands for no value."""

    attr: str | None = None
    """The owner's attribute, if that differs from the name in the schema."""
    get: str | Callable[[Any], Any] | None = None
    """The path to the value from the owner, or a function of the owner, if that is not ``attr``."""
    when: Lazy[object] = True
    """If this is false, it must have no value."""
    optional: bool = False
    must: Mapping[str, Callable[[Any, Scope], object]] | None = None
    """Further tests of the restored value, each under the words that follow "must" in its error."""

    def of(self, owner: Any, name: str) -> Any:
        """Return the value in an owner whose schema has this field under ``name``."""
        return self.get(owner) if callable(self.get) else _at(owner, self.get or self.attr or name)

    def dump(self, value: Any, to_host: Callable[[Any], Any]) -> Any:
        """Return what is stored, in built-in types and NumPy arrays."""
        if type(value) is list:
            return [self.dump(item, to_host) for item in value]
        is_plain = isinstance(value, int | float | str | tuple | dict | np.generic)
        return value if is_plain else to_host(value)

    def problem(self, value: Any, s: Scope) -> str | None:
        """Say what is wrong with a stored value, if anything."""
        return None

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        """Undo `dump`."""
        return value

    def load(self, value: Any, s: Scope, where: str) -> Any:
        """Restore a value, which an error calls ``where``, and check it if the scope says to."""
        if value is None and (self.optional or not s.is_checked or not s(self.when)):
            return None
        if not s.is_checked:
            return self.restore(value, s, where)
        if problem := _unless(s(self.when), "None", value) or self.problem(value, s):
            raise CorruptedError(f"{where} {problem}")
        value = self.restore(value, s, where)
        for words, test in (self.must or {}).items():
            if not test(value, s):
                raise CorruptedError(f"{where} must {words}")
        return value


@dataclass
class Derived(Field):
    """An attribute that is not stored, but restored from the scope."""

    value: Any


class Let(Derived):
    """A value for the later fields alone, and no attribute."""


@dataclass
class Instance(Field):
    kind: type

    def problem(self, value: Any, s: Scope) -> str | None:
        return _unless(isinstance(value, self.kind), f"a {self.kind.__name__}", value)


@dataclass
class Choice(Field):
    options: Lazy[Collection[str | None]]

    def problem(self, value: Any, s: Scope) -> str | None:
        is_valid = isinstance(value, str | None) and value in s(self.options)
        return _unless(is_valid, " or ".join(map(repr, s(self.options))), value)


def is_integer(value: object) -> bool:
    """Whether a value is a Python or a NumPy integer, and no boolean or duration."""
    return type(value) is int or (isinstance(value, np.generic) and value.dtype.kind in "iu")


@dataclass
class Integer(Field):
    minimum: Lazy[int]
    maximum: Lazy[int] = 2**63 - 1

    def problem(self, value: Any, s: Scope) -> str | None:
        low, high = s(self.minimum), s(self.maximum)
        wanted = f"{low}" if low == high else f"an int in [{low}, {high}]"
        return _unless(is_integer(value) and low <= int(value) <= high, wanted, value)

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        return int(value)  # Sums of NumPy's could overflow.


@dataclass
class Real(Field):
    minimum: Lazy[float] = -sys.float_info.max
    maximum: Lazy[float] = sys.float_info.max

    def problem(self, value: Any, s: Scope) -> str | None:
        low, high = s(self.minimum), s(self.maximum)
        is_valid = isinstance(value, float | np.floating) and low <= float(value) <= high
        return _unless(is_valid, f"a float in [{low:g}, {high:g}]", value)


@dataclass
class Array(Field):
    dtypes: Lazy[Sequence[Any]]
    shape: tuple[Lazy[int | list[int] | None], ...]
    """For each axis a size, a list of the sizes that will do, or None for any."""
    minimum: Lazy[float] = -math.inf
    _: KW_ONLY
    magnitude: Lazy[float] = math.inf
    below: Lazy[int] | None = None
    """If its values each pick one of so many things."""
    nonempty: bool = False
    ascending: bool = False
    finite: bool = True
    """If not, its values are not looked at."""

    def problem(self, value: Any, s: Scope) -> str | None:
        if not isinstance(value, np.ndarray):
            return _unless(False, "a ndarray", value)
        if value.dtype not in (dtypes := [np.dtype(each) for each in s(self.dtypes)]):
            names = " or ".join(dict.fromkeys(map(str, dtypes)))
            return f"must hold {names}, but holds {value.dtype}"
        shape = tuple(map(s, self.shape))
        if value.ndim != len(shape) or not all(map(_fits, value.shape, shape)):
            return f"must have shape {str(shape).replace('None', 'any')}, but has {value.shape}"
        is_number = value.dtype.kind in "iuf" or value.dtype == BFLOAT16
        if not (self.finite and value.size and is_number):
            return "must not be empty" if self.nonempty and not value.size else None
        with np.errstate(invalid="ignore"):
            ends = value.min().item(), value.max().item()  # with no copy; NaN wins both
        if not all(map(math.isfinite, ends)):
            return "holds NaN or infinity"
        low, high = max(s(self.minimum), -s(self.magnitude)), s(self.magnitude)
        if self.below is not None:
            low, high = 0, s(self.below) - 1
        if outside := [end for end in ends if not low <= end <= high]:
            return f"must be within [{low}, {high}], but holds {outside[0]}"
        return "must ascend" if self.ascending and (value[1:] <= value[:-1]).any() else None


def _fits(size: int, wanted: int | list[int] | None) -> bool:
    return size in wanted if isinstance(wanted, list) else wanted in (None, size)


@dataclass
class Depends(Field):
    """A value that is stored as it is. A function of it and of the scope chooses its field or, if
    it must be a list or a tuple, gives one of those with a field for each item."""

    choose: Callable[[Any, Scope], Field | Sequence[Field]]

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        if not s.is_checked:
            return value
        if isinstance(fields := self.choose(value, s), Field):
            return fields.load(value, s, where)
        is_valid = type(value) is type(fields) and len(value) == len(fields)
        if problem := _unless(is_valid, f"a {type(fields).__name__} of {len(fields)}", value):
            raise CorruptedError(f"{where} {problem}")
        for place, field in enumerate(fields):
            field.load(value[place], s, f"{where}.{place}")
        return value


@dataclass
class Record(Field):
    """An object with a schema of its own. ``build`` makes it from its attributes, as keywords."""

    build: Callable[..., Any]
    schema: Schema

    def dump(self, value: Any, to_host: Callable[[Any], Any]) -> Any:
        items = ((name, field, field.of(value, name)) for name, field in self._stored().items())
        return {name: at if at is None else field.dump(at, to_host) for name, field, at in items}

    def problem(self, value: Any, s: Scope) -> str | None:
        is_valid = isinstance(value, dict) and all(isinstance(name, str) for name in value)
        return None if is_valid else "must be a dict with string keys"

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        s, attributes = Scope(s), {}
        for name, field in self.schema.items():
            if isinstance(field, Derived):
                item = s(field.value)
            elif s.is_checked and name not in value and not field.optional and s(field.when):
                raise CorruptedError(f"{where}.{name} is missing")
            else:
                item = field.load(value.get(name), s, f"{where}.{name}")
            vars(s)[name] = item
            if not isinstance(field, Let):
                attributes[field.attr or name] = item
        # So nothing passes unchecked, and nothing that a later version adds is silently ignored.
        if unknown := value.keys() - self._stored().keys():
            raise CorruptedError(f"{where}.{min(unknown)} is unknown to this version of gpuknn")
        return self.build(**attributes)

    def _stored(self) -> Schema:
        return {name: f for name, f in self.schema.items() if not isinstance(f, Derived)}


def held_bytes(schema: Schema, owner: object) -> int:
    """Return the bytes of the arrays in an owner's attributes, or in their records."""
    total = 0
    for name, field in schema.items():
        if isinstance(field, Array | Record) and field.get is None:
            if hasattr(value := field.of(owner, name), "nbytes"):
                total += int(value.nbytes)
            elif isinstance(field, Record) and value is not None:
                total += held_bytes(field.schema, value)
    return total
