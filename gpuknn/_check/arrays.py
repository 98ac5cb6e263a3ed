"""Arrays that are on the GPU already, and CuPy's part in them."""

from __future__ import annotations

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from .._core.base.elements import BFLOAT16, KEPT
from .._core.device.select import select_backend
from .._core.rows.interchange import on_host
from .._engines.votes import distinct_labels
from ..metrics import pairwise_distances
from ..neighbors import NearestNeighbors
from .common import Rng, cases, on_both, on_gpu


@cases()
def conversions(rng: Rng) -> None:
    backend, X = select_backend("cuda"), rng.integers(0, 100, (40, 21), np.int16)
    for dtype in KEPT:
        ours = backend.to_numpy(backend.asarray(on_gpu(X)[::2, 1:], dtype))
        assert_array_equal(ours.view(np.uint8), X[::2, 1:].astype(dtype).view(np.uint8))
    bits = backend.to_numpy(backend.pack_bits(on_gpu(X < 50)[:, 1:]))
    assert_array_equal(bits, np.packbits(X[:, 1:] < 50, axis=1))


@cases()
def classes(rng: Rng) -> None:
    backend, y = select_backend("cuda"), rng.integers(-5, 5, (300, 2))
    distinct, places = distinct_labels(backend, on_gpu(y)[:, 1])
    assert_array_equal(distinct, np.unique(y[:, 1]))
    assert_array_equal(distinct[backend.to_numpy(places).ravel()], y[:, 1])


@cases()
def strided_bfloat16(rng: Rng) -> None:
    """The CPU's copy of these takes a kernel that CuPy compiles, which tests its installation."""
    X = rng.random((90, 25)).astype(BFLOAT16)
    rows, expected = on_gpu(X)[:, 1:], pairwise_distances(X[:, 1:], device="cpu")
    for found in on_both(lambda: on_host(pairwise_distances(rows))):
        assert_allclose(found, expected, rtol=1e-5)
    stored = NearestNeighbors().fit(rows).get_vectors(np.arange(3))
    assert_array_equal(stored.view(np.uint16), X[:3, 1:].view(np.uint16))
