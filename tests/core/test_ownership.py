"""Changing an array after ``fit`` or ``add`` changes no answer, and a mapped file is watched."""

import mmap
import os
import pickle
from itertools import product

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import gpuknn
from gpuknn._core.base.types import HostRows
from gpuknn._core.rows import ownership as _ownership
from tests.helpers.approximate import dataset
from tests.helpers.changing import KINDS, uncalibrated
from tests.helpers.memory import limited, mapped
from tests.helpers.ops import some_small
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

small = pytest.mark.small

MODELS = {kind: lambda kind=kind: uncalibrated(kind) for kind in KINDS} | {
    "codes": lambda: uncalibrated("pq", store_vectors=None),
    "classifier": gpuknn.KNeighborsClassifier,
    "regressor": gpuknn.KNeighborsRegressor,
    "transformer": gpuknn.KNeighborsTransformer,
    "kmeans": lambda: gpuknn.KMeans(5, max_iter=2, random_state=0),
    "minibatch": lambda: gpuknn.MiniBatchKMeans(5, max_iter=1, random_state=0),
}


def answers(model, Q):
    """From the model itself, and from what it would save."""
    found = []
    for each in (model, pickle.loads(pickle.dumps(model))):
        found += each.kneighbors(Q) if hasattr(each, "kneighbors") else [each.transform(Q)]
        found += [each.predict(Q)] if hasattr(each, "predict") else []
    return found


def assert_unmoved(model, Q, overwrite):
    before = answers(model, Q)
    overwrite()
    for ours, theirs in zip(answers(model, Q), before, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_rows_and_targets_are_copied(device, rng, name, library):
    xp = pytest.importorskip(library)
    rows, Q = dataset(rng, 460, 8, 10)
    X, y = xp.array(rows), xp.array(np.arange(300, dtype=np.float32) % 4)
    model = MODELS[name]().fit(X[:300], y)
    if hasattr(model, "add"):
        model.add(X[300:450]).add(X[450:455]).add(X[455:])
    assert_unmoved(model, Q, lambda: (X.fill(1), y.fill(9)))


@pytest.mark.parametrize("name", ["exact", "classifier", "regressor", "kmeans"])
@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
def test_sparse_rows_are_copied(rng, name, convert):
    rows, Q = dataset(rng, 100, 8, 10, dtype="float64")
    X, y = convert(rows), np.arange(100.0) % 4
    model = MODELS[name]().set_params(device="cpu").fit(X, y)
    assert_unmoved(model, Q, lambda: (X.data.fill(1), y.fill(9)))


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
def test_rows_that_scikit_learn_searches_are_copied(rng, algorithm):
    X, Q = dataset(rng, 100, 8, 10, dtype="float64")
    X, variances, y = X.copy(), 1 + rng.random(8), np.array(list("abcd") * 25, object)
    params = {"metric": "seuclidean", "metric_params": {"V": variances}, "algorithm": algorithm}
    model = gpuknn.KNeighborsClassifier(device="cpu", **params).fit(X, y)
    assert_unmoved(model, Q, lambda: (X.fill(1), y.fill("e"), variances.fill(1)))


@pytest.fixture
def large(rng):
    """Too many rows for a limit of 1 MiB, and some queries."""
    return rng.random((4000, 40), np.float32), rng.random((4, 40), np.float32)


@pytest.mark.parametrize(
    "name, kept",
    some_small(product(["exact", "regressor", "transformer"], ["array", "view", "r+", "c"]), 3),
)
def test_rows_that_stay_on_the_host_are_copied(device, large, tmp_path, name, kept):
    X, Q = large
    if kept in ("r+", "c"):
        X = np.load(mapped(tmp_path, X).filename, mmap_mode=kept)
    given = X.view()
    given.flags.writeable = kept != "view"
    with limited():
        model = MODELS[name]().fit(given, X[:, 0])
        assert (device == "cuda") == isinstance(model._fitted.vectors, HostRows)
        assert_unmoved(model, Q, lambda: X.fill(1))


def rewrite(path):
    np.save(path, np.load(path)[::-1])


def shorten(path):
    os.truncate(path, 200)


def change_one_value(path):
    np.load(path, mmap_mode="r+")[1, 1] += 1


def rewrite_and_keep_the_time(path):
    status = os.stat(path)
    rewrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


every_change = pytest.mark.parametrize(
    "change", [rewrite, shorten, change_one_value, rewrite_and_keep_the_time]
)


def old_map(folder, X):
    """A map of a file from long ago, since a file system's clock may be coarse."""
    rows = mapped(folder, X)
    os.utime(rows.filename, (0, 0))
    return rows


@every_change
@pytest.mark.parametrize("view", [lambda X: X, np.asarray, lambda X: np.asarray(X)[1:, ::2].T])
def test_a_read_only_map_is_watched_and_not_copied(large, tmp_path, view, change):
    given = view(old_map(tmp_path, large[0]))
    rows, file = _ownership.own(given)
    assert np.shares_memory(rows, given)
    file.check()
    change(tmp_path / "rows.npy")
    with pytest.raises(RuntimeError, match=r"rows\.npy' has changed"):
        file.check()


def test_only_a_map_may_be_larger_than_the_host(large, tmp_path, monkeypatch):
    monkeypatch.setattr(_ownership, "_SMALL_BYTES", 0)
    monkeypatch.setattr(_ownership, "available_bytes", lambda: 1000)
    path = old_map(tmp_path, large[0]).filename
    for X in (large[0], np.load(path, mmap_mode="c")):
        with pytest.raises(MemoryError, match=r"0\.6 MiB of host memory .*read_vectors"):
            _ownership.own(X)
    with open(path, "rb") as file:
        bare = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    writable = np.load(path, mmap_mode="r+")
    files = [_ownership.own(X)[1] for X in (bare, writable)]
    writable += 1
    for file in files:
        with pytest.raises(RuntimeError, match="has changed"):
            file.check()


@small
@every_change
def test_a_model_on_a_file_raises_once_that_has_changed(gpu_device, large, tmp_path, change):
    X, Q = large
    with limited():
        model = gpuknn.NearestNeighbors().fit(old_map(tmp_path, X))
        model.kneighbors(Q)
        change(tmp_path / "rows.npy")
        for call in (
            lambda: model.kneighbors(Q),
            lambda: model.kneighbors(),
            lambda: model.kneighbors(Q, filter=np.arange(len(X)) < 9),
            lambda: model.radius_neighbors(Q),
            lambda: model.add(X[:200]),
            lambda: model.save(tmp_path / "model"),
            lambda: pickle.dumps(model),
        ):
            with pytest.raises(RuntimeError, match="has changed"):
                call()


@small
def test_a_file_is_not_copied_and_may_be_replaced(gpu_device, rng, tmp_path, monkeypatch):
    X = rng.random((4000, 40), np.float32)
    expected = gpuknn.NearestNeighbors().fit(X).kneighbors(X[:3])
    monkeypatch.setattr(_ownership, "_SMALL_BYTES", 0)
    monkeypatch.setattr(_ownership, "available_bytes", lambda: 1000)
    rows = mapped(tmp_path, X)
    with limited():
        model = gpuknn.NearestNeighbors().fit(rows)
        assert np.shares_memory(model._fitted.vectors.array, rows)
        np.save(tmp_path / "other.npy", X + 1)
        os.replace(tmp_path / "other.npy", tmp_path / "rows.npy")
        assert_same_bits(model.kneighbors(X[:3]), expected)
        with pytest.raises(MemoryError, match="host memory"):
            model.add(X[:200])
        assert (model.remove(np.arange(2000)).predict(X[1990:2010]) >= 2000).all()


@every_change
def test_a_file_that_scikit_learn_searches_is_watched(large, tmp_path, change):
    params = {"metric": "seuclidean", "metric_params": {"V": np.ones(40)}, "algorithm": "brute"}
    rows = old_map(tmp_path, large[0])
    model = gpuknn.NearestNeighbors(device="cpu", **params).fit(rows)
    model.kneighbors(large[1])
    assert np.shares_memory(model._delegate.model._fit_X, rows)
    change(tmp_path / "rows.npy")
    for call in (model.kneighbors, model.radius_neighbors, lambda: pickle.dumps(model)):
        with pytest.raises(RuntimeError, match="has changed"):
            call()


@pytest.mark.parametrize("name", ["exact", "flat", "codes", "graph", "regressor"])
def test_a_pickle_that_joblib_maps_is_watched(device, rng, tmp_path, name):
    (X, Q), path = dataset(rng, 300, 8, 10), tmp_path / "model"
    model = MODELS[name]().fit(X, X[:, 0])
    joblib.dump(model, path)
    os.utime(path, (0, 0))
    loaded = joblib.load(path, mmap_mode="r")
    assert_same_bits(loaded.kneighbors(Q), model.kneighbors(Q))
    joblib.dump(model.fit(X[::-1], X[:, 0]), path)
    with pytest.raises(RuntimeError, match="has changed"):
        loaded.predict(Q)
