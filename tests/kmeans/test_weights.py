"""A row of weight 0 sways nothing, nor does the scale of the weights, and means do not stall."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster

import gpuknn
from gpuknn import KMeans, MiniBatchKMeans, kmeans_plusplus
from gpuknn.cluster import _inputs


def in_batches(model, X, weights):
    for batch in np.array_split(np.arange(X.shape[0]), 4):
        model.partial_fit(X[batch], sample_weight=weights[batch])
    return model


def fit(model, X, weights):
    return model.fit(X, sample_weight=weights)


FITS = {
    "k-means++": (KMeans, {}, fit),
    "random": (KMeans, {"init": "random", "n_init": 2}, fit),
    "function": (KMeans, {"init": lambda X, k, random_state: X[:k], "n_init": 1}, fit),
    "balanced": (KMeans, {"balanced": True}, fit),
    "cosine": (KMeans, {"metric": "cosine"}, fit),
    "mini-batches": (MiniBatchKMeans, {"batch_size": 50, "tol": 1e-3, "max_iter": 3}, fit),
    "no labels": (MiniBatchKMeans, {"compute_labels": False, "max_iter": 3}, fit),
    "partial_fit": (MiniBatchKMeans, {"reassignment_ratio": 0.6}, in_batches),
}
SPARSE = ["k-means++", "random", "mini-batches", "partial_fit"]


def fitted(name, X, weights):
    kind, parameters, run = FITS[name]
    return run(kind(6, random_state=0, **parameters), X, weights)


def with_weightless_rows(rng, dtype, far):
    """Every other row, from the first, has no weight."""
    X, weights = rng.normal(size=(400, 2)).astype(dtype), rng.random(400) + 0.5
    X[::2], weights[::2] = far * rng.random((200, 2)), 0
    return X, weights


def assert_weightless_rows_sway_nothing(name, X, weights):
    model, true = fitted(name, X, weights), fitted(name, X[1::2], weights[1::2])
    assert_array_equal(model.cluster_centers_, true.cluster_centers_, strict=True)
    assert model.inertia_ == true.inertia_
    assert getattr(model, "n_iter_", None) == getattr(true, "n_iter_", None)
    if name != "no labels":
        assert_array_equal(model.labels_, model.predict(X[300:] if name == "partial_fit" else X))


def assert_scale_is_immaterial(name, X, weights, exponent):
    model, true = fitted(name, X, np.ldexp(weights, exponent)), fitted(name, X, weights)
    assert_allclose(model.cluster_centers_, true.cluster_centers_, atol=1e-6)
    with np.errstate(over="ignore"):
        assert_allclose(model.inertia_, np.ldexp(true.inertia_, exponent), rtol=1e-3)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("dtype, far", [(np.float32, 1e30), (np.float64, 99999)])
def test_weightless_rows_sway_nothing(device, rng, name, dtype, far):
    assert_weightless_rows_sway_nothing(name, *with_weightless_rows(rng, dtype, far))


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("exponent", [1021, 200, -1070])
def test_the_scale_of_the_weights_is_immaterial(device, rng, name, exponent):
    X, weights = rng.normal(size=(200, 2)).astype(np.float32), rng.integers(1, 5, 200) * 1.0
    assert_scale_is_immaterial(name, X, weights, exponent)


@pytest.mark.parametrize("name", SPARSE)
def test_the_same_holds_for_sparse_rows(rng, name):
    X, weights = with_weightless_rows(rng, np.float32, 99999)
    assert_weightless_rows_sway_nothing(name, sp.csr_matrix(X), weights)
    for exponent in (1021, 200, -200):
        assert_scale_is_immaterial(name, sp.csr_matrix(X), weights, exponent)


@pytest.mark.parametrize("weight", [0, 1e-30])
def test_far_light_rows_do_not_end_k_means_early(device, rng, weight):
    X = rng.normal(size=(2000, 2))
    padded, weights = np.vstack([X, np.full((5, 2), 99999.0)]), np.r_[np.ones(2000), [weight] * 5]
    model = KMeans(8, init=X[:8]).fit(padded, sample_weight=weights)
    true = cluster.KMeans(8, init=X[:8]).fit(X)
    assert (model.inertia_, model.n_iter_) == (pytest.approx(true.inertia_), true.n_iter_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_heavy_rows_end_a_run_as_their_copies_do(device, rng, metric):
    X = rng.normal(size=(300, 3)) + 2
    counts = np.where(np.abs(X - 2).max(axis=1) < 0.7, 60, 1)
    for tol in (0.3, 0.1, 0.03, 0.01):
        model = KMeans(8, init=X[:8], tol=tol, metric=metric)
        assert model.fit(X.repeat(counts, 0)).n_iter_ == fit(model, X, counts).n_iter_


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_seeds_have_weight(rng, form):
    X, weights = with_weightless_rows(rng, np.float64, 1e200)
    true = kmeans_plusplus(form(X[1::2]), 9, sample_weight=weights[1::2], random_state=0)[1]
    for scale in (1, 2.0**1022, 2.0**-1000):
        centres, rows = kmeans_plusplus(form(X), 9, sample_weight=weights * scale, random_state=0)
        assert_array_equal(rows, 2 * true + 1)
        assert_array_equal(centres, X[rows])


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
def test_with_too_few_weighted_rows_the_centres_repeat_them(device, rng, kind):
    X, weights = rng.normal(size=(30, 2)), np.isin(np.arange(30), [4, 20]) * 1.0
    centres = fit(kind(5, random_state=0), X, weights).cluster_centers_
    assert_allclose(np.unique(centres.round(9), axis=0), np.unique(X[[4, 20]], axis=0), atol=1e-8)
    assert set(kmeans_plusplus(X, 5, sample_weight=weights, random_state=0)[1]) == {4, 20}


def test_weightless_rows_are_still_checked(device):
    X = [[np.nan], [0.0], [1.0]]
    with pytest.raises(ValueError, match="NaN"):
        kmeans_plusplus(X, 2, sample_weight=[0, 1, 1])
    with pytest.raises(ValueError, match="NaN"):
        MiniBatchKMeans(2, compute_labels=False).fit(X, sample_weight=[0, 1, 1])


def test_weighted_rows_that_do_not_fit_in_memory_go_to_a_file(device, rng, monkeypatch):
    X, weights = with_weightless_rows(rng, np.float32, 99999)
    true = fitted("k-means++", X, weights).cluster_centers_
    monkeypatch.setattr(_inputs, "available_bytes", lambda: 100)
    assert_array_equal(fitted("k-means++", np.asfortranarray(X), weights).cluster_centers_, true)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_batches_of_unlike_scales_count_by_their_weights(form):
    model = MiniBatchKMeans(1)
    for value, weight in [(9, 1e-320), (8, None), (1, 1e307), (2, 8e307), (3, 1.7e308), (7, 1)]:
        model.partial_fit(form(np.full((4, 1), float(value))), sample_weight=weight)
    assert_allclose(model.cluster_centers_, [[(1 + 2 * 8 + 3 * 17) / 26]])


def drifting(rng, n_later):
    """Each later batch moves the mean by less than half of float32's step at 10,000."""
    first = (10_000 + rng.normal(size=(100_000, 2))).astype(np.float32)
    return first, (10_001 + rng.normal(size=(n_later, 20, 2))).astype(np.float32)


def assert_keeps_the_mean(rng, form, reopen):
    first, later = drifting(rng, 60)
    model = MiniBatchKMeans(1, random_state=0).partial_fit(form(first))
    for batch in later:
        model = reopen(model).partial_fit(form(batch))
    true = np.vstack([first, *later]).mean(axis=0, dtype=np.float64)
    assert model.cluster_centers_.dtype == np.float32
    assert_allclose(model.cluster_centers_[0], true, rtol=0, atol=0.001)


def test_partial_fit_keeps_the_running_mean_through_files(device, rng, tmp_path):
    def reopen(model):
        model.save(tmp_path / "model")
        return gpuknn.load(tmp_path / "model")

    assert_keeps_the_mean(rng, np.array, reopen)


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_partial_fit_keeps_the_running_mean_through_pickles(rng, form):
    assert_keeps_the_mean(rng, form, lambda model: pickle.loads(pickle.dumps(model)))


def test_a_spherical_centre_is_the_direction_of_all_the_batches(device, rng):
    X = rng.normal(size=(400, 8)) + 0.2
    model = in_batches(MiniBatchKMeans(1, metric="cosine"), X, np.ones(400))
    total = (X / np.linalg.norm(X, axis=1, keepdims=True)).sum(axis=0)
    assert_allclose(model.cluster_centers_[0], total / np.linalg.norm(total))


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_a_centre_that_the_caller_changes_is_taken_as_it_is(form):
    X = np.float32([[1], [101]])
    model = MiniBatchKMeans(2, init=X).partial_fit(form(X))
    model.cluster_centers_[0] = 5
    assert_array_equal(model.partial_fit(form(X)).cluster_centers_, [[3], [101]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k-means++", "partial_fit"])
def test_weightless_rows_on_a_gpu(rng, name):
    cupy = pytest.importorskip("cupy")
    X, weights = with_weightless_rows(rng, np.float32, 99999)
    model, true = fitted(name, cupy.asarray(X), weights), fitted(name, X, weights)
    assert_array_equal(model.cluster_centers_.get(), true.cluster_centers_)
    assert_array_equal(model.labels_.get(), true.labels_)
