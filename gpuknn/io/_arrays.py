"""Files of several named arrays: NumPy's .npz, and .safetensors."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from .._core.base.elements import BFLOAT16
from .._core.files.npy import NpyHeader, read_npy_header
from ._common import BadFileError, abridged, check_matrix, import_optional

_TENSOR_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def read_npz(file: BinaryIO, max_rows: int | None, wanted: str | None) -> np.ndarray:
    """Read one array, which is checked as a whole."""
    rows = NpzRows(file, wanted)
    return rows[:] if max_rows is None else rows[:max_rows].copy()


def read_safetensors(file: BinaryIO, max_rows: int | None, wanted: str | None) -> np.ndarray:
    """Read the first rows of one tensor."""
    return TensorRows(file, wanted)[:max_rows]


class NpzRows:
    """An array that is read, all of it, when it is first sliced."""

    def __init__(self, file: BinaryIO, wanted: str | None) -> None:
        self._path = file.name
        with _explained(".npz", *_ZIP_ERRORS), zipfile.ZipFile(self._path) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if wanted is None and {"format", "shape", "data"} <= set(names):
                raise BadFileError("it holds a sparse matrix, which scipy.sparse.load_npz opens")
            headers = {name: _header_of(archive, f"{name}.npy") for name in names}
        self._name = _choose({name: (h.shape, h.dtype) for name, h in headers.items()}, wanted)
        self.shape, _, self.dtype, _ = headers[self._name]
        check_matrix(self.shape, self.dtype, f"its array {self._name!r}")
        self.chunks = self.shape

    @cached_property
    def _array(self) -> np.ndarray:
        with (
            _explained(".npz", *_ZIP_ERRORS),
            zipfile.ZipFile(self._path) as archive,
            archive.open(f"{self._name}.npy") as stream,
        ):
            array: np.ndarray = npy.read_array(stream).view(self.dtype)
        array.flags.writeable = False
        return array

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._array[rows]


def _header_of(archive: zipfile.ZipFile, member: str) -> NpyHeader:
    if not 0 <= (entry := archive.getinfo(member)).header_offset < archive.start_dir:
        raise ValueError(f"{member} lies outside it")
    with archive.open(member) as stream:
        header = read_npy_header(stream)
    if not header.dtype.hasobject and header.file_size != entry.file_size:
        raise ValueError(f"the size of {member} does not fit its shape {header.shape}")
    return header


class TensorRows:
    """A tensor that is read as it is sliced. The file is open for as long as this lives."""

    def __init__(self, file: BinaryIO, wanted: str | None) -> None:
        library = import_optional("safetensors", "safetensors")
        with _explained("safetensors", library.SafetensorError):
            self._file = library.safe_open(file.name, framework="numpy")
            names = self._file.keys()
            tensors = {name: self._file.get_slice(name) for name in names}
        forms = {name: (tuple(t.get_shape()), t.get_dtype()) for name, t in tensors.items()}
        name = _choose(forms, wanted)
        self._tensor, (self.shape, kind) = tensors[name], forms[name]
        if kind not in _TENSOR_DTYPES:
            raise BadFileError(
                f"its array {name!r} holds {kind} values, which gpuknn does not read. Save it as "
                "float16, bfloat16 or float32"
            )
        self.dtype = _TENSOR_DTYPES[kind]
        check_matrix(self.shape, self.dtype, f"its array {name!r}")

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, self.shape[1]), self.dtype)
        return np.asarray(self._tensor[start:stop])


def _choose(forms: dict[str, tuple[tuple[int, ...], Any]], wanted: str | None) -> str:
    """An array of more dimensions counts as a choice: a matrix beside it is likely its labels."""
    large = [name for name, (shape, _) in forms.items() if len(shape) > 1]
    if wanted is None and len(large) == 1:
        return large[0]
    if wanted is not None and wanted in forms:
        return wanted
    if not forms:
        raise BadFileError("it has no arrays")
    if wanted is not None:
        problem = f"it has no array {wanted!r}"
    else:
        problem = f"it has {'several arrays' if large else 'no array'} of rows"
    listed = abridged([f"{name!r} {shape} {kind}" for name, (shape, kind) in forms.items()])
    raise BadFileError(f"{problem}. Choose a matrix of numbers with dataset= from: {listed}")


@contextmanager
def _explained(kind: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except BadFileError:
        raise
    except errors as error:
        if getattr(error, "errno", None):  # the system's complaint
            raise
        raise BadFileError(f"it is not a valid {kind} file ({error})") from None
