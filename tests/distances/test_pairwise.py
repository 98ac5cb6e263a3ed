"""`pairwise_distances` is exact where the expanded form is not, at any size and for any input.

The tests on `route` take each of the product metrics in turn, in float32. A failure names it.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gpuknn import config_context, pairwise_distances
from gpuknn._core.base.metrics import METRIC_NAMES
from gpuknn._core.device.card import override
from tests.helpers.data import LAYOUTS, normal
from tests.helpers.hostile import CASES, make_data, outlying_queries, tight_distant_clusters
from tests.helpers.ops import small
from tests.helpers.oracle import PRODUCT_METRICS, check_matrix


def check_products(Q, X=None):
    for metric in PRODUCT_METRICS:
        check_matrix(pairwise_distances(Q, X, metric), Q, Q if X is None else X, metric)


@pytest.mark.parametrize(
    "shape",
    [
        *small((1, 1, 1), (3, 97, 5), (33, 130, 70)),
        (97, 3, 21),
        (63, 65, 63),
        (64, 128, 64),
        (129, 127, 65),
        (128, 256, 128),
        (257, 255, 129),
        (255, 257, 257),
        (1, 1030, 300),
        (1100, 2, 31),
        (130, 258, 2100),
    ],
    ids=str,
)
def test_shapes(route, rng, shape):
    m, n, width = shape
    check_products(normal(rng, m, width), normal(rng, n, width))


@pytest.mark.small
def test_zero_and_constant_rows_without_y(route, rng):
    X = normal(rng, 45, 27)
    X[[0, 30]], X[[1, 44]], X[2], X[3] = 0, 0.1, -7, X[4]
    check_products(X)


@pytest.mark.parametrize("case", CASES)
def test_hostile_data(route, case):
    Q, X = make_data(case, 261, 24, "float32")
    check_products(np.vstack([Q, X[::40]]), X)


@pytest.mark.parametrize("case", CASES)
def test_hostile_data_in_float64(device, case):
    Q, X = make_data(case, 261, 24, "float64")
    check_products(np.vstack([Q, X[::40]]), X)


@pytest.mark.parametrize("n_rows", [*small(70), 1301])
def test_a_few_near_pairs(route, rng, n_rows):
    Q, X = normal(rng, n_rows // 4, 48), normal(rng, n_rows, 48)
    gaps = np.array([[0.3], [0.1], [3e-2], [1e-2], [1e-3], [1e-4], [1e-5], [1e-6], [0]])
    near = rng.choice(len(Q), len(gaps), replace=False)
    Q[near] = X[-len(gaps) :] * (1 + gaps * normal(rng, len(gaps), 48))
    check_products(Q, X)


@pytest.mark.parametrize("n_rows", [*small(40), 601])
def test_many_near_pairs(route, rng, n_rows):
    check_products(tight_distant_clusters(rng, n_rows, 33, "float32").astype(np.float32))


def test_every_degree_of_cancellation(route, rng):
    """Wherever a backend starts to repair, some pairs fall just short of it."""
    X = normal(rng, 400, 128) * np.geomspace(1e-3, 3, 400)[:, None]
    X += rng.choice([-1, 1], (400, 1)) * rng.random(128)
    check_products(X.astype(np.float32)[::3], X.astype(np.float32))


def test_rows_with_offsets_of_their_own(route, rng):
    """Correlation subtracts a mean that is far larger than what is left."""
    check_products(normal(rng, 90, 50) + 1e5 * normal(rng, 90, 1))


WIDE = {
    "positive": lambda rng, shape: rng.random(shape),
    "binary": lambda rng, shape: rng.random(shape) < 0.5,
    "constant": lambda rng, shape: rng.normal(size=(shape[0], 1)) * np.ones(shape),
    "rank one": lambda rng, shape: np.outer(rng.normal(size=shape[0]), rng.random(shape[1])),
}


@pytest.mark.parametrize("make", WIDE.values(), ids=WIDE)
def test_long_sums_do_not_drift(route, rng, make):
    """Terms of one sign make the errors of a truncating accumulator add up."""
    X = make(rng, (30, 8192)).astype(np.float32)
    check_products(X[:9], X[7:])


@pytest.mark.parametrize("case", [outlying_queries, tight_distant_clusters])
def test_row_does_not_depend_on_the_batch(route, rng, case):
    Q, X = make_data(case, 1101, 70, "float32")
    for metric in PRODUCT_METRICS:
        whole = pairwise_distances(Q, X, metric)
        for batch in ([0], [35], [9, 3], range(7, 24), rng.integers(len(Q), size=200)):
            assert_array_equal(pairwise_distances(Q[batch], X, metric), whole[batch], metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_batch_size_changes_no_bit_in_a_large_matrix(device, rng, metric):
    """One row is little work and all of them are much, which must not change the arithmetic."""
    Q, X = normal(rng, 1500, 200), normal(rng, 1500, 200)
    whole = pairwise_distances(Q, X, metric)
    assert_array_equal(pairwise_distances(Q[-1:], X, metric), whole[-1:])
    check_matrix(whole[::149], Q[::149], X, metric)


@pytest.mark.parametrize("with_y", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "correlation", "manhattan"])
def test_host_output_in_tiles_equals_the_whole(device, rng, metric, with_y):
    X = normal(rng, 901, 150)
    Y = normal(rng, 703, 150) if with_y else None
    whole = pairwise_distances(X, Y, metric)
    with config_context(memory_limit=1 << 20):
        assert_array_equal(pairwise_distances(X, Y, metric), whole, strict=True)
    check_matrix(whole[::100], X[::100], Y if with_y else X, metric)


def test_output_that_fits_nowhere_gives_its_size(device):
    with pytest.raises(MemoryError, match=r"2,000,000 x 2,000,000 .* 14,901\.2 GiB"):
        pairwise_distances(np.ones((2_000_000, 1), np.float32))


@pytest.mark.parametrize(
    "x_type, y_type",
    [
        *((name, name) for name in ("float16", "int64", "uint8", "bool")),
        ("float16", "float32"),
        ("float32", "float64"),
        ("float64", "float32"),
        ("int32", "float32"),
    ],
)
def test_types(device, rng, x_type, y_type):
    Q, X = (np.abs(9 * normal(rng, n, 6, np.float64)) * (rng.random((n, 6)) < 0.7) for n in (9, 30))
    Q, X = Q.astype(x_type), X.astype(y_type)
    for metric in ("euclidean", "cosine", "manhattan", "jaccard"):
        check_matrix(pairwise_distances(Q, X, metric), Q, X, metric)


def test_lists_and_data_frames(device, rng):
    Q, X = normal(rng, 5, 4, np.float64), normal(rng, 9, 4, np.float64)
    check_matrix(pairwise_distances(Q.tolist(), pd.DataFrame(X)), Q, X)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_no_bit(device, rng, layout):
    Q, X = normal(rng, 11, 6), normal(rng, 50, 6)
    assert_array_equal(pairwise_distances(layout(Q), layout(X)), pairwise_distances(Q, X))


@pytest.mark.small
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", ["sqeuclidean", "manhattan", "chebyshev"])
def test_aligned_rows_give_the_bits_of_unaligned_ones(device, rng, metric, dtype):
    """Columns of zeros align the rows, and add nothing. Both widths end in a short run."""
    Q, X = normal(rng, 5, 37, dtype), normal(rng, 9, 37, dtype)
    with override(search="direct"):
        padded = pairwise_distances(*(np.pad(A, [(0, 0), (0, 3)]) for A in (Q, X)), metric)
        plain = pairwise_distances(Q, X, metric)
    check_matrix(padded, Q, X, metric)
    if device != "cpu":  # whose order of summing depends on the width
        assert_array_equal(padded, plain)


@pytest.mark.small
@pytest.mark.parametrize("precision", ["exact", "3xtf32", "tf32"])
def test_non_finite_values_are_refused(route, rng, precision):
    good = normal(rng, 40, 24)
    for metric, value, word in (
        ("euclidean", np.nan, "NaN"),
        ("sqeuclidean", np.inf, "infinity"),
        ("cosine", -np.inf, "infinity"),
        ("inner_product", np.nan, "NaN"),
        ("correlation", np.inf, "infinity"),
    ):
        bad = good.copy()
        bad[-1, -1] = value
        for pair in ((good, bad), (bad, good), (bad, None)):
            with pytest.raises(ValueError, match=f"Input contains {word}"):
                pairwise_distances(*pair, metric, precision=precision)


@pytest.mark.parametrize(
    "bad, error, message",
    [
        (np.ones((4, 2)), ValueError, "Incompatible dimension for X and Y matrices"),
        (np.ones((0, 3)), ValueError, r"Found array with 0 sample\(s\)"),
        (np.ones(3), ValueError, "Expected 2D array, got 1D array instead"),
        (np.ones((4, 3), complex), ValueError, "Complex data not supported"),
    ],
)
def test_bad_arrays(device, bad, error, message):
    for pair in ((np.eye(3), bad), (bad, np.eye(3))):
        with pytest.raises(error, match=message):
            pairwise_distances(*pair)


@pytest.mark.parametrize(
    "name, valid", [("metric", METRIC_NAMES), ("precision", ["exact", "3xtf32", "tf32"])]
)
def test_unknown_name_lists_the_valid_ones(name, valid):
    with pytest.raises(ValueError, match=f"The '{name}' parameter of pairwise_distances") as caught:
        pairwise_distances(np.eye(3), **{name: "best"})
    assert all(repr(option) in str(caught.value) for option in valid)


@pytest.mark.parametrize(
    "params, message",
    [
        ({"metric": "minkowski", "p": 0}, "The 'p' parameter"),
        ({"metric": "minkowski", "p": np.nan}, "The 'p' parameter"),
        ({"metric": "minkowski", "V": [1, 2, 3]}, r"unexpected keyword arguments \['V'\]"),
        ({"metric": "cosine", "squared": True}, r"unexpected keyword arguments \['squared'\]"),
        ({"device": "tpu"}, "The 'device' parameter"),
        ({"n_jobs": "all"}, "The 'n_jobs' parameter"),
    ],
)
def test_bad_parameter(params, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances(np.eye(3), **params)
