"""Several files of vectors, read as one source."""

from __future__ import annotations

import operator
import os
from bisect import bisect_right
from collections import deque
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from .._core.rows.sources import Source
from ._formats import VectorFile, naming


class Shards:
    """The rows of some files, one after another. ``X[start:stop]`` reads just those rows.

    One file is open between reads, however many there are. Threads may share it.
    """

    ndim = 2
    shape: tuple[int, int]
    dtype: np.dtype

    def __init__(self, files: list[VectorFile], max_rows: int | None) -> None:
        self._files: list[VectorFile] = []
        self._stamps: list[tuple[int, int]] = []
        self._starts, chunk_rows = [0], 1
        self._idle: deque[tuple[int, Any]] = deque(maxlen=1)
        for file in files:
            if (wanted := max_rows and max_rows - self._starts[-1]) == 0:
                break
            stamp, rows = _stamp(file), file.open(wanted, in_slices=True)
            if count := min(rows.shape[0], wanted or rows.shape[0]):
                self._take_form(file, rows.shape[1], rows.dtype.newbyteorder("="))
                self._files.append(file)
                self._stamps.append(stamp)
                self._starts.append(self._starts[-1] + count)
                chunk_rows = max(chunk_rows, (getattr(rows, "chunks", None) or [1])[0])
        if not self._files:
            raise ValueError(f"Cannot read {files[0].path!r}: it has no rows, nor has any other.")
        self.shape = self._starts[-1], self.shape[1]
        self.chunks = chunk_rows, self.shape[1]
        """The most rows that must be decoded to reach one."""

    def _take_form(self, file: VectorFile, width: int, dtype: np.dtype) -> None:
        if not self._files:
            self.shape, self.dtype = (0, width), dtype
        elif (width, dtype) != (self.shape[1], self.dtype):
            raise ValueError(
                f"Cannot read the shards as one matrix, since their "
                f"{'types' if width == self.shape[1] else 'widths'} differ: a row of {file.path!r} "
                f"has {width:,} {dtype} values, and one of {self._files[0].path!r} has "
                f"{self.shape[1]:,} {self.dtype} values."
            )

    @property
    def paths(self) -> list[str]:
        """The files that have rows, in the order of those."""
        return [file.path for file in self._files]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{len(self._files)} shards of shape {self.shape} and type {self.dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": deque(maxlen=1)}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("Shards cannot become one array without a copy.")
        return np.asarray(Source(self).to_numpy(checks_values=False), dtype)

    def __getitem__(self, rows: slice | SupportsIndex) -> np.ndarray:
        if isinstance(rows, int | np.integer):
            row = range(len(self))[operator.index(rows)]
            return self[row : row + 1][0]
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(
                "Shards take only X[row] and X[start:stop]. numpy.asarray(X) reads all."
            )
        start, stop, _ = rows.indices(len(self))
        number = bisect_right(self._starts, start) - 1
        if start < stop <= self._starts[number + 1]:
            return self._read(number, start, stop).astype(self.dtype, copy=False)
        vectors, at = np.empty((max(stop - start, 0), self.shape[1]), self.dtype), start
        while at < stop:
            end = min(stop, self._starts[number + 1])
            vectors[at - start : end - start] = self._read(number, at, end)
            number, at = number + 1, end
        return vectors

    def _read(self, number: int, start: int, stop: int) -> np.ndarray:
        file, first = self._files[number], self._starts[number]
        if _stamp(file) != self._stamps[number]:
            raise ValueError(f"Cannot read {file.path!r}: it has changed since it was opened.")
        try:  # No other thread has it until it is put back.
            last, rows = self._idle.pop()
        except IndexError:
            last = -1
        if last != number:
            rows = file.open(self._starts[number + 1] - first, in_slices=True)
        with naming(file.path):
            vectors = np.asarray(rows[start - first : stop - first])
        self._idle.append((number, rows))
        return vectors


def _stamp(file: VectorFile) -> tuple[int, int]:
    status = os.stat(file.path)
    return status.st_size, status.st_mtime_ns
