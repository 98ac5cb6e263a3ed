"""What the tests of single backend operations share."""

from contextlib import contextmanager

import numpy as np
import pytest

from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from tests.helpers.data import options


@contextmanager
def backend_of(device):
    backend = select_backend(device)
    with backend.scope(None):
        yield backend


def upload(backend, array):
    """Bring a 1-D or 2-D host array into the backend, in its own type."""
    if not array.size:
        return backend.empty(array.shape, array.dtype)
    return backend.asarray(array.reshape(len(array), -1), array.dtype).reshape(array.shape)


def download(backend, arrays):
    return tuple(map(backend.to_numpy, arrays))


def metric_named(name):
    return Metric(name, **options(name))


def some_small(values, every):
    """Parameters, of which the first and then one in ``every`` are marked as small."""
    return [
        pytest.param(
            *(v if isinstance(v, tuple) else [v]), marks=[pytest.mark.small] * (i % every == 0)
        )
        for i, v in enumerate(values)
    ]


def layouts(column):
    """The same values contiguous, strided, backwards and as a column of a table."""
    return [
        column,
        column.repeat(3)[1::3],
        column[::-1].copy()[::-1],
        np.stack([column[::-1], column], axis=1)[:, 1],
    ]


def device_layouts(column):
    """As `layouts`, in CuPy arrays. Making them compiles no kernel."""
    import cupy

    return [
        cupy.asarray(column),
        cupy.asarray(column.repeat(3))[1::3],
        cupy.asarray(column[::-1].copy())[::-1],
        cupy.asarray(np.stack([column[::-1], column], axis=1))[:, 1],
    ]


def mask_of(rng, n, count):
    """A mask that allows ``count`` rows of ``n``, at random."""
    return rng.permutation(n) < count


def small(*values):
    return [pytest.param(value, marks=pytest.mark.small) for value in values]
