"""The spanning tree is a minimum one, by float64 distances between all the pairs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

import gpuknn
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.density import spanning_tree
from gpuknn._engines.density.gpu.forest import Forest
from tests.density.shapes import SHAPES, blobs, clumps
from tests.helpers.routes import EMULATED

N = 300 if EMULATED else 3000


def find(X, metric, min_samples, factor=1.0):
    backend = select_backend("cuda")
    with backend.scope(None):
        rows = backend.asarray(X, X.dtype)
        return np.sort(spanning_tree(backend, rows, Metric(metric), min_samples, factor))


def check(X, metric="euclidean", min_samples=4, factor=1.0):
    edges = find(X, metric, min_samples, factor)
    distances = gpuknn.pairwise_distances(X.astype(float), metric=metric, device="cpu")
    cores = factor * np.sort(distances)[:, min_samples - 1]
    weights = np.maximum(distances, np.maximum.outer(cores, cores))
    ends = edges["from"], edges["to"]
    assert connected_components(coo_array((np.ones(len(X) - 1), ends), weights.shape))[0] == 1
    assert_allclose(edges["weight"], weights[ends], rtol=1e-9, atol=1e-14)
    least = linkage(squareform(weights, checks=False), "single")[:, 2]
    assert_allclose(np.sort(edges["weight"]), least, rtol=1e-9, atol=1e-14)


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(on_gpu, rng, shape, width):
    check(shape(rng, N, width).astype("f4"))


@pytest.mark.small
@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine", "correlation", "manhattan", "hamming"])
def test_metrics(on_gpu, rng, metric):
    X = blobs(rng, N, 5).round(1)
    X[7] = 0
    check(X.astype("f4"), metric)


@pytest.mark.small
@pytest.mark.parametrize("dtype", ["f8", "f2", "u1"])
@pytest.mark.parametrize("width", [3, 40])
def test_types(on_gpu, rng, dtype, width):
    check((8 * blobs(rng, N, width) + 128).clip(0, 255).astype(dtype))


@pytest.mark.small
@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("min_samples, factor", [(1, 1), (40, 1), (5, 0.3), (5, 3)])
def test_core_distances(on_gpu, rng, width, min_samples, factor):
    check(blobs(rng, N, width), min_samples=min_samples, factor=factor)


@pytest.mark.small
@pytest.mark.parametrize("n", [2, 3, 33])
def test_few_rows(on_gpu, rng, n):
    check(rng.normal(size=(n, 2)), min_samples=min(n, 3))


@pytest.mark.small
def test_batches(on_gpu, rng):
    with gpuknn.config_context(memory_limit=(1 if EMULATED else 8) << 20):
        check(clumps(rng, N, 6))


@pytest.mark.small
def test_a_screen_settles_nearly_every_row(gpu_device, rng, monkeypatch):
    asked = dict.fromkeys(["_search_screen", "_search_nearest", "_search_all"], 0)

    def count(name, search):
        def counted(self, queries):
            asked[name] += queries.count
            search(self, queries)

        monkeypatch.setattr(Forest, name, counted)

    for name in asked:
        count(name, getattr(Forest, name))
    with gpuknn.planning.override(search="screen"):
        check(blobs(rng, 2 * N, 16).astype("f4"))
    assert asked["_search_screen"] > N / 2
    assert asked["_search_nearest"] + asked["_search_all"] < asked["_search_screen"] / 10


@pytest.mark.parametrize("width", [3, 20])
def test_ties_fall_the_same_way_each_time(on_gpu, rng, width):
    X = rng.integers(40 if width == 3 else 2, size=(30_000, width)).astype("f4")
    assert_array_equal(find(X, "euclidean", 5), find(X, "euclidean", 5))
