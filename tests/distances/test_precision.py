"""Which precision runs, and that each one is the computation that it is said to be."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpuknn import NearestNeighbors, config_context, pairwise_distances
from gpuknn._core.base.config import resolve_precision
from gpuknn._core.device.card import override
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.distances.ops import pairwise
from gpuknn._engines.exact.ops import knn
from tests.helpers.data import normal
from tests.helpers.hostile import make_data, tight_distant_clusters
from tests.helpers.oracle import PRODUCT_METRICS, assert_same_bits, check_matrix, check_neighbors

LOWER = ["3xtf32", "tf32"]
PRECISIONS = ["exact", *LOWER]


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)


@pytest.fixture
def received(monkeypatch):
    """The precision of each call that reaches the CPU backend."""
    precisions = []

    def spy_on(method):
        def spy(self, *args):
            precisions.append(args[3])
            return method(self, *args)

        return spy

    for each in knn.implementations, pairwise.implementations:
        monkeypatch.setitem(each, CpuBackend, spy_on(each[CpuBackend]))
    return precisions


@pytest.mark.parametrize(
    "environment, argument, configured, expected",
    [
        (None, None, None, "exact"),
        (None, None, "tf32", "tf32"),
        (None, "3xtf32", None, "3xtf32"),
        (None, "3xtf32", "tf32", "3xtf32"),
        (None, "exact", "tf32", "exact"),
        ("0", "tf32", None, "exact"),
        ("0", "3xtf32", "tf32", "exact"),
        ("0", None, "tf32", "exact"),
        ("1", None, None, "exact"),
        ("1", "tf32", None, "tf32"),
    ],
)
def test_order_of_precedence(monkeypatch, received, environment, argument, configured, expected):
    """The estimator is fitted first: the precision is that of the moment of the query."""
    X = np.eye(6)
    model = NearestNeighbors(precision=argument, device="cpu").fit(X)
    if environment is not None:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", environment)
    with config_context(precision=configured):
        assert resolve_precision(argument) == expected
        pairwise_distances(X, precision=argument, device="cpu")
        model.kneighbors(X)
    assert received == [expected, expected]


@pytest.mark.parametrize("precision", LOWER)
def test_cpu_is_always_exact(precision):
    Q, X = make_data(tight_distant_clusters, 300, 24, "float32")
    check_matrix(pairwise_distances(Q, X, precision=precision, device="cpu"), Q, X)
    model = NearestNeighbors(precision=precision, device="cpu").fit(X)
    check_neighbors(model.kneighbors(Q), Q, X, 5)


def largest_error(Q, X, metric, precision):
    """Relative to the distance, or to the product of the norms."""
    distances = pairwise_distances(Q, X, metric, precision=precision)
    Q, X = Q.astype(np.float64), X.astype(np.float64)
    if metric == "inner_product":
        true, scale = -Q @ X.T, np.outer(*(np.linalg.norm(A, axis=1) for A in (Q, X)))
    else:
        true = cdist(Q, X, metric)
        scale = true if metric.endswith("euclidean") else 1
    return (np.abs(distances - true) / scale).max()


def search(Q, X, precision, metric="euclidean"):
    model = NearestNeighbors(n_neighbors=10, metric=metric, precision=precision)
    return model.fit(X).kneighbors(Q)


def recall(found, exact):
    return (found[1][:, :, None] == exact[1][:, None, :]).any(axis=2).mean()


@pytest.mark.small
class TestTensorCores:
    @pytest.fixture(autouse=True)
    def forced(self, gpu_device):
        with override(search="screen"):
            yield

    @pytest.mark.parametrize("metric", PRODUCT_METRICS)
    def test_errors_on_gaussian_data(self, rng, metric):
        Q, X = normal(rng, 30, 64), normal(rng, 90, 64)
        assert largest_error(Q, X, metric, "exact") < 2e-6
        assert largest_error(Q, X, metric, "3xtf32") < 2e-6
        assert 1e-6 < largest_error(Q, X, metric, "tf32") < 2e-3

    @pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
    def test_only_exact_repairs_near_pairs(self, rng, metric):
        X = normal(rng, 60, 64)
        Q = X[:30] + 1e-5 * normal(rng, 30, 64)
        assert largest_error(Q, X, metric, "exact") < 1e-5
        for precision in LOWER:
            assert largest_error(Q, X, metric, precision) > 1e-2

    @pytest.mark.parametrize("precision", PRECISIONS)
    @pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "correlation"])
    def test_diagonal_is_exact_and_nothing_is_negative(self, rng, metric, precision):
        X = np.tile(normal(rng, 25, 40), (2, 1)) + 1e-6 * normal(rng, 50, 40)
        X[7] = 0
        distances = pairwise_distances(X, metric=metric, precision=precision)
        undirected = (np.arange(len(X)) == 7) & (metric in ("cosine", "correlation"))
        assert_array_equal(distances.diagonal(), undirected)
        assert (distances >= 0).all()

    def test_diagonal_is_exact_in_every_tile_of_a_host_result(self, rng):
        with config_context(memory_limit=1 << 20):
            distances = pairwise_distances(normal(rng, 420, 8), precision="tf32")
        assert_array_equal(distances == 0, np.eye(420, dtype=bool))

    @pytest.mark.parametrize(
        "metric, dtype", [("euclidean", "float64"), ("cosine", "float64"), ("manhattan", "float32")]
    )
    def test_float64_and_other_metrics_ignore_the_setting(self, rng, metric, dtype):
        X = normal(rng, 40, 32, dtype)
        exact = pairwise_distances(X, metric=metric)
        for precision in LOWER:
            assert_array_equal(pairwise_distances(X, metric=metric, precision=precision), exact)

    def test_configuration_and_environment_reach_the_kernels(self, monkeypatch, rng):
        X = normal(rng, 40, 32)
        exact, rough = pairwise_distances(X), pairwise_distances(X, precision="tf32")
        assert (exact != rough).any()
        with config_context(precision="tf32"):
            assert_array_equal(pairwise_distances(X), rough)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert_array_equal(pairwise_distances(X, precision="tf32"), exact)

    @pytest.mark.parametrize("metric", ["euclidean", "cosine"])
    def test_tf32_finds_nearly_all_neighbours_of_gaussian_data(self, rng, metric):
        Q, X = normal(rng, 60, 32), normal(rng, 700, 32)
        assert recall(search(Q, X, "tf32", metric), search(Q, X, "exact", metric)) >= 0.99

    def test_tf32_misses_neighbours_in_tight_clusters_but_gives_true_distances(self):
        Q, X = make_data(tight_distant_clusters, 700, 24, "float32")
        distances, indices = found = search(Q, X, "tf32")
        assert recall(found, search(Q, X, "exact")) < 0.9
        assert_allclose(distances, np.take_along_axis(cdist(Q, X), indices, axis=1), rtol=1e-5)
        assert (np.diff(distances, axis=1) >= 0).all()
        assert (np.diff(np.sort(indices, axis=1), axis=1) > 0).all()

    def test_3xtf32_searches_exactly(self):
        Q, X = make_data(tight_distant_clusters, 700, 24, "float32")
        assert_same_bits(search(Q, X, "3xtf32"), search(Q, X, "exact"))
