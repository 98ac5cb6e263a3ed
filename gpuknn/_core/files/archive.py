"""The container: an uncompressed zip of .npy arrays, with a JSON header and checksums."""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ..._version import __version__
from ..base.progress import Stage
from .errors import CorruptedError, UnreadableError
from .npy import read_npy_header

FORMAT = 2
ARRAY_KINDS = "biufUSMm"
"""Of the dtypes whose values are plain bytes."""

LFS_START = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer, and not the file that it stands for: run git lfs pull"

_FOLDER = "gpuknn/"
"""Of every member, so that even the first bytes of a file show whose it is."""
_HEADER, _DIGEST = "header.json", "header.sha256"
_CHUNK = 1 << 20

_ZIP_START, _FIRST_NAME_AT = b"PK\x03\x04", 30
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
# What zipfile raises for damaged tables.
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, NotImplementedError, OverflowError, struct.error)

_PICKLE = "a pickle, which pickle.load or joblib.load opens if you trust its source"
_FAISS = "a FAISS index, which cannot be converted: fit a gpuknn index on its vectors"
_FOREIGN = {
    tuple(b"\x80%c" % protocol for protocol in range(2, 6)): _PICKLE,
    (npy.MAGIC_PREFIX,): "a .npy array, which gpuknn.io.read_vectors opens",
    (b"\x89HDF",): "an HDF5 file, whose vectors gpuknn.io.read_vectors opens",
    (b"PAR1",): "a Parquet file, whose vectors gpuknn.io.read_vectors opens",
    (b"ARROW1",): "an Arrow file, whose vectors gpuknn.io.read_vectors opens",
    (b"IxF", b"IxP", b"IxM", b"IxS", b"IxR", b"IwF", b"IwP", b"IwS", b"IHN", b"INS"): _FAISS,
    (LFS_START,): LFS_POINTER,
    (b"\x1f\x8b",): "a gzip file: decompress it first",
    (_ZIP_START, _ZIP_END): f"another kind of zip, such as a .npz, with no {_FOLDER}{_HEADER}",
}


def write_archive(
    file: BinaryIO, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write C-ordered arrays under these names, and the header with the version and checksums."""
    size = sum(array.nbytes for array in arrays.values())
    with Stage("saving MiB", size // _CHUNK) as stage, zipfile.ZipFile(file, "w") as archive:
        checksums = {
            name: _write_array(archive, name, array, stage) for name, array in arrays.items()
        }
        whole = {**header, "version": __version__, "crc32": checksums}
        text = json.dumps(whole, allow_nan=False, separators=(",", ":")).encode()
        archive.writestr(_new_member(_HEADER), text)
        archive.writestr(_new_member(_DIGEST), _digest(text))


def _new_member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(_FOLDER + name)  # with no date, so that equal models give equal bytes
    member.external_attr = 0o644 << 16
    return member


def _write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray, stage: Stage) -> int:
    member, array = _new_member(name), array.astype(array.dtype.newbyteorder("<"), copy=False)
    with archive.open(member, "w", force_zip64=True) as stream:
        npy.write_array_header_1_0(stream, npy.header_data_from_array_1_0(array))
        for chunk in _chunks(array):
            stream.write(chunk)
            stage.advance(len(chunk) // _CHUNK)
    return member.CRC


def _chunks(array: np.ndarray) -> list[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return [data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)]


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()


def read_archive(file: BinaryIO) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays, which together take no more memory than the file's size.

    The model is all of the file, or all from its position on. Raises `UnreadableError` or
    `CorruptedError`.
    """
    position = file.tell()
    file.seek(0, os.SEEK_END)
    size = file.tell()
    try:
        archive = zipfile.ZipFile(file)
        archive.getinfo(_FOLDER + _HEADER)
    except (*_ZIP_ERRORS, KeyError, ValueError):
        raise _why_no_header(file, size) from None
    try:
        with archive, Stage("loading MiB", size // _CHUNK) as stage:
            reader = _Reader(archive, size, stage)
            header = reader.header()
            arrays = {name: reader.array(name, crc) for name, crc in header["crc32"].items()}
    except (*_ZIP_ERRORS, UnicodeDecodeError) as error:
        raise CorruptedError(f"its zip structure is damaged ({error})") from None
    if (start := min(member.header_offset for member in archive.infolist())) not in (0, position):
        raise UnreadableError(
            f"has {start:,} other bytes before its last model. Save each model to a file of its own"
        )
    return header, arrays


def _why_no_header(file: BinaryIO, size: int) -> ValueError:
    if not size:
        return UnreadableError("is empty: it was truncated, or never written")
    file.seek(0)
    start = file.read(_FIRST_NAME_AT + len(_FOLDER))
    file.seek(max(size - _ZIP_END_BYTES, 0))
    has_end = file.read().startswith(_ZIP_END)
    if _ZIP_START.startswith(start[:4]) and _FOLDER.encode().startswith(start[_FIRST_NAME_AT:]):
        if has_end:
            return CorruptedError("its table of contents is damaged, or lists no header")
        return UnreadableError(
            f"is truncated: it ends after {size:,} bytes, with no table of contents. It may be an "
            "unfinished copy or download"
        )
    for signatures, kind in _FOREIGN.items():
        if start.startswith(signatures):
            return UnreadableError(f"is not a gpuknn model file. It looks like {kind}")
    return UnreadableError("is not a gpuknn model file, such as an estimator's save method writes")


class _Reader:
    """Opens each member once, and only if the file has room for all that it declares."""

    def __init__(self, archive: zipfile.ZipFile, size: int, stage: Stage) -> None:
        self._archive, self._size, self._unclaimed, self._stage = archive, size, size, stage

    def header(self) -> dict[str, Any]:
        text = self._read(_HEADER)
        try:
            header = json.loads(text)
        except (ValueError, RecursionError):
            raise CorruptedError("its header is not valid JSON") from None
        if not isinstance(header, dict) or type(header.get("format")) is not int:
            raise CorruptedError("its header gives no format")
        if header["format"] > FORMAT:  # All else may differ there, even the checksums.
            raise UnreadableError(
                f"was saved in format {header['format']} by a newer gpuknn; this version "
                f"({__version__}) reads formats up to {FORMAT}. Upgrade gpuknn to open it"
            )
        if self._read(_DIGEST) != _digest(text):
            raise CorruptedError("its header does not match its checksum")
        if header["format"] < 1 or not isinstance(header.get("crc32"), dict):
            raise CorruptedError("its header lacks a valid format or the arrays' checksums")
        return header

    def array(self, name: str, crc: object) -> np.ndarray:
        member = self._claim(name)
        if crc != member.CRC:
            raise CorruptedError(f"{name} does not match its checksum")
        with self._archive.open(member) as stream:
            try:
                header = read_npy_header(stream)
            except ValueError as error:
                raise CorruptedError(f"{name} cannot be read, as {error}") from None
            shape, fortran_order, dtype, offset = header
            if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
                raise CorruptedError(f"{name} holds {dtype}, and not numbers or text")
            if fortran_order or dtype != dtype.newbyteorder("<") or len(shape) > 32:
                raise CorruptedError(f"{name} is not a little-endian array in C order")
            if header.file_size != member.file_size:
                raise CorruptedError(
                    f"{name} has {member.file_size:,} bytes, but its shape {shape} of {dtype} "
                    f"needs {header.file_size:,}"
                )
        array = np.empty(shape, dtype)
        with self._archive.open(member) as stream:  # which checks the CRC as it gives the last byte
            stream.read(offset)
            for chunk in _chunks(array):
                chunk[:] = stream.read(len(chunk))
                self._stage.advance(len(chunk) // _CHUNK)
        return array.astype(dtype.newbyteorder("="), copy=False)

    def _read(self, name: str) -> bytes:
        return self._archive.read(self._claim(name))

    def _claim(self, name: str) -> zipfile.ZipInfo:
        try:
            member = self._archive.getinfo(_FOLDER + name)
        except KeyError:
            raise CorruptedError(f"{name} is missing") from None
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            raise CorruptedError(f"{name} is compressed or encrypted, which save never does")
        self._unclaimed -= member.file_size
        is_inside = 0 <= member.header_offset <= self._size - member.file_size
        if self._unclaimed < 0 or member.compress_size != member.file_size or not is_inside:
            raise CorruptedError(f"the size or the place of {name} does not fit the file")
        return member
