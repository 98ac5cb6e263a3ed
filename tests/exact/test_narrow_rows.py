"""Rows of 8 and 16 bits stay as they come, and are answered as their values in a wide type are."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from gpuknn import NearestNeighbors
from gpuknn._core.base.elements import BFLOAT16
from gpuknn._core.base.metrics import METRIC_NAMES
from gpuknn._engines.distances import matrix
from gpuknn.metrics import _argmin
from tests.helpers.memory import limited, mapped
from tests.helpers.oracle import assert_same_bits, check_matrix, check_neighbors, distance_dtype

NARROW = [np.dtype(np.float16), BFLOAT16, np.dtype(np.int8), np.dtype(np.uint8)]
every_type = pytest.mark.parametrize("dtype", NARROW, ids=str)


def narrow(rng, n, width, dtype):
    """Values whose differences, squares and sums overflow their own type, or are rounded by it."""
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (n, width), dtype, True)
    return rng.uniform(-60_000, 60_000, (n, width)).astype(dtype)


def wide(X):
    return X.astype(distance_dtype(X))


def stored(model):
    return model._fitted.vectors.dtype


@every_type
@pytest.mark.parametrize("metric", sorted(set(METRIC_NAMES) - {"l1", "l2", "cityblock"}))
def test_every_metric(device, rng, dtype, metric):
    X = narrow(rng, 150, 2 if metric == "haversine" else 19, dtype)
    if metric in ("hellinger", "jensenshannon"):
        X = np.abs(wide(X) // 2).astype(dtype)
    Q, p = X[:20], 3 if metric == "minkowski" else None
    model = NearestNeighbors(4, metric=metric, p=p).fit(X)
    assert stored(model) == dtype
    for queries in Q, Q[:1]:
        check_neighbors(model.kneighbors(queries), wide(queries), wide(X), 4, metric, p)
    distances = gpuknn.pairwise_distances(Q, X, metric, **({"p": p} if p else {}))
    check_matrix(distances, wide(Q), wide(X), metric, p)


@pytest.mark.small
@every_type
def test_queries_of_any_type(device, rng, dtype):
    X = narrow(rng, 70, 5, dtype)
    model = NearestNeighbors(3).fit(X)
    for kind in np.float32, np.float64, BFLOAT16, np.int64:
        Q = (wide(X[:4]) * 0.3).astype(kind)
        check_neighbors(model.kneighbors(Q), wide(Q), wide(X), 3)


@every_type
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_the_cpu_gives_the_same_bits_among_copies(rng, dtype, metric):
    X = narrow(rng, 6, 40, dtype)[rng.integers(6, size=900)]
    model, other = (NearestNeighbors(metric=metric, device="cpu").fit(A) for A in (X, wide(X)))
    assert_same_bits(model.kneighbors(X[:40]), other.kneighbors(wide(X[:40])))


@every_type
def test_every_method(device, rng, dtype):
    X, y = rng.integers(100, size=(200, 7)).astype(dtype), rng.integers(3, size=200)

    def results(X):
        model = NearestNeighbors(radius=70).fit(X)
        yield from model.kneighbors()
        yield from model.kneighbors(X[:9], filter=y == 1)
        yield from map(np.concatenate, model.radius_neighbors(sort_results=True))
        yield from model.add(X[:5]).remove([3, 201]).kneighbors()
        yield from map(np.concatenate, model.radius_neighbors(X[:9]))
        yield model._fit_X
        yield from NearestNeighbors().fit(model).kneighbors()
        yield gpuknn.KNeighborsTransformer().fit_transform(X).toarray()
        yield gpuknn.KNeighborsClassifier(weights="distance").fit(X, y).predict_proba(None)
        yield gpuknn.KNeighborsRegressor().fit(X, y).predict(X[:9])
        yield gpuknn.pairwise_distances(X)

    for result, expected in zip(results(X), results(wide(X)), strict=True):
        assert_allclose(result, expected, rtol=1e-5, strict=True)


@every_type
def test_functions_widen_a_part_at_a_time(device, rng, dtype, monkeypatch):
    monkeypatch.setattr(matrix, "_TILE_BYTES", 4000)
    monkeypatch.setattr(_argmin, "_MAX_WIDENED_VALUES", 100)
    X = narrow(rng, 60, 33, dtype)
    check_matrix(gpuknn.pairwise_distances(X), wide(X), wide(X))
    rows, distances = gpuknn.pairwise_distances_argmin_min(X[:20], X[20:])
    check_neighbors((distances[:, None], rows[:, None]), wide(X[:20]), wide(X[20:]), 1)


@pytest.mark.parametrize("dtype", NARROW[1:3], ids=str)
def test_the_cpu_makes_no_wide_copy(rng, dtype):
    X = np.tile(narrow(rng, 1000, 256, dtype), (40, 1))
    tracemalloc.start()
    try:
        model = NearestNeighbors(device="cpu", n_jobs=1).fit(X)
        model.kneighbors(X[:20])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes + 2 * X.size
    assert model.memory_usage() <= X.nbytes + 4 * len(X)


@pytest.mark.small
@pytest.mark.parametrize(
    "dtype, value, expected",
    [
        ("uint8", 255.0, "uint8"),
        ("uint8", -1, "float16"),
        ("int8", 0.5, "float16"),
        ("int8", 2.0**20, "bfloat16"),
        ("uint8", 2049, "float32"),
        ("float16", 2.0**20, "float32"),
        ("float16", 2047, "float16"),
        ("bfloat16", 257, "float32"),
        ("bfloat16", 0.1, "float64"),
    ],
)
def test_add_rounds_nothing(device, rng, dtype, value, expected):
    X, new = rng.integers(100, size=(40, 3)).astype(dtype), np.array([[1, value, 3]])
    model = NearestNeighbors(2).fit(X[:35]).add(X[35:]).add(new)
    assert stored(model) == expected
    assert_array_equal(model._fit_X, np.vstack([X.astype(float), new]))
    real = np.promote_types(distance_dtype(X), np.dtype(expected))
    for each in model, pickle.loads(pickle.dumps(model)), NearestNeighbors(2).fit(model):
        assert each.kneighbors(X[:2].astype(np.float32))[0].dtype == real


@pytest.mark.usefixtures("calibrates_briefly")
@pytest.mark.parametrize("kind", [gpuknn.IVFFlatIndex, gpuknn.CAGRAIndex])
@pytest.mark.parametrize("dtype", NARROW[1::2], ids=str)
def test_an_index_is_widened_to_float32_at_most(device, rng, kind, dtype):
    X = rng.integers(100, size=(150, 8)).astype(dtype)
    index = kind(1, random_state=0).fit(X[:140]).add(X[140:].astype(float))
    assert stored(index) == dtype
    with pytest.raises(ValueError, match="beyond the range of float32"):
        index.add(np.full((1, 8), 1e300))
    new = np.full((1, 8), 0.1)
    assert stored(index.add(new)) == np.float32
    distances, rows = index.kneighbors(new.astype(np.float32))
    assert (distances.item(), rows.item(), distances.dtype) == (0, 150, distance_dtype(X))


@every_type
def test_values_that_are_not_finite_are_refused(device, rng, dtype):
    X = narrow(rng, 30, 4, dtype)
    model = NearestNeighbors().fit(X)
    for value, words in (np.nan, "NaN"), (-np.inf, "infinity"):
        bad = np.full((9, 4), value, np.float32 if dtype.kind in "iu" else dtype)
        for method in model.add, model.kneighbors, model.fit:
            with pytest.raises(ValueError, match=words):
                method(bad)
    assert stored(model) == dtype and model.n_samples_fit_ == 30


@every_type
def test_files_and_pickles_stay_narrow(device, rng, dtype, tmp_path):
    X, path = narrow(rng, 400, 64, dtype), tmp_path / "model.gpuknn"
    model = NearestNeighbors().fit(X[:390]).add(X[390:])
    model.save(path)
    pickled = pickle.dumps(model)
    assert max(path.stat().st_size, len(pickled)) < X.nbytes + 4000
    for other in gpuknn.load(path), pickle.loads(pickled):
        assert_same_bits(other.kneighbors(X[-20:]), model.kneighbors(X[-20:]))
        assert stored(other) == dtype


@every_type
def test_a_npy_file_is_mapped_in_its_own_type(rng, dtype, tmp_path):
    X = narrow(rng, 9, 4, dtype)
    np.save(tmp_path / "rows.npy", X)
    assert_array_equal(gpuknn.io.read_vectors(tmp_path / "rows.npy"), X, strict=True)
    np.save(tmp_path / "bytes.npy", X.view("V2"))
    with pytest.raises(ValueError, match="not real numbers"):
        gpuknn.io.read_vectors(tmp_path / "bytes.npy")


@pytest.mark.small
@pytest.mark.parametrize("dtype", NARROW[::3], ids=str)
def test_streamed_rows_stay_narrow(gpu_device, rng, dtype, tmp_path):
    X = narrow(rng, 6000, 64, dtype)
    with limited():
        model = NearestNeighbors(3).fit(mapped(tmp_path, X))
        assert model._fitted.store == "host" and stored(model) == dtype
        check_neighbors(model.kneighbors(X[:2]), wide(X[:2]), wide(X), 3)


def test_bfloat16_tensors_stay_narrow(device, rng):
    torch = pytest.importorskip("torch")
    X = narrow(rng, 80, 12, BFLOAT16)
    tensor = torch.from_numpy(wide(X).T.copy()).bfloat16().T
    tensor = tensor.cuda() if device == "cuda" and torch.cuda.is_available() else tensor
    model = NearestNeighbors(3).fit(tensor)
    assert stored(model) == BFLOAT16
    assert torch.equal(model.get_vectors(torch.tensor([3, 1])), tensor[[3, 1]].cpu())
    found = [each.cpu().numpy() for each in model.kneighbors(tensor[:5])]
    check_neighbors(found, wide(X[:5]), wide(X), 3)
