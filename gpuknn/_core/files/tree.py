"""Turns an estimator's state into JSON and a set of arrays, and back.

None, booleans, integers, strings, finite floats, lists and dicts with string keys stand for
themselves. Anything else is ``{"$": kind, ...}``, of the few kinds that `Decoder` lists.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ..base.elements import BFLOAT16
from ..rows.interchange import HOST, origin_of, rows_on_host
from .archive import ARRAY_KINDS
from .errors import CorruptedError
from .schema import CHECKED, REALS, Array, Choice, Instance, Integer, Real, Record, Schema

_KIND = "$"
_MAX_DEPTH = 32
_MT19937_WORDS = 624


class NeedsCodeError(ValueError):
    """A value has no form in a file. The message is a clause that says which."""


class Encoder:
    """Encodes values, and gathers their arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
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
        if kind is np.random.RandomState:
            return self._random_state(value, where)
        if scipy.sparse.issparse(value):
            rows, is_array = value.tocsr(), isinstance(value, scipy.sparse.sparray)
            parts = {name: inner(getattr(rows, name)) for name in ("data", "indices", "indptr")}
            return {_KIND: "csr", "width": int(rows.shape[1]), "is_array": is_array, **parts}

        if callable(value) or not (hasattr(value, "__array__") or origin_of(value) != HOST):
            raise NeedsCodeError(f"{where} holds a {kind.__name__} object")
        array = np.asarray(rows_on_host(value))
        if array.dtype == BFLOAT16:  # for which .npy has no name
            return {_KIND: "bfloat16", "bits": inner(array.view(np.uint16))}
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
    """Undoes `Encoder`. An older format may have ``other_kinds``."""

    def __init__(self, arrays: Mapping[str, np.ndarray], other_kinds: Schema) -> None:
        file = Choice(
            arrays.keys(),
            must={"hold valid booleans or characters": lambda name, _: _is_valid(arrays[name])},
        )
        self._kinds: Schema = {
            "array": Record(lambda file: arrays[file], {"file": file}),
            "bfloat16": Record(lambda bits: bits.view(BFLOAT16), {"bits": _BITS}),
            "csr": Record(_csr, _CSR),
            "dict": Record(lambda items: dict(items), {"items": Instance(list)}),
            "float": Record(lambda value: float(value), {"value": Choice(["inf", "-inf", "nan"])}),
            "objects": Record(_objects, _OBJECTS),
            "random_state": Record(partial(_shared_generator, {}), _RANDOM_STATE),
            "scalar": Record(
                lambda file: arrays[file][()],
                {"file": file},
                must={"be a single value": lambda value, _: isinstance(value, np.generic)},
            ),
            "tuple": Record(lambda items: tuple(items), {"items": Instance(list)}),
            **other_kinds,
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
        kind = Choice(self._kinds.keys()).load(values.pop(_KIND), CHECKED, f"{where}.{_KIND}")
        try:
            return self._kinds[kind].load(values, CHECKED, where)
        except CorruptedError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise CorruptedError(f"{where} is no valid {kind} ({error})") from None


def _shared_generator(
    made: dict[int, np.random.RandomState], id: int, key: np.ndarray, pos: int, gauss: float | None
) -> np.random.RandomState:
    if id not in made:
        made[id] = generator = np.random.RandomState(0)
        generator.set_state(("MT19937", key, pos, int(gauss is not None), gauss or 0.0))
    return made[id]


def _is_valid(array: np.ndarray) -> bool:
    """Not all bytes are booleans or characters."""
    if array.dtype.kind not in "bU" or not array.size:
        return True
    unit, maximum = (np.uint8, 1) if array.dtype.kind == "b" else (np.uint32, sys.maxunicode)
    return bool(array.reshape(-1).view(unit).max() <= maximum)


def _objects(items: list[Any], shape: list[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _csr(width: int, indices: Any, indptr: Any, data: Any, is_array: bool) -> Any:
    kind = scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix
    return kind((data, indices, indptr), shape=(len(indptr) - 1, width))


def _rises(starts: np.ndarray, s: Any) -> bool:
    is_whole = len(starts) > 1 and (starts[0], starts[-1]) == (0, len(s.indices))
    return bool(is_whole and (starts[1:] >= starts[:-1]).all())


_BITS = Instance(np.ndarray, must={"hold uint16": lambda bits, _: bits.dtype == np.uint16})
_OBJECTS: Schema = {
    "items": Instance(list),
    "shape": Instance(
        list, must={"list sizes": lambda shape, _: all(type(n) is int and n >= 0 for n in shape)}
    ),
}
# NumPy trusts the position, and draws only zeros from a key of zeros.
_RANDOM_STATE: Schema = {
    "id": Integer(0),
    "key": Array(
        [np.uint32], (_MT19937_WORDS,), must={"not be all zeros": lambda key, _: key[1:].any()}
    ),
    "pos": Integer(0, _MT19937_WORDS),
    "gauss": Real(optional=True),
}
_CSR: Schema = {
    "width": Integer(1),
    "indices": Array([np.int32, np.int64], (None,), below="width"),
    "indptr": Array([np.int32, np.int64], (None,), must={"rise from 0 to the last value": _rises}),
    "data": Array([t for t in REALS if t != np.float16], ("indices.size",), finite=False),
    "is_array": Instance(bool),
}
