"""The operations that list a subset, name rows, and drop a query's excluded ones."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuknn._core.base.types import Metric
from gpuknn._engines.exact import knn_among
from gpuknn._engines.filters import Naming, drop_excluded, list_subset, make_subset, name_rows
from tests.helpers.ops import backend_of, download, upload

pytestmark = pytest.mark.small


def test_a_listed_subset(device):
    rows, listed = np.arange(70, dtype=np.float32)[:, None], np.array([69, 3, 40, 8])
    with backend_of(device) as backend:
        assert list_subset(backend, 70, listed, None).count == 4
        subset = list_subset(backend, 70, listed, make_subset(backend, np.arange(70) != 40))
        placed = upload(backend, rows)
        found = knn_among(backend, placed, Metric("euclidean"), placed[:1], subset.count, subset)
        assert backend.to_numpy(found[1]).tolist() == [[3, 8, 69]]


@pytest.mark.parametrize("has_tables", [False, True])
def test_names(device, has_tables):
    rows = np.array([[0, 2, 3], [4, -1, 5], [2**62, 1, 2**62 + 3]])
    with backend_of(device) as backend:
        tables = [
            upload(backend, np.array(t)) if has_tables else None for t in ([7, 2**60, 0], [5, 1])
        ]
        parts = Naming(3, tables[0], 0), Naming(2, tables[1], 10)
        names = backend.to_numpy(name_rows(backend, upload(backend, rows), *parts))
    with_tables = [[7, 0, 5], [1, -1, -1], [-1, 2**60, -1]]
    assert names.tolist() == (
        with_tables if has_tables else [[0, 2, 10], [11, -1, -1], [-1, 1, -1]]
    )


@pytest.mark.parametrize(
    "dtype, wider, k", [("float32", 5, 5), ("float64", 70, 3), ("float32", 90, 40)]
)
def test_exclusions(device, rng, dtype, wider, k):
    ids = np.array([rng.permutation(100)[:wider] for _ in range(12)])
    ids[np.arange(wider) >= rng.choice([0, 2, wider, wider], (12, 1))] = -1
    distances = np.where(ids < 0, np.inf, np.arange(wider)).astype(dtype)
    lists = [rng.integers(-1, 100, rng.choice([0, 1, 60, 400])) for _ in ids]
    ends = np.cumsum([0, *map(len, lists)])
    with backend_of(device) as backend:
        found = upload(backend, distances), upload(backend, ids)
        excluded, ranges = np.concatenate(lists)[:, None], np.stack([ends[:-1], ends[1:]], 1)
        found, skipped = drop_excluded(backend, found, upload(backend, excluded), ranges, k)
        near, kept, skipped = download(backend, (*found, skipped))
    for query, own in enumerate(lists):
        places = [i for i, key in enumerate(ids[query]) if key >= 0 and key not in own][:k]
        n_seen = places[-1] + 1 if len(places) == k else (ids[query] >= 0).sum()
        assert_array_equal(kept[query], [*ids[query, places], *[-1] * (k - len(places))])
        assert_array_equal(near[query], [*places, *[np.inf] * (k - len(places))])
        assert skipped[query] == n_seen - len(places)
