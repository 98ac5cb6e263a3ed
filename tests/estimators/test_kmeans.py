"""Both k-means classes behave as scikit-learn estimators, on arrays from any library."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.exceptions import NotFittedError

from gpuknn import KMeans, MiniBatchKMeans, kmeans_plusplus, pairwise_distances_argmin_min
from tests.helpers.clusters import assert_same_fit, blobs
from tests.helpers.libraries import STALL_CYCLES
from tests.helpers.processes import in_new_process


@pytest.fixture(params=[KMeans, MiniBatchKMeans])
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return kind(4, max_iter=3, random_state=0)


@pytest.fixture
def X(rng):
    return blobs(rng, 200, dtype="float32")


def test_parameters_are_scikit_learns_and_a_few_more(kind):
    extra = {"metric": "euclidean", "precision": None, "device": "auto"}
    extra |= {"balanced": False} if kind is KMeans else {}
    assert kind().get_params() == getattr(cluster, kind.__name__)().get_params() | extra


@pytest.mark.parametrize(
    "params, message",
    [
        ({"n_clusters": 0}, "'n_clusters' parameter"),
        ({"n_clusters": 201}, "n_samples=200 should be >= n_clusters=201"),
        ({"init": "best"}, "'init' parameter"),
        ({"init": np.zeros((3, 5))}, "does not match the number of clusters 4"),
        ({"init": lambda X, k, random_state: X[:k, :2]}, "number of features of the data 5"),
        ({"init": np.full((4, 5), np.nan)}, "NaN"),
        ({"init": np.full((4, 5), 1e300)}, "too large"),
        ({"n_init": 0}, "'n_init' parameter"),
        ({"tol": -1}, "'tol' parameter"),
        ({"metric": "manhattan"}, "'metric' parameter"),
        ({"precision": "half"}, "'precision' parameter"),
    ],
)
def test_bad_parameters_are_refused(model, X, params, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(device="cpu", **params).fit(X)


@pytest.mark.parametrize(
    "weights, message",
    [
        (np.ones(3), r"shape == \(3,\), expected \(200,\)"),
        (np.ones((200, 2)), "must be 1D"),
        (np.zeros(200), "at least one non-zero"),
        (np.r_[-1, np.ones(199)], "Negative values"),
        (np.nan, "NaN"),
    ],
)
def test_bad_weights_are_refused(model, X, weights, message):
    model.set_params(device="cpu").fit(X)
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match=message):
            method(X, sample_weight=weights)


def test_array_start_runs_once_with_a_warning(device, model, X):
    with pytest.warns(RuntimeWarning, match="only one init"):
        model.set_params(init=X[:4], n_init=3).fit(X)


def test_failed_fit_leaves_the_model_as_it_was(device, model, X):
    bad = np.full((9, 2), np.inf)
    with pytest.raises(ValueError, match="infinity"):
        model.fit(bad)
    with pytest.raises(NotFittedError):
        model.predict(X)
    before = dict(vars(model.fit(X)))
    with pytest.raises(ValueError, match="infinity"):
        model.fit(bad)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())


@pytest.mark.parametrize(
    "dtype, expected",
    [("float16", "float32"), ("float32", "float32"), ("uint8", "float64"), (">f8", "float64")],
)
def test_types_and_layouts(device, model, X, dtype, expected):
    view = np.abs(X * 10).astype(dtype)[::-1, 1::2]
    view.flags.writeable = False
    plain = copy.deepcopy(model).fit(np.ascontiguousarray(view, expected))
    assert_same_fit(model.fit(view), plain)
    assert model.cluster_centers_.dtype == model.transform(view).dtype == expected
    assert_array_equal(model.predict(view), model.labels_, strict=True)
    assert model.device_.partition(":")[0] == device


def test_model_neither_changes_nor_keeps_its_input(device, model, rng):
    X, weights = blobs(rng), rng.random(400)
    init, before = X[:4].copy(), (X.copy(), weights.copy())
    gc.disable()
    try:
        model.set_params(init=init).fit(X, sample_weight=weights)
        assert_array_equal(X, before[0])
        assert_array_equal(weights, before[1])
        assert_array_equal(init, X[:4])
        references = [weakref.ref(X), weakref.ref(weights)]
        del X, weights
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()


def test_queries_follow_centres_that_the_caller_changes(device, model, X):
    model.fit(X).cluster_centers_[0] = X[7]
    assert model.predict(X[7:8]) == [0]
    model.cluster_centers_ = centres = X[:9].astype(np.float64)
    distances = cdist(X, centres)
    assert_array_equal(model.predict(X), distances.argmin(axis=1))
    assert_allclose(model.transform(X), distances, rtol=1e-10)
    assert model.score(X) == pytest.approx(-np.square(distances.min(axis=1)).sum())
    model.cluster_centers_ = centres[:, :2]
    with pytest.raises(ValueError, match="X has 5 features, but cluster_centers_ has 2"):
        model.predict(X)


def test_feature_names_go_in_and_come_out(device, model, X):
    frame = pd.DataFrame(X, columns=list("abcde"), index=range(5, 205))
    result = model.set_output(transform="pandas").fit_transform(frame)
    assert list(model.feature_names_in_) == list("abcde")
    assert list(result.columns) == [f"{type(model).__name__.lower()}{i}" for i in range(4)]
    assert_array_equal(result.index, frame.index)
    assert_array_equal(result.to_numpy().argmin(axis=1), model.labels_)


def test_concurrent_queries(device, model, X):
    model.fit(X)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, np.split(X, 20)))
    assert_array_equal(np.concatenate(results), model.labels_)


def check_pickles_without_a_gpu(models, X, expected):
    asked = "[(m.predict(X), m.labels_, m.device_) for m in models]"
    found = in_new_process(asked, hides_gpu=True, models=models, X=X)
    for (*results, device), labels in zip(found, expected, strict=True):
        assert_array_equal(results, [labels, labels])
        assert device == "cpu"


def test_pickle_opens_in_a_process_with_no_gpu(device, X):
    models = [kind(4, metric="cosine", random_state=0).fit(X) for kind in (KMeans, MiniBatchKMeans)]
    check_pickles_without_a_gpu(models, X, [model.labels_ for model in models])


def test_pickle_from_a_newer_version_is_refused(model):
    with pytest.raises(ValueError, match="Upgrade gpuknn"):
        model.__setstate__(model.__getstate__() | {"__gpuknn__": {"format": 3}})


def check_library(model, X, convert, back):
    """Arrays from ``convert`` give the same bits as NumPy's, in a kind that ``back`` accepts."""
    weights = np.linspace(0.5, 2, len(X))
    plain = copy.deepcopy(model).set_params(init=X[:4]).fit(X, sample_weight=weights)
    rows = convert(X)
    for init in (rows[:4], lambda rows, k, random_state: convert(back(rows)[:k])):
        model.set_params(init=init, n_init=1).fit(rows, sample_weight=convert(weights))
        assert_array_equal(back(model.cluster_centers_), plain.cluster_centers_, strict=True)
        assert_array_equal(back(model.labels_), plain.labels_, strict=True)
    assert_array_equal(back(model.predict(rows)), plain.labels_, strict=True)
    assert_array_equal(model.predict(X), plain.labels_, strict=True)
    assert_array_equal(back(plain.transform(rows)), plain.transform(X), strict=True)
    assert model.score(rows, sample_weight=convert(weights)) == pytest.approx(-plain.inertia_)
    for function in (
        lambda A: kmeans_plusplus(A, 4, random_state=0, device=model.device),
        lambda A: pairwise_distances_argmin_min(A, X[:9], device=model.device),
    ):
        for result, expected in zip(function(rows), function(X), strict=True):
            assert_array_equal(back(result), expected, strict=True)


def test_cpu_tensors_give_cpu_tensors(device, model, X):
    torch = pytest.importorskip("torch")
    check_library(model, X, torch.from_numpy, torch.Tensor.numpy)


@pytest.mark.gpu
class TestDeviceArrays:
    @pytest.fixture
    def cp(self):
        import cupy

        return cupy

    @pytest.mark.parametrize("backend", ["cuda", "cpu"])
    def test_cupy_gives_cupy(self, cp, model, X, backend):
        check_library(model.set_params(device=backend), X, cp.asarray, lambda array: array.get())

    def test_cuda_tensors_give_cuda_tensors(self, model, X):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")

        def back(tensor):
            assert tensor.is_cuda
            return tensor.cpu().numpy()

        check_library(model, X, lambda array: torch.from_numpy(array).cuda(), back)

    def test_pickle_holds_host_arrays(self, cp, X):
        rows = cp.asarray(X)
        models = [kind(4, init=rows[:4]).fit(rows) for kind in (KMeans, MiniBatchKMeans)]
        check_pickles_without_a_gpu(models, X, [model.labels_.get() for model in models])
        assert all(isinstance(model.cluster_centers_, cp.ndarray) for model in models)

    def test_rows_still_being_written_on_a_side_stream(self, cp, model, X):
        stall = cp.RawKernel(
            'extern "C" __global__ void stall(long long cycles) {'
            " long long start = clock64(); while (clock64() - start < cycles) {} }",
            "stall",
        )
        expected = model.fit(X).labels_
        source = cp.asarray(X)
        with cp.cuda.Stream(non_blocking=True):
            for method in (model.fit_predict, model.predict):
                rows = cp.zeros_like(source)
                cp.cuda.runtime.deviceSynchronize()
                stall((1,), (1,), (np.int64(STALL_CYCLES),))
                rows[...] = source
                assert_array_equal(method(rows).get(), expected)

    def test_more_values_than_32_bits_can_count(self, cp):
        """The third group lies wholly beyond value 2**31."""
        width, bounds = 128, [0, 2**23, 2**24, 2**24 + 2**16]
        if cp.cuda.runtime.memGetInfo()[0] < 20 * 2**30:
            pytest.skip("needs 20 GiB of free GPU memory")
        means = np.float32([[0], [10], [30]]) + np.arange(width, dtype=np.float32)
        pairs = cp.empty((bounds[-1] // 2, 2, width), np.float32)
        for mean, first, last in zip(means, bounds, bounds[1:], strict=False):
            pairs[first // 2 : last // 2] = cp.asarray(mean + np.float32([[-1], [1]]))
        rows = pairs.reshape(-1, width)
        try:
            model = KMeans(3, init=means + 2, max_iter=2, device="cuda").fit(rows)
            expected = np.arange(3, dtype=np.int32).repeat(np.diff(bounds))
            assert_allclose(model.cluster_centers_.get(), means, atol=1e-5)
            assert np.array_equal(model.labels_.get(), expected)
            assert np.array_equal(model.predict(rows).get(), expected)
            assert model.inertia_ == pytest.approx(rows.size, rel=1e-5)
        finally:
            del pairs, rows
            cp.get_default_memory_pool().free_all_blocks()
