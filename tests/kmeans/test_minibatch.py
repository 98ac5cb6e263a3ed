"""`MiniBatchKMeans` draws, learns and stops as scikit-learn's does."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster

from gpuknn import KMeans, MiniBatchKMeans, planning
from tests.helpers.clusters import blobs

KINDS = (MiniBatchKMeans, cluster.MiniBatchKMeans)


def assert_alike(model, reference):
    assert_allclose(model.cluster_centers_, reference.cluster_centers_, atol=1e-10, strict=True)
    assert_array_equal(model.labels_, reference.labels_, strict=True)
    assert model.inertia_ == pytest.approx(reference.inertia_, rel=1e-10)
    assert model.n_steps_ == reference.n_steps_


def skip_if_batches_are_drawn_differently():
    """Earlier releases of scikit-learn draw batches uniformly, and weight the rows in them."""
    X, weights = np.arange(40.0)[:, None], np.arange(40) == 0
    model = cluster.MiniBatchKMeans(1, init=[[9.0]], batch_size=1, max_no_improvement=0)
    if model.set_params(random_state=0).fit(X, sample_weight=weights).cluster_centers_.any():
        pytest.skip("this scikit-learn does not draw batches by weight")


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"init": "random"},
        {"n_init": 2, "init_size": 50},
        {"tol": 0.01, "max_no_improvement": None},
        {"max_no_improvement": None, "max_iter": 2},
        {"max_no_improvement": 0},
        {"reassignment_ratio": 0.6},
        {"batch_size": 5000},
    ],
    ids=str,
)
@pytest.mark.parametrize("weighted", [False, True])
def test_fit_matches_scikit_learn(device, rng, params, weighted):
    skip_if_batches_are_drawn_differently()
    X = blobs(rng, 700)
    weights = rng.uniform(0.1, 3, len(X)) if weighted else None
    params = {"batch_size": 100, "max_iter": 10, "random_state": 0} | params
    model, reference = (kind(6, **params).fit(X, sample_weight=weights) for kind in KINDS)
    assert_alike(model, reference)
    assert model.n_iter_ == reference.n_iter_


@pytest.mark.small
@pytest.mark.parametrize(
    "metric, dtype, width, kernel",
    [("euclidean", "u1", 131, None), ("cosine", "f8", 5, None), ("euclidean", "f4", 5, "tensor")],
)
def test_runs_of_batches_end_and_reassign_as_single_ones_do(
    gpu_device, rng, metric, dtype, width, kernel
):
    X = (30 * rng.exponential(size=(200, width))).clip(max=255).astype(dtype)
    options = {"batch_size": 20, "reassignment_ratio": 0.3, "max_no_improvement": 4, "tol": 1e-9}
    states = np.random.RandomState(0), np.random.RandomState(0)
    model, reference = (
        MiniBatchKMeans(5, init=X[:5], metric=metric, random_state=state, device=device, **options)
        for state, device in zip(states, ("cuda", "cpu"), strict=True)
    )
    with planning.override(nearest=kernel):
        model.fit(X)
    assert model.n_steps_ == reference.fit(X).n_steps_ > 5
    assert_allclose(model.cluster_centers_, reference.cluster_centers_, rtol=1e-6)
    assert states[0].random_sample() == states[1].random_sample()


@pytest.mark.small
@pytest.mark.parametrize("ratio", [0, 0.5])
def test_partial_fit_matches_scikit_learn(device, rng, ratio):
    X, weights = blobs(rng, 300), rng.uniform(0.1, 3, 300)
    models = [kind(6, reassignment_ratio=ratio, random_state=0) for kind in KINDS]
    for batch in np.split(np.arange(300), [80, 81, 85, 200]):
        assert_alike(*(m.partial_fit(X[batch], sample_weight=weights[batch]) for m in models))


@pytest.mark.small
@pytest.mark.parametrize(
    "metric, dtype, width, scale",
    [("euclidean", "u1", 131, None), ("cosine", "f4", 5, 1), ("euclidean", "f8", 5, 1e40)],
)
def test_small_batches_need_no_partition(gpu_device, rng, monkeypatch, metric, dtype, width, scale):
    X = (30 * rng.exponential(size=(4, 40, width))).clip(max=255).astype(dtype)
    weights = [scale and scale * rng.integers(3, size=40) for _ in range(3)] + [None]
    options = {"init": X[0, :5], "metric": metric, "reassignment_ratio": 0.5, "random_state": 0}
    small, large = (MiniBatchKMeans(5, **options).partial_fit(X[0]) for _ in range(2))
    for batch, shares in zip(X, weights, strict=True):
        with planning.override(nearest="tensor"):
            large.partial_fit(batch, sample_weight=shares)
        with monkeypatch.context() as patch:
            patch.delattr("gpuknn._engines.kmeans.dataset.make_partition")
            small.partial_fit(batch, sample_weight=shares)
        assert_allclose(small.cluster_centers_, large.cluster_centers_, rtol=1e-13)
        assert_array_equal(small.labels_, small.predict(batch), strict=True)
        assert small.inertia_ == pytest.approx(large.inertia_, rel=1e-12)
    with pytest.raises(ValueError, match="NaN"):
        small.partial_fit(np.where(X[0] > 50, np.float32("nan"), X[0]))
    assert small.n_steps_ == 5


def test_verbose_prints_what_scikit_learn_prints(device, rng, capsys):
    skip_if_batches_are_drawn_differently()
    X, number, outputs = blobs(rng), r"\d+\.\d+", []
    for kind in KINDS:
        kind(6, batch_size=64, n_init=2, reassignment_ratio=0.5, verbose=1, random_state=0).fit(X)
        outputs.append(capsys.readouterr().out)
    assert re.sub(number, "", outputs[0]) == re.sub(number, "", outputs[1])
    assert_allclose(*(np.array(re.findall(number, text), float) for text in outputs), rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_is_nearly_as_good_as_the_full_algorithm(device, rng, metric):
    X = blobs(rng, 3000, dtype="float32")
    full = KMeans(6, init=X[:6], metric=metric).fit(X)
    init = full.cluster_centers_ + 0.2
    model = MiniBatchKMeans(6, init=init, batch_size=256, metric=metric, random_state=0).fit(X)
    assert model.inertia_ < 1.02 * full.inertia_
    assert_array_equal(model.labels_, cdist(X, model.cluster_centers_, metric).argmin(axis=1))
    if metric == "cosine":
        assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)


def test_without_labels_the_inertia_is_estimated(device, rng):
    X, weights = blobs(rng, 2000), np.full(2000, 3.0)
    model = MiniBatchKMeans(6, batch_size=256, random_state=0).fit(X, sample_weight=weights)
    labels, inertia = model.labels_, model.inertia_
    model.set_params(compute_labels=False)
    assert_array_equal(model.fit_predict(X, sample_weight=weights), labels)
    assert not hasattr(model, "labels_")
    assert model.inertia_ == pytest.approx(inertia, rel=0.1)


def test_starved_centres_move_to_rows(device, rng):
    X = blobs(rng)
    init = np.vstack([X[:3], X[3:6] + 1000])
    for ratio, n_used in ((0, 3), (0.01, 6)):
        model = MiniBatchKMeans(6, init=init, reassignment_ratio=ratio, max_iter=5, random_state=0)
        assert len(set(model.fit(X).labels_)) == n_used


def test_small_init_size_is_raised_with_a_warning(device, rng):
    sizes = []

    def init(X, n_clusters, random_state):
        sizes.append(len(X))
        return X[:n_clusters]

    with pytest.warns(RuntimeWarning, match="init_size=3 should be larger than n_clusters=6"):
        MiniBatchKMeans(6, init=init, init_size=3, max_iter=1).fit(blobs(rng))
    assert sizes == [18] * 3


def test_partial_fit_continues_after_a_fit_a_pickle_and_a_bad_batch(device, rng):
    first, second = np.split(blobs(rng, dtype="float32"), 2)
    model = MiniBatchKMeans(6, max_iter=3, reassignment_ratio=0.5, random_state=0).fit(first)
    twin = pickle.loads(pickle.dumps(model))
    for bad in (second * np.nan, second[:, :2]):
        with pytest.raises(ValueError):
            model.partial_fit(bad)
    model.partial_fit(second)
    assert model.n_steps_ == 4
    assert_array_equal(model.cluster_centers_, twin.partial_fit(second).cluster_centers_)


def test_partial_fit_leaves_earlier_centres_alone(device, rng):
    first, second = np.split(blobs(rng), 2)
    model = MiniBatchKMeans(6, random_state=0).partial_fit(first)
    centres, copy = model.cluster_centers_, model.cluster_centers_.copy()
    assert (model.partial_fit(second).cluster_centers_ != copy).any()
    assert_array_equal(centres, copy)


def test_partial_fit_starts_from_assigned_centres(device):
    model = MiniBatchKMeans(2)
    model.cluster_centers_ = np.array([[10.0], [0.0]])
    assert_allclose(model.partial_fit([[1], [2], [8]]).cluster_centers_, [[8], [1.5]])
    model.cluster_centers_ = np.zeros((3, 1))
    with pytest.raises(ValueError, match="has 3 rows, but 2 were fitted"):
        model.partial_fit([[1]])
