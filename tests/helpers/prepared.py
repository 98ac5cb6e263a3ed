"""Checks of the small calls that replay a recorded search."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from numpy.testing import assert_array_equal

from gpuknn.neighbors._prepared import CALLS_BEFORE_RECORDING


def lanes(model):
    prepared = model._fitted.prepared
    return [lane for kind in prepared.kinds.values() for lane in kind.idle] if prepared else []


def warmed(model, queries, **options):
    """Make the calls after which others like them are replayed."""
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        model.kneighbors(queries, **options)
    return model


def ordinary(model, queries, k=None):
    return model._search(queries, k or model.n_neighbors, as_numpy=True)


@contextmanager
def only_replays(model):
    with mock.patch.object(type(model), "_search", side_effect=AssertionError("not replayed")):
        yield


def check_replays(model, batches, put=np.asarray, get=np.asarray):
    """Record on the first batch, and see that the others get the ordinary answers without it."""
    expected = [ordinary(model, batch) for batch in batches[1:]]
    warmed(model, put(batches[0]))
    with only_replays(model):
        found = [model.kneighbors(put(batch)) for batch in batches[1:]]
    for ours, theirs in zip(found, expected, strict=True):
        check_same(map(get, ours), theirs)


def check_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)
