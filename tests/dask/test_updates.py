"""A ShardedIndex with ids and labels, and as its rows come and go."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn

pytest.importorskip("distributed")

from gpuknn.dask import ShardedIndex, _updates
from gpuknn.dask._numbering import joined, numberings, share_out
from tests.helpers.dask_cluster import SIZES, assert_same_answers, chunked, wait_until


def rows(rng, count):
    """With many copies and ties."""
    return rng.integers(4, size=(count, 4)).astype(np.float32)


@pytest.mark.parametrize("has_ids", [False, True])
def test_updated_shards_equal_one_machine(client, device, rng, tmp_path, has_ids):
    ids = rng.permutation(2000) * 2**40 if has_ids else np.arange(2000)
    X, labels = rows(rng, 600), rng.integers(3, size=600)
    one = gpuknn.NearestNeighbors(6).fit(X, ids=ids[:600] if has_ids else None, labels=labels)
    index = ShardedIndex(gpuknn.NearestNeighbors(6)).fit(
        chunked(X, SIZES), ids=da.from_array(ids[:600], 77) if has_ids else None, labels=labels
    )
    new, tags = rows(rng, 500), [[1, "a"], "a", None, 2, []] * 100
    for model in one, index:
        model.remove(ids[240:260])  # all of the second shard
        model.add(new, ids=ids[400:900] if has_ids else None, labels=tags)
        model.remove(ids[[0, 700]])
    assert min(index.shard_sizes_) > 200
    index.save(tmp_path)
    index = ShardedIndex.load(tmp_path)
    assert (index.n_samples_fit_, index.n_samples_live_) == (1100, one.n_samples_live_)
    assert_array_equal(index.ids_, one.ids_)
    assert_array_equal(
        index.get_vectors(ids[[[1, 899], [500, 1]]]), one.get_vectors(ids[[[1, 899], [500, 1]]])
    )

    mask, Q = rng.random(1100) < 0.7, rows(rng, 8)
    exclude = list(one.kneighbors(Q, 9)[1])
    wanted = {"labels": ["a", 1, 2, "b"] * 2, "exclude": exclude, "include": ids[::2]}
    for queries, each in [(Q, wanted | {"filter": mask}), (None, {"include": ids[::2]})]:
        assert_same_answers(index.kneighbors(queries, **each), one.kneighbors(queries, **each))
    ours = index.kneighbors_graph(labels=2, filter=da.from_array(mask, 300), mode="distance")
    theirs = one.kneighbors_graph(labels=2, filter=mask, mode="distance")
    for name in "indptr", "indices", "data":
        assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_a_refused_update_changes_no_shard(client, device, rng):
    X = rows(rng, 60)
    index = ShardedIndex(gpuknn.NearestNeighbors()).fit(chunked(X, (30, 30)), ids=np.arange(60) + 9)
    expected, bad = index.kneighbors(X), np.vstack([X[1:], [np.nan] * 4])
    for call, message in [
        (lambda: index.add(bad, ids=np.arange(60)), "NaN"),
        (lambda: index.add(X), "fitted with ids"),
        (lambda: index.add(X[:2], ids=[1, 2], labels=[1]), "labels must have 2 items"),
        (lambda: index.remove([9, 8]), "No row has the id 8"),
        (lambda: index.fit(chunked(X, (30, 30)), ids=np.arange(60) % 59), "id 0 is given more"),
        (lambda: index.tune(X), "nothing to tune"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_answers(index.kneighbors(X), expected)


def test_long_integers_come_back_from_some_of_the_shards(client):
    X = 2**62 + np.arange(8)[:, None]
    index = ShardedIndex(gpuknn.NearestNeighbors(metric="hamming")).fit(chunked(X, (4, 4)))
    assert_array_equal(index.get_vectors([1, 2]), X[1:3], strict=True)


def test_ids_in_the_place_of_y(client):
    with pytest.warns(UserWarning, match="looks like ids"):
        ShardedIndex(gpuknn.NearestNeighbors()).fit(da.zeros((12, 2)), da.arange(12) + 9)


def test_tune_and_a_target_for_one_call(X, rng):
    estimator = gpuknn.IVFFlatIndex(n_lists=16, target_recall=0.5, random_state=0)
    index, Q = ShardedIndex(estimator).fit(chunked(X[:300], (150, 150))), rng.normal(size=(300, 6))
    kth = gpuknn.NearestNeighbors().fit(X[:300]).kneighbors(Q)[0][:, -1:] * 1.00001
    assert (index.kneighbors(Q, target_recall=0.99)[0] <= kth).mean() >= 0.98
    assert min(index.shard_recalls_) < 0.99 <= min(index.tune(Q, 0.99).shard_recalls_)
    assert (index.kneighbors(Q)[0] <= kth).mean() >= 0.99


def test_the_scheduler_forgets_old_updates(client, device, rng, monkeypatch):
    def updates(dask_scheduler):
        return {key for key in dask_scheduler.tasks if "gpuknn-updated" in key}

    before = client.run_on_scheduler(updates)
    monkeypatch.setattr(_updates, "_MIN_LOGGED_ROWS", 2500)
    index = ShardedIndex(gpuknn.NearestNeighbors(1)).fit(da.zeros((9, 2)), ids=np.arange(9))
    for step in range(1, 5):
        index.add([[step, step]], ids=[3])
    wait_until(lambda: len(client.run_on_scheduler(updates) - before) == 1)
    assert index.kneighbors([[4, 4]]) == ([[0]], [[3]])


def test_new_rows_even_out_the_shards_in_few_spans():
    sizes, spans = [1000, 10, 400], [(0, 1000), (1, 10), (2, 400)]
    for _ in range(3000):
        for place, count in (new := share_out(3, sizes, spans[-1][0])):
            sizes[place] += count
        spans = joined(spans + new)
    assert max(sizes) < 1.4 * min(sizes)
    assert len(spans) < 25
    owners = np.repeat(*zip(*spans, strict=True))
    for place, numbering in enumerate(numberings(spans)):
        assert_array_equal(
            numbering.to_global(np.arange(sizes[place])), np.flatnonzero(owners == place)
        )
        local = numbering.to_local(np.arange(len(owners)))
        assert_array_equal(local, np.where(owners == place, np.cumsum(owners == place) - 1, -1))
