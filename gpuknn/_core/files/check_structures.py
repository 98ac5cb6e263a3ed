"""Checks the states of the `Fitted` classes: all that a backend is given, and so trusts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..._engines.codes import Quantiser, Space
from ..._engines.graph import MAX_DEGREE
from ...neighbors._fitted import _FORMAT
from ..base.metrics import check_width, resolve_metric
from ..base.types import Metric
from .check_updates import check_changes, check_history, count_slots
from .errors import UnreadableError
from .fields import FLOATS, Fields
from .tree import Record

_LARGEST_CENTRE = 2.0**41
"""Points are clipped to half of this, so that no score overflows."""
_ABOUT_ONE = 1.01


class Rows(NamedTuple):
    """What an estimator says that it has fitted."""

    size: int
    width: int
    metric: str
    can_change: bool = False
    """Whether it has ``add`` and ``remove``."""
    tunables: Collection[str] = ()
    """Those that it calibrates."""


def check_format(state: Fields, key: str, newest: int) -> None:
    """Check the version of a state, which pickles carry too."""
    if (version := state.integer(key, 1)) > newest:
        raise UnreadableError(
            f"holds a model in format {version} from a newer gpuknn; this version reads formats up "
            f"to {newest}. Upgrade gpuknn to open it"
        )


def open_record(owner: Fields, key: str, name: str) -> Fields:
    """Return the state of a `Record`, which must be of the class ``name``."""
    record = owner.instance(key, Record)
    if record.name != name:
        raise owner.error(key, f"must be a {name}, but is a {record.name}")
    return Fields(record.state, owner.name(key))


@contextmanager
def _fitted(owner: Fields, key: str, name: str, rows: Rows) -> Iterator[tuple[Fields, Metric, int]]:
    """Check what every `Fitted` has, and give its state, its metric and its number of slots."""
    with open_record(owner, key, name) as state:
        check_format(state, "format", _FORMAT)
        size = count_slots(state, rows.size) if rows.can_change else rows.size
        if rows.tunables:
            check_history(state, rows.tunables)
            if not len(owner.numbers("_held_out", [np.int32, np.int64], (None,), size)):
                raise owner.error("_held_out", "must not be empty")
        yield state, _check_metric(state, rows), size


def _check_metric(state: Fields, rows: Rows) -> Metric:
    pair = state.instance("metric", tuple)
    if len(pair) != 2:
        raise state.error("metric", "must be a name and a power")
    parts = Fields(dict(zip(Metric._fields, pair, strict=True)), state.name("metric"))
    metric = Metric(parts.choice("name", [rows.metric]), parts.real("p", math.ulp(0)))
    if resolve_metric(*metric) != metric:
        raise state.error("metric", f"is not in its canonical form: {pair}")
    try:
        check_width(metric, rows.width)
    except ValueError:
        raise state.error("metric", f"cannot measure rows of width {rows.width}") from None
    return metric


def check_rows(owner: Fields, key: str, rows: Rows) -> None:
    """Check a `FittedRows`."""
    with _fitted(owner, key, "FittedRows", rows) as (state, metric, size):
        minimum = 0 if metric.takes_distributions else -math.inf
        dtype = state.array("rows", FLOATS, (size, rows.width), minimum=minimum).dtype
        if rows.can_change:
            check_changes(state, rows.size, rows.width, [dtype], minimum)


def check_lists(owner: Fields, key: str, rows: Rows, n_lists: int, *, has_codes: bool) -> None:
    """Check a `FittedLists`, of product codes or else of flat lists."""
    with _fitted(owner, key, "FittedLists", rows) as (state, metric, size):
        space = _check_space(state, metric, rows.width, has_codes=has_codes)
        quantiser = _check_quantiser(state, space, n_lists, has_codes=has_codes)
        with state.section("codes") as codes:
            codes.numbers("labels", [np.int32], (size,), n_lists)
            codes.array("codes", [np.uint8], (size, -(-space.parts * quantiser.bits // 8)))
            codes.array("norms", [np.float32], (size,), minimum=0)
        dtypes = _check_dtype(state)
        if state.choice("store", ["device", "host", None] if has_codes else ["device"]) is None:
            state.choice("vectors", [None])
        else:
            dtypes = [state.array("vectors", dtypes, (size, rows.width)).dtype.name]
        check_changes(state, rows.size, rows.width, dtypes[-1:])


def check_graph(owner: Fields, key: str, rows: Rows, degree: int) -> None:
    """Check a `FittedGraph`."""
    with _fitted(owner, key, "FittedGraph", rows) as (state, metric, size):
        dtype = state.array("vectors", _check_dtype(state), (size, rows.width)).dtype
        check_changes(state, rows.size, rows.width, [dtype])
        if not min(1, size - 1) <= degree <= min(MAX_DEGREE, size - 1):
            raise state.error("edges", f"cannot be {degree} for each of {size} rows")
        state.numbers("edges", [np.int32], (size, degree), size)
        entries = state.numbers("entries", [np.int64], (None,), size)
        if not len(entries) or (np.diff(entries) <= 0).any():
            raise state.error("entries", "must be one or more rows, ascending")
        with state.section("compression") as compression:
            has_codes = compression.choice("kind", ["fp16", "int8", "pq", None]) == "pq"
            compression.real("gain", math.ulp(0))
        space = _check_space(state, metric, rows.width, has_codes=has_codes)
        if has_codes:
            _check_quantiser(state, space, None, has_codes=True, bits=[8])
        else:
            state.choice("quantiser", [None])


def _check_dtype(state: Fields) -> list[str]:
    """Return the types that the vectors may have, which are no wider than the queries'."""
    return ["float32", state.choice("dtype", ["float32", "float64"])]


def _check_space(state: Fields, metric: Metric, width: int, *, has_codes: bool) -> Space:
    is_cosine = metric.name == "cosine"
    largest, exponent = (_ABOUT_ONE, 16) if is_cosine else (math.inf, 1000)
    with state.section("space") as space:
        mean = space.array("mean", [np.float64], (width,), minimum=-largest, maximum=largest)
        scale = space.real("scale", 2.0**-exponent, 2.0**exponent)
        parts, rotation = space.integer("parts", 1, width if has_codes else 1), None
        if has_codes and not space.is_none("rotation"):
            rotation = space.array(
                "rotation", [np.float32], (width, width), minimum=-_ABOUT_ONE, maximum=_ABOUT_ONE
            )
        else:
            space.choice("rotation", [None])
    return Space(metric, mean, scale, rotation, parts)


def _check_quantiser(
    state: Fields,
    space: Space,
    n_lists: int | None,
    *,
    has_codes: bool,
    bits: Iterable[int] = range(4, 9),
) -> Quantiser:
    with state.section("quantiser") as quantiser:
        shape, largest = (n_lists, space.columns), _LARGEST_CENTRE
        centres = quantiser.array("centres", [np.float32], shape, minimum=-largest, maximum=largest)
        if not len(centres):
            raise quantiser.error("centres", "must not be empty")
        gain = quantiser.real("gain", 2.0**-60, 2.0**12)
        if not has_codes:
            return Quantiser(space, centres, gain, quantiser.choice("codebooks", [None]))
        books = quantiser.array("codebooks", [np.float16], (space.parts, None, space.part_width))
        if books.shape[1] not in (sizes := [2**count for count in bits]):
            raise quantiser.error("codebooks", f"must have {sizes} codewords, not {books.shape[1]}")
        return Quantiser(space, centres, gain, books)
