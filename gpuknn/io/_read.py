"""Opens a file of vectors, or a collection of such files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .._core.base import parameters as rules
from ._folders import list_shards
from ._formats import VectorFile
from ._shards import Shards

Path: TypeAlias = str | os.PathLike[str]


def read_vectors(
    path: Path | Sequence[Path],
    *,
    dataset: str | None = None,
    column: str | None = None,
    max_rows: int | None = None,
) -> np.ndarray | Shards:
    """Open a file of vectors as a matrix, or a folder or list of such files as one source.

    The suffix gives the format, in any letter case: .npy; .fvecs, .bvecs or .ivecs; .fbin, .f16bin,
    .u8bin, .i8bin or .ibin; .hdf5 or .h5; and .parquet or .pq. HDF5 needs h5py and Parquet needs
    pyarrow, which the extra ``gpuknn[io]`` installs.

    Parameters
    ----------
    path : str, path-like, or list of them
        A file, a folder of shards, or a list of shards in the order of their rows. A folder and
        its subfolders are read in natural order, with part-2 before part-10. Names that start with
        a dot or an underscore, and files with other suffixes, are left out.
    dataset : str, default=None
        The data set of an HDF5 file. By default it is ``"train"``, as in ann-benchmarks, or else
        the only matrix of numbers.
    column : str, default=None
        The column of a Parquet file. By default it is the only one that holds lists of numbers.
    max_rows : int, default=None
        Take at most this many rows, from the start. The others are then not read.

    Returns
    -------
    X : ndarray or source of shape (n_rows, n_features)
        Read-only, and of the files' own type. Any estimator takes it as it is. One file gives a
        `numpy.memmap`, unless it is Parquet, or the HDF5 data set is chunked or compressed. Shards
        give a source, which reads just the rows ``X[start:stop]``, and lists its files in
        ``X.paths``.

    Raises
    ------
    ValueError
        If the file is not a matrix of numbers in that format: its header disagrees with its size,
        say, or it has ragged rows or nulls. Also if there are no shards, or they differ in width
        or type. The message names the cause.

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
    rules.check_parameter("read_vectors", "max_rows", max_rows, rules.int_from(1), rules.NONE)
    for name, value in ("dataset", dataset), ("column", column):
        rules.check_parameter("read_vectors", name, value, rules.instance_of(str), rules.NONE)
    max_rows = None if max_rows is None else int(max_rows)
    if isinstance(path, str | bytes | os.PathLike):
        if not os.path.isdir(path):
            return VectorFile(os.fsdecode(path), dataset, column).open(max_rows)
        path = [path]
    elif not isinstance(path, Sequence):
        raise TypeError(
            f"path must be a file, a folder or a list of them; got a {type(path).__name__}. The "
            "order of a list gives the rows their numbers, so sort what has none."
        )
    paths = list_shards([os.fsdecode(each) for each in path])
    return Shards([VectorFile(each, dataset, column) for each in paths], max_rows)
