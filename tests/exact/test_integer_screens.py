"""Screens on int8 and on bits: they settle what they should, and change no bit of an answer."""

from itertools import cycle, product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.card import override
from gpuknn._engines.exact.gpu import knn, routes
from gpuknn._engines.exact.plan import operand, search
from gpuknn._engines.kmeans.gpu import nearest
from tests.helpers.hostile import CASES, DTYPES, int8_midpoints, make_data, tight_distant_clusters
from tests.helpers.ops import some_small
from tests.helpers.oracle import assert_same_bits
from tests.helpers.routes import EMULATED

METRICS = ["euclidean", "cosine", "inner_product", "sqeuclidean"]
LOOPS = {"own": {}} | ({} if EMULATED else {"mma": {"tile_loop": "mma", "shared_memory": 65536}})


@pytest.fixture(params=LOOPS)
def screens(request, gpu_device, monkeypatch):
    """The operand type and the storage of each screen that is searched, or else the plan's name."""
    made, sized_plan = [], routes._sized_plan

    def recording(runtime, shape, *arguments):
        chosen, size = sized_plan(runtime, shape, *arguments)
        name = type(chosen).__name__
        made.append(shape.screening[:2] if name == "ScreenPlan" else name)
        return chosen, size

    monkeypatch.setattr(routes, "_sized_plan", recording)
    with override(search="screen", **LOOPS[request.param]):
        yield made


def fit(X, metric="euclidean", **forced):
    with override(**forced):
        return gpuknn.NearestNeighbors(4, metric=metric).fit(X)


def assert_as_direct(found, X, Q, metric="euclidean", **options):
    with override(search="direct"):
        assert_same_bits(found, fit(X, metric).kneighbors(Q, found[1].shape[1], **options))


def assert_radius_holds_the_nearest(model, X, Q, metric):
    """A radius search proves nothing afterwards, so a bound that is too tight loses a row."""
    with override(search="direct"):
        direct = fit(X, metric)
        radius = float(np.median(direct.kneighbors(Q)[0][:, -1].astype(float)))
        expected = direct.radius_neighbors(Q, radius, return_distance=False)
    for ours, theirs in zip(
        model.radius_neighbors(Q, radius, return_distance=False), expected, strict=True
    ):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "metric, dtypes, width",
    some_small(product(METRICS, ["ff", "dd", "fd", "ef"], [33, 270, 900]), 9),
)
def test_int8_settles_ordinary_data(screens, rng, metric, dtypes, width):
    rows = rng.normal(size=(1320, width)) * 3 + 2
    X, Q = rows[:1300].astype(dtypes[0]), rows[1300:].astype(dtypes[1])
    found = fit(X, metric, operand="int8").kneighbors(Q)
    assert screens == [("rounded", "packed")]
    assert_as_direct(found, X, Q, metric)


@pytest.mark.parametrize(
    "metric, dtype, width",
    some_small(product(METRICS, ["int8", "uint8"], [16, 100, 208]), 5)
    + list(product(METRICS[:2], ["int8", "uint8"], [768, 1040])),
)
def test_bytes_are_screened_as_they_are(screens, rng, metric, dtype, width):
    limits = np.iinfo(dtype)
    X = rng.integers(limits.min, limits.max + 1, (1300, width), dtype)
    Q = np.vstack([X[:9], X[:9] + rng.normal(0, 30, (9, width))])
    model = fit(X, metric)
    found = model.kneighbors(Q)
    assert screens == [(dtype, "packed" if width % 16 else "in place")]
    assert width % 16 or model.memory_usage() < X.nbytes + 60 * len(X) + 8 * width
    assert_as_direct(found, X.astype(float), Q, metric)
    assert_radius_holds_the_nearest(model, X, Q, metric)


@pytest.mark.parametrize(
    "metric, size", some_small(product(["bitwise_hamming", "bitwise_jaccard"], [1, 13, 96, 176]), 2)
)
def test_bits_are_screened_as_they_are(screens, rng, metric, size):
    X, Q = np.split(rng.integers(0, 256, (1440, size), np.uint8), [1300])
    X[:5], Q[0], Q[1:, 0] = 0, 0, Q[1:, 0] | 1
    model = fit(X, metric)
    model.kneighbors(Q[1:])  # Under Jaccard, nearly all the rows tie for the first.
    assert screens == [("bits", "packed" if size % 16 else "in place")]
    assert_as_direct(model.kneighbors(Q), X, Q, metric)
    assert_radius_holds_the_nearest(model, X, Q, metric)
    assert_array_equal(
        gpuknn.pairwise_distances(Q, X, metric),
        gpuknn.pairwise_distances(Q, X, metric, device="cpu"),
    )


@pytest.mark.parametrize("metric", some_small(["cosine", "bitwise_hamming", "euclidean"], 2))
def test_many_queries_copy_rows_that_are_in_place(screens, rng, monkeypatch, metric):
    X, Q = np.split(rng.integers(0, 256, (3040, 48), np.uint8), [3000])
    monkeypatch.setattr(search, "_MAX_GATHERING", 10)
    monkeypatch.setattr("gpuknn._core.device.gpu.call.workspace_budget", lambda _: 300_001)
    model = fit(X, metric)
    found = model.kneighbors(Q)
    assert [storage for _, storage in screens] == ["in place"]
    assert_as_direct(found, X, Q, metric)
    assert_radius_holds_the_nearest(model, X, Q, metric)


@pytest.mark.small
def test_a_threshold_falls_among_tied_bits(screens, rng):
    """Each row has 10,000 copies, which no list would hold."""
    X = rng.integers(0, 256, (2, 16), np.uint8)[rng.integers(2, size=20_000)]
    found = fit(X, "bitwise_hamming").kneighbors(X[:3] ^ 1)
    assert screens == [("bits", "in place")]
    assert_array_equal(found[1], [np.flatnonzero((row == X).all(axis=1))[:4] for row in X[:3]])


@pytest.mark.parametrize(
    "case, metric, dtype",
    [
        pytest.param(case, metric, dtype, marks=[pytest.mark.small] * ((metric, dtype) == turn))
        for case, turn in zip(CASES, cycle(product(METRICS[:3], DTYPES)))
        for metric, dtype in product(METRICS, DTYPES)
    ],
)
def test_hostile_data(screens, case, metric, dtype):
    Q, X = make_data(case, 500, 20, dtype)
    model = fit(X, metric, operand="int8")
    assert_as_direct(model.kneighbors(Q), X, Q, metric)
    assert_radius_holds_the_nearest(model, X, Q, metric)
    with override(operand="int8", nearest="tensor"):
        nearest_found = gpuknn.pairwise_distances_argmin_min(Q, X, metric=metric)
    assert_as_direct((nearest_found[1][:, None], nearest_found[0][:, None]), X, Q, metric)


@pytest.mark.small
@pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
def test_the_bound_holds_where_all_errors_add_up(screens, metric):
    Q, X = make_data(int8_midpoints, 1000, 96, "float32")
    assert_radius_holds_the_nearest(fit(X, metric, operand="int8"), X, Q, metric)


@pytest.mark.small
def test_what_int8_leaves_goes_to_fp16(screens, rng):
    rows = (rng.normal(size=(9300, 8)) + 60 * (np.arange(9300) % 2)[:, None]).astype("f4")
    X, Q = rows[:9000], rows[9000:]
    found = fit(X, operand="int8").kneighbors(Q)
    assert screens == [("rounded", "packed"), ("float16", "packed")]
    assert_as_direct(found, X, Q)


def test_narrow_rows_are_searched_in_regions_too(screens, rng):
    centres = 3e4 * rng.choice([-1, 1], (3, 24)) * (np.arange(24) < 16)
    X = (centres[np.arange(20_000) % 3] + rng.normal(0, 0.01, (20_000, 24))).astype("f2")
    found = fit(X).kneighbors(X[:300])
    assert screens == [("float16", "packed")] * 4
    assert_as_direct(found, X, X[:300])


@pytest.mark.parametrize("is_hard", [False, True])
def test_a_trial_chooses_the_operand_type(gpu_device, rng, is_hard):
    case = tight_distant_clusters if is_hard else CASES[0]
    Q, X = make_data(case, 200_000, 400, "float32")
    model = fit(X)
    assert model._fitted.placed(None)[1].screening.operand == ("float16" if is_hard else "rounded")
    assert_as_direct(model.kneighbors(Q), X, Q)


@pytest.mark.small
def test_a_trial_counts_what_is_listed(screens, rng, monkeypatch):
    monkeypatch.setattr(operand, "_MIN_TRIAL_VALUES", 0)
    monkeypatch.setattr(operand, "_MIN_TRIAL_ROWS", 0)
    X = (
        rng.integers(0, 4, (3000, 16), np.uint8)
        + np.uint8(250) * (np.arange(3000) % 2 > 0)[:, None]
    )
    model = fit(X)
    assert model._fitted.placed(None)[1].screening.excess > 20
    found = model.kneighbors(X[:20])
    assert screens == [("uint8", "in place"), ("float16", "packed")]
    assert_as_direct(found, X, X[:20])


@pytest.mark.parametrize(
    "forced, dtype, metric",
    some_small(
        [
            ("float16", "f4", "cosine"),
            ("int8", "f2", "euclidean"),
            ("int8", "i1", "inner_product"),
            ("int8", "u1", "bitwise_hamming"),
        ],
        1,
    ),
)
def test_a_short_card_packs_the_rows_for_each_pass(
    screens, rng, monkeypatch, forced, dtype, metric
):
    rows = (rng.random((3010, 48)) * 100).astype(dtype)
    X, Q, allowed = rows[:3000], rows[3000:], rng.random(3000) < 0.7
    monkeypatch.setattr(knn, "fits", lambda backend, size: False)
    model = fit(X, metric, operand=forced)
    assert model.memory_usage() < X.nbytes + 24 * len(X)
    monkeypatch.setattr("gpuknn._core.device.gpu.call.workspace_budget", lambda _: 200_000)
    found, filtered = model.kneighbors(Q), model.kneighbors(Q, filter=allowed)
    assert [storage for _, storage in screens] == ["none", "none"]
    assert_as_direct(found, X, Q, metric)
    assert_as_direct(filtered, X, Q, metric, filter=allowed)
    assert_radius_holds_the_nearest(model, X, Q, metric)


@pytest.mark.parametrize(
    "metric, dtype, n_centres",
    some_small(product(["euclidean", "cosine"], ["f4", "f8"], [3, 1100]), 3),
)
def test_int8_settles_nearest_centres(screens, rng, monkeypatch, metric, dtype, n_centres):
    left, run = [], nearest._run_tensor_plan
    monkeypatch.setattr(
        nearest,
        "_run_tensor_plan",
        lambda call, job, *rest: (left.append(job.points.count), run(call, job, *rest)),
    )
    X, Y = np.split(rng.normal(size=(500 + n_centres, 70)).astype(dtype), [500])
    with override(operand="int8", nearest="tensor"):
        labels, distances = gpuknn.pairwise_distances_argmin_min(X, Y, metric=metric)
        assert sum(left) < len(X) / 10
        X[7, 3] = np.nan
        with pytest.raises(ValueError, match="NaN"):
            gpuknn.pairwise_distances_argmin_min(X, Y, metric=metric)
    assert_as_direct((distances[8:, None], labels[8:, None]), Y, X[8:], metric)
