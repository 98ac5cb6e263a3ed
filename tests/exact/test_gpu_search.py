"""The GPU's routes: that each is taken when it should be, and that all give the same bits.

An exact answer alone would not show a screen that never works, since the last route always does.
"""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.card import override
from gpuknn._engines.exact.gpu import routes
from tests.helpers.ops import some_small

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product"]


@pytest.fixture
def steps(gpu_device, monkeypatch):
    """The (kind of plan, queries, rows) of every plan that is carried out."""
    made = []

    def recording(runtime, shape, *arguments):
        chosen, size = sized_plan(runtime, shape, *arguments)
        made.append((type(chosen).__name__, shape.n_queries, shape.n_rows))
        return chosen, size

    sized_plan = routes._sized_plan
    monkeypatch.setattr(routes, "_sized_plan", recording)
    return made


def find(X, Q, k, metric="euclidean", **forced):
    with override(**forced):
        return gpuknn.NearestNeighbors(k, metric=metric).fit(X).kneighbors(Q)


def assert_same_as_direct(result, X, Q, metric="euclidean"):
    expected = find(X, Q, result[1].shape[1], metric, search="direct")
    assert_array_equal(result[1], expected[1])
    assert_array_equal(result[0], expected[0])


def clusters(rng, n, width, n_clusters, spread):
    centres = rng.uniform(-10, 10, (n_clusters, width))
    return (centres[np.arange(n) % n_clusters] + rng.normal(0, spread, (n, width))).astype("f4")


@pytest.mark.parametrize(
    "metric, dtypes, width", some_small(product(METRICS, ["ff", "dd", "fd"], [9, 70, 270]), 2)
)
def test_one_screen_settles_ordinary_data(steps, rng, metric, dtypes, width):
    offset, scale = {9: (0, 1), 70: (30, 1e-12), 270: (2, 1e12)}[width]
    rows = (rng.normal(size=(3020, width)) + offset) * scale
    X, Q = rows[:3000].astype(dtypes[0]), rows[3000:].astype(dtypes[1])
    result = find(X, Q, 4, metric, search="screen")
    assert steps == [("ScreenPlan", 20, 3000)]
    assert_same_as_direct(result, X, Q, metric)


@pytest.mark.small
def test_wide_rows_add_up_in_the_same_order(steps, rng):
    rows = rng.normal(size=(305, 2100)).astype(np.float32)
    result = find(rows[5:], rows[:5], 3, search="screen")
    assert steps == [("ScreenPlan", 5, 300)]
    assert_same_as_direct(result, rows[5:], rows[:5])


@pytest.mark.small
def test_outliers_do_not_cost_the_screen_its_precision(steps, rng):
    rows = rng.normal(size=(10_020, 11)).astype(np.float32)
    X, Q = rows[:10_000], rows[10_000:]
    X[:10] *= np.logspace(3, 30, 10, dtype=np.float32)[:, None]
    Q[0] *= 300
    result = find(X, Q, 5, search="screen")
    assert steps == [("ScreenPlan", 20, 10_000)]
    assert_same_as_direct(result, X, Q)


@pytest.mark.small
@pytest.mark.parametrize("metric", METRICS[:3])
def test_tight_clusters_are_searched_in_their_own_frames(steps, rng, metric):
    rows = clusters(rng, 18_080, 8, 2, 1e-3)
    X, Q = rows[:18_000], rows[18_000:]
    result = find(X, Q, 6, metric, search="screen")
    assert steps == [("ScreenPlan", 80, 18_000), *2 * [("ScreenPlan", 40, 9000)]]
    assert_same_as_direct(result, X, Q, metric)


@pytest.mark.small
def test_overflowing_lists_are_tried_again_with_longer_ones(steps, rng):
    rows = clusters(rng, 18_004, 8, 2, 1e-3)
    X, Q = rows[:18_000], rows[18_000:]
    result = find(X, Q, 6, search="screen")
    assert steps == 2 * [("ScreenPlan", 4, 18_000)]
    assert_same_as_direct(result, X, Q)


@pytest.mark.small
def test_a_threshold_that_falls_short_is_caught(steps, rng):
    """The nearest rows all lie in the sample, which is therefore far from typical."""
    n, k = 20_011, 20
    X = rng.normal(size=(n, 8)).astype(np.float32)

    packed_early = rng.choice(1024, k, replace=False)
    X[packed_early * round(n * (5**0.5 - 1) / 2) % n] *= 0.1
    Q = np.zeros((1, 8), np.float32)
    result = find(X, Q, k, search="screen")
    assert steps == 2 * [("ScreenPlan", 1, n)]
    assert_same_as_direct(result, X, Q)


@pytest.mark.small
def test_only_unscreenable_queries_are_searched_directly(steps, rng):
    rows = rng.normal(size=(1030, 12)).astype(np.float32)
    X, Q = rows[:1000], rows[1000:]
    Q[[3, 17]] = 0
    result = find(X, Q, 5, "cosine", search="screen")
    assert steps == [("ScreenPlan", 30, 1000), ("ScreenPlan", 2, 1000), ("DirectPlan", 2, 1000)]
    assert_same_as_direct(result, X, Q, "cosine")


@pytest.mark.small
@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_low_widths_search_the_tree(steps, rng, width, dtype):
    rows = np.round(rng.normal(size=(5020, width)), 1).astype(dtype)  # many ties
    X, Q = rows[:5000], rows[5000:]
    result = find(X, Q, 40)
    assert steps == [("TreePlan", 20, 5000)]
    assert_same_as_direct(result, X, Q)


@pytest.mark.small
@pytest.mark.parametrize("forced", ["screen", "direct"])
def test_small_workspace_means_more_batches_and_the_same_answer(steps, rng, forced):
    rows = rng.normal(size=(3150, 6)).astype(np.float32)
    X, Q = rows[:3000], rows[3000:]
    with gpuknn.config_context(memory_limit=1 << 20):
        result = find(X, Q, 7, search=forced)
    assert_same_as_direct(result, X, Q)


@pytest.mark.gpu
@pytest.mark.parametrize("tile_loop", [None, "mma"])
@pytest.mark.parametrize("width", [5, 27, 60, 128, 200, 270, 300, 777])
@pytest.mark.parametrize("n_queries", [1, 129, 300, 2200])
def test_every_ring_and_cluster_layout(steps, rng, tile_loop, width, n_queries):
    rows = rng.standard_normal((9001 + n_queries, width), np.float32)
    X, Q = rows[:9001], rows[9001:]
    result = find(X, Q, 10, search="screen", tile_loop=tile_loop)
    assert steps[0] == ("ScreenPlan", n_queries, 9001)
    assert sum(count for _, count, _ in steps[1:]) <= 1
    assert_same_as_direct(result, X, Q)
