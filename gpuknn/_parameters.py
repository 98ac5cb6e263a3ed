"""Checks of parameters, in scikit-learn's wording."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple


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


def int_from(least: int) -> Rule:
    description = f"an int in the range [{least}, inf)"
    return Rule(description, lambda v: isinstance(v, Integral) and int(v) >= least)


def instance_of(kind: type) -> Rule:
    return Rule(f"an instance of {kind.__name__!r}", lambda v: isinstance(v, kind))


NONE = Rule("None", lambda v: v is None)
INT = Rule("an instance of 'int'", lambda v: isinstance(v, Integral))
POSITIVE = Rule("a float in the range (0.0, inf]", lambda v: isinstance(v, Real) and float(v) > 0)
NOT_NEGATIVE = Rule(
    "a float in the range [0.0, inf]", lambda v: isinstance(v, Real) and float(v) >= 0
)
PRECISION = one_of(["exact", "3xtf32", "tf32"])
DEVICE = Rule(
    "'auto', 'cpu', 'cuda' or 'cuda:N'",
    lambda v: isinstance(v, str) and bool(re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", v)),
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
        check_parameter(type(estimator).__name__, name, getattr(estimator, name), *valid)
