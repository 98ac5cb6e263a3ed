"""Silhouettes are within 1e-4 of those from float64 subtraction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import gpuknn
from gpuknn import silhouette_samples, silhouette_score
from gpuknn._core.device.gpu.backend import GpuBackend
from gpuknn._engines.density.gpu import sums
from tests.density.shapes import SHAPES, blobs
from tests.helpers.routes import EMULATED

pytestmark = pytest.mark.small
N = 560 if EMULATED else 5000


def check(X, labels, metric="euclidean"):
    distances = gpuknn.pairwise_distances(X.astype(float), metric=metric, device="cpu")
    np.fill_diagonal(distances, 0)
    expected = metrics.silhouette_samples(distances, labels, metric="precomputed")
    assert_allclose(silhouette_samples(X, labels, metric=metric), expected, rtol=0, atol=1e-4)


def nearest_of(X, count):
    return metrics.pairwise_distances_argmin(X.astype(float), X[:count].astype(float))


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(on_gpu, rng, shape, width):
    X = shape(rng, N, width).astype("f4")
    check(X, nearest_of(X, 30))


@pytest.mark.parametrize(
    "sizes", [[256, 256, 1], [513, 2], [300, 212, 16, 16], [1] * 70 + [2] * 60 + [7] * 20]
)
def test_clusters_end_anywhere_in_a_tile(on_gpu, rng, sizes, monkeypatch):
    monkeypatch.setattr(sums, "LARGE_CLUSTER", 250)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    check(rng.normal(size=(len(labels), 6)).astype("f4"), labels)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "correlation", "manhattan"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_metrics(on_gpu, rng, metric, has_zeros):
    X = blobs(rng, N // 2, 9).astype("f4")
    X[:has_zeros] = 0
    check(X, nearest_of(X, 5), metric)


@pytest.mark.parametrize("metric", ["cosine", "correlation"])
def test_float32_rows_that_point_nearly_the_same_way(on_gpu, rng, metric):
    X = blobs(rng, N // 2, 9)
    check((X + 1e5 * np.arange(9)).astype("f4"), nearest_of(X, 5), metric)


@pytest.mark.parametrize("dtype, offset", [("f8", 1e9), ("f2", 0), ("u1", 128), ("i4", 1e8)])
def test_types(on_gpu, rng, dtype, offset):
    X = blobs(rng, N // 2, 9)
    check(((8 * X).clip(-128, 127) + offset).astype(dtype), nearest_of(X, 5))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("prunes", [False, True])
@pytest.mark.parametrize("scales", [(1e-12, 1e-12), (1e16, 1e16), (1e-14, 1e16), (0, 1)])
def test_rows_of_any_size(gpu_device, rng, scales, prunes, metric):
    """The rows come in opposite pairs, so that their middle is near 0."""
    half = blobs(rng, N // 4, 5) / 10
    labels = np.tile(nearest_of(half, 6), 2) + np.repeat([0, 6], len(half))
    X = np.vstack([half, -half]) * np.where(labels % 6 < 4, *scales)[:, None]
    with gpuknn.planning.override(search="screen", prunes=prunes):
        check(X.astype("f4"), labels, metric)


@pytest.mark.parametrize("spread, is_settled", [(0.3, True), (1e-4, False)])
def test_products_settle_all_but_very_tight_clusters(
    gpu_device, rng, monkeypatch, spread, is_settled
):
    measured, batches = [], sums.matrix_batches
    monkeypatch.setattr(sums, "matrix_batches", lambda *job: measured.append(1) or batches(*job))
    labels = rng.integers(4, size=N)
    X = rng.normal(size=(4, 10))[labels] + spread * rng.normal(size=(N, 10))
    with gpuknn.planning.override(search="screen"), gpuknn.config_context(memory_limit=1900 * N):
        check(X.astype("f4"), labels)
    assert is_settled == (not measured)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("shape", ["apart", "tied", "far out", "random"])
def test_a_screen_of_the_clusters_changes_nothing(gpu_device, rng, shape, metric, monkeypatch):
    """Tied clusters are copies of each other, but for less than fp16 can tell."""
    sizes = rng.integers(1, 300, 12 if EMULATED else 70)
    sizes[0] = 800
    labels = np.repeat(np.arange(len(sizes)), sizes)
    X = rng.normal(size=(len(labels), 6)) + 4 * rng.normal(size=(len(sizes), 6))[labels]
    if shape == "tied":
        X = np.vstack([X[800:1000]] * len(sizes))
        labels = np.arange(len(X)) // 200
        X = X * (1 + 2e-4 * rng.normal(size=(len(sizes), 6))[labels])
    elif shape == "far out":
        X[labels % 2 == 0] += 100
    elif shape == "random":
        labels = rng.permutation(labels)
    with gpuknn.planning.override(search="screen", prunes=False):
        plain = silhouette_samples(X, labels, metric=metric)
    monkeypatch.setattr(sums, "max_exact_queries", lambda *_, **__: 768)
    with gpuknn.planning.override(search="screen", prunes=True):
        assert_allclose(silhouette_samples(X, labels, metric=metric), plain, rtol=0, atol=1e-9)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_screen_lasts_while_it_leaves_few_tiles(gpu_device, rng, monkeypatch, is_shuffled):
    labels = np.arange(2560) // 256
    X = rng.normal(size=(len(labels), 3)) + 20 * rng.permutation(10)[labels, None]
    shares, download = [], GpuBackend.to_numpy

    def to_numpy(backend, array):
        found = download(backend, array)
        shares.extend([found.mean()] * (found.dtype == bool))
        return found

    monkeypatch.setattr(GpuBackend, "to_numpy", to_numpy)
    monkeypatch.setattr(sums, "max_exact_queries", lambda *_, **__: 1280)
    with gpuknn.planning.override(search="screen", prunes=True):
        check(X.astype("f4"), np.arange(2560) % 10 if is_shuffled else labels)
    assert shares == [1] if is_shuffled else len(shares) > 1 and max(shares) < 0.55, shares


def test_score_of_a_sample(device, rng):
    X = blobs(rng, 200, 4)
    labels = np.array(list("abcde"))[nearest_of(X, 5)]
    for options in {}, {"sample_size": 50, "random_state": 3}:
        expected = metrics.silhouette_score(X, labels, **options)
        assert silhouette_score(X, labels, **options) == pytest.approx(expected, rel=1e-9)
    assert silhouette_samples(X.astype("f4"), labels).dtype == np.float32


@pytest.mark.parametrize("names", [[-1, 7, 3], [-2, 0, 1], [127, 0, 5], [0, 1, 10**12]])
def test_integer_labels_may_be_any(gpu_device, rng, names):
    X = blobs(rng, 200, 4)
    check(X, np.array(names, "i1" if max(names) < 128 else "i8")[nearest_of(X, 3)])


def test_bad_input(device, rng):
    X = rng.normal(size=(6, 2))
    for labels, message in [
        ([0] * 6, "Number of labels is 1"),
        (range(6), "Number of labels is 6"),
        ([0, 1], "inconsistent numbers of samples"),
        ([0, 1, 0, 1, 0, np.nan], "y contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            silhouette_score(X, labels)
    X[4, 0] = np.inf
    with pytest.raises(ValueError, match=r"infinity.*row 4 of X"):
        silhouette_samples(X, [0, 1] * 3)
