"""What a machine with a GPU is told when something is missing, with stand-ins for the libraries."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gpuknn
from gpuknn._core.device import select
from gpuknn._core.device.gpu import runtime


@pytest.fixture
def machine(monkeypatch):
    """Sets up a driver, a build, and the module and the packages of CuPy."""
    monkeypatch.setattr(runtime, "_libraries", runtime._libraries.__wrapped__)
    monkeypatch.setattr(select, "_warned", set())

    def set_up(driver, toolkit=12090, cupy=None, packages=()):
        native = mock.Mock(driver_version=lambda: driver, toolkit_version=lambda: toolkit)
        if driver // 1000 < toolkit // 1000:
            native.device_count.side_effect = RuntimeError("cudaErrorInsufficientDriver")
        monkeypatch.setattr(runtime, "import_native", lambda: native)
        monkeypatch.setattr(runtime, "cupy_packages", lambda: list(packages))
        monkeypatch.setitem(sys.modules, "cupy", cupy)

    return set_up


def cupy_of(version, error=None):
    calls = SimpleNamespace(getDevice=mock.Mock(side_effect=error))
    return SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=calls))


def reason():
    with pytest.raises(runtime.UnusableGpuError) as caught:
        runtime.open_runtime(None)
    return str(caught.value)


@pytest.mark.parametrize("driver, extra", [(12000, 12), (12080, 12), (13000, 13), (14000, 13)])
def test_with_no_cupy_the_cpu_answers_and_the_command_is_given(machine, driver, extra):
    machine(driver)
    command = rf"CuPy is not installed. Run `pip install 'gpuknn\[cuda{extra}\]'`"
    with pytest.warns(RuntimeWarning, match=command):
        assert gpuknn.NearestNeighbors(1).fit(np.eye(3)).device_ == "cpu"
    with pytest.raises(RuntimeError, match=command):
        gpuknn.NearestNeighbors(1, device="cuda").fit(np.eye(3))


@pytest.mark.parametrize("version", ["13.2.0", "14.0.1", "15.0.0a1"])
def test_any_cupy_from_13_on_is_taken(machine, version):
    machine(12040, cupy=(cupy := cupy_of(version)))
    assert runtime._libraries()[1] is cupy


@pytest.mark.parametrize(
    "cupy, packages, problem",
    [
        (cupy_of("12.3.0"), ["cupy-cuda12x"], "older than 13"),
        (cupy_of("14.0.1", RuntimeError("too new")), ["cupy-cuda12x", "cupy-cuda13x"], "too new"),
    ],
)
def test_an_unusable_cupy_is_removed_before_another_comes(machine, cupy, packages, problem):
    machine(12040, cupy=cupy, packages=packages)
    assert problem in reason()
    assert f"pip uninstall -y {' '.join(packages)} && pip install 'gpuknn[cuda12]'" in reason()


def test_an_old_driver_is_told_what_would_run(machine):
    machine(12040, toolkit=13000)
    assert "needs driver 580" in reason() and reason().endswith("a toolkit of CUDA 12")
    machine(11080)
    assert "needs driver 525" in reason() and reason().endswith("Update the driver")
