"""``memory_limit`` bounds all that a call allocates on the GPU, or the call raises first."""

import copy
import pickle
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuknn
from gpuknn._core.device.select import select_backend
from tests.helpers.approximate import dataset, degrees
from tests.helpers.changing import index_of, uncalibrated
from tests.helpers.memory import MIB, limited, own_pool, peak_memory
from tests.helpers.oracle import assert_same_bits
from tests.helpers.routes import EMULATED

pytestmark = pytest.mark.usefixtures("gpu_device")
small = pytest.mark.small

INDEXES = {
    "exact": ("exact", {}),
    "flat": ("flat", {}),
    "pq": ("pq", {"pq_bits": 4}),
    "pq-host": ("pq-host", {"pq_bits": 4}),
    "codes": ("pq", {"pq_dim": 32, "pq_bits": 4, "store_vectors": None}),
    "graph": ("graph", degrees(8)),
}
OTHERS = {
    "classifier": gpuknn.KNeighborsClassifier,
    "regressor": gpuknn.KNeighborsRegressor,
    "transformer": gpuknn.KNeighborsTransformer,
    "kmeans": lambda: gpuknn.KMeans(8, max_iter=2, random_state=0),
    "minibatch": lambda: gpuknn.MiniBatchKMeans(8, max_iter=1, random_state=0),
}
every_index = pytest.mark.parametrize("name", INDEXES)


class Scale(NamedTuple):
    limit: int
    width: int
    n_rows: int
    """So many take an eighth of the limit."""

    def rows(self, rng, times=1):
        return dataset(rng, int(times * self.n_rows), self.width, 20)

    def make(self, name):
        if name in OTHERS:
            return OTHERS[name]()
        kind, params = INDEXES[name]
        is_calibrated = self.limit > MIB and name != "codes"
        return (index_of if is_calibrated else uncalibrated)(kind, **params)


@pytest.fixture(
    params=[
        pytest.param(Scale(MIB, 64, 512), marks=small, id="1MiB"),
        pytest.param(Scale(64 * MIB, 128, 16_384), marks=pytest.mark.gpu, id="64MiB"),
    ]
)
def scale(request):
    return request.param


@contextmanager
def peak_of_pool():
    """As `peak_memory`, but of all that CuPy allocates."""
    import cupy

    peak = [0]

    def allocate(size):
        memory = pool.malloc(size)
        peak[0] = max(peak[0], pool.used_bytes())
        return memory

    with own_pool(cupy) as pool, cupy.cuda.using_allocator(allocate):
        yield peak


@contextmanager
def bounded(limit):
    with limited(limit), (peak_memory if EMULATED else peak_of_pool)() as peak:
        yield peak
    assert peak[0] <= limit


def ask(model, Q):
    return (
        model.transform(Q) if isinstance(model, gpuknn.KNeighborsTransformer) else model.predict(Q)
    )


@every_index
def test_an_index_grows_until_it_is_refused(rng, scale, name):
    if EMULATED and name in ("pq-host", "codes"):
        pytest.skip("These are never refused, and take the emulator a minute to grow.")
    X, Q = scale.rows(rng, 8)
    index, step, refusal = scale.make(name), scale.n_rows // 4, None
    with bounded(scale.limit) as peak:
        index.fit(X[: scale.n_rows])
        for first in range(scale.n_rows, len(X), step):
            before = index.kneighbors(Q)
            try:
                index.add(X[first : first + step])
            except MemoryError as error:
                refusal = str(error)
                assert index.n_samples_fit_ == first
                assert_same_bits(index.kneighbors(Q), before)
                break
        gone = np.arange(0, index.n_samples_fit_, 2)
        assert (index.remove(gone).kneighbors(Q)[1] % 2 == 1).all()
        allowed = np.arange(index.n_samples_fit_) % 4 == 1
        assert (index.kneighbors(Q, filter=allowed)[1] % 4 == 1).all()
    assert peak[0] > scale.limit // 8
    if name in ("exact", "pq-host", "codes"):  # Their vectors can stay off the GPU.
        assert refusal is None
    else:
        assert "memory_limit" in refusal and index.n_samples_fit_ > scale.n_rows


@pytest.mark.parametrize(
    "name, remedy", [("flat", "fit an IVFPQIndex"), ("graph", "At most .* such rows would fit")]
)
def test_a_fit_that_is_refused_leaves_the_model(rng, scale, name, remedy):
    X, Q = scale.rows(rng, 24 if name == "graph" else 6)  # Its vectors could stay on the host.
    with bounded(scale.limit):
        index = scale.make(name).fit(X[: scale.n_rows // 2])
        before = index.kneighbors(Q)
        with pytest.raises(MemoryError, match=f"memory_limit.*{remedy}"):
            index.fit(X)
        assert_same_bits(index.kneighbors(Q), before)


@small
def test_codes_that_do_not_fit_are_refused(rng):
    X = rng.random((20_000, 64), np.float32)
    index = uncalibrated("pq", pq_dim=64, pq_bits=4, n_lists=4, store_vectors=None)
    with bounded(MIB), pytest.raises(MemoryError, match=r"codes of 20,000 rows .* lower pq_dim"):
        index.fit(X)
    assert not hasattr(index, "n_samples_fit_")


@pytest.mark.parametrize("name", ["exact", "pq", *OTHERS])
def test_rows_from_the_host_need_not_fit(rng, scale, name):
    X, Q = scale.rows(rng, 10)
    with bounded(scale.limit):
        assert ask(scale.make(name).fit(X, np.arange(len(X)) % 3), Q).shape[0] == len(Q)


@pytest.mark.parametrize("name", [*INDEXES, "classifier"])
def test_loading_is_bounded(rng, scale, tmp_path, name):
    X, Q = scale.rows(rng, 7)
    with gpuknn.config_context(device="cpu" if EMULATED else "cuda"):  # whichever is quick
        model = scale.make(name).fit(X[:-9], np.arange(len(X) - 9) % 3)
        model = model.add(X[-9:]) if name in INDEXES else model
    expected = copy.deepcopy(model).predict(Q)
    model.save(tmp_path / "model")
    for load in (lambda: gpuknn.load(tmp_path / "model"), lambda: copy.deepcopy(model)):
        loaded = load()
        with bounded(scale.limit):
            if name in ("flat", "pq", "graph"):
                with pytest.raises(MemoryError, match="memory_limit"):
                    loaded.predict(Q)
            else:
                assert_array_equal(loaded.predict(Q), expected)
        assert_array_equal(loaded.predict(Q), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*INDEXES, *OTHERS])
def test_input_on_the_gpu_is_not_copied_beyond_the_limit(rng, name):
    cupy, scale = pytest.importorskip("cupy"), Scale(64 * MIB, 128, 16_384)
    X, Q = map(cupy.asarray, scale.rows(rng, 20))
    y, model = np.arange(len(X)) % 3, scale.make(name)
    with bounded(scale.limit):
        assert ask(model.fit(X[: scale.n_rows], y[: scale.n_rows]), Q).shape[0] == len(Q)
        try:
            model.fit(X, y)
        except MemoryError as error:
            assert "memory_limit" in str(error) and name not in ("pq-host", "codes")
        else:  # These keep no copy of the rows there.
            assert name in ("pq-host", "codes", "kmeans", "minibatch")
        assert ask(model, Q).shape[0] == len(Q)


@pytest.mark.gpu
def test_a_result_on_the_gpu_counts_until_it_is_returned(rng):
    cupy = pytest.importorskip("cupy")
    X = cupy.asarray(rng.random((3000, 8), np.float32))
    with limited(8 * MIB):
        model = gpuknn.NearestNeighbors(100).fit(X)
        kept = [(model.kneighbors(X), gpuknn.pairwise_distances(X[:300], X)) for _ in range(4)]
        assert_array_equal(kept[0][1].get(), kept[-1][1].get())
        for call in (lambda: model.kneighbors(X, 1000), lambda: gpuknn.pairwise_distances(X)):
            with pytest.raises(MemoryError, match="memory_limit"):
                call()


@small
def test_each_model_has_the_whole_limit_and_frees_what_it_drops(rng):
    X, Q = dataset(rng, 900, 64, 5)
    with limited():
        models = [uncalibrated("flat").fit(X) for _ in range(4)]
        for _ in range(4):
            models[0].fit(X)
        models.append(pickle.loads(pickle.dumps(models[0])))
        for model in models:
            assert_same_bits(model.kneighbors(Q), models[0].kneighbors(Q))


@small
def test_any_allocation_past_the_limit_is_refused():
    backend = select_backend("cuda")
    with limited():
        rows = backend.empty((600, 1024), np.uint8)[1:]
        with pytest.raises(MemoryError, match=r"needs 0.6 MiB more .* taken 0.6 MiB"):
            backend.empty((600, 1024), np.uint8)
        del rows
        assert backend.empty((1024, 1024), np.uint8).nbytes == MIB
