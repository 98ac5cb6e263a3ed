"""A graph that rows are inserted into stays sound, and finds its new rows and its old."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.sampling import RowSampler
from gpuknn._engines.graph import Footprint, Recipe, build_graph, insertion
from tests.helpers.approximate import dataset, recall
from tests.helpers.graph_model import check_edges, every_kind, strict_beam

pytestmark = pytest.mark.usefixtures("calibrates_small_k")


@pytest.fixture
def backend(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


class Grown:
    """A graph built over the first ``sizes[0]`` rows, and grown to each later size in turn."""

    def __init__(self, backend, X, sizes, degree=16, metric="euclidean", kind="auto"):
        self.backend, self.X, self.metric, self.kind = backend, X, metric, kind
        self.vectors, self.state = backend.asarray(X, X.dtype), np.random.RandomState(0)
        first, *later = sizes
        recipe = Recipe(degree, min(2 * degree, first - 1), "brute_force", kind)
        footprint = Footprint(X.shape[1], X.dtype, recipe, on_host=False)
        arguments = Metric(metric), footprint, first, RowSampler(first, self.state), self.state
        self.graph, self.parts = build_graph(backend, self.vectors[:first], *arguments)
        for size in later:
            self.grow(size)

    def grow(self, size):
        backend, old = self.backend, self.parts
        before = backend.to_numpy(old.edges).copy()
        self.graph, self.parts = insertion.insert_rows(
            backend, self.graph, old, self.vectors[:size], self.state, self.kind
        )
        assert_array_equal(backend.to_numpy(old.edges), before)
        assert self.parts.edges.shape == (size, before.shape[1])
        if before.size:
            check_edges(backend.to_numpy(self.parts.edges), self.parts.entries)

    def search(self, Q, itopk_size, k=10):
        found = self.graph.search(self.backend.asarray(Q, Q.dtype), k, strict_beam(itopk_size))
        return tuple(map(self.backend.to_numpy, found))

    def recall(self, Q, itopk_size=32, k=10):
        return recall(self.search(Q, itopk_size, k)[1], Q, self.X, self.metric)


def steps(first, last, count):
    return np.rint(np.geomspace(first, last, count + 1)).astype(int).tolist()


@pytest.mark.small
def test_a_small_insertion(backend, rng):
    X, Q = dataset(rng, 130, 4, 5)
    assert Grown(backend, X, [90, 91, 130], degree=6).recall(Q) >= 0.9


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_doubling_keeps_the_recall(backend, rng, metric):
    X, Q = dataset(rng, 3000, 16, 1000, rank=12)
    fresh = Grown(backend, X, [3000], metric=metric).recall(Q, 20)
    loss = 0.02
    for count in (1, 20):
        assert Grown(backend, X, steps(1500, 3000, count), 16, metric).recall(Q, 20) >= fresh - loss


def test_a_large_batch_goes_in_stages(backend, rng, monkeypatch):
    monkeypatch.setattr(insertion, "max_exact_rows", lambda *_: 700)
    X, Q = dataset(rng, 2500, 12, dtype="float64")
    assert Grown(backend, X, [300, 2500]).recall(Q) >= 0.95


@every_kind
def test_a_far_cluster_is_found_with_the_same_kind(backend, rng, kind):
    X, Q = dataset(rng, 1200, 16)
    X[1100:] += 8
    Q[::2] += 8
    grown = Grown(backend, X, [1000], kind=kind)
    first = grown.parts.compression
    grown.grow(1100)
    assert grown.parts.compression is first
    grown.grow(1200)
    assert grown.parts.compression.kind == kind
    assert (grown.parts.compression is first) == (kind in (None, "fp16"))
    assert min(grown.recall(Q[::2], 64), grown.recall(Q[1::2], 64)) >= 0.9


@pytest.mark.parametrize("scale, shift", [(1, 300), (0.01, 0)], ids=["far", "tight"])
def test_auto_compression_grows_for_a_few_rows_that_need_it(backend, rng, scale, shift):
    X, Q = dataset(rng, 1540, 64, 20, rank=20)
    X[1500:], Q = scale * X[1500:] + shift, scale * Q + shift
    grown = Grown(backend, X, [1500])
    assert grown.parts.compression.kind == "int8"
    grown.grow(1540)
    assert grown.parts.compression.kind != "int8"
    assert grown.recall(Q, 64) >= 0.95


@pytest.mark.parametrize("count", [1, 10])
def test_many_small_new_clusters(backend, rng, count):
    centres = rng.normal(size=(200, 12))
    owners = np.append(np.arange(4000) // 20, rng.integers(200, size=500))
    X, Q = np.split((centres[owners] + 0.03 * rng.normal(size=(4500, 12))).astype("f4"), [4000])
    grown = Grown(backend, X, steps(2000, 4000, count), degree=8)
    assert grown.recall(Q) >= 0.97
    assert len(grown.parts.entries) < 1.5 * 200


@pytest.mark.parametrize("count", [1, 10])
def test_copies_of_old_rows(backend, rng, count):
    X, Q = dataset(rng, 2000, 8)
    X[1000:] = X[np.arange(1000) % 25]
    grown = Grown(backend, X, steps(1000, 2000, count))
    assert not grown.search(X[:25], 64, k=30)[0].any()
    assert grown.recall(Q, 64) >= 0.9


@pytest.mark.parametrize("degree", [0, 1, 2, 3])
def test_the_smallest_graphs_grow(backend, rng, degree):
    X, Q = dataset(rng, 60, 3, 20)
    grown = Grown(backend, X, [degree + 1, degree + 2, 20, 60], degree)
    assert grown.recall(Q, 60, k=1) >= 0.5
