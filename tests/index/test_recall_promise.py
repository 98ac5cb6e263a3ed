"""The target recall holds for the queries that are asked, whatever they and the rows are like."""

import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits

import gpuknn
from gpuknn._engines.ivf import tiers
from tests.helpers.approximate import dataset, degrees, effort, make, recall
from tests.helpers.oracle import assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("device", "calibrates_small_k"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

N_ROWS, N_QUERIES, WIDTH = 3000, 400, 24
MIN_RECALL = 0.93
NAMES = ["IVFFlatIndex", "IVFPQIndex", "CAGRAIndex"]
# Scalar codes share all but their error bound with product codes. With no GPU, only that is tested.
every_index = pytest.mark.parametrize(
    "name", [*NAMES, pytest.param("IVFRaBitQIndex", marks=pytest.mark.gpu)]
)


def index_for(name, **params):
    """So few rows are hard only for a thin graph, or for short codes."""
    thin = {"CAGRAIndex": degrees(16), "IVFPQIndex": {"pq_bits": 6}}
    return make(name, **thin.get(name, {}) | params)


def topics(count, seed):
    """Rows around 50 topics on a surface of 12 dimensions."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centres, lift = fixed.normal(size=(50, 12)), fixed.normal(size=(12, WIDTH)) / 4
    latent = centres[rng.integers(50, size=count)] + 0.7 * rng.normal(size=(count, 12))
    return (latent @ lift + 0.05 * rng.normal(size=(count, WIDTH))).astype(np.float32)


def unlike_queries(rng, X, count=N_QUERIES):
    """Name queries that differ from a sample of the rows in several ways."""
    Q, noise = topics(count, 2), rng.normal(size=(count, WIDTH))
    kinds = {
        "new rows": Q,
        "rows": X[rng.integers(len(X), size=count)],
        "means of 3": topics(3 * count, 3).reshape(-1, 3, WIDTH).mean(axis=1),
        "means of 3 rows": X[rng.integers(len(X), size=(count, 3))].mean(axis=1),
        "shifted": Q + rng.normal(size=WIDTH) + noise,
        "shrunk": Q / 2,
        "far": 10 * Q,
        "opposite": -Q,
        "half blank": Q * (np.arange(WIDTH) % 2),
    }
    return {kind: queries.astype(np.float32) for kind, queries in kinds.items()}


def copies(rng):
    return topics(N_ROWS // 10, 1).repeat(10, axis=0)


def near_copies(rng):
    return np.tile(topics(N_ROWS // 5, 1), (5, 1)) + 0.01 * rng.normal(size=(N_ROWS, WIDTH))


def large_groups(rng):
    return topics(N_ROWS // 200, 1).repeat(200, axis=0) + 0.01 * rng.normal(size=(N_ROWS, WIDTH))


def frames(rng):
    """Clips of 40 frames, each drifting slowly from its first."""
    steps = 0.02 * rng.normal(size=(N_ROWS // 40, 40, WIDTH))
    return (topics(N_ROWS // 40, 1)[:, None] + steps.cumsum(axis=1)).reshape(-1, WIDTH)


def check_every_kind(index, rng, X, metric="euclidean", count=N_QUERIES):
    for kind, Q in unlike_queries(rng, X, count).items():
        assert recall(index.kneighbors(Q)[1], Q, X, metric) >= MIN_RECALL, kind


@every_index
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.spread
def test_queries_unlike_the_rows(rng, name, metric):
    X = topics(N_ROWS, 1) + np.float32(metric != "euclidean")  # as embeddings share a direction
    index = index_for(name, metric=metric).fit(X)
    check_every_kind(index, rng, X, metric)
    assert recall(index.kneighbors()[1], None, X, metric) >= MIN_RECALL


@every_index
@pytest.mark.parametrize("rows", [copies, near_copies, large_groups, frames])
@pytest.mark.spread
def test_rows_with_relatives(rng, name, rows):
    X = rows(rng).astype(np.float32)
    index, Q = index_for(name).fit(X), topics(N_QUERIES, 2)
    # A query finds all of a group or none, so the mean of a few is unsure.
    check_every_kind(index, rng, X, count=(4 if rows in (copies, near_copies) else 1) * N_QUERIES)
    singly = np.vstack([index.kneighbors(query[None])[1] for query in Q[:200]])
    assert recall(singly, Q[:200], X) >= MIN_RECALL
    assert index.recall_ <= recall(index.kneighbors(Q)[1], Q, X) + 0.03


@every_index
def test_digits_with_copies(name):
    X, Q = np.split(load_digits().data.astype(np.float32), [1300])
    X = X.repeat(6, axis=0)
    assert recall(make(name).fit(X).kneighbors(Q)[1], Q, X) >= MIN_RECALL


@every_index
def test_zero_rows_under_cosine(rng, name):
    X, Q = dataset(rng, 3000, 32, 500, rank=8)
    X[rng.random(len(X)) < 0.6] = 0
    assert (
        recall(index_for(name, metric="cosine").fit(X).kneighbors(Q)[1], Q, X, "cosine")
        >= MIN_RECALL
    )


@pytest.mark.parametrize("name", [*NAMES, "IVFRaBitQIndex"])
def test_a_small_tight_cluster(rng, name):
    """It is too small to show in the calibration, and too tight for any codes."""
    X = topics(N_ROWS, 1)
    X[:90], Q = np.split(X[0] + 1e-3 * rng.normal(size=(190, WIDTH)).astype(np.float32), [90])
    assert recall(index_for(name).fit(X).kneighbors(Q)[1], Q, X) >= MIN_RECALL


@every_index
@pytest.mark.parametrize("shape, share", [("ball", 0.1), ("side", 0.5), ("ball", 0.7)])
@pytest.mark.spread
def test_queries_where_the_rows_were_removed(name, share, shape):
    X, Q = topics(N_ROWS, 1), topics(4 * N_QUERIES, 2)
    depth = (lambda A: A[:, 0]) if shape == "side" else (lambda A: np.linalg.norm(A - X[0], axis=1))
    removed, kept = np.split(depth(X).argsort(), [int(share * N_ROWS)])
    Q, kept = Q[depth(Q).argsort()[: len(Q) // 10]], np.sort(kept)
    found = index_for(name).fit(X).remove(removed).kneighbors(Q)[1]
    assert np.isin(found, kept).all() and recall(kept.searchsorted(found), Q, X[kept]) >= MIN_RECALL


@pytest.mark.parametrize("name", ["IVFFlatIndex", "CAGRAIndex"])
def test_hopeless_queries_get_exact_answers_and_change_no_others(rng, name, monkeypatch):
    monkeypatch.setattr(tiers, "_MIN_DECLINED_LISTS", 1)
    X, usual = topics(N_ROWS, 1), topics(40, 2)
    far = 1e3 * np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][-8:]
    index, both = index_for(name).fit(X), np.vstack([usual, far])
    before = index.kneighbors(both)
    assert_array_equal(before[1][40:], gpuknn.NearestNeighbors(10).fit(X).kneighbors(far)[1])
    index.kneighbors(far.repeat(20, axis=0))
    assert_same_bits(index.kneighbors(both), before)
    assert recall(before[1][:40], usual, X) >= 0.9


@every_index
def test_a_new_target_needs_no_refit(name):
    X, Q = topics(N_ROWS, 1), topics(N_QUERIES, 2)
    index = index_for(name, target_recall=0.7).fit(X)
    before = index.kneighbors(Q)
    assert index.set_params(target_recall=0.995).recall_ is None
    assert recall(index.kneighbors(Q)[1], Q, X) >= 0.985 and index.recall_ >= 0.995
    assert_same_bits(index.set_params(target_recall=0.7).kneighbors(Q), before)


def test_a_new_target_replaces_that_of_tune():
    X, Q = topics(N_ROWS, 1), topics(N_QUERIES, 2)
    index = make("IVFFlatIndex").fit(X).tune(Q, target_recall=0.999).set_params(target_recall=0.8)
    index = pickle.loads(pickle.dumps(index))
    assert_same_bits(
        index.kneighbors(Q), make("IVFFlatIndex", target_recall=0.8).fit(X).kneighbors(Q)
    )


def test_fewer_candidates_are_made_up_for():
    X, Q = topics(N_ROWS, 1), topics(N_QUERIES, 2)
    index = make("IVFPQIndex", pq_bits=5).fit(X).set_params(refine_ratio=1)
    assert recall(index.kneighbors(Q)[1], Q, X) >= MIN_RECALL


@every_index
def test_the_reported_recall_is_never_stale(name):
    X, Q = topics(N_ROWS, 1), topics(N_QUERIES, 2)
    index = index_for(name).fit(X)
    measured = index.recall_
    for params in (effort(name, 1, 10), {"n_neighbors": 3}):
        before = index.get_params()
        assert index.set_params(**params).recall_ is None
        assert index.set_params(**before).recall_ == measured
    index.set_params(target_recall=0.1, **effort(name, 1, 10)).tune(Q)
    assert index.recall_ == pytest.approx(recall(index.kneighbors(Q)[1], Q, X), abs=0.02)
    assert index.add(topics(N_ROWS // 3, 3)).recall_ is None


@every_index
def test_a_remembered_search_follows_the_parameters_and_frees_its_index(name):
    X, Q = topics(300, 1), topics(4, 2)
    parameter = "itopk_size" if name == "CAGRAIndex" else "n_probes"
    index = make(name, **{parameter: 1}).fit(X)
    index.kneighbors(Q)
    setattr(index, parameter, 1.0)
    with pytest.raises(ValueError, match=parameter):
        index.kneighbors(Q)
    setattr(index, parameter, "auto")
    index.target_recall = 1.0
    assert_same_bits(index.kneighbors(Q), gpuknn.NearestNeighbors(10).fit(X).kneighbors(Q))
    assert index.kneighbors(Q, 2)[1].shape == (4, 2)
    structure = weakref.ref(index._fitted)
    del index
    assert structure() is None


@pytest.mark.parametrize("name", ["IVFPQIndex", "IVFRaBitQIndex"])
def test_small_clusters_of_any_tightness(rng, name):
    """Between those that codes blur wholly and those that they resolve are some that mislead."""
    X, spreads = topics(N_ROWS, 1), [1e-3, 5e-3, 1e-2, 3e-2, 0.1]
    queries = []
    for first, spread in zip(range(0, 200, 40), spreads, strict=True):
        cluster = X[first] + spread * rng.normal(size=(190, WIDTH)).astype(np.float32)
        X[first : first + 40] = cluster[:40]
        queries.append(cluster[40:])
    index = make(name).fit(X)
    for spread, Q in zip(spreads, queries, strict=True):
        assert recall(index.kneighbors(Q)[1], Q, X) >= MIN_RECALL, spread
