"""`gpuknn.io.read_vectors` reads a folder or a list of files as one source."""

import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn.io import _parquet, read_vectors
from tests.io.test_read_vectors import encoded, matrix

X = matrix(shape=(90, 5))


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
        column = arrow.array(list(rows), arrow.list_(arrow.float32()))
        parquet.write_table(arrow.table({"emb": column}), path, row_group_size=10)
    elif path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("train", data=rows, compression="gzip" if len(rows) else None)
    else:
        path.write_bytes(encoded(rows, path.suffix))
    return path


@pytest.mark.parametrize("suffix", [".npy", ".fbin", ".parquet", ".h5"])
def test_any_slice_of_a_folder_in_natural_order(tmp_path, monkeypatch, rng, suffix):
    monkeypatch.setattr(_parquet, "_BATCH_ROWS", 4)
    names = ["day=9/part-2", "day=9/part-3", "day=9/part-10", "day=10/part-0"]
    for name, rows in zip(names, np.split(X, [33, 33, 34]), strict=True):
        write(tmp_path / f"{name}{suffix}", rows)
    for name in "_temporary/part-1", "day=9/.part-1":
        write(tmp_path / f"{name}{suffix}", X[:1])
    for name in "_SUCCESS", "README.md", f"day=9/part-2{suffix}.crc":
        (tmp_path / name).touch()
    shards = read_vectors(tmp_path)
    assert (shards.shape, shards.dtype, len(shards.paths)) == (X.shape, X.dtype, 3)
    slices = [slice(None), slice(90, 99), *map(slice, *rng.integers(-90, 95, (2, 40)).tolist())]
    with ThreadPoolExecutor(2) as pool:
        for rows, found in zip(slices, pool.map(shards.__getitem__, slices), strict=True):
            assert_array_equal(found, X[rows], strict=True)
    assert_array_equal(shards[-1], X[-1])
    assert_array_equal(np.asarray(pickle.loads(pickle.dumps(shards))), X)
    assert_array_equal(read_vectors(tmp_path, max_rows=40)[:], X[:40])
    assert_array_equal(gpuknn.NearestNeighbors().fit(shards).predict(shards), np.arange(len(X)))


def test_a_list_keeps_its_order_and_may_mix_formats(tmp_path, monkeypatch):
    write(tmp_path / "b.fvecs", X[:5])
    write(tmp_path / "a.npy", X[5:].astype(">f4"))
    monkeypatch.chdir(tmp_path)
    shards = read_vectors(["b.fvecs", "_SUCCESS", "a.npy"])
    monkeypatch.chdir(tmp_path.parent)
    assert_array_equal(shards[3:], X[3:], strict=True)
    with pytest.raises(TypeError, match=r"X\[start:stop\]"):
        shards[::2]
    with pytest.raises(TypeError, match="sort"):
        read_vectors(tmp_path.glob("*"))


def test_parquet_is_decoded_by_row_group_and_once_in_a_pass(tmp_path, monkeypatch):
    shards, groups = read_vectors([write(tmp_path / "a.parquet", X)]), []
    table = pytest.importorskip("pyarrow.parquet").ParquetFile
    iter_batches = table.iter_batches

    def counted(self, size, row_groups, *args, **options):
        groups.extend(row_groups)
        return iter_batches(self, size, row_groups, *args, **options)

    monkeypatch.setattr(table, "iter_batches", counted)
    for start in range(52, 70, 3):
        assert_array_equal(shards[start : start + 3], X[start : start + 3])
    assert groups == [0, 5, 6]


@pytest.mark.parametrize(
    "files, message",
    [
        ({}, "no file whose suffix is one of .npy"),
        ({"zarr.json": X}, "zarr.open"),
        ({"a.npy": X[:0]}, "a.npy.*no rows"),
        ({"a.npy": X, "b.npy": X[:, 1:]}, "widths differ.*b.npy' has 4 .*a.npy' has 5"),
        ({"a.npy": X, "b.npy": X.astype("f2")}, "types differ.*b.npy.*float16.*a.npy.*float32"),
        ({"a.npy": X, "b.fbin": X}, "several formats.*a.npy.*b.fbin"),
        ({"a.npy": X, "b.npy": X[0]}, r"b.npy.*shape \(5,\)"),
    ],
)
def test_a_folder_that_is_no_matrix(tmp_path, files, message):
    for name, rows in files.items():
        write(tmp_path / name, rows)
    with pytest.raises(ValueError, match=message):
        read_vectors(tmp_path)


def test_no_files_a_missing_one_and_a_loop(tmp_path):
    with pytest.raises(ValueError, match="no file"):
        read_vectors([])
    with pytest.raises(FileNotFoundError, match=r"b\.npy"):
        read_vectors([write(tmp_path / "a.npy", X), tmp_path / "b.npy"])
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(ValueError, match=r"again.*link"):
        read_vectors(tmp_path)


def test_a_shard_that_is_ragged_or_has_changed_is_named_with_the_rows(tmp_path):
    paths = write(tmp_path / "a.npy", X), write(tmp_path / "b.parquet", [*X[:30], X[0, 1:]])
    shards = read_vectors(paths)
    with pytest.raises(ValueError, match=r"X\[0:121\].*b.parquet.*ragged: row 30 "):
        gpuknn.KMeans(2).fit(shards)
    assert_array_equal(shards[:3], X[:3])
    os.truncate(paths[0], 10)
    with pytest.raises(ValueError, match=re.escape("a.npy': it has changed")):
        shards[:3]
