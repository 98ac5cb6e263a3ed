"""The GPU's nearest-centre kernels: that all callers follow the planner, and need no fallback."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn import planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.gpu import runtime
from gpuknn._core.device.select import select_backend
from gpuknn._engines.kmeans import Dataset

pytestmark = pytest.mark.small


@pytest.fixture
def calls(gpu_device, monkeypatch):
    """The names of the native functions that have been called."""
    card, names = runtime.open_runtime(None), set()
    native = card.native

    class Spy:
        def __getattr__(self, name):
            names.add(name)
            return getattr(native, name)

    monkeypatch.setattr(card, "native", Spy())
    return names


KERNELS = {
    "direct": "nearest_direct",
    "tensor": "nearest_tensor",
    "unfused": "direct_search",
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_caller_runs_the_planned_kernel_alone(calls, rng, kernel):
    X = rng.normal(size=(1500, 10)).astype(np.float32)
    model = gpuknn.KMeans(70, init=X[:70], max_iter=3)
    with planning.override(nearest=kernel):
        assert planning.nearest_centre(1500, 70, 10).kernel == kernel
        for call in (
            model.fit,
            model.predict,
            lambda X: gpuknn.pairwise_distances_argmin(X, X[:70]),
        ):
            calls.clear()
            call(X)
            assert calls & set(KERNELS.values()) == {KERNELS[kernel]}


def test_seeding_in_rounds_picks_the_same_rows_on_any_kernel(calls, rng):
    X = rng.normal(size=(300, 10)).astype(np.float32)
    picks = []
    for kernel in ("direct", "tensor"):
        calls.clear()
        with planning.override(nearest=kernel, seeding="rounds"):
            picks.append(gpuknn.kmeans_plusplus(X, 6, random_state=0)[1])
        assert {"add_gains", KERNELS[kernel]} <= calls
    assert_array_equal(*picks)


@pytest.mark.parametrize("factor", [30, 1e6])
def test_an_outlying_centre_does_not_defeat_the_tensor_cores(calls, rng, factor):
    X = rng.normal(size=(600, 20)).astype(np.float32)
    centres = rng.normal(size=(500, 20)).astype(np.float32)
    centres[77] *= factor
    with planning.override(nearest="tensor"):
        labels = gpuknn.pairwise_distances_argmin(X, centres)
    assert "direct_search" not in calls
    assert_array_equal(labels, gpuknn.pairwise_distances_argmin(X, centres, device="cpu"))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_rows, tier", [(300, "direct_search"), (900, "list_within")])
def test_tight_clusters_take_the_next_tier_within_a_fit(calls, rng, metric, n_rows, tier):
    """Regions pay only for many points."""
    X = (rng.normal(size=(n_rows, 8)) + 3000 * rng.choice([-1, 1], (n_rows, 1))).astype(np.float32)
    results = []
    for kernel in ("unfused", "tensor"):
        calls.clear()
        with planning.override(nearest=kernel):
            model = gpuknn.KMeans(200, init=X[:200], max_iter=4, tol=0, metric=metric).fit(X)
            nearest = gpuknn.pairwise_distances_argmin_min(X, X[:200], metric=metric)
        results.append((model.n_iter_, model.cluster_centers_, model.labels_, *nearest))
    assert tier in calls and ("direct_search" in calls) == (tier == "direct_search")
    for ours, expected in zip(*results, strict=True):
        assert_array_equal(ours, expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_tight_clusters_keep_their_regions_while_centres_come_and_go(calls, rng, metric):
    X = (rng.normal(size=(700, 8)) + 3000 * rng.choice([-1, 1], (700, 1))).astype(np.float32)
    X[-9:] = 5000 * rng.normal(size=(9, 8))
    X[-1], backend = 0, select_backend("cuda")
    with backend.scope(None), planning.override(nearest="tensor"):
        data = Dataset(backend, backend.asarray(X, X.dtype), None, Metric(metric), "exact")
        data.partition.place(X[:200])
        data.partition.weights()
        for centres in (X[-200:], np.vstack([X[X[:, 0] > 0][:30], X[-5:]])):
            calls.clear()
            data.partition.place(centres)
            labels = data.host_labels()
            assert "find_norms" in calls and not {"list_within", "pack_points"} & calls
            with planning.override(nearest="unfused"):
                expected = gpuknn.pairwise_distances_argmin(X, centres, metric=metric)
            assert_array_equal(labels, expected)


def test_a_region_takes_in_the_rows_that_were_settled_without_it(gpu_device, rng):
    X = (rng.normal(size=(1200, 64)) + rng.uniform(-45, 45, (3, 64))[np.arange(1200) % 3]).astype(
        "f4"
    )
    backend = select_backend("cuda")
    with backend.scope(None), planning.override(nearest="tensor"):
        data = Dataset(backend, backend.asarray(X, X.dtype), None, Metric("euclidean"), "exact")
        data.partition.place(X[:300])
        data.partition.weights()
    assert [region.points.count for region in data.partition._regions._regions] == [400] * 3


def test_sums_include_the_points_that_the_tensor_cores_left_out(calls, rng):
    X = (rng.normal(size=(300, 8)) + 3000 * rng.choice([-1, 1], (300, 1))).astype(np.float32)
    results = []
    for kernel in ("unfused", "tensor"):
        calls.clear()
        with planning.override(nearest=kernel):
            model = gpuknn.MiniBatchKMeans(200, init=X[:200], reassignment_ratio=0).partial_fit(X)
        results.append(model.cluster_centers_)
    assert "direct_search" in calls
    assert_array_equal(*results)
