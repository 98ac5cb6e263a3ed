"""The thread-local settings, and the choice of a device."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.parallel import Parallel, delayed

import gpuknn
from gpuknn._core.device import select as _devices
from gpuknn._core.device.gpu import runtime

pytestmark = pytest.mark.usefixtures("calibrates_briefly")

DEFAULTS = {"device": "auto", "precision": "exact", "memory_limit": None, "progress": True}


def fit(**params):
    return gpuknn.NearestNeighbors(**params).fit(np.eye(3))


def test_context_nests_and_restores_even_after_an_error():
    assert gpuknn.get_config() == DEFAULTS
    with pytest.raises(KeyError), gpuknn.config_context(device="cpu", memory_limit=1 << 30):
        with gpuknn.config_context(precision="tf32", memory_limit=None):
            assert gpuknn.get_config() == DEFAULTS | {"device": "cpu", "precision": "tf32"}
        assert gpuknn.get_config() == DEFAULTS | {"device": "cpu", "memory_limit": 1 << 30}
        raise KeyError
    assert gpuknn.get_config() == DEFAULTS


def test_settings_belong_to_one_thread():
    with gpuknn.config_context(device="cpu"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(gpuknn.get_config).result() == DEFAULTS
        pool.submit(gpuknn.set_config, precision="tf32").result()
        assert gpuknn.get_config()["precision"] == "exact"


@pytest.mark.parametrize(
    "name, value", [("device", "gpu"), ("precision", "fp8"), ("memory_limit", 5), ("progress", 1)]
)
def test_a_bad_setting_names_itself_and_changes_nothing(name, value):
    with pytest.raises(ValueError, match=f"The '{name}' parameter of set_config must be"):
        gpuknn.set_config(**{"device": "cpu", name: value})
    assert gpuknn.get_config() == DEFAULTS


@pytest.fixture
def make_unusable(monkeypatch):
    def make(present):
        def refuse(ordinal):
            raise runtime.UnusableGpuError("the driver is too old", present)

        monkeypatch.setattr(runtime, "open_runtime", refuse)
        monkeypatch.setattr(_devices, "_warned", set())

    return make


@pytest.mark.parametrize("present", [False, True])
def test_auto_warns_once_and_only_if_a_gpu_is_there(make_unusable, present):
    make_unusable(present)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit().device_ == fit().device_ == "cpu"
    assert ["driver is too old" in str(warning.message) for warning in caught] == [True] * present


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_cuda_raises_with_the_reason(make_unusable, device):
    make_unusable(False)
    with pytest.raises(RuntimeError, match="driver is too old"):
        fit(device=device)


def test_show_versions_says_why_the_gpu_is_unusable(make_unusable, capsys):
    make_unusable(True)
    gpuknn.show_versions()
    report = capsys.readouterr().out
    assert f"gpuknn: {gpuknn.__version__}" in report and "GPU: unusable: " in report


def settings_in_workers(backend):
    """More tasks than are dispatched at first, since another thread sends the rest."""
    tasks = (delayed(gpuknn.get_config)() for _ in range(9))
    return Parallel(2, backend=backend, batch_size=1)(tasks)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_settings_reach_scikit_learns_workers_and_leave_them_again(backend):
    settings = {"device": "cpu", "precision": "tf32", "memory_limit": 1 << 30, "progress": False}
    before = sklearn.get_config()
    with gpuknn.config_context(**settings):
        assert sklearn.get_config() == before
        with sklearn.config_context(working_memory=7, assume_finite=True):
            assert settings_in_workers(backend) == [settings] * 9
            with gpuknn.config_context(**DEFAULTS):
                assert settings_in_workers(backend) == [DEFAULTS] * 9
    assert settings_in_workers(backend) == [DEFAULTS] * 9
    assert type(sklearn.get_config()["pairwise_dist_chunk_size"]) is int


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_a_search_runs_on_the_device_that_is_set(backend):
    X, y = np.arange(20.0)[:, None], np.arange(20) % 2
    model, options = gpuknn.KNeighborsClassifier(), {"cv": 2, "n_jobs": 2}
    search = GridSearchCV(make_pipeline(model), {}, refit=False, **options)
    with joblib.parallel_backend(backend), gpuknn.config_context(device="cuda:63"):
        with pytest.raises(ValueError, match=r"(?s)2 fits failed.*RuntimeError.*cuda:63"):
            cross_validate(model, X, y, **options)
        with pytest.raises(ValueError, match=r"(?s)2 fits failed.*RuntimeError.*cuda:63"):
            search.fit(X, y)


def test_a_task_may_change_the_settings_and_pass_them_on():
    def task():
        with gpuknn.config_context(precision="tf32"):
            inner = settings_in_workers("threading")[0]
        return inner, gpuknn.get_config()

    outer = DEFAULTS | {"device": "cpu"}
    with gpuknn.config_context(device="cpu"):
        found = Parallel(2, backend="threading")(delayed(task)() for _ in range(3))
    assert found == [(outer | {"precision": "tf32"}, outer)] * 3


def test_scikit_learns_settings_and_ours_leave_each_other_alone():
    with sklearn.config_context():
        with gpuknn.config_context(device="cpu"):
            sklearn.set_config(pairwise_dist_chunk_size=64)
            assert gpuknn.get_config()["device"] == "cpu"
        assert sklearn.get_config()["pairwise_dist_chunk_size"] == 64
