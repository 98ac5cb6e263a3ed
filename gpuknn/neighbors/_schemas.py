"""The parts of a schema that the neighbour estimators share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._core.base.elements import FLOAT32, KEPT, UINT8
from .._core.base.metrics import METRIC_NAMES, check_width, resolve_metric
from .._core.base.types import BIT_METRICS, Metric
from .._core.files import schema
from .._core.files.schema import Array, Choice, Depends, Derived, Integer, Let, Real, Record, Scope
from .._core.rows.ownership import MappedFile
from .._engines.codes import GROUP, ROUNDS, ProductCodec, Quantiser, ScalarCodec, Space
from .._engines.index import MARGIN, USUAL, History
from .._engines.updates import Changes, Labels
from ._base import BaseNeighbors

INDEX_METRICS = ("cosine", "euclidean", "inner_product", "sqeuclidean")
_MAX_COUNT = 2**31 - 1
_MAX_CENTRE = 2.0**41
"""Points are clipped to half of this, so that no score overflows."""
_ABOUT_ONE = 1.01


def _suits_width(metric: Metric, s: Scope) -> bool:
    try:
        check_width(metric, s.width)
    except ValueError:
        return False
    return True


_METRIC_TESTS = {
    "be the effective_metric_": lambda metric, s: metric.name == s.effective_metric_,
    "be in its canonical form": lambda metric, _: resolve_metric(*metric[:2])[:2] == metric[:2],
    "suit the width": _suits_width,
    "be one that packs booleans": lambda m, _: not m.n_booleans or m.name in ("hamming", "jaccard"),
}
_METRIC: schema.Schema = {
    "name": Choice(METRIC_NAMES + BIT_METRICS),
    "p": Real(math.ulp(0)),
    "n_booleans": Integer("width", "width", optional=True, get=lambda m: m.n_booleans or None),
}


def rows_field(count: str | None, **options: Any) -> Array:
    """Return the field of so many rows that exact search takes, after those of `STRUCTURE`."""

    def is_padded_with_zeros(rows: np.ndarray, s: Scope) -> bool:
        spare = -s.metric.n_booleans % 8
        return not spare or not (rows[:, -1] % 2**spare).any()

    must = {"have no bits beyond the width": is_padded_with_zeros}
    return Array("row_dtypes", (count, "row_width"), "min_value", must=must, **options)


def _ascend_in_each(rows: np.ndarray, s: Scope) -> bool:
    return bool(np.isin(np.flatnonzero(rows[1:] <= rows[:-1]) + 1, s.starts).all())


def _are_distinct_strings(names: np.ndarray, _: Scope) -> bool:
    return all(type(name) is str for name in names) and bool((names[1:] > names[:-1]).all())


def _keys_fields(prefix: str, part: str, count: str) -> schema.Schema:
    """Return those of the ids and the labels of the slots of one ``part`` of `Changes`."""
    labels: schema.Schema = {
        "integers": Array([np.int64], (None,), ascending=True),
        "strings": Array([object], (None,), must={"hold strings, in order": _are_distinct_strings}),
        "starts": Array(
            [np.int64],
            (lambda s: len(s.integers) + len(s.strings) + 1,),
            ascending=True,
            must={"begin with 0": lambda starts, _: starts[0] == 0},
        ),
        "rows": Array(
            [np.int32, np.int64],
            (lambda s: int(s.starts[-1]),),
            below=count,
            must={"ascend for each label": _ascend_in_each},
        ),
    }
    return {
        f"{prefix}ids": Array([np.int64], (count,), 0, optional=True, get=f"{part}.keys.ids"),
        f"{prefix}labels": Record(Labels, labels, optional=True, get=f"{part}.keys.labels"),
    }


def _first_of_tail(s: Scope) -> int:
    return int(s.n_numbers - s.n_tail if s.tail_numbers is None else s.tail_numbers[0])


def _has_distinct_ids(changes: Changes, _: Scope) -> bool:
    """A live row must also be the last that has its id, which is the one that is looked for."""
    main, recent, tail = changes
    if recent.has_ids != (main.has_ids and tail is not None):
        return False
    for part in main, recent:
        if part.keys is not None and part.has_ids:
            lasts = part.keys.runs[0].in_order[1]
            if np.count_nonzero(part.live_mask()[lasts]) < part.n_live:
                return False
    return not recent.has_ids or bool((main.find(recent.ids_at()) < 0).all())


_CHANGES: schema.Schema = {
    "n_numbers": Integer("n_samples_fit_", "n_samples_fit_"),
    "tail": rows_field(None, nonempty=True, optional=True, get="tail.rows"),
    "n_tail": Let(lambda s: 0 if s.tail is None else len(s.tail)),
    "tail_alive": Array([bool], ("n_tail",), optional=True, get="recent.alive"),
    "tail_numbers": Array(
        [np.int64],
        ("n_tail",),
        below="n_numbers",
        nonempty=True,
        ascending=True,
        optional=True,
        get="recent.numbers",
    ),
    "n_older": Derived(_first_of_tail),
    "numbers": Array(
        [np.int64], (None,), below="n_older", ascending=True, optional=True, get="main.numbers"
    ),
    "n_slots": Derived(lambda s: s.n_older if s.numbers is None else len(s.numbers)),
    "alive": Array([bool], ("n_slots",), optional=True, get="main.alive"),
    **_keys_fields("", "main", "n_slots"),
    **_keys_fields("tail_", "recent", "n_tail"),
}
STRUCTURE: schema.Schema = {
    "width": Let("n_features_in_"),
    "metric": Record(
        lambda name, p, n_booleans: Metric(name, p, n_booleans or 0), _METRIC, must=_METRIC_TESTS
    ),
    "row_dtypes": Let(lambda s: [UINT8] if s.metric.takes_bits else list(KEPT)),
    "row_width": Let(lambda s: -(-s.metric.n_booleans // 8) or s.width),
    "min_value": Let(lambda s: 0 if s.metric.takes_distributions else -math.inf),
    "changes": Record(
        lambda n_slots, **state: Changes.restore(n_slots, state),
        _CHANGES,
        when="can_change",
        optional=True,
        must={
            "leave the structure at least one row": lambda changes, _: changes.main.count > 0,
            "give each live row an id of its own, or none": _has_distinct_ids,
        },
    ),
    "n_slots": Derived(lambda s: s.changes.main.count if s.changes else s.n_samples_fit_),
}
"""What every `Fitted` has. Its estimator says whether it ``can_change``."""


class ScheduleField(schema.Field):
    """It starts at k=1, and sets the same of the index's ``tunables`` at every level."""

    def problem(self, value: Any, s: Scope) -> str | None:
        if not isinstance(value, dict) or not all(isinstance(at, dict) for at in value.values()):
            return "must be a dict of dicts"
        if not all(schema.is_integer(k) and 1 <= k <= _MAX_COUNT for k in value):
            return "must have numbers of neighbours for keys"
        is_ascending = not value or (1 in value and list(value) == sorted(value))
        return None if is_ascending else "must ascend from k=1"

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        names = [name for name in s.tunables if name in value.get(1, ())]
        setting = Record(dict, dict.fromkeys(names, Integer(1, _MAX_COUNT)))
        for k, each in value.items():
            setting.load(each, s, f"{where}[{k}]")
        return value


_HISTORY: schema.Schema = {
    "n_trained": Integer(0),
    "n_calibrated": Integer(0),
    "excused": Real(0, 1),
    "target": Real(math.ulp(0), 1, optional=True),
    "floor": ScheduleField(optional=True),
    "n_floor": Integer(lambda s: int(s.floor is not None)),
    "code_recall": Real(0, 1),
    "code_errors": Depends(lambda *_: (Real(0, math.inf),) * 2, optional=True),
    "n_refused": Integer(0),
}
QUERY_DTYPE = Choice(
    lambda s: ["uint8"] if s.metric.takes_bits else ["float32", "float64"], get="dtype.name"
)
INDEX_STRUCTURE: schema.Schema = STRUCTURE | {
    "history": Record(History, _HISTORY),
    "dtype": QUERY_DTYPE,
    "vector_dtypes": Let(  # computed in no wider a type than the queries'
        lambda s: [t for t in s.row_dtypes if s.dtype != "float32" or KEPT[t].real == FLOAT32]
    ),
}

_SPACE: schema.Schema = {
    "metric": Derived("metric"),
    "max_mean": Let(lambda s: _ABOUT_ONE if s.metric.name == "cosine" else math.inf),
    "max_scale": Let(lambda s: 2.0**16 if s.metric.name == "cosine" else 2.0**1000),
    "mean": Array([np.float64], ("width",), magnitude="max_mean"),
    "scale": Real(lambda s: 1 / s.max_scale, "max_scale"),
    "parts": Integer(1, lambda s: s.width if s.has_codes else 1),
    "rotation": Array(
        [np.float32], ("width", "width"), magnitude=_ABOUT_ONE, when="has_codes", optional=True
    ),
}
SPACE = Record(Space, _SPACE)
"""It follows ``has_codes``: whether its points are given product codes."""


_SIGNS = Array(
    [np.int8],
    (ROUNDS, lambda s: -(-s.width // GROUP) * GROUP),
    must={"hold only 1 and -1": lambda signs, _: (np.abs(signs) == 1).all()},
)


def _lists_schema(space: schema.Field, n_lists: str | None) -> schema.Schema:
    return {
        "space": space,
        "centres": Array(
            [np.float32], (n_lists, "space.columns"), magnitude=_MAX_CENTRE, nonempty=True
        ),
        "gain": Real(2.0**-60, 2.0**12),
    }


def quantiser_field(
    space: schema.Field, n_lists: str | None, bits: Iterable[int], when: Any = True
) -> Record:
    """Return the field of a `Quantiser` with product codes, or with none."""
    shape = "space.parts", [2**count for count in bits], "space.part_width"
    codebooks = Array([np.float16], shape, when="has_codes")
    return Record(_quantiser, _lists_schema(space, n_lists) | {"codebooks": codebooks}, when=when)


def _quantiser(codebooks: np.ndarray | None, **others: Any) -> Quantiser:
    return Quantiser(codec=None if codebooks is None else ProductCodec(codebooks), **others)


SCALAR_QUANTISER = Record(
    lambda bits, **others: Quantiser(codec=ScalarCodec(bits), **others),
    _lists_schema(
        Record(Space, _SPACE | {"parts": Derived(1), "rotation": Derived(None), "signs": _SIGNS}),
        "n_lists_",
    )
    | {"bits": Integer(1, 8)},
)
"""The field of a `Quantiser` with scalar codes."""


class FittedField(Record):
    """An estimator's ``_fitted``, of some ``kind`` of `Fitted`."""

    def __init__(self, kind: Any, when: Any = True) -> None:
        must = {"have a tail of the type that its vectors have": _has_one_dtype}
        super().__init__(kind.restored, kind.schema, attr="_fitted", when=when, must=must)

    def dump(self, value: Any, to_host: Callable[[Any], Any]) -> Any:
        value.check_files()
        with value._lock:
            return super().dump(value, value._on_host)

    def restore(self, value: Any, s: Scope, where: str) -> Any:
        fitted = super().restore(value, s, where)
        fitted.file = _file_behind(value)
        return fitted


def _has_one_dtype(fitted: Any, _: Scope) -> bool:
    tail = fitted.all_changes().tail
    return tail is None or tail.rows.dtype == fitted.stored_dtype


def _file_behind(state: dict[str, Any]) -> MappedFile | None:
    """Return the file that the arrays of a state map, which is the same for all."""
    for value in state.values():
        if isinstance(value, np.memmap) and (file := MappedFile.behind(value)):
            return file
        if isinstance(value, dict) and (file := _file_behind(value)):
            return file
    return None


def index_schema(structure: type, tunables: list[str], **fields: schema.Field) -> schema.Schema:
    """Return an index's schema, with ``fields`` for its own attributes.

    ``tunables`` are the search parameters that it calibrates, its ``_effort_parameter`` first.
    """

    def has_settings(tuned_for: tuple[Any, ...], s: Scope) -> bool:
        first = s.schedule.get(1, {})
        is_complete = tunables[0] in first and (MARGIN in first) == (USUAL in first)
        return bool(tuned_for[1] != "auto" or is_complete)

    tests = {"hold parameters": _are_parameters, "have the settings it needs": has_settings}
    return BaseNeighbors._schema | {
        "effective_metric_": Choice(INDEX_METRICS),
        "can_change": Let(True),
        "tunables": Let([*tunables, MARGIN, USUAL]),
        **fields,
        "structure": FittedField(structure),
        "held_out": Array(
            [np.int32, np.int64],
            (None,),
            below="structure.n_slots",
            nonempty=True,
            attr="_held_out",
        ),
        "schedule": ScheduleField(attr="_schedule"),
        "tuned_for": schema.Instance(tuple, attr="_tuned_for", optional=True, must=tests),
        "recall": Depends(lambda *_: (Integer(1), Real(0, 1)), attr="_recall", optional=True),
    }


def _are_parameters(values: tuple[Any, ...], _: Scope) -> bool:
    return len(values) > 1 and all(each is None or np.isscalar(each) for each in values)
