"""k-means keeps narrow rows as they come, and finds just what it finds on the widened rows."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn import KMeans, MiniBatchKMeans, kmeans_plusplus
from gpuknn._core.base.elements import ELEMENTS
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows.residence import fits_exact
from tests.helpers.clusters import blobs
from tests.helpers.memory import limited, peak_memory

small = pytest.mark.small

TYPES = ["float16", "bfloat16", "int8", "uint8"]
every_type = pytest.mark.parametrize("dtype", [*TYPES, "bool"])
two_types = pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
both_metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def narrow_and_wide(rng, dtype, count=300, width=7):
    """Their values use the whole range of a byte, so that arithmetic in it would wrap."""
    X = rng.normal(size=(6, width))[rng.integers(6, size=count)] + rng.normal(size=(count, width))
    X = (40 * X).clip(-127, 127) + 128 * (dtype == "uint8")
    X = X > 0 if dtype == "bool" else X.astype(dtype)
    return X, X.astype(ELEMENTS[X.dtype].real)


def assert_identical(model, expected):
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert_array_equal(model.labels_, expected.labels_, strict=True)
    assert (model.inertia_, model.n_iter_) == (expected.inertia_, expected.n_iter_)


@small
@two_types
def test_every_route_to_the_nearest_centre(nearest_route, rng, dtype):
    X, wide = narrow_and_wide(rng, dtype)
    models = (KMeans(4, max_iter=3, random_state=0).fit(rows) for rows in (X, wide))
    assert_identical(*models)


@every_type
@both_metrics
@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("width", [2, 37])
def test_fits_and_answers(device, rng, kind, dtype, metric, width):
    X, wide = narrow_and_wide(rng, dtype, width=width)
    weights = rng.choice([0, 0.3, 7], len(X)) if width > 2 else None
    model, expected = (
        kind(3, metric=metric, max_iter=5, random_state=0).fit(rows, sample_weight=weights)
        for rows in (X, wide)
    )
    assert_identical(model, expected)
    assert_array_equal(model.predict(X), expected.predict(wide), strict=True)
    assert_array_equal(model.transform(X), expected.transform(wide), strict=True)
    assert model.score(X) == expected.score(wide)


@every_type
def test_one_column(device, rng, dtype):
    models = (KMeans(2, random_state=0).fit(rows) for rows in narrow_and_wide(rng, dtype, width=1))
    assert_identical(*models)


@two_types
@both_metrics
def test_empty_clusters_take_the_same_rows(device, rng, dtype, metric):
    X, wide = narrow_and_wide(rng, dtype)
    assert_identical(*(KMeans(4, init=X[[0] * 4], metric=metric).fit(rows) for rows in (X, wide)))


@two_types
@pytest.mark.parametrize("first", ["float32", "float64"])
def test_partial_fit_after_rows_of_another_type(device, rng, dtype, first):
    X, wide = narrow_and_wide(rng, dtype)
    model, expected = (
        MiniBatchKMeans(4, random_state=0).partial_fit(wide.astype(first)).partial_fit(rows)
        for rows in (X, wide)
    )
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_, strict=True)
    assert model.score(X) == expected.score(wide)


@every_type
@both_metrics
def test_kmeans_plusplus(device, rng, dtype, metric):
    X, wide = narrow_and_wide(rng, dtype)
    found, expected = (
        kmeans_plusplus(each, 9, metric=metric, random_state=0) for each in (X, wide)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@two_types
def test_a_function_that_seeds_gets_wide_rows(device, rng, dtype):
    X, wide = narrow_and_wide(rng, dtype)

    def init(rows, count, random_state):
        assert_array_equal(rows, wide, strict=True)
        return rows[:count]

    assert_identical(KMeans(3, init=init).fit(X), KMeans(3, init=wide[:3]).fit(wide))


@two_types
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_nearest_of_some_wide_rows(device, rng, dtype, metric):
    X, wide = narrow_and_wide(rng, dtype)
    found, expected = (
        gpuknn.pairwise_distances_argmin_min(rows, wide[:9] + 0.3, metric=metric)
        for rows in (X, wide)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("value, name", [(np.nan, "NaN"), (np.inf, "infinity")])
def test_values_that_are_not_finite(device, rng, dtype, value, name):
    X = blobs(rng).astype(dtype)
    X[11, 2] = value
    with pytest.raises(ValueError, match=name):
        KMeans(3).fit(X)


@small
@two_types
def test_streamed_rows(gpu_device, rng, dtype):
    X, wide = narrow_and_wide(rng, dtype, 7000, 8)
    expected = KMeans(2, max_iter=1, random_state=0).fit(wide)
    with limited():
        assert not fits_exact(select_backend(gpu_device), X.shape, X.dtype)
        assert_identical(KMeans(2, max_iter=1, random_state=0).fit(X), expected)


def test_no_widened_copy_is_made(device, rng):
    X = rng.integers(256, size=(50_000, 128), dtype=np.uint8)
    model = KMeans(2, init=X[:2], max_iter=1)
    if device == "cpu":
        tracemalloc.start()
        try:
            model.fit(X).predict(X)
            peak = tracemalloc.get_traced_memory()[1:]
        finally:
            tracemalloc.stop()
    else:
        with peak_memory() as peak:
            model.fit(X).predict(X)
    assert peak[0] < 5 * X.nbytes
