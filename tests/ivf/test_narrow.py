"""Inverted files keep narrow rows as they come, and flat lists hold no copy of them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.base.elements import ELEMENTS
from tests.helpers.approximate import check_answer, dataset, make
from tests.helpers.list_model import AWKWARD_SIZES, Index, make_case
from tests.helpers.list_model import backend as backend
from tests.helpers.oracle import METRICS, assert_same_bits

small = pytest.mark.small

TYPES = ["float16", "bfloat16", "int8", "uint8"]
every_type = pytest.mark.parametrize("dtype", TYPES)


def queries_for(case, rng, count):
    return case._replace(X=case.X.astype(ELEMENTS[case.X.dtype].real)).queries(rng, count)


def check(backend, case, Q, k=5, n_probes=2):
    """The estimates are within the bounds of the model, and the best of them are measured."""
    index = Index(backend, case)
    index.X = case.X.astype(Q.dtype)
    index.check(Q, k, n_probes, None)
    index.check(Q, k, n_probes, min(3 * k, len(case.X)))
    return index


def narrow_dataset(rng, dtype, count, width):
    X, Q = dataset(rng, count, width, 30)
    if "int" in dtype:
        X, Q = (each.clip(-6, 6) * 20 + 128 * (dtype == "uint8") for each in (X, Q))
    return X.astype(dtype), Q.astype(dtype)


def widened(X):
    return X.astype(ELEMENTS[X.dtype].real)


@pytest.mark.parametrize(
    "dtype, metric",
    [
        pytest.param(dtype, metric, marks=[small] if i == j else [])
        for i, dtype in enumerate(TYPES)
        for j, metric in enumerate(METRICS)
    ],
)
def test_residuals_are_formed_from_the_rows(backend, rng, dtype, metric):
    case = make_case(rng, [90, 270, 41], 21, bits=0, metric=metric, dtype=dtype)
    case.X[7] = 0
    index = check(backend, case, queries_for(case, rng, 6))
    assert index.lists.nbytes < 13 * len(case.X)


@every_type
@pytest.mark.parametrize("width", [1, 16, 40, 64, 100, 128, 129, 202, 768, 1000])
def test_widths_and_alignments(backend, rng, dtype, width):
    case = make_case(rng, [270, 20, 70], width, bits=0, dtype=dtype)
    check(backend, case, queries_for(case, rng, 2))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("width", [pytest.param(32, marks=small), 144])
def test_every_row_of_every_list_is_scored(backend, rng, dtype, width):
    case = make_case(rng, AWKWARD_SIZES, width, bits=0, dtype=dtype)
    check(backend, case, queries_for(case, rng, 2), len(case.X), len(AWKWARD_SIZES))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, width", [("float16", 200), ("uint8", 128), ("int8", 300)])
def test_more_tiles_than_a_card_takes_at_once(backend, rng, dtype, width):
    case = make_case(rng, rng.integers(700, size=400), width, bits=0, dtype=dtype)
    narrow, wide = Index(backend, case), Index(backend, case._replace(X=widened(case.X)))
    Q = queries_for(case, rng, 3000)
    assert_same_bits(narrow.search(Q, 5, 20, 30), wide.search(Q, 5, 20, 30))


@small
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("size", [1e-36, 1e30])
def test_rows_at_the_ends_of_the_range(backend, rng, metric, size):
    sizes = {"offset": size, "spread": 3 * size}
    case = make_case(rng, [40, 30], bits=0, metric=metric, dtype="bfloat16", **sizes)
    check(backend, case, queries_for(case, rng, 4))


@small
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_residuals_beyond_fp16_are_clamped(backend, rng, metric):
    case = make_case(rng, [40, 30], 64, bits=0, metric=metric, dtype="float16")
    Q = queries_for(case, rng, 4)
    case.X[:3, 5], case.X[3, 60] = 60_000, -60_000
    check(backend, case, Q, len(case.X))


@pytest.mark.usefixtures("calibrates_briefly")
@pytest.mark.parametrize(
    "name, dtype, params",
    [
        *(("IVFFlatIndex", dtype, {}) for dtype in TYPES),
        ("IVFFlatIndex", "bfloat16", {"metric": "cosine", "n_probes": 12}),
        pytest.param("IVFFlatIndex", "uint8", {"n_lists": 4, "n_probes": 3}, marks=small),
        ("IVFPQIndex", "float16", {"pq_bits": 5}),
        ("IVFPQIndex", "bfloat16", {"pq_bits": 5, "store_vectors": "host"}),
        ("IVFPQIndex", "int8", {"pq_bits": 5, "metric": "inner_product"}),
        ("IVFPQIndex", "uint8", {"pq_bits": 5, "store_vectors": "host"}),
    ],
)
def test_the_type_lasts_through_updates_and_files(device, rng, tmp_path, name, dtype, params):
    X, Q = narrow_dataset(rng, dtype, 600, 12)
    index = make(name, **params).fit(X[:400]).add(X[400:580]).add(widened(X[580:]))
    index.remove(np.arange(300))
    distances, indices = answer = index.kneighbors(Q)
    check_answer((distances, indices - 300), widened(Q), widened(X[300:]), 10, index.metric, 0.85)
    index.save(tmp_path / "index.gpuknn")
    for each in (index, gpuknn.load(tmp_path / "index.gpuknn"), pickle.loads(pickle.dumps(index))):
        assert_same_bits(each.kneighbors(Q), answer)
        assert each._fitted.vectors.dtype == dtype

    between = widened(Q[:1]) + 2.0**-14
    distances, indices = index.add(between).kneighbors(np.vstack([between, widened(X[-1:])]), 1)
    assert index._fitted.vectors.dtype == np.float32
    if index.metric == "euclidean":
        assert_array_equal(indices, [[600], [599]])
        assert not distances.any()


@every_type
def test_a_flat_index_takes_little_more_than_its_rows(device, rng, dtype):
    X, _ = narrow_dataset(rng, dtype, 2000, 64)
    index = make("IVFFlatIndex", n_lists=4, n_probes=1).fit(X)
    assert X.nbytes < index.memory_usage() < X.nbytes + 20 * len(X)
