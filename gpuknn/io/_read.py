"""Opens a file of vectors, or a collection of such files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence, Set
from typing import TypeAlias

import numpy as np

from .._core.base import parameters as rules
from ._columns import Wanted
from ._folders import list_shards
from ._formats import VectorFile
from ._shards import Shards

Path: TypeAlias = str | os.PathLike[str]


def read_vectors(
    path: Path | Sequence[Path],
    *,
    dataset: str | None = None,
    column: str | Iterable[str] | None = None,
    max_rows: int | None = None,
) -> np.ndarray | Shards:
    """Open a file of vectors as a matrix, or a folder or list of such files as one source.

    The suffix gives the format, in any letter case: .npy; .fvecs, .bvecs or .ivecs; .fbin, .f16bin,
    .u8bin, .i8bin or .ibin; .npz; .safetensors; .hdf5 or .h5; .parquet or .pq; and .arrow, .arrows,
    .feather or .ipc. The extra ``gpuknn[io]`` installs what some need: safetensors, h5py for HDF5,
    and pyarrow for Parquet and Arrow.

    Parameters
    ----------
    path : str, path-like, or list of them
        A file, a folder of shards, or a list of shards in the order of their rows. A folder and
        its subfolders are read in natural order, with part-2 before part-10. Names that start with
        a dot or an underscore, and files with other suffixes, are left out. A folder from the
        ``save_to_disk`` of Hugging Face's ``datasets`` gives the shards that it lists.
    dataset : str, default=None
        The array of an HDF5, .npz or .safetensors file. By default it is the only matrix or, in
        HDF5, ``"train"`` if there is one, as in ann-benchmarks.
    column : str or list of str, default=None
        The column of a Parquet or Arrow file that holds lists of numbers, with dots for a field
        of a struct, as in ``"doc.emb"``. Or a list that names a column for each feature. By
        default it is the only column of lists, or else numbered columns such as f0, f1 and f2, if
        the only other numbers are ids or pandas' index.
    max_rows : int, default=None
        Take at most this many rows, from the start. The others are then not read, except in .npz.

    Returns
    -------
    X : ndarray or source of shape (n_rows, n_features)
        Read-only, and of the files' own type. Any estimator takes it as it is. A .npy, vecs or
        bin file gives a `numpy.memmap`, as does HDF5 that is not chunked or compressed. Shards
        give a source, which reads just the rows ``X[start:stop]``, and lists its files in
        ``X.paths``.

    Raises
    ------
    ValueError
        If the file is not a matrix of numbers in that format: its header disagrees with its size,
        say, or it has ragged rows or nulls. Also if there are no shards, or they differ in width
        or type. The message names the cause.

    Notes
    -----
    A field of a struct is the default only if no single column outside the structs holds lists of
    floats. Columns named like ``id``, ``doc_id``, ``docId``, ``idx`` or ``index`` count as ids.
    Named columns of different types take NumPy's common type. Feather must be of version 2, and
    float8 tensors are not read.

    Opening a vecs file checks every row's width, up to ``max_rows``. Opening compressed Arrow
    decodes it once, to count the rows. Shards are decoded by row group, record batch, HDF5 chunk or
    .npz file, and one that has changed since it was opened raises ``ValueError``. Of a
    ``DatasetDict``, pass one split's folder.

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
    rules.check_parameter("read_vectors", "dataset", dataset, rules.instance_of(str), rules.NONE)
    columns = _check_columns(column)
    max_rows = None if max_rows is None else int(max_rows)
    if isinstance(path, str | bytes | os.PathLike):
        if not os.path.isdir(path):
            return VectorFile(os.fsdecode(path), dataset, columns).open(max_rows)
        path = [path]
    elif not isinstance(path, Sequence):
        raise TypeError(
            f"path must be a file, a folder or a list of them; got a {type(path).__name__}. The "
            "order of a list gives the rows their numbers, so sort what has none."
        )
    paths = list_shards([os.fsdecode(each) for each in path])
    return Shards([VectorFile(each, dataset, columns) for each in paths], max_rows)


def _check_columns(column: object) -> Wanted:
    if column is None or isinstance(column, str):
        return column
    names = tuple(column) if isinstance(column, Iterable) and not isinstance(column, Set) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise rules.InvalidParameterError(
            "The 'column' parameter of read_vectors must be a str, a list of one or more str, or "
            f"None. Got {column!r} instead."
        )
    return tuple(map(str, names))
