"""Fixtures that run one suite on every available backend.

With no GPU, a test has only its CPU cases, or is skipped if it has none. ``GPUKNN_REQUIRE_GPU=1``
makes all the GPU's cases fail instead. ``GPUKNN_EMULATOR=1`` runs the GPU backend on the kernel
emulator, in place of every other backend; select ``-m small`` then.
``GPUKNN_EMULATOR_SHARE=1`` keeps only a few cases of each test, and others in each thread order.
``GPUKNN_ALL_CASES=1`` runs every CPU case of the tests marked ``spread``, as a GPU's presence does.
"""

import functools
import gc
import itertools
import os
import sys
import zlib
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import gpuknn
from gpuknn._core.device.card import override
from gpuknn._core.device.select import select_backend
from gpuknn._engines.index import calibration
from gpuknn.neighbors import _tuning
from tests.helpers.cards import CARDS, plan_for
from tests.helpers.routes import (
    EMULATED,
    EMULATOR_LIST_ROUTES,
    EMULATOR_NEAREST_ROUTES,
    EMULATOR_ROUTES,
    GPU_LIST_ROUTES,
    GPU_NEAREST_ROUTES,
    GPU_ROUTES,
)

_REQUIRES_GPU = os.environ.get("GPUKNN_REQUIRE_GPU") == "1"
_FORCED = GPU_ROUTES | EMULATOR_ROUTES | GPU_NEAREST_ROUTES | EMULATOR_NEAREST_ROUTES
_FORCED |= GPU_LIST_ROUTES | EMULATOR_LIST_ROUTES


def pytest_addoption(parser):
    parser.addoption("--card", choices=CARDS, help="plan for this card, within the GPU's limits")


def pytest_configure(config):
    if name := config.getoption("card"):
        config.add_cleanup(plan_for(CARDS[name]))
    config.addinivalue_line("markers", "gpu: needs a usable GPU")
    config.addinivalue_line("markers", "small: cheap enough for the emulator and the sanitizers")
    config.addinivalue_line("markers", "long: takes minutes, and so starts first")
    config.addinivalue_line("markers", "spread: with no GPU, takes each parameter's values once")
    # Child processes import the gpuknn under test, which need not be installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    # Each of the CPU backend's threads has a workspace, so memory would vary with the machine.
    os.environ["LOKY_MAX_CPU_COUNT"] = "2"
    if hasattr(config, "workerinput"):  # Idle threads spin, on cores that other workers need.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        threadpool_limits(1)


def pytest_report_header(config):
    state = "emulated" if EMULATED else _why_no_gpu() or "usable"
    return f"GPU: {state}" + (f", planned as {name}" if (name := config.getoption("card")) else "")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the thousands of tests, which live to the end, from slowing the garbage collector."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)  # after ``-m`` has selected
def pytest_collection_modifyitems(items):
    if os.environ.get("GPUKNN_EMULATOR_SHARE"):
        items[:] = _share_of(items, os.environ["GPUKNN_EMULATOR_ORDER"] == "reverse")
    if not (_REQUIRES_GPU or os.environ.get("GPUKNN_ALL_CASES")) and _why_no_gpu():
        items[:] = _spread_of(items)
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def _cases_by_test(items):
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        yield list(cases)


def _spread_of(items):
    """Of a test marked ``spread``, enough cases to have every value of every parameter."""
    for cases in _cases_by_test(items):
        if not cases[0].get_closest_marker("spread"):
            yield from cases
            continue
        new = {case: set(map(repr, case.callspec.params.items())) for case in cases}
        while seen := new[best := max(new, key=lambda case: len(new[case]))]:
            yield best
            new = {case: values - seen for case, values in new.items()}


def _share_of(items, is_second):
    """Up to two of a test's cases, drawn by their names so that no parameter follows the order."""
    for cases in _cases_by_test(items):
        ours = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))[is_second:4:2]
        yield from (case for case in cases if case in ours or len(cases) == 1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        if _REQUIRES_GPU:
            pytest.fail(f"GPUKNN_REQUIRE_GPU is set, but {reason}", pytrace=False)
        pytest.skip(reason)


@functools.cache
def _why_no_gpu():
    """Runs no kernel, so that a broken one fails tests rather than skipping them."""
    try:
        select_backend("cuda")
    except RuntimeError as error:
        return str(error)
    return None


def _on_gpu(names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


def _everywhere(gpu_routes, emulator_routes):
    if EMULATED:
        return list(emulator_routes)
    return ["cpu", *_on_gpu(gpu_routes)] if _REQUIRES_GPU or not _why_no_gpu() else ["cpu"]


@contextmanager
def _running_on(route):
    """Make ``route`` this thread's default, and give the name of its device."""
    device = "cpu" if route == "cpu" else "cuda"
    with ExitStack() as stack:
        if route.startswith("emulator"):
            from tests.emulator import emulated_gpu

            stack.enter_context(emulated_gpu())
        if forced := _FORCED.get(route):
            stack.enter_context(override(**forced))
        stack.enter_context(gpuknn.config_context(device=device))
        yield device


@pytest.fixture(params=_everywhere(["cuda"], ["emulator"]))
def device(request):
    """Each backend in turn, as the default device. The value is ``"cpu"`` or ``"cuda"``."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=["emulator"] if EMULATED else _on_gpu(["cuda"]))
def gpu_device(request):
    """Like `device`, for tests of the GPU backend alone."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=_everywhere(GPU_ROUTES, EMULATOR_ROUTES))
def route(request):
    """Like `device`, but once for each way in which the GPU backend can search."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=_on_gpu(GPU_ROUTES))
def gpu_route(request):
    """Like `route`, for data that only a real GPU searches quickly."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=_everywhere(GPU_NEAREST_ROUTES, EMULATOR_NEAREST_ROUTES))
def nearest_route(request):
    """Like `device`, but once for each way in which the GPU backend finds the nearest centre."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=_everywhere(GPU_LIST_ROUTES, EMULATOR_LIST_ROUTES))
def list_route(request):
    """Like `device`, but once for each way in which the GPU backend scans an index's lists."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture
def calibrates_small_k(monkeypatch):
    """Calibration leaves out k = 100 and k = 1,000, which take much of its time."""
    monkeypatch.setattr(calibration, "_MAX_EXTRA_K", 10)


@pytest.fixture
def calibrates_briefly(calibrates_small_k, request, monkeypatch):
    """It also asks few queries, unless a GPU answers them. For tests that are not about recall."""

    def plan_few_queries(k, max_k):
        return dict.fromkeys(calibration.plan_queries(k, max_k), 60)

    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(_tuning, "plan_queries", plan_few_queries)


@pytest.fixture
def calibrates_on_a_sample(calibrates_small_k, request, monkeypatch):
    """As `calibrates_briefly`, but with enough queries for a test that checks the recall too."""

    def plan_fewer_queries(k, max_k):
        return {k: min(count, 600) for k, count in calibration.plan_queries(k, max_k).items()}

    if not _REQUIRES_GPU and _why_no_gpu():
        monkeypatch.setattr(_tuning, "plan_queries", plan_fewer_queries)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def build(device, rng):
    """Makes a `graph_model.Searcher` on each backend in turn."""
    from tests.helpers.graph_model import Searcher

    backend = select_backend(device)
    with backend.scope(None):
        yield functools.partial(Searcher, backend, rng)
