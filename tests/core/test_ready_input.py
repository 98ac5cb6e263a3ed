"""Input that needs no conversion takes a short way, to the same answers and the same errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.ready import is_ready

pytestmark = pytest.mark.small

MODELS = {
    "exact": lambda: gpuknn.NearestNeighbors(3),
    "lists": lambda: gpuknn.IVFFlatIndex(3, n_lists=2, n_probes=2, random_state=0),
}


@pytest.fixture
def backend(gpu_device):
    return select_backend(gpu_device)


def placed(backend, array):
    return backend.asarray(array, array.dtype)


def check_equal(backend, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(backend.to_numpy(ours), theirs, strict=True)


def test_which_input_is_ready(backend):
    X = np.ones((4, 6), np.float32)
    ready = placed(backend, X)
    assert is_ready(backend, ready) and is_ready(backend, ready[1:])
    others = X, None, ready[:, ::2], ready.T, ready[0], ready[:0], placed(backend, X.astype("f2"))
    assert not any(is_ready(backend, other) for other in others)
    assert not is_ready(select_backend("cpu"), ready)
    with gpuknn.config_context(memory_limit=1 << 30):
        assert not is_ready(backend, ready)


@pytest.mark.parametrize("name", MODELS)
def test_a_search(backend, rng, name):
    X, Q = rng.random((40, 6), np.float32), rng.random((2, 6), np.float32)
    model = MODELS[name]().fit(X)

    def check(queries, **options):
        expected = model.kneighbors(queries, **options)
        check_equal(backend, model.kneighbors(placed(backend, queries), **options), expected)

    check(Q)
    check(Q.astype(np.float64))
    check(Q, filter=np.arange(40) % 2 == 0)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        model.kneighbors(placed(backend, Q * np.nan))
    with pytest.raises(ValueError, match="X has 5 features"):
        model.kneighbors(placed(backend, Q[:, :5]))
    model.remove(model.kneighbors(Q)[1][0])
    check(Q)


def test_functions_of_two_arrays(backend, rng):
    X, Y = rng.random((5, 3), np.float32), rng.random((7, 3), np.float32)
    x, y, matrix = placed(backend, X), placed(backend, Y), gpuknn.pairwise_distances
    wide = Y.astype(np.float64)
    found = matrix(x, y), matrix(x), matrix(x, placed(backend, wide))
    check_equal(backend, found, [matrix(X, Y), matrix(X), matrix(X, wide)])
    nearest = gpuknn.pairwise_distances_argmin_min
    for axis in 0, 1:
        check_equal(backend, nearest(x, y, axis=axis), nearest(X, Y, axis=axis))
    for function in matrix, nearest:
        for other, metric, problem in [
            (Y * np.inf, "euclidean", "Input contains infinity"),
            (Y[:, :2], "euclidean", "Incompatible dimension"),
            (Y, "haversine", "only valid in 2 dimensions"),
            (Y, "bitwise_hamming", "takes uint8 rows"),
        ]:
            with pytest.raises(ValueError, match=problem):
                function(x, placed(backend, other), metric=metric)
