"""The graph index keeps narrow rows and packed bits as they come, through updates and files."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.base.elements import BFLOAT16
from gpuknn._engines.graph import Footprint, Recipe
from tests.helpers.approximate import check_answer, check_rows, dataset, degrees, make
from tests.helpers.graph_model import check_edges, distance_table, make_bits
from tests.helpers.oracle import METRICS, assert_same_bits

pytestmark = [
    pytest.mark.usefixtures("device", "calibrates_small_k"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

BITS = "bitwise_hamming"
NARROW = [np.dtype(each) for each in (np.float16, BFLOAT16, np.int8, np.uint8)]


def narrow(rng, dtype, n, width, n_queries=40):
    offset = 0 if dtype == np.int8 else 100
    return [
        (20 * A + offset).clip(-128, 250).astype(dtype) for A in dataset(rng, n, width, n_queries)
    ]


def fit(X, degree=16, **params):
    return make("CAGRAIndex", **degrees(degree) | params).fit(X)


def bit_recall(result, Q, X, allowed=slice(None)):
    """Assert that the distances are the counts of bits, and return the recall. Ties count."""
    distances, indices = result
    table = distance_table(Q, X, BITS).astype(np.float32)
    assert_array_equal(distances, np.take_along_axis(table, indices, axis=1), strict=True)
    assert (np.diff(np.sort(indices), axis=1) > 0).all(), "row returned twice"
    assert (np.lexsort((indices, distances)) == np.arange(indices.shape[1])).all()
    assert np.isin(indices, np.arange(len(X))[allowed]).all()
    return (distances <= np.sort(table[:, allowed])[:, indices.shape[1] - 1, None]).mean()


def check_copies(index, Q, path):
    index.save(path)
    for twin in (gpuknn.load(path), pickle.loads(pickle.dumps(index))):
        assert_same_bits(twin.kneighbors(Q), index.kneighbors(Q))
        assert twin._fitted.vectors.dtype == index._fitted.vectors.dtype


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("metric", METRICS[1:])
def test_narrow_rows(rng, calibrates_briefly, tmp_path, dtype, metric):
    X, Q = narrow(rng, dtype, 700, 21)
    index = fit(X[:550], metric=metric).add(X[550:690]).add(X[690:])
    assert index._fitted.vectors.dtype == dtype and (index.graph_[:690] >= 0).all()
    assert index.compression_ == (None if dtype.itemsize == 1 else "int8")
    check_answer(index.kneighbors(Q), Q, X, 10, metric)
    check_answer(index.kneighbors(Q + np.float32(0.3)), Q + np.float32(0.3), X, 10, metric)
    check_rows(index.kneighbors(), None, X, 10)
    check_copies(index, Q, tmp_path / "index")


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize(
    "params",
    [
        {"build_algo": "nn_descent", "compression": "int8"},
        {"build_algo": "ivf_pq", "compression": "fp16"},
        {"compression": "pq"},
    ],
    ids=lambda params: params["compression"],
)
def test_narrow_rows_with_every_build_and_copy(rng, dtype, params):
    X, Q = narrow(rng, dtype, 500, 8, 20)
    index = fit(X[:360], itopk_size=48, **params).add(X[360:])
    assert (index._fitted.vectors.dtype, index.compression_) == (dtype, params["compression"])
    check_answer(index.kneighbors(Q), Q, X, 10)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_memory_of_narrow_rows(rng, device, dtype):
    X, _ = narrow(rng, dtype, 1500, 256)
    copy = 256 * (dtype.itemsize == 2 and device != "cpu")
    index = fit(X, itopk_size=32).remove(np.arange(0, 1500, 3))
    entries = len(index.entry_points_) * (4 * 256 + 16) + 4096
    assert index.memory_usage() <= 1000 * (X[0].nbytes + copy + 4 * 16 + 8) + entries


def test_rows_that_a_byte_cannot_hold_widen_the_graph(rng):
    X, Q = narrow(rng, np.uint8, 300, 8, 5)
    index = fit(X, itopk_size=32).add(Q + 0.25)
    assert (index._fitted.vectors.dtype, index.compression_) == (np.float32, "int8")
    distances, indices = index.kneighbors(Q + 0.25, 1)
    assert_array_equal(indices[:, 0], len(X) + np.arange(len(Q)))
    assert not distances.any()


@pytest.mark.parametrize("width, build_algo", [(1, "auto"), (5, "nn_descent"), (32, "auto")])
def test_bits_reach_the_target(rng, width, build_algo):
    """With one byte, most rows are copies, and nearly every distance ties."""
    X, Q = np.split(make_bits(rng, 2200, width), [2000])
    index = fit(X, 8, metric=BITS, build_algo=build_algo)
    assert index.recall_ >= 0.95 and index.compression_ is None
    check_edges(index.graph_, index.entry_points_)
    noise, more = rng.integers(256, size=(2, *Q.shape), dtype=np.uint8)
    others = np.roll(Q, 1, axis=0)
    kinds = Q, X[:200], Q ^ (noise & more), Q & noise | others & ~noise, Q | others, ~Q, noise
    for kind, queries in enumerate(kinds):
        assert bit_recall(index.kneighbors(queries), queries, X) >= 0.93, kind


@pytest.mark.parametrize("build_algo", ["brute_force", "nn_descent"])
@pytest.mark.parametrize("n", [1, 2, pytest.param(50, marks=pytest.mark.small)])
def test_few_rows_of_bits(rng, build_algo, n):
    X, Q = np.split(make_bits(rng, n + 3, 3), [n])
    index = fit(X, 4, metric=BITS, build_algo=build_algo, itopk_size=n)
    assert bit_recall(index.kneighbors(Q, n), Q, X) == 1


def test_bits_are_filtered_updated_and_saved(rng, calibrates_briefly, tmp_path):
    X, Q = np.split(make_bits(rng, 1040, 9), [1000])
    index = fit(X[:800], metric=BITS).add(X[800:990]).add(X[990:]).tune(Q)
    assert (index.graph_[:990] >= 0).all()
    assert bit_recall(index.kneighbors(Q), Q, X) >= 0.93
    for share in (0.7, 0.05):
        allowed = rng.random(len(X)) < share
        assert bit_recall(index.kneighbors(Q, filter=allowed), Q, X, allowed) >= 0.93
    for removed in (slice(0, 50), slice(50, 500)):
        index.remove(np.arange(len(X))[removed])
        assert bit_recall(index.kneighbors(Q), Q, X, slice(removed.stop, None)) >= 0.93
        check_copies(index, Q, tmp_path / "index")
    assert index.memory_usage() < 500 * (9 + 4 * 16 + 16)


def test_bits_as_their_own_queries(rng):
    X = make_bits(rng, 300, 16)
    index = make("CAGRAIndex", 4, metric=BITS, itopk_size=len(X))
    exact = gpuknn.NearestNeighbors(n_neighbors=4, metric=BITS).fit(X)
    graph = index.fit_transform(X)
    assert_same_bits(index.kneighbors(), exact.kneighbors())
    assert_array_equal(graph.data.reshape(-1, 5), exact.kneighbors(X, 5)[0])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32])
def test_bits_must_be_uint8(rng, dtype):
    X = make_bits(rng, 30, 2)
    index = fit(X, metric=BITS, itopk_size=16)
    for method in (index.fit, index.add, index.kneighbors, index.tune):
        with pytest.raises(ValueError, match=f"takes uint8 .* Got {np.dtype(dtype)}"):
            method(X.astype(dtype))


@pytest.mark.parametrize(
    "name, value",
    [("metric", "bitwise_jaccard"), ("compression", "int8"), ("build_algo", "ivf_pq")],
)
def test_what_bits_do_not_take(rng, name, value):
    with pytest.raises(ValueError, match=f"{name}.*'{value}'"):
        fit(make_bits(rng, 30, 2), **{"metric": BITS, name: value})


@pytest.mark.parametrize("dtype, most", [(np.float16, 2600), (np.int8, 1060)])
def test_a_build_needs_no_room_for_wider_rows(dtype, most):
    recipe = Recipe(64, 128, "nn_descent", "auto")
    each = Footprint(768, np.dtype(dtype), recipe, on_host=False).needed(10**6) / 10**6
    assert 768 * np.dtype(dtype).itemsize + 4 * 64 < each < most
