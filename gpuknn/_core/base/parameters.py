"""Checks of parameters, in scikit-learn's wording."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

# The built-in types are much quicker to test than the abstract ones.
INTEGERS = (int, Integral)
_REALS = (int, float, Real)


class InvalidParameterError(ValueError, TypeError):
    """A parameter has the wrong type or value."""


class Rule(NamedTuple):
    """A set of valid values, and how an error describes it."""

    description: str
    accepts: Callable[[Any], bool]


def one_of(options: Iterable[str]) -> Rule:
    names = tuple(options)
    listed = ", ".join(map(repr, names))
    return Rule(f"a str among {{{listed}}}", lambda v: isinstance(v, str) and v in names)


def int_from(minimum: int) -> Rule:
    description = f"an int in the range [{minimum}, inf)"
    return Rule(description, lambda v: isinstance(v, INTEGERS) and int(v) >= minimum)


def int_between(minimum: int, maximum: int) -> Rule:
    description = f"an int in the range [{minimum}, {maximum}]"
    return Rule(description, lambda v: isinstance(v, INTEGERS) and minimum <= int(v) <= maximum)


def float_from(minimum: float) -> Rule:
    description = f"a float in the range [{minimum}, inf)"
    return Rule(description, lambda v: isinstance(v, _REALS) and minimum <= float(v) < math.inf)


def instance_of(kind: type) -> Rule:
    return Rule(f"an instance of {kind.__name__!r}", lambda v: isinstance(v, kind))


NONE = Rule("None", lambda v: v is None)
INT = Rule("an instance of 'int'", lambda v: isinstance(v, Integral))
POSITIVE = Rule("a float in the range (0.0, inf]", lambda v: isinstance(v, Real) and float(v) > 0)
NOT_NEGATIVE = Rule(
    "a float in the range [0.0, inf]", lambda v: isinstance(v, Real) and float(v) >= 0
)
FINITE_NOT_NEGATIVE = float_from(0.0)
FINITE_POSITIVE = Rule(
    "a float in the range (0.0, inf)", lambda v: isinstance(v, Real) and 0 < float(v) < math.inf
)
SHARE = Rule("a float in the range (0.0, 1.0]", lambda v: isinstance(v, Real) and 0 < float(v) <= 1)
AUTO = one_of(["auto"])
BOOL = Rule("an instance of 'bool'", lambda v: isinstance(v, bool | np.bool_))
CALLABLE = Rule("a callable", callable)
_SCALARS = (str, bytes, memoryview, np.generic)
_ARRAY_MARKS = ("__len__", "__array__", "__dlpack__", "__cuda_array_interface__")
ARRAY_LIKE = Rule(
    "an array-like",
    lambda v: not isinstance(v, _SCALARS) and any(hasattr(v, name) for name in _ARRAY_MARKS),
)
RANDOM_STATE = (int_between(0, 2**32 - 1), instance_of(np.random.RandomState), NONE)
PRECISION = one_of(["exact", "3xtf32", "tf32"])
DEVICE = Rule(
    "'auto', 'cpu', 'cuda' or 'cuda:N'",
    lambda v: (
        isinstance(v, str)
        and (v in ("auto", "cpu", "cuda") or bool(re.fullmatch("cuda:[0-9]+", v)))
    ),
)


def check_parameter(owner: str, name: str, value: object, *rules: Rule) -> None:
    """Raise `InvalidParameterError` unless one of the rules accepts the value."""
    for rule in rules:
        if rule.accepts(value):
            return
    *others, last = (rule.description for rule in rules)
    valid = f"{', '.join(others)} or {last}" if others else last
    raise InvalidParameterError(
        f"The {name!r} parameter of {owner} must be {valid}. Got {value!r} instead."
    )


def check_parameters(estimator: object, rules: dict[str, tuple[Rule, ...]]) -> None:
    """Check an estimator's attributes against their rules."""
    for name, valid in rules.items():
        if not valid[0].accepts(value := getattr(estimator, name)):  # queries pass here too
            check_parameter(type(estimator).__name__, name, value, *valid)
