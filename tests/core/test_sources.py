"""Rows that are read as ``X[start:stop]`` give the models and answers that an array does."""

import gc
import itertools
import pickle
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuknn
from gpuknn import KMeans, MiniBatchKMeans, NearestNeighbors
from gpuknn._core.base.elements import BFLOAT16, FLOAT32
from gpuknn._core.base.types import HostRows
from gpuknn._core.device.select import select_backend
from gpuknn._core.rows import ownership, residence, sources
from gpuknn._core.rows.interchange import on_host
from gpuknn._core.rows.sampling import gather
from gpuknn._core.rows.sources import Source, as_source
from gpuknn._engines.kmeans import dataset as kmeans_dataset
from tests.helpers.approximate import dataset, degrees, make
from tests.helpers.libraries import CuPy, Torch
from tests.helpers.memory import MIB, limited, own_pool

small = pytest.mark.small


class Strict:
    """No more than a source must be. It spoils each slice as the next is read."""

    def __init__(self, X, put=np.array):
        self._X, self._put, self.shape, self.dtype = X, put, X.shape, X.dtype
        self._thread, self._last, self.reads = threading.get_ident(), None, []

    def __getitem__(self, rows):
        assert rows.step is None and 0 <= rows.start < rows.stop <= self.shape[0]
        assert threading.get_ident() == self._thread
        self.reads.append((rows.start, rows.stop))
        if self._last is not None:
            self._last[...] = 1
        self._last = self._put(self._X[rows])
        return self._last

    @property
    def n_read(self):
        return sum(stop - start for start, stop in self.reads)


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    """A few thousand rows take several."""
    monkeypatch.setattr(sources, "_HOST_SLICE_BYTES", 16 << 10)
    with limited(4 * MIB):
        yield


@pytest.fixture
def X(rng):
    return dataset(rng, 600, 8)[0]


@pytest.fixture
def no_room(monkeypatch):
    """Neither the card nor the host holds over 100 kB more."""
    monkeypatch.setattr(residence, "resident_room", lambda *_: 100_000)
    monkeypatch.setattr(ownership, "_SMALL_BYTES", 0)
    monkeypatch.setattr(ownership, "available_bytes", lambda: 100_000)


def assert_same(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert_array_equal(on_host(ours), on_host(theirs), strict=True)


def clusters_of(model):
    return model.cluster_centers_, model.labels_


@small
@pytest.mark.parametrize(
    "dtype, metric",
    [
        (">f4", "euclidean"),
        (BFLOAT16, "cosine"),
        ("i8", "manhattan"),
        ("g", "euclidean"),
        ("u1", "bitwise_hamming"),
        (bool, "jaccard"),
    ],
)
def test_exact_search_fits_adds_and_queries(device, rng, dtype, metric):
    X = rng.integers(0, 2 if dtype is bool else 50, (400, 9)).astype(dtype)
    ours, theirs = NearestNeighbors(metric=metric), NearestNeighbors(metric=metric)
    for model, given in (ours, Strict), (theirs, np.array):
        model.fit(given(X[:200])).add(given(X[200:210])).add(given(X[210:]))
    assert ours.memory_usage() == theirs.memory_usage()
    assert_same(ours.kneighbors(Strict(X[195:215])), theirs.kneighbors(X[195:215]))


def test_the_other_exact_estimators_and_functions(device, X):
    y, Q = np.arange(len(X)) % 3, X[:30]
    for kind in gpuknn.KNeighborsClassifier, gpuknn.KNeighborsRegressor:
        assert_same([kind().fit(Strict(X), y).predict(Strict(Q))], [kind().fit(X, y).predict(Q)])
    for model in gpuknn.LocalOutlierFactor(), gpuknn.DBSCAN(3), gpuknn.HDBSCAN():
        assert_same([model.fit_predict(Strict(X[:90]))], [model.fit_predict(X[:90])])
    assert gpuknn.silhouette_score(Strict(Q), y[:30]) == gpuknn.silhouette_score(Q, y[:30])
    graph = gpuknn.KNeighborsTransformer().fit_transform
    assert (graph(Strict(X)) != graph(X)).nnz == 0
    within = NearestNeighbors(radius=3).fit(X).radius_neighbors_graph
    assert (within(Strict(X)) != within(X)).nnz == 0
    assert_same([gpuknn.pairwise_distances(Strict(Q), X)], [gpuknn.pairwise_distances(Q, X)])


def test_a_metric_with_no_kernel_may_take_nan(X):
    X[3, 2], model = np.nan, NearestNeighbors(metric="nan_euclidean", device="cpu")
    assert_same(model.fit(Strict(X)).kneighbors(Strict(X[:9])), model.fit(X).kneighbors(X[:9]))


def test_long_integers_are_not_rounded(device):
    X = 2**60 + np.arange(12).reshape(6, 2)
    model = NearestNeighbors(1, metric="hamming").fit(Strict(X[:3])).add(Strict(X[3:]))
    assert_array_equal(model.predict(Strict(X)), np.arange(6))
    for other in NearestNeighbors(), KMeans(2):
        with pytest.raises(ValueError, match=r"X\[0:6\].*beyond 2\*\*53"):
            other.fit(Strict(X))


INDEXES = [
    ("IVFFlatIndex", {"n_probes": 3}),
    ("IVFPQIndex", {"store_vectors": None, "pq_dim": 8, "pq_bits": 6, "target_recall": 0.6}),
    ("IVFPQIndex", {"store_vectors": "host", "pq_bits": 4, "n_probes": 3}),
    ("CAGRAIndex", {"itopk_size": 32, **degrees(8)}),
]


@pytest.mark.parametrize("name, params", INDEXES)
def test_an_index_is_that_of_the_array(device, calibrates_briefly, X, name, params):
    answers = []
    for given in Strict, np.array:
        with limited(None):
            model = make(name, **params).fit(rows := given(X[:350]))
            model.add(given(X[350:360])).add(given(X[360:]))
            answers.append(model.kneighbors(X[::20]))
        rows = weakref.ref(rows)
        gc.collect(0)
        assert rows() is None
    assert_same(*answers)


@small
@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize("weights", [None, np.arange(600) % 3], ids=["plain", "weighted"])
def test_k_means_is_that_of_the_array(device, X, kind, weights):
    ours, theirs = (
        kind(3, max_iter=3, random_state=0).fit(rows, sample_weight=weights)
        for rows in (Strict(X), X)
    )
    assert_same(clusters_of(ours), clusters_of(theirs))
    assert_same([ours.predict(Strict(X))], [ours.labels_])
    assert_allclose(ours.transform(Strict(X)), theirs.transform(X), rtol=1e-5, atol=1e-5)
    assert ours.score(Strict(X), None, weights) == pytest.approx(-theirs.inertia_, rel=1e-5)


def test_predict_never_holds_all_the_rows(device, rng):
    X = rng.random((6000, 64), np.float32)
    model, source = KMeans(2, init=X[:2], max_iter=1).fit(X[:50]), Strict(X)
    with limited():
        assert_same([model.predict(source)], [model.predict(X)])
    assert source.n_read == len(X) + 1
    assert max(stop - start for start, stop in source.reads) < len(X) // 4


@small
def test_rows_that_do_not_fit_the_card_are_copied_to_the_host(gpu_device, rng):
    X = rng.random((4000, 40), np.float32)
    expected, source = NearestNeighbors().fit(X).kneighbors(X[:4]), Strict(X)
    with limited():
        model = NearestNeighbors().fit(source)
        assert isinstance(model._fitted.vectors, HostRows)
        assert_same(model.kneighbors(X[:4]), expected)
    assert source.n_read == len(X) + 1


@small
@pytest.mark.parametrize("weights", [None, np.arange(3000) % 5], ids=["plain", "weighted"])
def test_k_means_streams_what_fits_nowhere(gpu_device, request, rng, weights):
    X, model = rng.random((3000, 24), np.float32), KMeans(3, max_iter=2, random_state=0)
    expected, source = clusters_of(clone(model).fit(X, sample_weight=weights)), Strict(X)
    request.getfixturevalue("no_room")
    with limited(MIB):
        assert_same(clusters_of(model.fit(source, sample_weight=weights)), expected)
    assert source.n_read > 3 * len(X)


@small
def test_streamed_mini_batches_share_their_passes(gpu_device, no_room, monkeypatch, rng):
    monkeypatch.setattr(kmeans_dataset, "_POOL_BYTES", 80_000)
    y = np.arange(3000) // 1000
    source = Strict((rng.random((3000, 24)) + 9 * y[:, None]).astype(np.float32))
    model = MiniBatchKMeans(3, batch_size=60, max_iter=1, max_no_improvement=None, random_state=0)
    assert len(set(zip(model.fit_predict(source), y, strict=True))) == 3 == len(set(model.labels_))
    assert model.n_steps_ == 50 and source.n_read < 10 * len(y)


def test_rows_that_must_be_kept_and_fit_nowhere_are_refused_unread(device, no_room, rng):
    source = Strict(rng.random((3000, 24)))
    with pytest.raises(MemoryError, match=r"host memory.*store_vectors=None"):
        NearestNeighbors().fit(source)
    assert source.n_read == 1


def with_value(value):
    def spoil(rows, at):
        rows[at, 1] = value
        return rows

    return spoil


def failing(rows, at):
    raise OSError("bad sector")


FAULTS = {
    "OSError: bad sector": failing,
    r"shape \(\d+, 8\), and not": lambda rows, at: rows[:-1],
    r"shape \(\d+, 7\), and not": lambda rows, at: rows[:, 1:],
    "values of float64": lambda rows, at: rows.astype(float),
    "gave a NoneType": lambda rows, at: None,
    "masked": lambda rows, at: np.ma.masked_equal(rows, rows[at, 0]),
    "NaN in row 577,": with_value(np.nan),
    "infinity in row 577,": with_value(-np.inf),
}


class Faulty(Strict):
    def __init__(self, X, fault):
        super().__init__(X)
        self._fault = fault

    def __getitem__(self, rows):
        part = super().__getitem__(rows)
        return self._fault(part, 577 - rows.start) if rows.start <= 577 < rows.stop else part

    def __array__(self, *args, **kwargs):
        raise AssertionError("It was read whole.")


@pytest.mark.parametrize(
    "model",
    [NearestNeighbors(), make("IVFFlatIndex", n_probes=2), KMeans(3, n_init=1)],
    ids=lambda model: type(model).__name__,
)
def test_a_bad_slice_is_named_and_changes_nothing(device, X, model):
    model = clone(model).fit(X[:100])
    before = pickle.dumps(model)
    for (message, fault), method in itertools.product(FAULTS.items(), ["fit", "add", "predict"]):
        if hasattr(model, method):
            with pytest.raises(ValueError, match=message) as caught:
                getattr(model, method)(Faulty(X, fault))
            start, stop = map(int, caught.value.args[0].split("X[")[1].split("]")[0].split(":"))
            assert start <= 577 < stop
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "X, message",
    [
        (np.ones(5), r"2D source.*\(5,\)"),
        (np.ones((5, 2, 2)), r"2D source.*\(5, 2, 2\)"),
        (np.ones((0, 2)), "at least one row"),
        (np.ones((5, 2), complex), "complex128, and not real"),
    ],
)
def test_a_source_must_be_a_real_matrix(X, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(Strict(X))


def test_other_input_is_not_mistaken_for_a_source(X, tmp_path):
    class Rows:
        shape, dtype = X.shape, X.dtype
        __len__, __getitem__ = X.__len__, X.tolist().__getitem__

    np.save(tmp_path / "X.npy", X)
    table = pytest.importorskip("pandas").DataFrame(X[:, :2], columns=["dtype", "shape"])
    lazy = pytest.importorskip("dask.array").from_array(X, chunks=300)
    others = [X, Rows(), np.load(tmp_path / "X.npy", mmap_mode="r"), table, lazy]
    for other in [*others, scipy.sparse.csr_array(X), scipy.sparse.lil_matrix(X[:2])]:
        assert as_source(other) is other
    assert_array_equal(as_source(X.tolist()), X)
    assert NearestNeighbors(1).fit(Rows()).predict(lazy[7:8]) == [7]


@small
def test_a_sample_takes_one_pass_and_can_be_remembered(device, monkeypatch, rng):
    monkeypatch.setattr(sources, "_GAP_BYTES", 100 * 32)
    X, backend = rng.random((5000, 8), np.float32), select_backend(device)
    numbers = rng.permutation([3, 3, 90, 400, *range(2000, 3000, 7), 4999])
    source = Source(given := Strict(X))

    def assert_gathers(numbers, reads):
        given.reads.clear()
        assert_array_equal(backend.to_numpy(gather(backend, source, numbers, FLOAT32)), X[numbers])
        assert given.reads == reads

    with backend.scope(None):
        assert_gathers(numbers, [(3, 91), (400, 401), (2000, 2512), (2518, 2995), (4999, 5000)])
        source.remember(backend, numbers)
        assert_gathers(numbers[::-2], [])
        given.chunks = 1000, 8
        assert_gathers(np.array([401, 3]), [(3, 402)])


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_real_files(device, X, tmp_path, library):
    module, X = pytest.importorskip(library), X[np.argsort(X[:, 0])]
    if library == "h5py":
        file = module.File(tmp_path / "rows.h5", "w")
        stored = file.create_dataset("rows", data=X, chunks=(64, 8), compression="gzip")
    else:
        stored = module.create_array(tmp_path / "rows.zarr", data=X, chunks=(200, 8))
    assert isinstance(as_source(stored), Source)
    models = NearestNeighbors(), make("IVFFlatIndex", n_probes=2), KMeans(4, random_state=0)
    fitted = [clone(model).fit(stored) for model in models]
    stored[500:501] = np.nan
    for ours, theirs in zip(fitted, models, strict=True):
        assert_same([ours.predict(X)], [theirs.fit(X).predict(X)])
    with pytest.raises(ValueError, match="NaN in row 500,"):
        fitted[0].add(stored)


@pytest.mark.gpu
@pytest.mark.parametrize("library", [CuPy, Torch])
@pytest.mark.parametrize("on", ["cuda", "cpu"])
def test_slices_on_a_gpu_and_on_another_stream(rng, library, on):
    library, X = library(), dataset(rng, 12_000, 32)[0]

    def source():
        return Strict(X, lambda rows: library.late_copy(library.put(rows)))

    for model in NearestNeighbors(), make("IVFFlatIndex", n_probes=3), KMeans(4, random_state=0):
        with limited(8 * MIB), library.side_stream():
            ours, theirs = clone(model.set_params(device=on)).fit(source()), model.fit(X)
            assert_same([ours.predict(X[:99])], [theirs.predict(X[:99])])
    with library.side_stream():
        assert_array_equal(library.get(ours.predict(source())), theirs.labels_)
        assert_allclose(library.get(ours.transform(source())), theirs.transform(X), atol=1e-4)
    X[11_000, 3] = np.nan
    with pytest.raises(ValueError, match="NaN in row 11000,"):
        ours.fit(Strict(X, library.put))


@pytest.mark.gpu
def test_slices_on_a_gpu_do_not_pile_up(rng):
    cupy, X = CuPy().cupy, rng.random((40_000, 64), np.float32)
    model, held = KMeans(3, init=X[:3], max_iter=2), []
    expected = clusters_of(clone(model).fit(X)), NearestNeighbors().fit(X).kneighbors(X[:9])

    def put(rows):
        held.append(pool.used_bytes())
        return cupy.asarray(rows)

    with own_pool(cupy) as pool:
        assert_same(clusters_of(model.fit(Strict(X, put))), expected[0])
        exact = NearestNeighbors().fit(Strict(X[:30_000], put)).add(Strict(X[30_000:], put))
        assert_same(exact.kneighbors(X[:9]), expected[1])
    assert max(held) < X.nbytes // 2
