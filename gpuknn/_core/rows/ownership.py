"""Keeps a model's rows on the host from changing under it."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..base.host_memory import available_bytes
from ..base.memory_limit import readable

_SAMPLED_VALUES = 256
_SMALL_BYTES = 16 << 20
"""Asking what is available would take longer than copying so few."""


class MappedFile:
    """Tells whether the file behind a memory map has changed since this was made.

    It goes by the file's size and time of writing, as ``make`` and ``rsync`` do, and by a sample of
    the values. The file may be renamed, replaced or deleted, which leaves the map as it is.
    """

    def __init__(self, array: np.ndarray, mapping: mmap.mmap, path: str | None) -> None:
        self._array, self._mapping, self._path = array, mapping, path
        self.descriptor: int | None = None
        if path is not None:
            with suppress(OSError):
                self.descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, self.descriptor)
                # Writing through another map sets the time only if the page has been written out.
                os.fsync(self.descriptor)
        places = np.linspace(0, array.size - 1, min(array.size, _SAMPLED_VALUES), dtype=np.int64)
        self._places = np.unravel_index(places, array.shape)
        self._first_stamp, self._first_sample = self._stamp(), self._sample()

    @classmethod
    def behind(cls, array: np.ndarray) -> MappedFile | None:
        """Watch the file that an array maps, if it shows any file's values as they are now."""
        owners = list(_owners(array))
        maps = [owner for owner in owners if isinstance(owner, np.memmap)]
        if not isinstance(owners[-1], mmap.mmap) or (maps and maps[-1].mode == "c"):
            return None
        path = maps[-1].filename if maps else None
        return cls(array, owners[-1], path and os.fspath(path))

    @property
    def is_writable(self) -> bool:
        """Whether the map itself can change the file."""
        with memoryview(self._mapping) as view:
            return not view.readonly

    def check(self) -> None:
        """Raise RuntimeError if the file has changed."""
        # The size comes first: reading a map beyond its file's end kills the process.
        if self._stamp() != self._first_stamp or self._sample() != self._first_sample:
            name = "The mapped file" if self._path is None else f"The file {self._path!r}"
            raise RuntimeError(
                f"{name} has changed, and this model reads its rows from there. Fit or load the "
                "model again. One that is given a copy, such as numpy.array(X), needs no file."
            )

    def _stamp(self) -> tuple[int, int] | None:
        if self.descriptor is None:
            return None
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def _sample(self) -> bytes:
        return self._array[self._places].tobytes()


def _owners(array: np.ndarray) -> Iterator[Any]:
    """Yield an array, then the object whose memory it views, and so on."""
    owner: Any = array
    while owner is not None:
        yield owner
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def own(X: np.ndarray) -> tuple[np.ndarray, MappedFile | None]:
    """Return a copy of ``X``, or else ``X`` and the file to check whenever it is read.

    A map stays as it is if it is of a named file and read-only, or too large to copy. Any other
    array that is too large raises MemoryError.
    """
    file = MappedFile.behind(X)
    if file is None:
        check_host_room(
            X.nbytes,
            "Write them to a file with numpy.save, and fit on gpuknn.io.read_vectors(path), which "
            "is not copied.",
        )
    elif (file.descriptor is not None and not file.is_writable) or not fits_on_host(X.nbytes):
        return np.asarray(X), file
    return np.array(X, order="C"), None


def fits_on_host(size: int) -> bool:
    """Whether this many more bytes of the host's memory may be filled."""
    return size <= _SMALL_BYTES or (free := available_bytes()) is None or size <= free


def check_host_room(size: int, remedy: str, what: str = "a copy of its rows") -> None:
    """Raise MemoryError now: the system may grant an array, and kill the process as it fills."""
    if not fits_on_host(size):
        raise MemoryError(
            f"The model needs {readable(size)} of host memory for {what}, which is "
            f"more than is available. {remedy}"
        )
