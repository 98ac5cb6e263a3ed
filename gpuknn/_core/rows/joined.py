"""Reads rows from several arrays as if they were one, without a copy of them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.types import Array
from ..device.backend import Backend
from .batches import is_on_host, row_batches
from .sampling import gather
from .sources import Source, check_room_for


class Piece(NamedTuple):
    """Some rows of an array, of a `Source`, or of anything on the host that is indexed alike."""

    source: Any
    places: np.ndarray | None = None
    """None stands for all."""

    @property
    def n_rows(self) -> int:
        """How many."""
        return int(self.source.shape[0]) if self.places is None else len(self.places)

    def cut(self, part: slice) -> Piece:
        """Return a range of these rows, and read none of a `Source`."""
        source, places = self
        if places is not None:
            return Piece(source, places[part])
        if not isinstance(source, Source):
            return Piece(source[part])
        is_all = part.stop - part.start == self.n_rows
        return self if is_all else Piece(source, np.arange(part.start, part.stop))


class JoinedRows:
    """Pieces, one after another. A slice of them is an `Array` of ``dtype``."""

    def __init__(self, backend: Backend, pieces: Sequence[Piece], dtype: np.dtype) -> None:
        self._backend, self._pieces, self.dtype = backend, pieces, dtype
        self.shape = sum(piece.n_rows for piece in pieces), int(pieces[0].source.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, batch: slice) -> Array:
        start, stop, _ = batch.indices(len(self))
        parts = [self._read(piece, part) for piece, part, _ in self._overlaps(start, stop)]
        if len(parts) == 1:
            return parts[0]
        rows, at = self._backend.empty((stop - start, self.shape[1]), self.dtype), 0
        for part in parts:
            self._backend.write(rows, at, part)
            at += len(part)
        return rows

    def last(self, count: int) -> JoinedRows:
        """Return the last rows, of which there is at least one."""
        pieces = [
            piece.cut(part) for piece, part, _ in self._overlaps(len(self) - count, len(self))
        ]
        return JoinedRows(self._backend, pieces, self.dtype)

    def gather(self, backend: Backend, numbers: np.ndarray, dtype: np.dtype) -> Array:
        """Bring some rows into the backend, and read no others."""
        ascending, order = np.unique(numbers, return_inverse=True)
        rows = backend.empty((len(ascending), self.shape[1]), dtype)
        for (source, places), _, target in self._overlaps(0, len(self)):
            first, last = ascending.searchsorted([target.start, target.stop]).tolist()
            if first < last:
                wanted = ascending[first:last] - target.start
                some = Piece(source, wanted if places is None else places[wanted])
                backend.write(rows, first, backend.asarray(self._read(some, slice(None)), dtype))
        return backend.take(rows, order)

    def copy(self) -> Array:
        """Return all the rows in a new `Array`."""
        if self._backend.name == "cpu":
            check_room_for(self.shape, self.dtype)
        rows = self._backend.empty(self.shape, self.dtype)
        for piece, part, target in self._batches():
            self._backend.write(rows, target.start, self._read(piece, part))
        return rows

    def copy_to_host(self, out: np.ndarray) -> np.ndarray:
        """Write all the rows into ``out``. Those on the host go there directly."""
        for piece, part, target in self._batches():
            if type(piece.source) in (np.ndarray, Source) and is_on_host(piece.source):
                out[target] = piece.source[part if piece.places is None else piece.places[part]]
            else:
                self._backend.to_numpy(self._read(piece, part), out[target])
        return out

    def _batches(self) -> Iterator[tuple[Piece, slice, slice]]:
        for batch in row_batches(self.shape, self.dtype):
            yield from self._overlaps(batch.start, batch.stop)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Piece, slice, slice]]:
        """Yield each piece that has rows in a range, with their places in it and in the whole."""
        first = 0
        for piece in self._pieces:
            low, high = max(start, first), min(stop, first + piece.n_rows)
            if low < high:
                yield piece, slice(low - first, high - first), slice(low, high)
            first += piece.n_rows

    def _read(self, piece: Piece, part: slice) -> Array:
        source, places = piece
        if places is not None and (
            hasattr(source, "__cuda_array_interface__") or isinstance(source, Source)
        ):
            return gather(self._backend, source, places[part], self.dtype)
        return self._backend.asarray(source[part if places is None else places[part]], self.dtype)
