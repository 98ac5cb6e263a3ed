"""Packed bits, and booleans that gpuknn packs, through the exact estimators and the functions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import gpuknn
from gpuknn import NearestNeighbors
from gpuknn._engines.exact import search
from tests.helpers.memory import limited
from tests.helpers.model_files import Parts
from tests.helpers.oracle import assert_same_bits

every_metric = pytest.mark.parametrize(
    "metric", ["bitwise_hamming", "bitwise_jaccard", "hamming", "jaccard"]
)
on_booleans = pytest.mark.parametrize("metric", ["hamming", "jaccard"])


def booleans(rng, n, width):
    B = rng.random((n, width)) < rng.random((n, 1))
    B[1:3], B[3] = False, True
    return B


def given(B, metric):
    return np.packbits(B, axis=1) if metric.startswith("bitwise") else B


def measured(A, B, metric):
    apart, either = (A[:, None] != B).sum(axis=2), (A[:, None] | B).sum(axis=2)
    whole = {"bitwise_hamming": 1, "hamming": A.shape[1]}.get(metric, np.maximum(either, 1))
    return (apart / whole).astype(np.float32 if metric.startswith("bitwise") else np.float64)


def nearest(distances, k):
    rows = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, rows, axis=1), rows


@every_metric
@pytest.mark.parametrize("width", [3, pytest.param(77, marks=pytest.mark.small), 128, 1000])
def test_answers(device, rng, metric, width):
    B = booleans(rng, 150, width)
    X, expected = np.asfortranarray(given(B, metric)), measured(B[:12], B, metric)
    model = NearestNeighbors(9, metric=metric).fit(X)
    assert model._fitted.vectors.nbytes == 150 * -(-width // 8)
    assert_same_bits(model.kneighbors(X[:12]), nearest(expected, 9))
    assert_array_equal(gpuknn.pairwise_distances(X[:12], X, metric), expected, strict=True)
    rows, distances = gpuknn.pairwise_distances_argmin_min(X[:12], X[12:], metric=metric)
    assert_same_bits((distances[:, None], rows[:, None]), nearest(expected[:, 12:], 1))

    radius = float(np.sort(expected[0])[20])  # Rows lie on the boundary.
    for line, distances, rows in zip(
        expected, *model.radius_neighbors(X[:12], radius), strict=True
    ):
        assert_array_equal(rows, np.flatnonzero(line <= radius))
        assert_array_equal(distances, line[rows], strict=True)


def test_counts_beyond_16_bits(device):
    X = np.array([[0], [255]], np.uint8).repeat(9000, axis=1)
    assert gpuknn.pairwise_distances(X, metric="bitwise_hamming")[0, 1] == 72_000
    assert_array_equal(gpuknn.pairwise_distances(X, metric="bitwise_jaccard"), 1 - np.eye(2))


@every_metric
def test_many_rows_and_batches(device, rng, metric, monkeypatch):
    monkeypatch.setattr(search, "_BATCH_BYTES", 4000)
    B = booleans(rng, 9000, 13)
    found = NearestNeighbors(metric=metric).fit(given(B, metric)).kneighbors(given(B[:70], metric))
    assert_same_bits(found, nearest(measured(B[:70], B, metric), 5))


@every_metric
def test_updates_filters_and_files(device, rng, metric, tmp_path):
    B = booleans(rng, 260, 45)
    X, expected = given(B, metric), measured(B[:10], B, metric)
    model = NearestNeighbors(metric=metric).fit(X[:100]).add(X[100:250]).add(X[250:])
    model.remove([0, 255]).save(tmp_path / "model.gpuknn")
    expected[:, [0, 255]] = np.inf
    allowed = np.arange(260) % 3 == 0
    for each in model, gpuknn.load(tmp_path / "model.gpuknn"), pickle.loads(pickle.dumps(model)):
        assert_same_bits(each.kneighbors(X[:10]), nearest(expected, 5))
        found = each.kneighbors(X[:10], filter=allowed)
        assert_same_bits(found, nearest(np.where(allowed, expected, np.inf), 5))
    distances, rows = model.kneighbors(X[:2], filter=np.zeros(260, bool))
    assert distances.dtype == expected.dtype and np.isinf(distances).all() and (rows == -1).all()

    live = np.delete(B, [0, 255], axis=0)
    among = measured(live, live, metric)
    np.fill_diagonal(among, np.inf)
    assert_array_equal(model.kneighbors()[0], nearest(among, 5)[0], strict=True)
    refitted = NearestNeighbors(metric=metric).fit(model)
    assert_array_equal(refitted.kneighbors()[0], nearest(among, 5)[0], strict=True)


@every_metric
def test_predictions_and_graphs(device, rng, metric):
    B, y = booleans(rng, 90, 30), rng.integers(3, size=90)
    X, (distances, rows) = given(B, metric), nearest(measured(B, B, metric), 5)
    predicted = gpuknn.KNeighborsRegressor(metric=metric).fit(X, y).predict(X)
    assert_allclose(predicted, y[rows].mean(axis=1))
    shares = gpuknn.KNeighborsClassifier(metric=metric).fit(X, y).predict_proba(X)
    assert_allclose(shares, np.eye(3)[y[rows]].mean(axis=1))
    graph = gpuknn.KNeighborsTransformer(n_neighbors=4, metric=metric).fit_transform(X)
    assert_array_equal(graph.data, distances.ravel())


@pytest.mark.small
def test_streamed_bits(gpu_device, rng):
    B = booleans(rng, 8000, 70)
    X = np.packbits(B, axis=1)
    with limited():
        model = NearestNeighbors(metric="bitwise_hamming").fit(X)
        assert model._fitted.store == "host"
        assert_same_bits(model.kneighbors(X[:2]), nearest(measured(B[:2], B, model.metric), 5))


@on_booleans
@pytest.mark.parametrize("values", [(0, 1), (0, 1, 2), (-0.0, 0.5, 1)])
def test_booleans_meet_other_values(device, rng, metric, values):
    B, Q, y = booleans(rng, 60, 21), rng.choice(values, (8, 21)), rng.random(60)

    def reference(A, B):
        return cdist(A != 0, B != 0, metric) if metric == "jaccard" else cdist(A, B, metric)

    model, expected = NearestNeighbors(metric=metric).fit(B[:50]).add(B[50:]), reference(Q, B)
    assert_same_bits(model.kneighbors(Q), nearest(expected, 5))
    graph = model.radius_neighbors_graph(Q, 0.6)
    assert_array_equal(graph.toarray(), expected <= 0.6)
    predicted = gpuknn.KNeighborsRegressor(1, metric=metric).fit(B, y).predict(Q)
    assert_allclose(predicted, y[expected.argmin(axis=1)])
    assert_allclose(gpuknn.pairwise_distances(Q, B, metric), expected, rtol=1e-15, strict=True)
    assert model._fitted.metric.n_booleans == 21

    model.add(B[:3]).remove(7).add(Q)
    expected = reference(np.vstack([Q, B[:4]]), np.vstack([B, B[:3], Q]))
    expected[:, 7] = np.inf
    assert_same_bits(model.kneighbors(Q), nearest(expected[:8], 5))
    assert_same_bits(model.kneighbors(B[:4]), nearest(expected[8:], 5))


@on_booleans
def test_booleans_refuse_nan(device, rng, metric):
    model = NearestNeighbors(metric=metric).fit(booleans(rng, 9, 4))
    for method in model.kneighbors, model.radius_neighbors, model.add:
        with pytest.raises(ValueError, match="NaN"):
            method([[0, 1, np.nan, 0]])
    assert model._fitted.metric.n_booleans == 4


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32])
def test_bits_must_be_uint8(device, dtype):
    X, metric = np.eye(8, dtype=np.uint8), "bitwise_jaccard"
    model = NearestNeighbors(metric=metric).fit(X)
    for call in (
        model.fit,
        model.add,
        model.kneighbors,
        model.radius_neighbors,
        gpuknn.KNeighborsClassifier(metric=metric).fit(X, X[0]).predict,
        lambda other: gpuknn.pairwise_distances(X, other, metric),
        lambda other: gpuknn.pairwise_distances_argmin(other, X, metric=metric),
    ):
        with pytest.raises(ValueError, match=f"takes uint8 .*packbits.* Got {np.dtype(dtype)}"):
            call(X.astype(dtype))


@pytest.mark.parametrize("kind", [gpuknn.IVFFlatIndex, gpuknn.IVFPQIndex, gpuknn.KMeans])
def test_what_has_centres_refuses_bits(kind):
    with pytest.raises(ValueError, match=r"'metric' parameter .* Got 'bitwise_hamming'"):
        kind(metric="bitwise_hamming").fit(np.eye(8, dtype=np.uint8))


@pytest.mark.parametrize(
    "place, change, words",
    [
        ("structure.vectors", lambda rows: rows | 1, "no bits beyond the width"),
        ("structure.vectors", np.float32, "must hold uint8"),
        ("structure.metric.n_booleans", lambda n: n + 1, "must be 13"),
    ],
)
def test_a_file_of_booleans_is_checked(rng, tmp_path, place, change, words):
    path = tmp_path / "model.gpuknn"
    NearestNeighbors(metric="hamming", device="cpu").fit(booleans(rng, 9, 13)).save(path)
    with pytest.raises(ValueError, match=words):
        gpuknn.load(Parts(path).change(place, change).write(path))
