"""Replaces a file all at once, or not at all."""

from __future__ import annotations

import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

_MAX_UNSYNCED_BYTES = 64 << 20


class _SyncingWriter(io.BufferedWriter):
    """Syncs as it goes, since Ctrl-C cannot stop one long sync at the end."""

    _unsynced = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._unsynced += count
        if self._unsynced >= _MAX_UNSYNCED_BYTES:
            self._unsynced = 0
            os.fsync(self.fileno())
        return count


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of ``path`` if the block ends without an error.

    As with `open`, a symbolic link is followed, and an existing file keeps its permissions.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:40]}.{secrets.token_hex(8)}.tmp")
    try:
        mode = _mode_of(target)

        def create(name: str, flags: int) -> int:
            return os.open(name, flags, 0o666 if mode is None else 0o600)

        with _SyncingWriter(io.FileIO(temporary, "xb", opener=create)) as file:
            yield file
            file.flush()
            if mode is not None:
                with suppress(PermissionError):  # Some file systems have no modes to set.
                    os.chmod(temporary, mode)
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, path) from None  # the caller's name for it
        raise
    _sync_folder(folder)


def _mode_of(target: str) -> int | None:
    """Return the permissions of a file that may be replaced, or None if there is none."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):  # A rename would not ask.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return stat.S_IMODE(mode)


def _sync_folder(folder: str) -> None:
    """Make a rename outlast a power cut, on the systems that can open and sync a folder."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
