"""ShardedIndex on a real cluster: its answers, and its folders."""

import gc
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpuknn

pytest.importorskip("distributed")

from gpuknn.dask import ShardedIndex
from tests.helpers.dask_cluster import (
    SIZES,
    assert_same_answers,
    chunked,
    holders,
    traffic,
    wait_until,
)


@pytest.fixture
def grid(client, device, rng):
    """Rows with many copies and ties."""
    return rng.integers(4, size=(600, 4)).astype(np.float32)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "manhattan"])
def test_exact_shards_equal_one_machine(grid, rng, metric):
    estimator = gpuknn.NearestNeighbors(7, metric=metric)
    index = ShardedIndex(estimator).fit(chunked(grid, SIZES, n_columns=3))
    expected = clone(estimator).fit(grid)
    assert index.shard_sizes_ == (250, 3, 347)
    assert index.device_ == expected.device_
    queries = np.vstack([grid[:20], rng.normal(size=(20, 4))])
    for rows, k in [(queries.astype(np.float32), None), (queries, 600), (None, None)]:
        assert_same_answers(index.kneighbors(rows, k), expected.kneighbors(rows, k))


def test_queries_of_every_kind(X, monkeypatch):
    lazy = chunked(X, SIZES)
    index = ShardedIndex(gpuknn.NearestNeighbors(4)).fit(lazy[lazy[:, 0] > 0])
    expected = gpuknn.NearestNeighbors(4).fit(X[X[:, 0] > 0])
    monkeypatch.setattr("gpuknn.dask._sharded._QUERY_BYTES", 200 * 6 * 4)
    assert_same_answers(index.kneighbors(lazy), expected.kneighbors(X))
    assert_array_equal(index.predict(X.tolist()), expected.predict(X.tolist()), strict=True)
    ours, theirs = (model.kneighbors_graph(mode="distance") for model in (index, expected))
    assert ours.shape == theirs.shape
    assert_same_answers((ours.data, ours.indices), (theirs.data, theirs.indices))
    with ThreadPoolExecutor(3) as threads:
        for k, found in enumerate(threads.map(index.kneighbors, [X[:9]] * 3, [1, 2, 3]), 1):
            assert_same_answers(found, expected.kneighbors(X[:9], k))


def test_filters(grid, rng):
    index = ShardedIndex(gpuknn.NearestNeighbors(5)).fit(chunked(grid, SIZES))
    expected, numbers = gpuknn.NearestNeighbors(5).fit(grid), np.arange(600)
    half, few = rng.random(600) < 0.5, np.isin(numbers, [0, 251, 599])
    for mask in (half, few, numbers > 400, numbers < 0):
        found = expected.kneighbors(grid[:30], filter=mask)
        assert_same_answers(index.kneighbors(grid[:30], filter=mask), found)
    for mask, given in [(half, chunked(half, (100, 0, 500))), (few, few)]:
        assert_same_answers(index.kneighbors(filter=given), expected.kneighbors(filter=mask))
    assert index.kneighbors_graph(grid[:30], filter=few).nnz == 90
    for mask in (half[1:], da.ones(599, dtype=bool), numbers, da.ones(600)):
        with pytest.raises(ValueError, match="filter must"):
            index.kneighbors(grid, filter=mask)
    with pytest.raises(ValueError, match="contains NaN"):
        index.kneighbors(np.full((1, 4), np.nan), filter=numbers < 0)


@pytest.mark.parametrize(
    "kind", [gpuknn.IVFFlatIndex, gpuknn.IVFPQIndex, gpuknn.IVFRaBitQIndex, gpuknn.CAGRAIndex]
)
def test_approximate_shards(X, rng, tmp_path, kind):
    index = ShardedIndex(kind(n_neighbors=5, random_state=0)).fit(chunked(X, SIZES))
    exact = gpuknn.NearestNeighbors(5).fit(X)
    queries = X[:100] + rng.normal(size=(100, 6)).astype(np.float32) / 4
    for rows, mask in [(queries, None), (queries, rng.random(600) < 0.3), (None, None)]:
        distances, indices = index.kneighbors(rows, filter=mask)
        sources = X if rows is None else rows
        assert_allclose(distances, np.linalg.norm(X[indices] - sources[:, None], axis=2), rtol=1e-5)
        assert np.mean(distances <= exact.kneighbors(rows, filter=mask)[0][:, -1:] * 1.00001) > 0.9
        assert mask is None or mask[indices].all()
    index.save(tmp_path)
    loaded = ShardedIndex.load(tmp_path)
    assert loaded.estimator.get_params() == index.estimator.get_params()
    assert loaded.shard_recalls_ == index.shard_recalls_
    assert_same_answers(loaded.kneighbors(queries), index.kneighbors(queries))


def test_search_parameters_need_no_refit(X, tmp_path):
    index = ShardedIndex(gpuknn.IVFFlatIndex(n_lists=16, n_probes=1)).fit(X)
    expected = gpuknn.NearestNeighbors(6).fit(X).kneighbors(X)[1]
    assert (index.kneighbors(X, 6)[1] != expected).mean() > 0.05
    index.set_params(estimator__n_probes=16, estimator__n_neighbors=6).save(tmp_path)
    for model in (index, ShardedIndex.load(tmp_path)):
        assert_array_equal(model.kneighbors(X)[1], expected)
    with pytest.raises(ValueError, match="n_probes"):
        index.set_params(estimator__n_probes=0).kneighbors(X)


def test_a_missed_recall_warns_on_the_client(X):
    estimator = gpuknn.IVFPQIndex(pq_dim=1, pq_bits=4, refine_ratio=None, random_state=0)
    with pytest.warns(UserWarning, match="Some shards cannot reach target_recall"):
        ShardedIndex(estimator).fit(X)


def test_index_refuses_bad_input_and_stays_as_it_was(X):
    lazy, index = chunked(X, SIZES), ShardedIndex(gpuknn.NearestNeighbors())
    with pytest.raises(NotFittedError):
        index.kneighbors(X)
    expected = index.fit(lazy).kneighbors(X)
    for rows, message in [(lazy[:, :2] / 0, "infinity"), (lazy[lazy[:, 0] > 99], "0 sample")]:
        with pytest.raises(ValueError, match=message):
            index.fit(rows)
    assert_same_answers(index.kneighbors(X), expected)
    with pytest.raises(ValueError, match="X has 5 features"):
        index.kneighbors(X[:, :5])
    with pytest.raises(ValueError, match="n_neighbors = 601"):
        index.kneighbors(X, 601)
    with pytest.raises(TypeError, match="Use its save method"):
        pickle.dumps(index)
    with pytest.raises(ValueError, match="must be one of gpuknn's NearestNeighbors"):
        ShardedIndex(gpuknn.KMeans()).fit(lazy)
    with pytest.raises(ValueError, match="no kernel"):
        ShardedIndex(gpuknn.NearestNeighbors(metric="precomputed")).fit(lazy)


def test_only_queries_and_answers_travel(client, device, monkeypatch):
    lazy = da.random.default_rng(0).normal(size=(64_000, 16), chunks=(16_000, 16))
    with traffic(monkeypatch, client) as rounds:
        index = ShardedIndex(gpuknn.NearestNeighbors(10)).fit(lazy)
        index.kneighbors(np.eye(16))
        index.kneighbors(np.eye(16), filter=np.ones(64_000, bool))
    _, (_, sent, received), (_, sent_with_filter, _) = rounds
    assert sent < 4 * (16 * 16 * 8 + 1000)
    assert received < 4 * (16 * 10 * 16 + 500)
    assert sent_with_filter - sent < 64_000 / 8 + 4 * 200
    del index
    gc.collect()
    wait_until(lambda: not holders(client, "gpuknn-fit_shard"))


def test_a_save_replaces_the_old_index_only_if_it_succeeds(X, tmp_path, monkeypatch):
    old = ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(X, SIZES))
    new = ShardedIndex(gpuknn.NearestNeighbors()).fit(X[::-1])
    old.save(tmp_path)
    (tmp_path / "notes.txt").touch()
    names = set(os.listdir(tmp_path))

    def full_disk(path):
        assert len(list(tmp_path.glob("[!.]*"))) == len(names) + len(new.shard_sizes_)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("gpuknn.dask._folder.replacing", full_disk)
        with pytest.raises(OSError, match="No space"):
            new.save(tmp_path)
    assert set(os.listdir(tmp_path)) == names
    assert_same_answers(ShardedIndex.load(tmp_path).kneighbors(X), old.kneighbors(X))
    new.save(tmp_path)
    assert set(os.listdir(tmp_path)) & names == {"manifest.json", "notes.txt"}
    loaded = ShardedIndex.load(tmp_path, device="cpu")
    assert loaded.device_ == "cpu"
    assert_array_equal(loaded.predict(X), np.arange(600)[::-1])


def test_saves_to_one_folder_take_turns(X, tmp_path):
    parts = [X[:200], X[200:500], X[500:]]
    indexes = [ShardedIndex(gpuknn.NearestNeighbors()).fit(part) for part in parts]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda index: index.save(tmp_path), indexes * 2))
    saved = ShardedIndex.load(tmp_path)
    (last,) = (index for index in indexes if index.n_samples_fit_ == saved.n_samples_fit_)
    assert_same_answers(saved.kneighbors(X[:9]), last.kneighbors(X[:9]))
    assert len(os.listdir(tmp_path)) == 1 + len(saved.shard_sizes_)


def test_a_shard_that_is_made_again_from_other_rows_is_refused(X, tmp_path):
    changed = X.copy()
    changed[300, 2] += 1
    index, same, other = (
        ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(rows, SIZES))
        for rows in (X, np.asfortranarray(X), changed)
    )
    expected, index._shards = index.kneighbors(X[:9]), same._shards
    assert_same_answers(index.kneighbors(X[:9]), expected)
    index._shards = other._shards
    for call, argument in [(index.kneighbors, X[:9]), (index.save, tmp_path)]:
        with pytest.raises(RuntimeError, match="computed again and now has other rows"):
            call(argument)


def test_a_damaged_folder_is_refused(X, tmp_path):
    good = tmp_path / "good"
    ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(X, (200,) * 3)).save(good)

    def swap(manifest, first, second, _):
        data = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(data)

    def drop_last(manifest, *_):
        fields = json.loads(manifest.read_text())
        del fields["sizes"][-1], fields["digests"][-1]
        manifest.write_text(json.dumps(fields))

    cases = [
        (swap, ValueError, "Shard 0 does not match its checksum"),
        (lambda *files: os.truncate(files[2], 999), ValueError, "Shard 1 does not match"),
        (lambda *files: files[3].unlink(), FileNotFoundError, "Shard 2 is missing"),
        (lambda *files: files[0].unlink(), FileNotFoundError, "has no manifest.json"),
        (lambda *files: files[0].write_text("[1"), ValueError, "is corrupted"),
        (lambda *files: files[0].write_text('{"format": 3}'), ValueError, "newer gpuknn"),
        (drop_last, ValueError, "is corrupted"),
    ]
    for number, (damage, error, message) in enumerate(cases):
        folder = shutil.copytree(good, tmp_path / str(number))
        damage(*sorted(folder.iterdir()))
        with pytest.raises(error, match=message):
            ShardedIndex.load(folder)


def test_shards_compare_hashes_exactly(rng):
    X = np.uint64(2**64 - 9) + rng.integers(0, 8, (40, 4)).astype(np.uint64)
    X[20:, 0] -= np.uint64(3)  # so that the shards number them differently
    true = (X[:, None] != X).mean(axis=2)
    index = ShardedIndex(gpuknn.NearestNeighbors(metric="hamming")).fit(chunked(X, (20, 20)))
    assert_array_equal(index.kneighbors(X)[0], np.sort(true)[:, :5])
    assert_array_equal(index.kneighbors()[0], np.sort(true)[:, 1:6])


@pytest.mark.parametrize(
    "dtype, metric", [("bfloat16", "euclidean"), ("uint8", "bitwise_hamming"), ("bool", "jaccard")]
)
def test_narrow_rows_and_bits(grid, dtype, metric):
    X, estimator = grid.astype(dtype), gpuknn.NearestNeighbors(metric=metric)
    index, model = ShardedIndex(estimator).fit(da.from_array(X, (250, -1))), clone(estimator).fit(X)
    for queries in X[:20], None:
        for found, expected in zip(
            index.kneighbors(queries), model.kneighbors(queries), strict=True
        ):
            assert_array_equal(found, expected, strict=True)
