"""The cluster and the rows that these tests share. Without Dask, all of them are skipped."""

import numpy as np
import pytest

pytest.importorskip("dask.array")
pytest.importorskip("distributed")

from tests.helpers.dask_cluster import two_workers


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Starting a cluster is slow, so a whole module shares it."""
    with two_workers(tmp_path_factory.mktemp("dask")) as client:
        yield client


@pytest.fixture
def X(client, device, rng):
    """Overlapping clusters, so that k-means takes several steps."""
    return (rng.normal(size=(600, 6)) + rng.integers(3, size=(600, 1)) * 3).astype(np.float32)
