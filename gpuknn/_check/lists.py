"""Inverted-file indexes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.testing import assert_

from .._core.device.card import current_overrides
from .._engines.filters import make_subset
from .._engines.index import Margin
from ..neighbors import IVFFlatIndex, IVFPQIndex, IVFRaBitQIndex, NearestNeighbors
from .approximate import check_index, check_replays, moved
from .common import Forced, Rng, cases, dataset, on_both

_TABLES: Forced = {"lists": "tables"}
_TILES: Forced = {"lists": "tiles"}
_RESCORED, _KEPT = _TILES | {"keeps_sample": False}, _TILES | {"keeps_sample": True}
_PORTABLE = _TILES | {"tile_loop": "mma"}


def _by_tables() -> bool:
    return current_overrides().lists == "tables"


@cases(
    (40, 0, 0, "f4", "cosine"),
    (35, 18, 5, "f8", "inner_product"),
    (300, 75, 8, "f4", "euclidean"),
    under=[_TABLES, _RESCORED, _KEPT, _PORTABLE],
)
def lists(rng: Rng, width: int, parts: int, bits: int, dtype: str, metric: str) -> None:
    X, Q = dataset(rng, 701, width, 3 if _by_tables() else 140, dtype=dtype)
    index = IVFPQIndex(pq_dim=parts, pq_bits=bits, refine_ratio=30) if bits else IVFFlatIndex()
    # Training is slow under racecheck, and needs checking only once.
    built_on = "cuda" if _by_tables() and bits < 8 else "cpu"
    check_index(index.set_params(n_lists=2, n_probes=2), X, Q, metric, built_on)


@cases((12,), (6,), (3,), (2,))
def codebooks(rng: Rng, parts: int) -> None:
    """Each width of a part is trained by kernels of its own."""
    X = dataset(rng, 301, 48)[0]
    index = IVFPQIndex(n_lists=2, n_probes=2, pq_dim=parts, pq_bits=4, store_vectors=None)

    def error() -> float:
        decoded = index.set_params(random_state=0).fit(X).get_vectors(np.arange(len(X)))
        return float(np.square(decoded - X).mean())

    ours, theirs = on_both(error)
    assert_(ours < 1.2 * theirs, f"the codes' error is {ours:.3g}, and {theirs:.3g} on the CPU")


@cases((130, 4, 140), under=[_PORTABLE])
@cases((300, 2, 40), under=[_KEPT])
@cases((70, 7, 140), under=[_RESCORED])
@cases((70, 3, 3), under=[_TABLES])
def scalar_lists(rng: Rng, width: int, bits: int, n_queries: int) -> None:
    X, Q = dataset(rng, 1501, width, n_queries)
    index = IVFRaBitQIndex(n_lists=2, n_probes=2, bits=bits, refine_ratio=30)
    check_index(index, X, Q, "euclidean", "cuda" if _by_tables() else "cpu")
    opened = moved(index, "cuda")
    backend, lists = opened._fitted.placed(opened._backend_after_pickle)
    with backend.scope(None):
        found = lists.attempt(backend.asarray(Q, Q.dtype), 5, 1, 150, Margin(1, 2, 2), 0.4, None, 4)
        rows = backend.to_numpy(found.indices)
    nearest = NearestNeighbors(device="cpu").fit(X).kneighbors(Q)[1]
    recall = (rows[:, :, None] == nearest[:, None]).any(axis=2).mean()
    assert_(recall > 0.9, f"the recall is {recall:.3f}")


@cases((21, "i1"), under=[_PORTABLE])
@cases((128, "u1"), (21, "i1"), (40, "f2"), (40, "bfloat16"), under=[_TABLES, _TILES])
def lists_of_narrow_rows(rng: Rng, width: int, dtype: str) -> None:
    X, Q = np.split((rng.random((440, width)) * 127).astype(dtype), [300])
    check_index(IVFFlatIndex(n_lists=2, n_probes=2), X, Q, built_on="cpu")


@cases(under=[_TABLES, _KEPT, _RESCORED | _PORTABLE])
def lists_grown_and_filtered(rng: Rng) -> None:
    X, Q = dataset(rng, 900, 16, 5)
    index = IVFPQIndex(
        n_lists=4, n_probes=1, pq_bits=4, pq_dim=16, store_vectors=None, random_state=0
    )
    allowed = np.arange(len(X)) % 3 > 0
    found = index.fit(X[:700]).add(X[700:]).remove(np.arange(300)).kneighbors(Q, filter=allowed)[1]
    assert_(found.min() >= 300 and allowed[found].all(), "a row is removed, or not allowed")


@cases(under=[_TABLES, _TILES])
def lists_within_a_margin(rng: Rng) -> None:
    """Some queries are deferred, and some declined."""
    X, Q = dataset(rng, 900, 16, 12)
    index: Any = IVFFlatIndex(n_lists=8, n_probes=1, random_state=0).fit(X)
    (backend, lists), allowed = index._fitted.placed(None), np.arange(len(X)) % 3 > 0
    queries, margin = backend.asarray(Q, Q.dtype), Margin(0.4, 5, 1, counts=True)
    found = lists.attempt(queries, 5, 1, 13, margin, 0.4, make_subset(backend, allowed))
    rows = backend.to_numpy(found.indices)[found.efforts <= 5]
    assert_(rows.size and allowed[rows].all(), "no query is answered, or a row is not allowed")


@cases(under=[_TILES])
def replayed_scan(rng: Rng) -> None:
    X, Q = dataset(rng, 300, 16, 2)
    check_replays(IVFFlatIndex(n_lists=2, n_probes=2, random_state=0).fit(X), np.split(Q, 2))
