"""A bad file gives a ValueError that says what is wrong, before anything reaches a backend."""

import copy
import gzip
import io
import pickle
import random
import re
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

import gpuknn
from tests.helpers.model_files import MODELS, Parts, answers, fitted, npy_bytes, rows

QUERIES = rows(3, seed=1)
FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD_FILES = ["format-1/cagra-pq", "format-1/sparse", "format-1-updates/ivf-pq-updated"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with gpuknn.config_context(device="cpu"):
        for name in MODELS:
            fitted(name).save(folder / name)
    return folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.gpuknn"


def assert_refused(path, message):
    with pytest.raises(ValueError, match=message) as caught:
        gpuknn.load(path)
    assert path.name in str(caught.value)


def npz_bytes():
    np.savez(stream := io.BytesIO(), rows=rows())
    return stream.getvalue()


FOREIGN = {
    "a pickle": pickle.dumps({"rows": 3}),
    "a .npy array": npy_bytes(rows()),
    "another kind of zip, such as a .npz": npz_bytes(),
    "another kind of zip": b"PK\x05\x06" + bytes(18),
    "a FAISS index": b"IxF2" + struct.pack("<iq", 6, 48) + bytes(100),
    "a gzip file": gzip.compress(b"rows"),
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "an estimator's save method": b"1,2,3\n",
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_named(path, kind):
    path.write_bytes(FOREIGN[kind])
    assert_refused(path, f"is not a gpuknn model file.*{kind}")


def test_a_truncated_file(files, path):
    data = (files / "ivf-pq").read_bytes()
    for size in [*range(1, 60), *range(60, len(data), 41), *range(len(data) - 40, len(data))]:
        path.write_bytes(data[:size])
        assert_refused(path, f"is truncated: it ends after {size:,} bytes")
    path.write_bytes(b"")
    assert_refused(path, "is empty")


def test_a_newer_file(files, path):
    parts = Parts(files / "cagra")
    parts.header = {"format": 3}
    assert_refused(parts.write(path), "format 3 by a newer gpuknn.*Upgrade")


def test_what_a_later_version_adds_is_not_ignored(files, path):
    parts = Parts(files / "cagra")
    parts.header["version"] = "99.0"
    parts.header["state"]["structure"]["novelty"] = 1
    assert_refused(parts.write(path), r"something newer.*99\.0.*novelty is unknown")


def test_a_parameter_that_an_older_version_lacked_takes_its_default(files, path):
    parts = Parts(files / "kmeans")
    del parts.header["parameters"]["balanced"]
    assert gpuknn.load(parts.write(path)).balanced is False


@pytest.mark.parametrize(
    ("member", "before", "after"),
    [("header.json", b'"p":3', b'"p":4'), ("0.npy", rows()[0].tobytes(), rows()[1].tobytes())],
    ids=["header", "array"],
)
def test_a_member_that_was_edited_and_zipped_again(files, path, member, before, after):
    with zipfile.ZipFile(files / "nearest") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(before, after) if name.endswith(member) else data)
    assert_refused(path, "is corrupted.*does not match its checksum")


def test_a_changed_byte_is_found_or_changes_nothing(files, path):
    name = "classifier"
    data, draw, refused = (files / name).read_bytes(), random.Random(0), 0
    contents = data.index(b"PK\x01\x02")
    for place in [*draw.sample(range(contents), 200), *range(60), *range(contents, len(data))]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            model = gpuknn.load(path)
        except ValueError as error:
            in_last_record = place >= len(data) - 22
            assert "is corrupted" in str(error) or (in_last_record and "truncated" in str(error))
            refused += 1
        else:  # a date, say, or a field that the zip has twice
            with zipfile.ZipFile(path) as new, zipfile.ZipFile(files / name) as old:
                assert list(map(new.read, old.namelist())) == list(map(old.read, old.namelist()))
            assert type(model) is type(MODELS[name])
    assert refused > 300


def declaring(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue() + bytes(64)


def test_sizes_are_checked_before_memory_is_taken(files, path):
    parts = Parts(files / "nearest")
    tracemalloc.start()
    try:
        for shape, message in [
            ((2**28, 1), "has 192 bytes, but its shape"),
            ((-4, -4), "impossible shape"),
            ((2**70, 0), "impossible shape"),
        ]:
            parts.arrays["0.npy"] = declaring(shape)
            assert_refused(parts.write(path), message)

        parts.arrays["0.npy"] = declaring((2**28, 1))
        data = bytearray(parts.write(path).read_bytes())
        struct.pack_into("<II", data, data.index(b"PK\x01\x02") + 20, *[2**30 + 128] * 2)
        path.write_bytes(data)
        assert_refused(path, "0.npy does not fit the file")

        assert_refused(Parts(files / "nearest").write(path, zipfile.ZIP_DEFLATED), "is compressed")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        (None, "class", "collections.Counter", "class must be 'CAGRAIndex' or"),
        (None, "class", "KMeans", "is unknown"),
        ("parameters", "n_neighbors", 0, "'n_neighbors' parameter"),
        ("parameters", "metric", {"$": "function", "name": "print"}, "must be 'array' or"),
        ("attributes", "kneighbors", 3, "would hide a method"),
        ("attributes", "device", "cuda", "would hide a method, a parameter"),
        ("attributes", "graph_degree_", 9, "would hide a method, a parameter or a field"),
        ("attributes", "_rules", {}, "_rules is unknown"),
        ("state", "tunables", [], "tunables is unknown"),
        ("state", "structure", {"$": "record", "name": "dict", "state": {}}, "must be 'array' or"),
    ],
)
def test_a_file_names_nothing_but_what_is_listed(files, path, section, key, value, message):
    parts = Parts(files / "cagra")
    (parts.header[section] if section else parts.header)[key] = value
    assert_refused(parts.write(path), f"is corrupted.*{message}")


def holding(value):
    def change(array):
        array.flat[-1] = value
        return array

    return change


def schedule(*items):
    return lambda _: {"$": "dict", "items": items}


@pytest.mark.parametrize(
    ("name", "place", "change", "message"),
    [
        ("nearest", "structure.vectors", holding(np.nan), "vectors holds NaN"),
        ("nearest", "structure.vectors", lambda a: a.astype(">f4"), "not a little-endian"),
        ("nearest", "structure.vectors", np.asfortranarray, "in C order"),
        ("nearest", "structure.vectors", lambda a: a.astype(object), "holds object"),
        ("nearest", "structure.vectors", lambda a: a.astype(np.int16), "must hold float32 or"),
        ("nearest", "n_features_in_", lambda _: 7, r"vectors must have shape \(48, 7\)"),
        ("nearest", "n_samples_fit_", lambda _: 49, "must have shape"),
        ("kmeans", "cluster_centers_", holding(np.inf), "NaN or infinity"),
        ("kmeans", "n_features_in_", lambda _: 7, r"centers_ must have shape \(any, 7\)"),
        ("minibatch", "counts", holding(-1), "counts must be within"),
        ("minibatch", "generator.pos", lambda _: 625, "pos must be an int"),
        ("minibatch", "generator.key", np.zeros_like, "all zeros"),
        ("classifier", "targets.0", holding(3), r"targets.0 must be within \[0, 2\]"),
        ("classifier", "targets.1", holding(7), "must agree with classes_"),
        (
            "classifier",
            "classes_",
            lambda a: (a.view("u4") << 20).view(a.dtype),
            "valid booleans or characters",
        ),
        ("regressor", "targets.0", lambda a: a[1:], "targets.0 must have shape"),
        ("sparse", "delegate.rows.indices", holding(6), "indices must be within"),
        ("sparse", "delegate.rows.indptr", holding(0), "indptr must rise"),
        ("sparse", "delegate.rows.data", holding(np.nan), "scikit-learn cannot fit"),
        ("ivf-flat", "structure.codes.labels", holding(3), r"labels must be within \[0, 2\]"),
        ("ivf-flat", "structure.codes.labels", holding(-1), "labels must be within"),
        ("ivf-flat", "structure.store", lambda _: None, "store must be 'device'"),
        ("ivf-flat", "n_lists_", lambda _: 4, "centres must have shape"),
        ("ivf-flat", "held_out", holding(48), "held_out must be within"),
        ("ivf-flat", "schedule", schedule([1, {"n_probes": 0}]), "n_probes must be an int"),
        ("ivf-flat", "schedule", schedule([1, {"n_probes": 1}], [5, {}]), "n_probes is missing"),
        ("ivf-flat", "schedule", schedule([5, {"n_probes": 1}]), "must ascend from k=1"),
        ("ivf-pq", "structure.codes.codes", lambda a: a[:, :1].copy(), "codes must have shape"),
        ("ivf-pq", "structure.codes.norms", holding(-1), "norms must be within"),
        (
            "ivf-pq",
            "structure.quantiser.codebooks",
            lambda a: a[:, :15].copy(),
            r"but has \(3, 15, 2",
        ),
        ("ivf-pq", "structure.quantiser.centres", holding(1e30), "centres must be within"),
        ("ivf-pq", "structure.quantiser.space.parts", lambda _: 2, "codebooks must have shape"),
        ("ivf-pq", "structure.quantiser.space.scale", lambda _: 0.0, "scale must be a float"),
        ("ivf-pq", "structure.vectors", lambda a: a.astype(float), "but holds float64"),
        ("cagra", "structure.edges", holding(48), "edges must be within"),
        ("cagra", "structure.edges", holding(-1), "edges must be within"),
        ("cagra", "structure.entries", holding(48), "entries must be within"),
        ("cagra", "structure.entries", lambda a: a[:0], "entries must not be empty"),
        ("cagra", "structure.compression.kind", lambda _: "pq", "quantiser must be a dict"),
        ("cagra", "structure.compression.space.mean", lambda a: a[:5], "mean must have shape"),
        (
            "cagra-pq",
            "structure.compression.quantiser.codebooks",
            lambda a: a[:, :16].copy(),
            r"\[256\].*but has",
        ),
        ("nearest-updated", "structure.changes.n_numbers", lambda _: 49, "n_numbers must be 48"),
        ("nearest-updated", "structure.changes.numbers", holding(42), "numbers must be within"),
        ("nearest-updated", "structure.changes.numbers", holding(0), "numbers must ascend"),
        (
            "nearest-updated",
            "structure.changes.numbers",
            lambda a: a[1:],
            r"shape \(27,",
        ),
        ("nearest-updated", "structure.changes.numbers", lambda a: a[:0], r"shape \(0,"),
        ("nearest-updated", "structure.changes.alive", lambda a: a[1:], "alive must have shape"),
        ("nearest-updated", "structure.changes.tail", holding(np.inf), "tail holds NaN or"),
        (
            "nearest-updated",
            "structure.changes.tail",
            lambda a: a[1:],
            "tail_alive must have shape",
        ),
        ("ivf-pq-updated", "structure.changes.tail", lambda a: a.astype(float), "tail of the type"),
        ("ivf-pq-updated", "structure.history.n_floor", lambda _: 0, "n_floor must be an int"),
        ("cagra", "schedule", schedule([1, {"margin": 20}]), "the settings it needs"),
        ("cagra", "structure.metric.name", lambda _: "cosine", "must be the effective_metric_"),
        ("nearest", "structure.metric.p", lambda _: 2.0, "must be in its canonical form"),
        ("cagra-updated", "held_out", holding(28), "held_out must be within"),
        ("cagra-updated", "structure.edges", holding(28), "edges must be within"),
    ],
)
def test_contents_are_checked_though_the_checksums_are_right(
    files, path, name, place, change, message
):
    Parts(files / name).change(place, change).write(path)
    assert_refused(path, f"is corrupted.*{message}")


def test_a_structure_is_never_empty(path):
    fitted("nearest", device="cpu").add(rows(9)).save(path)
    Parts(path).change("structure.changes.tail", lambda _: rows(57)).write(path)
    assert_refused(path, "is corrupted.*at least one row")


VALUES = [
    None,
    True,
    0,
    1,
    2,
    5,
    -1,
    2**31,
    10**400,
    0.5,
    1e300,
    "",
    "auto",
    "cosine",
    "pq",
    [],
    {},
]
VALUES += [[[1.0]], {"$": "float", "value": "nan"}, {"$": "array", "file": "0.npy"}]
ARRAY_CHANGES = [
    lambda a: a[:-1],
    lambda a: a[:0],
    lambda a: a[..., :-1].copy(),
    lambda a: a[None],
    lambda a: a[::-1].copy(),
    lambda a: np.concatenate([a, a]),
    lambda a: a.T.copy(),
    lambda a: a.astype("U8"),
    lambda a: a.view(f"i{min(a.itemsize, 4)}"),
    lambda a: np.full(a.shape, 255, np.uint8).astype(a.dtype),
    lambda a: np.full(a.nbytes, 0x7B, np.uint8).view(a.dtype).reshape(a.shape),
    np.zeros_like,
    np.ones_like,
]


def places_in(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


def mutate(parts, draw):
    if draw.random() < 0.4:
        name = draw.choice([name for name, array in parts.arrays.items() if array.ndim])
        parts.arrays[name] = draw.choice(ARRAY_CHANGES)(parts.arrays[name])
        return
    node, key = draw.choice(list(places_in(parts.header)))
    if draw.random() < 0.15:
        del node[key]
    else:
        node[key] = draw.choice(VALUES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*MODELS, *OLD_FILES])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.spread
def test_any_mutation_gives_an_error_or_a_model_that_works(device, files, path, name, seed):
    source = FIXTURES / f"{name}.gpuknn" if name in OLD_FILES else files / name
    original, draw, n_working = Parts(source), random.Random(f"{name} {seed}"), 0
    for _ in range(50):
        mutate(parts := copy.deepcopy(original), draw)
        try:
            model = gpuknn.load(parts.write(path))
        except ValueError as error:
            assert str(error).startswith(repr(str(path)))
            continue
        try:
            found = answers(model, QUERIES)
        except ValueError as error:  # what a user could have set as well
            assert re.search("centers_|features|store_vectors|_degree|n_neighbors", str(error))
            continue
        n_working += 1
        assert all(len(values) == len(QUERIES) for values in found.values())
        for line in found.get("indices", []):
            assert len(set(line) & set(getattr(model, "ids_", range(48))) - {-1}) == 3
    assert 0 < n_working < 50
