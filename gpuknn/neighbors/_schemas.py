"""The parts of a schema that several indexes can share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._core.files.schema import (
    EITHER,
    NOT_EMPTY,
    Array,
    Derived,
    Field,
    Instance,
    Integer,
    Items,
    Real,
    Record,
    Schema,
    Scope,
    is_integer,
)
from .._engines.codes import ProductCodec, Quantiser, Space
from .._engines.index import History

_MAX_COUNT = 2**31 - 1
_MAX_CENTRE = 2.0**41
"""Points are clipped to half of this, so that no score overflows."""
_ABOUT_ONE = 1.01


class ScheduleField(Field):
    """It starts at k=1, and sets the same of the index's ``tunables`` at every level."""

    def problem(self, value: Any, scope: Scope) -> str | None:
        if problem := Instance(dict).problem(value, scope):
            return problem
        if not all(is_integer(k) and 1 <= k <= _MAX_COUNT for k in value):
            return "must have numbers of neighbours for keys"
        if value and (1 not in value or list(value) != sorted(value)):
            return "must ascend from k=1"
        if not all(isinstance(setting, dict) for setting in value.values()):
            return "must hold dicts"
        return None

    def restore(self, value: Any, scope: Scope, where: str) -> Any:
        names = [name for name in scope.tunables if name in value.get(1, ())]
        setting = Record(dict, dict.fromkeys(names, Integer(1, _MAX_COUNT)))
        for k, each in value.items():
            setting.load(each, scope, f"{where}[{k}]")
        return value


HISTORY = Record(
    History,
    {
        "n_trained": Integer(0),
        "n_calibrated": Integer(0),
        "excused": Real(0, 1),
        "target": Real(math.ulp(0), 1, when=EITHER),
        "floor": ScheduleField(when=EITHER),
        "n_floor": Integer(lambda s: int(s.floor is not None)),
        "code_recall": Real(0, 1),
        "code_errors": Items(tuple, [Real(0, math.inf)] * 2, when=EITHER),
        "n_refused": Integer(0),
    },
)


def _max_mean(s: Scope) -> float:
    return _ABOUT_ONE if s.metric.name == "cosine" else math.inf


def _max_scale(s: Scope) -> float:
    return 2.0**16 if s.metric.name == "cosine" else 2.0**1000


SPACE = Record(
    Space,
    {
        "metric": Derived(lambda s: s.metric, attribute="metric"),
        "mean": Array(
            [np.float64], lambda s: (s.n_features_in_,), lambda s: -_max_mean(s), _max_mean
        ),
        "scale": Real(lambda s: 1 / _max_scale(s), _max_scale),
        "parts": Integer(1, lambda s: s.n_features_in_ if s.has_codes else 1),
        "rotation": Array(
            [np.float32],
            lambda s: (s.n_features_in_,) * 2,
            -_ABOUT_ONE,
            _ABOUT_ONE,
            when=lambda s: EITHER if s.has_codes else False,
        ),
    },
)
"""It follows ``has_codes``: whether its points are given product codes."""


def build_quantiser(codebooks: np.ndarray | None, **others: Any) -> Quantiser:
    """Make a `Quantiser` from its ``space`` and the fields of `quantiser_schema`."""
    return Quantiser(codec=None if codebooks is None else ProductCodec(codebooks), **others)


def quantiser_schema(n_lists: Callable[[Scope], int | None], bits: Iterable[int]) -> Schema:
    """Return the fields of a `Quantiser` that follow its ``space``."""
    n_codewords = [2**count for count in bits]
    return {
        "centres": Array(
            [np.float32],
            lambda s: (n_lists(s), s.space.columns),
            -_MAX_CENTRE,
            _MAX_CENTRE,
            must=NOT_EMPTY,
        ),
        "gain": Real(2.0**-60, 2.0**12),
        "codebooks": Array(
            [np.float16],
            lambda s: (s.space.parts, n_codewords, s.space.part_width),
            when=lambda s: s.has_codes,
        ),
    }
