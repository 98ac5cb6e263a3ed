"""The vocabulary in which the contents of a file are checked."""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .errors import CorruptedError

Shape: TypeAlias = tuple[int | None, ...]
"""None stands for any size."""

FLOATS = (np.float32, np.float64)
REALS = tuple(np.dtype(code) for code in "dfe?" + np.typecodes["AllInteger"])
_LARGEST = sys.float_info.max


class Fields:
    """A dict that is checked as it is read. Each method returns a value or raises `CorruptedError`.

    At the end of a ``with`` block every key must have been read, so nothing passes unchecked, and
    nothing that a later version adds is silently ignored. Read optional keys under ``if key in``.
    """

    def __init__(self, values: object, where: str = "") -> None:
        if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
            raise CorruptedError(f"{where} must be a dict with string keys")
        self._values, self._where = values, where
        self._unread = set(values)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._unread:
            raise self.error(min(self._unread), "is unknown to this version of gpuknn")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self) -> list[str]:
        """Return the keys that no method has been asked for."""
        return sorted(self._unread)

    def name(self, key: str) -> str:
        """Return what an error calls a key."""
        return f"{self._where}.{key}" if self._where else key

    def error(self, key: str, problem: str) -> CorruptedError:
        """Return the error to raise for a key."""
        return CorruptedError(f"{self.name(key)} {problem}")

    def unchecked(self, key: str) -> Any:
        """Return a value of any kind."""
        if key not in self._values:
            raise self.error(key, "is missing")
        self._unread.discard(key)
        return self._values[key]

    def is_none(self, key: str) -> bool:
        """Whether a value is None. Any other is still to be read."""
        if self._values.get(key, True) is not None:
            return False
        self._unread.discard(key)
        return True

    def section(self, key: str) -> Fields:
        """Return the fields of an inner dict."""
        return Fields(self.unchecked(key), self.name(key))

    def sequence(self, key: str) -> Fields:
        """Return the items of a list, under the keys ``"0"``, ``"1"`` and so on."""
        items = self.instance(key, list)
        return Fields({str(place): item for place, item in enumerate(items)}, self.name(key))

    def instance(self, key: str, kind: type) -> Any:
        """Return a value of this type."""
        if not isinstance(value := self.unchecked(key), kind):
            raise self._not(key, f"a {kind.__name__}")
        return value

    def choice(self, key: str, options: Iterable[str | None]) -> Any:
        """Return one of these strings, or None if that is among them."""
        value, options = self.unchecked(key), list(options)
        if not isinstance(value, str | None) or value not in options:
            raise self._not(key, " or ".join(map(repr, options)))
        return value

    def integer(self, key: str, minimum: int, maximum: int = 2**63 - 1) -> int:
        """Return an integer from ``minimum`` to ``maximum``."""
        value = self.unchecked(key)
        if not is_integer(value) or not minimum <= int(value) <= maximum:
            raise self._not(
                key, f"{minimum}" if minimum == maximum else f"an int in [{minimum}, {maximum}]"
            )
        return int(value)

    def real(self, key: str, minimum: float = -_LARGEST, maximum: float = _LARGEST) -> float:
        """Return a float from ``minimum`` to ``maximum``, by default any finite one."""
        value = self.unchecked(key)
        if not isinstance(value, float | np.floating) or not minimum <= float(value) <= maximum:
            raise self._not(key, f"a float in [{minimum:g}, {maximum:g}]")
        return float(value)

    def array(
        self,
        key: str,
        dtypes: Sequence[DTypeLike],
        shape: Shape,
        *,
        finite: bool = True,
        minimum: float = -math.inf,
        maximum: float = math.inf,
    ) -> np.ndarray:
        """Return an array. If it holds numbers that must be ``finite``, they are within bounds."""
        array = self.instance(key, np.ndarray)
        if array.dtype not in (allowed := [np.dtype(dtype) for dtype in dtypes]):
            names = " or ".join(dict.fromkeys(map(str, allowed)))
            raise self.error(key, f"must hold {names}, but holds {array.dtype}")
        sizes = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
            wanted_shape = str(shape).replace("None", "any")
            raise self.error(key, f"must have shape {wanted_shape}, but has {array.shape}")
        if finite and array.size and array.dtype.kind in "iuf":
            with np.errstate(invalid="ignore"):
                low, high = array.min().item(), array.max().item()  # with no copy; NaN wins both
            if not (math.isfinite(low) and math.isfinite(high)):
                raise self.error(key, "holds NaN or infinity")
            if low < minimum or high > maximum:
                found = low if low < minimum else high
                raise self.error(key, f"must be within [{minimum}, {maximum}], but holds {found}")
        return array

    def numbers(
        self, key: str, dtypes: Sequence[DTypeLike], shape: Shape, count: int
    ) -> np.ndarray:
        """Return an array of integers that each pick one of ``count`` things."""
        return self.array(key, dtypes, shape, minimum=0, maximum=count - 1)

    def _not(self, key: str, wanted: str) -> CorruptedError:
        return self.error(key, f"must be {wanted}, but is {reprlib.repr(self._values[key])}")


def is_integer(value: object) -> bool:
    """Whether a value is a Python or a NumPy integer, and no boolean or duration."""
    return type(value) is int or (isinstance(value, np.generic) and value.dtype.kind in "iu")
