"""What add and remove do to row numbers, types, attributes and memory, and when they refuse."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

import gpuknn
from gpuknn._core.rows.joined import JoinedRows
from gpuknn._engines.updates.changes import Tail
from tests.helpers.approximate import dataset, degrees
from tests.helpers.changing import (
    KINDS,
    Model,
    all_four,
    codes_only,
    every_kind,
    index_of,
    uncalibrated,
)
from tests.helpers.libraries import from_cupy, from_torch
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("device", "calibrates_briefly")


@pytest.fixture
def data(rng):
    return dataset(rng, 900, 8, 40)


def worn(index, X):
    """Reclaimed once, then grown, and with removed rows both in its structure and in its tail."""
    model = Model(index, X[:500]).remove(np.arange(0, 500, 3)).add(X[500:700]).add(X[700:730])
    return model.remove([1, 499, 600, 700, 729])


@pytest.mark.small
@pytest.mark.parametrize("kind", ["exact", "flat", "graph"])
def test_a_small_life(rng, kind):
    X, Q = dataset(rng, 330, 4, 5, rank=3)
    params = {"flat": {"n_probes": 8}, "graph": {"itopk_size": 24} | degrees(6)}.get(kind, {})
    model = Model(uncalibrated(kind, **params), X[:170]).add(X[170:175]).remove([3, 171])
    model.check(Q, 4)
    model.add(X[175:320]).remove(np.arange(10, 110)).add(X[320:])
    model.check(Q, 4, np.arange(330) % 3 > 0)


@every_kind
def test_rows_are_found_at_once_under_the_next_numbers(data, kind):
    X, Q = data
    model, first = Model(uncalibrated(kind), X[:400]), 400
    for count in (1, 2, 100, 60, 300, 1):
        new = X[first : first + count].copy()
        model.add(new)
        new[:] = np.nan  # The index has a copy.
        first += count
        assert model.index.predict(X[first - 1 : first]) == first - 1
        model.check(Q)


@all_four
def test_without_queries_the_live_rows_are_answered_in_order(data, kind):
    model = worn(uncalibrated(kind), data[0])
    model.check(None, 5)
    distances, indices = model.index.kneighbors(n_neighbors=5)
    graph = model.index.kneighbors_graph(n_neighbors=5, mode="distance")
    assert graph.shape == (730, 730)
    assert_array_equal(np.diff(graph.indptr), 5 * model.alive)
    assert_array_equal(graph.indices, indices.ravel())
    assert_array_equal(graph.data, distances.ravel())


@pytest.mark.parametrize("kind", ["exact", "flat"])
def test_small_batches_change_no_answer(device, rng, kind):
    X, Q = dataset(rng, 1500, 128, 40, dtype="float64")
    params = {"n_lists": 4, "n_probes": 4} if kind == "flat" else {}
    # On a GPU, flat lists cannot stay on the host, and an update holds them twice.
    limit = 6 * 2**20 if (kind, device) == ("flat", "cuda") else 2**20
    with gpuknn.config_context(memory_limit=limit):
        model = Model(uncalibrated(kind, **params), X[:900]).remove([5, 700]).add(X[900:1450])
        model.remove(np.arange(800, 1300)).add(X[1450:]).remove([0, 1460])
        model.check(Q, minimum=1)
        model.check(None, 3, minimum=1)


@all_four
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_other_metrics(data, kind, metric):
    worn(uncalibrated(kind, metric=metric), data[0]).check(data[1])


def test_exact_search_with_a_metric_that_refuses_negative_values(data):
    X, Q = map(np.abs, data)
    index = gpuknn.NearestNeighbors(metric="hellinger").fit(X[:500])
    for bad in (-X[:2], -X[:300]):
        with pytest.raises(ValueError, match="Negative values"):
            index.add(bad)
    expected = gpuknn.NearestNeighbors(metric="hellinger").fit(X[:520]).kneighbors(Q)
    assert_same_bits(index.add(X[500:520]).kneighbors(Q), expected)


@every_kind
def test_removing_everything_and_adding_again(data, kind):
    X, Q = data
    model = Model(index_of(kind), X[:300]).add(X[300:310]).remove(np.arange(310))
    with pytest.raises(ValueError, match=r"n_samples_fit = 0.* the 310 removed rows"):
        model.index.kneighbors(Q, 1)
    model.index = pickle.loads(pickle.dumps(model.index))
    model.add(X[310:313]).check(Q, 3)
    model.add(X[313:]).check(Q)
    model.remove(model.live()[:-1]).check(Q, 1)


@all_four
def test_a_refused_update_changes_nothing(data, kind):
    X, Q = data
    index = worn(uncalibrated(kind), X).index
    before, state = index.kneighbors(Q), dict(vars(index))
    for rows, message in [
        ([2, 730], "no row 730"),
        ([-1, 2], "no row -1"),
        (np.array([2**64 - 1], np.uint64), "int64. Got 18446744073709551615"),
        ([2, 5, 2], "Row 2 is given more than once"),
        ([2, 3], "Row 3 has already been removed"),  # and reclaimed
        ([2, 499], "Row 499 has already been removed"),
        ([2, 729], "Row 729 has already been removed"),
        ([2.0], "must be integer row numbers"),
        (np.ones(730, bool), "flatnonzero"),
        ("2", "must be integer row numbers"),
        (None, "must be integer row numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            index.remove(rows)
    for count in (1, 400):
        for value, message in [(np.nan, "Input X contains NaN"), (np.inf, "contains infinity")]:
            bad = X[:count].copy()
            bad[-1, -1] = value
            with pytest.raises(ValueError, match=message):
                index.add(bad)
    for bad, message in [(X[:5, 1:], "has 7 features"), (X[0], "2D array")]:
        with pytest.raises(ValueError, match=message):
            index.add(bad)
    index.add(X[:0]).remove([])
    assert vars(index).keys() == state.keys()
    assert all(vars(index)[name] is value for name, value in state.items())
    assert_same_bits(index.kneighbors(Q), before)
    assert index.add(Q[:1]).predict(Q[:1]) == 730


@all_four
def test_an_interrupted_update_changes_nothing(data, kind, monkeypatch):
    X, Q = data
    model = worn(uncalibrated(kind), X)
    before = model.index.kneighbors(Q)

    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(JoinedRows, "copy", fail)
        for call, argument in [(model.index.add, X), (model.index.remove, model.live()[:300])]:
            with pytest.raises(KeyboardInterrupt):
                call(argument)
    assert_same_bits(model.index.kneighbors(Q), before)
    model.add(X[730:]).check(Q)


@all_four
def test_an_unfitted_index_refuses(data, kind):
    index = uncalibrated(kind)
    for call in (lambda: index.add(data[0]), lambda: index.remove(0), index.memory_usage):
        with pytest.raises(NotFittedError):
            call()
    assert not hasattr(index, "n_samples_live_")


def test_a_model_that_scikit_learn_searches_refuses(data):
    X = sparse.csr_matrix(data[0])
    with gpuknn.config_context(device="cpu"):
        index = gpuknn.NearestNeighbors().fit(X)
    assert index.n_samples_live_ == 900
    for name, call in [
        ("add", lambda: index.add(X)),
        ("remove", lambda: index.remove(0)),
        ("filter", lambda: index.kneighbors(X, filter=np.ones(900, bool))),
    ]:
        with pytest.raises(ValueError, match=f"{name} is not available with .*sparse"):
            call()


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("kind, dtype", [("exact", "f4"), *((kind, "f8") for kind in KINDS)])
def test_float64_rows_are_not_rounded(data, kind, dtype, count):
    X, Q = data[0].astype(dtype), data[1]
    model = Model(uncalibrated(kind), X[:500]).add(X[500:510]).remove([7])
    new = X[510 : 510 + count].astype(float)
    new[1] = new[0] + 1e-12
    distances, indices = model.add(new).index.kneighbors(new[1:2], 2)
    assert_array_equal(indices, [[511, 510]])
    assert_allclose(distances, [[0, 8**0.5 * 1e-12]], rtol=1e-3)
    assert model.index.kneighbors(Q)[0].dtype == np.float64
    model.add(X[800:810].astype(np.float16)).check(Q)


@every_kind
@pytest.mark.parametrize("count", [2, 200])
def test_values_that_float32_holds_keep_the_type(data, kind, count):
    X, Q = data
    model, twin = (Model(uncalibrated(kind), X[:500]) for _ in range(2))
    new, whole = X[500 : 500 + count], np.abs(4 * X[700:703]).astype(np.uint8)
    for rows in (new.tolist(), whole, whole.tolist(), whole > 2, new.astype(np.float64)):
        model.add(rows)
        twin.add(np.asarray(rows, np.float32))
    assert model.index.memory_usage() == twin.index.memory_usage()
    assert model.index.kneighbors(Q)[0].dtype == np.float32
    assert_same_bits(model.index.kneighbors(Q), twin.index.kneighbors(Q))


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("kind", ["flat", "pq-host", "graph", "codes"])
def test_an_approximate_index_rounds_new_rows_to_its_type(data, kind, count):
    X, Q = data
    index = (codes_only() if kind == "codes" else uncalibrated(kind)).fit(X[:500])
    new = X[500 : 500 + count].astype(np.float64) + 0.1
    twin = copy.deepcopy(index).add(new.astype(np.float32))
    assert index.add(new.tolist()).memory_usage() <= 1.05 * twin.memory_usage()
    assert index.kneighbors(Q)[0].dtype == np.float32
    assert_same_bits(index.kneighbors(Q), twin.kneighbors(Q))


@pytest.mark.parametrize("kind", ["flat", "pq", "graph"])
@pytest.mark.parametrize("metric, value", [("euclidean", -1e39), ("cosine", 1e-50)])
def test_an_approximate_index_refuses_values_beyond_its_type(data, kind, metric, value):
    X = data[0]
    index = uncalibrated(kind, metric=metric).fit(X[:300])
    for count in (1, 200):
        new = X[:count].astype(np.float64)
        new[-1] = value
        with pytest.raises(ValueError, match=f"Row {count - 1} of X .* range of float32"):
            index.add(new)
    with pytest.raises(ValueError, match="contains infinity"):
        index.add([[np.inf] * 8])
    assert index.add([[0.0] * 8, [1e-50] * 7 + [1]]).n_samples_fit_ == 302


@pytest.mark.parametrize("value", [0.1, 2**24 + 1, 1e39, 1e-50])
def test_exact_search_widens_for_one_value_that_float32_would_change(data, value):
    new = [[0] * 8] * 3 + [[0] * 7 + [value]]
    index = gpuknn.NearestNeighbors(1, metric="manhattan").fit(data[0]).add(new)
    assert_same_bits(index.kneighbors(new[-1:]), (np.zeros((1, 1)), np.array([[903]])))


@all_four
def test_fit_forgets_every_update(data, kind):
    X, Q = data
    index = worn(uncalibrated(kind), X).index.fit(X)
    assert index.n_samples_live_ == 900
    assert_same_bits(index.kneighbors(Q), uncalibrated(kind).fit(X).kneighbors(Q))


@pytest.mark.parametrize("kind", ["exact", "pq-host", "graph"])
def test_updates_repeat_and_survive_a_pickle(data, kind):
    X, Q = data
    index, twin = (worn(index_of(kind), X).index for _ in range(2))
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(twin))))
    assert_same_bits(twin.kneighbors(Q), index.kneighbors(Q))
    assert_same_bits(twin.add(X[730:]).kneighbors(Q), index.add(X[730:]).kneighbors(Q))


def test_shallow_copies_grow_apart(data):
    X, Q = data
    first = Model(uncalibrated("exact"), X[:500]).add(X[500:520]).add(X[520:521])
    second = copy.copy(first)
    second.index = copy.copy(first.index)
    first.add(Q[:3])
    second.add(Q[3:6])
    first.check(Q)
    second.check(Q)


def test_many_small_adds_copy_each_row_a_few_times(rng, monkeypatch):
    X = dataset(rng, 6000, 4)[0]
    index, copied = uncalibrated("exact").fit(X[:3000]), []
    append, copy_all = Tail.appended, JoinedRows.copy

    def appended(tail, backend, rows):
        longer = append(tail, backend, rows)
        copied.append(len(rows if longer._buffer is tail._buffer else longer.rows))
        return longer

    monkeypatch.setattr(Tail, "appended", appended)
    monkeypatch.setattr(JoinedRows, "copy", lambda rows: copied.append(len(rows)) or copy_all(rows))
    for part in np.split(X[3000:], 1000):
        index.add(part)
    assert sum(copied) < 15 * 3000
    assert_array_equal(index.predict(X[::50]), np.arange(0, 6000, 50))


@pytest.mark.parametrize("kind", ["exact", "flat", "graph"])
def test_queries_and_updates_from_several_threads(data, kind, device):
    X, Q = data
    index = index_of(kind, device=device).fit(X[:400])

    def update(first):
        for start in range(first, first + 200, 25):
            index.add(X[400:425]).remove(np.arange(start, start + 20))

    def query(_):
        for _ in range(15):
            distances, indices = index.kneighbors(Q)
            rows = X[np.where(indices < 400, indices, 400 + (indices - 400) % 25)]
            assert_allclose(distances, np.linalg.norm(rows - Q[:, None], axis=2), rtol=1e-4)

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work, first) for work in (query, update) for first in (0, 200)]
    for job in jobs:
        job.result()
    assert (index.n_samples_fit_, index.n_samples_live_) == (800, 480)


@pytest.mark.parametrize("kind", ["flat", "pq"])
def test_list_sizes_count_the_live_rows(data, kind):
    model = worn(uncalibrated(kind), data[0])
    sizes = model.index.list_sizes_
    assert (sizes.shape, sizes.sum()) == ((model.index.n_lists_,), model.alive.sum())
    assert_array_equal(pickle.loads(pickle.dumps(model.index)).list_sizes_, sizes)
    assert model.index.transform(data[1]).shape == (40, 730)
    assert len(model.index.get_feature_names_out()) == 730


def test_the_graph_is_in_row_numbers(data):
    model = worn(uncalibrated("graph"), data[0])
    edges, entries = model.index.graph_, model.index.entry_points_
    numbers = np.arange(730)
    is_held = (numbers < 700) & ((numbers % 3 > 0) | (numbers >= 500))
    assert edges.shape == (730, 12)
    assert_array_equal(edges[~is_held], -1)
    assert edges[is_held].min() >= 0 and is_held[edges[is_held]].all() and is_held[entries].all()
    lengths = np.linalg.norm(model.rows[edges[is_held, 0]] - model.rows[is_held], axis=1)
    assert lengths.mean() < np.linalg.norm(model.rows[1:] - model.rows[:-1], axis=1).mean() / 2


@every_kind
def test_memory_is_reclaimed_once_a_quarter_is_dead(rng, kind):
    X = dataset(rng, 1200, 64)[0]
    params = {"exact": {}, "graph": {"itopk_size": 16}}.get(kind, {"n_probes": 4})
    index = uncalibrated(kind, **params).fit(X[:1100])
    fitted = index.memory_usage()
    assert type(fitted) is int and X[:1100].nbytes <= fitted < 2.5 * X.nbytes
    grown = index.add(X[1100:]).memory_usage()
    assert grown >= fitted + X[1100:].nbytes
    assert index.remove(np.arange(299)).memory_usage() >= grown
    assert index.remove(299).memory_usage() < 0.9 * fitted


def test_codes_alone_grow_and_shrink(data):
    X, Q = data
    model = worn(codes_only(), X)
    assert copy.deepcopy(model.index).memory_usage() < X[:730].nbytes  # with no tail prepared
    assert model.recall(Q, estimates=True) >= 0.7
    assert model.recall(None, estimates=True) >= 0.7
    model.index = pickle.loads(pickle.dumps(model.index))
    model.remove(model.live()).add(X[730:])
    assert model.recall(Q, estimates=True) >= 0.7


def test_a_rebuild_keeps_the_fitted_metric_and_store(data):
    X, Q = data
    model = Model(index_of("pq"), X[:100])
    model.index.set_params(metric="cosine", store_vectors=None)
    model.add(X[100:]).check(Q)


def test_radius_search_sees_the_updates(data):
    X, Q = data
    model = worn(uncalibrated("exact"), X)
    for queries in (Q, None, Q):
        expected = model.distances(queries) <= 1.5
        found = model.index.radius_neighbors(queries, 1.5, return_distance=False)
        assert [sorted(rows) for rows in found] == [list(np.flatnonzero(e)) for e in expected]
        graph = model.index.radius_neighbors_graph(queries, 1.5).toarray()
        assert graph.shape[1] == len(model.rows)
        assert_array_equal(graph[model.alive] if queries is None else graph, expected)
        model.add(Q[:2]).check(Q)
    model.remove(model.live())
    assert model.index.radius_neighbors_graph(Q, np.inf).nnz == 0
    with pytest.raises(ValueError, match="Every row has been removed"):
        model.index.radius_neighbors()


def test_fitting_on_an_updated_estimator_takes_its_live_rows(data):
    X, Q = data
    model = worn(uncalibrated("exact"), X)
    expected = uncalibrated("exact").fit(X[model.live()]).kneighbors(Q)
    assert_same_bits(uncalibrated("exact").fit(model.index).kneighbors(Q), expected)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_on_the_gpu(data, kind, library):
    xp = pytest.importorskip(library)
    if library == "torch" and not xp.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")

    def put(array):
        return xp.asarray(array) if library == "cupy" else xp.from_numpy(array).cuda()

    def get(result):
        return from_cupy(xp, result) if library == "cupy" else from_torch(xp, result, where)

    (X, Q), mask = data, np.arange(730) % 4 > 0
    where, expected = put(Q).device, worn(uncalibrated(kind), X).index
    index = uncalibrated(kind).fit(put(X[:500])).remove(put(np.arange(0, 500, 3, np.int32)))
    index.add(put(X[500:700])).add(put(X[700:730])).remove(put(np.array([1, 499, 600, 700, 729])))
    strided = put(mask.repeat(2))[::2]
    assert_same_bits(get(index.kneighbors(put(Q))), expected.kneighbors(Q))
    assert_same_bits(index.kneighbors(Q, filter=put(mask)), expected.kneighbors(Q, filter=mask))
    assert_same_bits(get(index.kneighbors(filter=strided)), expected.kneighbors(filter=mask))
    with pytest.raises(ValueError, match="boolean mask"):
        index.kneighbors(Q, filter=put(mask.astype(np.uint8)))
    bad = put(X[:3].copy())
    bad[-1, -1] = np.nan
    with pytest.raises(ValueError, match="Input X contains NaN"):
        index.add(bad)
