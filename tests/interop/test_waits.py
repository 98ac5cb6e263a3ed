"""When a call waits for its stream, with stand-ins for CuPy's streams and for the extension."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from gpuknn._core.device import streams as _streams
from gpuknn._core.device.gpu import runtime, staging
from tests.helpers.processes import in_new_thread

PER_THREAD = 2


def new_stream(handle):
    return mock.Mock(["ptr", "synchronize"], ptr=handle)


class Cuda:
    """Stands in for ``cupy.cuda``."""

    runtime = SimpleNamespace(getDevice=lambda: 0)
    Device = nullcontext
    MemoryPool = type("MemoryPool", (), {})

    def __init__(self):
        self.current = new_stream(0)

    def get_current_stream(self, ordinal):
        return self.current

    def get_allocator(self):
        return None

    def Stream(self, non_blocking):
        return new_stream(1000)


@pytest.fixture
def cuda():
    return Cuda()


@pytest.fixture
def card(cuda, monkeypatch):
    monkeypatch.setattr(runtime, "Card", lambda *_: None)
    monkeypatch.delenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", raising=False)
    return runtime.Runtime(mock.MagicMock(), SimpleNamespace(cuda=cuda), 0)


@pytest.mark.parametrize("fails", [False, True])
def test_a_borrowed_array_lives_until_the_stream_has_finished(card, cuda, fails):
    array, alive = np.empty(1), []
    reference = weakref.ref(array)
    cuda.current.synchronize.side_effect = lambda: alive.append(reference() is not None)
    with pytest.raises(KeyError) if fails else nullcontext(), card.scope(None, set()):
        with card.scope(None, set()):
            pass
        _streams.borrow(array)
        del array
        if fails:
            raise KeyError
    assert alive == [True] and reference() is None


def test_only_a_model_that_has_met_two_streams_waits(card, cuda):
    def waits(handle, model_streams):
        cuda.current = new_stream(handle)
        with card.scope(None, model_streams):
            _streams.receive(np.empty(1))
        return cuda.current.synchronize.called

    moved, steady, threaded = set(), set(), set()
    assert [waits(handle, moved) for handle in (7, 7, 8, 7)] == [False, False, True, True]
    assert not waits(9, steady) and not in_new_thread(waits, 9, steady)
    assert not waits(PER_THREAD, threaded) and not waits(PER_THREAD, threaded)
    assert in_new_thread(waits, PER_THREAD, threaded)


def test_a_cupy_array_waits_for_the_stream_that_torch_has_displaced(card, cuda):
    displaced = new_stream(7)
    with _streams.Turn(cuda.current, displaced, set()), card.scope(None, set()):
        displaced.synchronize.assert_not_called()
        _streams.receive(np.empty(1))
        displaced.synchronize.assert_called_once()
    cuda.current.synchronize.assert_called_once()


@pytest.mark.parametrize("handle, expected", [(7, (7, False)), (PER_THREAD, (1000, True))])
def test_copying_threads_get_a_stream_that_they_can_name(card, cuda, monkeypatch, handle, expected):
    def transfer(runtime, host, arrays, stream, to_host):
        seen.append((stream, cuda.current.synchronize.called))
        yield from arrays

    cuda.current, seen = new_stream(handle), []
    monkeypatch.setattr(staging, "transfer", transfer)
    monkeypatch.setattr(card, "empty", np.empty)
    monkeypatch.setattr(card, "_is_pinned", lambda array: False)
    card.download(card.upload(np.empty((3, 1 << 20)), np.float64))
    assert seen == [expected, expected]
