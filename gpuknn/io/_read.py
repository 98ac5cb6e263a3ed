"""Chooses a reader by a file's suffix."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import PurePath

import numpy as np

from .._core.base import parameters as rules
from ._binary import read_bin, read_npy, read_vecs
from ._common import BadFileError
from ._hdf5 import read_hdf5
from ._parquet import read_parquet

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
}


def read_vectors(
    path: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    column: str | None = None,
    max_rows: int | None = None,
) -> np.ndarray:
    """Open a file of vectors as a matrix, mapped into memory where the format allows.

    The suffix gives the format, in any letter case: .npy; .fvecs, .bvecs or .ivecs; .fbin, .f16bin,
    .u8bin, .i8bin or .ibin; .hdf5 or .h5; and .parquet or .pq. HDF5 needs h5py and Parquet needs
    pyarrow, which the extra ``gpuknn[io]`` installs.

    Parameters
    ----------
    path : str or path-like
        The file.
    dataset : str, default=None
        The data set of an HDF5 file. By default it is ``"train"``, as in ann-benchmarks, or else
        the only matrix of numbers.
    column : str, default=None
        The column of a Parquet file. By default it is the only one that holds lists of numbers.
    max_rows : int, default=None
        Take at most this many rows, from the start. The others are then not read.

    Returns
    -------
    X : ndarray of shape (n_rows, n_features)
        Read-only, and of the file's own type. Any estimator takes it as it is. It is a
        `numpy.memmap` unless the file is Parquet, or the HDF5 data set is chunked or compressed.

    Raises
    ------
    ValueError
        If the file is not a matrix of numbers in that format: its header disagrees with its size,
        say, or it has ragged rows or nulls. The message names the cause.

    Examples
    --------
    >>> import pathlib, struct, tempfile
    >>> from gpuknn.io import read_vectors
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "base.fbin")
    ...     _ = path.write_bytes(struct.pack("<II4f", 2, 2, 0, 1, 2, 3))
    ...     read_vectors(path).tolist()
    [[0.0, 1.0], [2.0, 3.0]]
    """
    path = os.fsdecode(path)
    rules.check_parameter("read_vectors", "max_rows", max_rows, rules.int_from(1), rules.NONE)
    suffix = PurePath(path).suffix
    if (reader := _READERS.get(suffix.lower())) is None:
        raise ValueError(
            f"Cannot read {path!r}: its suffix {suffix!r} is none of {', '.join(_READERS)}."
        )
    for name, value, taker, kind in [
        ("dataset", dataset, read_hdf5, "HDF5"),
        ("column", column, read_parquet, "Parquet"),
    ]:
        rules.check_parameter("read_vectors", name, value, rules.instance_of(str), rules.NONE)
        if reader is taker:
            reader = partial(reader, wanted=value)
        elif value is not None:
            raise ValueError(f"{name}={value!r} is for {kind} files, and {path!r} is not one.")
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise BadFileError("it is empty")
            vectors = reader(file, None if max_rows is None else int(max_rows))
    except BadFileError as error:
        raise ValueError(f"Cannot read {path!r}: {error}.") from None
    vectors.flags.writeable = False
    return vectors
