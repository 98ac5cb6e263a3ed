"""HDF5 files, such as those of ann-benchmarks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from ._common import BadFileError, check_matrix, import_optional

_USUAL = "train"


def read_hdf5(file: BinaryIO, max_rows: int | None, wanted: str | None) -> np.ndarray:
    """Map a data set if it is stored as one run of plain values, and otherwise read it."""
    h5py = import_optional("h5py", "HDF5")
    with _explained(), h5py.File(file.name, "r") as root:
        dataset = _matrix_in(h5py, root, wanted)
        is_plain = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        is_written = dataset.size and dataset.id.get_storage_size() == dataset.nbytes
        if is_plain and is_written and (offset := dataset.id.get_offset()) is not None:
            source = dataset.file.filename  # A link may have led to another file.
            return np.memmap(source, dataset.dtype, "r", offset, dataset.shape)[:max_rows]
        return np.asarray(dataset[:max_rows])


class Hdf5Rows:
    """A data set that is read as it is sliced. The file is open for as long as this lives."""

    def __init__(self, file: BinaryIO, wanted: str | None) -> None:
        h5py = import_optional("h5py", "HDF5")
        with _explained():
            self._dataset = dataset = _matrix_in(h5py, h5py.File(file.name, "r"), wanted)
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _explained():
            return np.asarray(self._dataset[rows])


def _matrix_in(h5py: Any, root: Any, wanted: str | None) -> Any:
    dataset = root[name := _choose(h5py, root, wanted)]
    check_matrix(dataset.shape, dataset.dtype, f"its data set {name!r}")
    return dataset


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BadFileError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if getattr(error, "errno", None):  # the system's complaint, such as a writer's lock
            raise
        raise BadFileError(f"it is not valid HDF5 ({error})") from None


def _choose(h5py: Any, root: Any, wanted: str | None) -> str:
    if isinstance(root.get(name := wanted or _USUAL), h5py.Dataset):
        return name
    names: list[str] = []
    root.visit(names.append)
    datasets = {name: root[name] for name in names if isinstance(root[name], h5py.Dataset)}
    matrices = [name for name, d in datasets.items() if d.ndim == 2 and d.dtype.kind in "biuf"]
    if wanted is None and len(matrices) == 1:
        return matrices[0]
    listed = ", ".join(f"{name!r} {d.shape} {d.dtype}" for name, d in datasets.items())
    raise BadFileError(
        f"it has no data set {wanted or _USUAL!r}. "
        + (f"Choose a matrix of numbers with dataset= from: {listed}" if listed else "It has none")
    )
