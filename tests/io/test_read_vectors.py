"""`gpuknn.io.read_vectors` gives a file's matrix, or an error that names what is wrong with it."""

import io
import random
import struct
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn.io import _binary, _parquet, read_vectors

DTYPES = {
    ".npy": "<f8",
    ".fvecs": "<f4",
    ".bvecs": "u1",
    ".ivecs": "<i4",
    ".fbin": "<f4",
    ".f16bin": "<f2",
    ".u8bin": "u1",
    ".i8bin": "i1",
    ".ibin": "<i4",
}


def matrix(dtype="<f4", shape=(20, 5), seed=0):
    return np.random.default_rng(seed).integers(-100, 100, shape).astype(dtype)


def encoded(X, suffix):
    if suffix == ".npy":
        np.save(stream := io.BytesIO(), X)
        return stream.getvalue()
    if suffix.endswith("vecs"):
        return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in X)
    return struct.pack("<II", *X.shape) + X.tobytes()


def npy_declaring(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue() + bytes(16)


@pytest.fixture
def write(tmp_path):
    def write_file(suffix, data):
        path = tmp_path / f"base.1M{suffix}"
        path.unlink(missing_ok=True)  # An earlier one may still be mapped.
        path.write_bytes(data)
        return path

    return write_file


def assert_refused(path, message, **options):
    with pytest.raises(ValueError, match=message) as caught:
        read_vectors(path, **options)
    assert path.name in str(caught.value)


@pytest.mark.parametrize("suffix", DTYPES)
def test_any_matrix_comes_back_as_a_read_only_map(write, suffix):
    for seed, shape in enumerate([(1, 1), (1, 9), (9, 1), (33, 7), (5, 1025)]):
        X = matrix(DTYPES[suffix], shape, seed)
        path = write([suffix, suffix.upper(), suffix.title()][seed % 3], encoded(X, suffix))
        found = read_vectors(path)
        assert_array_equal(found, X, strict=True)
        assert isinstance(found, np.memmap)
        assert not found.flags.writeable
        assert_array_equal(read_vectors(str(path), max_rows=3), X[:3])


@pytest.mark.parametrize("suffix", [".fvecs", ".bvecs", ".f16bin", ".npy"])
def test_estimators_take_the_map(device, write, suffix):
    X = matrix(DTYPES[suffix], (60, 7))
    mapped = read_vectors(write(suffix, encoded(X, suffix)))
    for model in [
        gpuknn.KMeans(3, random_state=0),
        gpuknn.NearestNeighbors(),
        gpuknn.IVFPQIndex(random_state=0),
        gpuknn.CAGRAIndex(random_state=0),
    ]:
        assert_array_equal(model.fit(mapped).predict(mapped), model.fit(X).predict(X))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_any_version_and_order(write, version):
    X = np.asfortranarray(matrix(">f4"))
    npy.write_array(stream := io.BytesIO(), X, version)
    assert_array_equal(read_vectors(write(".npy", stream.getvalue()), max_rows=7), X[:7])


@pytest.mark.parametrize("suffix", [".npy", ".fbin"])
def test_a_header_may_declare_no_rows(write, suffix):
    assert read_vectors(write(suffix, encoded(matrix(shape=(0, 4)), suffix))).shape == (0, 4)


ROW = matrix()[0]
BAD = [
    *((suffix, b"", "it is empty") for suffix in [*DTYPES, ".hdf5", ".parquet"]),
    (".fvecs", b"\5\0", "truncated, with 2 of its header's 4 bytes"),
    (".fvecs", struct.pack("<if", -1, 0), "width -1, which is not positive"),
    (".fvecs", bytes(8), "width 0, which is not positive"),
    (".fvecs", struct.pack("<if", 2**31 - 1, 0), "no whole number of rows of width 2,147,483,647"),
    (".fvecs", encoded(matrix(), ".fvecs")[:-1], "479 bytes is no whole number.*truncated"),
    (".fvecs", encoded([ROW, ROW, ROW[:2]], ".fvecs"), "ragged.*row 2 declares the width 2"),
    (".fvecs", encoded([ROW[:3], ROW[:4], ROW[:2]], ".fvecs"), "ragged.*row 1 .* width 4"),
    (".bvecs", encoded(matrix(), ".fvecs"), "wrong suffix"),
    (".fbin", bytes(7), "truncated, with 7 of"),
    (".fbin", struct.pack("<II", 3, 0), r"shape \(3, 0\)"),
    (".fbin", struct.pack("<iif", -1, -1, 0), "declares 4,294,967,295 rows"),
    (".fbin", encoded(matrix(), ".fbin")[:-4], "408 bytes, but its size is 404. It is truncated"),
    (".fbin", encoded(matrix(), ".fbin") + b"\n", "too long"),
    (".fbin", struct.pack("<QQ", 20, 5) + bytes(396), "416 bytes, but its size is 412"),
    (".u8bin", struct.pack("<QQ", 20, 5) + bytes(400), "4 for each value"),
    (".u8bin", encoded(matrix(), ".fbin"), "4 for each value, so the suffix may be wrong"),
    (".ibin", encoded(matrix("<i4"), ".ibin") + matrix().tobytes(), "ground truth with distances"),
    (".npy", b"1,2,3\n", "does not begin as a .npy file"),
    (".npy", encoded(matrix(), ".npy")[:40], "header is damaged"),
    (".npy", encoded(matrix(), ".npy")[:-1], "truncated"),
    (".npy", encoded(matrix(object), ".npy"), "Python objects"),
    (".npy", encoded(matrix("c8"), ".npy"), "complex64, and not real numbers"),
    (".npy", encoded(ROW, ".npy"), r"shape \(5,\)"),
    (".npy", npy_declaring((-2, -2)), "impossible shape"),
    (".npy", npy_declaring((2**40, 2**40)), "impossible shape"),
    (".npy", npy_declaring((2**40, 4)), "declares 1,099,511,627,776 rows"),
    (".csv", b"1,2,3\n", "suffix '.csv' is none of .npy, .fvecs"),
]


@pytest.mark.parametrize(("suffix", "data", "cause"), BAD, ids=[f"{s} {c}" for s, _, c in BAD])
def test_a_bad_file(write, suffix, data, cause):
    assert_refused(write(suffix, data), cause)


@pytest.mark.parametrize("suffix", [suffix for suffix in DTYPES if suffix.endswith("bin")])
@pytest.mark.parametrize("shape", [(37, 5), (1, 1), (2, 4), (0, 3)])
def test_a_header_of_64_bit_sizes(write, suffix, shape):
    X = matrix(DTYPES[suffix], shape)
    path = write(suffix, struct.pack("<QQ", *shape) + X.tobytes())
    assert_array_equal(read_vectors(path), X, strict=True)
    assert_array_equal(read_vectors(path, max_rows=3), X[:3])


def test_bad_arguments(write, tmp_path):
    path = write(".fbin", encoded(matrix(), ".fbin"))
    assert_refused(path, "is for HDF5, .npz and safetensors files", dataset="train")
    assert_refused(path, "is for Parquet and Arrow files", column="emb")
    with pytest.raises(ValueError, match="'max_rows' parameter"):
        read_vectors(path, max_rows=-1)
    with pytest.raises(FileNotFoundError):
        read_vectors(tmp_path / "missing.hdf5")


def test_a_ragged_row_is_found_in_little_memory(write, monkeypatch):
    monkeypatch.setattr(_binary, "_WINDOW_BYTES", 1 << 16)
    records = np.full((200_000, 4), 3, "<i4")
    records[150_001, 0] = 7
    path = write(".ivecs", records.tobytes())
    tracemalloc.start()
    try:
        assert_refused(path, "row 150,001 declares the width 7")
        assert tracemalloc.get_traced_memory()[1] < records.nbytes / 20
    finally:
        tracemalloc.stop()
    assert read_vectors(path, max_rows=150_001).shape == (150_001, 3)


def damaged(data, draw):
    place = draw.randrange(len(data) if draw.random() < 0.5 else min(len(data), 80))
    word = draw.choice([0, 1, 2, 3, -1, 2**31 - 1, -(2**31)])
    new = draw.choice([b"", draw.randbytes(1), struct.pack("<i", word), b"9", b"-", b"(", b"'"])
    return data[:place] + new + data[place + draw.choice([0, len(new), 1, len(data)]) :]


@pytest.mark.filterwarnings("ignore")  # NumPy's, of old spellings in a header
@pytest.mark.parametrize("suffix", DTYPES)
def test_any_damage_gives_an_error_or_exactly_what_the_file_holds(write, suffix):
    draw, n_read = random.Random(suffix), 0
    for seed in range(300):
        X = matrix(DTYPES[suffix], (draw.randint(1, 6), draw.randint(1, 6)), seed)
        path = write(suffix, data := damaged(encoded(X, suffix), draw))
        try:
            found = read_vectors(path)
        except ValueError as error:
            assert str(error).startswith("Cannot read")
            continue
        n_read += 1
        if suffix == ".npy":
            assert_array_equal(found, np.load(path), strict=True)
        else:
            assert encoded(found, suffix) == data
    assert 0 < n_read < 300


@pytest.mark.parametrize(
    ("suffix", "package"),
    [
        (".h5", "h5py"),
        (".parquet", "pyarrow"),
        (".arrow", "pyarrow"),
        (".safetensors", "safetensors"),
    ],
)
def test_a_missing_package_names_the_extra(write, monkeypatch, suffix, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}.*gpuknn\[io\]"):
        read_vectors(write(suffix, b"data"))


@pytest.fixture
def hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")

    def write_file(datasets, userblock_size=None, **storage):
        path = tmp_path / "sift.HDF5"
        path.unlink(missing_ok=True)
        with h5py.File(path, "w", userblock_size=userblock_size) as file:
            for name, values in datasets.items():
                file.create_dataset(name, data=values, **storage)
        return path

    return write_file


@pytest.mark.parametrize(
    "storage", [{}, {"userblock_size": 1024}, {"compression": "gzip"}], ids=str
)
def test_hdf5_as_in_ann_benchmarks(hdf5, storage):
    datasets = {"neighbors": matrix(">i4"), "test": matrix(seed=1), "train": matrix(seed=2)}
    path = hdf5(datasets, **storage)
    found = read_vectors(path)
    assert_array_equal(found, datasets["train"], strict=True)
    assert isinstance(found, np.memmap) == ("compression" not in storage)
    assert not found.flags.writeable
    for name, values in datasets.items():
        assert_array_equal(read_vectors(path, dataset=name, max_rows=4), values[:4])


def test_hdf5_chooses_the_only_matrix_or_lists_what_there_is(hdf5):
    path = hdf5({"ids": np.arange(20), "run/vectors": matrix()})
    assert_array_equal(read_vectors(path), matrix())
    assert_refused(path, r"no data set 'run'.*'run/vectors' \(20, 5\) float32", dataset="run")
    assert_refused(path, r"'ids' has the shape \(20,\)", dataset="ids")
    assert_refused(hdf5({"a": matrix(), "b": matrix()}), "no data set 'train'.*dataset=.*'a'.*'b'")
    assert_refused(hdf5({}), "It has none")


def test_hdf5_that_is_ragged_or_damaged(hdf5, write):
    ragged = np.array([ROW, ROW[:2]], pytest.importorskip("h5py").vlen_dtype("f4"))
    assert_refused(hdf5({"train": ragged}), "ragged rows")
    data = hdf5({"train": matrix()}).read_bytes()
    assert_refused(write(".h5", data[:-10]), "not valid HDF5.*truncated")
    assert_refused(write(".h5", b"<html>Not found</html>"), "not valid HDF5")


@pytest.fixture
def arrow():
    return pytest.importorskip("pyarrow")


@pytest.fixture
def parquet(arrow, tmp_path, monkeypatch):
    monkeypatch.setattr(_parquet, "_BATCH_ROWS", 4)

    def write_file(**columns):
        path = tmp_path / "wiki.Parquet"
        module = pytest.importorskip("pyarrow.parquet")
        module.write_table(arrow.table(columns), path, row_group_size=7)
        return path

    return write_file


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "?"])
def test_parquet_lists_of_every_kind(arrow, parquet, dtype):
    X = matrix(dtype)
    fixed = arrow.FixedSizeListArray.from_arrays(X.ravel(), 5)
    for lists in [
        fixed,
        arrow.ListArray.from_arrays(np.arange(0, 101, 5), X.ravel()),
        arrow.LargeListArray.from_arrays(np.arange(0, 101, 5), X.ravel()),
        arrow.ExtensionArray.from_storage(arrow.fixed_shape_tensor(fixed.values.type, [5]), fixed),
    ]:
        path = parquet(id=np.arange(20), words=[["a"]] * 20, emb=lists)
        assert_array_equal(read_vectors(path), X, strict=True)
        assert_array_equal(read_vectors(path, max_rows=9), X[:9])


def test_parquet_lists_its_columns_when_the_choice_is_unclear(parquet):
    path = parquet(id=np.arange(20), title=list(matrix()), text=list(matrix(seed=1)))
    assert_array_equal(read_vectors(path, column="text"), matrix(seed=1))
    assert_refused(path, r"choose one of \['title', 'text'\] with column=")
    assert_refused(path, r"no column named 'id' holds lists.*'id' \(int64\), 'title'", column="id")
    assert_refused(parquet(x=[1.0], y=[2.0]), "no column holds lists of numbers.*'x'.*'y'")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (None, "row 8 of its column 'emb' is null"),
        ([1.0, None], "row 8 of its column 'emb' holds a null value"),
        ([1.0], "ragged: row 8 has 1 values, and row 0 has 2"),
        ([], "ragged: row 8 has 0 values"),
    ],
)
def test_parquet_with_nulls_or_ragged_rows(parquet, row, cause):
    assert_refused(parquet(emb=[*[[1.0, 2.0]] * 8, row, [3.0, 4.0]]), cause)


def test_parquet_that_is_empty_or_damaged(arrow, parquet, write):
    assert_refused(parquet(emb=arrow.array([], arrow.list_(arrow.float32()))), "has no rows")
    assert_refused(parquet(emb=arrow.array([[]], arrow.list_(arrow.float32()))), "has no values")
    assert_refused(parquet(emb=arrow.array([[1], None], arrow.list_(arrow.int8(), 1))), "null")
    data = parquet(emb=list(matrix())).read_bytes()
    assert_refused(write(".pq", data[:-10]), "not valid Parquet")
