"""The graph index builds a sound graph, in which every row and every cluster can be found."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs

from gpuknn import CAGRAIndex
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.sampling import RowSampler
from gpuknn._engines.graph.knn_graph import knn_graph
from gpuknn._engines.graph.reachability import connect
from tests.helpers.approximate import check_answer, dataset, degrees, make, recall
from tests.helpers.graph_model import check_edges

every_algo = pytest.mark.parametrize("algo", ["brute_force", "ivf_pq", "nn_descent"])


@pytest.fixture(autouse=True)
def no_fallback(device, monkeypatch):
    monkeypatch.setattr(CAGRAIndex, "_falls_back", False)


@pytest.fixture
def backend(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


def fit(X, degree, **params):
    """Build, and check the graph."""
    index = make("CAGRAIndex", **degrees(degree) | {"itopk_size": 32} | params).fit(X)
    assert index.graph_.shape == (len(X), index.graph_degree_) == (len(X), degree)
    check_edges(index.graph_, index.entry_points_)
    return index


def clusters(rng, count, size, n_queries=500):
    """Shuffled rows and held-out queries, in clusters that no neighbour links."""
    centres = rng.normal(size=(count, 12)).astype(np.float32)
    owners = np.append(rng.permutation(count * size) % count, rng.integers(count, size=n_queries))
    rows = centres[owners] + 0.03 * rng.standard_normal((len(owners), 12), np.float32)
    return np.split(rows, [count * size])


@every_algo
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_every_build_algo(rng, algo, metric):
    X, Q = dataset(rng, 2000, 12)
    index = fit(X, 16, metric=metric, build_algo=algo)
    assert (index.build_algo_, index.intermediate_graph_degree_) == (algo, 32)
    check_answer(index.kneighbors(Q), Q, X, 10, metric, min_recall=0.95)


@pytest.mark.small
@every_algo
def test_a_small_build(rng, algo):
    X, Q = dataset(rng, 120, 4, 5)
    check_answer(fit(X, 6, build_algo=algo).kneighbors(Q), Q, X, 10)


@pytest.mark.parametrize(
    "algo, rank, minimum",
    [
        ("brute_force", 16, 1),
        ("ivf_pq", 6, 0.88),
        ("nn_descent", 6, 0.88),
        ("nn_descent", 40, 0.85),
    ],
)
def test_knn_graph_reaches_its_aim(backend, rng, algo, rank, minimum):
    """At the highest rank, the lists alone fall short."""
    X, _ = dataset(rng, 3000, max(24, rank), rank=rank)
    state = np.random.RandomState(0)
    arguments = Metric("euclidean"), 24, algo, RowSampler(len(X), state), state
    neighbors = backend.to_numpy(knn_graph(backend, backend.asarray(X, X.dtype), *arguments))
    check_edges(neighbors, np.arange(len(X)))
    assert recall(neighbors, None, X) >= minimum


@pytest.mark.parametrize("degree, intermediate", [(1, 1), (2, 9), (3, 3), (33, 47)])
def test_odd_degrees(rng, degree, intermediate):
    X, Q = dataset(rng, 500, 3, 20)
    index = fit(X, degree, intermediate_graph_degree=intermediate, n_neighbors=1, itopk_size=200)
    check_answer(index.kneighbors(Q), Q, X, 1, min_recall=0.5)


def test_degree_above_the_intermediate_one_is_an_error(rng):
    index = CAGRAIndex(graph_degree=200)
    with pytest.raises(ValueError, match=r"graph_degree=200 .* intermediate_graph_degree=128"):
        index.fit(dataset(rng, 20, 3)[0])


@pytest.mark.parametrize("algo", ["brute_force", "nn_descent"])
def test_more_clusters_than_even_entries(rng, algo):
    X, Q = clusters(rng, 400, 20)
    index = fit(X, 8, build_algo=algo)
    check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.99)
    assert len(index.entry_points_) < 1.25 * 400, "far more than one entry a cluster"


def test_a_high_target_among_many_clusters_needs_no_long_traversal(rng):
    X, Q = clusters(rng, 300, 20)
    index = fit(X, 8, itopk_size="auto", target_recall=0.99)
    assert index.itopk_size_ <= 40
    check_answer(index.kneighbors(Q), Q, X, 10, min_recall=0.98)


@every_algo
def test_groups_of_copies_larger_than_the_degree(rng, algo):
    points = rng.normal(size=(150, 6)).astype(np.float32)
    X = rng.permutation(points.repeat(30, axis=0))
    distances, indices = fit(X, 12, build_algo=algo).kneighbors(points)
    assert not distances.any()
    assert (X[indices] == points[:, None]).all()


def test_thousands_of_copies_of_one_row(rng):
    X, Q = dataset(rng, 4000, 8)
    X[::2] = X[0]
    index = fit(X, 16, itopk_size=64)
    check_answer(index.kneighbors(Q), Q, X, 10)
    assert not index.set_params(itopk_size=200).kneighbors(X[:1], 200)[0].any()
    assert len(index.entry_points_) < 200


def test_short_rows_are_reachable_under_inner_product(rng):
    X, Q = dataset(rng, 400, 8, 5)
    X *= rng.lognormal(0, 2, (len(X), 1)).astype(np.float32)
    _, indices = fit(X, 8, metric="inner_product").kneighbors(Q, len(X))
    assert recall(indices, Q, X, "inner_product") == 1


@pytest.mark.parametrize("degree", [1, 2, 5])
def test_connect_mends_any_graph_by_its_last_edges(backend, rng, degree):
    """Each row leads to a few nearby lower ones, which leaves paths, trees and closed groups."""
    n, group = 600, 40
    places = np.arange(n) % group
    steps = 1 + np.argsort(rng.random((n, 6)), axis=1)[:, :degree]
    targets = places[:, None] - steps
    before = (np.arange(n) - places)[:, None] + np.where(targets < 0, targets % 7, targets)
    edges = backend.asarray(before.astype(np.int32), np.int32)
    entries = connect(backend, edges, np.array([20]))
    after = backend.to_numpy(edges)
    check_edges(after, entries)
    assert_array_equal(after[:, :-1], before[:, :-1])
    assert 20 in entries and n // group <= len(entries) <= 3 * n // group


def with_outliers(X, factor):
    X[::100] *= factor
    return X


def blobs(width, spread):
    return make_blobs(1500, width, centers=5, cluster_std=spread, random_state=0)[0]


@pytest.mark.parametrize(
    "draw, expected",
    [
        pytest.param(lambda rng: dataset(rng, 1500, 64, rank=20)[0], "int8", id="embeddings"),
        pytest.param(lambda rng: blobs(128, 1), "int8", id="blobs"),
        pytest.param(lambda rng: blobs(32, 0.05), "fp16", id="tight"),
        pytest.param(lambda rng: blobs(32, 1e-8), None, id="tighter"),
        pytest.param(lambda rng: with_outliers(blobs(32, 1), 1e3), "fp16", id="outliers"),
        pytest.param(lambda rng: with_outliers(blobs(32, 1), 1e7), None, id="far-outliers"),
    ],
)
def test_auto_compression_is_the_smallest_that_keeps_the_recall(rng, draw, expected):
    X, Q = np.split(draw(rng), [1450])
    index = fit(X, 16, itopk_size=100)
    assert index.compression_ == expected
    check_answer(index.kneighbors(Q), Q, X, 10)


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("algo", ["brute_force", "nn_descent"])
def test_relatives_do_not_use_up_a_rows_edges(rng, noise, algo):
    X = dataset(rng, 500, 16, rank=10)[0].repeat(6, axis=0)
    X += noise * rng.normal(size=X.shape).astype(np.float32)
    index = make("CAGRAIndex", itopk_size=10, build_algo=algo, **degrees(24)).fit(X)
    check_edges(index.graph_, index.entry_points_)
    groups = np.sort(index.graph_ // 6)
    assert (np.diff(groups) > 0).sum(axis=1).mean() > 12  # Whole groups would make that 4.
    assert (groups == np.arange(len(X))[:, None] // 6).any(axis=1).all()
