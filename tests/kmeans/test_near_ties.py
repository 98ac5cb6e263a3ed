"""Sums in another order choose a centre only where rounding cannot matter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn import planning
from gpuknn._core.base.types import Metric
from gpuknn._core.device.select import select_backend
from gpuknn._engines.kmeans import Dataset


@pytest.mark.small
@pytest.mark.parametrize("width", [36, 260, 259])
def test_centres_that_differ_only_by_rounding_are_measured_in_order(gpu_device, rng, width):
    """Each row is equally far from three centres, which hold the same values in other orders.

    The first labelling meets them as close calls, and the last within its bounds.
    """
    levels = 4 * np.arange(8, dtype="f4")[:, None]
    X = (levels + rng.uniform(-0.1, 0.1, (8, 8))).reshape(-1, 1).repeat(width, axis=1).astype("f4")
    centres = (levels + rng.normal(size=(8, width)).astype("f4")).repeat(3, axis=0)
    centres, backend = rng.permuted(centres, axis=1), select_backend("cuda")
    with backend.scope(None):
        rows = backend.asarray(X, X.dtype)
        sets = [Dataset(backend, rows, None, Metric("euclidean"), "exact") for _ in range(2)]
        for _ in range(3):
            for data, forced in zip(sets, ("tensor", "unfused"), strict=True):
                with planning.override(nearest=forced, prunes=True):
                    data.partition.place(centres)
                    data.partition.weights()
            assert_array_equal(*(data.host_labels() for data in sets))
