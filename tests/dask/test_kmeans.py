"""k-means on a real cluster, beside the same fit on one machine."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import gpuknn

pytest.importorskip("distributed")

from gpuknn._core.base.types import Metric
from gpuknn._engines.kmeans import Dataset
from gpuknn._engines.kmeans.gpu.points import Points
from gpuknn._engines.kmeans.gpu.pruning import Pruner
from gpuknn.dask import KMeans
from gpuknn.dask._chunk import Chunk, Problem
from gpuknn.dask._cluster import Residents
from tests.helpers.dask_cluster import SIZES, assert_same_fit, chunked, holders, traffic, wait_until


@pytest.mark.parametrize(
    ("metric", "dtype", "tol", "weighted"),
    [
        ("euclidean", np.float32, 0, False),
        ("euclidean", np.float64, 3e-3, True),
        ("cosine", np.float32, 1e-2, True),
        ("euclidean", np.int16, 1e-2, False),
        ("euclidean", np.int8, 1e-2, True),
        ("cosine", "bfloat16", 1e-2, False),
    ],
)
def test_kmeans_matches_one_machine(X, rng, device, metric, dtype, tol, weighted):
    X = (X[np.argsort(X[:, 0])] * 10).astype(dtype)  # so that the chunks' means differ
    weights = rng.random(600) * (np.arange(600) // 50 != 5) if weighted else None
    lazy_weights = chunked(weights, (100, 500)) if weighted else None
    options = {"init": X[::150], "tol": tol, "metric": metric}
    expected = gpuknn.KMeans(4, **options).fit(X, sample_weight=weights)
    lazy = chunked(X, SIZES, n_columns=4)
    model = KMeans(4, **options).fit(lazy, sample_weight=lazy_weights)
    assert expected.n_iter_ > 2
    assert_same_fit(model, expected)
    assert model.device_ == expected.device_

    distances = model.transform(lazy)
    assert isinstance(distances, da.Array)
    assert distances.shape == (600, 4)
    assert_array_equal(distances.compute(), model.transform(X), strict=True)
    assert distances.dtype == model.transform(X).dtype
    assert model.score(lazy, sample_weight=weights) == pytest.approx(-model.inertia_)


def test_kmeans_takes_chunks_of_unknown_size(X, rng):
    weights, is_kept = rng.random(600), X[:, 0] > 0
    lazy = chunked(X, SIZES, n_columns=4)
    lazy = lazy[lazy[:, 0] > 0]
    options = {"init": X[:3], "max_iter": 3}
    model = KMeans(3, **options).fit(lazy)
    assert_same_fit(model, gpuknn.KMeans(3, **options).fit(X[is_kept]))
    assert model.labels_.shape == (is_kept.sum(),)
    assert_array_equal(model.predict(lazy).compute(), model.predict(X[is_kept]))
    model.fit(lazy, sample_weight=weights[is_kept])
    assert_same_fit(model, gpuknn.KMeans(3, **options).fit(X[is_kept], None, weights[is_kept]))
    assert np.isnan(lazy.shape[0])


@pytest.mark.parametrize(("n_empty", "max_iter"), [(1, 1), (2, 6), (5, 3)])
def test_kmeans_relocates_empty_clusters(X, rng, n_empty, max_iter):
    weights, start = rng.random(600), np.vstack([X[:2], np.full((n_empty, 6), 1e3)])
    options = {"n_clusters": len(start), "init": start, "max_iter": max_iter}
    expected = gpuknn.KMeans(**options).fit(X, sample_weight=weights)
    model = KMeans(**options).fit(chunked(X, SIZES), sample_weight=weights)
    if n_empty > 2:  # One machine hands out the same rows, in the order of numpy.argpartition.
        model.cluster_centers_ = model.cluster_centers_[model.predict(expected.cluster_centers_)]
        model.labels_ = model.predict(chunked(X, SIZES))
    assert_same_fit(model, expected)


def test_kmeans_with_too_few_distinct_rows(X):
    lazy = chunked(X[np.arange(600) % 3], SIZES)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(5, random_state=0).fit(lazy)
    assert model.inertia_ == 0
    assert model.n_iter_ == 1


def test_seeding_finds_tiny_clusters_and_ignores_weightless_rows(X):
    X[[7, 251, 599]] += np.array([[1e3], [-1e3], [2e3]], np.float32)
    X[300:310], weights = 1e5, np.arange(600) // 10 != 30
    model = KMeans(6, random_state=0, max_iter=2)
    centres = model.fit(chunked(X, SIZES), sample_weight=weights).cluster_centers_
    assert_allclose(centres[model.predict(X[[7, 251, 599]])], X[[7, 251, 599]])
    assert centres.max() < 1e4
    best = gpuknn.KMeans(6, random_state=0, n_init=3).fit(X, sample_weight=weights)
    assert model.inertia_ < 1.05 * best.inertia_
    model.set_params(init="k-means||").fit(chunked(X, SIZES), sample_weight=weights)
    assert_array_equal(model.cluster_centers_, centres)


@pytest.mark.parametrize("scale", [1, 2.0**1022, 2.0**-1070])
def test_neither_weightless_rows_nor_the_scale_of_the_weights_count(X, scale):
    weights = (np.arange(600) >= 260) * (1.0 + np.arange(600) % 3)
    X[:260] = 1e30
    options = {"n_clusters": 3, "init": X[-3:], "tol": 1e-2}
    expected = gpuknn.KMeans(**options).fit(X[260:], sample_weight=weights[260:])
    model = KMeans(**options).fit(chunked(X, SIZES), None, chunked(weights * scale, (100, 500)))
    assert model.n_iter_ == expected.n_iter_ > 1
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-6)
    assert model.inertia_ == pytest.approx(expected.inertia_ * scale, rel=1e-3, abs=0)
    assert_array_equal(model.labels_.compute(), model.predict(X))


def test_the_best_of_several_random_starts_is_kept(X):
    options = {"n_clusters": 5, "init": "random", "max_iter": 1, "tol": 0}
    state = np.random.RandomState(0)
    runs = [KMeans(**options, n_init=1, random_state=state).fit(X).inertia_ for _ in range(3)]
    assert min(runs) < runs[0]
    assert KMeans(**options, n_init=3, random_state=0).fit(X).inertia_ == min(runs)


def test_fitted_kmeans_needs_no_cluster(X, client, tmp_path):
    model = KMeans(3, init=X[:3], max_iter=1).fit(chunked(X, SIZES))
    wait_until(lambda: not holders(client, "gpuknn-Chunk"))
    model.save(tmp_path / "model")
    for other in (pickle.loads(pickle.dumps(model)), gpuknn.load(tmp_path / "model")):
        assert_array_equal(other.predict(X), model.labels_.compute())
    assert type(model.to_local()) is gpuknn.KMeans
    assert not hasattr(clone(model), "cluster_centers_")


def test_kmeans_refuses_bad_input_and_stays_as_it_was(X):
    lazy = chunked(X, SIZES)
    with pytest.raises(NotFittedError):
        KMeans().predict(lazy)
    model = KMeans(3, init=X[:3], max_iter=1).fit(lazy)
    before, bad = dict(vars(model)), X.copy()
    bad[251, 1] = np.nan
    for rows, weights, message in [
        (chunked(bad, SIZES), None, "contains NaN"),
        (lazy[:, 0], None, "Expected 2D array"),
        (lazy[:0], None, "0 sample"),
        (lazy[:2], None, "n_samples=2 should be >= n_clusters=3"),
        (lazy[:, :5], None, "does not match the number of features"),
        (lazy, da.zeros(600), "at least one non-zero"),
        (lazy, -da.ones(600), "Negative values"),
        (lazy, da.ones(599), r"sample_weight.shape == \(599,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(rows, sample_weight=weights)
        assert all(value is before[name] for name, value in vars(model).items())
    with pytest.raises(ValueError, match="X has 5 features"):
        model.predict(lazy[:, :5])
    for name, value in [("balanced", True), ("init", np.copy)]:
        with pytest.raises(ValueError, match=f"The '{name}' parameter"):
            KMeans(**{name: value}).fit(lazy)


def test_bytes_of_an_iteration_do_not_grow_with_the_rows(client, device, monkeypatch):
    def measure(n_rows):
        lazy = da.random.default_rng(0).normal(size=(n_rows, 16), chunks=(n_rows // 4, 16))
        start = np.vstack([np.eye(15, 16), np.full(16, 1e3)])  # with a cluster that empties
        with traffic(monkeypatch, client) as rounds:
            KMeans(16, init=start, max_iter=3, tol=0).fit(lazy)
        return rounds

    few, many = measure(2000), measure(100_000)
    assert [name for name, *_ in many].count("gpuknn-sums") == 3
    assert "gpuknn-outliers" in [name for name, *_ in many]
    for (name, *small), (other, *large) in zip(few, many, strict=True):
        assert name == other
        assert_allclose(large, small, atol=16)
        assert max(large) < 4 * (8 * 16 * 17 + 1000)


def test_a_chunk_that_comes_back_with_other_rows_is_refused(X, monkeypatch):
    """The first fit's chunks take the place of the second's, once that has checked its own."""
    changed, loaded, call = X.copy(), [], Residents.call
    changed[300, 2] += 1

    def swapping(chunks, method, *each, **keywords):
        loaded.append(chunks)
        return call(loaded[0] if method is Chunk.sums else chunks, method, *each, **keywords)

    monkeypatch.setattr(Residents, "call", swapping)
    monkeypatch.setattr(Residents, "release", lambda _: None)
    model = KMeans(4, init=X[:4], max_iter=2).fit(chunked(X, SIZES))
    model.fit(chunked(X.copy(), SIZES))
    with pytest.raises(RuntimeError, match="computed again and now has other rows"):
        model.fit(chunked(changed, SIZES))


@pytest.mark.small
def test_a_gpu_prepares_a_chunk_once_while_it_has_room(gpu_device, rng, monkeypatch):
    X, weights, made = rng.normal(size=(200, 5)), rng.random(200), []

    def prepare(*arguments):
        made.append(arguments)
        if len(made) == 2:
            raise MemoryError
        return Dataset(*arguments)

    monkeypatch.setattr("gpuknn.dask._chunk.Dataset", prepare)
    problem = Problem(5, X.dtype, Metric("euclidean"), "exact", "cuda")
    first, second = Chunk(X, weights, problem), Chunk(X, weights, problem)
    with ThreadPoolExecutor(3) as threads:
        sums = [found[0] for found in threads.map(first.sums, [X[:4], X[4:8], X[8:12]])]
    assert len(made) == 1
    assert_array_equal(second.sums(X[8:12])[0], sums[2])
    assert_array_equal(first.sums(X[4:8])[0], sums[1])
    assert len(made) == 4


@pytest.mark.small
def test_a_gpu_prunes_a_chunk_once_few_rows_change_cluster(gpu_device, rng, monkeypatch):
    X = (rng.normal(size=(300, 2)) @ rng.normal(size=(2, 8))).astype("f4")
    problem, weights = Problem(8, X.dtype, Metric("euclidean"), "exact", "cuda"), rng.random(300)
    plan, prune, listed = Points.pruning_plan, Pruner._prune, []
    monkeypatch.setattr(
        Points, "pruning_plan", lambda *of: (made := plan(*of)) and made._replace(max_changed=0.1)
    )
    monkeypatch.setattr(Pruner, "_prune", lambda *of: listed.append(prune(*of)) or listed[-1])
    chunks, centres = [Chunk(X, weights, problem) for _ in range(2)], X[:20]
    for step in range(8):
        found = []
        for chunk, prunes in zip(chunks, (False, True), strict=True):
            with gpuknn.planning.override(nearest="tensor", prunes=prunes):
                found.append(chunk.sums(centres))
        (sums, totals, _), pruned = found
        assert_array_equal(pruned[0], sums)
        assert_array_equal(pruned[1], totals)
        assert step > 2 or not listed
        centres = (sums / totals[:, None]).astype("f4")
    assert min(listed) < len(X) / 2
