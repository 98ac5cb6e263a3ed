"""`read_vectors` reads Parquet and Arrow as pyarrow, pandas, polars and datasets write."""

import pickle
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn.io import read_vectors
from tests.io.test_read_vectors import assert_refused, damaged, matrix

pa, pq, pd = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet", "pandas"])

X = matrix(shape=(20, 12))
IDS, TEXTS = np.arange(20) * 7, [f"text {n}" for n in range(20)]
FEATURES = {f"f{n}": X[:, n] for n in range(12)}


def write_table(path, table, compression=None):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=7)
        return path
    new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.OSFile(str(path), "wb") as file, new(file, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=7)
    return path


@pytest.fixture(params=[".parquet", ".arrow", ".arrows"])
def table(request, tmp_path):
    numbers = iter(range(100))
    return lambda **columns: write_table(
        tmp_path / f"part-{next(numbers)}{request.param}", pa.table(columns)
    )


def assert_reads(path, expected=X, **options):
    found = read_vectors(path, **options)
    assert_array_equal(found[:], expected, strict=True)
    assert_array_equal(read_vectors(path, max_rows=9, **options)[:], expected[:9])
    shards = pickle.loads(pickle.dumps(read_vectors([path, path], **options)))
    twice = np.vstack([expected, expected])
    for rows in slice(15, 31), slice(3, 5), slice(5, 8), slice(14, 15), slice(1, 2), slice(None):
        assert_array_equal(shards[rows], twice[rows], strict=True)


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_arrow_files_and_streams(tmp_path, suffix, compression):
    columns = {"kind": pa.array(TEXTS).dictionary_encode(), "emb": list(X), "id": IDS}
    path = write_table(tmp_path / f"a{suffix}", pa.table(columns), compression)
    assert_reads(path)
    assert not read_vectors(path).flags.writeable


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize("index", [None, IDS[::-1] ** 2, pd.Index(IDS**2 / 2, name="key")])
def test_pandas_frames_and_their_index(tmp_path, suffix, index):
    for number, frame in enumerate(
        [
            pd.DataFrame({"id": IDS, "emb": list(X)}, index=index),
            pd.DataFrame(X, index=index).rename(columns=str),
            pd.DataFrame({"doc_id": IDS, **FEATURES, "text": TEXTS}, index=index),
        ]
    ):
        getattr(frame, f"to_{suffix}")(path := tmp_path / f"{number}.{suffix}")
        assert_reads(path)


@pytest.mark.parametrize(
    "method, suffix", [("parquet", "pq"), ("ipc", "ipc"), ("ipc_stream", "arrow")]
)
def test_polars_frames(tmp_path, method, suffix):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"text": TEXTS, "emb": X})
    for number, each in enumerate(
        [
            frame,
            frame.with_columns(pl.col("emb").arr.to_list()),
            frame.select(doc=pl.struct("text", "emb")),
            pl.DataFrame(X).with_row_index(),
        ]
    ):
        getattr(each, f"write_{method}")(path := tmp_path / f"{number}.{suffix}")
        assert_reads(path)


def test_what_datasets_saves(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": TEXTS, "emb": X})
    data.save_to_disk(folder := tmp_path / "one", num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"n": 1}).shuffle(seed=0)
    assert list(folder.glob("cache-*.arrow"))
    assert_reads(folder)
    assert_reads(first := folder / "data-00000-of-00002.arrow", X[:10])
    data.select(range(5)).save_to_disk(folder)  # This leaves the older shards.
    assert first.exists()
    assert_array_equal(read_vectors(folder)[:], X[:5])
    (folder / "state.json").write_text("{")
    assert_refused(folder, "state.json.*does not list the shards")

    datasets.DatasetDict(train=data, test=data.select([3])).save_to_disk(tmp_path / "two")
    assert_refused(tmp_path / "two", r"splits \['test', 'train'\]")
    assert_reads(tmp_path / "two" / "train")


def test_a_vector_in_a_struct(table):
    docs = [{"id": n, "model": {"name": "a", "emb": row}} for n, row in enumerate(X)]
    path = table(id=IDS, doc=docs)
    for column in None, "doc", "doc.model.emb", ["doc.model.emb"]:
        assert_reads(path, column=column)
    assert_reads(table(doc=docs, emb=list(-X)), -X)
    assert_refused(table(doc=docs, tokens=[[1]] * 20), r"one of \['doc.model.emb', 'tokens'\]")
    path = table(doc=[{"a": row, "b": -row} for row in X])
    assert_refused(path, r"choose one of \['doc.a', 'doc.b'\]", column="doc")
    assert_reads(path, -X, column="doc.b")
    path = table(at=[{"x": x, "y": y} for x, y in X[:, :2]])
    assert_reads(path, X[:, :2], column=["at.x", "at.y"])
    assert_refused(table(doc=[*docs[:9], None]), "row 9 of .*'doc.model.emb' is null")


@pytest.mark.parametrize("name", ["id", "ID", "_id", "user_id", "userId", "index", "Unnamed: 0"])
def test_an_id_is_no_feature(table, name):
    assert_reads(table(**{name: IDS.astype("f4")}, **FEATURES))


@pytest.mark.parametrize(
    "columns",
    [
        {"key": IDS.astype("f4"), **FEATURES},
        {**FEATURES, "label": IDS},
        {**FEATURES, "f0": IDS},
        {"id1": IDS, "id2": IDS},
        dict(sorted(FEATURES.items())),
    ],
)
def test_features_that_are_unclear_must_be_named(table, columns):
    assert_refused(table(**columns), rf"Name the features.*column=\['{next(iter(columns))}', ")


def test_named_features(table):
    path = table(id=IDS, text=TEXTS, lat=X[:, 0], lon=X[:, 1], on=X[:, 2] > 0)
    assert_reads(path, X[:, [1, 0]], column=pd.Index(["lon", "lat"]))
    assert_reads(path, np.c_[X[:, 0], IDS], column=["lat", "id"])
    assert_refused(path, r"no column named 'text'.*'lon' \(float\)", column=["lat", "text"])
    for column in [], [0, 1], {"lat", "lon"}, 3:
        with pytest.raises(ValueError, match="'column' parameter"):
            read_vectors(path, column=column)
    assert_refused(table(tags=[[1]] * 20, **FEATURES), "lists in 'tags', or .*'f0' to 'f11'")
    assert_refused(table(**{f"{n}x": IDS for n in range(99)}), r"'19x', \.\.\. 59 more .* '79x'")


def test_columns_of_one_name(tmp_path):
    twins = pa.table([list(X), list(-X)], names=["emb", "emb"])
    assert_refused(write_table(tmp_path / "a.arrow", twins), "have the name 'emb'", column="emb")


def test_a_bad_row_is_named(table):
    rows = [[1.0, 2.0]] * 9
    assert_refused(table(emb=[*rows, None]), "row 9 of its column 'emb' is null")
    assert_refused(table(emb=[*rows, [1.0]]), "ragged: row 9 ")
    assert_refused(table(emb=[*rows, [1.0, None]]), "row 9 of its column 'emb' holds a null")
    assert_refused(table(f0=[1.0] * 10, f1=[*[1.0] * 9, None]), "row 9 of its column 'f1' ")
    assert_refused(table(emb=pa.array([], pa.list_(pa.float32()))), "no rows")
    assert_refused(table(emb=[*rows[:7], [1.0], [1.0]]), "ragged: row 7 has 1 ")
    path = table(emb=[*rows, [1.0, np.nan]])
    for given in path, [path]:
        with pytest.raises(ValueError, match=r"(?s)(?=.*NaN).*row 9\b"):
            gpuknn.NearestNeighbors().fit(read_vectors(given))


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
def test_damaged_arrow(tmp_path, suffix):
    data = write_table(tmp_path / f"a{suffix}", pa.table({"emb": list(X[:, :2])})).read_bytes()
    for number, bad in enumerate([data[:-30], b"<html>Not found</html>"]):
        (path := tmp_path / f"cut{number}{suffix}").write_bytes(bad)
        assert_refused(path, "not valid Arrow")
    draw = random.Random(0)
    for number in range(100):
        (path := tmp_path / f"{number}{suffix}").write_bytes(damaged(data, draw))
        try:
            assert read_vectors(path).ndim == 2
        except ValueError as error:
            assert str(error).startswith("Cannot read")


def test_estimators_take_the_shards(table):
    folder = [table(**FEATURES), table(**{name: -x for name, x in FEATURES.items()})][0].parent
    shards = read_vectors(folder)
    assert_array_equal(gpuknn.NearestNeighbors().fit(shards).predict(-X), np.arange(20, 40))
