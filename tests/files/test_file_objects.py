"""`save` and `load` take binary file objects, and leave them open."""

import gzip
import io
import tempfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn

X = np.random.default_rng(0).normal(size=(300, 8)).astype("f4")


@pytest.fixture(scope="module")
def model():
    return gpuknn.NearestNeighbors(device="cpu").fit(X)


def assert_loads(source, model):
    assert_array_equal(gpuknn.load(source).kneighbors(X), model.kneighbors(X))
    assert not getattr(source, "closed", False)


class Pipe(io.RawIOBase):
    """Goes one way, cannot seek, and moves few bytes at a time."""

    def __init__(self, data=None):
        self.is_reader, self.data = data is not None, io.BytesIO(data or b"")

    def readable(self):
        return self.is_reader

    def writable(self):
        return not self.is_reader

    def write(self, data):
        return self.data.write(data[:100])

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:100])


@pytest.mark.parametrize("new", [io.BytesIO, tempfile.NamedTemporaryFile])
def test_one_object_rewound_or_not(model, new):
    with new() as file:
        model.save(file)
        assert_loads(file, model)
        file.seek(0)
        assert_loads(file, model)


@pytest.mark.parametrize("opener, mode", [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_an_open_file(model, tmp_path, opener, mode):
    with opener(path := tmp_path / "model", mode) as file:
        model.save(file)
        assert not file.closed
        if opener is open:
            assert_loads(path, model)
    with opener(path, "rb") as file:
        assert_loads(file, model)


def test_fsspec(model, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    for url in f"memory://{tmp_path.name}/model", str(tmp_path / "model"):
        with fsspec.open(url, "wb") as file:
            model.save(file)
        with fsspec.open(url, "rb") as file:
            assert_loads(file, model)
    with pytest.raises(TypeError, match="open binary file object; got a OpenFile"):
        gpuknn.load(fsspec.open(url, "rb"))


def test_streams_that_cannot_seek(model):
    model.save(pipe := Pipe())
    assert not pipe.closed
    assert_loads(Pipe(data := pipe.data.getvalue()), model)
    with pytest.raises(ValueError, match="The Pipe is truncated"):
        gpuknn.load(Pipe(data[:-50]))

    class Sink(list):
        write = list.append

    model.save(sink := Sink())
    assert b"".join(sink) == data


def test_a_later_model_is_not_taken_for_the_first(model):
    gpuknn.KMeans(2, random_state=0).fit(X).save(file := io.BytesIO())
    second = file.tell()
    model.save(file)
    file.seek(0)
    with pytest.raises(ValueError, match="other bytes before its last model"):
        gpuknn.load(file)
    file.seek(second)
    assert_loads(file, model)


def test_objects_that_will_not_do(model, tmp_path):
    model.save(path := tmp_path / "model")
    for call, mode, other in (model.save, "wb", "rb"), (gpuknn.load, "rb", "ab"):
        with open(path, "r+") as text, tempfile.NamedTemporaryFile("w+") as wrapped:
            for file in text, wrapped, io.StringIO():
                with pytest.raises(TypeError, match=f"text mode.*{mode}"):
                    call(file)
        with open(path, other) as file, pytest.raises(ValueError, match=f"is not .*able.*{mode}"):
            call(file)
        with pytest.raises(ValueError, match="is closed"):
            call(file)
        with pytest.raises(TypeError, match="a path or an open binary file"):
            call(None)
    assert_loads(path, model)
