"""Memory, uploads and processes on a real GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.gpu.backend import GpuBackend
from tests.helpers.memory import own_pool
from tests.helpers.processes import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [128, 140])
def test_a_model_holds_little_more_than_its_data(cupy, rng, metric, width):
    X = rng.standard_normal((20_000, width), np.float32)
    with own_pool(cupy) as pool:
        model = gpuknn.NearestNeighbors(metric=metric, device="cuda").fit(X)
        assert X.nbytes < pool.used_bytes() <= 1.7 * X.nbytes
        del model
        assert pool.used_bytes() == 0


def test_a_million_queries_fit_in_a_gibibyte(cupy, rng):
    X = rng.standard_normal((20_000, 32), np.float32)
    model = gpuknn.NearestNeighbors(3, device="cuda").fit(X)
    with own_pool(cupy) as pool:
        nearest = model.kneighbors(np.tile(X, (50, 1)))[1][:, 0]
        assert pool.total_bytes() < 1 << 30
    assert_array_equal(nearest, np.tile(np.arange(len(X)), 50))


def test_kmeans_takes_little_beside_its_data(cupy, rng):
    X = cupy.asarray(rng.standard_normal((200_000, 128), np.float32))
    with own_pool(cupy) as pool:
        gpuknn.KMeans(64, max_iter=3, random_state=0).fit(X)
        assert pool.total_bytes() <= 0.7 * X.nbytes + 32 * len(X) + (8 << 20)


@pytest.mark.parametrize("same", [False, True])
def test_a_distance_matrix_takes_at_most_twice_its_inputs(cupy, rng, same):
    X, Y = cupy.asarray(rng.standard_normal((2, 3000, 1000), np.float32))
    with own_pool(cupy) as pool:
        result = gpuknn.pairwise_distances(X, None if same else Y)
        assert pool.total_bytes() - result.nbytes <= 2 * X.nbytes * (1 if same else 2)


def test_little_free_memory_means_smaller_batches(cupy, rng):
    X = rng.standard_normal((50_000, 32), np.float32)
    model = gpuknn.NearestNeighbors(device="cuda").fit(X)
    expected = model.kneighbors(X[:5000])
    with own_pool(cupy, limit=16 << 20):
        assert_array_equal(model.kneighbors(X[:5000]), expected)


def test_too_little_memory_is_a_memory_error_that_changes_nothing(cupy, rng):
    X = rng.standard_normal((50_000, 32), np.float32)
    model = gpuknn.NearestNeighbors(device="cuda").fit(X[:100, :8])
    with own_pool(cupy, 1 << 20), pytest.raises(MemoryError, match=r"needs .* MiB.*device='cpu'"):
        model.fit(X)
    assert_array_equal(model.predict(X[:100, :8]), np.arange(100))
    with own_pool(cupy, 7 << 20):  # room for the rows, but not for their fp16 copy
        assert model.fit(X).memory_usage() < 1.1 * X.nbytes
    assert_array_equal(model.predict(X[:100]), np.arange(100))


@pytest.mark.parametrize("dtype, target", [("f4", "f4"), ("f2", "f4"), ("i2", "f8")])
def test_staged_upload_converts_type_and_layout(rng, dtype, target):
    X = rng.integers(-1000, 1000, (140_001, 67), np.int16).astype(dtype)
    backend = GpuBackend()
    for view in (X, X[::-1, 1:], np.asfortranarray(X), X.reshape(3, -1)):
        assert_array_equal(backend.to_numpy(backend.asarray(view, target)), view)


def test_a_card_that_does_not_exist_is_named():
    with pytest.raises(RuntimeError, match="there is no cuda:99"):
        gpuknn.NearestNeighbors(device="cuda:99").fit(np.eye(3))


def test_use_after_fork_is_a_clear_error():
    printed = run_python(
        "model = gpuknn.NearestNeighbors(1, device='cuda').fit(np.eye(3))\n"
        "if os.fork() == 0:\n"
        "    try:\n"
        "        model.predict(np.eye(3))\n"
        "    except RuntimeError as error:\n"
        "        print(error, flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "print(model.predict(np.eye(3)))"
    )
    assert "after fork" in printed and "'spawn'" in printed and "[0 1 2]" in printed


def test_show_versions_names_the_card(capsys):
    gpuknn.show_versions()
    report = capsys.readouterr().out
    assert "multiprocessors" in report and "compiled for: " in report and "for CUDA" in report
