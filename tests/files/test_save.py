"""What `save` keeps and `gpuknn.load` gives back."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpuknn
from tests.helpers.model_files import MODELS, assert_same_answers, fitted, rows

QUERIES = rows(7, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpuknn"


@pytest.fixture
def reloaded(path):
    def save_and_load(model, **options):
        model.save(path)
        return gpuknn.load(path, **options)

    return save_and_load


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_is_the_same(device, name, path, reloaded):
    model = fitted(name)
    loaded = reloaded(model)
    assert type(loaded) is type(model)
    assert loaded.get_params() == model.get_params()
    for attribute in dir(model):
        if attribute.endswith("_") and not attribute.startswith("_") and hasattr(model, attribute):
            assert_equal(getattr(loaded, attribute), getattr(model, attribute))

    first = path.read_bytes()
    loaded.save(path)  # before any query has put it on a device
    assert path.read_bytes() == first
    assert_same_answers(model, loaded, QUERIES)
    assert_same_answers(model, pickle.loads(pickle.dumps(loaded)), QUERIES)


@pytest.mark.small
def test_a_loaded_model_searches(device, reloaded):
    model = fitted("nearest", p=2)
    assert_same_answers(model, reloaded(model), QUERIES)


def test_every_estimator_is_covered():
    exported = [getattr(gpuknn, name) for name in gpuknn.__all__]
    assert {type(model) for model in MODELS.values()} == {
        kind for kind in exported if hasattr(kind, "fit")
    }


@pytest.mark.parametrize("name", [name for name in MODELS if name != "sparse"])
def test_a_file_moves_to_the_cpu(device, name, reloaded):
    model = fitted(name, device=device)
    loaded = reloaded(model, device="cpu")
    assert_same_answers(pickle.loads(pickle.dumps(model)).set_params(device="cpu"), loaded, QUERIES)
    assert loaded.device == "cpu"
    # With no queries to answer, it stays where the work was done.
    assert loaded.device_ == (model.device_ if "dbscan" in name else "cpu")


def test_a_model_that_insists_on_a_missing_gpu_loads_and_can_be_moved(path, reloaded):
    model = fitted("ivf-pq", device="cpu").set_params(device="cuda:99")
    with pytest.raises(RuntimeError, match="device='cuda:99' cannot be used"):
        reloaded(model).kneighbors(QUERIES)
    assert_same_answers(model, gpuknn.load(path, device="cpu"), QUERIES)
    with pytest.raises(ValueError, match="'device' parameter of load"):
        gpuknn.load(path, device="gpu")


def test_search_settings_and_calibration_are_kept(device, reloaded):
    X = rows(300)
    model = fitted("ivf-pq", X, n_lists=16).tune(rows(50, seed=2), target_recall=0.8)
    loaded = reloaded(model.set_params(refine_ratio=2.5))
    assert (loaded.n_probes_, loaded.refine_ratio) == (model.n_probes_, 2.5)
    assert loaded.recall_ == model.recall_
    assert_array_equal(loaded.kneighbors(QUERIES, 40)[1], model.kneighbors(QUERIES, 40)[1])


def awkward_rows(kind):
    X = rows(40).astype(np.float64)
    special = {"one": X[:1], "bytes": (X * 30).astype(np.int8), "halves": X.astype(np.float16)}
    if kind == "outlier":
        X[3] *= 1e300
    scales = {"tiny": 1e-300, "huge": 1e300, "zeros": 0, "rotated": 10.0 ** np.arange(6)}
    return special.get(kind, X * scales.get(kind, 1))


@pytest.mark.filterwarnings("ignore:.*cannot reach target_recall")
@pytest.mark.parametrize(
    "kind", ["one", "bytes", "halves", "tiny", "huge", "zeros", "outlier", "rotated"]
)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", ["ivf-flat", "ivf-pq", "cagra"])
def test_the_checks_accept_whatever_fit_makes(device, name, metric, kind, reloaded):
    X = awkward_rows(kind)
    model = fitted(name, X, metric=metric, n_neighbors=1)
    assert_equal(reloaded(model).kneighbors(X), model.kneighbors(X))


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize(
    "classes",
    [
        np.array(["chat", "猫"], object),
        np.array(["chat", "猫"]),
        np.array([False, True]),
        np.array([-7, 2**62]),
        np.array([1, 3], np.float32),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_type(device, classes, n_outputs, reloaded):
    y = classes[(rows()[:, :n_outputs] > 0).astype(int)].squeeze()
    model = gpuknn.KNeighborsClassifier().fit(rows(), y)
    assert_same_answers(model, reloaded(model), QUERIES)


@pytest.mark.parametrize("shape", [(48, 1), (48, 3)])
def test_targets_keep_their_shape(device, shape, reloaded):
    model = gpuknn.KNeighborsRegressor().fit(rows(), rows(*shape))
    assert_same_answers(model, reloaded(model), QUERIES)


@pytest.mark.parametrize(
    "parameters",
    [
        {"metric": "mahalanobis", "metric_params": {"VI": np.eye(6) + 0.1}},
        {
            "metric": "seuclidean",
            "metric_params": {"V": np.arange(1.0, 7)},
            "algorithm": "ball_tree",
        },
        {"metric": "nan_euclidean"},
        {"metric": "precomputed"},
    ],
    ids=lambda parameters: parameters["metric"],
)
def test_models_that_scikit_learn_searches(parameters, reloaded):
    X = np.abs(rows(6))
    if parameters["metric"] == "nan_euclidean":
        X[0, 0] = np.nan
    model = fitted("classifier", X, device="cpu", **parameters)
    assert_same_answers(model, reloaded(model), np.abs(QUERIES))


def test_parameters_keep_their_types(reloaded):
    given = {"n_neighbors": np.int16(2), "radius": np.inf, "p": np.float32(1.5)}
    loaded = reloaded(fitted("nearest", **given))
    for name, value in given.items():
        assert (getattr(loaded, name), type(getattr(loaded, name))) == (value, type(value))


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.ndarray.tolist, lambda a: a.astype(">f8")]
)
def test_a_given_start_is_kept(convert, reloaded):
    loaded = reloaded(fitted("kmeans", init=convert(rows(3))))
    assert_array_equal(loaded.init, rows(3))


@pytest.mark.parametrize("seed", [0, np.random.RandomState(3)], ids=["int", "instance"])
def test_partial_fit_continues_the_same(device, seed, reloaded):
    model = clone(gpuknn.MiniBatchKMeans(8, reassignment_ratio=0.9, random_state=seed))
    loaded = reloaded(model.partial_fit(rows(64)))
    for each in (model, loaded):
        for step in range(1, 5):
            each.partial_fit(rows(64, seed=step))
    assert loaded.n_steps_ == 5
    assert_array_equal(loaded.cluster_centers_, model.cluster_centers_)
    # An instance is the generator that partial_fit drew from, so a new fit goes on from there.
    assert_array_equal(loaded.fit(rows()).cluster_centers_, model.fit(rows()).cluster_centers_)


def test_a_generator_keeps_its_spare_normal(reloaded):
    model = fitted("kmeans", random_state=np.random.RandomState(0))
    model.random_state.standard_normal()
    drawn = reloaded(model).random_state.standard_normal(3)
    assert_array_equal(drawn, model.random_state.standard_normal(3))


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, list])
def test_assigned_centres_and_a_users_attributes_are_kept(device, convert, reloaded):
    model = gpuknn.KMeans(3)
    model.cluster_centers_ = convert(rows(3))
    model.notes = {"$": ("é\ud800", None), 3: [float("-inf"), np.datetime64("2020-01-01")]}
    loaded = reloaded(model)
    assert loaded.notes == model.notes
    assert_same_answers(model, loaded, QUERIES)


def test_feature_names_and_the_output_setting_are_kept(device, reloaded):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(rows(), columns=list("abcdeé"))
    loaded = reloaded(fitted("kmeans", frame, init=frame[:3]).set_output(transform="pandas"))
    assert_array_equal(loaded.feature_names_in_, np.array(list("abcdeé"), object), strict=True)
    assert list(loaded.transform(frame).columns) == ["kmeans0", "kmeans1", "kmeans2"]
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(frame.iloc[:, ::-1])


@pytest.mark.parametrize(
    "library", ["torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "cuda"))]
)
def test_other_libraries_arrays_come_back_as_numpy(library, reloaded):
    if library == "cupy":
        X = pytest.importorskip("cupy").asarray(rows())
    else:
        torch = pytest.importorskip("torch")
        if library == "cuda" and not torch.cuda.is_available():
            pytest.skip("torch has no CUDA")
        X = torch.asarray(rows(), device="cuda" if library == "cuda" else "cpu")
    for model in (fitted("kmeans", X, init=X[:3]), fitted("cagra", X), fitted("nearest", X)):
        model.sample = X[:2]
        loaded = reloaded(model)
        assert_array_equal(loaded.sample, rows(2), strict=True)
        assert_same_answers(model, loaded, QUERIES)


@pytest.mark.parametrize("name", MODELS)
def test_an_unfitted_model_is_refused(name, path):
    with pytest.raises(NotFittedError):
        MODELS[name].save(path)
    assert not path.exists()


def test_what_needs_code_is_refused_in_favour_of_pickle(path):
    class KMeans(gpuknn.KMeans):
        pass

    other_bits = np.random.RandomState(np.random.PCG64(0))
    for model, cause in [
        (KMeans(2).fit(rows()), "subclass"),
        (fitted("kmeans", init=lambda X, count, random_state: X[:count]), "init holds a function"),
        (fitted("regressor", weights=np.exp), "weights holds a ufunc"),
        (fitted("nearest", metric=np.dot, device="cpu"), "metric holds a"),
        (fitted("kmeans", random_state=other_bits), "RandomState over PCG64"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be saved.*{cause}.*Use pickle"):
            model.save(path)
    assert not list(path.parent.iterdir())


def test_a_model_that_would_not_load_is_not_saved(path):
    model = fitted("ivf-flat")
    model.save(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"cannot be saved.*'n_probes' parameter"):
        model.set_params(n_probes=-1).save(path)
    assert path.read_bytes() == before


def test_ordinary_tools_open_the_file(path):
    fitted("nearest").save(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    with np.load(path, allow_pickle=False) as members:
        assert_array_equal(members["gpuknn/0"], rows(), strict=True)


def test_zip64_sizes_and_offsets(monkeypatch, path, reloaded):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 500)
    model = fitted("cagra")
    assert_same_answers(model, reloaded(model), QUERIES)
    assert b"PK\x06\x06" in path.read_bytes()


def test_large_arrays_are_not_copied(path):
    X = np.ones((50_000, 128), np.float32)
    model = gpuknn.NearestNeighbors(device="cpu").fit(X)
    tracemalloc.start()
    try:
        model.save(path)
        saving = tracemalloc.get_traced_memory()[1]
        gpuknn.load(path)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.2 * X.nbytes
    assert X.nbytes < loading < 1.2 * X.nbytes
