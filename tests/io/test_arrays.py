"""`gpuknn.io.read_vectors` reads files of named arrays, and knows a Git LFS pointer."""

import random

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn.io import _formats, read_vectors
from tests.io.test_read_vectors import assert_refused, damaged, matrix

X = matrix()


@pytest.fixture(params=["savez", "savez_compressed", "safetensors"])
def arrays(request, tmp_path):
    numbers = iter(range(100))

    def write_file(**named):
        if request.param == "safetensors":
            path = tmp_path / f"part-{next(numbers)}.safetensors"
            pytest.importorskip("safetensors.numpy").save_file(named, path)
        else:
            getattr(np, request.param)(path := tmp_path / f"part-{next(numbers)}.npz", **named)
        return path

    return write_file


@pytest.mark.parametrize("dtype", ["f4", "f2", ml_dtypes.bfloat16, "f8", "i1", "u1", "?"])
def test_the_only_matrix_keeps_its_type(arrays, dtype):
    rows = matrix(dtype)
    path = arrays(ids=np.arange(20), emb=rows)
    assert_array_equal(found := read_vectors(path), rows, strict=True)
    assert not found.flags.writeable
    assert_array_equal(read_vectors(path, max_rows=3), rows[:3], strict=True)
    assert_array_equal(read_vectors(path, max_rows=99), rows, strict=True)
    assert read_vectors(arrays(emb=rows[:0])).shape == (0, 5)
    arrays(emb=rows[::-1].copy())
    shards = read_vectors(path.parent)
    assert_array_equal(shards[15:24], np.vstack([rows[15:], rows[:-5:-1]]), strict=True)
    assert gpuknn.NearestNeighbors().fit(shards).n_samples_fit_ == 40


def test_the_choices_are_listed(arrays):
    path = arrays(a=X, b=-X, ids=np.arange(20))
    assert_array_equal(read_vectors(path, dataset="b"), -X)
    assert_refused(path, r"several arrays.*dataset=.*'a' \(20, 5\).*'b'")
    assert_refused(path, r"no array 'c'.*'a'.*'ids' \(20,\)", dataset="c")
    assert_refused(path, r"'ids' has the shape \(20,\)", dataset="ids")
    assert_refused(arrays(images=np.zeros((20, 2, 2)), labels=X[:, :1].copy()), "several arrays")
    assert_refused(arrays(z=X.astype("c8")), "holds .*(complex64|C64)")
    assert_refused(arrays(), "no arrays")


def test_damage_is_an_error(arrays):
    path, draw = arrays(emb=X), random.Random(0)
    data = path.read_bytes()
    path.write_bytes(data[:-10])
    assert_refused(path, "not a valid")
    for number in range(100):
        (path := path.with_stem(str(number))).write_bytes(damaged(data, draw))
        try:
            found = read_vectors(path)
        except ValueError as error:
            assert str(error).startswith("Cannot read")
        else:  # Only a zip has checksums.
            assert found.shape == X.shape
            assert path.suffix != ".npz" or (found == X).all()


def test_npz_of_other_things(tmp_path):
    np.savez(path := tmp_path / "a.npz", np.asfortranarray(X, ">f4"), texts=np.array(["a", None]))
    assert_array_equal(read_vectors(path), X)
    assert_refused(path, "Python objects", dataset="texts")
    scipy.sparse.save_npz(path, scipy.sparse.csr_array(X))
    assert_refused(path, "scipy.sparse.load_npz")


@pytest.mark.parametrize("suffix", _formats.SUFFIXES.split(", "))
def test_a_git_lfs_pointer(tmp_path, suffix):
    path = tmp_path / f"base{suffix}"
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    for given in path, tmp_path:
        assert_refused(given, "Git LFS pointer.*git lfs pull")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        gpuknn.load(path)
