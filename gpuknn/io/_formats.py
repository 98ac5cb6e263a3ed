"""Chooses a reader by a file's suffix."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from .._core.files.archive import LFS_POINTER, LFS_START
from ._arrays import NpzRows, TensorRows, read_npz, read_safetensors
from ._arrow import ArrowRows
from ._binary import read_bin, read_npy, read_vecs
from ._columns import Wanted
from ._common import BadFileError
from ._hdf5 import Hdf5Rows, read_hdf5
from ._parquet import ParquetRows

read_parquet, read_arrow = ParquetRows.read, ArrowRows.read
_READERS: dict[str, Callable[..., np.ndarray]] = {
    ".npy": read_npy,
    ".fvecs": partial(read_vecs, dtype=np.dtype("<f4")),
    ".bvecs": partial(read_vecs, dtype=np.dtype("u1")),
    ".ivecs": partial(read_vecs, dtype=np.dtype("<i4")),
    ".fbin": partial(read_bin, dtype=np.dtype("<f4")),
    ".f16bin": partial(read_bin, dtype=np.dtype("<f2")),
    ".u8bin": partial(read_bin, dtype=np.dtype("u1")),
    ".i8bin": partial(read_bin, dtype=np.dtype("i1")),
    ".ibin": partial(read_bin, dtype=np.dtype("<i4")),
    ".hdf5": read_hdf5,
    ".h5": read_hdf5,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".arrow": read_arrow,
    ".arrows": read_arrow,
    ".feather": read_arrow,
    ".ipc": read_arrow,
    ".npz": read_npz,
    ".safetensors": read_safetensors,
}
_IN_SLICES: dict[Any, Callable[..., Any]] = {
    read_hdf5: Hdf5Rows,
    read_parquet: ParquetRows,
    read_arrow: ArrowRows,
    read_npz: NpzRows,
    read_safetensors: TensorRows,
}
SUFFIXES = ", ".join(_READERS)


def reader_of(path: str) -> Callable[..., np.ndarray] | None:
    """Return the same function for all the files of one format, and None for other files."""
    return _READERS.get(PurePath(path).suffix.lower())


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Turn a `BadFileError` or a MemoryError into a whole message."""
    try:
        yield
    except BadFileError as error:
        raise ValueError(f"Cannot read {path!r}: {error}.") from None
    except MemoryError as error:
        raise MemoryError(
            f"Cannot read {path!r}: there is no memory for it ({error}). If it is not that large, "
            "it is damaged. If it is, pass it in a list, which reads it in slices."
        ) from None


class VectorFile(NamedTuple):
    """A path, and the choice of what to read in it."""

    path: str
    dataset: str | None
    column: Wanted

    def open(self, max_rows: int | None, *, in_slices: bool = False) -> Any:
        """Return the matrix or, with ``in_slices``, perhaps what decodes it as it is sliced."""
        path, options = self.path, {}
        if (reader := reader_of(path)) is None:
            suffix = PurePath(path).suffix
            raise ValueError(f"Cannot read {path!r}: its suffix {suffix!r} is none of {SUFFIXES}.")
        for name, value, takers, kind in [
            (
                "dataset",
                self.dataset,
                (read_hdf5, read_npz, read_safetensors),
                "HDF5, .npz and safetensors",
            ),
            ("column", self.column, (read_parquet, read_arrow), "Parquet and Arrow"),
        ]:
            if reader in takers:
                options["wanted"] = value
            elif value is not None:
                raise ValueError(f"{name}={value!r} is for {kind} files, and {path!r} is not one.")
        with naming(path), open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise BadFileError("it is empty")
            if file.read(len(LFS_START)) == LFS_START:
                raise BadFileError(f"it is {LFS_POINTER}")
            file.seek(0)
            if in_slices and reader in _IN_SLICES:
                return _IN_SLICES[reader](file, **options)
            vectors = reader(file, max_rows, **options)
        vectors.flags.writeable = False
        return vectors
