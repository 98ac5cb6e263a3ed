"""A damaged file opens, or is refused by its name. fuzz.py tries many more."""

import io
import zipfile

import numpy as np
import pytest

from gpuknn.io import _formats, read_vectors

fuzz = pytest.importorskip("tests.io.fuzz")


@pytest.mark.parametrize("name", fuzz.originals())
def test_a_few_damaged_files(name, tmp_path):
    outcomes = dict(fuzz.attempts(fuzz.originals()[name], tmp_path / name, range(15)))
    assert outcomes == dict.fromkeys(range(15))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_archive_that_names_the_wrong_compression(tmp_path, method):
    np.savez(file := io.BytesIO(), np.zeros((200, 200)))
    data = bytearray(file.getvalue())
    data[data.rindex(b"PK\1\2") + 10] = method
    (path := tmp_path / "rows.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"rows.npz': it is not a valid .npz"):
        read_vectors(path)


def test_a_negative_count_of_rows(tmp_path, monkeypatch):
    (path := tmp_path / "rows.parquet").write_bytes(fuzz.originals()["lists.parquet"])
    monkeypatch.setattr(_formats.ParquetRows, "_group_sizes", lambda _: [16, -17])
    with pytest.raises(ValueError, match=r"rows.parquet': it declares a group of -17 rows"):
        read_vectors(path)


def test_more_rows_than_memory(tmp_path):
    with fuzz.h5py.File(path := tmp_path / "rows.h5", "w") as file:
        file.create_dataset("train", (10**14, 128), "f4", chunks=(8, 128))
    with pytest.raises(MemoryError, match=r"rows.h5': there is no memory.*in a list"):
        read_vectors(path)
    assert read_vectors([path])[:2].shape == (2, 128)
