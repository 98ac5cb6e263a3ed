"""Votes, averages and tables of labels, against plain Python."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuknn._core.device.cpu import parallel
from gpuknn._core.device.cpu.backend import CpuBackend
from gpuknn._engines.exact.ops import look_up
from gpuknn._engines.votes import cpu as votes
from gpuknn._engines.votes.ops import (
    Voters,
    any_weightless,
    average_targets,
    class_shares,
    distinct_labels,
    vote,
)
from tests.helpers.ops import backend_of, device_layouts, layouts, some_small, upload

small = pytest.mark.small

N_ROWS = 500
TABLE_TYPES = ["bool", "i1", "u1", "i2", "u2", "f2", "i4", "u4", "f4", "i8", "u8", "f8"]
WEIGHTINGS = [("uniform", None), *itertools.product(["distance", "given"], ["f4", "f8"])]

every_weighting = pytest.mark.parametrize("weighting, dtype", WEIGHTINGS)


@pytest.fixture
def backend(device):
    with backend_of(device) as backend:
        yield backend


def make_voters(rng, n_queries, k, weighting, dtype):
    """Half the queries have values that are powers of two, so that their classes often tie."""
    indices = rng.integers(N_ROWS, size=(n_queries, k))
    if weighting == "uniform":
        return Voters(indices)
    values = rng.uniform(0.1, 3, indices.shape)
    values[::2] = 2.0 ** rng.integers(-1, 2, values[::2].shape)
    return Voters(indices, weighting, values.astype(dtype))


def in_turn(values, weighting="given", dtype="f8"):
    """Voters whose neighbours are the first rows, in order."""
    values = np.array(values, dtype)
    return Voters(np.tile(np.arange(values.shape[1]), (len(values), 1)), weighting, values)


def weights_of(voters):
    if voters.weighting == "uniform":
        return np.ones(voters.indices.shape)
    weights = voters.values.astype(np.float64)
    if voters.weighting == "distance":
        with np.errstate(divide="ignore", over="ignore"):
            weights = 1 / weights
        for row in weights:
            if np.isinf(row).any():
                row[:] = np.isinf(row)
    return weights


def tallies(voters, labels):
    """Yield each query's weight for each class among its neighbours, and its whole weight."""
    for row, weights in zip(
        labels[voters.indices].tolist(), weights_of(voters).tolist(), strict=True
    ):
        sums, total = {}, 0.0
        for label, weight in zip(row, weights, strict=True):
            sums[label] = sums.get(label, 0.0) + weight
            total += weight
        yield sums, total


def heaviest(sums, n_classes):
    """A class with no voters weighs 0, so only the first such can win."""
    absent = itertools.islice((label for label in range(n_classes) if label not in sums), 1)
    return max(sorted([*sums, *absent]), key=lambda label: sums.get(label, 0))


def on_backend(backend, voters):
    values = None if voters.values is None else upload(backend, voters.values)
    return Voters(upload(backend, voters.indices), voters.weighting, values)


def check_vote(backend, voters, labels, classes):
    labels = [np.asarray(column, np.int32) for column in labels]
    tables = ([upload(backend, array) for array in arrays] for arrays in (labels, classes))
    result = backend.to_numpy(vote(backend, on_backend(backend, voters), *tables))
    expected = [
        table[[heaviest(sums, len(table)) for sums, _ in tallies(voters, column)]]
        for column, table in zip(labels, classes, strict=True)
    ]
    assert_array_equal(result, np.stack(expected, axis=1), strict=True)
    return result


def check_shares(backend, voters, labels, n_classes):
    labels = np.asarray(labels, np.int32)
    result = class_shares(backend, on_backend(backend, voters), upload(backend, labels), n_classes)
    result, expected = backend.to_numpy(result), np.zeros((len(voters.indices), n_classes))
    for row, (sums, total) in zip(expected, tallies(voters, labels), strict=True):
        row[list(sums)] = np.array(list(sums.values())) / (total or 1)
    assert_allclose(result, expected, rtol=1e-14, strict=True)
    return result


def check_average(backend, voters, targets):
    result = average_targets(backend, on_backend(backend, voters), upload(backend, targets))
    result, weights = backend.to_numpy(result), weights_of(voters)
    terms = targets[voters.indices] * (weights / weights.sum(axis=1, keepdims=True))[:, :, None]
    expected = terms.sum(axis=1)
    assert (result.shape, result.dtype) == (expected.shape, targets.dtype)
    slack = np.finfo(targets.dtype).eps * abs(expected) + 1e-13 * abs(terms).sum(axis=1)
    assert (abs(result - expected) <= slack).all()
    return result


def check_all(backend, rng, voters, n_classes):
    labels = rng.integers(n_classes, size=N_ROWS)
    check_vote(backend, voters, [labels], [10 * np.arange(n_classes)])
    check_shares(backend, voters, labels, n_classes)
    check_average(backend, voters, rng.normal(size=(N_ROWS, 2)))


@every_weighting
@pytest.mark.parametrize(
    "k, n_classes",
    some_small([(4, 3), (1, 2), (33, 40), (2, 1), (300, 7), (32, 2), (65, 450), (700, 300)], 2),
)
def test_neighbour_and_class_counts(backend, rng, k, n_classes, weighting, dtype):
    check_all(backend, rng, make_voters(rng, 37 if k < 100 else 9, k, weighting, dtype), n_classes)


@pytest.mark.parametrize("n_queries", [pytest.param(1, marks=small), 1025, 15_000])
def test_query_counts(backend, rng, n_queries):
    check_all(backend, rng, make_voters(rng, n_queries, 5, "distance", "f4"), 4)


@small
@pytest.mark.parametrize("k", [2, 6, 64, 200])
def test_first_class_wins_a_tie(backend, k):
    """The nearest neighbour is of the later class, whose value in the table is the lower."""
    labels = np.resize([5, 2], k)
    voters = Voters(np.arange(k)[None])
    assert check_vote(backend, voters, [labels], [-np.arange(7)]) == -2


@small
@pytest.mark.parametrize("k", [5, 40, 130])
def test_weights_are_summed_in_order_and_in_float64(backend, k):
    """Class 1 beats class 0 only if its tiny weights are added before its large one."""
    labels, weights = np.ones(k, int), np.zeros((3, k))
    labels[0], weights[:, 0] = 0, 1
    weights[0, [1, -2, -1]] = 2.0**-53, 2.0**-53, 1
    weights[1, [1, -2, -1]] = 1, 2.0**-53, 2.0**-53
    weights[2, [1, -1]] = 1, 2.0**-40
    winners = check_vote(backend, in_turn(weights, dtype="f4"), [labels], [np.arange(2)])
    assert winners.ravel().tolist() == [1, 0, 1]


@small
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("k", [5, 70])
def test_infinite_weights(backend, rng, k, dtype):
    """A float32 distance is never so small that its float64 inverse overflows."""
    voters = make_voters(rng, 9, k, "distance", dtype)
    voters.values[0, 0] = voters.values[1, :3] = voters.values[2] = voters.values[3, -1] = 0
    voters.values[4, 1:3] = -0.0, 0
    voters.values[5, :2] = np.finfo(dtype).smallest_subnormal * np.array([1, 2], dtype)
    voters.values[6, 1:] = np.inf
    check_all(backend, rng, voters, 4)


@small
def test_only_neighbours_at_distance_zero_count(backend):
    voters, labels = in_turn([[0, 0, 0, 1e-9, 1e-9]], "distance"), [2, 1, 2, 0, 0]
    assert_allclose(check_shares(backend, voters, labels, 4), [[0, 1 / 3, 2 / 3, 0]])
    assert check_average(backend, voters, np.array([[1.0], [2], [6], [50], [70]])) == 3


@small
@pytest.mark.parametrize("k", [6, 45])
@pytest.mark.parametrize("weighting", ["given", "distance"])
def test_negative_weights(backend, rng, weighting, k):
    voters = make_voters(rng, 20, k, weighting, "f8")
    voters.values[:, 1:] *= rng.choice([-1, 1], (20, k - 1))
    voters.values[:, 0] = (1000 if weighting == "given" else 0.001) * rng.choice([-1, 1], 20)
    check_all(backend, rng, voters, 3)


@small
def test_weights_that_sum_to_zero(backend):
    voters, labels = in_turn([[0, 0, 0], [2, -3, 1], [0, 0, 4]]), [1, 0, 2]
    assert check_shares(backend, voters, labels, 3).tolist() == [[0, 0, 0], [-3, 2, 1], [0, 0, 1]]
    assert check_vote(backend, voters, [labels], [np.arange(3)]).ravel().tolist() == [0, 1, 2]


@small
@pytest.mark.parametrize(
    "labels, n_classes, winners",
    [([1, 3, 2], 5, [0, 0, 0]), ([1, 3, 0], 5, [2, 0, 2]), ([1, 2, 0], 3, [2, 0, 2])],
)
def test_class_with_no_voters_weighs_zero(backend, labels, n_classes, winners):
    voters = in_turn([[-3, -1, -2], [0, 0, 0], [-1, 0, -1]])
    assert check_vote(backend, voters, [labels], [np.arange(n_classes)]).ravel().tolist() == winners


def make_table(rng, n, dtype):
    """Values that need every byte of their type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.arange(n) % 2 == 1
    if dtype.kind == "f":
        return rng.normal(size=n).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, n, dtype, endpoint=True)


@small
@pytest.mark.parametrize("dtype", TABLE_TYPES)
def test_several_outputs_of_any_type(backend, rng, dtype):
    sizes = [2, 9, 1]
    labels = [rng.integers(n, size=N_ROWS) for n in sizes]
    classes = [make_table(rng, n, dtype) for n in sizes]
    check_vote(backend, make_voters(rng, 21, 5, "distance", "f4"), labels, classes)


def test_vote_among_a_million_classes(backend, rng):
    """A table of queries by classes would take 160 GB."""
    labels = rng.choice(rng.integers(10**6, size=12), N_ROWS)
    voters, classes = make_voters(rng, 20_000, 3, "uniform", None), np.arange(10**6, dtype="i4")
    check_vote(backend, voters, [labels], [classes])


@every_weighting
@pytest.mark.parametrize(
    "n_outputs, target_type", some_small([(1, "f4"), (1, "f8"), (35, "f8"), (300, "f4")], 2)
)
def test_average(backend, rng, n_outputs, target_type, weighting, dtype):
    targets = (1000 + rng.normal(size=(N_ROWS, n_outputs))).astype(target_type)
    check_average(backend, make_voters(rng, 13, 40, weighting, dtype), targets)


@small
def test_average_of_float32_is_summed_in_float64(backend):
    targets = np.array([[1e8, 3e38], [3, 3e38], [-1e8, 3e38]], "f4")
    assert check_average(backend, Voters(np.arange(3)[None]), targets)[0, 0] == 1


@small
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 1), (300, 3), (5, 70)])
def test_any_weightless(backend, rng, shape, dtype):
    weights = np.zeros(shape, dtype)
    values = rng.choice([-1, np.finfo(dtype).smallest_subnormal, np.nan, np.inf], shape[0])
    weights[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = values
    if shape[1] > 1:
        weights[0] = 0
        weights[0, [0, -1]] = 1, -1
    assert any_weightless(backend, upload(backend, weights)) is False
    for row, zero in (0, 0.0), (-1, -0.0):
        changed = weights.copy()
        changed[row] = zero
        assert any_weightless(backend, upload(backend, changed)) is True


@small
@pytest.mark.parametrize("dtype", TABLE_TYPES)
def test_look_up(backend, rng, dtype):
    table = make_table(rng, 301, dtype)
    for shape in (1,), (700,), (37, 5):
        places = rng.integers(len(table), size=shape)
        places.flat[-1] = len(table) - 1
        result = look_up(backend, upload(backend, table), upload(backend, places))
        assert_array_equal(backend.to_numpy(result), table[places], strict=True)


def check_distinct(backend, column, given=None):
    values, places = distinct_labels(backend, column if given is None else given)
    expected, inverse = np.unique(column, return_inverse=True)
    assert type(values) is np.ndarray
    assert_array_equal(values, expected, strict=True)
    assert_array_equal(backend.to_numpy(places), inverse.astype(np.int32), strict=True)
    return values


def awkward_floats(rng, dtype):
    info = np.finfo(dtype)
    values = [np.nan, np.inf, info.max, 1, info.smallest_subnormal, 0]
    values = np.array([*values, *np.negative(values)], dtype)
    return rng.permutation(values.repeat(9))


@small
@pytest.mark.parametrize("dtype", TABLE_TYPES)
def test_distinct_of_any_type_and_layout(backend, rng, dtype):
    column = rng.choice(make_table(rng, 23, dtype), 400)
    if column.dtype.kind in "iu":
        column[:4] = np.iinfo(dtype).max, np.iinfo(dtype).min, 0, np.iinfo(dtype).max - 1
    for given in layouts(column):
        check_distinct(backend, column, given)


@pytest.mark.parametrize(
    "n, n_values",
    [*some_small([(1, 1), (900, 1), (2000, 10**9)], 1), (200_000, 3), (200_000, 10**5)],
)
def test_distinct_counts(backend, rng, n, n_values):
    check_distinct(backend, rng.integers(n_values, size=n) - n_values // 2)


@small
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_distinct_has_one_zero_and_one_nan(backend, rng, dtype):
    assert len(check_distinct(backend, awkward_floats(rng, dtype))) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TABLE_TYPES)
def test_distinct_of_a_long_column(backend, rng, dtype):
    columns = [rng.choice(make_table(rng, n, dtype), 50_000) for n in (3, 20_000)]
    if dtype.startswith("f"):
        columns.append(awkward_floats(rng, dtype))
    for column in columns:
        for given in (*layouts(column), *device_layouts(column)):
            check_distinct(backend, column, given)


def test_cpu_threads_and_tiles(monkeypatch, rng):
    monkeypatch.setattr(votes, "_TILE_VALUES", 100)
    monkeypatch.setattr(parallel, "_WORK_TO_WAKE_A_THREAD", 1)
    check_all(CpuBackend(3), rng, make_voters(rng, 333, 7, "distance", "f4"), 20)


def test_cpu_vote_has_a_bounded_workspace(rng):
    voters = make_voters(rng, 100_000, 10, "distance", "f4")
    labels, classes = np.arange(N_ROWS, dtype="i4"), np.arange(N_ROWS)
    tracemalloc.start()
    try:
        vote(CpuBackend(1), voters, [labels], [classes])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < voters.indices.nbytes
