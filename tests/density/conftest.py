import pytest

from gpuknn import planning
from gpuknn._engines.density.gpu import forest
from tests.helpers.routes import EMULATED, EMULATOR_ROUTES, GPU_ROUTES

ROUTES = EMULATOR_ROUTES if EMULATED else GPU_ROUTES


@pytest.fixture(params=ROUTES)
def on_gpu(request, gpu_device, monkeypatch):
    """Each way to search, with so few further neighbours that small data needs every tier."""
    monkeypatch.setattr(forest, "MORE_NEAREST", 24)
    with planning.override(**ROUTES[request.param]):
        yield
