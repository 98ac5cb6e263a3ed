"""Takes a path or a caller's file object, to save to or to load from."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Protocol, cast

from .atomic import replacing

_SPOOLED_BYTES = 16 << 20


class Readable(Protocol):
    """A binary file object that is open for reading."""

    def read(self, size: int, /) -> bytes:
        """Return at most so many bytes."""


class Writable(Protocol):
    """A binary file object that is open for writing."""

    def write(self, data: bytes, /) -> object:
        """Take some bytes, and perhaps return how many."""


@contextmanager
def writing(target: Any) -> Iterator[BinaryIO]:
    """Give a file that replaces the one at a path, or that adds to a file object."""
    if _is_path(target):
        with replacing(os.fsdecode(target)) as file:
            yield file
    else:
        _check_object(target, "write", "writable", "wb")
        yield cast(BinaryIO, _Forward(target))


@contextmanager
def reading(source: Any) -> Iterator[BinaryIO]:
    """Give a file that can seek. A file object stays open."""
    if _is_path(source):
        with open(os.fsdecode(source), "rb") as file:
            yield file
        return
    _check_object(source, "read", "readable", "rb")
    if hasattr(source, "seekable") and source.seekable():
        yield source
        return
    with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as copy:  # A zip is read from its end.
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        yield cast(BinaryIO, copy)


def name_of(source: Any) -> str:
    """Return the subject of a sentence about a path or a file object."""
    name = os.fsdecode(source) if _is_path(source) else getattr(source, "name", None)
    return repr(name) if name and isinstance(name, str) else f"The {type(source).__name__}"


def _is_path(value: Any) -> bool:
    """Some file objects have a path too, and some paths have methods that read and write."""
    return isinstance(value, str | bytes | os.PathLike) and not hasattr(value, "closed")


def _check_object(file: Any, method: str, ability: str, mode: str) -> None:
    if not hasattr(file, method):
        raise TypeError(
            f"path must be a path or an open binary file object; got a {type(file).__name__}, "
            f"which has no {method} method."
        )
    if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
        raise TypeError(
            f"{name_of(file)} is in text mode, but a model is binary. Open the file with the mode "
            f"{mode!r}, or use io.BytesIO."
        )
    if getattr(file, "closed", False):
        raise ValueError(f"{name_of(file)} is closed.")
    if hasattr(file, ability) and not getattr(file, ability)():
        raise ValueError(f"{name_of(file)} is not {ability}. Open it with the mode {mode!r}.")


class _Forward:
    """Has no ``seek``, so zipfile never goes back. Files that append or compress only seem to."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: bytes | memoryview) -> int:
        rest = bytes(data)
        while rest:
            count = self._file.write(rest)
            if not isinstance(self._file, io.RawIOBase):  # Only those may take just a part.
                break
            if not count:
                raise BlockingIOError(errno.EAGAIN, "The file object takes no more bytes")
            rest = rest[count:]
        return len(data)

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
