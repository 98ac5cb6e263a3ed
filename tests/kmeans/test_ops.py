"""The k-means operations, against float64 NumPy on every backend."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from gpuknn._core.base.types import BadValueError, Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.exact.ops import knn, prepare_index
from gpuknn._engines.kmeans.ops import make_partition, nearest_centres
from tests.helpers import hostile
from tests.helpers.hostile import DTYPES
from tests.helpers.oracle import TOLERANCE, assert_same_bits, check_neighbors

small = pytest.mark.small

METRICS = ["euclidean", "cosine"]

# Each value of each parameter meets each value of the others.
VARIANTS = [
    pytest.param("euclidean", "float32", False, marks=small),
    pytest.param("euclidean", "float64", True, marks=small),
    pytest.param("cosine", "float32", True, marks=small),
    ("cosine", "float64", False),
]
every_variant = pytest.mark.parametrize("metric, dtype, weighted", VARIANTS)


@pytest.fixture
def backend(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


def partition_of(backend, X, weights=None, metric="euclidean"):
    return make_partition(backend, backend.asarray(X, X.dtype), weights, Metric(metric), "exact")


def labels_of(backend, partition):
    return backend.to_numpy(partition.labels())


def sample(rng, n, width, dtype, weighted):
    """Rows, and weights of which some are zero."""
    X = (rng.normal(size=(n, width)) + rng.integers(3, size=(n, 1))).astype(dtype)
    return X, rng.uniform(0.1, 3, n) * (rng.random(n) < 0.9) if weighted else None


def points(X, metric):
    X = X.astype(np.float64)
    return normalize(X) if metric == "cosine" else X


def costs(X, centres, metric):
    squares = cdist(points(X, metric), points(centres, metric), "sqeuclidean")
    return squares / 2 if metric == "cosine" else squares


def cluster_sums(values, labels, n_clusters):
    """Correctly rounded, however the terms cancel."""
    return np.array([[math.fsum(x) for x in values[labels == i].T] for i in range(n_clusters)])


def check_labels(backend, partition, X, metric):
    """Assert that the labels are those of a search, and that they and the distances are exact."""
    centres, labels = partition.centres(), labels_of(backend, partition)
    assert (centres.dtype, labels.dtype) == (X.dtype, np.int32)
    index = prepare_index(backend, backend.asarray(centres, X.dtype), Metric(metric))
    _, expected = knn(backend, index, backend.asarray(X, X.dtype), 1, "exact")
    assert_array_equal(labels, backend.to_numpy(expected)[:, 0])
    distances = backend.to_numpy(partition.distances())
    check_neighbors((distances[:, None], labels[:, None].astype(np.int64)), X, centres, 1, metric)


def check_sums(backend, partition, X, weights, metric):
    """Assert that each sum is accurate beside the sizes of its own terms."""
    labels, n_clusters = labels_of(backend, partition), len(partition.centres())
    weights = np.ones(len(X)) if weights is None else weights
    expected = np.bincount(labels, weights, n_clusters)
    assert_allclose(partition.weights(), expected, rtol=1e-12, strict=True)
    terms = weights[:, None] * points(X, metric)
    sums = partition.sums()
    assert (sums.shape, sums.dtype) == ((n_clusters, X.shape[1]), np.float64)
    errors = np.abs(sums - cluster_sums(terms, labels, n_clusters))
    assert (errors <= TOLERANCE[X.dtype] * cluster_sums(np.abs(terms), labels, n_clusters)).all()


def check_nearest(backend, X, Y, metric):
    on_device = backend.asarray(X, X.dtype), backend.asarray(Y, Y.dtype)
    result = [
        backend.to_numpy(a) for a in nearest_centres(backend, *on_device, Metric(metric), "exact")
    ]
    index = prepare_index(backend, on_device[1], Metric(metric))
    expected = [backend.to_numpy(a) for a in knn(backend, index, on_device[0], 1, "exact")]
    assert_same_bits(result, [column[:, 0] for column in expected], f"{metric}, {X.dtype}")
    check_neighbors(expected, X, Y, 1, metric)


@pytest.mark.parametrize("case", hostile.CASES)
def test_nearest_is_exact_on_hostile_data(backend, case):
    for dtype in DTYPES:
        for n_centres, width in [(7, 3), (200, 40)]:
            data = case(np.random.default_rng(0), 500 + n_centres, width, dtype).astype(dtype)
            for metric in ["euclidean", "sqeuclidean", "cosine"]:
                check_nearest(backend, data[:500], data[500:], metric)


@pytest.mark.parametrize("case", hostile.CASES)
def test_labels_are_exact_on_hostile_data(backend, case):
    for dtype in DTYPES:
        for n_centres, width in [(9, 24), (150, 4)]:
            X = case(np.random.default_rng(1), 600, width, dtype).astype(dtype)
            for metric in METRICS:
                partition = partition_of(backend, X, metric=metric)
                partition.place(X[:: len(X) // n_centres])
                check_labels(backend, partition, X, metric)
                partition.step()
                check_labels(backend, partition, X, metric)


@pytest.mark.parametrize(
    "n_rows, n_centres, width",
    [
        pytest.param(1, 1, 1, marks=small),
        pytest.param(70, 5, 3, marks=small),
        pytest.param(40, 33, 17, marks=small),
        (40_000, 3, 2),
        (3000, 128, 64),
        (3000, 129, 16),
        (900, 10, 769),
        (300, 9000, 8),
    ],
)
def test_nearest_at_any_shape(backend, rng, n_rows, n_centres, width):
    X, Y = (rng.random((n, width), np.float32) for n in (n_rows, n_centres))
    check_nearest(backend, X, Y, "euclidean")


@pytest.mark.parametrize("metric", ["inner_product", "correlation", "manhattan"])
def test_nearest_under_other_metrics(backend, rng, metric):
    check_nearest(backend, rng.normal(size=(90, 6)), rng.normal(size=(11, 6)), metric)


@small
@pytest.mark.parametrize("value, kind", [(np.nan, "nan"), (-np.inf, "infinity")])
def test_values_must_be_finite(backend, rng, value, kind):
    good = rng.random((20, 3), np.float32)
    bad = good.copy()
    bad[13, 1] = value
    with pytest.raises(BadValueError, match=kind):
        partition_of(backend, bad)
    for X, Y in [(good, bad), (bad, good)]:
        with pytest.raises(BadValueError, match=kind):
            check_nearest(backend, X, Y, "euclidean")


@small
@pytest.mark.parametrize("dtype", DTYPES)
def test_take(backend, rng, dtype):
    X, rows = rng.random((30, 5), dtype), np.array([29, 0, 7, 7])
    taken = backend.take(backend.asarray(X, dtype), rows)
    assert_array_equal(backend.to_numpy(taken), X[rows], strict=True)


@every_variant
def test_step_moves_centres_to_their_means(backend, rng, metric, dtype, weighted):
    X, weights = sample(rng, 120, 5, dtype, weighted)
    partition = partition_of(backend, X, weights, metric)
    partition.place(X[:4])
    assert_array_equal(partition.centres(), X[:4], strict=True)
    w, seen = np.ones(len(X)) if weights is None else weights, -1
    for _ in range(3):
        before, labels = partition.centres(), labels_of(backend, partition)
        means = np.array([np.average(points(X, metric), 0, w * (labels == i)) for i in range(4)])
        step = partition.step()
        after, tolerance = partition.centres(), TOLERANCE[X.dtype]
        assert_allclose(after, points(means, metric), rtol=tolerance, atol=tolerance)
        assert (step.changed, step.n_empty) == (np.count_nonzero(labels != seen), 0)
        assert step.shift == pytest.approx(np.square(after - before).sum(), rel=1e-5)
        seen = labels
    check_labels(backend, partition, X, metric)
    check_sums(backend, partition, X, weights, metric)
    inertia = w @ costs(X, partition.centres(), metric).min(axis=1)
    assert partition.inertia() == pytest.approx(inertia, rel=TOLERANCE[X.dtype])


@small
def test_changed_counts_against_the_step_before(backend):
    X = np.array([[0], [1], [2], [10], [11], [12]], np.float32)
    partition = partition_of(backend, X)
    partition.place(X[[0, 3]])
    assert partition.step() == (6, 2, 0)
    assert partition.step() == (0, 0, 0)
    partition.place(X[[3, 0]])
    partition.place(X[[0, 3]])
    assert partition.step().changed == 0
    partition.place(X[[0, 2]])
    assert partition.step().changed == 1
    partition.place(X[[0, 3, 5]])
    assert partition.step().changed == 6


@small
@pytest.mark.parametrize("third", [0, 50, 100], ids=["a copy", "weightless", "unused"])
def test_empty_cluster_stops_the_step(backend, third):
    X = np.array([[0], [1], [10], [11], [50]], np.float32)
    centres = np.array([[0], [10], [third]], np.float32)
    partition = partition_of(backend, X, np.array([1.0, 2, 3, 4, 0]))
    partition.place(centres)
    labels = labels_of(backend, partition)
    assert partition.step() == (5, 0, 1)
    assert partition.step() == (0, 0, 1)
    assert_array_equal(partition.centres(), centres)
    assert_array_equal(labels_of(backend, partition), labels)
    assert_array_equal(partition.weights(), [3, 7, 0])
    assert_array_equal(partition.sums(), [[2], [74], [0]])


@small
def test_results_are_the_callers_to_change(backend, rng):
    X, _ = sample(rng, 40, 3, "float32", weighted=False)
    centres, partition = X[:3].copy(), partition_of(backend, X)
    partition.place(centres)
    centres[:] = 0
    for getter in (partition.centres, partition.weights, partition.sums):
        getter()[:] = 0
    backend.to_numpy(partition.labels())[:] = 0
    assert_array_equal(partition.centres(), X[:3])
    check_labels(backend, partition, X, "euclidean")
    check_sums(backend, partition, X, None, "euclidean")


@small
def test_zero_rows_and_means_under_cosine(backend):
    X = np.array([[0, 3], [0, -5], [0, 0], [4, 0]], np.float32)
    partition = partition_of(backend, X, metric="cosine")
    partition.place(np.array([[-1, 0], [1, 0]], np.float32))
    assert_array_equal(partition.weights(), [3, 1])
    assert_array_equal(partition.sums(), [[0, 0], [1, 0]])
    assert partition.step() == (4, 1, 0)
    assert_array_equal(partition.centres(), [[0, 0], [1, 0]])
    assert_array_equal(labels_of(backend, partition), [0, 0, 0, 1])
    assert partition.inertia() == 3


@pytest.mark.parametrize("metric, dtype, weighted", [getattr(v, "values", v) for v in VARIANTS])
@pytest.mark.parametrize("n_rows, width, n_centres", [(20_000, 3, 12), (3000, 70, 140)])
def test_many_steps_stay_accurate_and_repeat(
    backend, rng, n_rows, width, n_centres, metric, dtype, weighted
):
    X, weights = sample(rng, n_rows, width, dtype, weighted)
    start = X[:n_centres] if weights is None else X[weights > 0][:n_centres]
    runs = []
    for _ in range(2):
        partition = partition_of(backend, X, weights, metric)
        partition.place(start)
        runs.append(([partition.step() for _ in range(25)], partition.sums().tobytes()))
    assert runs[0] == runs[1]
    assert not any(step.n_empty for step in runs[0][0])
    check_labels(backend, partition, X, metric)
    check_sums(backend, partition, X, weights, metric)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        hostile.large_offset,
        hostile.uneven_features,
        hostile.tight_distant_clusters,
        hostile.huge_scale,
        hostile.tiny_scale,
    ],
)
def test_sums_are_accurate_at_any_offset_and_scale(backend, rng, case, dtype):
    X = case(rng, 5000, 6, dtype).astype(dtype)
    partition = partition_of(backend, X)
    partition.place(X[:5])
    for _ in range(8):
        partition.step()
    check_sums(backend, partition, X, None, "euclidean")


@pytest.mark.parametrize("dtype", DTYPES)
def test_means_at_a_large_offset_lose_nothing(backend, rng, dtype):
    X = hostile.large_offset(rng, 50_000, 3, dtype).astype(dtype)
    partition = partition_of(backend, X)
    partition.place(X[:1])
    partition.step()
    mean = X[0] + (X - X[0]).mean(axis=0, dtype=np.float64)
    assert_allclose(partition.centres()[0], mean, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_outlier_leaves_no_trace_in_the_cluster_that_it_left(backend, rng, dtype):
    X = rng.normal(size=(200, 3)).astype(dtype)
    X[50] = 1e5 / hostile.FINE[dtype]
    partition = partition_of(backend, X)
    for centres in (X[[0, 1]], X[[0, 50]], X[[50, 0]]):
        partition.place(centres)
        check_sums(backend, partition, X, None, "euclidean")


@every_variant
def test_variance_ignores_the_weights(backend, rng, metric, dtype, weighted):
    X, weights = sample(rng, 150, 7, dtype, weighted)
    expected = points(X, metric).var(axis=0).mean()
    assert partition_of(backend, X, weights, metric).variance == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_variance_at_a_large_offset(backend, rng, dtype):
    X = hostile.large_offset(rng, 30_000, 11, dtype).astype(dtype)
    expected = (X - X[0]).var(axis=0, dtype=np.float64).mean()
    assert partition_of(backend, X).variance == pytest.approx(expected, rel=1e-6)


def check_seeding(backend, rng, X, weights, metric, n_choices, tolerance):
    """Follow k-means++ in float64, allowing near ties to fall either way."""
    seeding = partition_of(backend, X, weights, metric).seeding(3)
    w = np.ones(len(X)) if weights is None else weights
    current = costs(X, X[[3]], metric)[:, 0]
    fractions = rng.random((n_choices, 4))
    for some, row in zip(fractions, seeding.choose_each(fractions), strict=True):
        running = np.cumsum(w * current) / (w @ current)
        first, last = (
            running.searchsorted(some + slack).clip(max=len(X) - 1)
            for slack in (-tolerance, tolerance)
        )
        assert ((first <= row) & (row <= last)).any() and w[row] * current[row] > 0
        lowered = np.minimum(current[:, None], costs(X, X[[row, *first[first == last]]], metric))
        assert w @ lowered[:, 0] <= (w @ lowered).min() * (1 + tolerance)
        current = lowered[:, 0]


@every_variant
def test_seeding(backend, rng, metric, dtype, weighted):
    X, weights = sample(rng, 100, 6, dtype, weighted)
    check_seeding(backend, rng, X, weights, metric, n_choices=3, tolerance=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case, n_rows, width",
    [
        (hostile.ordinary, 40_000, 3),
        (hostile.ordinary, 3000, 300),
        (hostile.large_offset, 2000, 20),
        (hostile.tight_distant_clusters, 2000, 20),
        (hostile.small_but_squarable, 2000, 5),
        (hostile.large_but_squarable, 2000, 5),
    ],
)
def test_seeding_on_large_and_hostile_data(backend, rng, case, n_rows, width, dtype):
    X = case(rng, n_rows, width, dtype).astype(dtype)
    check_seeding(backend, rng, X, None, "euclidean", n_choices=12, tolerance=1e-5)


@small
def test_draw_takes_the_first_row_that_reaches_the_fraction(backend):
    X = np.array([[0], [1], [0], [-1], [2], [3]], np.float32)
    partition = partition_of(backend, X, np.array([1.0, 2, 1, 2, 1, 0]))
    for fraction, row in {0.01: 1, 0.25: 1, 0.26: 3, 0.5: 3, 0.51: 4, 1.0: 4}.items():
        assert partition.seeding(0).choose_each(np.array([[fraction]])) == [row]


@small
@pytest.mark.parametrize("fractions, row", [([0.2, 0.9, 0.3], 1), ([0.9, 0.2], 2)])
def test_choose_takes_the_first_of_equals(backend, fractions, row):
    seeding = partition_of(backend, np.array([[0], [-2], [2]], np.float32)).seeding(0)
    assert seeding.choose_each(np.array([fractions])) == [row]


@small
def test_seeding_goes_on_when_no_cost_is_left(backend):
    seeding = partition_of(backend, np.ones((5, 2), np.float32)).seeding(2)
    assert_array_equal(seeding.choose_each(np.array([[0.3, 0.8], [0.5, 0.1]])), [0, 0])
