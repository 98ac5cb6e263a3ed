"""Turns an estimator's state into JSON and a set of arrays, and back.

None, booleans, integers, strings, finite floats, lists and dicts with string keys stand for
themselves. Anything else is ``{"$": kind, ...}``, of the few kinds that `Decoder` lists.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from ..rows.interchange import HOST, on_host, origin_of
from .archive import ARRAY_KINDS
from .errors import CorruptedError
from .fields import REALS, Fields

_KIND = "$"
_MAX_DEPTH = 32
_MT19937_WORDS = 624


class NeedsCodeError(ValueError):
    """A value has no form in a file. The message is a clause that says which."""


@dataclass(frozen=True)
class Record:
    """The state of one of the library's own objects, not yet checked and so not yet an object."""

    name: str
    state: Any


class Encoder:
    """Encodes values, and gathers their arrays. ``records`` give the states of some classes."""

    def __init__(self, records: Mapping[type, Callable[[Any], Any]]) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._records = records
        self._generators: dict[int, dict[str, Any]] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """Return JSON for a value, which an error calls ``where``."""
        if depth > _MAX_DEPTH:
            raise NeedsCodeError(f"{where} is nested too deeply")
        kind = type(value)

        def inner(item: Any, place: str = where) -> Any:
            return self.encode(item, place, depth + 1)

        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {_KIND: "float", "value": repr(value)}
        if kind is list:
            return [inner(item) for item in value]
        if kind is tuple:
            return {_KIND: "tuple", "items": [inner(item) for item in value]}
        if kind is dict:
            if all(type(key) is str and key != _KIND for key in value):
                return {key: inner(item, f"{where}[{key!r}]") for key, item in value.items()}
            return {_KIND: "dict", "items": [inner(list(pair)) for pair in value.items()]}
        if kind in self._records:
            state = inner(self._records[kind](value))
            return {_KIND: "record", "name": kind.__name__, "state": state}
        if kind is np.random.RandomState:
            return self._random_state(value, where)
        if scipy.sparse.issparse(value):
            rows, is_array = value.tocsr(), isinstance(value, scipy.sparse.sparray)
            parts = {name: inner(getattr(rows, name)) for name in ("data", "indices", "indptr")}
            return {_KIND: "csr", "width": int(rows.shape[1]), "is_array": is_array, **parts}

        if callable(value) or not (hasattr(value, "__array__") or origin_of(value) != HOST):
            raise NeedsCodeError(f"{where} holds a {kind.__name__} object")
        array = np.asarray(on_host(value))
        if array.dtype.kind == "O":
            items = [inner(item) for item in array.flat]
            return {_KIND: "objects", "shape": list(array.shape), "items": items}
        if array.dtype.kind not in ARRAY_KINDS:
            raise NeedsCodeError(f"{where} holds an array of {array.dtype}")
        name = f"{len(self.arrays)}.npy"
        self.arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        return {_KIND: "scalar" if isinstance(value, np.generic) else "array", "file": name}

    def _random_state(self, generator: np.random.RandomState, where: str) -> dict[str, Any]:
        """A generator that is met twice gets one ``id``, so that it is still shared once loaded."""
        if id(generator) not in self._generators:
            state = generator.get_state(legacy=False)
            if state["bit_generator"] != "MT19937":
                raise NeedsCodeError(f"{where} holds a RandomState over {state['bit_generator']}")
            self._generators[id(generator)] = {
                _KIND: "random_state",
                "id": len(self._generators),
                "key": self.encode(state["state"]["key"], where),
                "pos": int(state["state"]["pos"]),
                "gauss": float(state["gauss"]) if state["has_gauss"] else None,
            }
        return self._generators[id(generator)]


class Decoder:
    """Undoes `Encoder`, but leaves each of the library's objects as a `Record`."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._generators: dict[int, np.random.RandomState] = {}
        self._kinds: dict[str, Callable[[Fields], Any]] = {
            "array": self._array,
            "csr": _csr,
            "dict": _dict,
            "float": lambda node: float(node.choice("value", ["inf", "-inf", "nan"])),
            "objects": _objects,
            "random_state": self._random_state,
            "record": lambda node: Record(node.instance("name", str), node.instance("state", dict)),
            "scalar": self._scalar,
            "tuple": lambda node: tuple(node.instance("items", list)),
        }

    def decode(self, node: Any, where: str, depth: int = 0) -> Any:
        """Return the value that some JSON stands for, or raise `CorruptedError`."""
        if depth > 3 * _MAX_DEPTH:  # A value takes up to three levels of JSON.
            raise CorruptedError(f"{where} is nested too deeply")
        if isinstance(node, list):
            return [self.decode(item, where, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        values = {key: self.decode(item, f"{where}.{key}", depth + 1) for key, item in node.items()}
        if _KIND not in values:
            return values
        with Fields(values, where) as fields:
            return self._kinds[fields.choice(_KIND, self._kinds)](fields)

    def _array(self, node: Fields) -> np.ndarray:
        if (array := self._arrays.get(node.instance("file", str))) is None:
            raise node.error("file", "is not among the arrays")
        if array.dtype.kind in "bU" and array.size:  # Not all bytes are booleans or characters.
            unit, maximum = (
                (np.uint8, 1) if array.dtype.kind == "b" else (np.uint32, sys.maxunicode)
            )
            if array.reshape(-1).view(unit).max() > maximum:
                raise node.error("file", f"holds bytes that are no value of {array.dtype}")
        return array

    def _scalar(self, node: Fields) -> Any:
        if (array := self._array(node)).ndim:
            raise node.error("file", "must hold a single value")
        return array[()]

    def _random_state(self, node: Fields) -> np.random.RandomState:
        # NumPy trusts the position, and draws only zeros from a key of zeros.
        key = node.array("key", [np.uint32], (_MT19937_WORDS,))
        position = node.integer("pos", 0, _MT19937_WORDS)
        if not key[1:].any():
            raise node.error("key", "must not be all zeros")
        gauss = None if node.is_none("gauss") else node.real("gauss")
        if (number := node.integer("id", 0)) not in self._generators:
            self._generators[number] = generator = np.random.RandomState(0)
            generator.set_state(("MT19937", key, position, int(gauss is not None), gauss or 0.0))
        return self._generators[number]


def _dict(node: Fields) -> dict[Any, Any]:
    pairs = node.instance("items", list)
    try:
        return dict(pairs)
    except (TypeError, ValueError):
        raise node.error("items", "must be pairs of a key and a value") from None


def _objects(node: Fields) -> np.ndarray:
    items, shape = node.instance("items", list), node.instance("shape", list)
    if all(type(size) is int and size >= 0 for size in shape):
        try:
            return np.fromiter(items, object, len(items)).reshape(shape)
        except ValueError:
            pass
    raise node.error("shape", f"does not suit {len(items)} items")


def _csr(node: Fields) -> Any:
    width, integers = node.integer("width", 1), [np.int32, np.int64]
    indices = node.numbers("indices", integers, (None,), width)
    starts = node.numbers("indptr", integers, (None,), len(indices) + 1)
    if len(starts) < 2 or starts[0] or starts[-1] != len(indices) or (np.diff(starts) < 0).any():
        raise node.error("indptr", "must rise from 0 to the number of values")
    types = [dtype for dtype in REALS if dtype != np.float16]
    data = node.array("data", types, indices.shape, finite=False)
    kind = scipy.sparse.csr_array if node.instance("is_array", bool) else scipy.sparse.csr_matrix
    return kind((data, indices, starts), shape=(len(starts) - 1, width))
