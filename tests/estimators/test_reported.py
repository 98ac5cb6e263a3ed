"""Faults that users have reported against other neighbour and k-means libraries."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuknn
from tests.helpers.oracle import oracle
from tests.helpers.processes import in_new_process

INDEXES = ["NearestNeighbors", "IVFFlatIndex", "IVFPQIndex", "CAGRAIndex"]
MIN_RECALL = 0.9

pytestmark = pytest.mark.usefixtures("device")


def make(name, k, **params):
    if name != "NearestNeighbors":
        params["random_state"] = 0
    return getattr(gpuknn, name)(n_neighbors=k, **params)


def embeddings(rng, n, dim, rank=5):
    """Rows close to a low-rank subspace: easy data for any sound approximate index."""
    basis = rng.normal(size=(rank, dim)) / np.sqrt(rank)
    rows = rng.normal(size=(n, rank)) @ basis + 0.02 * rng.normal(size=(n, dim))
    return rows.astype(np.float32)


def check(name, result, full, k):
    """Rows are distinct, allowed and ascending, distances true, neighbours right."""
    dist, ind = np.asarray(result[0], np.float64), np.asarray(result[1])
    assert dist.shape == ind.shape == (len(full), k)
    assert ind.min() >= 0 and ind.max() < full.shape[1], "index out of range"
    assert (np.diff(np.sort(ind, axis=1), axis=1) > 0).all(), "row returned twice"
    assert np.isfinite(dist).all(), "distance not finite"
    assert (np.diff(dist, axis=1) >= 0).all(), "distances not ascending"
    true = np.take_along_axis(full, ind, axis=1)
    assert np.isfinite(true).all(), "excluded row returned"
    best = np.sort(np.partition(full, k - 1, axis=1)[:, :k], axis=1)
    if name == "NearestNeighbors":
        assert_allclose(np.sort(true), best, 1e-5, 1e-6, err_msg="wrong neighbours")
        assert_allclose(dist, true, 1e-4, 1e-5, err_msg="wrong distances")
    else:
        kth = best[:, -1:]
        recall = (true <= kth + 1e-5 * np.abs(kth) + 1e-6).mean()
        assert recall >= MIN_RECALL, f"recall {recall:.3f}"
        assert_allclose(dist, true, 1e-3, 1e-4, err_msg="wrong distances")


@pytest.mark.parametrize("dtype, offset", [("float32", 3e3), ("float64", 4e8)])
def test_point_cloud_far_from_origin(dtype, offset):
    """Cancellation: a common offset far larger than the spacing scrambles neighbours."""
    rng = np.random.default_rng(101)
    cloud = (rng.random((2300, 3)) + offset * np.array([1, -0.6, 0.1])).astype(dtype)
    X, Q = cloud[:2000], cloud[2000:]
    full = oracle(Q, X)
    model = gpuknn.NearestNeighbors(n_neighbors=6, algorithm="brute").fit(X)
    check("NearestNeighbors", model.kneighbors(Q), full, 6)
    assert_allclose(gpuknn.pairwise_distances(Q, X), full, rtol=1e-4, atol=1e-5)


def test_sizes_around_powers_of_two():
    """Tile edges: garbage for one exact row count and one range of k."""
    rng = np.random.default_rng(102)
    for n in (63, 64, 65, 127, 128, 129, 255, 256, 257, 512):
        X, Q = rng.normal(size=(2, n, 7)).astype(np.float32)
        full = oracle(Q, X)
        model = gpuknn.NearestNeighbors().fit(X)
        for k in (1, 2, 31, 32, 33, 64, 65, n // 2, n):
            if k <= n:
                check("NearestNeighbors", model.kneighbors(Q, k), full, k)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_row_is_not_its_own_neighbour_among_copies(name):
    """Duplicates: dropping the first column removes a copy and keeps the row itself."""
    rng = np.random.default_rng(103)
    X = np.repeat(embeddings(rng, 250, 8), rng.integers(1, 10, 250), axis=0)
    X = rng.permutation(X)
    full = oracle(X, X)
    np.fill_diagonal(full, np.inf)
    model = make(name, 4).fit(X)
    check(name, model.kneighbors(), full, 4)
    graph = model.kneighbors_graph().toarray()
    assert not graph.diagonal().any()
    assert_array_equal(graph.sum(axis=1), 4)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_thousands_of_neighbours(name):
    """Large k: selection stops working above a fixed limit such as 1024 or 2048."""
    rng = np.random.default_rng(104)
    rows = embeddings(rng, 4520, 12)
    X, Q = rows[:4500], rows[4500:]
    full = oracle(Q, X)
    model = make(name, 5).fit(X)
    for k in (1025, 2049, 4500):
        check(name, model.kneighbors(Q, k), full, k)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_zero_vectors_under_cosine(name):
    """Zero vectors: cosine gives NaN or a perfect match instead of distance 1."""
    rng = np.random.default_rng(105)
    rows = embeddings(rng, 1600, 16)
    X, Q = rows[:1500], rows[1500:]
    X[::50] = 0
    Q[::20] = 0
    full = oracle(Q, X, "cosine")
    dist, ind = make(name, 8, metric="cosine").fit(X).kneighbors(Q)
    check(name, (dist, ind), full, 8)
    assert_allclose(dist[::20], 1, atol=1e-6)
    assert_allclose(gpuknn.pairwise_distances(Q, X, metric="cosine"), full, atol=1e-5)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_briefly")
def test_strided_views_of_odd_width(name):
    """Memory layout: strides are ignored, so a view is read as if it were packed."""
    rng = np.random.default_rng(106)
    wide = embeddings(rng, 1600, 27)
    wide.flags.writeable = False
    views = [wide[::2, 1:14], wide[::-2, ::-3], np.asfortranarray(wide[:800, :17])]
    for view in views:
        X, Q = view[:700], view[700:]
        check(name, make(name, 5).fit(X).kneighbors(Q), oracle(Q, X), 5)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_filter_that_allows_few_rows(name):
    """Filters: a strict mask returns too few rows, padded with arbitrary indices."""
    rng = np.random.default_rng(107)
    rows = embeddings(rng, 5101, 16)
    X, Q = rows[:5001], rows[5001:]
    k = 20
    model = make(name, k).fit(X)
    for count in (5001, 500, 60, 20, 7, 0):
        allowed = np.zeros(len(X), bool)
        allowed[rng.choice(len(X), count, replace=False)] = True
        dist, ind = model.kneighbors(Q, filter=allowed)
        assert dist.shape == ind.shape == (len(Q), k)
        found = min(count, k)
        assert (ind[:, found:] == -1).all() and (dist[:, found:] == np.inf).all()
        if found:
            full = oracle(Q, X, allowed=allowed)
            check(name, (dist[:, :found], ind[:, :found]), full, found)


@pytest.mark.parametrize("name", INDEXES[1:])
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_many_separate_clusters(name):
    """Disconnected clusters: a search that starts in the wrong one never leaves it."""
    rng = np.random.default_rng(108)
    X = np.repeat(rng.normal(size=(50, 32)), 140, axis=0)
    X += 0.05 * embeddings(rng, len(X), 32)
    X = (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
    X = rng.permutation(X)
    Q = X[:300]
    dist, ind = make(name, 10, metric="inner_product").fit(X).kneighbors(Q)
    check(name, (dist, ind), oracle(Q, X, "inner_product"), 10)
    assert (ind == np.arange(len(Q))[:, None]).any(axis=1).mean() >= 0.98


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_on_a_sample")
def test_row_numbers_survive_remove_then_add(name):
    """Updates: after a removal, row numbers shift or are handed out a second time."""
    rng = np.random.default_rng(109)
    rows = embeddings(rng, 1900, 16)
    X, Q = rows[:1800], rows[1800:]
    alive = np.arange(len(X)) < 1500
    model = make(name, 6).fit(X[:1500])
    for start in (1500, 1600, 1700):
        gone = np.append(rng.choice(np.flatnonzero(alive)[:-1], 80, False), start - 1)
        model.remove(gone)
        model.add(X[start : start + 100])
        alive[gone] = False
        alive[start : start + 100] = True
        check(name, model.kneighbors(Q), oracle(Q, X, allowed=alive), 6)


@pytest.mark.usefixtures("calibrates_briefly")
def test_pickle_opens_in_a_new_process(device):
    """Pickling: a raw handle is stored, and the next process crashes on using it."""
    rng = np.random.default_rng(110)
    rows = embeddings(rng, 650, 16)
    X, Q = rows[:600], rows[600:]
    # The child does not inherit the default device, and another may find other rows.
    models = [make(name, 5, device=device).fit(X) for name in INDEXES]
    before = [model.kneighbors(Q) for model in models]
    after = in_new_process("[model.kneighbors(Q) for model in models]", models=models, Q=Q)
    for name, old, new in zip(INDEXES, before, after, strict=True):
        check(name, new, oracle(Q, X), 5)
        assert_array_equal(new[1], old[1])


def test_kmeans_weights_reach_inertia_and_score():
    """Sample weights: inertia and score ignore or renormalise them."""
    rng = np.random.default_rng(111)
    seeds = 20 * np.eye(4, 6)
    group = rng.integers(0, 4, 900)
    X = seeds[group] + rng.normal(size=(900, 6))
    w = rng.choice([0, 0.5, 3, 11], 900)
    model = gpuknn.KMeans(4, init=seeds, n_init=1).fit(X, sample_weight=w)
    means = [np.average(X[group == g], axis=0, weights=w[group == g]) for g in range(4)]
    full = oracle(X, means)
    cost = w @ full.min(axis=1) ** 2
    assert_allclose(model.cluster_centers_, means, atol=1e-5)
    assert_allclose(model.inertia_, cost, rtol=1e-5)
    assert_allclose(model.score(X, sample_weight=2 * w), -2 * cost, rtol=1e-5)
    assert_allclose(model.transform(X), full, rtol=1e-4)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_kmeans_more_clusters_than_distinct_rows(init):
    """Empty clusters: too few distinct rows give no warning, NaN or endless reseeding."""
    rng = np.random.default_rng(112)
    points = rng.normal(size=(6, 5)).astype(np.float32)
    X = points[rng.integers(0, 6, 600)]
    model = gpuknn.KMeans(10, init=init, n_init=1, max_iter=200, random_state=0)
    with pytest.warns(UserWarning):
        model.fit(X)
    assert model.cluster_centers_.shape == (10, 5)
    assert np.isfinite(model.cluster_centers_).all()
    assert_allclose(model.cluster_centers_[model.labels_], X, atol=1e-4)
    assert 0 <= model.inertia_ < 1e-4
    assert model.n_iter_ < 200


def test_kmeans_refuses_one_bad_value():
    """Silent garbage: one NaN or infinity poisons the centres instead of raising."""
    rng = np.random.default_rng(113)
    X = embeddings(rng, 701, 9)
    model = gpuknn.KMeans(3, random_state=0).fit(X)
    for value in (np.nan, np.inf, -np.inf):
        bad = X.copy()
        bad[-1, -1] = value
        for call in (gpuknn.KMeans(3, random_state=0).fit, model.predict, model.transform):
            with pytest.raises(ValueError):
                call(bad)
    Q = X[:60] + np.float32(0.1)
    assert_array_equal(model.predict(Q), oracle(Q, model.cluster_centers_).argmin(1))


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_briefly")
def test_one_bad_value_is_refused(name):
    """Silent garbage: one NaN or infinity poisons the result instead of raising."""
    rng = np.random.default_rng(113)
    X = embeddings(rng, 701, 9)
    model = make(name, 3).fit(X)
    for value in (np.nan, np.inf, -np.inf):
        bad = X.copy()
        bad[-1, -1] = value
        for call in (make(name, 3).fit, model.kneighbors, model.predict, model.add):
            with pytest.raises(ValueError):
                call(bad)
    Q = X[:60] + np.float32(0.1)
    check(name, model.kneighbors(Q), oracle(Q, X), 3)


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.usefixtures("calibrates_briefly")
def test_dropped_model_is_freed_at_once(name):
    """Memory growth: a reference cycle keeps each discarded model and its data alive."""
    rng = np.random.default_rng(114)
    make(name, 3).fit(embeddings(rng, 600, 8)).kneighbors()
    gc.disable()
    try:
        X = embeddings(rng, 600, 8)
        Q = X[:40] + np.float32(0.1)
        model = make(name, 3).fit(X)
        check(name, model.kneighbors(Q), oracle(Q, X), 3)
        refs = [weakref.ref(model), weakref.ref(X)]
        del model, X
        assert all(ref() is None for ref in refs)
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("name", INDEXES)
def test_queries_still_being_written_on_a_side_stream(name):
    """Stream race: input is read, or output handed back, before it has been written."""
    import cupy as cp

    stall = cp.RawKernel(
        'extern "C" __global__ void stall(long long cycles) {'
        " long long start = clock64(); while (clock64() - start < cycles) {} }",
        "stall",
    )
    rng = np.random.default_rng(115)
    rows = embeddings(rng, 4600, 16)
    X, batches = rows[:4000], rows[4000:].reshape(3, 200, 16)
    model = make(name, 5).fit(cp.asarray(X))
    source, buffer = cp.asarray(batches), cp.zeros((200, 16), np.float32)
    model.kneighbors(buffer)
    cp.cuda.runtime.deviceSynchronize()
    with cp.cuda.Stream(non_blocking=True):
        for i, Q in enumerate(batches):
            stall((1,), (1,), (np.int64(200_000_000),))
            buffer[...] = source[i]
            result = [cp.asnumpy(part) for part in model.kneighbors(buffer)]
            check(name, result, oracle(Q, X), 5)
