"""`KMeans` finds what scikit-learn finds, and stays exact on data where that does not."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

import gpuknn
from gpuknn import KMeans, NearestNeighbors
from gpuknn._core.device.card import override
from tests.helpers import hostile
from tests.helpers.clusters import assert_same_fit, blobs
from tests.helpers.routes import nearest_routes

DTYPES = ["float32", "float64"]


def assert_like_scikit_learn(X, sample_weight=None, **params):
    model = KMeans(**params).fit(X, sample_weight=sample_weight)
    reference = cluster.KMeans(**params).fit(X, sample_weight=sample_weight)
    tolerance = 1e-4 if X.dtype == np.float32 else 1e-10
    assert_array_equal(model.labels_, reference.labels_, strict=True)
    assert_allclose(model.cluster_centers_, reference.cluster_centers_, atol=tolerance, strict=True)
    assert_allclose(model.inertia_, reference.inertia_, rtol=tolerance)
    assert model.n_iter_ == reference.n_iter_


@pytest.mark.small
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_scikit_learn_from_the_same_start(device, rng, dtype, weighted):
    X = blobs(rng, dtype=dtype)
    weights = rng.choice([0, 0.3, 1, 7], len(X)) if weighted else None
    assert_like_scikit_learn(X, weights, n_clusters=6, init=X[:6], max_iter=6)


@pytest.mark.parametrize(
    "params", [{"tol": 0}, {"tol": 1e-4}, {"tol": 0.05}, {"tol": 1e9}, {"max_iter": 1}], ids=str
)
def test_stops_when_scikit_learn_does(device, rng, params):
    X = blobs(rng, 1500) * 7 + 100
    assert_like_scikit_learn(X, n_clusters=9, init=X[:9], **params)


@pytest.mark.parametrize("n_init", ["auto", 4])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_matches_scikit_learn_from_the_same_seed(device, rng, init, weighted, n_init):
    X = blobs(rng)
    weights = rng.uniform(0.1, 3, len(X)) if weighted else None
    assert_like_scikit_learn(X, weights, n_clusters=5, init=init, n_init=n_init, random_state=3)


@pytest.mark.parametrize("n_clusters", [1, 25, 40])
def test_random_start_is_scikit_learns_when_draws_collide(device, rng, n_clusters):
    X = blobs(rng, 40)
    params = {"n_clusters": n_clusters, "init": "random", "n_init": 1, "random_state": 0}
    assert_array_equal(KMeans(**params).fit(X).labels_, cluster.KMeans(**params).fit(X).labels_)


def test_callable_start_runs_ten_times(device, rng):
    X, seen = blobs(rng), []

    def init(X, n_clusters, random_state):
        seen.append(X)
        return X[random_state.permutation(len(X))[:n_clusters]]

    KMeans(4, init=init).fit(X)
    assert_array_equal(seen, [X] * 10)
    assert_like_scikit_learn(X, n_clusters=4, init=init, random_state=0)


@pytest.mark.small
@pytest.mark.parametrize("max_iter", [1, 4])
@pytest.mark.parametrize("n_empty", [1, 3])
def test_empty_clusters_move_as_in_scikit_learn(device, rng, n_empty, max_iter):
    X = blobs(rng, 200)
    init = X[:6].copy()
    init[1 : 1 + n_empty] += 1000
    weights = rng.uniform(0.5, 2, len(X))
    assert_like_scikit_learn(X, weights, n_clusters=6, init=init, max_iter=max_iter)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_labels_follow_a_centre_that_moved_in_the_last_step(device, rng, metric):
    X = blobs(rng)
    model = KMeans(4, init=X[[0, 0, 0, 1]], max_iter=1, metric=metric).fit(X)
    assert_array_equal(model.labels_, cdist(X, model.cluster_centers_, metric).argmin(axis=1))
    assert len(set(model.labels_)) == 4


def test_empty_cluster_ignores_rows_of_no_weight(device):
    X = np.array([[0.0], [1], [10], [500]])
    model = KMeans(2, init=[[2], [-900]]).fit(X, sample_weight=[1, 1, 1, 0])
    assert_allclose(model.cluster_centers_, [[0.5], [10]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows_end_early_with_a_warning(device, rng, init, dtype, metric):
    X = rng.normal(size=(5, 3)).astype(dtype)[rng.integers(5, size=300)]
    model = KMeans(8, init=init, n_init=1, tol=0, metric=metric, random_state=0)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(5\) .* n_clusters \(8\)"):
        model.fit(X, sample_weight=rng.uniform(0.1, 1, len(X)))
    assert model.n_iter_ < 15
    assert model.inertia_ == pytest.approx(0, abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_cluster_of_weightless_rows_is_not_missing(device):
    X = np.array([[0.0], [5], [9]])
    assert_array_equal(KMeans(3, init=X).fit(X, sample_weight=[1, 0, 1]).labels_, [0, 1, 2])


@pytest.mark.small
@pytest.mark.parametrize("n_rows, n_clusters", [(1, 1), (7, 1), (7, 7)])
def test_smallest_problems(device, rng, n_rows, n_clusters):
    X = rng.normal(size=(n_rows, 1))
    model = KMeans(n_clusters, random_state=0).fit(X)
    expected = X if n_clusters == n_rows else np.full_like(X, X.mean())
    assert_allclose(model.cluster_centers_[model.labels_], expected, rtol=1e-14)


@pytest.mark.parametrize("tol", [0, 0.1])
def test_verbose_prints_what_scikit_learn_prints(device, rng, capsys, tol):
    X, number, outputs = blobs(rng), r"\d+\.\d+(?:e-\d+)?", []
    for kind in (KMeans, cluster.KMeans):
        kind(5, n_init=2, tol=tol, verbose=1, random_state=0).fit(X)
        outputs.append(capsys.readouterr().out)
    assert re.sub(number, "", outputs[0]) == re.sub(number, "", outputs[1])
    assert_allclose(*(np.array(re.findall(number, text), float) for text in outputs), rtol=1e-9)


def large_offset(rng, X):
    return X + 1e-3 / np.finfo(X.dtype).eps


def uneven_features(rng, X):
    return X * np.logspace(-15, 15, X.shape[1])


def outlier(rng, X):
    X[2] = 1e20
    return X


def outlier_that_changes_cluster(rng, X):
    """It starts in an ordinary cluster, whose sums must recover when that empties and refills."""
    X[-1] = 1e20
    return X


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "change",
    [lambda rng, X: X, large_offset, uneven_features, outlier, outlier_that_changes_cluster],
)
def test_centres_are_means_to_working_precision(device, rng, change, dtype):
    X = change(rng, blobs(rng, 300, 7, dtype=dtype)).astype(dtype)
    weights = rng.uniform(0.5, 2, len(X)) if dtype == "float64" else None
    before, model = (
        KMeans(5, init=X[:5], max_iter=n, tol=0).fit(X, sample_weight=weights) for n in (3, 4)
    )
    exact = X.astype(np.longdouble)
    for label, centre in enumerate(model.cluster_centers_):
        members = before.labels_ == label
        shares = None if weights is None else weights[members]
        error = np.abs(centre - np.average(exact[members], axis=0, weights=shares))
        assert (error <= 4 * np.finfo(dtype).eps * np.abs(exact[members]).max(axis=0)).all()
    costs = np.square(exact - model.cluster_centers_[model.labels_]).sum(axis=1)
    inertia = float(costs.sum() if weights is None else weights @ costs)
    assert model.inertia_ == pytest.approx(inertia, rel=1e-5 if dtype == "float32" else 1e-12)


def check_fit_on_every_route(device, X, n_clusters, max_iter, metric="euclidean"):
    first = None
    for name, forced in nearest_routes(device).items():
        with override(**forced):
            model = KMeans(n_clusters, init=X[-n_clusters:], max_iter=max_iter, metric=metric)
            model.set_params(tol=0).fit(X)
        first = first or model
        assert_same_fit(model, first, name)
    search = NearestNeighbors(metric=metric).fit(first.cluster_centers_)
    assert_array_equal(first.labels_, search.predict(X))
    assert_array_equal(first.labels_, first.predict(X))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("case", hostile.CASES)
def test_hostile_fit_is_exact_and_the_same_on_every_route(device, case, metric):
    rng = np.random.default_rng([hostile.CASES.index(case), len(metric)])
    width, n_clusters = rng.choice([2, 7, 16, 33, 130]), rng.choice([2, 31, 33, 257])
    dtype = "float64" if rng.random() < 0.25 else "float32"
    X = np.vstack(hostile.make_data(case, 1500, width, dtype))
    check_fit_on_every_route(device, X, n_clusters, 5, metric)


@pytest.mark.small
@pytest.mark.parametrize("width, metric", [(3, "euclidean"), (20, "euclidean"), (20, "cosine")])
def test_small_fit_is_the_same_on_every_route(device, rng, width, metric):
    check_fit_on_every_route(device, blobs(rng, 300, width, dtype="float32"), 33, 3, metric)


@pytest.mark.gpu
@pytest.mark.parametrize("n_clusters, width", [(255, 3), (1000, 16), (257, 128)])
def test_large_fit_is_the_same_on_every_route(gpu_device, rng, n_clusters, width):
    X = blobs(rng, 100_000, width, 50, "float32")
    check_fit_on_every_route(gpu_device, X, n_clusters, 12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_same_seed_gives_the_same_bits(device, rng, init, dtype):
    X, weights = blobs(rng, 6000, 19, dtype=dtype), rng.random(6000)
    first, second, other = (
        KMeans(40, init=init, n_init=1, max_iter=8, random_state=seed).fit(X, sample_weight=weights)
        for seed in (0, 0, 1)
    )
    assert_same_fit(first, second)
    assert first.inertia_ != other.inertia_


def test_whole_weights_count_as_copies(device, rng):
    X, counts = blobs(rng), rng.integers(0, 4, 400)
    weighted = KMeans(6, init=X[:6], tol=0).fit(X, sample_weight=counts)
    repeated = KMeans(6, init=X[:6], tol=0).fit(X.repeat(counts, axis=0))
    assert_array_equal(weighted.labels_.repeat(counts), repeated.labels_)
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-13)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_, rel=1e-12)


@pytest.mark.parametrize("weight", [1e-30, 2.5, 1e30])
def test_common_weight_scales_only_the_inertia(device, rng, weight):
    X = blobs(rng, dtype="float32")
    plain, scaled = (KMeans(6, init=X[:6]).fit(X, sample_weight=w) for w in (None, weight))
    assert_allclose(scaled.cluster_centers_, plain.cluster_centers_, atol=1e-6)
    assert scaled.inertia_ / weight == pytest.approx(plain.inertia_, rel=1e-6)


def test_queries_in_batches(device, rng):
    X, weights = blobs(rng, 9000, 30, dtype="float32"), rng.random(9000)
    weights[:4000] = 0
    model = KMeans(6, init=X[:6], max_iter=3).fit(X, sample_weight=weights)
    with gpuknn.config_context(memory_limit=1 << 20):
        assert_array_equal(model.predict(X), model.labels_, strict=True)
        assert model.score(X, sample_weight=weights) == pytest.approx(-model.inertia_, rel=1e-6)


@pytest.mark.parametrize("precision", ["3xtf32", "tf32"])
def test_lower_precision_is_about_as_good(device, rng, precision):
    X = blobs(rng, 3000, 40, dtype="float32")
    exact, model = (KMeans(50, init=X[:50], precision=p).fit(X) for p in ("exact", precision))
    assert model.inertia_ == pytest.approx(exact.inertia_, rel=0.01)
    assert_array_equal(model.labels_, model.predict(X))


@pytest.mark.small
@pytest.mark.parametrize("dtype", DTYPES)
def test_spherical_steps_average_directions(device, rng, dtype):
    X = (blobs(rng, 300) * 10 ** rng.uniform(-3, 3, (300, 1))).astype(dtype)
    weights, units = rng.uniform(0.5, 2, len(X)), normalize(X.astype(np.float64))
    model = KMeans(4, init=X[:4], max_iter=3, tol=0, metric="cosine").fit(X, sample_weight=weights)
    centres = units[:4]
    for _ in range(3):
        labels = (units @ centres.T).argmax(axis=1)
        centres = normalize((np.eye(4)[labels].T * weights) @ units)
    distances = cdist(X, centres, "cosine")
    assert_allclose(model.cluster_centers_, centres, atol=1e-6)
    assert_array_equal(model.labels_, distances.argmin(axis=1))
    assert_allclose(model.transform(X), distances, atol=1e-5)
    assert model.inertia_ == pytest.approx(weights @ distances.min(axis=1), rel=1e-5)
    assert model.score(X, sample_weight=weights) == pytest.approx(-model.inertia_)


def test_spherical_fit_ignores_the_lengths_of_rows(device, rng):
    X = blobs(rng, 1500)
    stretched = X * 2.0 ** rng.integers(0, 40, (len(X), 1))
    plain, model = (KMeans(9, metric="cosine", random_state=0).fit(A) for A in (X, stretched))
    assert model.n_iter_ == plain.n_iter_ > 2
    assert_array_equal(model.labels_, plain.labels_)


def test_spherical_centre_never_moves_to_a_zero_row(device, rng):
    X = rng.random((200, 4))
    X[::3] = 0
    model = KMeans(5, init=X[[1, 1, 1, 0, 2]], metric="cosine").fit(X)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    assert len(set(model.labels_)) == 5
