"""Ids and labels: what is accepted, what is refused, and an index that is updated for ever."""

import gc
import io
import pickle
import tracemalloc
import weakref
from collections import UserDict

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._engines.updates import exclusions
from gpuknn.neighbors import _tuning
from tests.helpers.approximate import dataset, make
from tests.helpers.catalogue import Catalogue
from tests.helpers.changing import all_four, codes_only, index_of, uncalibrated
from tests.helpers.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

LINE = np.arange(8, dtype=np.float32)[:, None]
IDS = 100 - 10 * np.arange(8)


def line(**keys):
    return gpuknn.NearestNeighbors(3).fit(LINE, **keys)


def found(model, **wanted):
    return model.kneighbors(LINE[[0, 7]], **wanted)[1].tolist()


def saved(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.small
def test_ids_go_in_and_come_out(device):
    ids = IDS.copy()
    model = line(ids=ids).add([[0.0], [2.5]], ids=[2**63 - 1, 80]).remove({90})
    ids[:] = 0
    assert found(model) == [[100, 2**63 - 1, 80], [30, 40, 50]]
    assert model.predict([[2.4]]).tolist() == [80]
    assert model.ids_.tolist() == [100, -1, -1, 70, 60, 50, 40, 30, 2**63 - 1, 80]
    assert model.get_vectors(80).tolist() == [2.5]
    assert model.get_vectors([[30, 80], [30, 100]]).tolist() == [[[7], [2.5]], [[7], [0]]]
    assert model.kneighbors_graph([[0]], exclude=[[100]]).indices.tolist() == [8, 9, 3]
    assert model.radius_neighbors([[3]], 1)[1][0].tolist() == [70, 60, 80]
    assert model.radius_neighbors_graph([[3]], 1).indices.tolist() == [3, 4, 9]
    assert model.radius_neighbors_graph([[3]], 1, include=[80]).indices.tolist() == [9]


def test_an_index_transforms_by_row_number(device):
    index = gpuknn.IVFFlatIndex(1, mode="connectivity")
    assert index.fit_transform(LINE, ids=IDS).indices.tolist() == list(range(8))
    assert index.transform(LINE[::-1]).indices.tolist() == list(range(8))[::-1]
    assert index.fit(LINE).predict(LINE).tolist() == index.ids_.tolist() == list(range(8))


@pytest.mark.small
@pytest.mark.parametrize(
    "exclude",
    [
        [[100, 80, 5], []],
        ({80, 100}, None),
        np.array([[100, -1, 80], [-1, -1, -1]], np.int32),
        np.array([[100, 0, 80], [1, 2, 3]]).T.copy().T,
        scipy.sparse.coo_array(([1, 2, 0], ([0, 0, 1], [100, 80, 30])), (2, 101)),
    ],
)
def test_the_forms_of_exclude(device, exclude):
    assert found(line(ids=IDS), exclude=exclude) == [[90, 70, 60], [30, 40, 50]]


@pytest.mark.small
@pytest.mark.parametrize(
    "labels, asked",
    [
        (np.arange(8, dtype=np.uint8) % 2, [1, 0]),
        (np.array(list("abababab")), np.array(["b", "a"])),
        ([[0, 0], "0", (0, "x"), {"0"}, 0, np.array(["0"]), [0], "0"], ["0", 0]),
        (np.array([[-(2**63), 5], [5, 2**63 - 1]] * 4), [2**63 - 1, -(2**63)]),
    ],
)
def test_the_forms_of_labels(device, labels, asked):
    model = line(labels=labels)
    assert found(model, labels=asked) == [[1, 3, 5], [6, 4, 2]]
    assert found(model, labels=asked[0], include=[3, 4, 99]) == [[3, -1, -1]] * 2
    assert found(model, labels=np.array(asked[0])) == [[1, 3, 5], [7, 5, 3]]
    assert found(model, labels=[77, "?"]) == found(line(), labels=asked) == [[-1] * 3] * 2


def test_columns_of_a_table_and_sparse_queries(device):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"id": IDS, "shop": pd.Categorical(list("abababab"))}, index=IDS[::-1])
    model, wanted = line(ids=table.id, labels=table.shop), {"labels": table.shop[:2]}
    assert found(model, **wanted) == [[100, 80, 60], [30, 50, 70]]
    queries, wanted["exclude"] = scipy.sparse.csr_array(LINE[[0, 7]]), [[80], [50]]
    assert model.kneighbors(queries, **wanted)[1].tolist() == [[100, 60, 40], [30, 70, 90]]
    assert [*map(list, model.radius_neighbors(queries, 2, **wanted)[1])] == [[100], [30]]


def test_the_highest_id_on_its_own(device):
    top = 2**63 - 1
    model = line(ids=IDS).add([[3]], ids=[top])
    assert found(model, include=[top]) == [[top, -1, -1]] * 2
    assert model.add([[4]], ids=[top]).get_vectors(top).tolist() == [4]
    assert model.remove(top).n_samples_live_ == 8


def test_rows_are_fetched_while_a_radius_search_drops_the_removed_ones(device):
    model = line(ids=IDS).remove(100)

    class AsAnotherThreadSearches:
        def __array__(self, dtype=None, copy=None):
            model.radius_neighbors(LINE)
            return IDS[1:3]

    assert_array_equal(model.get_vectors(AsAnotherThreadSearches()), LINE[1:3])


def test_a_gap_in_a_column_is_no_label(device):
    pd, pa, pl = map(pytest.importorskip, ["pandas", "pyarrow", "polars"])
    big = 2**60 + 1  # which no float holds
    integers, strings = [None, big] * 4, [None, "a"] * 4
    for label, labels in [
        *((big, pd.Series(integers, dtype=kind)) for kind in ["Int64", "category"]),
        *(("a", pd.Series(strings, dtype=kind)) for kind in [None, "string", "category"]),
        *((big, kind(integers)) for kind in [pa.array, pl.Series]),
        (big, np.ma.masked_array([big] * 8, [True, False] * 4)),
        (big, [pd.Series([each, None], dtype="Int64") for each in integers]),
        ("a", [np.nan, ["a", None]] * 4),
    ]:
        assert found(line(labels=labels), labels=label) == [[1, 3, 5], [7, 5, 3]]
    seen = pd.Series(["ann", "bob"]).map({"ann": [0, 1]})
    assert found(line(), exclude=seen) == [[2, 3, 4], [7, 6, 5]]
    with pytest.raises(ValueError, match="Some are missing"):
        line(ids=pl.Series([None, *range(7)]))
    with pytest.raises(ValueError, match="integer or a string"):
        found(line(labels=strings), labels=pd.Series([None, "a"]))


@pytest.mark.parametrize("kind", ["exact", "flat"])
@pytest.mark.filterwarnings("error")
def test_ids_in_the_place_of_y(device, rng, kind):
    X, ids, model = rng.random((12, 2)), 50 - np.arange(12), uncalibrated(kind, 2)
    with pytest.warns(UserWarning, match=r"fit\(X, ids=ids\)") as caught:
        assert model.fit(X, ids).ids_.tolist() == list(range(12))
    assert caught[0].filename == __file__
    for y in ids % 3, ids / 2, np.arange(12), ids.astype(str), X, object():
        model.fit(X, y)
    assert_array_equal(model.fit(X, ids, ids=ids).ids_, ids)


def test_taking_the_rows_of_a_model_does_not_undo_an_update(device, monkeypatch):
    model, absorb = line(ids=IDS).remove(100), gpuknn.NearestNeighbors._absorb

    def absorb_as_another_thread_adds(draft, *args, **kwargs):
        model.add([[9]], ids=[1])
        absorb(draft, *args, **kwargs)

    monkeypatch.setattr(gpuknn.NearestNeighbors, "_absorb", absorb_as_another_thread_adds)
    assert gpuknn.NearestNeighbors().fit(model).n_samples_fit_ == 7
    assert model.get_vectors(1).tolist() == [9]


@pytest.mark.gpu
def test_arguments_on_a_gpu():
    cupy = pytest.importorskip("cupy")
    keys = {"ids": cupy.asarray(IDS), "labels": cupy.asarray(np.arange(8) % 2)}
    model = gpuknn.NearestNeighbors(2).fit(cupy.asarray(LINE), **keys)
    for dtype in np.int64, np.int32:
        wanted = {"labels": [0, 1], "exclude": [[100, -1], [50, 30]], "include": IDS[IDS != 80]}
        wanted = {name: cupy.asarray(np.array(value, dtype)) for name, value in wanted.items()}
        ids = model.kneighbors(cupy.asarray(LINE[[0, 7]]), **wanted)[1]
        assert ids.get().tolist() == [[60, 40], [70, 90]]
    assert model.get_vectors(ids).get().tolist() == [[[4], [6]], [[3], [1]]]
    assert model.radius_neighbors(cupy.asarray(LINE[[0, 7]]), 4, **wanted)[1][1].tolist() == [70]


@pytest.mark.parametrize("metric", ["jaccard", "hamming"])
def test_stored_rows_come_back_as_they_were_given(device, rng, metric):
    X = rng.random((9, 11)) < 0.5 if metric == "jaccard" else 2**62 + rng.integers(9, size=(9, 2))
    model = gpuknn.NearestNeighbors(1, metric=metric).fit(X[:5], labels=range(5))
    model.add(X[5:], labels=range(5, 9))
    assert_array_equal(model.get_vectors(range(9)), X, strict=True)
    assert model.kneighbors(X, labels=np.arange(9))[1].ravel().tolist() == list(range(9))


@all_four
def test_bad_ids_and_labels_change_nothing(device, kind):
    model, plain = uncalibrated(kind, 2).fit(LINE, ids=IDS, labels=IDS), uncalibrated(kind, 2)
    before, two = pickle.dumps(model), LINE[:2]
    for keys, message in [
        ({"ids": [1]}, r"ids must have shape \(2,\)"),
        ({"ids": [[100], [90]]}, r"ids must have shape \(2,\)"),
        ({"ids": [100, 100]}, "id 100 is given more than once"),
        ({"ids": {100, 90}}, "a set has none"),
        ({"ids": [100, 90], "labels": UserDict({0: "a", 1: "b"})}, "labels must be a sequence"),
        ({"ids": [100, -1]}, "not be negative"),
        ({"ids": [100, 2**63]}, "fit in int64"),
        ({"ids": [100.0, 90.0]}, "must be integer"),
        ({"ids": [100, 90], "labels": [1]}, "labels must have 2 items"),
        ({"ids": [100, 90], "labels": "ab"}, "labels must be a sequence"),
        ({"ids": [100, 90], "labels": [1, 0.5]}, "integer or a string. Got 0.5"),
        ({"ids": [100, 90], "labels": np.ones(2, "M8[ns]")}, "integer or a string"),
        ({"ids": [100, 90], "labels": np.ones(2, "m8[ns]")}, "integer or a string"),
        ({"ids": [100, 90], "labels": np.ones(2, bool)}, "integer or a string. Got True"),
    ]:
        for method in model.add, model.fit:
            with pytest.raises(ValueError, match=message):
                method(two, **keys)
    for call, message in [
        (lambda: model.add(two), "fitted with ids, so add needs them"),
        (lambda: plain.fit(LINE).add(two, ids=[8, 9]), "fitted without ids"),
        (lambda: model.remove([100, 3]), "No row has the id 3"),
        (lambda: model.get_vectors([100, -1]), "No row has the id -1"),
        (lambda: model.get_vectors({100, 90}), "a set has none"),
        (lambda: model.kneighbors(two, labels=[1]), "one for each query"),
        (lambda: model.kneighbors(two, labels=[[1], [2]]), "integer or a string"),
        (lambda: model.kneighbors(two, exclude=[[1]]), "one for each query"),
        (lambda: model.kneighbors(two, exclude=[1, 2]), "a list of ids for each query"),
        (lambda: model.kneighbors(two, include=[[100], [90]]), "all the queries share"),
        (lambda: model.kneighbors(two, include=[[100], [90, 80]]), "one array of ids"),
        (lambda: model.remove(np.ma.masked_equal(IDS, 90)), "masked values"),
        (lambda: model.kneighbors(two, exclude=np.ma.masked_equal([[1], [2]], 2)), "missing"),
        (lambda: model.kneighbors(two, include=IDS > 50), "flatnonzero"),
        (lambda: model.kneighbors(two, target_recall=1.5), "target_recall"),
        (lambda: model.kneighbors([[np.nan]], labels=[3]), "NaN"),
        (lambda: model.radius_neighbors([[np.nan]], 1, include=[]), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert pickle.dumps(model) == before


def test_what_an_estimator_cannot_do_is_refused(device, rng):
    sparse, X = scipy.sparse.csr_array(LINE), dataset(rng, 300, 16, 1)[0]
    with gpuknn.config_context(device="cpu"):
        with pytest.raises(ValueError, match="ids is not available with"):
            gpuknn.NearestNeighbors().fit(sparse, ids=IDS)
        with pytest.raises(ValueError, match="exclude is not available with"):
            gpuknn.NearestNeighbors().fit(sparse).radius_neighbors(sparse, exclude=[[]] * 8)
    with pytest.raises(ValueError, match="KNeighborsClassifier have no labels"):
        gpuknn.KNeighborsClassifier().fit(LINE, IDS // 50).kneighbors(LINE, labels=1)
    index = codes_only(n_probes=2).fit(X)
    with pytest.raises(ValueError, match="store_vectors=None kept only"):
        index.radius_neighbors(X, 1.0)
    with pytest.raises(ValueError, match="target_recall needs n_probes='auto'"):
        index.kneighbors(X, target_recall=0.9)
    with pytest.raises(ValueError, match="radius must be a float"):
        uncalibrated("flat").fit(X).radius_neighbors(X)


def test_a_file_with_impossible_keys_is_not_written(device):
    for damage, message in [
        (lambda run: run.ids.fill(5), "an id of its own"),
        (lambda run: run.labels.rows.fill(1), "ascend for each label"),
        (lambda run: run.labels.rows.fill(8), r"within \[0, 7\]"),
    ]:
        model = line(ids=IDS, labels=IDS // 50)
        damage(model._fitted.changes.main.keys.runs[0])
        with pytest.raises(ValueError, match=message):
            saved(model)


@pytest.mark.parametrize("kind", ["flat", "graph"])
def test_a_target_for_one_call_changes_nothing_else(device, rng, kind):
    X, Q = np.split(rng.normal(size=(1900, 24)).astype(np.float32), [1600])
    model = Catalogue(index_of(kind, target_recall=0.6), X)
    index, before = model.index, model.index.kneighbors(Q)
    kth = np.sort(model.distances(Q))[:, 9:10] * 1.00001
    assert (
        (before[0] <= kth).mean()
        < 0.96
        < (index.kneighbors(Q, target_recall=0.99)[0] <= kth).mean()
    )
    assert_same_bits(index.kneighbors(Q), before)
    loaded = pickle.loads(pickle.dumps(index)).set_params(target_recall=0.99)
    assert_same_bits(index.kneighbors(Q, target_recall=0.99), loaded.kneighbors(Q))


@pytest.mark.parametrize("kind", ["flat", "graph"])
def test_the_recall_holds_beyond_the_excluded_nearest(device, rng, kind, monkeypatch):
    monkeypatch.setattr(_tuning, "plan_queries", lambda k, _: {k: 200, 1: 60})
    X, Q = np.split(rng.normal(size=(3300, 10)).astype(np.float32), [3000])
    model = Catalogue(index_of(kind, target_recall=0.9), X)
    nearest = model.distances(Q).argsort()
    for depth in 1, 10, 30, 100:
        assert model.recall(Q, 10, exclude=nearest[:, :depth]) >= 0.89


def test_the_recall_holds_beyond_a_cluster_that_is_all_excluded(device, rng):
    centres = 1.5 * rng.normal(size=(18, 16))
    rows = centres[rng.integers(18, size=3060)] + rng.normal(size=(3060, 16))
    X, Q = np.split(rows.astype(np.float32), [3000])
    model = Catalogue(index_of("flat"), X)
    assert model.recall(Q, 10, exclude=model.distances(Q).argsort()[:, :300]) >= 0.95


@all_four
def test_a_query_may_exclude_more_than_a_first_search_finds(device, rng, kind, monkeypatch):
    monkeypatch.setattr(exclusions, "FIRST_DEPTH", 4)
    X, Q = dataset(rng, 600, 8, 40)
    model = Catalogue(index_of(kind), X)
    nearest = model.distances(Q).argsort()
    exclude = [row[: rng.choice([0, 5, 100, 595])] for row in nearest]
    assert model.recall(Q, 10, exclude=exclude) >= (1 if kind == "exact" else 0.93)


@pytest.mark.parametrize("kind", ["exact", "flat", "graph", "codes"])
def test_endless_replacement_keeps_the_size_and_the_recall(device, rng, kind):
    """Each row is replaced three times, on average, and every label is new."""
    X, Q = dataset(rng, 2000, 16, 100)
    index = make("IVFRaBitQIndex", store_vectors=None) if kind == "codes" else index_of(kind)
    model = Catalogue(index, X[:500], np.arange(500), np.arange(500))
    memory, size = index.memory_usage(), len(saved(index))
    for first in range(500, 2000, 50):
        ids = rng.permutation(500)[:50]
        model.add(X[first : first + 50], ids, [f"{first + i}" for i in range(50)])
        assert index.memory_usage() < 2.2 * memory
    assert len(saved(index)) < 1.7 * size
    assert model.recall(Q, 10, estimates=kind == "codes") >= (1 if kind == "exact" else 0.93)


def test_rows_that_codes_refuse_do_not_pile_up_as_they_are_replaced(device, rng):
    X, Q = dataset(rng, 1500, 16, 20)
    model = Catalogue(codes_only(), X, np.arange(1500))
    for _ in range(12):
        far = 500 + rng.normal(size=(60, 16)).astype(np.float32)
        model.add(far, 5000 + rng.permutation(90)[:60], ["far"] * 60)
        assert 60 <= model.index._fitted.changes.recent.count <= 200
    assert model.index._fitted.changes.recent.numbers is not None
    model.index = gpuknn.load(io.BytesIO(saved(model.index)))
    model.remove(np.arange(700)).check_contents(estimates=True)
    mask = rng.random(model.n_numbers) < 0.7
    assert model.recall(Q + 500, 5, filter=mask, labels=["far"] * 20) == 1


def test_a_search_by_label_keeps_no_old_structure_alive(device, rng):
    X, Q = dataset(rng, 900, 8, 5)
    model = uncalibrated("flat").fit(X[:700], labels=np.arange(700) % 2)
    model.kneighbors(Q, labels=0)
    old = weakref.ref(model._fitted.vectors)
    model.add(X[700:], labels=[0] * 200).kneighbors(Q, labels=0)
    gc.collect()
    assert old() is None


def test_rows_that_stay_on_the_host(gpu_device, rng):
    X, Q = dataset(rng, 9000, 30, 20)
    with gpuknn.config_context(memory_limit=1 << 20):
        model = Catalogue(gpuknn.NearestNeighbors(), X, np.arange(9000) * 2, np.arange(9000) % 50)
        assert model.index._fitted.store == "host"
        model.add(Q[:5], np.arange(5), [0] * 5).check_contents()
        wanted = {"labels": np.arange(20), "exclude": model.index.kneighbors(Q, 30)[1]}
        assert model.recall(Q, 5, **wanted) == 1
        model.check_radius(Q, float(np.median(model.distances(Q))), **wanted)


def test_a_replacement_takes_no_memory_for_all_the_rows(device, rng):
    n_rows, new = 300_000, rng.random((10, 5), np.float32)
    ids = rng.permutation(n_rows)
    model = gpuknn.NearestNeighbors().fit(
        rng.random((n_rows, 5), np.float32), ids=ids, labels=ids % 7
    )
    model.add(new, ids=ids[:10], labels=ids[:10]).kneighbors(new)
    tracemalloc.start()
    try:
        model.add(new, ids=ids[5:15], labels=ids[:10]).remove(ids[20:30])
        assert tracemalloc.get_traced_memory()[1] < n_rows // 4
    finally:
        tracemalloc.stop()
